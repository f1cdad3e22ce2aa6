"""The SparseGPT solver (Frantar and Alistarh, arXiv 2301.00774) for layers that share a Hessian.

It uses the factor and the error feedback of `compress/reconstruction.py`, so it stores the columns
in reverse and works from the last to the first. Removing an amount d from column k costs (d Lₖₖ)²,
once the columns that are still to come have compensated for it.

To choose the weights to prune, it needs the current values of a whole block of columns. Those are
W + F⁻¹ × (the feedback so far), where F is the block's own corner of the feedback matrix. So only
128 × 128 triangles are inverted, and never the Hessian. Nothing here causes a host sync.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.compress.pruning.masks import (
    MIN_SQUARED_NORM,
    SparsityTarget,
    mask_lowest,
    mask_two_of_four,
)
from sparsetrain.compress.reconstruction import (
    COLUMNS_PER_BLOCK,
    HessianFactor,
    sweep_column_blocks,
)


def _prune_column_block(
    values: Tensor,
    mask: Tensor,
    compensation: Tensor,
    unit_costs: Tensor,
    columns_per_choice: int,
    choose_mask: Callable[[Tensor], Tensor],
) -> None:
    """Prune one block of columns, and update `values` and `mask` in place.

    Args:
        values: The block's current weights [columns, outputs].
        mask: [columns, outputs], True where a weight is pruned.
        compensation: F⁻¹ [columns, columns]. At [j, k], it says how much column j loses for each
            unit that is removed from column k.
        unit_costs: [columns]: the output error for each unit that is removed from a column.
        columns_per_choice: For how many columns at a time the mask is chosen.
        choose_mask: Returns the mask for the scores [columns_per_choice, outputs].
    """
    removed = torch.empty_like(values)
    for end in range(len(values), 0, -columns_per_choice):
        start = max(end - columns_per_choice, 0)

        # Choose the mask from the values as they are after the removals from all later columns.
        current = torch.addmm(
            values[start:end], compensation[start:end, end:], removed[end:], alpha=-1
        )
        scores = current.abs().mul_(unit_costs[start:end, None])
        scores.masked_fill_(mask[start:end], -1)  # Zeros that are there already count first.
        mask[start:end] |= choose_mask(scores)

        # Each removal changes the columns before it, and so what is removed from those.
        for k in reversed(range(start, end)):
            column = current[k - start]
            column.addmv_(removed[k + 1 : end].T, compensation[k, k + 1 : end], alpha=-1)
            torch.mul(column, mask[k], out=removed[k])
    values.addmm_(compensation, removed, alpha=-1).masked_fill_(mask, 0)


def _cast_keeping_non_zeros(values: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `values` to `dtype`, without letting a weight outside `mask` round to zero."""
    cast = values.to(dtype)
    return cast.masked_fill((cast == 0) & ~mask, torch.finfo(dtype).tiny)


def solve(
    weights: Sequence[Tensor],
    hessian_diagonal: Tensor,
    factor: HessianFactor,
    sparsity: SparsityTarget,
    offsets: Tensor | None = None,
) -> list[Tensor]:
    """Return pruned copies of `weights`, which are [outputs, inputs] and share one Hessian.

    They are solved side by side, but each reaches `sparsity` on its own. A zero stays zero.
    `offsets` are those of a `DriftCorrection`.
    """
    out_features = [len(weight) for weight in weights]
    in_features = len(hessian_diagonal)
    # These three are [inputs, the outputs of all layers], with the inputs in the factor's order.
    columns = torch.cat([weight.T for weight in weights], 1)[factor.order].float().contiguous()
    errors = torch.zeros_like(columns)
    if offsets is not None:
        errors += offsets
    mask = columns == 0

    # An input that was always zero costs what a very faint one would: the damping alone.
    is_silent = hessian_diagonal[factor.order] == 0
    unit_costs = factor.pivots.masked_fill(is_silent, max(factor.damping, MIN_SQUARED_NORM) ** 0.5)
    identity = torch.eye(COLUMNS_PER_BLOCK, dtype=columns.dtype, device=columns.device)

    def prune_block(start: int, end: int) -> None:
        def choose_mask(scores: Tensor) -> Tensor:
            if sparsity.two_of_four:
                return mask_two_of_four(scores.T).T
            layer_masks = []
            for layer_scores in scores.split(out_features, 1):
                # As differences of running totals, the blocks' rounded counts add up exactly.
                outputs = layer_scores.shape[1]
                zeros_before = sparsity.zero_count(outputs * (in_features - end))
                zeros_after = sparsity.zero_count(outputs * (in_features - start))
                layer_masks.append(mask_lowest(layer_scores, zeros_after - zeros_before))
            return torch.cat(layer_masks, 1)

        block = slice(start, end)
        size = end - start
        compensation = torch.linalg.solve_triangular(
            factor.feedback[block, block], identity[:size, :size], upper=True, unitriangular=True
        )
        values = torch.addmm(columns[block], compensation, errors[block])
        _prune_column_block(
            values,
            mask[block],
            compensation,
            unit_costs[block],
            columns_per_choice=4 if sparsity.two_of_four else COLUMNS_PER_BLOCK,
            choose_mask=choose_mask,
        )
        torch.sub(columns[block], values, out=errors[block])
        columns[block] = values

    # The columns are reversed, so the short block comes first here. That cuts the inputs at
    # multiples of 128 from the left, as the paper does.
    first_block_size = in_features % COLUMNS_PER_BLOCK or COLUMNS_PER_BLOCK
    boundaries = [0, *range(first_block_size, in_features + 1, COLUMNS_PER_BLOCK)]
    with devices.device_guard(columns.device):
        sweep_column_blocks(errors, factor.feedback, boundaries, prune_block)

    original_order = factor.order.argsort()
    layers = zip(weights, columns.split(out_features, 1), mask.split(out_features, 1), strict=True)
    return [
        _cast_keeping_non_zeros(values, layer_mask, weight.dtype)[original_order].T
        for weight, values, layer_mask in layers
    ]
