"""An RMSNorm that branches off the residual stream, with one kernel for its whole backward.

Forward is plain PyTorch, which `torch.compile` fuses with the residual's addition before it and an
FP8 cast after it.
"""

from typing import Any

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.ops.derivatives import refuse_second_derivative
from sparsetrain.ops.dtypes import compute_dtype
from sparsetrain.ops.operators import custom_operator


def _fake_backward(x: Tensor, gain: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), gain.new_empty(gain.shape)


@custom_operator("rms_norm_backward", _fake_backward)
def _backward(
    x: Tensor, gain: Tensor, dy: Tensor, d_residual: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    from sparsetrain.kernels.layer.rms_norm import rms_norm_backward

    with devices.device_guard(x.device):
        return rms_norm_backward(x, gain, dy, d_residual, eps)


class _ResidualNormFunction(torch.autograd.Function):
    """It returns x as well, so that backward gets both of the gradients that x's is the sum of."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        upcast = x.float()
        y = upcast * (upcast.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
        if not torch.compiler.is_compiling():
            return x.detach(), y.to(dtype)
        # The compiler optimizes both copies away. Without the second, torch 2.11 would give y a
        # gradient of zero where the cast changes nothing.
        return x.clone(), y.to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A fused RMSNorm")
        x, gain = ctx.saved_tensors
        return *_backward(x, gain, dy, d_residual, ctx.eps), None, None


def residual_and_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return x, for the residual stream to go on with, and its RMSNorm. This needs Triton.

    The norm is in the dtype in which `F.linear` would multiply x.
    """
    outputs: tuple[Tensor, Tensor] = _ResidualNormFunction.apply(x, gain, eps, compute_dtype(x))
    return outputs
