"""One console for messages and progress bars. It writes to standard error."""

import contextlib
import datetime
import logging
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from sparsetrain.common.errors import FallbackWarning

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
        TextColumn(
            "{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=36)
        ),
        BarColumn(14),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    looks = {"expand": True, "transient": True, "disable": not console.is_terminal}
    with Progress(
        *columns,
        console=console,
        speed_estimate_period=_SECONDS_FOR_SPEED,
        **looks,  # type: ignore[arg-type]
    ) as display:
        yield Bar(display, label, total, done)


_CHATTY = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.strategies.deepspeed",
)


def route_messages() -> None:
    ours = logging.getLogger("sparsetrain")
    ours.setLevel(logging.INFO)
    ours.handlers, ours.propagate = [ConsoleHandler()], False
    for chatty in _CHATTY:
        logging.getLogger(chatty).setLevel(logging.WARNING)
    # It writes to standard output, also when `transformers` merely imports it. It sets its level itself.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    show = warnings.showwarning

    def show_briefly(
        message: Warning | str, category: type[Warning], *where: Any, **more: Any
    ) -> None:
        if issubclass(category, FallbackWarning):
            print_always(f"Warning: {message}")
        else:
            show(message, category, *where, **more)

    warnings.showwarning = show_briefly  # type: ignore[assignment]


def announce_loading() -> None:
    """Call it before the imports, which take seconds and have no progress to show."""
    if console.is_terminal and "torch" not in sys.modules:
        console.print("Loading PyTorch...", style="dim")


def silence_console() -> None:
    """For every rank but the first."""
    console.quiet = True


def print_always(text: str) -> None:
    """For what may concern a single rank."""
    quiet, console.quiet = console.quiet, False
    console.print(text)
    console.quiet = quiet


def print_table(columns: dict[str, tuple[str, str]], rows: list[dict[str, Any]]) -> None:
    """On a terminal, cells wrap between words to fit it. No word or number is ever cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    cells = [
        [
            "" if row.get(key) is None else style.format(row[key])
            for key, (_, style) in columns.items()
        ]
        for row in rows
    ]
    for (heading, _), *texts in zip(columns.values(), *cells, strict=True):
        longest = max(map(cell_len, " ".join([heading, *texts]).split()), default=0)
        table.add_column(heading, justify="right", min_width=longest)
    for texts in cells:
        table.add_row(*texts)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    Console(markup=False, highlight=False, emoji=False, width=width).print(
        "", table, "", crop=False
    )
