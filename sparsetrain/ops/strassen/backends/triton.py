"""The Triton backend of Strassen's GEMM, in which cuBLAS multiplies between our passes.

Inputs of 8 and 16 bits have fast sub-GEMMs, so the passes move as few bytes as they can: one forms
all the sums, and one adds up all the products. fp32 and fp64 take one sub-GEMM at a time, which
moves more bytes and needs less scratch.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.kernels.gram import norms
from sparsetrain.kernels.gram.jobs import tile_order
from sparsetrain.kernels.gram.strassen import (
    IS_FIRST,
    IS_LAST,
    SUM_TILE,
    TERM_FIELDS,
    StrassenOperand,
    StrassenOutput,
    add_product,
    form_operand_sum,
)
from sparsetrain.kernels.gram.strassen_passes import Signs, form_operands, form_result
from sparsetrain.kernels.tiling import TILE
from sparsetrain.ops.dtypes import accumulator_dtype, bmm_into
from sparsetrain.ops.strassen.algorithm import (
    MAX_MEMORY_SHARE,
    GramBlock,
    OperandScales,
    Term,
    balance,
    excluded_product,
    operand_sum_dtype,
    sub_gemms,
)

_COMBINE_BLOCK_N = 64  # the width of the tiles in which one product at a time is added to C
# The indices of the three matrices in a row of the table of terms.
_A, _B, _C = range(3)
# Each further part of K reads and writes all products once more, so the parts must not be short.
# Their sums therefore get at least this share of the GPU's memory.
_MIN_SUMS_MEMORY_SHARE = 0.08
# The sums get no room of their own for wider blocks, since longer parts gain next to nothing.
_MAX_BLOCK_K = 16384
# For each number of levels, the sub-GEMMs in one batched GEMM. With these, cuBLAS chose its
# fastest kernels on an H100.
_BATCH_SIZES = {1: 1, 2: 7}


def _block_size(size: int, levels: int) -> int:
    """Return the padded size of a block along a dimension of `size`."""
    return round_up(ceil_div(size, 2**levels), SUM_TILE.value)


def _describe_operand(
    x: Tensor, scales: OperandScales, levels: int, part: slice = slice(None)
) -> StrassenOperand:
    """Return a `part` of the columns of x [rows, K], with its scales, as the kernels take it."""
    x = x[:, part]
    rows, k_size = x.shape
    return StrassenOperand(
        matrix=x,
        row_scale=scales.row_scale,
        k_scale=None if scales.k_scale is None else scales.k_scale[part],
        rows=rows,
        k_size=k_size,
        row_stride=x.stride(0),
        k_stride=x.stride(1),
        block_rows=_block_size(rows, levels),
        block_k_size=_block_size(k_size, levels),
    )


# 8 and 16 bits: all sub-GEMMs between two passes


def _signs(terms: list[Term], levels: int) -> tuple[int, ...]:
    """Return each block's sign in `terms`, row by row, with 0 for a block that is not in them."""
    signs = {row * 2**levels + column: sign for row, column, sign in terms}
    return tuple(signs.get(block, 0) for block in range(4**levels))


@functools.cache
def _pass_signs(levels: int) -> tuple[Signs, Signs, Signs]:
    """Return the signs of the passes that form A's sums, B's sums, and the blocks of C."""
    gemms = sub_gemms(levels)
    return (
        tuple(_signs(gemm.a, levels) for gemm in gemms),
        tuple(_signs(gemm.b, levels) for gemm in gemms),
        tuple(zip(*(_signs(gemm.c, levels) for gemm in gemms), strict=True)),
    )


def _max_sum_bytes(device: torch.device, other_bytes: int) -> float:
    """Return the room for sums beside the other scratch. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return torch.inf
    memory = torch.cuda.get_device_properties(device).total_memory
    return max(MAX_MEMORY_SHARE * memory - other_bytes, _MIN_SUMS_MEMORY_SHARE * memory)


def _excluded_product_bytes(a: Tensor, b: Tensor, is_gram: bool) -> int:
    """Return the size of the product of a Gram matrix's excluded tokens."""
    return len(a) * len(b) * torch.float32.itemsize if is_gram else 0


