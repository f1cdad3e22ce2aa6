"""`sparse_ffn`, the FFN's sparse path: the choice of a backend, and the autograd function.

Forward and backward are each one custom operator, so `torch.compile` needs no graph break.
"""

import itertools
import math
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.kernels import cuda
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.ops import cast_cache
from sparsetrain.ops.derivatives import (
    backward_needs_plain_ops,
    refuse_second_derivative,
    transform_needs_plain_ops,
)
from sparsetrain.ops.dtypes import accumulator_dtype, compute_dtype
from sparsetrain.ops.ffn.backends import reference
from sparsetrain.ops.ffn.dense import dense_ffn
from sparsetrain.ops.ffn.interface import (
    Backend,
    FfnOutput,
    FfnWeights,
    check_arguments,
    contiguous_or_none,
    contiguous_weights,
    is_squared,
    mean_over_tokens,
    weights_from_arguments,
)
from sparsetrain.ops.fp8 import cached_fp8_weight, quantize_weight
from sparsetrain.ops.operators import custom_operator


def uses_hopper_backend(device: torch.device, hidden: int, neurons: int) -> bool:
    """Return whether an FFN of this size runs Hopper's CUDA kernels, given bf16 or fp16 inputs.

    If the device could run them but they do not support the size, this warns.
    """
    if devices.triton_unsupported_reason(device) or not cuda.is_hopper(device):
        return False
    from sparsetrain.ops.ffn.backends import hopper  # imports Triton, which may be missing

    if reason := hopper.unsupported_reason(hidden, neurons):
        warnings.warn(
            f"The slower Triton kernels run in place of the Hopper kernels: {reason}.",
            FallbackWarning,
            stacklevel=1,
        )
    return not reason


def _choose_backend(x: Tensor, weights: FfnWeights, slices: int) -> Backend:
    """Return the fastest backend that can run, and warn if a GPU is left with the reference."""
    reason = devices.kernel_unsupported_reason(x.device, x.dtype)
    if reason and x.device.type != "cpu":
        warnings.warn(
            f"sparse_ffn falls back to its slow PyTorch reference: {reason}.",
            FallbackWarning,
            stacklevel=2,
        )
    if reason or x.shape[0] == 0:
        return cast(Backend, reference)
    from sparsetrain.ops.ffn.backends import hopper, sliced, triton  # Only Linux has Triton.

    hidden, neurons = weights.down.shape
    backend = cast(Backend, hopper if uses_hopper_backend(x.device, hidden, neurons) else triton)
    return backend if slices == 1 else sliced.SlicedBackend(backend, slices)


def _fp8_arguments(fp8_x: list[Tensor], gate: Tensor | None, is_forward: bool) -> list[Tensor]:
    """Return the operators' `fp8`: the fields of `Fp8Operands`, less those that are cached.

    A weight that is not cached is cast here, where `torch.compile` can fuse the ops.
    """
    if not fp8_x or cast_cache.is_caching():
        return fp8_x
    assert gate is not None
    return [*fp8_x, *quantize_weight(gate, is_forward)]


def _fp8_operands(fp8: list[Tensor], weights: FfnWeights) -> Fp8Operands | None:
    """Complete the result of `_fp8_arguments` from the cache."""
    if not fp8:
        return None
    x, x_scale, *uncached = fp8
    weight, weight_scale = uncached or cached_fp8_weight(weights.gate)
    return Fp8Operands(x.contiguous(), x_scale, weight.contiguous(), weight_scale)


def _fake_forward(
    x: Tensor,
    parameters: list[Tensor | None],
    squared: bool,
    token_mask: Tensor | None,
    fp8: list[Tensor],
    slices: int,
    save: bool,
) -> list[Tensor]:
    weights = contiguous_weights(parameters)
    y = x.new_empty(x.shape)
    l1 = x.new_empty((), dtype=accumulator_dtype(x.dtype))
    firing = x.new_empty(weights.gate.shape[0], dtype=torch.int32)
    saved = _choose_backend(x, weights, slices).empty_saved(x, weights) if save else []
    return [y, l1, firing, *saved]


