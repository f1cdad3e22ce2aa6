"""The variant of one level of Strassen that large bf16 GEMMs take.

It moves fewer bytes than sums in fp16 do. All scales come from a sample, and cuBLAS reads the four
blocks that are operands by themselves *raw*: in place, and unscaled. The sums that meet those must
be in bf16 too. Their rounding can spoil a row or column of C, and so can a misleading sample. So
the pass that adds up the products also estimates the error, and a plain GEMM repairs what is bad.

A product's rounding error goes by its size. An entry's *noise* is thus the sum of the squares of
its bf16 products. Those may be small by chance, so a share of all seven squares is added. Its
*excess* is noise - MAX_NOISE × entry².

A product is also small where its own terms cancel, and its rounding error is then no smaller. So
every entry gets a further excess, the *floor*, which goes by the size that it would have if the
operands were uncorrelated. A row or column is bad if its excesses add up to over 0.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.ops.strassen.algorithm import (
    Norms,
    OperandScales,
    SubGemm,
    look_at_sample,
    sample_size,
    to_scale,
)

SHARED_NOISE = 0.2
"""The weight with which the square of every product counts in the noise of all four entries."""
MAX_NOISE = 12.0
"""Three times the noise of Gaussian data, whose error is about 1.5 times that of a plain GEMM."""

# The floor over an uncorrelated entry's mean square. The excess of Gaussian data is about -8 times
# that square, so a row is bad if its entries are half as large as expected.
_FLOOR = 2.0

# A GEMM with a shorter side cannot win in 16 bits, so it gives up no accuracy for speed.
_MIN_SIZE = 8192
# Operands with heavier tails, or more rows that look empty, would need too many repairs.
_MAX_KURTOSIS = 6.0
_MAX_BLANK_SHARE = 1 / 64
# With a lower effective rank, the errors along a row or column are a few random numbers repeated,
# so that their sum strays too far from any estimate.
_MIN_RANK = 16.0
_GRID_SIZE = 512  # The kurtosis and the rank are those of so many rows and columns.
# The norm of a scaled row's sample. It leaves fp16 room for entries far above and below those seen.
_SAMPLE_NORM = 8.0
# A row with a larger share of C is always repaired. It would dominate the sums over the columns'
# entries, and the noise of one entry is too random to judge a column by.
_MAX_ROW_SHARE = 1 / 32
_ROWS_PER_REPAIR = 4096


class UnsuitedError(Exception):
    """Says why a plain GEMM must run. Sums in fp16 would be no faster, and less accurate."""


class Balance(NamedTuple):
    """What the samples of A and B show."""

    scales: list[OperandScales]
    """Those of A and of B."""
    floor: Tensor
    """A scalar: the floor of each entry of the scaled C."""


def has_raw_block(sub_gemm: SubGemm) -> bool:
    """Return whether one of the sub-GEMM's operands is a block by itself."""
    return 1 in (len(sub_gemm.a), len(sub_gemm.b))


