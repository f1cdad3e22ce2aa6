"""The two passes of Strassen's C = A Bᵀ in 8 and 16 bits, between which cuBLAS multiplies.

A, B and C are each cut into SIDE × SIDE blocks, numbered row by row. SIDE is 2 or 4.

    A, B  -- strassen_operands_kernel -->  sums  -- cuBLAS -->  7 or 49 products
          -- strassen_result_kernel -->  C

Both passes are bound by memory, so each reads and writes every element once: a program loads the
same tile of every input, and stores that tile of every output.

A bf16 block that is an operand by itself can be *raw*, which means that cuBLAS reads it in place,
and unscaled. Its scale along K then goes into the sum that it is multiplied by, which is stored in
bf16 too. Its scale along the rows is applied to the product. The second pass then also sums up
an estimate of the error along the rows and columns, as ops/strassen/in_place.py explains.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.gram.gram_triangle import store_or_add
from sparsetrain.kernels.gram.strassen import SUM_TILE, StrassenOperand

Signs = tuple[tuple[int, ...], ...]
"""For each output of a pass, the factor of each input: 1, -1 or 0."""

NOT_RAW = tl.constexpr(-1)
"""What stands for a raw block's row or column where the operand is a scaled sum."""

# The elements of a tile, for each SIDE. The tiles of all inputs must fit in the registers.
_OPERAND_TILE_ELEMENTS = {2: 4096, 4: 1024}
_RESULT_TILE_ELEMENTS = {2: 2048, 4: 512}
_MIRRORED_TILE_COLUMNS = 32  # A mirrored tile is stored along both of its dimensions.
_WARPS = 8


class ErrorCheck(NamedTuple):
    """Defines the excess of an entry of the scaled C, which is noise - max_noise × entry²."""

    row_weights: Tensor
    """[M]: each row's weight in the sums over the columns' entries."""
    column_weights: Tensor
    """[N]: each column's weight in the sums over the rows' entries."""
    noisy: Signs
    """For each block of C, 1 for the products whose squares make its own noise."""
    shared_noise: float
    """The weight with which every product's square is added to the noise of all blocks."""
    max_noise: float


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
    other_k_scale_ptr: tl.tensor,  # [operand.k_size]: the other operand's `k_scale`
    sums_ptr: tl.tensor,  # [len(SIGNS), operand.block_rows, operand.block_k_size]
    bf16_sums_ptr: tl.tensor,  # the same memory, for the sums that meet a raw block
    sum_row_stride: tl.tensor,
    sum_k_stride: tl.tensor,
    SIGNS: tl.constexpr,
    RAW_COLUMNS: tl.constexpr,  # for each sum, the column of the raw block that it meets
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
        total = _signed_sum(tiles, SIGNS, index)
        if RAW_COLUMNS[index] == NOT_RAW:
            tl.store(sums_ptr + index * sum_size + sum_offset, total)
        else:
            k = k_in_block + RAW_COLUMNS[index] * operand.block_k_size
            total *= _load_scales(other_k_scale_ptr, k, operand.k_size)[None, :]
            tl.store(bf16_sums_ptr + index * sum_size + sum_offset, total)


