"""What both backends of Strassen's C = A Bᵀ share: the sub-GEMMs, and the balancing of A and B.

One level of Strassen's method cuts each matrix into 2 × 2 blocks, and computes C from 7 sub-GEMMs
instead of 8. Each multiplies a signed sum of A's blocks by a signed sum of B's. Two levels need 49
instead of 64.

Those sums add unrelated rows and columns together, so a channel 256 times the size of the rest
would drown the channel that it is summed with. Both operands are therefore scaled to a common
magnitude first.
"""

import functools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparsetrain.ops.dtypes import mm_in_accumulator_dtype

MAX_MEMORY_SHARE = 0.25
"""The share of a GPU's memory that the scratch may take."""

# The largest norm of a scaled row. A sum of four entries then still fits in fp16.
_MAX_ROW_NORM = 2.0**13
# fp32 scales stay between this and its reciprocal.
_MAX_SCALE = 2.0**100
# The tokens that a Gram matrix leaves to a plain GEMM.
_EXCLUDED_TOKENS = 256
# A long input leaves more: enough for the first token of each sequence of this length.
_TOKENS_PER_EXCLUDED = 128
# A norm below this may come from squares that underflowed in fp32.
_MIN_TRUSTED_NORM = 2.0**-50
# The fractions of its multiples by 0, 1, 4, 9 and so on serve as random numbers.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# The scales along K are first guessed from one row in so many, though from no fewer than these.
_SAMPLE_SHARE = 32
_MIN_SAMPLE = 256
# The rows' norms are taken again if any guessed scale is off by more than this factor.
_MAX_GUESS_ERROR = 2.0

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
    """Return the dtype in which two sums of blocks are stored and multiplied.

    fp16 has three more bits than bf16, so it rounds a sum of bf16 or fp8 numbers very little.
    Sums in bf16 would save copies, but pass the error limit next to a model's massive activations.
    """
    if dtype == torch.int8:
        return torch.float64  # the only one whose GEMM is exact for integers of nine or ten bits
    return dtype if dtype.itemsize > 2 else torch.float16


class GramBlock(NamedTuple):
    """Says that C is the block below the diagonal of a Gram matrix, whose features are A and B."""

    mirror: Tensor
    """[N, M]: the block above the diagonal, which receives Cᵀ."""
    add: bool
    """Whether to add to both blocks."""
    feature_norms: tuple[Tensor, Tensor]
    """[M] and [N]: the norms of the rows of A and of B, from squares that were summed in fp32."""


