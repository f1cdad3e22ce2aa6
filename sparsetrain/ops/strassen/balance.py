"""Scales that bring everything Strassen adds together to one magnitude.

Unbalanced, a channel 256 times the rest drowns the channel that it is summed with. Powers of two
change no digit, so they cost no accuracy themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

RowNorms = Callable[[Tensor, Tensor | None], Tensor]

_NORM = 2.0**13  # of a scaled row, at most. So a sum of four entries fits fp16
_LIMIT = 2.0**100


class Scales(NamedTuple):
    """For one operand [outer, depth]."""

    outer: Tensor | None = None
    depth: Tensor | None = None
    unscale: Tensor | None = None
    """Undoes `outer`. It is 0 for a row of zeros, whose results are then exactly zero."""


def _power_of_two(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded down. 1 where there is nothing to go by."""
    usable = torch.where(values.isfinite() & (values > 0), values, 1.0)
    bounded = usable if dtype == torch.float64 else usable.clamp(1 / _LIMIT, _LIMIT)
    return (bounded.view(torch.int64) >> 52 << 52).view(torch.float64).to(dtype)


def _outer(x: Tensor, depth: Tensor | None, norms: RowNorms, dtype: torch.dtype) -> Scales:
    norm = norms(x, depth)
    scale = _power_of_two(_NORM / norm, dtype)
    return Scales(scale, depth, torch.where(norm == 0, 0.0, 1 / scale))


def balance(a: Tensor, b: Tensor | None, norms: RowNorms) -> tuple[Scales, Scales]:
    """For A Bᵀ, or A Aᵀ without `b`. `norms(x, weights)` gives the fp64 norms of the rows of x ⊙ weights."""
    if not a.is_floating_point():
        return Scales(), Scales()
    dtype = torch.float64 if a.dtype == torch.float64 else torch.float32
    if b is None:
        return (scales := _outer(a, None, norms, dtype)), scales
    of_a, of_b = norms(a.T, None), norms(b.T, None)
    even = _power_of_two((2 * of_b / of_a).sqrt(), dtype)
    # Where one side is all zeros, the other only adds noise. Infinity times zero is still NaN.
    for_a, for_b = torch.where(of_b == 0, 0.0, even), torch.where(of_a == 0, 0.0, 1 / even)
    return _outer(a, for_a, norms, dtype), _outer(b, for_b, norms, dtype)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """fp16 holds a sum of two bf16, fp8 or int8 numbers of like size without rounding."""
    return dtype if dtype.itemsize > 2 else torch.float16
