"""Arguments that mean the same in every command that takes a model."""

import logging
from collections.abc import Sequence
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def not_empty(name: str | None) -> str | None:
    """An unset shell variable would otherwise stand for the working folder."""
    if name == "":
        raise typer.BadParameter("It is empty.")
    return name


def warn_of_repeated_text(arguments: Sequence[str]) -> None:
    flags = [argument.partition("=")[0] for argument in arguments]
    for flag in ("--data", "--eval-data"):
        if flags.count(flag) > 1:
            log.warning("Warning: only the last %s is read. For several files, give a folder or a quoted glob.", flag)


DATA_HELP = "A file, a folder, a glob or a Hugging Face dataset."

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a Hugging Face folder or a Hub name.", callback=not_empty)
]
Data = Annotated[str, typer.Option(metavar="PATH", help=DATA_HELP, callback=not_empty)]
SeqLen = Annotated[int | None, typer.Option(min=1, help="[default: 2048, or the model's positions]")]
TextField = Annotated[str, typer.Option(help="The field or column that holds the text.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="auto (bf16 on a GPU, fp32 on a CPU), fp32, bf16 or fp16.")]
Compile = Annotated[bool | None, typer.Option(help="Compile the blocks for decoding. [default: on a GPU]")]
