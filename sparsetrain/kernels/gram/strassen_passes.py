"""The two passes of Strassen's C = A Bᵀ in 8 and 16 bits, between which cuBLAS multiplies.

A, B and C are each cut into SIDE × SIDE blocks, numbered row by row. SIDE is 2 or 4.

    A, B  -- strassen_operands_kernel -->  sums  -- cuBLAS -->  7 or 49 products
          -- strassen_result_kernel -->  C

Both passes are bound by memory, so each reads and writes every element once: a program loads the
same tile of every input, and stores that tile of every output.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.gram.gram_triangle import store_or_add
from sparsetrain.kernels.gram.strassen import StrassenOperand

Signs = tuple[tuple[int, ...], ...]
"""For each output of a pass, the factor of each input: 1, -1 or 0."""


class _Tile(NamedTuple):
    """What one program owns of each block."""

    across: int
    """Its length across the rows in memory."""
    along: int
    """Its length along them."""
    warps: int
    group: int = 1
    """So many consecutive programs lie below each other, and fill a mirror's cache lines."""


# The tiles for each SIDE. Those of all blocks must fit in the registers together. `along`, and
# `across` times `group`, must divide SUM_TILE.
_OPERAND_TILES = {2: _Tile(32, 128, 8), 4: _Tile(8, 128, 8)}
_RESULT_TILES = {2: _Tile(16, 128, 8), 4: _Tile(4, 128, 4)}
_MIRRORED_TILES = {2: _Tile(32, 64, 8, group=4), 4: _Tile(8, 32, 2, group=16)}


