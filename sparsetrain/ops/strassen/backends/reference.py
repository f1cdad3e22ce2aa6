"""The PyTorch reference of Strassen's GEMM, with the kernels' scales, sums and roundings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.ops.strassen.algorithm import (
    GramBlock,
    OperandScales,
    Term,
    balance,
    excluded_product,
    operand_sum_dtype,
    sub_gemms,
)


class _TorchNorms:
    """The norms that `Norms` describes."""

    def row_norms(
        self,
        x: Tensor,
        weights: Tensor | None = None,
        *,
        max_norm: bool = False,
        only_if: Tensor | None = None,
    ) -> Tensor:
        weighted = x.double() if weights is None else x.double() * weights
        return torch.linalg.vector_norm(weighted, ord=torch.inf if max_norm else 2, dim=1)

    def row_and_column_norms(
        self, x: Tensor, row_weights: Tensor, column_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.row_norms(x, column_weights), self.row_norms(x.T, row_weights)


def _scaled_blocks(x: Tensor, scales: OperandScales, side: int, dtype: torch.dtype) -> Tensor:
    """Scale and pad x [rows, K], and cut it into blocks [side, side, rows / side, K / side]."""
    x = x.to(dtype)
    if scales.k_scale is not None:
        x = x * scales.k_scale
    if scales.row_scale is not None:
        x = x * scales.row_scale[:, None]
    padded = F.pad(x, (0, -x.shape[1] % side, 0, -x.shape[0] % side))
    return padded.unflatten(0, (side, -1)).unflatten(2, (side, -1)).transpose(1, 2)


def _sum_blocks(blocks: Tensor, terms: list[Term], sum_dtype: torch.dtype) -> Tensor:
    """Return the signed sum of the blocks in `terms`, rounded as if stored in `sum_dtype`."""
    total = torch.stack([sign * blocks[row, column] for row, column, sign in terms]).sum(0)
    return total.to(sum_dtype).to(blocks.dtype)


def multiply(a: Tensor, b: Tensor, out: Tensor, levels: int, gram: GramBlock | None) -> None:
    """Compute A Bᵀ, as `strassen` describes."""
    side = 2**levels
    # fp64 keeps int8's integer sums exact.
    acc_dtype = torch.float64 if a.dtype in (torch.float64, torch.int8) else torch.float32
    a_scales, b_scales = balance(a, b, _TorchNorms(), gram)
    a_blocks = _scaled_blocks(a, a_scales, side, acc_dtype)
    b_blocks = _scaled_blocks(b, b_scales, side, acc_dtype)

    c = a_blocks.new_zeros(side, a_blocks.shape[2], side, b_blocks.shape[2])
    sum_dtype = operand_sum_dtype(a.dtype)
    for sub_gemm in sub_gemms(levels):
        a_sum = _sum_blocks(a_blocks, sub_gemm.a, sum_dtype)
        b_sum = _sum_blocks(b_blocks, sub_gemm.b, sum_dtype)
        product = a_sum @ b_sum.T
        for row, column, sign in sub_gemm.c:
            c[row, :, column].add_(product, alpha=sign)

    # Remove the padding and the scales.
    c = c.flatten(0, 1).flatten(1)[: out.shape[0], : out.shape[1]]
    if a_scales.row_unscale is not None and b_scales.row_unscale is not None:
        c = c * a_scales.row_unscale[:, None] * b_scales.row_unscale
    if (addend := excluded_product(a, b, a_scales)) is not None:
        c += addend
    write = Tensor.add_ if gram and gram.add else Tensor.copy_
    write(out, c)
    if gram:
        write(gram.mirror, c.T)
