"""Scales that bring everything Strassen adds together to one magnitude.

Unbalanced, a channel 256 times the rest drowns the channel that it is summed with. Powers of two
change no digit, so they cost no accuracy themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

RowNorms = Callable[[Tensor, Tensor | None, bool], Tensor]
"""(x, weights, peak) → the fp64 norms of the rows of x ⊙ weights: Euclidean, or with `peak` their largest entries."""

_NORM = 2.0**13  # of a scaled row, at most. So a sum of four entries fits fp16
_LIMIT = 2.0**100
_MOST_SET_ASIDE = 512


class Scales(NamedTuple):
    """For one operand [outer, depth]."""

    outer: Tensor | None = None
    depth: Tensor | None = None
    unscale: Tensor | None = None
    """Undoes `outer`. It is 0 for a row of zeros, whose results are then exactly zero."""
    left_out: Tensor | None = None
    """Of A Aᵀ: the places in depth that `depth` turns to zero, and a plain product must add."""


def _power_of_two(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded down. 1 where there is nothing to go by."""
    usable = torch.where(values.isfinite() & (values > 0), values, 1.0)
    bounded = usable if dtype == torch.float64 else usable.clamp(1 / _LIMIT, _LIMIT)
    return (bounded.view(torch.int64) >> 52 << 52).view(torch.float64).to(dtype)


def _outer(x: Tensor, depth: Tensor | None, norms: RowNorms, dtype: torch.dtype) -> Scales:
    norm = norms(x, depth, False)
    scale = _power_of_two(_NORM / norm, dtype)
    return Scales(scale, depth, torch.where(norm == 0, 0.0, 1 / scale))


def _balance_gram(a: Tensor, norms: RowNorms) -> Scales:
    """Leave out the tokens that hold most of some feature: their roundings would not average out."""
    shares = norms(
        a.T, (1 / norms(a, None, False)).nan_to_num(0.0, 0.0).clamp(max=_LIMIT).float(), True
    )
    left_out = shares.topk(min(_MOST_SET_ASIDE, len(shares) // 8)).indices
    counted = torch.ones_like(shares, dtype=torch.float32).index_fill_(0, left_out, 0)
    return _outer(a, counted, norms, torch.float32)._replace(left_out=left_out)


def balance(a: Tensor, b: Tensor | None, norms: RowNorms) -> tuple[Scales, Scales]:
    """For A Bᵀ, or A Aᵀ without `b`."""
    if not a.is_floating_point():
        return Scales(), Scales()
    dtype = torch.float64 if a.dtype == torch.float64 else torch.float32
    if b is None:
        return (scales := _balance_gram(a, norms)), scales
    of_a, of_b = norms(a.T, None, False), norms(b.T, None, False)
    even = _power_of_two((2 * of_b / of_a).sqrt(), dtype)
    # Where one side is all zeros, the other only adds noise. Infinity times zero is still NaN.
    for_a, for_b = torch.where(of_b == 0, 0.0, even), torch.where(of_a == 0, 0.0, 1 / even)
    return _outer(a, for_a, norms, dtype), _outer(b, for_b, norms, dtype)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """fp16 holds a sum of two bf16, fp8 or int8 numbers of like size without rounding."""
    return dtype if dtype.itemsize > 2 else torch.float16
