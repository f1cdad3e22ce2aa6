"""Sizes of products, as the command line takes them."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from sparsetrain.common.errors import UserError
from sparsetrain.common.spelling import short_dtype

if TYPE_CHECKING:
    from sparsetrain.bench.products import Problem


def given_dtype(name: str | None) -> str | None:
    """`auto` is the same as no choice."""
    return None if name in (None, "auto") else short_dtype(str(name))


_DTYPE_HELP = "auto (bf16 on a GPU, fp32 on a CPU), bf16, fp16, fp32, tf32, fp64, fp8 or int8. [default: auto]"

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Dtype = Annotated[str | None, typer.Option(help=_DTYPE_HELP, callback=given_dtype)]
Seconds = Annotated[float, typer.Option(min=0, max=60, help="How long each path runs on end, in each of four rounds.")]
Sparsities = Annotated[list[float] | None, typer.Option(help="Repeatable. [default: 0.5 and 0.7]")]
ActivationSparsities = Annotated[list[float] | None, typer.Option(help="Repeatable. [default: that of the weights]")]
USUAL_SPARSITIES = (0.5, 0.7)
MATMUL_HELP = "ROWSxCOLUMNSxDEPTH, with :nn, :nt (the default: a Linear's forward) or :tn. May be repeated."
GRAM_HELP = "FEATURESxTOKENS, with :nt for X Xᵀ. May be repeated."

_FORMS = {
    "matmul": ("4096x4096x8192:nt", ("nt", "nn", "tn", "tt")),
    "gram": ("4096x16384", ("tn", "nt")),
    "ffn": ("16384x2048x5632", ("nt",)),
    "spmm": ("256x13824x5120", ("nt",)),
    "a layer": ("28672x7168", ("nt",)),
}
_LARGEST = 2**30


def usual_dtype(given: str | None) -> str:
    import torch

    return given or ("bf16" if torch.cuda.is_available() else "fp32")


def sparsity_points(weights: list[float] | None, inputs: list[float] | None) -> list[tuple[float, float]]:
    """Every pair of a share of zeros among the weights and one among the inputs."""
    return [(zeros, silent) for zeros in weights or USUAL_SPARSITIES for silent in inputs or [zeros]]


def parse_problems(op: str, texts: list[str] | None, dtype: str) -> list["Problem"]:
    from sparsetrain.bench.products import Problem

    (example, layouts), problems = _FORMS[op], []
    for text in texts or ():
        sizes, _, layout = text.lower().partition(":")
        parts = re.split(r"\s*[x×]\s*", sizes.strip())
        shape = tuple(int(part) if re.fullmatch(r"[0-9]{1,10}", part) else 0 for part in parts)
        if len(shape) != example.count("x") + 1 or not all(1 < size <= _LARGEST for size in shape):
            raise UserError(f"A size of {op} is written like {example}, with numbers from 2 to 2³⁰, not {text!r}.")
        if layout and layout not in layouts:
            raise UserError(f"The layout of {op} is one of {', '.join(layouts)}, not {layout!r}.")
        problems.append(Problem(op, dtype, layout or layouts[0], shape))
    return problems
