"""Arguments that mean the same in every command that takes them."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sparsetrain.common.dtype_names import short_dtype

if TYPE_CHECKING:
    import torch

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
            log.warning(
                "Warning: only the last %s is read. For several files, give a folder or a quoted glob.",
                flag,
            )


def given_dtype(name: str | None) -> str | None:
    """`auto` is the same as no choice."""
    return None if name in (None, "auto") else short_dtype(str(name))


def usual_dtype(given: str | None, device: "torch.device") -> str:
    return given or ("bf16" if device.type == "cuda" else "fp32")


def sparsity_points(
    weights: list[float] | None, inputs: list[float] | None
) -> list[tuple[float, float]]:
    """Every pair of a share of zeros among the weights and one among the inputs."""
    return [
        (zeros, silent) for zeros in weights or USUAL_SPARSITIES for silent in inputs or [zeros]
    ]


DATA_HELP = "A file, a folder, a glob or a Hugging Face dataset."
_DTYPE_HELP = "auto (bf16 on a GPU, fp32 on a CPU), bf16, fp16, fp32, tf32, fp64, fp8 or int8. [default: auto]"
USUAL_SPARSITIES = (0.5, 0.7)

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run, a Hugging Face folder or a Hub name.", callback=not_empty
    ),
]
Data = Annotated[str, typer.Option(metavar="PATH", help=DATA_HELP, callback=not_empty)]
SeqLen = Annotated[
    int | None, typer.Option(min=1, help="[default: 2048, or the model's positions]")
]
TextField = Annotated[str, typer.Option(help="The field or column that holds the text.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    str, typer.Option(help="auto (bf16 on a GPU, fp32 on a CPU), fp32, bf16 or fp16.")
]
Compile = Annotated[
    bool | None, typer.Option(help="Compile the blocks for decoding. [default: on a GPU]")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Dtype = Annotated[str | None, typer.Option(help=_DTYPE_HELP, callback=given_dtype)]
Seconds = Annotated[
    float,
    typer.Option(min=0, max=60, help="How long each path runs on end, in each of four rounds."),
]
Sparsities = Annotated[list[float] | None, typer.Option(help="Repeatable. [default: 0.5 and 0.7]")]
ActivationSparsities = Annotated[
    list[float] | None, typer.Option(help="Repeatable. [default: that of the weights]")
]
