"""fp32 weights that stay as they are for several micro-batches: cast once, with their gradients summed in place.

Only the owner of a training loop can promise that, since fused optimizers and `.data` change a weight unseen. It all
happens inside opaque operators, which find a weight by its address. A backward operator takes the parameter's
gradient away, adds to it, and returns it as its own. Autograd puts it back, and runs its hooks as ever.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsetrain.ops.dtypes import compute_dtype
from sparsetrain.ops.operators import operator

_Make = Callable[[Tensor, torch.dtype], Tensor]


class _Held(NamedTuple):
    parameter: Tensor
    copies: dict[tuple[torch.dtype, _Make], Tensor]


_held: dict[int, _Held] = {}
_holding = False  # compiled code is guarded on this, and not on the table


def hold(parameters: Iterable[Tensor]) -> None:
    """Until `release`, these contiguous matrices must not change, and each is used once in a forward pass."""
    global _holding
    if not _holding:
        _held.update({parameter.data_ptr(): _Held(parameter, {}) for parameter in parameters})
        _holding = True


def release() -> None:
    global _holding
    _held.clear()
    _holding = False


def copy_of(weight: Tensor, dtype: torch.dtype, make: _Make = Tensor.to) -> Tensor:  # type: ignore[assignment]
    """`make(weight, dtype)`, made only once if the weight is held."""
    if (found := _held.get(weight.data_ptr())) is None:
        return make(weight, dtype)
    if (dtype, make) not in found.copies:
        found.copies[dtype, make] = make(weight, dtype)
    return found.copies[dtype, make]


def take_gradients(weights: list[Tensor]) -> list[Tensor]:
    """The gradients so far, which the caller must add to and hand to autograd. Empty unless all weights have one."""
    parameters = [found.parameter for weight in weights if (found := _held.get(weight.data_ptr()))]
    gradients = [parameter.grad.detach() for parameter in parameters if parameter.grad is not None]
    if len(gradients) < len(weights):
        return []
    for parameter in parameters:
        parameter.grad = None
    return gradients


def wide_product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """left right in fp32 or wider, added to `onto` if that is given."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    if left.is_cuda and left.dtype != dtype:
        if onto is None:
            return torch.mm(left, right, out_dtype=dtype)
        return torch.addmm(onto, left, right, out_dtype=dtype, out=onto)
    return (
        left.to(dtype) @ right.to(dtype)
        if onto is None
        else onto.addmm_(left.to(dtype), right.to(dtype))
    )


@operator("held_linear", lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
def _forward(x: Tensor, weight: Tensor) -> Tensor:
    return x @ copy_of(weight, x.dtype).T


@operator(
    "held_linear_backward", lambda x, weight, dy: (x.new_empty(x.shape), torch.empty_like(weight))
)
def _backward(x: Tensor, weight: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    with torch.autocast(x.device.type, enabled=False):
        return dy @ copy_of(weight, x.dtype), wide_product(dy.T, x, *take_gradients([weight]))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _forward(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _backward(x, weight, dy)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, which makes use of it while weights are held."""
    if not _holding or bias is not None:
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))
    return _Linear.apply(rows, weight).view(*x.shape[:-1], -1)
