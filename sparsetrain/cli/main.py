"""The `sparsetrain` program: its list of commands, its --help, and its entry point."""

import inspect
import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sparsetrain import __version__
from sparsetrain.cli import (
    atlas,
    bench,
    compress,
    doctor,
    evaluate,
    export,
    generate,
    report,
    serve,
    simulate,
    train,
)
from sparsetrain.cli.options import warn_of_repeated_data_flags
from sparsetrain.cli.sweeps import add_train_command
from sparsetrain.common.console import configure_logging, print_always
from sparsetrain.common.errors import UserError, traceback_if_wanted


class CommandsByTask(TyperGroup):
    """A command group whose --help lists its commands under headings, as plain text.

    A command's heading is its `rich_help_panel`. Typer itself shows those only through Rich, which
    takes brackets in help texts for markup. Its plain list also cuts long summaries short.
    """

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        name_width = max(map(len, self.commands))
        rows_by_heading: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            first_paragraph = inspect.cleandoc(command.help or "").partition("\n\n")[0]
            summary = " ".join(first_paragraph.split())
            rows_by_heading.setdefault(heading, []).append((name.ljust(name_width), summary))
        for heading, rows in rows_by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=CommandsByTask,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)

# --help lists the commands in this order.
_TRAIN = "Train"
app.command("train", rich_help_panel=_TRAIN, context_settings=train.ACCEPT_UNKNOWN_FLAGS)(
    train.train
)
app.command("prepare", rich_help_panel=_TRAIN, context_settings=train.ACCEPT_UNKNOWN_FLAGS)(
    train.prepare
)
app.command("report", rich_help_panel=_TRAIN)(report.report)
app.command("export", rich_help_panel=_TRAIN)(export.export)

_COMPRESS = "Compress"
app.command("quantize", rich_help_panel=_COMPRESS)(compress.quantize)
app.command("prune", rich_help_panel=_COMPRESS)(compress.prune)
app.command("thresholds", rich_help_panel=_COMPRESS)(compress.thresholds)
app.command("hessians", rich_help_panel=_COMPRESS)(compress.hessians)

_RUN = "Run a model"
app.command("generate", rich_help_panel=_RUN)(generate.generate)
app.command("serve", rich_help_panel=_RUN)(serve.serve)
app.command("eval", rich_help_panel=_RUN)(evaluate.evaluate)

_MEASURE = "Measure and check a machine"
app.command("doctor", rich_help_panel=_MEASURE)(doctor.doctor)
app.command("probe", rich_help_panel=_MEASURE)(atlas.probe)
app.command("atlas", rich_help_panel=_MEASURE)(atlas.atlas)
app.command("simulate", rich_help_panel=_MEASURE)(simulate.simulate)
app.add_typer(bench.app, name="bench", rich_help_panel=_MEASURE, cls=CommandsByTask)


def _print_version(requested: bool) -> None:
    if requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Train, compress and run sparse LLMs."""


def main() -> None:
    """Run the command in `sys.argv`, and report a user's mistake without a traceback."""
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not be UTF-8.
    warn_of_repeated_data_flags(app, sys.argv[1:])
    try:
        app(add_train_command(sys.argv[1:]))
    except (UserError, OSError) as error:
        print_always(f"Error: {error}{traceback_if_wanted(error)}")
        sys.exit(1)
