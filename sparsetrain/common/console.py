"""What the program shows on a terminal: messages, progress bars and tables.

Messages and progress bars share one console on standard error, so that a message appears above a
live progress bar. Tables are results, and go to standard output. Rich's markup is off everywhere,
because file names and users' text may contain brackets.
"""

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

# Lightning's loggers that print routine facts about the hardware at the INFO level.
_NOISY_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.strategies.deepspeed",
)
# How often a progress bar prints a line when standard error is not a terminal.
_SECONDS_BETWEEN_LINES = 15.0
# The time remaining is estimated from the speed over this window. It is long enough to cover all
# the phases of compressing one large decoder layer.
_SPEED_WINDOW_SECONDS = 600.0
_PIPED_TABLE_WIDTH = 200


# Messages


class ConsoleHandler(logging.Handler):
    """A logging handler that prints each record above any live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage())


def configure_logging() -> None:
    """Send our log records and warnings to the console, and quiet the libraries' routine output.

    This changes process-wide settings, so only the program and the workers that it starts call it.
    """
    logger = logging.getLogger("sparsetrain")
    logger.setLevel(logging.INFO)
    logger.handlers = [ConsoleHandler()]
    logger.propagate = False

    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    # DeepSpeed logs to standard output, even when `transformers` merely imports it. It sets its
    # logger's level itself, so only a filter has a lasting effect.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")

    show_in_full = warnings.showwarning

    def show_warning(
        message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        # A FallbackWarning is meant for the user, who has no use for its source location.
        if issubclass(category, FallbackWarning):
            print_always(f"Warning: {message}")
        else:
            show_in_full(message, category, *args, **kwargs)

    warnings.showwarning = show_warning  # type: ignore[assignment]


def announce_loading() -> None:
    """Say that PyTorch is loading. Call this before importing it, which takes silent seconds."""
    if console.is_terminal and "torch" not in sys.modules:
        console.print("Loading PyTorch...", style="dim")


def silence_console() -> None:
    """Hide this process's messages and progress bars. Every rank except rank 0 calls this."""
    console.quiet = True


def print_always(text: str) -> None:
    """Print even if the console is silenced, for a problem that may affect only this rank."""
    was_quiet = console.quiet
    console.quiet = False
    console.print(text)
    console.quiet = was_quiet


# Progress bars


class ProgressBar:
    """The handle that `progress` yields: a live bar on a terminal, and occasional lines in logs."""

    def __init__(self, display: Progress, label: str, total: float | None, done: float) -> None:
        self._display = display
        self._label = label
        self._total = total
        self._task = display.add_task(label, total=total, completed=int(done), note="")
        self._last_line_time = time.monotonic()

    def update(self, done: float, note: str = "") -> None:
        """Set how much of the total is `done`, and the `note` that is shown beside the bar."""
        self._display.update(self._task, completed=done, note=note)
        if console.is_terminal:
            return
        if time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            console.print(self._format_line(done, note))

    def _format_line(self, done: float, note: str) -> str:
        line = self._label
        if self._total:
            fraction = min(done / self._total, 1.0)
            line += f" [{'#' * round(20 * fraction):<20}] {fraction:4.0%}"
        line += f" {note}"
        if seconds_left := self._display.tasks[0].time_remaining:
            line += f", {datetime.timedelta(seconds=round(seconds_left))} left"
        return line


@contextlib.contextmanager
def progress(label: str, total: float | None = None, done: float = 0) -> Iterator[ProgressBar]:
    """Show a progress bar while the `with` block runs.

    Args:
        label: What is being done.
        total: The amount of work, in any unit, or None if it is unknown.
        done: How much of the work is already done, as when a job resumes.
    """
    label_column = Column(no_wrap=True, max_width=36)
    note_column = Column(no_wrap=True, ratio=1)
    with Progress(
        TextColumn("{task.description}", markup=False, table_column=label_column),
        BarColumn(14),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[note]}", markup=False, table_column=note_column),
        console=console,
        speed_estimate_period=_SPEED_WINDOW_SECONDS,
        expand=True,
        transient=True,
        disable=not console.is_terminal,
    ) as display:
        yield ProgressBar(display, label, total, done)


# Tables


def print_table(columns: dict[str, tuple[str, str]], rows: list[dict[str, Any]]) -> None:
    """Print a table to standard output.

    On a terminal, cells wrap between words to fit its width. No word or number is ever cut.

    Args:
        columns: The heading and the format string of each column, by its key in the rows, as in
            `{"ms": ("Time (ms)", "{:.2f}")}`.
        rows: The values of each row. A value that is missing or None leaves its cell empty.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    cells_by_column = []
    for key, (heading, template) in columns.items():
        cells = ["" if row.get(key) is None else template.format(row[key]) for row in rows]
        words = " ".join([heading, *cells]).split()
        longest_word = max(map(cell_len, words), default=0)
        table.add_column(heading, justify="right", min_width=longest_word)
        cells_by_column.append(cells)
    for row_cells in zip(*cells_by_column, strict=True):
        table.add_row(*row_cells)

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_TABLE_WIDTH
    stdout = Console(markup=False, highlight=False, emoji=False, width=width)
    stdout.print("", table, "", crop=False)
