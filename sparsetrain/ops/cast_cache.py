"""A cache of the bf16 or fp16 casts of fp32 weights, across the micro-batches of one step.

Under gradient accumulation, autocast casts every weight again for each micro-batch, and autograd
adds each new gradient to the old one in a pass of its own. Between `start_caching` and
`stop_caching`, a weight is cast only once, and the GEMMs add to its gradient in place.

The training loop has to mark that interval. The cache cannot tell by itself when a weight changes,
because fused optimizers and writes through `.data` leave no trace on the tensor.

All lookups happen inside custom operators, out of sight of `torch.compile`, and find a weight by
its address. A backward operator takes the parameter's gradient away, adds to it, and returns it as
the new gradient. Autograd then puts it back, and runs its hooks as usual.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.ops.derivatives import refuse_second_derivative
from sparsetrain.ops.dtypes import compute_dtype, mm_in_accumulator_dtype
from sparsetrain.ops.operators import custom_operator

_Convert = Callable[[Tensor, torch.dtype], Tensor]


class _CachedWeight(NamedTuple):
    """A parameter, and the casts that have been made of it."""

    parameter: Tensor
    casts: dict[tuple[torch.dtype, _Convert], Tensor]


_cache: dict[int, _CachedWeight] = {}  # by the weight's address
_is_caching = False  # compiled code is guarded on this flag, and not on the cache's contents


def start_caching(parameters: Iterable[Tensor]) -> None:
    """Cache the casts of `parameters` until `stop_caching`. If caching is on, this does nothing.

    The parameters must be contiguous matrices that do not change in the meantime, and a forward
    pass must use each of them only once.
    """
    global _is_caching
    if not _is_caching:
        for parameter in parameters:
            _cache[parameter.data_ptr()] = _CachedWeight(parameter, casts={})
        _is_caching = True


def stop_caching() -> None:
    """Free all cached casts. Call this before the weights change."""
    global _is_caching
    _cache.clear()
    _is_caching = False


def cached_cast(
    weight: Tensor,
    dtype: torch.dtype,
    convert: _Convert = Tensor.to,  # type: ignore[assignment]
) -> Tensor:
    """Return `convert(weight, dtype)`, which is computed only once while the weight is cached."""
    cached = _cache.get(weight.data_ptr())
    if cached is None:
        return convert(weight, dtype)
    if (dtype, convert) not in cached.casts:
        cached.casts[dtype, convert] = convert(weight, dtype)
    return cached.casts[dtype, convert]


def take_gradients(weights: list[Tensor]) -> list[Tensor]:
    """Take the gradients accumulated so far away from the parameters of `weights`.

    The caller must add to them and return them to autograd. Unless every weight is cached and has
    a gradient, none is taken and the list is empty.
    """
    addresses = [weight.data_ptr() for weight in weights]
    parameters = [_cache[address].parameter for address in addresses if address in _cache]
    gradients = [parameter.grad.detach() for parameter in parameters if parameter.grad is not None]
    if len(gradients) < len(weights):
        return []
    for parameter in parameters:
        parameter.grad = None
    return gradients


def _fake_linear_forward(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@custom_operator("held_linear", _fake_linear_forward)
def _linear_forward(x: Tensor, weight: Tensor) -> Tensor:
    return x @ cached_cast(weight, x.dtype).T


def _fake_linear_backward(x: Tensor, weight: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


@custom_operator("held_linear_backward", _fake_linear_backward)
def _linear_backward(x: Tensor, weight: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    with torch.autocast(x.device.type, enabled=False):
        dx = dy @ cached_cast(weight, x.dtype)
        accumulated = take_gradients([weight])
        d_weight = mm_in_accumulator_dtype(dy.T, x, add_to=accumulated[0] if accumulated else None)
    return dx, d_weight


class _CachedCastLinearFunction(torch.autograd.Function):
    """y = x weightᵀ, with the weight's cached cast and with its gradient accumulated in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _linear_forward(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        refuse_second_derivative("A Linear layer with cached casts")
        x, weight = ctx.saved_tensors
        return _linear_backward(x, weight, dy)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, through the cache if caching is on and the layer has no bias."""
    if not _is_caching or bias is not None:
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))
    return _CachedCastLinearFunction.apply(rows, weight).view(*x.shape[:-1], -1)
