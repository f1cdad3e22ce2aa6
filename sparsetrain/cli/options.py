"""The arguments and flags that several commands share, as annotated types for Typer.

A flag takes its name from the command's parameter: `seq_len: SeqLen` becomes `--seq-len`.
"""

import logging
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparsetrain.common.dtype_names import short_dtype

if TYPE_CHECKING:
    import torch

    from sparsetrain.inference.packing.prepare import PackMode

log = logging.getLogger(__name__)


# Models and text


def not_empty(name: str | None) -> str | None:
    """Refuse an empty path. An unset shell variable would otherwise mean the working folder."""
    if name == "":
        raise typer.BadParameter("It is empty.")
    return name


def _takes_one_value(app: typer.Typer, arguments: list[str], flag: str) -> bool:
    """Return whether the command that `arguments` name has `flag`, and it is not repeatable."""
    command: Any = typer.main.get_command(app)
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    return any(flag in option.opts and not option.multiple for option in command.params)


def warn_of_repeated_data_flags(app: typer.Typer, arguments: list[str]) -> None:
    """Warn if --data or --eval-data is given twice, and Typer would keep only the last value."""
    flags = [argument.partition("=")[0] for argument in arguments]
    for flag in ("--data", "--eval-data"):
        if flags.count(flag) > 1 and _takes_one_value(app, arguments, flag):
            log.warning(
                "Warning: only the last %s is read. "
                "For several files, give a folder or a quoted glob.",
                flag,
            )


DATA_HELP = "A file, a folder, a glob or a Hugging Face dataset."

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run, a Hugging Face folder or a Hub name.", callback=not_empty
    ),
]
Data = Annotated[str, typer.Option(metavar="PATH", help=DATA_HELP, callback=not_empty)]
TextField = Annotated[str, typer.Option(help="The field or column that holds the text.")]
KeepSpecialTokens = Annotated[
    bool,
    typer.Option(
        "--keep-special-tokens",
        help="Keep the special tokens that the text spells out, as a rendered chat needs.",
    ),
]
SeqLen = Annotated[
    int | None,
    typer.Option(
        min=1, help="Tokens in a sequence. [default: 2048, or the model's context if shorter]"
    ),
]


# Running a model

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    str, typer.Option(help="auto (bf16 on a GPU, fp32 on a CPU), fp32, bf16 or fp16.")
]
Compile = Annotated[
    bool | None, typer.Option(help="Compile the decoder layers for decoding. [default: on a GPU]")
]
Pack = Annotated[
    bool | None,
    typer.Option(
        help="Pack every pruned layer, or run everything dense. "
        "[default: pack where it is faster, and keep quantized weights packed]"
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def pack_mode(pack: bool | None) -> "PackMode":
    """Return the mode that --pack, --no-pack or neither of them stands for."""
    if pack is None:
        return "if_faster"
    return "always" if pack else "never"


# Measuring single ops


def parse_dtype(name: str | None) -> str | None:
    """Return the short name of a --dtype, or None if it is `auto` or was not given."""
    if name is None or name == "auto":
        return None
    return short_dtype(name)


def dtype_or_default(name: str | None, device: "torch.device") -> str:
    """Return `name`, or if none was given, bf16 on a GPU and fp32 on a CPU."""
    if name:
        return name
    return "bf16" if device.type == "cuda" else "fp32"


DEFAULT_SPARSITIES = (0.5, 0.7)


def sparsity_points(
    weights: list[float] | None, inputs: list[float] | None
) -> list[tuple[float, float]]:
    """Return each pair of a weight sparsity and an activation sparsity to measure.

    Args:
        weights: The weight sparsities. They default to `DEFAULT_SPARSITIES`.
        inputs: The activation sparsities. By default, each weight sparsity is paired with itself.
    """
    return [
        (weight_sparsity, activation_sparsity)
        for weight_sparsity in weights or DEFAULT_SPARSITIES
        for activation_sparsity in inputs or [weight_sparsity]
    ]


# A single op can be measured in more dtypes than `Precision` offers for a whole model.
Dtype = Annotated[
    str | None,
    typer.Option(
        help="auto (bf16 on a GPU, fp32 on a CPU), bf16, fp16, fp32, tf32, fp64, fp8 or int8. "
        "[default: auto]",
        callback=parse_dtype,
    ),
]
Seconds = Annotated[
    float,
    typer.Option(min=0, max=60, help="How long each path runs nonstop, in each of four rounds."),
]
Sparsities = Annotated[
    list[float] | None,
    typer.Option(help="The share of weights that are zero. Repeatable. [default: 0.5 and 0.7]"),
]
ActivationSparsities = Annotated[
    list[float] | None,
    typer.Option(
        help="The share of inputs that are zero. Repeatable. [default: that of the weights]"
    ),
]