class Norms(Protocol):
    """A backend's functions for the norms of a matrix. Squares are summed in fp64."""

    def row_norms(
        self,
        x: Tensor,
        weights: Tensor | None = None,
        *,
        max_norm: bool = False,
        only_if: Tensor | None = None,
    ) -> Tensor:
        """Return the norms of the rows of x ⊙ weights: Euclidean, or the largest magnitude.

        The result is undefined if `only_if`, a bool on x's device, is false.
        """

    def row_and_column_norms(
        self, x: Tensor, row_weights: Tensor, column_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the norms of the rows of x ⊙ column_weights and the columns of x ⊙ row_weights."""


class OperandScales(NamedTuple):
    """The scales that one operand [rows, K] is multiplied by. Integers have none."""

    row_scale: Tensor | None = None
    """[rows]"""
    k_scale: Tensor | None = None
    """[K]"""
    row_unscale: Tensor | None = None
    """[rows]: undoes `row_scale`. It is 0 for a row of zeros, whose results are then exactly 0."""
    excluded_k: Tensor | None = None
    """For a Gram matrix: the indices along K where `k_scale` is zero. See `excluded_product`."""


def _to_scale(values: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    """Return fp64 `values` as scales, in which those not positive and finite become 1.

    With `power_of_two` they are rounded down to one, so that scaling changes no digit.
    """
    values = torch.where(values.isfinite() & (values > 0), values, 1.0)
    if dtype != torch.float64:
        values = values.clamp(1 / _MAX_SCALE, _MAX_SCALE)
    if power_of_two:
        # Clear the 52 bits of the mantissa.
        values = (values.view(torch.int64) >> 52 << 52).view(torch.float64)
    return values.to(dtype)


def _scale_rows(norms: Tensor, k_scale: Tensor) -> OperandScales:
    """Return the scales that bring rows with these `norms` to about the same norm."""
    row_scale = _to_scale(_MAX_ROW_NORM / norms, k_scale.dtype, power_of_two=True)
    row_unscale = torch.where(norms == 0, 0.0, 1 / row_scale)
    return OperandScales(row_scale=row_scale, k_scale=k_scale, row_unscale=row_unscale)


def _scale_k(
    a_norms: Tensor, b_norms: Tensor, dtype: torch.dtype, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """Return scales that give A's columns the norms of B's, and that cancel in the GEMM."""
    # The factor 2 makes the rounding go to the nearest power of two.
    k_scale = _to_scale(
        ((2 if power_of_two else 1) * b_norms / a_norms).sqrt(), dtype, power_of_two
    )
    # Where one side's column is all zeros, the other's only adds noise, so it is zeroed too.
    # Infinity times zero still gives NaN, as it should.
    return torch.where(b_norms == 0, 0.0, k_scale), torch.where(a_norms == 0, 0.0, 1 / k_scale)


def _balance_in_two_passes(a: Tensor, b: Tensor, norms: Norms) -> list[OperandScales]:
    """Return the scales of fp32 or fp64 operands: along K, and then along the rows."""
    k_scales = _scale_k(norms.row_norms(a.T), norms.row_norms(b.T), a.dtype, power_of_two=True)
    return [
        _scale_rows(norms.row_norms(x, k_scale), k_scale)
        for x, k_scale in zip((a, b), k_scales, strict=True)
    ]


def _look_at_sample(x: Tensor, norms: Norms) -> tuple[Tensor, Tensor]:
    """Return weights that damp x's outlier rows, and a guess at its columns' norms under them."""
    rows, columns = (min(max(size // _SAMPLE_SHARE, _MIN_SAMPLE), size) for size in x.shape)
    row_norms = norms.row_norms(x[:, :columns])
    weights = _to_scale(row_norms.mean() / row_norms, torch.float32, False).clamp(max=1)
    return weights, norms.row_norms(x[:rows].T, weights[:rows]) * (len(x) / rows) ** 0.5


def _balance_in_one_pass(a: Tensor, b: Tensor, norms: Norms) -> list[OperandScales]:
    """Return the scales of 8- or 16-bit operands, whose GEMM is too short for a second pass.

    The rows' norms depend on the scales along K, and those on the columns' norms. So the scales
    along K are guessed from a sample, and one pass takes both kinds of norm. It shows whether the
    guess was close, and only otherwise does the device read the operand again.
    """
    a_weights, a_sample = _look_at_sample(a, norms)
    b_weights, b_sample = _look_at_sample(b, norms)
    a_guess, b_guess = _scale_k(a_sample, b_sample, torch.float32, power_of_two=False)
    a_rows, a_columns = norms.row_and_column_norms(a, a_weights, a_guess)
    b_rows, b_columns = norms.row_and_column_norms(b, b_weights, b_guess)
    a_k_scale, b_k_scale = _scale_k(a_columns, b_columns, torch.float32, power_of_two=True)

    def scale_rows(
        x: Tensor, guessed_norms: Tensor, guess: Tensor, k_scale: Tensor
    ) -> OperandScales:
        is_off = (
            torch.maximum(guess, k_scale) > _MAX_GUESS_ERROR * torch.minimum(guess, k_scale)
        ).any()
        row_norms = torch.where(is_off, norms.row_norms(x, k_scale, only_if=is_off), guessed_norms)
        # A guessed norm may be too small by this factor, which must not make a sum overflow.
        return _scale_rows(_MAX_GUESS_ERROR * row_norms, k_scale)

    return [scale_rows(a, a_rows, a_guess, a_k_scale), scale_rows(b, b_rows, b_guess, b_k_scale)]


def _in_fp64_range(fp32_norms: Tensor, x: Tensor, norms: Norms) -> Tensor:
    """Return the norms of x's rows, which are taken again only if fp32 may have lost one."""
    is_lost = ((fp32_norms < _MIN_TRUSTED_NORM) | fp32_norms.isinf()).any()
    return torch.where(is_lost, norms.row_norms(x, only_if=is_lost), fp32_norms)


def _balance_gram(a: Tensor, b: Tensor, norms: Norms, gram: GramBlock) -> list[OperandScales]:
    """Return the scales of two groups of features, each [features, tokens].

    The error is small because the tokens' rounding errors average out. So the tokens that hold the
    largest share of some feature's norm are excluded. And since identical tokens would round
    alike, each of them gets a slightly different scale, which cancels between A and B.
    """
    a_norms = _in_fp64_range(gram.feature_norms[0], a, norms)
    b_norms = _in_fp64_range(gram.feature_norms[1], b, norms)

    def largest_shares(x: Tensor, feature_norms: Tensor) -> Tensor:
        inverses = (1 / feature_norms).nan_to_num(0.0, 0.0).clamp(max=_MAX_SCALE)
        return norms.row_norms(x.T, inverses.float(), max_norm=True)

    shares = torch.maximum(largest_shares(a, a_norms), largest_shares(b, b_norms))
    shares, order = shares.float().sort(descending=True, stable=True)
    tokens = len(order)
    excluded = order[: min(max(_EXCLUDED_TOKENS, tokens // _TOKENS_PER_EXCLUDED), tokens // 8)]
    # Identical tokens have the same share. Scaling the others too would fill the low bits of their
    # sums, with which the tensor cores draw more power.
    noise = torch.arange(tokens, dtype=torch.float64, device=a.device).square() * _GOLDEN_RATIO
    scales = 1 + noise.frac().float() * (shares == shares.roll(1)) / 8
    dither = torch.empty_like(scales).index_copy_(0, order, scales)
    return [
        _scale_rows(row_norms, k_scale.index_fill(0, excluded, 0))._replace(excluded_k=excluded)
        for row_norms, k_scale in ((a_norms, dither), (b_norms, 1 / dither))
    ]


def balance(a: Tensor, b: Tensor, norms: Norms, gram: GramBlock | None) -> list[OperandScales]:
    """Return the scales of A [M, K] and of B [N, K], without synchronizing with the host."""
    if not a.is_floating_point():
        return [OperandScales(), OperandScales()]
    if gram:
        return _balance_gram(a, b, norms, gram)
    if a.dtype.itemsize > 2:
        return _balance_in_two_passes(a, b, norms)
    return _balance_in_one_pass(a, b, norms)


def excluded_product(a: Tensor, b: Tensor, scales: OperandScales) -> Tensor | None:
    """Return the part of A Bᵀ that `scales` excludes from the sub-GEMMs, by a plain GEMM."""
    if scales.excluded_k is None or not len(scales.excluded_k):
        return None
    return mm_in_accumulator_dtype(a.T[scales.excluded_k].T, b.T[scales.excluded_k])
