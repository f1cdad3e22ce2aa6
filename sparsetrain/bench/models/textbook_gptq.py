"""GPTQ as its paper states it (Frantar et al., arXiv 2210.17323), in PyTorch.

It is the baseline of `bench gptq`, and the reference that the tests compare our solver with.
"""

import torch
from torch import Tensor

from sparsetrain.compress.quantization.grid import QuantizationGrid, QuantizationScheme

_COLUMNS_PER_BLOCK = 128  # The paper's "lazy batch": later columns are updated once for each block.


def accumulate_hessian(hessian: Tensor, x: Tensor) -> None:
    """Add XᵀX of `x` [..., tokens, inputs] to `hessian`, computing in the Hessian's dtype."""
    rows = x.flatten(0, -2).to(hessian.dtype)
    hessian.addmm_(rows.T, rows)


def gptq(
    weight: Tensor,
    hessian: Tensor,
    grid: QuantizationGrid,
    scheme: QuantizationScheme,
    damping: float,
    act_order: bool,
) -> Tensor:
    """Return the quantized values of `weight` [outputs, inputs], in the Hessian's dtype."""
    in_features = len(hessian)
    if act_order:
        order = hessian.diagonal().argsort(descending=True, stable=True)
    else:
        order = torch.arange(in_features, device=hessian.device)
    weight = weight[:, order].to(hessian.dtype)  # This is a copy, which is updated in place.

    # The updates are the rows of the upper Cholesky factor of the damped Hessian's inverse.
    damped = hessian.index_select(0, order).index_select(1, order)
    damped.diagonal().add_(damping * hessian.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    del damped
    upper = torch.linalg.cholesky(inverse, upper=True)
    del inverse

    scales = grid.scales.to(hessian.dtype)
    zero_points = grid.zero_points.to(hessian.dtype)
    group_size = in_features // scales.shape[1]
    groups = (order // group_size).tolist()
    for start in range(0, in_features, _COLUMNS_PER_BLOCK):
        end = min(start + _COLUMNS_PER_BLOCK, in_features)
        block = weight[:, start:end].clone()
        errors = torch.empty_like(block)
        for offset, k in enumerate(range(start, end)):
            # Round column k, and spread its error over the rest of the block.
            column = block[:, offset]
            scale = scales[:, groups[k]]
            zero_point = zero_points[:, groups[k]]
            code = ((column / scale).round() + zero_point).clamp(*scheme.code_range)
            rounded = (code - zero_point) * scale
            error = (column - rounded) / upper[k, k]
            errors[:, offset] = error
            block[:, offset + 1 :].addr_(error, upper[k, k + 1 : end], alpha=-1)
            weight[:, k] = rounded
        # Spread the whole block's errors over all later columns.
        weight[:, end:].addmm_(errors, upper[start:end, end:], alpha=-1)
    return weight[:, order.argsort()]
