"""The Euclidean or maximum norms of a matrix's rows, by which Strassen's operands are balanced.

The norms are taken in fp64, but in one pass and without an fp64 copy of the matrix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

_K_PER_SPLIT = 2048  # the length of one split along K


@triton.jit
def row_squares_kernel(
    x_ptr: tl.tensor,  # [rows, k_size], with any strides
    weights_ptr: tl.tensor,  # [k_size], or None
    squares_ptr: tl.tensor,  # [splits, rows], fp64
    rows: tl.tensor,
    k_size: tl.tensor,
    row_stride: tl.tensor,
    k_stride: tl.tensor,
    MAX_NORM: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Sum the squares in each row of x ⊙ weights, or with MAX_NORM find the largest square.

    This is a split-K reduction, which the caller finishes. The grid is (row blocks, splits), and a
    program owns K_PER_SPLIT columns of BLOCK_M rows, which it reads in [BLOCK_M, BLOCK_K] tiles.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    split_start = tl.program_id(1).to(tl.int64) * K_PER_SPLIT
    # In fp32, the squares of small gradients would underflow.
    acc = tl.zeros((BLOCK_M, BLOCK_K), tl.float64)
    for start in range(0, K_PER_SPLIT, BLOCK_K):
        k = split_start + start + tl.arange(0, BLOCK_K)
        mask = (row < rows)[:, None] & (k < k_size)[None, :]
        x = tl.load(x_ptr + row[:, None] * row_stride + k[None, :] * k_stride, mask, other=0.0)
        if x.dtype != tl.float64:
            x = x.to(tl.float32)
        if weights_ptr is not None:
            x *= tl.load(weights_ptr + k, k < k_size, other=0)[None, :]
        square = x.to(tl.float64) * x.to(tl.float64)
        acc = tl.maximum(acc, square) if MAX_NORM else acc + square
    out_ptrs = squares_ptr + tl.program_id(1).to(tl.int64) * rows + row
    tl.store(out_ptrs, tl.max(acc, 1) if MAX_NORM else tl.sum(acc, 1), row < rows)


def row_norms(x: Tensor, weights: Tensor | None = None, *, max_norm: bool = False) -> Tensor:
    """Return the fp64 norms of the rows of x ⊙ weights.

    Args:
        x: [rows, K], with any strides.
        weights: [K].
        max_norm: Whether to return each row's largest magnitude instead of its Euclidean norm.
    """
    rows, k_size = x.shape
    # The tile is long in the direction in which x is contiguous.
    block_m, block_k = (16, 256) if x.stride(1) == 1 else (128, 32)
    splits = ceil_div(k_size, _K_PER_SPLIT)
    squares = x.new_empty(splits, rows, dtype=torch.float64)
    row_squares_kernel[ceil_div(rows, block_m), splits](
        x_ptr=x,
        weights_ptr=weights,
        squares_ptr=squares,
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
    return (squares.amax(0) if max_norm else squares.sum(0)).sqrt()
