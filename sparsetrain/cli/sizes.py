"""Parse the sizes that the measuring commands take, such as `4096x4096x8192:nt`."""

import re
from typing import TYPE_CHECKING

from sparsetrain.common.errors import UserError

if TYPE_CHECKING:
    from sparsetrain.atlas.records import OpProblem

MATMUL_HELP = (
    "A GEMM's MxNxK, with the layout :nn, :nt (the default: a Linear's forward) or :tn. Repeatable."
)
GRAM_HELP = "FEATURESxTOKENS, with :nt for X Xᵀ in place of XᵀX. Repeatable."

# Each op's example size, and its layouts, of which the first is the default.
_OP_SYNTAX = {
    "matmul": ("4096x4096x8192:nt", ("nt", "nn", "tn", "tt")),
    "gram": ("4096x16384", ("tn", "nt")),
    "ffn": ("16384x2048x5632", ("nt",)),
    "spmm": ("256x13824x5120", ("nt",)),
}
_MAX_DIMENSION = 2**30


def _parse_size(
    text: str, subject: str, example: str, layouts: tuple[str, ...]
) -> tuple[tuple[int, ...], str]:
    """Return the shape and the layout in `text`, which must have as many dimensions as `example`.

    `subject` is what an error message calls the thing that has this size.
    """
    dimensions, _, layout = text.lower().partition(":")
    numbers = re.split(r"\s*[x×]\s*", dimensions.strip())
    if len(numbers) != example.count("x") + 1 or not all(
        re.fullmatch(r"[0-9]{1,10}", number) and 2 <= int(number) <= _MAX_DIMENSION
        for number in numbers
    ):
        raise UserError(
            f"A size of {subject} is written like {example}, with numbers from 2 to 2³⁰, "
            f"not {text!r}."
        )
    if layout and layout not in layouts:
        raise UserError(f"The layout of {subject} is one of {', '.join(layouts)}, not {layout!r}.")
    return tuple(map(int, numbers)), layout or layouts[0]


def parse_problems(op: str, texts: list[str] | None, dtype: str) -> list["OpProblem"]:
    """Return a problem of `op` in `dtype` for each size in `texts`."""
    from sparsetrain.atlas.records import OpProblem

    example, layouts = _OP_SYNTAX[op]
    sizes = [_parse_size(text, op, example, layouts) for text in texts or ()]
    return [OpProblem(op, dtype, layout, shape) for shape, layout in sizes]


def parse_layer_sizes(texts: list[str] | None) -> list[tuple[int, ...]]:
    """Return the (outputs, inputs) of each linear layer in `texts`."""
    return [_parse_size(text, "a layer", "28672x7168", ("nt",))[0] for text in texts or ()]
