"""Kernels for Strassen's C = A Bᵀ, which run its 7 or 49 sub-GEMMs one at a time.

A, B and C are each cut into 2 × 2 or 4 × 4 *blocks*. A sub-GEMM has three steps:

1. Form its two operands, each a signed sum of scaled blocks of A or of B.
2. Multiply them.
3. Add the product to each block of C that it belongs to. The last sub-GEMM to reach a block
   unscales it and writes it out.

`strassen_kernel` fuses steps 2 and 3 of one sub-GEMM with step 1 of the next. The other two kernels
run steps 1 and 3 alone, around cuBLAS's GEMM. All read their blocks and signs from a table of
terms, so one compiled kernel serves every sub-GEMM.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels import tiling
from sparsetrain.kernels.block_loads import block_source, load_block
from sparsetrain.kernels.gram.gram_triangle import split_halves, store_or_add
from sparsetrain.kernels.gram.jobs import launch_slices
from sparsetrain.kernels.tiling import TILE, GemmConfig

SUM_TILE = tl.constexpr(128)
"""The largest side of the tiles in which operand sums are formed. Blocks are padded to it."""

TERM_FIELDS = tl.constexpr(4)
"""A term in the table is (block row, block column, sign, flags). Unused terms have sign 0."""
_BLOCK_ROW = tl.constexpr(0)
_BLOCK_COLUMN = tl.constexpr(1)
_SIGN = tl.constexpr(2)
_FLAGS = tl.constexpr(3)

IS_FIRST = tl.constexpr(1)
"""The flag on a term of C whose sub-GEMM is the first to reach that block."""
IS_LAST = tl.constexpr(2)
"""The flag on a term of C whose sub-GEMM is the last to reach that block."""


class StrassenOperand(NamedTuple):
    """A or B, as a matrix [rows, K] with the powers of two that it is multiplied by."""

    matrix: Tensor
    row_scale: Tensor | None
    """[rows]"""
    k_scale: Tensor | None
    """[K]"""
    rows: int
    k_size: int
    row_stride: int
    k_stride: int
    block_rows: int
    """The height of a block, padded to a multiple of SUM_TILE."""
    block_k_size: int
    """The width of a block, padded to a multiple of SUM_TILE."""


class StrassenOutput(NamedTuple):
    """C, with the scratch in which its blocks are accumulated."""

    out: Tensor
    """[rows, columns], contiguous."""
    partial_sums: Tensor
    """[blocks, tiles, TILE, BLOCK_N]: the sums so far, still scaled."""
    row_unscale: Tensor | None
    """[rows]: undoes A's `row_scale`."""
    column_unscale: Tensor | None
    """[columns]: undoes B's `row_scale`."""
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    tiles: int
    """The number of [TILE, BLOCK_N] tiles that are computed in each block."""