class _ScratchPlan(NamedTuple):
    """One buffer, with the products at its start, and each sub-GEMM's two sums at its end.

    The first part of K is the longest, since its sums may reach into the room of the products.
    Those overwrite only sums that have been used.
    """

    size: int
    """In bytes."""
    block_ks: list[int]
    """The width of a block in each part of K."""


def _plan_scratch(a: Tensor, b: Tensor, levels: int, is_gram: bool) -> _ScratchPlan:
    """Return the smallest buffer with which K has the fewest parts."""
    count, batch_size = len(sub_gemms(levels)), _BATCH_SIZES[levels]
    batches = count // batch_size
    a_rows, b_rows, block_k = (_block_size(size, levels) for size in (len(a), *b.shape))
    sum_dtype = operand_sum_dtype(a.dtype)
    product_bytes = count * a_rows * b_rows * accumulator_dtype(sum_dtype).itemsize
    tile_bytes = count * (a_rows + b_rows) * SUM_TILE.value * sum_dtype.itemsize
    # From here on, widths along K are counted in tiles.
    tiles = block_k // SUM_TILE.value
    overlap = product_bytes * (batches - 1) // batches // tile_bytes

    def first_width(room: int) -> int:
        # A batch's products must end before its own sums start. If that holds for the first batch
        # and for the last, it holds for all.
        return min(room + overlap, room * batches, tiles)

    def later_parts(room: int) -> int:
        return ceil_div(tiles - first_width(room), room)

    max_bytes = _max_sum_bytes(a.device, product_bytes + _excluded_product_bytes(a, b, is_gram))
    max_room = int(min(max_bytes / tile_bytes, _MAX_BLOCK_K / SUM_TILE.value, tiles))
    room = min(range(1, max(max_room, 1) + 1), key=later_parts)
    widths = [first_width(room)] + [room] * later_parts(room)
    return _ScratchPlan(
        product_bytes + room * tile_bytes, [width * SUM_TILE.value for width in widths]
    )


def _multiply_between_passes(
    a: Tensor, b: Tensor, out: Tensor, levels: int, gram: GramBlock | None
) -> None:
    """Form all sums, run all sub-GEMMs, and add up their products. K may be taken in parts."""
    a_scales, b_scales = balance(a, b, norms, gram)
    a_signs, b_signs, c_signs = _pass_signs(levels)
    count, batch_size = len(a_signs), _BATCH_SIZES[levels]
    a_rows, b_rows = _block_size(len(a), levels), _block_size(len(b), levels)
    sum_dtype = operand_sum_dtype(a.dtype)
    plan = _plan_scratch(a, b, levels, is_gram=gram is not None)
    scratch = a.new_empty(plan.size, dtype=torch.uint8)
    products = scratch.view(accumulator_dtype(sum_dtype))[: count * a_rows * b_rows]
    products = products.view(count, a_rows, b_rows)

    # From the second part of K on, cuBLAS adds to the products in its epilogue.
    part = slice(0, 0)
    for block_k in plan.block_ks:
        part = slice(part.stop, part.stop + block_k * 2**levels)
        sums = scratch.view(sum_dtype)[-count * (a_rows + b_rows) * block_k :].view(count, -1)
        a_scratch, b_scratch = sums.tensor_split([a_rows * block_k], dim=1)
        lefts = form_operands(_describe_operand(a, a_scales, levels, part), a_signs, a_scratch)
        rights = form_operands(_describe_operand(b, b_scales, levels, part), b_signs, b_scratch)
        for first in range(0, count, batch_size):
            batch = slice(first, first + batch_size)
            bmm_into(lefts[batch], rights[batch].mT, products[batch], add=part.start > 0)

    form_result(
        products=products,
        signs=c_signs,
        row_unscale=a_scales.row_unscale,
        column_unscale=b_scales.row_unscale,
        addend=excluded_product(a, b, a_scales),
        out=out,
        mirror=gram.mirror if gram else None,
        add=gram.add if gram else False,
    )


