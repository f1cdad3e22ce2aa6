"""`sparse_ffn`: autograd over two opaque operators, so that `torch.compile` traces it whole."""

import math
import warnings
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.kernels import cuda
from sparsetrain.ops.dtypes import accumulator_dtype, compute_dtype
from sparsetrain.ops.ffn.backends import reference
from sparsetrain.ops.ffn.block import Block, FfnOutput, as_block, check_arguments, mean_over_tokens
from sparsetrain.ops.operators import operator


class Backend(Protocol):
    """A way to run the sparse block on contiguous [tokens, hidden] inputs. Products run in x's dtype."""

    def empty_saved(self, x: Tensor, block: Block) -> list[Tensor]:
        """Allocate what forward keeps for backward. Its shapes follow from those of the arguments."""

    def forward(
        self, x: Tensor, block: Block, counted: Tensor | None, saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return y, Σ|hidden| and the firing counts, and fill `saved` unless it is an empty list."""

    def backward(
        self,
        x: Tensor,
        block: Block,
        counted: Tensor | None,
        saved: list[Tensor],
        dy: Tensor,
        d_l1: Tensor,
        for_input: bool,
        for_block: bool,
    ) -> tuple[Tensor | None, Block | None]:
        """Return the gradients asked for, contiguous and each in its tensor's dtype."""


def uses_hopper_backend(device: torch.device, hidden: int, neurons: int) -> bool:
    """Given a 16-bit type. On Hopper, it warns if the answer is no."""
    if devices.triton_unsupported_reason(device) or not cuda.is_hopper(device):
        return False
    from sparsetrain.ops.ffn.backends import hopper  # which imports Triton

    if reason := hopper.unsupported_reason(hidden, neurons):
        warnings.warn(
            f"Triton's slower kernels run in place of Hopper's own: {reason}.",
            FallbackWarning,
            stacklevel=1,
        )
    return not reason


def _choose_backend(x: Tensor, block: Block) -> Backend:
    reason = devices.kernel_unsupported_reason(x.device, x.dtype)
    if reason and x.device.type != "cpu":
        warnings.warn(
            f"sparse_ffn runs in plain torch, slowly: {reason}.", FallbackWarning, stacklevel=2
        )
    if reason or x.shape[0] == 0:
        return cast(Backend, reference)
    from sparsetrain.ops.ffn.backends import hopper, triton  # Triton is installed only on Linux

    return cast(Backend, hopper if uses_hopper_backend(x.device, *block.down.shape) else triton)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def contiguous_block(parameters: list[Tensor | None]) -> Block:
    """`down` keeps its strides: stored by neuron, it needs no transposing."""
    gate, up, down, *biases = parameters
    assert gate is not None and down is not None
    return Block(gate.contiguous(), _contiguous(up), down, *map(_contiguous, biases))


def _fake_forward(
    x: Tensor, parameters: list[Tensor | None], counted: Tensor | None, save: bool
) -> list[Tensor]:
    block = contiguous_block(parameters)
    l1, firing = (
        x.new_empty((), dtype=accumulator_dtype(x.dtype)),
        x.new_empty(block.gate.shape[0], dtype=torch.int32),
    )
    return [
        x.new_empty(x.shape),
        l1,
        firing,
        *(_choose_backend(x, block).empty_saved(x, block) if save else []),
    ]


# Inductor's cache on disk knows an operator by its name, so the number must rise whenever what is saved changes.
@operator("sparse_ffn_forward_2", _fake_forward)
def _forward(
    x: Tensor, parameters: list[Tensor | None], counted: Tensor | None, save: bool
) -> list[Tensor]:
    block = contiguous_block(parameters)
    passes = _choose_backend(x, block)
    with devices.device_guard(x.device):
        saved = passes.empty_saved(x, block) if save else []
        return [*passes.forward(x.contiguous(), block, _contiguous(counted), saved), *saved]


def _fake_backward(x: Tensor, parameters: list[Tensor | None], *rest: Any) -> list[Tensor]:
    *_, for_input, for_block = rest
    wanted = [x if for_input else None, *(parameters if for_block else [])]
    return [tensor.new_empty(tensor.shape) for tensor in wanted if tensor is not None]


@operator("sparse_ffn_backward_2", _fake_backward)
def _backward(
    x: Tensor,
    parameters: list[Tensor | None],
    counted: Tensor | None,
    saved: list[Tensor],
    dy: Tensor,
    d_l1: Tensor,
    for_input: bool,
    for_block: bool,
) -> list[Tensor]:
    block = contiguous_block(parameters)
    with devices.device_guard(x.device):
        dx, d_block = _choose_backend(x, block).backward(
            x.contiguous(),
            block,
            _contiguous(counted),
            saved,
            dy.contiguous(),
            d_l1,
            for_input,
            for_block,
        )
    return [gradient for gradient in (dx, *(d_block or ())) if gradient is not None]


class _SparseFfn(torch.autograd.Function):
    """Saves the parameters themselves: casts and transposes would be a second copy of every layer."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, counted: Tensor | None, *parameters: Tensor | None
    ) -> tuple[Tensor, ...]:
        y, l1, firing, *saved = _forward(x, list(parameters), counted, True)
        ctx.save_for_backward(x, counted, *parameters, *saved)
        ctx.mark_non_differentiable(firing)
        return y, l1, firing

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_l1: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, counted, *rest = ctx.saved_tensors
        parameters, saved = rest[: len(Block._fields)], rest[len(Block._fields) :]
        for_input, for_block = ctx.needs_input_grad[0], any(ctx.needs_input_grad[2:])
        found = iter(_backward(x, parameters, counted, saved, dy, d_l1, for_input, for_block))
        dx = next(found) if for_input else None
        return (
            dx,
            None,
            *[next(found) if for_block and tensor is not None else None for tensor in parameters],
        )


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
) -> FfnOutput:
    """Compute y = (relu(x gateᵀ) ⊙ x upᵀ) downᵀ, touching only the neurons that fire.

    Always takes the sparse path, and is exact at any density. Follows autocast. Saves nothing
    when no gradient is wanted.

    Args:
        x: [..., hidden].
        gate: [neurons, hidden], or None for the non-gated block y = relu(x upᵀ) downᵀ.
        up: [neurons, hidden].
        down: [hidden, neurons].
        gate_bias: [neurons].
        up_bias: [neurons].
        down_bias: [hidden].
        mask: [...]. Tokens where it is zero count in neither `l1` nor `firing`; they still get their y.
    """
    given = [gate, up, down, gate_bias, up_bias, down_bias]
    check_arguments(x, given, mask)
    parameters = list(as_block(given))
    tokens = math.prod(x.shape[:-1])
    rows = x.reshape(tokens, x.shape[-1]).to(compute_dtype(x))
    counted = None if mask is None else mask.reshape(tokens) != 0
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *parameters)):
        y, l1, firing = _SparseFfn.apply(rows, counted, *parameters)
    else:
        y, l1, firing = _forward(rows, parameters, counted, False)
    return FfnOutput(y.view(x.shape), mean_over_tokens(l1, tokens, counted), firing)
