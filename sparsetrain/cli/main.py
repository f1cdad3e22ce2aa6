"""The `sparsetrain` program: its commands, its messages, and its errors without tracebacks."""

import sys
from typing import Annotated

import typer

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
    simulate,
    train,
)
from sparsetrain.cli.options import warn_of_repeated_text
from sparsetrain.common.console import print_always, route_messages
from sparsetrain.common.errors import UserError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command(context_settings=train.TAKES_KEYS)(train.train)
app.command(context_settings=train.TAKES_KEYS)(train.prepare)
app.command()(report.report)
app.command()(export.export)
app.command("eval")(evaluate.evaluate)
app.command()(generate.generate)
app.command()(compress.hessians)
app.command()(compress.quantize)
app.command()(compress.prune)
app.command()(compress.thresholds)
app.command()(doctor.doctor)
app.command()(atlas.probe)
app.command()(atlas.atlas)
app.command()(simulate.simulate)
app.add_typer(bench.app, name="bench")

for _command in (*app.registered_commands, *bench.app.registered_commands):
    _command.short_help = (_command.callback.__doc__ or "").partition("\n")[
        0
    ]  # or the list cuts it short


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Train sparse LLMs faster than dense ones, exactly."""


def main() -> None:
    route_messages()
    warn_of_repeated_text(sys.argv)
    try:
        app()
    except (UserError, OSError) as error:
        print_always(f"Error: {error}")
        sys.exit(1)
