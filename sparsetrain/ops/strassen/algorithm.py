"""What both backends of Strassen's C = A Bᵀ share: the sub-GEMMs, and the balancing of A and B.

One level of Strassen's method cuts each matrix into 2 × 2 blocks, and computes C from 7 sub-GEMMs
instead of 8. Each multiplies a signed sum of A's blocks by a signed sum of B's. Two levels need 49
instead of 64.

Those sums add unrelated rows and columns together, so a channel 256 times the size of the rest
would drown the channel that it is summed with. Both operands are therefore scaled to a common
magnitude first. The scales are powers of two, which change no digit and so cost no accuracy.
"""

import functools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The largest norm of a scaled row. A sum of four entries then still fits in fp16.
_MAX_ROW_NORM = 2.0**13
# fp32 scales stay between this and its reciprocal.
_MAX_SCALE = 2.0**100
_MAX_EXCLUDED_TOKENS = 512

Term = tuple[int, int, int]
"""A block's row and column, and its sign. B's blocks are indexed as B is stored, [N, K]."""


class SubGemm(NamedTuple):
    """One sub-GEMM: the sum of the blocks `a`, times the sum of `b`, is added to the blocks `c`."""

    a: list[Term]
    b: list[Term]
    c: list[Term]


_ONE_LEVEL = [
    SubGemm(a=[(0, 0, 1), (1, 1, 1)], b=[(0, 0, 1), (1, 1, 1)], c=[(0, 0, 1), (1, 1, 1)]),
    SubGemm(a=[(1, 0, 1), (1, 1, 1)], b=[(0, 0, 1)], c=[(1, 0, 1), (1, 1, -1)]),
    SubGemm(a=[(0, 0, 1)], b=[(1, 0, 1), (1, 1, -1)], c=[(0, 1, 1), (1, 1, 1)]),
    SubGemm(a=[(1, 1, 1)], b=[(0, 1, 1), (0, 0, -1)], c=[(0, 0, 1), (1, 0, 1)]),
    SubGemm(a=[(0, 0, 1), (0, 1, 1)], b=[(1, 1, 1)], c=[(0, 0, -1), (0, 1, 1)]),
    SubGemm(a=[(1, 0, 1), (0, 0, -1)], b=[(0, 0, 1), (1, 0, 1)], c=[(1, 1, 1)]),
    SubGemm(a=[(0, 1, 1), (1, 1, -1)], b=[(0, 1, 1), (1, 1, 1)], c=[(0, 0, 1)]),
]


def _nest_terms(outer: list[Term], inner: list[Term]) -> list[Term]:
    """Return the terms that apply `inner` to the 2 × 2 sub-blocks of each block in `outer`."""
    return [
        (2 * outer_row + inner_row, 2 * outer_column + inner_column, outer_sign * inner_sign)
        for outer_row, outer_column, outer_sign in outer
        for inner_row, inner_column, inner_sign in inner
    ]


@functools.cache
def sub_gemms(levels: int) -> list[SubGemm]:
    """Return the 7 sub-GEMMs of one level, or the 49 of two."""
    if levels == 1:
        return _ONE_LEVEL
    return [
        SubGemm(
            a=_nest_terms(outer.a, inner.a),
            b=_nest_terms(outer.b, inner.b),
            c=_nest_terms(outer.c, inner.c),
        )
        for outer in sub_gemms(levels - 1)
        for inner in _ONE_LEVEL
    ]


def operand_sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums of blocks are stored and multiplied.

    fp16 holds the sum of two bf16, fp8 or int8 numbers of similar size without rounding.
    """
    return dtype if dtype.itemsize > 2 else torch.float16


class RowNorms(Protocol):
    """A backend's function for the norms of a matrix's rows."""

    def __call__(
        self, x: Tensor, weights: Tensor | None = None, *, max_norm: bool = False
    ) -> Tensor:
        """Return the fp64 norms of the rows of x ⊙ weights: Euclidean, or the largest magnitude."""


class OperandScales(NamedTuple):
    """The powers of two that one operand [rows, K] is multiplied by. Integers have none."""

    row_scale: Tensor | None = None
    """[rows]"""
    k_scale: Tensor | None = None
    """[K]"""
    row_unscale: Tensor | None = None
    """[rows]: undoes `row_scale`. It is 0 for a row of zeros, whose results are then exactly 0."""
    excluded_k: Tensor | None = None
    """For A Aᵀ: the indices along K where `k_scale` is zero. The caller must add their part."""


def _floor_to_power_of_two(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp64 `values` down to powers of two. Those not positive and finite become 1."""
    values = torch.where(values.isfinite() & (values > 0), values, 1.0)
    if dtype != torch.float64:
        values = values.clamp(1 / _MAX_SCALE, _MAX_SCALE)
    # Clear the 52 bits of the mantissa.
    return (values.view(torch.int64) >> 52 << 52).view(torch.float64).to(dtype)


def _scale_rows(
    x: Tensor, k_scale: Tensor | None, row_norms: RowNorms, dtype: torch.dtype
) -> OperandScales:
    """Return the scales that bring every row of x ⊙ k_scale to about the same norm."""
    norms = row_norms(x, k_scale)
    row_scale = _floor_to_power_of_two(_MAX_ROW_NORM / norms, dtype)
    row_unscale = torch.where(norms == 0, 0.0, 1 / row_scale)
    return OperandScales(row_scale=row_scale, k_scale=k_scale, row_unscale=row_unscale)


def _balance_gram(a: Tensor, row_norms: RowNorms) -> OperandScales:
    """Return the scales of A [features, tokens] for A Aᵀ.

    The tokens that hold the largest share of some feature's norm are excluded, since their
    rounding errors would not average out.
    """
    inverse_norms = (1 / row_norms(a)).nan_to_num(0.0, 0.0).clamp(max=_MAX_SCALE).float()
    largest_shares = row_norms(a.T, inverse_norms, max_norm=True)  # [tokens]
    excluded = largest_shares.topk(min(_MAX_EXCLUDED_TOKENS, len(largest_shares) // 8)).indices
    k_scale = torch.ones_like(largest_shares, dtype=torch.float32).index_fill_(0, excluded, 0)
    return _scale_rows(a, k_scale, row_norms, torch.float32)._replace(excluded_k=excluded)


def balance(
    a: Tensor, b: Tensor | None, row_norms: RowNorms
) -> tuple[OperandScales, OperandScales]:
    """Return the scales of A [M, K] and B [N, K] for A Bᵀ, or for A Aᵀ if `b` is None."""
    if not a.is_floating_point():
        return OperandScales(), OperandScales()
    if b is None:
        scales = _balance_gram(a, row_norms)
        return scales, scales

    # Give each column of A about the norm of B's, by reciprocal scales that cancel in the GEMM.
    dtype = torch.float64 if a.dtype == torch.float64 else torch.float32
    a_norms = row_norms(a.T)
    b_norms = row_norms(b.T)
    k_scale = _floor_to_power_of_two((2 * b_norms / a_norms).sqrt(), dtype)
    # Where one side's column is all zeros, the other's only adds noise, so it is zeroed too.
    # Infinity times zero still gives NaN, as it should.
    a_k_scale = torch.where(b_norms == 0, 0.0, k_scale)
    b_k_scale = torch.where(a_norms == 0, 0.0, 1 / k_scale)
    return _scale_rows(a, a_k_scale, row_norms, dtype), _scale_rows(b, b_k_scale, row_norms, dtype)