@triton.jit
def _load_scales(scale_ptr: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return the scales at `index`, and zeros in the padding."""
    return tl.load(scale_ptr + index, index < size, other=0)


@triton.jit
def _signed_sum(tiles: tl.tuple, SIGNS: tl.constexpr, OUTPUT: tl.constexpr) -> tl.tensor:
    """Return one output of a pass. Tiles with the sign 0 are not touched, as they may hold NaN."""
    total = tl.zeros(tiles[0].shape, tiles[0].dtype)
    for index in tl.static_range(len(tiles)):
        if SIGNS[OUTPUT][index] == 1:
            total += tiles[index]
        elif SIGNS[OUTPUT][index] == -1:
            total -= tiles[index]
    return total


@triton.jit
def strassen_operands_kernel(
    operand: StrassenOperand,
    sums_ptr: tl.tensor,  # [len(SIGNS), operand.block_rows, operand.block_k_size]
    sum_stride: tl.tensor,
    sum_row_stride: tl.tensor,
    sum_k_stride: tl.tensor,
    SIGNS: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Form all sums of an operand's scaled blocks. A program owns a [BLOCK_M, BLOCK_K] tile."""
    ACC_DTYPE: tl.constexpr = tl.float64 if sums_ptr.dtype.element_ty == tl.float64 else tl.float32
    # Consecutive programs follow each other in memory.
    if BLOCK_K >= BLOCK_M:
        tile_row = tl.program_id(0) // (operand.block_k_size // BLOCK_K)
        tile_k = tl.program_id(0) % (operand.block_k_size // BLOCK_K)
    else:
        tile_row = tl.program_id(0) % (operand.block_rows // BLOCK_M)
        tile_k = tl.program_id(0) // (operand.block_rows // BLOCK_M)
    row_in_block = tile_row.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    k_in_block = tile_k.to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)

    tiles: tl.tuple = ()
    for block in tl.static_range(SIDE * SIDE):
        row = row_in_block + block // SIDE * operand.block_rows
        k = k_in_block + block % SIDE * operand.block_k_size
        offset = row[:, None] * operand.row_stride + k[None, :] * operand.k_stride
        mask = (row < operand.rows)[:, None] & (k < operand.k_size)[None, :]
        values = tl.load(operand.matrix + offset, mask, other=0.0).to(ACC_DTYPE)
        if operand.k_scale is not None:
            values *= _load_scales(operand.k_scale, k, operand.k_size)[None, :]
            values *= _load_scales(operand.row_scale, row, operand.rows)[:, None]
        tiles += (values,)

    sum_offset = row_in_block[:, None] * sum_row_stride + k_in_block[None, :] * sum_k_stride
    for index in tl.static_range(len(SIGNS)):
        sum_ptr = sums_ptr + index * tl.cast(sum_stride, tl.int64)
        tl.store(sum_ptr + sum_offset, _signed_sum(tiles, SIGNS, index))


@triton.jit
def strassen_result_kernel(
    products_ptr: tl.tensor,  # [len(SIGNS[0]), block_rows, block_columns], contiguous
    row_unscale_ptr: tl.tensor,  # [rows], or None for integers
    column_unscale_ptr: tl.tensor,  # [columns]
    addend_ptr: tl.tensor,  # [rows, columns], contiguous, or None
    out_ptr: tl.tensor,  # [rows, columns]
    mirror_ptr: tl.tensor,  # [columns, rows], or None
    out_stride: tl.tensor,  # between the rows of `out_ptr`, and those of `mirror_ptr`
    rows: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    SIGNS: tl.constexpr,
    ADD: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Add the products up to C's blocks, and unscale those. A program owns [BLOCK_M, BLOCK_N]."""
    tiles_n = block_columns // BLOCK_N
    program = tl.program_id(0).to(tl.int64)
    tile_row = program // (GROUP * tiles_n) * GROUP + program % GROUP
    row_in_block = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)
    column_in_block = program // GROUP % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)

    product_offset = row_in_block[:, None] * block_columns + column_in_block[None, :]
    product_size = tl.cast(block_rows, tl.int64) * block_columns
    products: tl.tuple = ()
    for index in tl.static_range(len(SIGNS[0])):
        products += (tl.load(products_ptr + index * product_size + product_offset),)

    # All loads come before the first store, past which the compiler could not move them.
    totals: tl.tuple = ()
    for block in tl.static_range(SIDE * SIDE):
        row = row_in_block + block // SIDE * block_rows
        column = column_in_block + block % SIDE * block_columns
        total = _signed_sum(products, SIGNS, block)
        if row_unscale_ptr is None:
            total = total.to(tl.int64)  # Too large an integer then wraps, as in an int8 GEMM.
        else:
            total *= _load_scales(row_unscale_ptr, row, rows)[:, None]
            total *= _load_scales(column_unscale_ptr, column, columns)[None, :]
        if addend_ptr is not None:
            mask = (row < rows)[:, None] & (column < columns)[None, :]
            total += tl.load(addend_ptr + row[:, None] * columns + column[None, :], mask, other=0)
        totals += (total,)

    for block in tl.static_range(SIDE * SIDE):
        row = row_in_block + block // SIDE * block_rows
        column = column_in_block + block % SIDE * block_columns
        mask = (row < rows)[:, None] & (column < columns)[None, :]
        total = totals[block]
        store_or_add(out_ptr + row[:, None] * out_stride + column[None, :], total, mask, ADD)
        if mirror_ptr is not None:
            store_or_add(mirror_ptr + column[None, :] * out_stride + row[:, None], total, mask, ADD)


def form_operands(operand: StrassenOperand, signs: Signs, scratch: Tensor) -> Tensor:
    """Return sums of the operand's scaled blocks, as [sums, block_rows, block_k_size].

    Args:
        operand: A or B. The sums are contiguous along the same dimension as it is.
        signs: Each block's sign in each sum.
        scratch: [sums, at least a block's size], in the sums' dtype. The sums are views of it.
    """
    side = round(len(signs[0]) ** 0.5)
    sum_size = operand.block_rows * operand.block_k_size
    tile = _OPERAND_TILES[side]
    sums = scratch[:, :sum_size]
    if operand.k_stride == 1:
        sums = sums.view(-1, operand.block_rows, operand.block_k_size)
        block_m, block_k = tile.across, tile.along
    else:
        sums = sums.view(-1, operand.block_k_size, operand.block_rows).mT
        block_m, block_k = tile.along, tile.across
    strassen_operands_kernel[(sum_size // (block_m * block_k),)](
        operand=operand,
        sums_ptr=sums,
        sum_stride=sums.stride(0),
        sum_row_stride=sums.stride(1),
        sum_k_stride=sums.stride(2),
        SIGNS=signs,
        SIDE=side,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        num_warps=tile.warps,
    )
    return sums


def form_result(
    *,
    products: Tensor,
    signs: Signs,
    row_unscale: Tensor | None,
    column_unscale: Tensor | None,
    addend: Tensor | None,
    out: Tensor,
    mirror: Tensor | None,
    add: bool,
) -> None:
    """Write C to `out`, or add it.

    Args:
        products: The sub-GEMMs' results, stacked, contiguous and padded to multiples of SUM_TILE.
        signs: Each product's sign in each block of C.
        row_unscale: [M]: the factors that undo A's scales, or None for integers.
        column_unscale: [N]: the same for B.
        addend: [M, N], contiguous: a part of C that is not in the products.
        out: [M, N], with contiguous rows.
        mirror: [N, M], with the strides of `out`. It receives Cᵀ.
        add: Whether to add to `out` and `mirror`.
    """
    side = round(len(signs) ** 0.5)
    tile = (_RESULT_TILES if mirror is None else _MIRRORED_TILES)[side]
    strassen_result_kernel[(products[0].numel() // (tile.across * tile.along),)](
        products_ptr=products,
        row_unscale_ptr=row_unscale,
        column_unscale_ptr=column_unscale,
        addend_ptr=addend,
        out_ptr=out,
        mirror_ptr=mirror,
        out_stride=out.stride(0),
        rows=out.shape[0],
        columns=out.shape[1],
        block_rows=products[0].shape[0],
        block_columns=products[0].shape[1],
        SIGNS=signs,
        ADD=add,
        SIDE=side,
        BLOCK_M=tile.across,
        BLOCK_N=tile.along,
        GROUP=tile.group,
        num_warps=tile.warps,
    )
