"""The form in which a layer decodes fastest, from a model of each product's time that was fitted on an H100.

Every product costs a fixed time, and a share of the time that reading the dense weight takes. `bench spmspv` shows
what the model expects beside what it measures.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

DENSE, BY_COLUMN, THREE_LAYER, RLC_CSC = "dense", "by column", "three-layer", "RLC-CSC"

_WEIGHTS_PER_US = 1.5e6
_FIXED_US = {DENSE: 3.0, BY_COLUMN: 4.0, THREE_LAYER: 5.0, RLC_CSC: 4.3}
_MASKING_US = 2.0  # where a threshold takes a kernel of its own
_SPMM_TOKENS = 64  # in one pass


class Use(NamedTuple):
    weights: int
    weight_density: float
    input_density: float
    """The share of the inputs that pass the threshold."""
    tokens: int


def most_skipping_tokens(packed: bool) -> int:
    """Each token reads its own columns. For more tokens, cuBLAS is faster, even if it needs the weight expanded."""
    return 4 if packed else 1


def estimated_us(form: str, use: Use) -> float:
    weights, density, passing, tokens = use
    reading, masking = weights / _WEIGHTS_PER_US, _MASKING_US if passing < 1 else 0.0
    if form in (BY_COLUMN, RLC_CSC) and tokens <= most_skipping_tokens(form == RLC_CSC):
        column = max(1.6 * density, 0.33 + 0.8 * density) if form == RLC_CSC else 1.06
        return _FIXED_US[form] + reading * tokens * passing * column
    if form == THREE_LAYER:
        one_pass = max(0.62, 0.6 + 2 * (density - 0.47)) + 0.38 * min(tokens / _SPMM_TOKENS, 1) ** 2
        return (
            masking
            + _FIXED_US[form]
            + reading * min(one_pass * math.ceil(tokens / _SPMM_TOKENS), 2.7)
        )
    expanding = _FIXED_US[DENSE] + reading * (1.2 + 1.2 * density) if form == RLC_CSC else 0.0
    return masking + expanding + _FIXED_US[DENSE] + reading


def fastest_form(forms: Collection[str], use: Use) -> str:
    """The first of them, in a tie."""
    return min(forms, key=lambda form: estimated_us(form, use))
