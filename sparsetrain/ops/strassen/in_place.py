"""The variant of one level of Strassen that large bf16 GEMMs take, if a sample shows that it suits.

It moves fewer bytes than sums in fp16 do. All scales come from a sample, and cuBLAS reads the four
blocks that are operands by themselves *raw*: in place, and unscaled. The sums that meet those must
be in bf16 too. Their rounding can spoil a row or column of C, and so can a misleading sample. So
the pass that adds up the products also estimates the error, and a plain GEMM repairs what is bad.

A product's rounding error goes by its size. An entry's *noise* is thus the sum of the squares of
its bf16 products. Those may be small by chance, so a share of all seven squares is added. Its
*excess* is noise - MAX_NOISE × entry², and a row or column is bad if its excesses add up to over 0.
"""

import torch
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

# A GEMM with a shorter side cannot win in 16 bits, so it gives up no accuracy for speed.
_MIN_SIZE = 8192
# Operands with heavier tails, or more rows that look empty, would need too many repairs.
_MAX_KURTOSIS = 6.0
_MAX_BLANK_SHARE = 1 / 64
_CORNER_SIZE = 512  # The kurtosis is that of so many rows and columns.
# The norm of a scaled row's sample. It leaves fp16 room for entries far above and below those seen.
_SAMPLE_NORM = 8.0
# A row with a larger share of C is always repaired. It would dominate the sums over the columns'
# entries, and the noise of one entry is too random to judge a column by.
_MAX_ROW_SHARE = 1 / 32
_ROWS_PER_REPAIR = 4096


def has_raw_block(sub_gemm: SubGemm) -> bool:
    """Return whether one of the sub-GEMM's operands is a block by itself."""
    return 1 in (len(sub_gemm.a), len(sub_gemm.b))


def _kurtosis(x: Tensor) -> Tensor:
    """Return the kurtosis of x's corner with rows and columns balanced. A Gaussian has 3."""
    squares = x[:_CORNER_SIZE, :_CORNER_SIZE].double().square()
    for dim in (0, 1, 0, 1):
        squares /= squares.nanmean(dim, keepdim=True)  # Rows of zeros become NaN, and drop out.
    return squares.square().nanmean()


def _fill_zeros(norms: Tensor) -> Tensor:
    """Replace zeros by the mean, as a sample cannot show that a whole row is zero."""
    return torch.where(norms == 0, norms.mean(), norms)


def _scale_rows(x: Tensor, k_scale: Tensor, norms: Norms) -> OperandScales:
    """Return the scales that bring the samples of x's rows to the same norm."""
    # A few outlier columns can make up much of a norm, so this sample is twice as long.
    columns = 2 * sample_size(x.shape[1])
    row_norms = norms.row_norms(x[:, :columns], k_scale[:columns])
    row_scale = to_scale(_SAMPLE_NORM / _fill_zeros(row_norms), torch.float32, power_of_two=False)
    return OperandScales(row_scale, k_scale, 1 / row_scale, is_blank=row_norms == 0)


def sampled_scales(a: Tensor, b: Tensor, levels: int, norms: Norms) -> list[OperandScales] | None:
    """Return the scales of A [M, K] and of B [N, K], or None if this variant does not suit them.

    For large bf16 operands this waits for the device, which it may not do in a CUDA graph.
    """
    if a.dtype != torch.bfloat16 or levels != 1 or min(*a.shape, len(b)) < _MIN_SIZE:
        return None
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    a_columns, b_columns = (_fill_zeros(look_at_sample(x, norms)[1]) for x in (a, b))
    k_scale = to_scale((b_columns / a_columns).sqrt(), torch.float32, power_of_two=False)
    scales = [_scale_rows(a, k_scale, norms), _scale_rows(b, 1 / k_scale, norms)]
    verdicts = []
    for x, x_scales in zip((a, b), scales, strict=True):
        assert x_scales.is_blank is not None
        verdicts += [_kurtosis(x) < _MAX_KURTOSIS]
        verdicts += [x_scales.is_blank.sum() <= _MAX_BLANK_SHARE * len(x)]
    return scales if torch.stack(verdicts).all() else None


def excess_weights(scales: OperandScales) -> Tensor:
    """Return the weights with which the scaled rows of an operand count in a sum of excesses."""
    assert scales.row_unscale is not None
    return (scales.row_unscale / scales.row_unscale.max()).square()


def _bad_rows(scales: OperandScales, excess: Tensor) -> Tensor:
    """Return the indices of the rows that must be computed again. NaN makes a row bad too."""
    assert scales.is_blank is not None
    sizes = (excess * excess_weights(scales)).abs().nan_to_num(0.0, 0.0)
    is_good = (excess <= 0) & (sizes <= _MAX_ROW_SHARE * sizes.sum()) & ~scales.is_blank
    return (~is_good).nonzero()[:, 0]


def repair(
    a: Tensor, b: Tensor, out: Tensor, scales: list[OperandScales], excesses: list[Tensor]
) -> None:
    """Compute the bad rows and columns of `out` = A Bᵀ again, by a plain GEMM.

    Args:
        a: [M, K].
        b: [N, K].
        out: [M, N].
        scales: Those of A and of B. Rows with a blank sample have no true scale, and count as bad.
        excesses: [M] and [N]: the sums over each row and each column.
    """
    rows, columns = map(_bad_rows, scales, excesses)
    if len(rows) / len(a) + len(columns) / len(b) >= 1:
        torch.mm(a, b.T, out=out)
        return
    for indices, left, right, result in ((rows, a, b, out), (columns, b, a, out.T)):
        for start in range(0, len(indices), _ROWS_PER_REPAIR):
            chunk = indices[start : start + _ROWS_PER_REPAIR]
            result[chunk] = left.index_select(0, chunk) @ right.T
