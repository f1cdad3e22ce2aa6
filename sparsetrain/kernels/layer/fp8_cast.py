"""A cast to FP8 that writes a matrix and its transpose in one pass.

Shared memory transposes words far faster than bytes. So a thread first packs the same column of
four rows into a word.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels.primitives import INTERPRETED

_BLOCK_ROWS = 128
_BLOCK_COLUMNS = 64
_WARPS = 4
_CAST_AND_PACK = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
    cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}"""
_TO_E4M3 = tl.constexpr(_CAST_AND_PACK.replace("FORMAT", "e4m3"))
_TO_E5M2 = tl.constexpr(_CAST_AND_PACK.replace("FORMAT", "e5m2"))


@triton.jit
def _widen(byte: tl.tensor) -> tl.tensor:
    return byte.to(tl.uint8, bitcast=True).to(tl.uint32)


@triton.jit
def _pack(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return _widen(a) | _widen(b) << 8 | _widen(c) << 16 | _widen(d) << 24


@triton.jit
def _cast_and_pack(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, FP8: tl.constexpr
) -> tl.tensor:
    """Cast four fp32 values to FP8, as the bytes of a word.

    This must not reuse the casts that are stored by row. If a cast's result is both stored and
    split into bytes, the ptxas of Triton 3.6 reads those bytes from a wrong register.
    """
    if INTERPRETED:
        words = _pack(a.to(FP8), b.to(FP8), c.to(FP8), d.to(FP8))
    else:
        ASM: tl.constexpr = _TO_E5M2 if FP8.is_fp8e5() else _TO_E4M3
        words = tl.inline_asm_elementwise(
            ASM, "=r,f,f,f,f", [a, b, c, d], dtype=tl.uint32, is_pure=True, pack=1
        )
    return words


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
    offset = 4 * quad * columns + column
    rows_left = tl.where(column < columns, rows - 4 * quad, 0)
    a = tl.load(source_ptr + offset, rows_left > 0)
    b = tl.load(source_ptr + offset + columns, rows_left > 1)
    c = tl.load(source_ptr + offset + 2 * columns, rows_left > 2)
    d = tl.load(source_ptr + offset + 3 * columns, rows_left > 3)
    if scale_ptr is None:
        words = _pack(a, b, c, d)
    else:
        factor = 1 / tl.load(scale_ptr)
        a, b, c, d = a * factor, b * factor, c * factor, d * factor
        # These casts saturate, and keep a NaN.
        FP8: tl.constexpr = cast_ptr.dtype.element_ty
        tl.store(cast_ptr + offset, a.to(FP8), rows_left > 0)
        tl.store(cast_ptr + offset + columns, b.to(FP8), rows_left > 1)
        tl.store(cast_ptr + offset + 2 * columns, c.to(FP8), rows_left > 2)
        tl.store(cast_ptr + offset + 3 * columns, d.to(FP8), rows_left > 3)
        words = _cast_and_pack(a, b, c, d, FP8)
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
