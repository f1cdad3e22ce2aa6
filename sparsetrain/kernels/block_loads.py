"""Load the operand blocks of a Triton GEMM, by TMA or, on GPUs without it, by `cp.async`.

Without TMA, Triton lowers a tensor descriptor to 2-byte loads that it cannot pipeline. It emits
16-byte asynchronous loads only where it can prove that addresses and masks are constant over 16
bytes. `StridedMatrices` therefore counts in such vectors, and the kernel multiplies them out.
"""

from typing import NamedTuple, TypeAlias

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_VECTOR_BITS = tl.constexpr(128)


class StridedMatrices(NamedTuple):
    """What stands for a tensor descriptor where there is no TMA."""

    ptr: Tensor
    rows: int
    column_vectors: int
    """The length of a row. This and the strides are in vectors of 16 bytes."""
    row_stride: int
    matrix_stride: int
    is_ragged: tl.constexpr
    """Whether a block can reach past an edge. Only then do the loads take a mask."""


BlockSource: TypeAlias = TensorDescriptor | StridedMatrices


def block_source(x: Tensor, block_rows: int, block_columns: int, tma: bool) -> BlockSource:
    """Return the kernel argument through which `load_block` reads `x`.

    Args:
        x: [rows, columns] or [matrices, rows, columns], of 8-bit or 16-bit elements. Its rows
            must be contiguous, and start at multiples of 16 bytes.
        block_rows: The height of the blocks that are loaded.
        block_columns: Their width.
        tma: Whether the GPU has TMA.
    """
    vector = _VECTOR_BITS.value // (8 * x.element_size())
    if not tma and x.shape[-1] % vector:
        x = F.pad(x, (0, -x.shape[-1] % vector)).contiguous()  # A load takes whole vectors.
    rows, columns = x.shape[-2:]
    row_stride = x.stride(-2)
    # A lone matrix may have any stride in torch, but the loads need a multiple of 16 bytes.
    matrix_stride = x.stride(0) if x.dim() == 3 and len(x) > 1 else row_stride * rows
    if not tma:
        is_ragged = tl.constexpr(bool(rows % block_rows or columns % block_columns))
        return StridedMatrices(
            x, rows, columns // vector, row_stride // vector, matrix_stride // vector, is_ragged
        )
    strides = [matrix_stride, row_stride, 1][-x.dim() :]
    return TensorDescriptor(x, list(x.shape), strides, [1, block_rows, block_columns][-x.dim() :])


@triton.jit
def load_block(
    source: tl.tensor_descriptor,
    matrix: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Return a block [ROWS, COLUMNS] of a `block_source`, with zeros past the matrix's edges.

    `matrix` is None for a source of two dimensions. Triton must be able to tell that `first_column`
    starts a vector. With TRANSPOSE, the block is returned as [COLUMNS, ROWS].
    """
    if TMA:
        if matrix is None:
            block = source.load([first_row, first_column])
        else:
            block = source.load([matrix, first_row, first_column]).reshape(ROWS, COLUMNS)
        if TRANSPOSE:
            block = block.T
    else:
        # The pointers are transposed, since transposing a GEMM's left operand after its load makes
        # that load synchronous.
        VECTOR: tl.constexpr = _VECTOR_BITS // source.ptr.dtype.element_ty.primitive_bitwidth
        row = tl.expand_dims(tl.arange(0, ROWS), 0 if TRANSPOSE else 1)
        column = tl.expand_dims(tl.arange(0, COLUMNS), 1 if TRANSPOSE else 0)
        # Only the block's corner moves from step to step, so the offsets are computed once.
        first_vector = tl.cast(first_row, tl.int64) * source.row_stride
        if matrix is not None:
            first_vector += matrix.to(tl.int64) * source.matrix_stride
        corner_ptr = source.ptr + (first_vector * VECTOR + first_column)
        ptrs = corner_ptr + (row.to(tl.int64) * source.row_stride * VECTOR + column)
        if source.is_ragged:
            columns = source.column_vectors * VECTOR
            mask = (row < source.rows - first_row) & (column < columns - first_column)
            block = tl.load(ptrs, mask, other=0.0)
        else:
            block = tl.load(ptrs)
    return block
