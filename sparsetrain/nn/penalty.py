"""The L1 penalty on the FFNs' hidden activations: its coefficient, and how its gradient is added.

An FFN returns only its output, and an L1 term that it left on the module for the loss to pick up
would lose its gradient under reentrant activation checkpointing. So two autograd functions, both
identities in the forward pass, add the gradient without changing the value of the loss:

1. `SetPenaltyWeights` wraps the loss, so its backward runs first. It writes the coefficient times
   its incoming gradient into each FFN's penalty weight, a scalar on the device. The incoming
   gradient carries the scaling for gradient accumulation and for fp16.
2. `AddPenaltyGradient` wraps each FFN's output. Its backward reads the FFN's penalty weight and
   returns it as the gradient of the FFN's L1 term.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sparsetrain.compat import torch_internals
from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.ops.derivatives import refuse_second_derivative

# The constants of the feedback loop in `L1Coefficient.steer`.
_INITIAL_COEFFICIENT = 2e-5
_MIN_COEFFICIENT = 1e-8
_MAX_COEFFICIENT = 1.0
_GAIN = 0.012
_LOOK_AHEAD_STEPS = 100
_SMOOTHING = 0.1
_MAX_ERROR = 4.0


class L1Coefficient:
    """The weight of the L1 term: fixed after a warm-up, or steered toward a number of non-zeros.

    Its state lives on the device, so steering needs no host sync. Its tensors are scalars, or have
    the shape [ffns] if each FFN has its own coefficient.

    Attributes:
        steered: The current value of a steered coefficient.
        smoothed_error: The moving average of log(non-zeros / target). It is NaN until the first
            steered step.
    """

    def __init__(self, settings: SparsitySettings, ffn_count: int, device: torch.device) -> None:
        self._settings = settings
        shape = (ffn_count,) if settings._steers_each_layer else ()
        self.steered = torch.full(shape, _INITIAL_COEFFICIENT, dtype=torch.float32, device=device)
        self.smoothed_error = torch.full_like(self.steered, math.nan)

    def value(self, steps_done: int) -> Tensor:
        """Return the coefficient for the step that follows `steps_done` finished steps."""
        settings = self._settings
        steps_since_start = steps_done - settings._penalty_start_step
        if steps_since_start < 0:
            return torch.zeros_like(self.steered)
        if settings.coefficient is None:
            return self.steered
        warmup = min(1.0, (steps_since_start + 1) / max(settings.warmup_steps, 1))
        return torch.full_like(self.steered, settings.coefficient * warmup)

    def steer(self, nonzeros: Tensor, steps_done: int) -> None:
        """Update a steered coefficient from the step that followed `steps_done` finished steps.

        The coefficient is multiplied by (non-zeros / target) ** _GAIN, where `nonzeros` is that
        step's mean per token, in the shape of the coefficient.
        """
        settings = self._settings
        if settings.coefficient is not None or steps_done < settings._penalty_start_step:
            return
        error = (nonzeros / settings.target).clamp(min=1e-3).log()

        # The trend is the moving average's change in this step, and zero in the first step.
        trend = (_SMOOTHING * (error - self.smoothed_error)).nan_to_num(0.0)
        is_first_step = self.smoothed_error.isnan()
        self.smoothed_error = torch.where(is_first_step, error, self.smoothed_error + trend)

        # Sparsity lags behind the coefficient, so steer by where the error is heading. Otherwise
        # the coefficient overshoots, and neurons die needlessly.
        projected_error = (error + _LOOK_AHEAD_STEPS * trend).clamp(-_MAX_ERROR, _MAX_ERROR)
        factor = (_GAIN * projected_error).exp()
        self.steered = (self.steered * factor).clamp(_MIN_COEFFICIENT, _MAX_COEFFICIENT)

    def restore(self, steered: Tensor, smoothed_error: Tensor) -> None:
        """Load a saved state, even if it was saved with the other value of `per_layer`.

        A single coefficient is then given to every FFN, and several become their geometric mean.
        """
        if steered.shape != self.steered.shape:
            if steered.dim():
                steered = steered.log().mean().exp()
            steered = steered.expand_as(self.steered).clone()
            smoothed_error = torch.full_like(steered, math.nan)
        self.steered = steered.to(self.steered.device)
        self.smoothed_error = smoothed_error.to(self.steered.device)


class SetPenaltyWeights(torch.autograd.Function):
    """An identity on the loss, whose backward sets the FFNs' penalty weights.

    `coefficient` is a scalar, or has an element for each of `weights`. Each weight holds its
    coefficient times the loss's gradient until that backward pass ends, and zero afterwards, so the
    penalty does not leak into a later backward pass.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, coefficient: Tensor, weights: list[Tensor]) -> Tensor:
        ctx.coefficient = coefficient
        # Writing through .data keeps compiled FFNs from seeing that a saved tensor has changed.
        ctx.weights = [weight.data for weight in weights]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if gradient.requires_grad:
            # The weights are plain numbers, so the L1 term would be missing from that derivative.
            refuse_second_derivative("A non-linear function of the result of attach")
        weights = ctx.weights
        scaled_coefficient = gradient.float().reshape(()) * ctx.coefficient
        torch._foreach_copy_(weights, scaled_coefficient.expand(len(weights)).unbind())
        torch_internals.call_after_backward(lambda: torch._foreach_zero_(weights))
        return gradient, None, None


class AddPenaltyGradient(torch.autograd.Function):
    """An identity on an FFN's output `y`, whose backward gives `l1` a gradient.

    That gradient is the value that `weight` holds at the time of the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, l1: Tensor, weight: Tensor) -> Tensor:
        # With save_for_backward, an offloading hook would copy the weight before it is set.
        ctx.weight = weight
        # Returning y itself would forbid callers to change the output in place. The compiler
        # optimizes the clone away.
        return y.clone() if torch.compiler.is_compiling() else y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        return dy, _read_in_backward(ctx.weight, dy.detach()), None


@torch.library.custom_op("sparsetrain::read_in_backward", mutates_args=())
def _read_in_backward(weight: Tensor, gradient: Tensor) -> Tensor:
    """Return a copy of `weight`.

    The unused argument `gradient` keeps a compiler from moving the read into the forward pass.
    """
    return weight.clone()


@_read_in_backward.register_fake
def _(weight: Tensor, gradient: Tensor) -> Tensor:
    return torch.empty_like(weight)
