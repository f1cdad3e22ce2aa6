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

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.ops.derivatives import refuse_second_derivative
from sparsetrain.ops.dtypes import compute_dtype, mm_in_accumulator_dtype
from sparsetrain.ops.operators import custom_operator

_Convert = Callable[[Tensor, torch.dtype], Tensor]
_Cast = TypeVar("_Cast")


class _CachedWeight(NamedTuple):
    """A parameter, and the casts that have been made of it."""

    parameter: Tensor
    casts: dict[Hashable, Any]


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


def is_caching() -> bool:
    return _is_caching


def cached(weight: Tensor, key: Hashable, compute: Callable[[], _Cast]) -> _Cast:
    """Return `compute()`, which runs only once for each `key` while `weight` is cached."""
    entry = _cache.get(weight.data_ptr())
    if entry is None:
        return compute()
    casts: dict[Hashable, _Cast] = entry.casts
    if key not in casts:
        casts[key] = compute()
    return casts[key]


def cached_cast(
    weight: Tensor,
    dtype: torch.dtype,
    convert: _Convert = Tensor.to,  # type: ignore[assignment]
) -> Tensor:
    """Return `convert(weight, dtype)`, which is computed only once while the weight is cached."""
    return cached(weight, (dtype, convert), lambda: convert(weight, dtype))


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


def _stacked_cast(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Return the rows of all `weights` as one matrix of `dtype`."""
    first = weights[0]
    if len(weights) == 1:
        return cached_cast(first, dtype)

    def stack() -> Tensor:
        sizes = [len(weight) for weight in weights]
        stacked = first.new_empty(sum(sizes), first.shape[1], dtype=dtype)
        for rows, weight in zip(stacked.split(sizes), weights, strict=True):
            rows.copy_(weight)
        return stacked

    return cached(first, (dtype, "stacked"), stack)


def _fake_linear_forward(x: Tensor, weights: list[Tensor]) -> Tensor:
    return x.new_empty(x.shape[0], sum(weight.shape[0] for weight in weights))


@custom_operator("stacked_linear", _fake_linear_forward)
def _linear_forward(x: Tensor, weights: list[Tensor]) -> Tensor:
    return x @ _stacked_cast(weights, x.dtype).T


def _fake_linear_backward(x: Tensor, weights: list[Tensor], dy: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, *weights)]


@custom_operator("stacked_linear_backward", _fake_linear_backward)
def _linear_backward(x: Tensor, weights: list[Tensor], dy: Tensor) -> list[Tensor]:
    """Return the gradients of x and of each weight."""
    sizes = [len(weight) for weight in weights]
    with torch.autocast(x.device.type, enabled=False):
        gradients = [dy @ _stacked_cast(weights, x.dtype)]
        # Each weight's gradient has a buffer of its own, and so a GEMM of its own.
        for weight, rows in zip(weights, dy.T.split(sizes), strict=True):
            if weight.dtype == x.dtype:
                gradients.append(rows @ x)
            else:
                (accumulated,) = take_gradients([weight]) or (None,)
                gradients.append(mm_in_accumulator_dtype(rows, x, add_to=accumulated))
    return gradients


class _StackedLinearFunction(torch.autograd.Function):
    """y = x cat(weights)ᵀ, with the cached cast and with the gradients accumulated in place.

    It saves the weights and not their stack, which ZeRO-3 could not free after forward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        return _linear_forward(x, list(weights))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        refuse_second_derivative("A Linear layer with cached casts")
        x, *weights = ctx.saved_tensors
        return tuple(_linear_backward(x, weights, dy))


def stacked_linear(x: Tensor, weights: list[Tensor], bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear(x, torch.cat(weights), bias)`, through the cache if caching is on.

    Each weight is in fp32, or else in the dtype that x is multiplied in.
    """
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))
    y: Tensor = _StackedLinearFunction.apply(rows, *weights).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, through the cache if caching is on and the layer has no bias."""
    if not _is_caching or bias is not None:
        return F.linear(x, weight, bias)
    return stacked_linear(x, [weight])