# Inductor's cache on disk knows an operator only by its name. So raise the number in the names of
# both operators whenever the saved tensors change.
@custom_operator("sparse_ffn_forward_4", _fake_forward)
def _forward(
    x: Tensor,
    parameters: list[Tensor | None],
    squared: bool,
    token_mask: Tensor | None,
    fp8: list[Tensor],
    slices: int,
    save: bool,
) -> list[Tensor]:
    """Return y, Σ|h| and the firing counts, followed by the saved tensors if `save` is set."""
    weights = contiguous_weights(parameters)
    backend = _choose_backend(x, weights, slices)
    with devices.device_guard(x.device):
        saved = backend.empty_saved(x, weights) if save else []
        outputs = backend.forward(
            x.contiguous(),
            weights,
            squared,
            contiguous_or_none(token_mask),
            saved,
            _fp8_operands(fp8, weights),
        )
    return [*outputs, *saved]


def _fake_backward(x: Tensor, parameters: list[Tensor | None], *rest: Any) -> list[Tensor]:
    *_, needs_input_grad, needs_weight_grads = rest
    tensors: list[Tensor | None] = [x] if needs_input_grad else []
    if needs_weight_grads:
        tensors += parameters
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


@custom_operator("sparse_ffn_backward_4", _fake_backward)
def _backward(
    x: Tensor,
    parameters: list[Tensor | None],
    squared: bool,
    token_mask: Tensor | None,
    fp8: list[Tensor],
    slices: int,
    saved: list[Tensor],
    dy: Tensor,
    d_l1: Tensor,
    needs_input_grad: bool,
    needs_weight_grads: bool,
) -> list[Tensor]:
    """Return the gradients of x and of the parameters in order, leaving out those that are None."""
    weights = contiguous_weights(parameters)
    with devices.device_guard(x.device):
        dx, d_weights = _choose_backend(x, weights, slices).backward(
            x.contiguous(),
            weights,
            squared,
            contiguous_or_none(token_mask),
            saved,
            dy.contiguous(),
            d_l1,
            needs_input_grad,
            needs_weight_grads,
            _fp8_operands(fp8, weights),
        )
    return [gradient for gradient in (dx, *(d_weights or ())) if gradient is not None]


def _plain_forward(
    x: Tensor, parameters: list[Tensor | None], squared: bool, token_mask: Tensor | None
) -> FfnOutput:
    """Compute the FFN in x's dtype from the fields of `FfnWeights`, with ops that autograd sees."""
    cast_parameters: list[Any] = [None if p is None else p.to(x.dtype) for p in parameters]
    gate, up, down, gate_bias, up_bias, down_bias = cast_parameters
    if up is None:
        gate, up, gate_bias, up_bias = None, gate, None, gate_bias
    with torch.autocast(x.device.type, enabled=False):
        return dense_ffn(
            x,
            gate,
            up,
            down,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            mask=token_mask,
            activation="relu2" if squared else "relu",
        )


def _plain_backward(
    inputs: list[Any], squared: bool, token_mask: Tensor | None, dy: Tensor, d_l1: Tensor
) -> list[Tensor | None]:
    """Return differentiable gradients of `inputs`, which are x and the fields of `FfnWeights`."""
    # Through views, each gradient counts only this call's use of its tensor, even where one input
    # was computed from another.
    views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    x, *parameters = views
    y, mean_l1, _ = _plain_forward(x, parameters, squared, token_mask)
    counted_tokens = len(x) if token_mask is None else token_mask.sum()
    outputs = [y, mean_l1 * counted_tokens]
    # Σ|h| needs no gradient if only the down projection does.
    pairs = [pair for pair in zip(outputs, [dy, d_l1], strict=True) if pair[0].requires_grad]
    wanted = [view is not None and view.requires_grad for view in views]
    gradients = torch.autograd.grad(
        [output for output, _ in pairs],
        list(itertools.compress(views, wanted)),
        [gradient for _, gradient in pairs],
        create_graph=True,
    )
    remaining = iter(gradients)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


