"""A transposed copy, cast on the way. The sparse products read `down` by neuron."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def transpose_kernel(
    source: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ADD: tl.constexpr,
    B: tl.constexpr,
) -> None:
    r = (tl.program_id(0).to(tl.int64) * B + tl.arange(0, B))[:, None]
    c = (tl.program_id(1).to(tl.int64) * B + tl.arange(0, B))[None, :]
    inside = (r < rows) & (c < columns)
    values = tl.load(source + r * columns + c, inside)
    if ADD:
        values += tl.load(out + c * rows + r, inside)
    tl.store(out + c * rows + r, values, inside)


def transpose(matrix: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
    """Return matrixᵀ, contiguous and in `dtype`; without a copy if it is stored that way. Adds to `onto` if given."""
    if onto is None and matrix.T.is_contiguous():
        return matrix.T.to(dtype)
    (rows, columns), block = matrix.shape, 64
    out = matrix.new_empty(columns, rows, dtype=dtype) if onto is None else onto
    grid = triton.cdiv(rows, block), triton.cdiv(columns, block)
    transpose_kernel[grid](matrix.contiguous(), out, rows, columns, onto is not None, block)
    return out
