"""The Euclidean or maximum norms of a matrix's rows, in one pass and with no wide copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_DEPTH_PER_PROGRAM = 2048


@triton.jit
def row_squares_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    depth_stride: tl.tensor,
    PEAK: tl.constexpr,
    SPAN: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    r, first = (
        tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM),
        tl.program_id(1).to(tl.int64) * SPAN,
    )
    total = tl.zeros((BM, BK), tl.float64)  # in fp32, the squares of small gradients would vanish
    for start in range(0, SPAN, BK):
        k = first + start + tl.arange(0, BK)
        inside = (r < rows)[:, None] & (k < depth)[None, :]
        values = tl.load(x + r[:, None] * row_stride + k[None, :] * depth_stride, inside, 0.0)
        if values.dtype != tl.float64:
            values = values.to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + k, k < depth, 0)[None, :]
        square = values.to(tl.float64) * values.to(tl.float64)
        total = tl.maximum(total, square) if PEAK else total + square
    tl.store(
        squares + tl.program_id(1).to(tl.int64) * rows + r,
        tl.max(total, 1) if PEAK else tl.sum(total, 1),
        r < rows,
    )


def row_norms(x: Tensor, weights: Tensor | None, peak: bool) -> Tensor:
    """Return the fp64 norms of the rows of x ⊙ weights, for x [rows, depth] with any strides."""
    (rows, depth), (height, step) = x.shape, (16, 256) if x.stride(1) == 1 else (128, 32)
    squares = x.new_empty(triton.cdiv(depth, _DEPTH_PER_PROGRAM), rows, dtype=torch.float64)
    grid = triton.cdiv(rows, height), len(squares)
    row_squares_kernel[grid](
        x,
        weights,
        squares,
        rows,
        depth,
        *x.stride(),
        peak,
        _DEPTH_PER_PROGRAM,
        height,
        step,
        num_warps=8,
    )
    return (squares.amax(0) if peak else squares.sum(0)).sqrt()
