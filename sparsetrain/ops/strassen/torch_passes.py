"""The reference, in plain torch: the same scales, the same sums and the same roundings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.ops.strassen.balance import Scales, balance, sum_dtype
from sparsetrain.ops.strassen.scheme import Term, products


def _norms(x: Tensor, weights: Tensor | None, peak: bool) -> Tensor:
    return torch.linalg.vector_norm(
        x.double() if weights is None else x.double() * weights, torch.inf if peak else 2, 1
    )


def _blocks(x: Tensor, scales: Scales, side: int, wide: torch.dtype) -> Tensor:
    """Return [side, side, outer, depth]."""
    x = x.to(wide) if scales.depth is None else x.to(wide) * scales.depth
    x = x if scales.outer is None else x * scales.outer[:, None]
    padded = F.pad(x, (0, -x.shape[1] % side, 0, -x.shape[0] % side))
    return padded.unflatten(0, (side, -1)).unflatten(2, (side, -1)).transpose(1, 2)


def multiply(a: Tensor, b: Tensor | None, out: Tensor, levels: int, add: bool) -> Scales:
    """Write or add A Bᵀ to `out`, or an exactly symmetric A Aᵀ without `b`. Returns A's scales."""
    side, wide = (
        2**levels,
        torch.float64 if a.dtype in (torch.float64, torch.int8) else torch.float32,
    )
    of_a, of_b = balance(a, b, _norms)
    left, right = _blocks(a, of_a, side, wide), _blocks(a if b is None else b, of_b, side, wide)

    def summed(blocks: Tensor, terms: list[Term]) -> Tensor:
        return (
            torch.stack([sign * blocks[i, j] for i, j, sign in terms])
            .sum(0)
            .to(sum_dtype(a.dtype))
            .to(wide)
        )

    total = left.new_zeros(side, left.shape[2], side, right.shape[2])
    for product in products(levels):
        block = summed(left, product.a) @ summed(right, product.b).T
        for i, j, sign in product.c:
            total[i, :, j].add_(block, alpha=sign)
    total = total.flatten(0, 1).flatten(1)[: out.shape[0], : out.shape[1]]
    if of_a.unscale is not None and of_b.unscale is not None:
        total = total * of_a.unscale[:, None] * of_b.unscale
    if b is None:
        total = total.tril() + total.tril(-1).T
    out.add_(total) if add else out.copy_(total)
    return of_a