class _SparseFfnFunction(torch.autograd.Function):
    """The sparse FFN's autograd function, whose `parameters` are the fields of `FfnWeights`.

    It saves the parameters themselves, since their casts and transposes would be a second copy of
    every layer.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        squared: bool,
        slices: int,
        token_mask: Tensor | None,
        x_cast: Tensor | None,
        x_scale: Tensor | None,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        fp8_x = [] if x_cast is None or x_scale is None else [x_cast, x_scale]
        fp8 = _fp8_arguments(fp8_x, parameters[0], is_forward=True)
        y, l1, firing, *saved = _forward(
            x, list(parameters), squared, token_mask, fp8, slices, True
        )
        ctx.squared = squared
        ctx.slices = slices
        ctx.save_for_backward(x, token_mask, x_cast, x_scale, *parameters, *saved)
        ctx.mark_non_differentiable(firing)
        return y, l1, firing

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_l1: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, token_mask, x_cast, x_scale, *rest = ctx.saved_tensors
        fp8_x = [] if x_cast is None else [x_cast, x_scale]
        parameters = rest[: len(FfnWeights._fields)]
        saved = rest[len(FfnWeights._fields) :]
        if fp8_x:
            refuse_second_derivative("An FP8 gate")
        if backward_needs_plain_ops("sparse_ffn"):
            dx, *d_parameters = _plain_backward([x, *parameters], ctx.squared, token_mask, dy, d_l1)
            return dx, None, None, None, None, None, *d_parameters

        needs_input_grad = ctx.needs_input_grad[0]
        needs_weight_grads = any(ctx.needs_input_grad[6:])
        gradients = _backward(
            x,
            parameters,
            ctx.squared,
            token_mask,
            _fp8_arguments(fp8_x, parameters[0], is_forward=False),
            ctx.slices,
            saved,
            dy,
            d_l1,
            needs_input_grad,
            needs_weight_grads,
        )

        # An operator cannot return None, so put those back in their places.
        remaining = iter(gradients)
        dx = next(remaining) if needs_input_grad else None
        d_parameters = [
            next(remaining) if needs_weight_grads and parameter is not None else None
            for parameter in parameters
        ]
        return dx, None, None, None, None, None, *d_parameters


def sparse_ffn(
    x: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "relu",
) -> FfnOutput:
    """Compute y = (relu(x gateᵀ) ⊙ x upᵀ) downᵀ, touching only the neurons that fire.

    This takes the sparse path at any density, and is exact. It follows autocast, and saves nothing
    when no gradient is needed. Second and forward-mode derivatives come from dense ops, with a
    `FallbackWarning`.

    Args:
        x: [..., hidden].
        gate: [neurons, hidden], or None for the non-gated FFN y = relu(x upᵀ) downᵀ.
        up: [neurons, hidden].
        down: [hidden, neurons].
        gate_bias: [neurons].
        up_bias: [neurons].
        down_bias: [hidden].
        mask: [...]. Tokens where it is zero still get their y, but count in neither `l1` nor
            `firing`.
        activation: `"relu"`, or `"relu2"` for the square of the ReLU.
    """
    arguments = [gate, up, down, gate_bias, up_bias, down_bias]
    check_arguments(x, arguments, mask)
    return run_sparse_path(x, arguments, mask, activation, fp8_x=[])


def run_sparse_path(
    x: Tensor,
    arguments: list[Any],
    mask: Tensor | None,
    activation: str,
    fp8_x: list[Tensor],
    slices: int = 1,
) -> FfnOutput:
    """Compute `sparse_ffn` from its gate, up, down and three biases, which have been checked.

    For an FP8 gate, `fp8_x` holds the rows of x in E4M3, and their scale. Otherwise it is empty.
    Where a gradient is needed, the kernels take the tokens in that many `slices`.
    """
    squared = is_squared(activation)
    parameters = list(weights_from_arguments(arguments))
    tokens = math.prod(x.shape[:-1])
    rows = x.reshape(tokens, x.shape[-1]).to(compute_dtype(x))
    token_mask = None if mask is None else mask.reshape(tokens) != 0
    if transform_needs_plain_ops("sparse_ffn"):
        output = _plain_forward(rows, parameters, squared, token_mask)
        return output._replace(y=output.y.view(x.shape))

    needs_grad = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, *parameters)
    )
    if needs_grad:
        x_cast, x_scale = fp8_x or (None, None)
        y, l1_sum, firing = _SparseFfnFunction.apply(
            rows, squared, slices, token_mask, x_cast, x_scale, *parameters
        )
    else:
        fp8 = _fp8_arguments(fp8_x, parameters[0], is_forward=True)
        y, l1_sum, firing = _forward(rows, parameters, squared, token_mask, fp8, 1, False)
    return FfnOutput(y.view(x.shape), mean_over_tokens(l1_sum, tokens, token_mask), firing)