# fp32 and fp64: one sub-GEMM at a time


@functools.cache
def _term_table(levels: int, device: torch.device) -> Tensor:
    """Return every sub-GEMM's terms of A, B and C, as [sub-GEMMs, 3, terms, TERM_FIELDS]."""
    gemms = sub_gemms(levels)
    # For each block of C, list the sub-GEMMs that add to it.
    writers: dict[tuple[int, int], list[int]] = {}
    for index, gemm in enumerate(gemms):
        for row, column, _ in gemm.c:
            writers.setdefault((row, column), []).append(index)

    shape = (len(gemms), 3, 2**levels, TERM_FIELDS.value)
    table = torch.zeros(shape, dtype=torch.int32, device="cpu")
    for index, gemm in enumerate(gemms):
        for matrix, terms in ((_A, gemm.a), (_B, gemm.b), (_C, gemm.c)):
            table[index, matrix, : len(terms), :-1] = table.new_tensor(terms)
        for term, (row, column, _) in enumerate(gemm.c):
            flags = 0
            if index == writers[row, column][0]:
                flags |= IS_FIRST.value
            if index == writers[row, column][-1]:
                flags |= IS_LAST.value
            table[index, _C, term, -1] = flags
    return table.to(device)


@functools.cache
def _tile_corners(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return the first row and column of each tile in a block of C."""
    corners = tile_order(rows, columns, TILE.value, _COMBINE_BLOCK_N, lower=False)
    return corners.to(device, torch.int32)


def _multiply_one_at_a_time(a: Tensor, b: Tensor, out: Tensor, levels: int) -> None:
    """Form each sub-GEMM's two sums, run it, and add its product to C."""
    a_scales, b_scales = balance(a, b, norms, gram=None)
    a_operand = _describe_operand(a, a_scales, levels)
    b_operand = _describe_operand(b, b_scales, levels)
    corners = _tile_corners(a_operand.block_rows, b_operand.block_rows, a.device)
    c = StrassenOutput(
        out=out,
        out_stride=out.stride(0),
        partial_sums=a.new_empty(4**levels, len(corners), TILE.value, _COMBINE_BLOCK_N),
        row_unscale=a_scales.row_unscale,
        column_unscale=b_scales.row_unscale,
        rows=out.shape[0],
        columns=out.shape[1],
        block_rows=a_operand.block_rows,
        block_columns=b_operand.block_rows,
        tiles=len(corners),
    )
    a_sum = a.new_empty(a_operand.block_rows, a_operand.block_k_size)
    b_sum = b.new_empty(b_operand.block_rows, b_operand.block_k_size)
    for terms in _term_table(levels, a.device):
        form_operand_sum(a_operand, terms[_A], out=a_sum)
        form_operand_sum(b_operand, terms[_B], out=b_sum)
        add_product(a_sum @ b_sum.T, c, terms[_C], corners)


# The backend's interface


def scratch_bytes(a: Tensor, b: Tensor, levels: int, is_gram: bool) -> int:
    """Estimate the scratch that `multiply` allocates."""
    result_size = len(a) * len(b)
    if a.dtype.itemsize > 2:
        # These are the operands and the product of one sub-GEMM, and C's partial sums.
        return ((a.numel() + b.numel() + result_size) // 4**levels + result_size) * a.itemsize
    return _plan_scratch(a, b, levels, is_gram).size + _excluded_product_bytes(a, b, is_gram)


def multiply(a: Tensor, b: Tensor, out: Tensor, levels: int, gram: GramBlock | None) -> None:
    """Compute A Bᵀ, as `strassen` describes."""
    if a.dtype.itemsize > 2:
        _multiply_one_at_a_time(a, b, out, levels)
    else:
        _multiply_between_passes(a, b, out, levels, gram)
