"""SparseGPT (Frantar and Alistarh, arXiv 2301.00774) on GPTQ's factor, whose order runs backwards.

Taking d from column k costs (d Lₖₖ)², once the columns still to come have made up for it. The choice of weights looks
at a whole block of columns as they stand, and those are W + F⁻¹ (the feedback so far), with F the block's own corner of
the feedback matrix. So only 128 × 128 triangles are inverted, and never the Hessian. Nothing here waits for a GPU.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.compress.gptq import BLOCK, Factor, sweep
from sparsetrain.compress.masks import Sparsity, cheapest, cheapest_two_of_four
from sparsetrain.compress.scores import FAINTEST


def _prune_block(
    values: Tensor,
    gone: Tensor,
    spread: Tensor,
    prices: Tensor,
    span: int,
    choose: Callable[[Tensor], Tensor],
) -> None:
    """Update `values` [columns, outputs], and add to the mask `gone`, choosing for `span` columns at a time.

    `spread` is F⁻¹: at [j, k], how much column j loses with each unit that is taken from column k.
    """
    taken = torch.empty_like(values)
    for end in range(len(values), 0, -span):
        first = max(end - span, 0)
        now = torch.addmm(values[first:end], spread[first:end, end:], taken[end:], alpha=-1)
        gone[first:end] |= choose(
            now.abs().mul_(prices[first:end, None]).masked_fill_(gone[first:end], -1)
        )
        for k in reversed(range(first, end)):
            column = now[k - first].addmv_(taken[k + 1 : end].T, spread[k, k + 1 : end], alpha=-1)
            torch.mul(column, gone[k], out=taken[k])
    values.addmm_(spread, taken, alpha=-1).masked_fill_(gone, 0)


def solve(
    weights: Sequence[Tensor], diagonal: Tensor, factor: Factor, sparsity: Sparsity
) -> list[Tensor]:
    """Prune `weights`, each [outputs, inputs], to a count of their own. They share the Hessian of that `diagonal`.

    A zero stays zero. An input that was always zero costs what a very faint one would: the damping alone.
    """
    heights, width = [len(weight) for weight in weights], len(diagonal)
    columns = torch.cat([weight.T for weight in weights], 1)[factor.order].float().contiguous()
    errors, gone = torch.zeros_like(columns), columns == 0
    prices = factor.pivots.masked_fill(
        diagonal[factor.order] == 0, max(factor.damping, FAINTEST) ** 0.5
    )
    identity = torch.eye(BLOCK, dtype=columns.dtype, device=columns.device)

    def settle(first: int, end: int) -> None:
        def choose(costs: Tensor) -> Tensor:
            if sparsity.two_of_four:
                return cheapest_two_of_four(costs.T).T
            counts = (
                sparsity.zeros(h * (width - first)) - sparsity.zeros(h * (width - end))
                for h in heights
            )
            return torch.cat([*map(cheapest, costs.split(heights, 1), counts)], 1)

        block, size = slice(first, end), end - first
        corner = factor.feedback[block, block]
        spread = torch.linalg.solve_triangular(
            corner, identity[:size, :size], upper=True, unitriangular=True
        )
        values = torch.addmm(columns[block], spread, errors[block])
        _prune_block(
            values, gone[block], spread, prices[block], 4 if sparsity.two_of_four else BLOCK, choose
        )
        torch.sub(columns[block], values, out=errors[block])
        columns[block] = values

    with devices.device_guard(columns.device):
        sweep(
            errors, factor.feedback, [0, *range(width % BLOCK or BLOCK, width + 1, BLOCK)], settle
        )
    back, pruned = factor.order.argsort(), []
    for weight, values, mask in zip(
        weights, columns.split(heights, 1), gone.split(heights, 1), strict=True
    ):
        cast = values.to(weight.dtype)  # in which a weight that is kept must not round to zero
        pruned.append(cast.masked_fill((cast == 0) & ~mask, torch.finfo(cast.dtype).tiny)[back].T)
    return pruned