@triton.jit
def _load_field(terms_ptr: tl.tensor, term: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Return one field of one term in a table [terms, TERM_FIELDS]."""
    return tl.load(terms_ptr + term * TERM_FIELDS + FIELD)


@triton.jit
def _form_operand_sum(
    operand: StrassenOperand,
    terms_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    worker: tl.tensor,
    workers: tl.tensor,
    TERMS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Write one worker's share of Σ sign × scaled block to `sum_ptr`, [block_rows, block_k_size].

    The workers take the [SIDE, SIDE] tiles of the sum in turn.
    """
    ACC_DTYPE: tl.constexpr = tl.float64 if sum_ptr.dtype.element_ty == tl.float64 else tl.float32
    tiles_k = operand.block_k_size // SIDE
    for tile in range(worker, operand.block_rows // SIDE * tiles_k, workers):
        row_in_block = tile // tiles_k * SIDE + tl.arange(0, SIDE)
        k_in_block = tile % tiles_k * SIDE + tl.arange(0, SIDE)
        acc = tl.zeros((SIDE, SIDE), ACC_DTYPE)
        for term in tl.static_range(TERMS):
            sign = _load_field(terms_ptr, term, _SIGN)
            row = row_in_block + _load_field(terms_ptr, term, _BLOCK_ROW) * operand.block_rows
            k = k_in_block + _load_field(terms_ptr, term, _BLOCK_COLUMN) * operand.block_k_size
            row_mask = row < operand.rows * tl.abs(sign)  # an unused term loads nothing
            k_mask = k < operand.k_size
            offset = (
                row.to(tl.int64)[:, None] * operand.row_stride
                + k.to(tl.int64)[None, :] * operand.k_stride
            )
            values = tl.load(
                operand.matrix + offset, row_mask[:, None] & k_mask[None, :], other=0.0
            ).to(ACC_DTYPE)
            if operand.k_scale is not None:
                values *= tl.load(operand.k_scale + k, k_mask, other=0)[None, :]
            factor = tl.full((SIDE,), 1, ACC_DTYPE) * sign
            if operand.row_scale is not None:
                factor *= tl.load(operand.row_scale + row, row_mask, other=0)
            acc += values * factor[:, None]
        row_ptrs = sum_ptr + row_in_block.to(tl.int64)[:, None] * operand.block_k_size
        tl.store(row_ptrs + k_in_block[None, :], acc)


@triton.jit
def _store_finished(
    total: tl.tensor,
    c: StrassenOutput,
    block_row: tl.tensor,
    block_column: tl.tensor,
    row_in_block: tl.tensor,
    column_in_block: tl.tensor,
    MIRROR: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Unscale a finished tile of a block of C, and write it out, or add it with ADD.

    With MIRROR, C is symmetric, and each value is written on both sides of the diagonal.
    """
    mask = (column_in_block < c.block_columns)[None, :]
    if MIRROR:
        # The strict lower triangles of all blocks hold every pair of indices once, except for
        # the blocks' diagonals. Those are taken from the blocks on and below C's own diagonal.
        mask &= column_in_block[None, :] < (
            row_in_block[:, None] + (block_row >= block_column).to(tl.int32)
        )
    row = row_in_block + block_row * c.block_rows
    column = column_in_block + block_column * c.block_columns
    if c.row_unscale is not None:
        total *= tl.load(c.row_unscale + row, row < c.rows, other=0)[:, None]
        total *= tl.load(c.column_unscale + column, column < c.columns, other=0)[None, :]
    row = row.to(tl.int64)[:, None]
    column = column.to(tl.int64)[None, :]
    mask &= (row < c.rows) & (column < c.columns)
    store_or_add(c.out + row * c.columns + column, total, mask, ADD)
    if MIRROR:
        store_or_add(c.out + column * c.columns + row, total, mask & (row != column), ADD)


@triton.jit
def _add_to_blocks(
    product: tl.tensor,
    c: StrassenOutput,
    terms_ptr: tl.tensor,
    tile: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    OFFSET: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MIRROR: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Add one tile of a sub-GEMM's product, with its sign, to each block of C in its terms.

    The tile starts at (`first_row`, `first_column`) within a block. It is halved recursively into
    strips of at most 64 columns, and OFFSET is the first column of `product` within the tile.
    TERMS is also the number of blocks along a side of C.
    """
    if product.shape[1] > 64:
        left, right = split_halves(product)
        MIDDLE: tl.constexpr = OFFSET + product.shape[1] // 2
        _add_to_blocks(
            left, c, terms_ptr, tile, first_row, first_column, OFFSET, TERMS, BLOCK_N, MIRROR, ADD
        )
        _add_to_blocks(
            right, c, terms_ptr, tile, first_row, first_column, MIDDLE, TERMS, BLOCK_N, MIRROR, ADD
        )
    else:
        m = tl.arange(0, TILE)
        n = tl.arange(0, product.shape[1]) + OFFSET
        for term in range(TERMS):
            sign = _load_field(terms_ptr, term, _SIGN)
            flags = _load_field(terms_ptr, term, _FLAGS)
            if sign != 0:
                block_row = _load_field(terms_ptr, term, _BLOCK_ROW)
                block_column = _load_field(terms_ptr, term, _BLOCK_COLUMN)
                flat_tile = (block_row * TERMS + block_column).to(tl.int64) * c.tiles + tile
                partial_tile_ptr = c.partial_sums + flat_tile * (TILE * BLOCK_N)
                partial_ptrs = partial_tile_ptr + m[:, None] * BLOCK_N + n[None, :]
                total = product * sign
                if flags & IS_FIRST == 0:
                    total += tl.load(partial_ptrs)
                if flags & IS_LAST == 0:
                    tl.store(partial_ptrs, total)
                else:
                    row = first_row + m
                    column = first_column + n
                    _store_finished(total, c, block_row, block_column, row, column, MIRROR, ADD)


@triton.jit(do_not_specialize=["first_tile"])
def strassen_kernel(
    a_sum_source: tl.tensor_descriptor,  # [a.block_rows, block_k_size], fp16, from `block_source`
    b_sum_source: tl.tensor_descriptor,  # [b.block_rows, block_k_size], fp16
    c: StrassenOutput,
    c_terms_ptr: tl.tensor,  # [TERMS, TERM_FIELDS]: the blocks of C that the product goes to
    corners_ptr: tl.tensor,  # [c.tiles, 2]: each tile's first row and column within a block
    first_tile: tl.tensor,
    a: StrassenOperand,
    b: StrassenOperand,
    next_terms_ptr: tl.tensor,  # [3, TERMS, TERM_FIELDS]: the next sub-GEMM's terms of A, B and C
    next_a_sum_ptr: tl.tensor,  # this and the next receive the next sub-GEMM's operands
    next_b_sum_ptr: tl.tensor,
    TERMS: tl.constexpr,
    MIRROR: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Run one sub-GEMM, a_sum b_sumᵀ, add it to C, and form the operands of the next one.

    A program owns one [TILE, BLOCK_N] tile of the product, and an equal share of the next operands.
    """
    tile = first_tile + tl.program_id(0)

    # Form the next operands. After the last sub-GEMM, the table has only unused terms.
    if tl.load(next_terms_ptr + _SIGN) != 0:
        _form_operand_sum(a, next_terms_ptr, next_a_sum_ptr, tile, c.tiles, TERMS, SUM_TILE)
        next_b_terms_ptr = next_terms_ptr + TERMS * TERM_FIELDS
        _form_operand_sum(b, next_b_terms_ptr, next_b_sum_ptr, tile, c.tiles, TERMS, SUM_TILE)

    first_row = tl.multiple_of(tl.load(corners_ptr + 2 * tile), TILE)
    first_column = tl.multiple_of(tl.load(corners_ptr + 2 * tile + 1), BLOCK_N)
    acc = tl.zeros((TILE, BLOCK_N), c.partial_sums.dtype.element_ty)  # type: ignore[attr-defined]
    for k in range(0, a.block_k_size, BLOCK_K):
        a_sum = load_block(a_sum_source, None, first_row, k, TILE, BLOCK_K, False, TMA)
        b_sum = load_block(b_sum_source, None, first_column, k, BLOCK_N, BLOCK_K, True, TMA)
        if acc.dtype == tl.int32:
            # int8 stays exact: 64 products of sums of four int8 still fit the 24 bits of an fp32.
            acc += tl.dot(a_sum, b_sum).to(tl.int32)
        else:
            acc = tl.dot(a_sum, b_sum, acc)

    _add_to_blocks(
        acc,
        c,
        c_terms_ptr,
        tile,
        first_row,
        first_column,
        OFFSET=0,
        TERMS=TERMS,
        BLOCK_N=BLOCK_N,
        MIRROR=MIRROR,
        ADD=ADD,
    )


@triton.jit
def strassen_sums_kernel(
    operand: StrassenOperand,
    terms_ptr: tl.tensor,  # [TERMS, TERM_FIELDS]
    sum_ptr: tl.tensor,  # [operand.block_rows, operand.block_k_size]
    TERMS: tl.constexpr,
) -> None:
    """Form one operand of a sub-GEMM. A program owns a square tile whose side is SUM_TILE / 2."""
    _form_operand_sum(
        operand, terms_ptr, sum_ptr, tl.program_id(0), tl.num_programs(0), TERMS, SUM_TILE // 2
    )


@triton.jit
def strassen_combine_kernel(
    product_ptr: tl.tensor,  # [c.block_rows, c.block_columns]
    c: StrassenOutput,
    c_terms_ptr: tl.tensor,  # [TERMS, TERM_FIELDS]: the blocks of C that the product goes to
    corners_ptr: tl.tensor,  # [c.tiles, 2]: each tile's first row and column within a block
    TERMS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Add a sub-GEMM's product to C. A program owns one [TILE, BLOCK_N] tile of the product."""
    tile = tl.program_id(0)
    first_row = tl.multiple_of(tl.load(corners_ptr + 2 * tile), TILE)
    first_column = tl.multiple_of(tl.load(corners_ptr + 2 * tile + 1), BLOCK_N)
    row = (first_row + tl.arange(0, TILE)).to(tl.int64)[:, None]
    offset = row * c.block_columns + first_column + tl.arange(0, BLOCK_N)[None, :]
    _add_to_blocks(
        tl.load(product_ptr + offset),
        c,
        c_terms_ptr,
        tile,
        first_row,
        first_column,
        OFFSET=0,
        TERMS=TERMS,
        BLOCK_N=BLOCK_N,
        MIRROR=False,
        ADD=False,
    )


def form_operand_sum(operand: StrassenOperand, terms: Tensor, out: Tensor) -> None:
    """Write the sum of the blocks of `operand` that `terms` lists to `out`.

    This serves the first fused sub-GEMM, and all those that cuBLAS multiplies.
    """
    programs = out.numel() // (SUM_TILE.value // 2) ** 2
    strassen_sums_kernel[(programs,)](
        operand=operand, terms_ptr=terms, sum_ptr=out, TERMS=len(terms), num_warps=8
    )


def add_product(product: Tensor, c: StrassenOutput, c_terms: Tensor, corners: Tensor) -> None:
    """Add a product that cuBLAS computed to the blocks of C that `c_terms` lists."""
    strassen_combine_kernel[(len(corners),)](
        product_ptr=product,
        c=c,
        c_terms_ptr=c_terms,
        corners_ptr=corners,
        TERMS=len(c_terms),
        BLOCK_N=c.partial_sums.shape[-1],
        num_warps=8,
    )


def fused_sub_gemm(
    *,
    a: StrassenOperand,
    b: StrassenOperand,
    c: StrassenOutput,
    sums: tuple[Tensor, Tensor],
    c_terms: Tensor,
    next_terms: Tensor,
    next_sums: tuple[Tensor, Tensor],
    corners: Tensor,
    mirror: bool,
    add: bool,
    config: GemmConfig,
) -> None:
    """Multiply one sub-GEMM's operands, add the product to C, and form the next one's operands.

    Args:
        a: The matrix A.
        b: The matrix B.
        c: The matrix C.
        sums: This sub-GEMM's operand sums, of A and of B.
        c_terms: The blocks of C that the product goes to.
        next_terms: The next sub-GEMM's terms of A, B and C.
        next_sums: Receives the next sub-GEMM's operand sums.
        corners: [tiles, 2]: each tile's first row and column within a block.
        mirror: Whether C is symmetric, so that `corners` covers only a block's lower triangle.
        add: Whether to add the finished blocks to `c.out`.
        config: The launch configuration.
    """
    a_sum, b_sum = sums
    next_a_sum, next_b_sum = next_sums
    tma = tiling.tuning(a_sum.device).tma
    a_sum_source = block_source(a_sum, TILE.value, config.block_k, tma)
    b_sum_source = block_source(b_sum, config.block_n, config.block_k, tma)
    all_tiles = range(len(corners))
    for tile_slice in launch_slices(len(corners), a_sum.shape[1], tiling.sm_count(corners.device)):
        strassen_kernel[(len(all_tiles[tile_slice]),)](
            a_sum_source=a_sum_source,
            b_sum_source=b_sum_source,
            c=c,
            c_terms_ptr=c_terms,
            corners_ptr=corners,
            first_tile=tile_slice.start,
            a=a,
            b=b,
            next_terms_ptr=next_terms,
            next_a_sum_ptr=next_a_sum,
            next_b_sum_ptr=next_b_sum,
            TERMS=len(c_terms),
            MIRROR=mirror,
            ADD=add,
            BLOCK_N=config.block_n,
            BLOCK_K=config.block_k,
            TMA=tma,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )
