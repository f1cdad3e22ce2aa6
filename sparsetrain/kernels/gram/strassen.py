"""Kernels for Strassen's C = A Bᵀ in fp32 and fp64, which run the sub-GEMMs one at a time.

A, B and C are each cut into 2 × 2 or 4 × 4 *blocks*. A sub-GEMM has three steps:

1. Form its two operands, each a signed sum of scaled blocks of A or of B.
2. Multiply them, with cuBLAS.
3. Add the product to each block of C that it belongs to. The last sub-GEMM to reach a block
   unscales it and writes it out.

These GEMMs take so long that the passes around them matter little, and one sub-GEMM at a time needs
the least scratch. strassen_passes.py serves the shorter dtypes. The kernels read their blocks and
signs from a table of terms, so one compiled kernel serves every sub-GEMM.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.tiling import TILE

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
    """A or B, as a matrix [rows, K] with the scales that it is multiplied by."""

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
    """[rows, columns], with contiguous rows."""
    out_stride: int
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
def strassen_sums_kernel(
    operand: StrassenOperand,
    terms_ptr: tl.tensor,  # [TERMS, TERM_FIELDS]
    sum_ptr: tl.tensor,  # [operand.block_rows, operand.block_k_size]
    TERMS: tl.constexpr,
) -> None:
    """Form Σ sign × scaled block, one operand of a sub-GEMM. Programs take square tiles in turn."""
    SIDE: tl.constexpr = SUM_TILE // 2
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    tiles_k = operand.block_k_size // SIDE
    for tile in range(program, operand.block_rows // SIDE * tiles_k, programs):
        row_in_block = tile // tiles_k * SIDE + tl.arange(0, SIDE)
        k_in_block = tile % tiles_k * SIDE + tl.arange(0, SIDE)
        acc = tl.zeros((SIDE, SIDE), sum_ptr.dtype.element_ty)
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
            )
            values *= tl.load(operand.k_scale + k, k_mask, other=0)[None, :]
            factor = tl.full((SIDE,), 1, acc.dtype) * sign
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
) -> None:
    """Unscale a finished tile of a block of C, and write it out."""
    mask = (column_in_block < c.block_columns)[None, :]
    row = row_in_block + block_row * c.block_rows
    column = column_in_block + block_column * c.block_columns
    total *= tl.load(c.row_unscale + row, row < c.rows, other=0)[:, None]
    total *= tl.load(c.column_unscale + column, column < c.columns, other=0)[None, :]
    row = row.to(tl.int64)[:, None]
    column = column.to(tl.int64)[None, :]
    mask &= (row < c.rows) & (column < c.columns)
    tl.store(c.out + row * c.out_stride + column, total, mask)


@triton.jit
def strassen_combine_kernel(
    product_ptr: tl.tensor,  # [c.block_rows, c.block_columns]
    c: StrassenOutput,
    c_terms_ptr: tl.tensor,  # [TERMS, TERM_FIELDS]: the blocks of C that the product goes to
    corners_ptr: tl.tensor,  # [c.tiles, 2]: each tile's first row and column within a block
    TERMS: tl.constexpr,  # also the number of blocks along a side of C
    BLOCK_N: tl.constexpr,
) -> None:
    """Add a sub-GEMM's product to C. A program owns one [TILE, BLOCK_N] tile of the product."""
    tile = tl.program_id(0)
    first_row = tl.multiple_of(tl.load(corners_ptr + 2 * tile), TILE)
    first_column = tl.multiple_of(tl.load(corners_ptr + 2 * tile + 1), BLOCK_N)
    m = tl.arange(0, TILE)
    n = tl.arange(0, BLOCK_N)
    offset = (first_row + m).to(tl.int64)[:, None] * c.block_columns + first_column + n[None, :]
    product = tl.load(product_ptr + offset)
    for term in range(TERMS):
        sign = _load_field(c_terms_ptr, term, _SIGN)
        flags = _load_field(c_terms_ptr, term, _FLAGS)
        if sign != 0:
            block_row = _load_field(c_terms_ptr, term, _BLOCK_ROW)
            block_column = _load_field(c_terms_ptr, term, _BLOCK_COLUMN)
            flat_tile = (block_row * TERMS + block_column).to(tl.int64) * c.tiles + tile
            partial_tile_ptr = c.partial_sums + flat_tile * (TILE * BLOCK_N)
            partial_ptrs = partial_tile_ptr + m[:, None] * BLOCK_N + n[None, :]
            total = product * sign
            if flags & IS_FIRST == 0:
                total += tl.load(partial_ptrs)
            if flags & IS_LAST == 0:
                tl.store(partial_ptrs, total)
            else:
                _store_finished(total, c, block_row, block_column, first_row + m, first_column + n)


def form_operand_sum(operand: StrassenOperand, terms: Tensor, out: Tensor) -> None:
    """Write the sum of the blocks of `operand` that `terms` lists to `out`."""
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
