"""A fused transpose and cast.

The sparse GEMMs read the FFN's down weight with a row for each neuron, which is the transpose of
how `nn.Linear` stores it, and they produce its gradient in that layout too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

_BLOCK = 64


@triton.jit
def transpose_kernel(
    source_ptr: tl.tensor,  # [rows, columns]
    out_ptr: tl.tensor,  # [columns, rows], in any dtype
    rows: tl.tensor,
    columns: tl.tensor,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write sourceᵀ to `out`, or add it with ADD. A program owns one [BLOCK, BLOCK] tile."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (row < rows) & (column < columns)
    values = tl.load(source_ptr + row * columns + column, mask)
    if ADD:
        values += tl.load(out_ptr + column * rows + row, mask)
    tl.store(out_ptr + column * rows + row, values, mask)


def transpose(matrix: Tensor, dtype: torch.dtype, add_to: Tensor | None = None) -> Tensor:
    """Return matrixᵀ, contiguous and in `dtype`. Nothing is copied if it is already stored so.

    If `add_to` is given, matrixᵀ is added to it in place, and it is returned.
    """
    if add_to is None and matrix.T.is_contiguous():
        return matrix.T.to(dtype)
    rows, columns = matrix.shape
    out = matrix.new_empty(columns, rows, dtype=dtype) if add_to is None else add_to
    transpose_kernel[ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK)](
        source_ptr=matrix.contiguous(),
        out_ptr=out,
        rows=rows,
        columns=columns,
        ADD=add_to is not None,
        BLOCK=_BLOCK,
    )
    return out
