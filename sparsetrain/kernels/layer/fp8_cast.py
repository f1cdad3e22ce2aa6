"""A cast to FP8 that writes a matrix and its transpose in one pass.

Shared memory transposes words far faster than bytes. So a thread first packs the same column of
four rows into a word.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

_BLOCK_ROWS = 128
_BLOCK_COLUMNS = 128
_WARPS = 8


@triton.jit
def fp8_cast_kernel(
    source_ptr: tl.tensor,  # [rows, columns]
    scale_ptr: tl.tensor,  # a power of two, or None if the source is in FP8 already, as uint8
    cast_ptr: tl.tensor,  # [rows, columns], or None with the scale
    transposed_ptr: tl.tensor,  # [columns, rows / 4] in uint32, or None
    rows: tl.tensor,
    columns: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Do `fp8_cast`'s work for one tile."""
    QUADS: tl.constexpr = BLOCK_ROWS // 4
    quad = (tl.program_id(1).to(tl.int64) * QUADS + tl.arange(0, QUADS))[:, None]
    column = (tl.program_id(0).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    words = tl.zeros((QUADS, BLOCK_COLUMNS), tl.uint32)
    for byte in tl.static_range(4):
        offset = (4 * quad + byte) * columns + column
        mask = (4 * quad + byte < rows) & (column < columns)
        values = tl.load(source_ptr + offset, mask)
        if scale_ptr is not None:
            values = values.to(tl.float32) * (1 / tl.load(scale_ptr))
            values = values.to(cast_ptr.dtype.element_ty)  # This saturates, and keeps a NaN.
            tl.store(cast_ptr + offset, values, mask)
        words |= values.to(tl.uint8, bitcast=True).to(tl.uint32) << (8 * byte)
    if transposed_ptr is not None:
        quads = tl.multiple_of(rows // 4, 4)
        tl.store(transposed_ptr + column * quads + quad, words, (quad < quads) & (column < columns))


def _launch(
    source: Tensor, scale: Tensor | None, cast: Tensor | None, transposed: Tensor | None
) -> None:
    rows, columns = source.shape
    fp8_cast_kernel[ceil_div(columns, _BLOCK_COLUMNS), ceil_div(rows, _BLOCK_ROWS)](
        source_ptr=source.contiguous(),
        scale_ptr=scale,
        cast_ptr=cast,
        transposed_ptr=None if transposed is None else transposed.view(torch.uint32),
        rows=rows,
        columns=columns,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
        num_warps=_WARPS,
    )


def fp8_cast(matrix: Tensor, scale: Tensor, dtype: torch.dtype, transpose: bool) -> list[Tensor]:
    """Return `matrix / scale` in `dtype`, followed by its contiguous transpose if that is wanted.

    A matrix that is transposed must have a multiple of 16 rows.
    """
    cast = matrix.new_empty(matrix.shape, dtype=dtype)
    transposed = cast.new_empty(matrix.T.shape) if transpose else None
    _launch(matrix, scale, cast, transposed)
    return [cast] if transposed is None else [cast, transposed]


def fp8_transpose(matrix: Tensor) -> Tensor:
    """Return the contiguous transpose of an FP8 matrix with a multiple of 16 rows."""
    transposed = matrix.new_empty(matrix.T.shape)
    _launch(matrix.view(torch.uint8), None, None, transposed)
    return transposed