@triton.jit
def _store_excess_sums(
    products: tl.tuple,
    check: tl.tuple,
    row_in_block: tl.tensor,
    column_in_block: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    SIGNS: tl.constexpr,
    NOISY: tl.constexpr,
) -> None:
    """Sum the weighted excesses of a tile in each of C's 2 × 2 blocks, along rows and columns."""
    row_weights_ptr, column_weights_ptr, row_sums_ptr, column_sums_ptr, share, max_noise = check
    squares: tl.tuple = ()
    shared_noise = tl.zeros_like(products[0])
    for index in tl.static_range(len(products)):
        squares += (products[index] * products[index],)
        shared_noise += share * squares[index]
    excesses: tl.tuple = ()
    for block in tl.static_range(4):
        entries = _signed_sum(products, SIGNS, block)
        noise = _signed_sum(squares, NOISY, block) + shared_noise
        excesses += (noise - max_noise * entries * entries,)

    top = _load_scales(row_weights_ptr, row_in_block, rows)[:, None]
    bottom = _load_scales(row_weights_ptr, row_in_block + block_rows, rows)[:, None]
    left = _load_scales(column_weights_ptr, column_in_block, columns)[None, :]
    right = _load_scales(column_weights_ptr, column_in_block + block_columns, columns)[None, :]
    tiles_n = block_columns // column_in_block.shape[0]
    across = (tl.program_id(0) % tiles_n).to(tl.int64)
    down = (tl.program_id(0) // tiles_n).to(tl.int64)
    for half in tl.static_range(2):
        row_sums = tl.sum(excesses[2 * half] * left + excesses[2 * half + 1] * right, 1)
        tl.store(row_sums_ptr + (2 * across + half) * block_rows + row_in_block, row_sums)
        column_sums = tl.sum(excesses[half] * top + excesses[2 + half] * bottom, 0)
        tl.store(column_sums_ptr + (2 * down + half) * block_columns + column_in_block, column_sums)


@triton.jit
def strassen_result_kernel(
    product_ptrs: tl.tuple,  # each [block_rows, block_columns], contiguous
    a_scales: tl.tuple,  # A's `row_scale` and `row_unscale`, or None
    b_scales: tl.tuple,
    addend_ptr: tl.tensor,  # [rows, columns], contiguous, or None
    out_ptr: tl.tensor,  # [rows, columns]
    mirror_ptr: tl.tensor,  # [columns, rows], or None
    check: tl.tuple,  # the weights, sums and factors that `_store_excess_sums` unpacks, or None
    out_stride: tl.tensor,  # between the rows of `out_ptr`, and those of `mirror_ptr`
    rows: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    SIGNS: tl.constexpr,
    RAW_A_ROWS: tl.constexpr,  # for each product, the row of its raw block of A
    RAW_B_ROWS: tl.constexpr,
    NOISY: tl.constexpr,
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
        product = tl.load(product_ptrs[index] + product_offset)
        if RAW_A_ROWS[index] != NOT_RAW:
            row = row_in_block + RAW_A_ROWS[index] * block_rows
            product *= _load_scales(a_scales[0], row, rows)[:, None]
        if RAW_B_ROWS[index] != NOT_RAW:
            column = column_in_block + RAW_B_ROWS[index] * block_columns
            product *= _load_scales(b_scales[0], column, columns)[None, :]
        tiles += (product,)

    for block in tl.static_range(SIDE * SIDE):
        row = row_in_block + block // SIDE * block_rows
        column = column_in_block + block % SIDE * block_columns
        mask = (row < rows)[:, None] & (column < columns)[None, :]
        total = _signed_sum(tiles, SIGNS, block)
        if a_scales is None:
            total = total.to(tl.int64)  # Too large an integer then wraps, as in an int8 GEMM.
        else:
            total *= _load_scales(a_scales[1], row, rows)[:, None]
            total *= _load_scales(b_scales[1], column, columns)[None, :]
        if addend_ptr is not None:
            total += tl.load(addend_ptr + row[:, None] * columns + column[None, :], mask, other=0)
        store_or_add(out_ptr + row[:, None] * out_stride + column[None, :], total, mask, ADD)
        if mirror_ptr is not None:
            store_or_add(mirror_ptr + column[None, :] * out_stride + row[:, None], total, mask, ADD)

    if check is not None:
        _store_excess_sums(
            tiles,
            check,
            row_in_block,
            column_in_block,
            rows,
            columns,
            block_rows,
            block_columns,
            SIGNS,
            NOISY,
        )


def form_operands(
    operand: StrassenOperand,
    other_k_scale: Tensor | None,
    signs: Signs,
    raw_columns: tuple[int, ...],
    scratch: Tensor,
) -> list[Tensor]:
    """Return sums of the operand's scaled blocks, each [block_rows, block_k_size].

    Args:
        operand: A or B. The sums are contiguous along the same dimension as it is.
        other_k_scale: The other operand's `k_scale`.
        signs: Each block's sign in each sum.
        raw_columns: For each sum, the column of the raw block that it will be multiplied by.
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
        other_k_scale_ptr=other_k_scale,
        sums_ptr=sums,
        bf16_sums_ptr=scratch.view(torch.bfloat16),
        sum_row_stride=sums.stride(1),
        sum_k_stride=sums.stride(2),
        SIGNS=signs,
        RAW_COLUMNS=raw_columns,
        SIDE=side,
        BLOCK_M=tile_elements // block_k,
        BLOCK_K=block_k,
        num_warps=_WARPS,
    )
    return [
        total if column == NOT_RAW.value else total.view(torch.bfloat16)
        for total, column in zip(sums, raw_columns, strict=True)
    ]


def form_result(
    *,
    products: Sequence[Tensor],
    signs: Signs,
    raw_a_rows: tuple[int, ...],
    raw_b_rows: tuple[int, ...],
    a_scales: tuple[Tensor, Tensor] | None,
    b_scales: tuple[Tensor, Tensor] | None,
    addend: Tensor | None,
    out: Tensor,
    mirror: Tensor | None,
    add: bool,
    check: ErrorCheck | None,
) -> list[Tensor]:
    """Write C to `out`, or add it.

    Args:
        products: The sub-GEMMs' results, each contiguous and padded to multiples of SUM_TILE.
        signs: Each product's sign in each block of C.
        raw_a_rows: For each product, the row of its raw block of A.
        raw_b_rows: The same for B.
        a_scales: A's `row_scale` and `row_unscale`, or None for integers.
        b_scales: The same for B.
        addend: [M, N], contiguous: a part of C that is not in the products.
        out: [M, N], with contiguous rows.
        mirror: [N, M], with the strides of `out`. It receives Cᵀ.
        add: Whether to add to `out` and `mirror`.
        check: How to estimate the error, for one level only.

    Returns:
        With `check`, the sums of the weighted excesses in each row [M] and each column [N].
    """
    side = round(len(signs) ** 0.5)
    tile_elements = _RESULT_TILE_ELEMENTS[side]
    block_n = SUM_TILE.value if mirror is None else _MIRRORED_TILE_COLUMNS
    block_m = tile_elements // block_n
    warps = _WARPS
    if check:
        # The check needs more registers. With half as many warps, several programs share an SM.
        block_n //= 2
        warps //= 2
    block_rows, block_columns = products[0].shape
    check_arguments = None
    if check:
        # Each tile has its own sums, which are added in a fixed order, so that results repeat.
        row_sums = products[0].new_empty(block_columns // block_n, side * block_rows)
        column_sums = products[0].new_empty(block_rows // block_m, side * block_columns)
        weights = (check.row_weights, check.column_weights)
        check_arguments = (*weights, row_sums, column_sums, check.shared_noise, check.max_noise)
    strassen_result_kernel[(products[0].numel() // (block_m * block_n),)](
        product_ptrs=tuple(products),
        a_scales=a_scales,
        b_scales=b_scales,
        addend_ptr=addend,
        out_ptr=out,
        mirror_ptr=mirror,
        check=check_arguments,
        out_stride=out.stride(0),
        rows=out.shape[0],
        columns=out.shape[1],
        block_rows=block_rows,
        block_columns=block_columns,
        SIGNS=signs,
        RAW_A_ROWS=raw_a_rows,
        RAW_B_ROWS=raw_b_rows,
        NOISY=check.noisy if check else None,
        ADD=add,
        SIDE=side,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=warps,
    )
    return [row_sums.sum(0)[: out.shape[0]], column_sums.sum(0)[: out.shape[1]]] if check else []
