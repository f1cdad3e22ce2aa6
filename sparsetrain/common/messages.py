"""What a process of ours prints: our own messages, briefly, and none of the libraries' chatter."""

import logging
import sys
import warnings
from typing import Any

from sparsetrain.common.errors import FallbackWarning
from sparsetrain.common.progress import ConsoleHandler, console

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

    def show_briefly(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, FallbackWarning):
            print_always(f"Warning: {message}")
        else:
            show(message, category, *where, **more)

    warnings.showwarning = show_briefly  # type: ignore[assignment]


def announce_loading() -> None:
    """Call it before the imports, which take seconds and have no progress to show."""
    if console.is_terminal and "torch" not in sys.modules:
        console.print("Loading PyTorch...", style="dim")


def fall_silent() -> None:
    """For every rank but the first."""
    console.quiet = True


def print_always(text: str) -> None:
    """For what may concern a single rank."""
    quiet, console.quiet = console.quiet, False
    console.print(text)
    console.quiet = quiet
