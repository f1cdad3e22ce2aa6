"""The two passes of Strassen's C = A Bᵀ in 8 and 16 bits, between which cuBLAS multiplies.

A, B and C are each cut into SIDE × SIDE blocks, numbered row by row. SIDE is 2 or 4.

    A, B  -- strassen_operands_kernel -->  sums  -- cuBLAS -->  7 or 49 products
          -- strassen_result_kernel -->  C

Both passes are bound by memory, so each reads and writes every element once: a program loads the
same tile of every input, and stores that tile of every output.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.gram.gram_triangle import store_or_add
from sparsetrain.kernels.gram.strassen import SUM_TILE, StrassenOperand

Signs = tuple[tuple[int, ...], ...]
"""For each output of a pass, the factor of each input: 1, -1 or 0."""

# The elements of a tile, for each SIDE. The tiles of all inputs must fit in the registers.
_OPERAND_TILE_ELEMENTS = {2: 4096, 4: 1024}
_RESULT_TILE_ELEMENTS = {2: 2048, 4: 512}
_MIRRORED_TILE_COLUMNS = 32  # A mirrored tile is stored along both of its dimensions.
_WARPS = 8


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
    sum_size = tl.cast(operand.block_rows, tl.int64) * operand.block_k_size
    for index in tl.static_range(len(SIGNS)):
        tl.store(sums_ptr + index * sum_size + sum_offset, _signed_sum(tiles, SIGNS, index))


@triton.jit
def strassen_result_kernel(
    product_ptrs: tl.tuple,  # each [block_rows, block_columns], contiguous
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
) -> None:
    """Add the products up to C's blocks, and unscale those. A program owns [BLOCK_M, BLOCK_N]."""
    tiles_n = block_columns // BLOCK_N
    row_in_block = (tl.program_id(0) // tiles_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column_in_block = (tl.program_id(0) % tiles_n).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)

    product_offset = row_in_block[:, None] * block_columns + column_in_block[None, :]
    tiles: tl.tuple = ()
    for index in tl.static_range(len(product_ptrs)):
        tiles += (tl.load(product_ptrs[index] + product_offset),)

    for block in tl.static_range(SIDE * SIDE):
        row = row_in_block + block // SIDE * block_rows
        column = column_in_block + block % SIDE * block_columns
        mask = (row < rows)[:, None] & (column < columns)[None, :]
        total = _signed_sum(tiles, SIGNS, block)
        if row_unscale_ptr is None:
            total = total.to(tl.int64)  # Too large an integer then wraps, as in an int8 GEMM.
        else:
            total *= _load_scales(row_unscale_ptr, row, rows)[:, None]
            total *= _load_scales(column_unscale_ptr, column, columns)[None, :]
        if addend_ptr is not None:
            total += tl.load(addend_ptr + row[:, None] * columns + column[None, :], mask, other=0)
        store_or_add(out_ptr + row[:, None] * out_stride + column[None, :], total, mask, ADD)
        if mirror_ptr is not None:
            store_or_add(mirror_ptr + column[None, :] * out_stride + row[:, None], total, mask, ADD)


def form_operands(operand: StrassenOperand, signs: Signs, scratch: Tensor) -> Tensor:
    """Return sums of the operand's scaled blocks, as [sums, block_rows, block_k_size].

    Args:
        operand: A or B. The sums are contiguous along the same dimension as it is.
        signs: Each block's sign in each sum.
        scratch: A vector in the sums' dtype, of which they are views.
    """
    side = round(len(signs[0]) ** 0.5)
    sum_size = operand.block_rows * operand.block_k_size
    tile_elements = _OPERAND_TILE_ELEMENTS[side]
    sums = scratch[: len(signs) * sum_size]
    if operand.k_stride == 1:
        sums = sums.view(-1, operand.block_rows, operand.block_k_size)
        block_k = SUM_TILE.value
    else:
        sums = sums.view(-1, operand.block_k_size, operand.block_rows).mT
        block_k = tile_elements // SUM_TILE.value
    strassen_operands_kernel[(sum_size // tile_elements,)](
        operand=operand,
        sums_ptr=sums,
        sum_row_stride=sums.stride(1),
        sum_k_stride=sums.stride(2),
        SIGNS=signs,
        SIDE=side,
        BLOCK_M=tile_elements // block_k,
        BLOCK_K=block_k,
        num_warps=_WARPS,
    )
    return sums


def form_result(
    *,
    products: Sequence[Tensor],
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
        products: The sub-GEMMs' results, each contiguous and padded to multiples of SUM_TILE.
        signs: Each product's sign in each block of C.
        row_unscale: [M]: the factors that undo A's scales, or None for integers.
        column_unscale: [N]: the same for B.
        addend: [M, N], contiguous: a part of C that is not in the products.
        out: [M, N], with contiguous rows.
        mirror: [N, M], with the strides of `out`. It receives Cᵀ.
        add: Whether to add to `out` and `mirror`.
    """
    side = round(len(signs) ** 0.5)
    tile_elements = _RESULT_TILE_ELEMENTS[side]
    block_n = SUM_TILE.value if mirror is None else _MIRRORED_TILE_COLUMNS
    strassen_result_kernel[(products[0].numel() // tile_elements,)](
        product_ptrs=tuple(products),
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
        BLOCK_M=tile_elements // block_n,
        BLOCK_N=block_n,
        num_warps=_WARPS,
    )
