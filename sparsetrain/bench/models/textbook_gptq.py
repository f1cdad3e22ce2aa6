"""GPTQ as its paper states it (Frantar et al., arXiv 2210.17323), in plain torch: the baseline and the reference."""

import torch
from torch import Tensor

from sparsetrain.compress.grid import Grid, Scheme

_LAZY_COLUMNS = 128


def accumulate(hessian: Tensor, x: Tensor) -> None:
    rows = x.flatten(0, -2).to(hessian.dtype)
    hessian.addmm_(rows.T, rows)


def gptq(
    weight: Tensor, hessian: Tensor, grid: Grid, scheme: Scheme, damping: float, act_order: bool
) -> Tensor:
    """Return the quantized weights [outputs, inputs], in the Hessian's type."""
    inputs = len(hessian)
    natural = torch.arange(inputs, device=hessian.device)
    order = hessian.diagonal().argsort(descending=True, stable=True) if act_order else natural
    left, damped = (
        weight[:, order].to(hessian.dtype),
        hessian.index_select(0, order).index_select(1, order),
    )
    damped.diagonal().add_(damping * hessian.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    del damped
    upper = torch.linalg.cholesky(inverse, upper=True)
    del inverse
    scales, zeros = (part.to(hessian.dtype) for part in grid)
    groups = (order // (inputs // scales.shape[1])).tolist()
    for first in range(0, inputs, _LAZY_COLUMNS):
        end = min(first + _LAZY_COLUMNS, inputs)
        block = left[:, first:end].clone()
        errors = torch.empty_like(block)
        for at, k in enumerate(range(first, end)):
            column, scale, zero = block[:, at], scales[:, groups[k]], zeros[:, groups[k]]
            rounded = (((column / scale).round() + zero).clamp(*scheme.codes) - zero) * scale
            errors[:, at] = error = (column - rounded) / upper[k, k]
            block[:, at + 1 :].addr_(error, upper[k, k + 1 : end], alpha=-1)
            left[:, k] = rounded
        left[:, end:].addmm_(errors, upper[first:end, end:], alpha=-1)
    return left[:, order.argsort()]
