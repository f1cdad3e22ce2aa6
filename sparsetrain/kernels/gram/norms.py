"""The norms of a matrix's rows and columns, by which Strassen's operands are balanced.

Squares are summed in fp64, but in one pass and without an fp64 copy of the matrix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

_K_PER_SPLIT = 2048  # the length of one split along K
# A program of `both_squares_kernel` owns so many rows and columns, and reads so many rows at once.
_PANEL_ROWS = 512
_PANEL_COLUMNS = 256
_ROWS_PER_STEP = 4


@triton.jit
def row_squares_kernel(
    x_ptr: tl.tensor,  # [rows, k_size], with any strides
    weights_ptr: tl.tensor,  # [k_size], or None
    partials_ptr: tl.tensor,  # [splits, rows], fp64
    is_needed_ptr: tl.tensor,  # one bool, or None
    rows: tl.tensor,
    k_size: tl.tensor,
    row_stride: tl.tensor,
    k_stride: tl.tensor,
    MAX_NORM: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Sum the squares in each row of x ⊙ weights, or with MAX_NORM find the largest magnitude.

    This is a split-K reduction, which the caller finishes. The grid is (row blocks, splits), and a
    program owns K_PER_SPLIT columns of BLOCK_M rows, which it reads in [BLOCK_M, BLOCK_K] tiles.
    """
    if is_needed_ptr is not None:  # noqa: SIM102, since only this test is made when compiling
        if tl.load(is_needed_ptr) == 0:
            return
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    split_start = tl.program_id(1).to(tl.int64) * K_PER_SPLIT
    # In fp32, the squares of small gradients would underflow.
    acc = tl.zeros((BLOCK_M, BLOCK_K), tl.float32 if MAX_NORM else tl.float64)
    for start in range(0, K_PER_SPLIT, BLOCK_K):
        k = split_start + start + tl.arange(0, BLOCK_K)
        mask = (row < rows)[:, None] & (k < k_size)[None, :]
        x = tl.load(x_ptr + row[:, None] * row_stride + k[None, :] * k_stride, mask, other=0.0)
        if x.dtype != tl.float64:
            x = x.to(tl.float32)
        if weights_ptr is not None:
            x *= tl.load(weights_ptr + k, k < k_size, other=0)[None, :]
        if MAX_NORM:
            acc = tl.maximum(acc, tl.abs(x))
        else:
            acc += x.to(tl.float64) * x.to(tl.float64)
    out_ptrs = partials_ptr + tl.program_id(1).to(tl.int64) * rows + row
    tl.store(out_ptrs, tl.max(acc, 1) if MAX_NORM else tl.sum(acc, 1), row < rows)


@triton.jit
def both_squares_kernel(
    x_ptr: tl.tensor,  # [rows, columns]
    row_weights_ptr: tl.tensor,  # [rows]
    column_weights_ptr: tl.tensor,  # [columns]
    row_squares_ptr: tl.tensor,  # [panels across, rows], fp64
    column_squares_ptr: tl.tensor,  # [panels down, columns], fp64
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    PANEL_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sum the weighted squares of x along its rows and along its columns, in one pass.

    A program owns a [PANEL_ROWS, BLOCK_N] panel, and the caller adds up the panels' sums.
    """
    across = (tl.program_id(0) % tl.cdiv(columns, BLOCK_N)).to(tl.int64)
    down = (tl.program_id(0) // tl.cdiv(columns, BLOCK_N)).to(tl.int64)
    column = across * BLOCK_N + tl.arange(0, BLOCK_N)
    column_weights = tl.load(column_weights_ptr + column, column < columns, other=0).to(tl.float64)
    column_weights *= column_weights
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float64)
    for start in tl.range(0, PANEL_ROWS, BLOCK_M, num_stages=3):
        row = down * PANEL_ROWS + start + tl.arange(0, BLOCK_M)
        offset = row[:, None] * row_stride + column[None, :] * column_stride
        mask = (row < rows)[:, None] & (column < columns)[None, :]
        x = tl.load(x_ptr + offset, mask, other=0.0).to(tl.float32).to(tl.float64)
        row_weights = tl.load(row_weights_ptr + row, row < rows, other=0).to(tl.float64)
        square = x * x
        acc += square * (row_weights * row_weights)[:, None]
        row_squares = tl.sum(square * column_weights[None, :], 1)
        tl.store(row_squares_ptr + across * rows + row, row_squares, row < rows)
    tl.store(column_squares_ptr + down * columns + column, tl.sum(acc, 0), column < columns)


def row_and_column_norms(
    x: Tensor, row_weights: Tensor, column_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the fp64 norms of the rows of x ⊙ column_weights, and the columns of x ⊙ row_weights.

    x has 8 or 16 bits and any strides, and is read once.
    """
    if x.stride(0) < x.stride(1):
        return row_and_column_norms(x.T, column_weights, row_weights)[::-1]
    rows, columns = x.shape
    row_squares = x.new_empty(ceil_div(columns, _PANEL_COLUMNS), rows, dtype=torch.float64)
    column_squares = x.new_empty(ceil_div(rows, _PANEL_ROWS), columns, dtype=torch.float64)
    both_squares_kernel[(len(row_squares) * len(column_squares),)](
        x_ptr=x,
        row_weights_ptr=row_weights,
        column_weights_ptr=column_weights,
        row_squares_ptr=row_squares,
        column_squares_ptr=column_squares,
        rows=rows,
        columns=columns,
        row_stride=x.stride(0),
        column_stride=x.stride(1),
        PANEL_ROWS=_PANEL_ROWS,
        BLOCK_M=_ROWS_PER_STEP,
        BLOCK_N=_PANEL_COLUMNS,
        num_warps=1,  # A row's sum then needs no shared memory.
    )
    return row_squares.sum(0).sqrt(), column_squares.sum(0).sqrt()


def row_norms(
    x: Tensor,
    weights: Tensor | None = None,
    *,
    max_norm: bool = False,
    only_if: Tensor | None = None,
) -> Tensor:
    """Return the norms of the rows of x ⊙ weights, in fp64.

    Args:
        x: [rows, K], with any strides.
        weights: [K].
        max_norm: Whether to return each row's largest magnitude instead of its Euclidean norm.
            x must then not be fp64.
        only_if: A bool on the device. If it is false, x is not read, and the result is undefined.
    """
    rows, k_size = x.shape
    # The tile is long in the direction in which x is contiguous.
    block_m, block_k = (16, 256) if x.stride(1) == 1 else (128, 32)
    splits = ceil_div(k_size, _K_PER_SPLIT)
    partials = x.new_empty(splits, rows, dtype=torch.float64)
    row_squares_kernel[ceil_div(rows, block_m), splits](
        x_ptr=x,
        weights_ptr=weights,
        partials_ptr=partials,
        is_needed_ptr=only_if,
        rows=rows,
        k_size=k_size,
        row_stride=x.stride(0),
        k_stride=x.stride(1),
        MAX_NORM=max_norm,
        K_PER_SPLIT=_K_PER_SPLIT,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        num_warps=8,
    )
    return partials.amax(0) if max_norm else partials.sum(0).sqrt()
