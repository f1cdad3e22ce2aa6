"""The Triton backend of Strassen's GEMM.

Inputs of up to 16 bits run one fused kernel for each sub-GEMM. fp32 and fp64 sub-GEMMs, which take
far longer, run in cuBLAS, between kernels that form the operands and add up the products.
"""

import functools
import itertools

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.kernels import tiling
from sparsetrain.kernels.gram.jobs import tile_order
from sparsetrain.kernels.gram.norms import row_norms
from sparsetrain.kernels.gram.strassen import (
    IS_FIRST,
    IS_LAST,
    SUM_TILE,
    TERM_FIELDS,
    StrassenOperand,
    StrassenOutput,
    add_product,
    form_operand_sum,
    fused_sub_gemm,
)
from sparsetrain.kernels.tiling import TILE
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.ops.strassen.algorithm import OperandScales, balance, operand_sum_dtype, sub_gemms

_UNFUSED_BLOCK_N = 64  # the width of the tiles in which cuBLAS's products are added to C
# The indices of the three matrices in a row of the table of terms.
_A, _B, _C = range(3)


@functools.cache
def _term_table(levels: int, device: torch.device) -> Tensor:
    """Return every sub-GEMM's terms of A, B and C, as [sub-GEMMs + 1, 3, terms, TERM_FIELDS].

    The last row is empty. It tells the last fused kernel that there are no more operands to form.
    """
    gemms = sub_gemms(levels)
    # For each block of C, list the sub-GEMMs that add to it.
    writers: dict[tuple[int, int], list[int]] = {}
    for index, gemm in enumerate(gemms):
        for row, column, _ in gemm.c:
            writers.setdefault((row, column), []).append(index)

    shape = (len(gemms) + 1, 3, 2**levels, TERM_FIELDS.value)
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
def _tile_corners(
    rows: int, columns: int, block_n: int, lower: bool, device: torch.device
) -> Tensor:
    """Return the first row and column of each tile in a block of C, or in its lower triangle."""
    return tile_order(rows, columns, TILE.value, block_n, lower).to(device, torch.int32)


def _describe_operand(x: Tensor, scales: OperandScales, levels: int) -> StrassenOperand:
    """Return x [rows, K] with its scales and its padded block size, as the kernels take it."""
    rows, k_size = x.shape
    return StrassenOperand(
        matrix=x,
        row_scale=scales.row_scale,
        k_scale=scales.k_scale,
        rows=rows,
        k_size=k_size,
        row_stride=x.stride(0),
        k_stride=x.stride(1),
        block_rows=round_up(ceil_div(rows, 2**levels), SUM_TILE.value),
        block_k_size=round_up(ceil_div(k_size, 2**levels), SUM_TILE.value),
    )


def _empty_sum(operand: StrassenOperand) -> Tensor:
    """Allocate a sum of the operand's blocks."""
    dtype = operand_sum_dtype(operand.matrix.dtype)
    return operand.matrix.new_empty(operand.block_rows, operand.block_k_size, dtype=dtype)


def multiply(a: Tensor, b: Tensor | None, out: Tensor, levels: int, add: bool) -> OperandScales:
    """Compute A Bᵀ or A Aᵀ, as `strassen` describes. Return A's scales.

    Only the fused kernel mirrors and adds, so A Aᵀ and `add` take only bf16 or fp16 inputs.
    """
    is_symmetric = b is None
    a_scales, b_scales = balance(a, b, row_norms)
    a_operand = _describe_operand(a, a_scales, levels)
    b_operand = _describe_operand(a if b is None else b, b_scales, levels)
    table = _term_table(levels, a.device)

    tuning = tiling.tuning(a.device)
    config = tuning.strassen if a.is_floating_point() else tuning.strassen_int8
    sum_dtype = operand_sum_dtype(a.dtype)
    acc_dtype = accumulator_dtype(sum_dtype) if a.is_floating_point() else torch.int32
    is_fused = sum_dtype == torch.float16
    block_n = config.block_n if is_fused else _UNFUSED_BLOCK_N
    corners = _tile_corners(
        a_operand.block_rows, b_operand.block_rows, block_n, is_symmetric, a.device
    )
    c = StrassenOutput(
        out=out,
        partial_sums=a.new_empty(4**levels, len(corners), TILE.value, block_n, dtype=acc_dtype),
        row_unscale=a_scales.row_unscale,
        column_unscale=b_scales.row_unscale,
        rows=out.shape[0],
        columns=out.shape[1],
        block_rows=a_operand.block_rows,
        block_columns=b_operand.block_rows,
        tiles=len(corners),
    )
    a_sum = _empty_sum(a_operand)
    b_sum = _empty_sum(b_operand)

    if not is_fused:
        for terms in table[:-1]:
            form_operand_sum(a_operand, terms[_A], out=a_sum)
            form_operand_sum(b_operand, terms[_B], out=b_sum)
            add_product(a_sum @ b_sum.T, c, terms[_C], corners)
        return a_scales

    # Each fused kernel forms the next one's operands, so two pairs of buffers take turns.
    form_operand_sum(a_operand, table[0, _A], out=a_sum)
    form_operand_sum(b_operand, table[0, _B], out=b_sum)
    sums = (a_sum, b_sum)
    next_sums = (_empty_sum(a_operand), _empty_sum(b_operand))
    for terms, next_terms in itertools.pairwise(table):
        fused_sub_gemm(
            a=a_operand,
            b=b_operand,
            c=c,
            sums=sums,
            c_terms=terms[_C],
            next_terms=next_terms,
            next_sums=next_sums,
            corners=corners,
            mirror=is_symmetric,
            add=add,
            config=config,
        )
        sums, next_sums = next_sums, sums
    return a_scales
