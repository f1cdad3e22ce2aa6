"""Strassen's products for C = A Bᵀ, one at a time.

    product p:  form the two operand sums of product p + 1, scaled, in the other scratch buffers
                multiply the sums of product p, on tensor cores
                add the result to each block of C that it belongs to; a block's last one finishes it

The kernel finds its blocks and signs in a row of a table, so one compiled kernel serves all 7 or 49.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sparsetrain.kernels import tiling
from sparsetrain.kernels.gram.gram_triangle import halves, put
from sparsetrain.kernels.gram.jobs import launches
from sparsetrain.kernels.tiling import TILE, Tiles

SUM_TILE = tl.constexpr(128)
"""Operand sums are formed in squares of up to this side, so blocks are padded to multiples of it."""
FIELDS = tl.constexpr(4)
"""A term in the table is (block row, block column, sign, flags). Unused terms have sign 0."""
FIRST, LAST = tl.constexpr(1), tl.constexpr(2)
"""Flags: whether this product is the first, or the last, to reach that block of C."""


class Operand(NamedTuple):
    """A or B, as [outer, depth]. It is multiplied by both scales, which are powers of two."""

    source: Tensor
    outer_scale: Tensor | None
    depth_scale: Tensor | None
    outer: int
    depth: int
    outer_stride: int
    depth_stride: int
    block_outer: int
    block_depth: int


class Result(NamedTuple):
    out: Tensor
    """[rows, columns], contiguous."""
    partial: Tensor
    """[blocks, tiles, TILE, width]: the sums so far, still scaled."""
    row_unscale: Tensor | None
    column_unscale: Tensor | None
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    tiles: int


@triton.jit
def _form_sums(
    operand: Operand,
    terms: tl.tensor,
    sums: tl.tensor,
    job: tl.tensor,
    jobs: tl.tensor,
    TERMS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """One job's share of Σ sign × block, in rows of depth."""
    WIDE: tl.constexpr = tl.float64 if sums.dtype.element_ty == tl.float64 else tl.float32
    across = operand.block_depth // SIDE
    for square in range(job, operand.block_outer // SIDE * across, jobs):
        r, k = (
            square // across * SIDE + tl.arange(0, SIDE),
            square % across * SIDE + tl.arange(0, SIDE),
        )
        total = tl.zeros((SIDE, SIDE), WIDE)
        for term in tl.static_range(TERMS):
            sign = tl.load(terms + term * FIELDS + 2)
            outer = r + tl.load(terms + term * FIELDS) * operand.block_outer
            depth = k + tl.load(terms + term * FIELDS + 1) * operand.block_depth
            has_outer, has_depth = outer < operand.outer * tl.abs(sign), depth < operand.depth
            at = (
                outer.to(tl.int64)[:, None] * operand.outer_stride
                + depth.to(tl.int64)[None, :] * operand.depth_stride
            )
            values = tl.load(operand.source + at, has_outer[:, None] & has_depth[None, :], 0.0).to(
                WIDE
            )
            if operand.depth_scale is not None:
                values *= tl.load(operand.depth_scale + depth, has_depth, 0)[None, :]
            factor = tl.full((SIDE,), 1, WIDE) * sign
            if operand.outer_scale is not None:
                factor *= tl.load(operand.outer_scale + outer, has_outer, 0)
            total += values * factor[:, None]
        tl.store(sums + r.to(tl.int64)[:, None] * operand.block_depth + k[None, :], total)


@triton.jit
def _combine(
    product: tl.tensor,
    result: Result,
    terms: tl.tensor,
    job: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    offset: tl.constexpr,
    TERMS: tl.constexpr,
    BN: tl.constexpr,
    MIRROR: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Add a tile of a product to its blocks of C, a strip at a time. `offset` is the strip's in its tile."""
    if product.shape[1] > 64:
        left, right = halves(product)
        _combine(left, result, terms, job, row, column, offset, TERMS, BN, MIRROR, ADD)
        _combine(
            right,
            result,
            terms,
            job,
            row,
            column,
            offset + product.shape[1] // 2,
            TERMS,
            BN,
            MIRROR,
            ADD,
        )
    else:
        down, across = tl.arange(0, TILE), tl.arange(0, product.shape[1]) + offset
        for term in range(TERMS):
            sign, flags = tl.load(terms + term * FIELDS + 2), tl.load(terms + term * FIELDS + 3)
            if sign != 0:
                block_row, block_column = (
                    tl.load(terms + term * FIELDS),
                    tl.load(terms + term * FIELDS + 1),
                )
                tile = (block_row * TERMS + block_column).to(tl.int64) * result.tiles + job
                kept = result.partial + tile * (TILE * BN) + down[:, None] * BN + across[None, :]
                total = product * sign
                if flags & FIRST == 0:
                    total += tl.load(kept)
                if flags & LAST == 0:
                    tl.store(kept, total)
                else:
                    r, c = row + down, column + across
                    inside = (c < result.block_columns)[None, :]
                    if MIRROR:  # the lower triangles of all blocks hold every pair once, but for their diagonals
                        inside &= c[None, :] < r[:, None] + (block_row >= block_column).to(tl.int32)
                    r, c = (
                        r + block_row * result.block_rows,
                        c + block_column * result.block_columns,
                    )
                    if result.row_unscale is not None:
                        total *= tl.load(result.row_unscale + r, r < result.rows, 0)[:, None]
                        total *= tl.load(result.column_unscale + c, c < result.columns, 0)[None, :]
                    r, c = r.to(tl.int64)[:, None], c.to(tl.int64)[None, :]
                    inside &= (r < result.rows) & (c < result.columns)
                    put(result.out + r * result.columns + c, total, inside, ADD)
                    if MIRROR:
                        put(result.out + c * result.columns + r, total, inside & (r != c), ADD)


@triton.jit(do_not_specialize=["first_job"])
def strassen_kernel(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    result: Result,
    destinations: tl.tensor,
    corners: tl.tensor,
    first_job: tl.tensor,
    a: Operand,
    b: Operand,
    next_terms: tl.tensor,
    next_left: tl.tensor,
    next_right: tl.tensor,
    TERMS: tl.constexpr,
    MIRROR: tl.constexpr,
    ADD: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    job = first_job + tl.program_id(0)
    if tl.load(next_terms + 2) != 0:
        _form_sums(a, next_terms, next_left, job, result.tiles, TERMS, SUM_TILE)
        _form_sums(b, next_terms + TERMS * FIELDS, next_right, job, result.tiles, TERMS, SUM_TILE)
    row = tl.multiple_of(tl.load(corners + 2 * job), TILE)
    column = tl.multiple_of(tl.load(corners + 2 * job + 1), BN)
    total = tl.zeros((TILE, BN), result.partial.dtype.element_ty)  # type: ignore[attr-defined]
    for k in range(0, a.block_depth, BK):
        if (
            total.dtype == tl.int32
        ):  # 64 products of sums of four int8 still fit the 24 bits of an fp32
            total += tl.dot(left.load([row, k]), right.load([column, k]).T).to(tl.int32)
        else:
            total = tl.dot(left.load([row, k]), right.load([column, k]).T, total)
    _combine(total, result, destinations, job, row, column, 0, TERMS, BN, MIRROR, ADD)


@triton.jit
def strassen_sums_kernel(
    operand: Operand, terms: tl.tensor, sums: tl.tensor, TERMS: tl.constexpr
) -> None:
    _form_sums(operand, terms, sums, tl.program_id(0), tl.num_programs(0), TERMS, SUM_TILE // 2)


@triton.jit
def strassen_combine_kernel(
    product: tl.tensor,
    result: Result,
    destinations: tl.tensor,
    corners: tl.tensor,
    TERMS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    job = tl.program_id(0)
    row = tl.multiple_of(tl.load(corners + 2 * job), TILE)
    column = tl.multiple_of(tl.load(corners + 2 * job + 1), BN)
    at = (
        (row + tl.arange(0, TILE)).to(tl.int64)[:, None] * result.block_columns
        + column
        + tl.arange(0, BN)[None, :]
    )
    _combine(
        tl.load(product + at), result, destinations, job, row, column, 0, TERMS, BN, False, False
    )


def form_sums(operand: Operand, terms: Tensor, sums: Tensor) -> None:
    """By themselves: for the first product, and for products that cuBLAS takes."""
    strassen_sums_kernel[(4 * sums.numel() // SUM_TILE.value**2,)](
        operand, terms, sums, len(terms), num_warps=8
    )


def combine(product: Tensor, result: Result, destinations: Tensor, corners: Tensor) -> None:
    width = result.partial.shape[-1]
    strassen_combine_kernel[(len(corners),)](
        product, result, destinations, corners, len(destinations), width, num_warps=8
    )


def fused_product(
    sums: tuple[Tensor, Tensor],
    result: Result,
    destinations: Tensor,
    corners: Tensor,
    operands: tuple[Operand, Operand],
    next_terms: Tensor,
    next_sums: tuple[Tensor, Tensor],
    mirror: bool,
    add: bool,
    tiles: Tiles,
) -> None:
    left = TensorDescriptor.from_tensor(sums[0], [TILE.value, tiles.depth])
    right = TensorDescriptor.from_tensor(sums[1], [tiles.width, tiles.depth])
    for part in launches(len(corners), sums[0].shape[1], tiling.sm_count(corners.device)):
        strassen_kernel[(len(range(len(corners))[part]),)](
            left, right, result, destinations, corners, part.start, *operands, next_terms, *next_sums,
            len(destinations), mirror, add, **tiles.options(),
        )  # fmt: skip
