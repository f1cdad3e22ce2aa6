"""Carry the L1 term's gradient into a block that returns only its output.

A term left on the module would lose its gradient under reentrant checkpointing. So the block's own
backward pass adds it, with a weight that it reads from the device. An identity on the loss, whose
backward runs first, sets that weight from its incoming gradient, which carries accumulation and
loss scaling.
"""

from typing import Any

import torch
from torch import Tensor

from sparsetrain.compat import torch_internals


@torch.library.custom_op("sparsetrain::read_in_backward", mutates_args=())
def _read_in_backward(weight: Tensor, gradient: Tensor) -> Tensor:
    """Copy `weight`. Depending on `gradient` keeps a compiler from moving the read into forward."""
    return weight.clone()


@_read_in_backward.register_fake
def _(weight: Tensor, gradient: Tensor) -> Tensor:
    return torch.empty_like(weight)


class CarryPenalty(torch.autograd.Function):
    """Return y. In backward, give l1 the gradient that `weight` holds by then."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, l1: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # not save_for_backward: an offloading hook would copy it too early
        # Not y itself, which callers could no longer change in place. The compiler drops its copy.
        return y.clone() if torch.compiler.is_compiling() else y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        return dy, _read_in_backward(ctx.weight, dy), None


class ArmPenalty(torch.autograd.Function):
    """Return the loss. For the length of its backward pass, `weights` hold `coefficient` × its gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, coefficient: Tensor, weights: list[Tensor]) -> Tensor:
        # Through .data, so that compiled blocks do not see a saved tensor change.
        ctx.coefficient, ctx.weights = coefficient, [weight.data for weight in weights]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights = ctx.weights
        torch._foreach_copy_(
            weights, [gradient.float().reshape(()) * ctx.coefficient] * len(weights)
        )
        torch_internals.call_after_backward(lambda: torch._foreach_zero_(weights))
        return gradient, None, None
