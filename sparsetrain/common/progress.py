"""One console for messages and progress bars. It writes to standard error."""

import contextlib
import datetime
import logging
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 15.0
_SECONDS_FOR_SPEED = 600.0  # long enough to hold all the phases of a large block


class ConsoleHandler(logging.Handler):
    """Print log records above any bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage())


class Bar:
    """A live bar on a terminal; in a log file, a line now and then."""

    def __init__(self, display: Progress, label: str, total: float | None, done: float) -> None:
        self._display, self._label, self._total = display, label, total
        self._task = display.add_task(label, total=total, completed=int(done), note="")
        self._printed = time.monotonic()

    def update(self, done: float, note: str = "") -> None:
        self._display.update(self._task, completed=done, note=note)
        if not console.is_terminal and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            share = min(done / self._total, 1.0) if self._total else None
            bar = "" if share is None else f" [{'#' * round(20 * share):<20}] {share:4.0%}"
            seconds = self._display.tasks[0].time_remaining
            left = f", {datetime.timedelta(seconds=round(seconds))} left" if seconds else ""
            console.print(f"{self._label}{bar} {note}{left}")


@contextlib.contextmanager
def progress(label: str, total: float | None = None, done: float = 0) -> Iterator[Bar]:
    columns = (
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=36)),
        BarColumn(14),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    looks = {"expand": True, "transient": True, "disable": not console.is_terminal}
    with Progress(*columns, console=console, speed_estimate_period=_SECONDS_FOR_SPEED, **looks) as display:  # type: ignore[arg-type]
        yield Bar(display, label, total, done)
