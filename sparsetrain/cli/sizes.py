"""Sizes of products, as the command line takes them."""

import re
from typing import TYPE_CHECKING

from sparsetrain.common.errors import UserError

if TYPE_CHECKING:
    from sparsetrain.bench.ops.products import Problem


MATMUL_HELP = (
    "ROWSxCOLUMNSxDEPTH, with :nn, :nt (the default: a Linear's forward) or :tn. May be repeated."
)
GRAM_HELP = "FEATURESxTOKENS, with :nt for X Xᵀ. May be repeated."

_FORMS = {
    "matmul": ("4096x4096x8192:nt", ("nt", "nn", "tn", "tt")),
    "gram": ("4096x16384", ("tn", "nt")),
    "ffn": ("16384x2048x5632", ("nt",)),
    "spmm": ("256x13824x5120", ("nt",)),
    "a layer": ("28672x7168", ("nt",)),
}
_LARGEST = 2**30


def parse_problems(op: str, texts: list[str] | None, dtype: str) -> list["Problem"]:
    from sparsetrain.bench.ops.products import Problem

    (example, layouts), problems = _FORMS[op], []
    for text in texts or ():
        sizes, _, layout = text.lower().partition(":")
        parts = re.split(r"\s*[x×]\s*", sizes.strip())
        shape = tuple(int(part) if re.fullmatch(r"[0-9]{1,10}", part) else 0 for part in parts)
        if len(shape) != example.count("x") + 1 or not all(1 < size <= _LARGEST for size in shape):
            raise UserError(
                f"A size of {op} is written like {example}, with numbers from 2 to 2³⁰, not {text!r}."
            )
        if layout and layout not in layouts:
            raise UserError(f"The layout of {op} is one of {', '.join(layouts)}, not {layout!r}.")
        problems.append(Problem(op, dtype, layout or layouts[0], shape))
    return problems