def _look_gaussian(a: Tensor, b: Tensor) -> Tensor:
    """Return for A and for B whether a grid of its entries has light tails and a high rank."""
    size = min(_GRID_SIZE, *a.shape, len(b))

    def spread(length: int) -> slice:
        step = (length // size - 1) | 1  # An even step could meet only the starts of sequences.
        return slice(0, step * size, step)

    grids = torch.stack([x[spread(len(x)), spread(x.shape[1])] for x in (a, b)]).double()
    for dim in (1, 2, 1, 2):
        grids = F.normalize(grids, dim=dim, eps=1e-100)
    squares = grids.square()
    rows = squares.sum((1, 2))  # Each row now has a norm of 1, unless it is all zeros.
    kurtosis = size * squares.square().sum((1, 2)) / rows
    rank = rows.square() / (grids @ grids.mT).square().sum((1, 2))
    return (kurtosis < _MAX_KURTOSIS) & (rank > _MIN_RANK)


def _fill_zeros(norms: Tensor) -> Tensor:
    """Replace zeros by the mean, as a sample cannot show that a whole row is zero."""
    return torch.where(norms == 0, norms.mean(), norms)


def _sampled_columns(k_size: int) -> slice:
    """Return the columns that give the rows' scales. A few outliers can make up much of a norm."""
    return slice(2 * sample_size(k_size))


def _scale_rows(x: Tensor, k_scale: Tensor, norms: Norms) -> OperandScales:
    """Return the scales that bring the samples of x's rows to the same norm."""
    columns = _sampled_columns(x.shape[1])
    row_norms = norms.row_norms(x[:, columns], k_scale[columns])
    row_scale = to_scale(_SAMPLE_NORM / _fill_zeros(row_norms), torch.float32, power_of_two=False)
    return OperandScales(row_scale, k_scale, 1 / row_scale, is_blank=row_norms == 0)


def _noise_floor(a_columns: Tensor, b_columns: Tensor) -> Tensor:
    """Return `Balance.floor`, given the norms of A's and of B's columns after scaling along K."""
    squares = torch.stack([a_columns, b_columns]).square()
    shares = squares / squares[:, _sampled_columns(len(a_columns))].sum(1, keepdim=True)
    return _FLOOR * _SAMPLE_NORM**4 * shares.prod(0).sum()


def applies_to(a: Tensor, b: Tensor, levels: int) -> bool:
    """Return whether A [M, K] and B [N, K] have the dtype and the sizes for this variant."""
    return a.dtype == torch.bfloat16 and levels == 1 and min(*a.shape, len(b)) >= _MIN_SIZE


def balance_by_samples(a: Tensor, b: Tensor, norms: Norms) -> Balance:
    """Return the `Balance` of A [M, K] and B [N, K], or raise. This waits for the device."""
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsuitedError("a CUDA graph cannot check the result of a large bf16 GEMM")
    a_columns, b_columns = (look_at_sample(x, norms)[1] for x in (a, b))
    ratios = _fill_zeros(b_columns) / _fill_zeros(a_columns)
    k_scale = to_scale(ratios.sqrt(), torch.float32, power_of_two=False)
    scales = [_scale_rows(a, k_scale, norms), _scale_rows(b, 1 / k_scale, norms)]
    suits = _look_gaussian(a, b).all()
    for x_scales in scales:
        assert x_scales.is_blank is not None
        suits &= x_scales.is_blank.sum() <= _MAX_BLANK_SHARE * len(x_scales.is_blank)
    if not suits:
        raise UnsuitedError("an operand has heavy tails, a low rank or many rows of zeros")
    return Balance(scales, _noise_floor(a_columns * k_scale, b_columns / k_scale))


def excess_weights(scales: OperandScales) -> Tensor:
    """Return the weights with which the scaled rows of an operand count in a sum of excesses."""
    assert scales.row_unscale is not None
    return (scales.row_unscale / scales.row_unscale.max()).square()


def _bad_rows(scales: OperandScales, excess: Tensor, floor: Tensor) -> Tensor:
    """Return the indices of the rows that must be computed again. NaN makes a row bad too."""
    assert scales.is_blank is not None
    sizes = (excess * excess_weights(scales)).abs().nan_to_num(0.0, 0.0)
    is_good = (excess <= -floor) & (sizes <= _MAX_ROW_SHARE * sizes.sum()) & ~scales.is_blank
    return (~is_good).nonzero()[:, 0]


def repair(a: Tensor, b: Tensor, out: Tensor, balance: Balance, excesses: list[Tensor]) -> None:
    """Compute the bad rows and columns of `out` = A Bᵀ again, by a plain GEMM.

    Args:
        a: [M, K].
        b: [N, K].
        out: [M, N].
        balance: Rows with a blank sample have no true scale, and count as bad.
        excesses: [M] and [N]: the sums over each row and each column, without the floor.
    """
    floors = [balance.floor * excess_weights(other).sum() for other in balance.scales[::-1]]
    rows, columns = map(_bad_rows, balance.scales, excesses, floors)
    if len(rows) / len(a) + len(columns) / len(b) >= 1:
        torch.mm(a, b.T, out=out)
        return
    for indices, left, right, result in ((rows, a, b, out), (columns, b, a, out.T)):
        for start in range(0, len(indices), _ROWS_PER_REPAIR):
            chunk = indices[start : start + _ROWS_PER_REPAIR]
            result[chunk] = left.index_select(0, chunk) @ right.T
