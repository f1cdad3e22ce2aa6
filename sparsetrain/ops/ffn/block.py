"""What goes into a feed-forward block and what comes out, and the checks on it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.ops.dtypes import compute_dtype

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class FfnOutput(NamedTuple):
    """Later releases may add fields at the end: read them by name, or slice."""

    y: Tensor
    """The block's output, shaped like its input."""
    l1: Tensor
    """The mean over tokens of Σ|hidden|. A differentiable scalar, in fp32 (fp64 for fp64)."""
    firing: Tensor
    """[neurons], int32: on how many tokens each neuron fired."""


class Block(NamedTuple):
    """A block's parameters, or their gradients: y = (relu(x gateᵀ) ⊙ x upᵀ) downᵀ.

    `gate` is whichever matrix the ReLU follows, so here a non-gated block is one without `up`.
    """

    gate: Tensor
    up: Tensor | None
    down: Tensor
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None


def as_block(given: list[Any]) -> Block:
    """From the parameters of `sparse_ffn` in their order, where a non-gated block is one without `gate`."""
    gate, up, down, _, up_bias, down_bias = given
    return Block(up, None, down, up_bias, None, down_bias) if gate is None else Block(*given)


def kept_capacity(tokens: int, neurons: int) -> int:
    """How many non-zeros the forward pass keeps for backward. What does not fit is recomputed."""
    return tokens * min(neurons, max(32, neurons // 16))


def mean_over_tokens(total: Tensor, tokens: int, counted: Tensor | None) -> Tensor:
    return total / (max(tokens, 1) if counted is None else counted.sum().clamp(min=1))


def check_arguments(x: Tensor, given: list[Tensor | None], mask: Tensor | None) -> None:
    """Refuse arguments of `sparse_ffn` that do not fit together. `given` has its parameters in their order."""
    parameters = dict(zip(Block._fields, given, strict=True))
    up = parameters["up"]
    if up is None or up.dim() != 2 or 0 in up.shape or parameters["down"] is None:
        raise UserError(
            "up must be a non-empty matrix [neurons, hidden], and down a matrix [hidden, neurons]."
        )
    neurons, hidden = up.shape
    if x.dim() == 0 or x.shape[-1] != hidden:
        raise UserError(
            f"x has shape {tuple(x.shape)}, but up {tuple(up.shape)} takes {hidden} features."
        )
    if x.dtype not in _DTYPES:
        raise UserError(f"x is {x.dtype}; it must be float16, bfloat16, float32 or float64.")
    if parameters["gate"] is None and parameters["gate_bias"] is not None:
        raise UserError("gate_bias was given without a gate. A non-gated block takes up_bias.")
    shapes = {
        "gate": (neurons, hidden),
        "up": (neurons, hidden),
        "down": (hidden, neurons),
        "gate_bias": (neurons,),
        "up_bias": (neurons,),
        "down_bias": (hidden,),
    }
    for name, tensor in parameters.items():
        if tensor is None:
            continue
        if tensor.shape != shapes[name]:
            raise UserError(
                f"{name} has shape {tuple(tensor.shape)}, but nn.Linear would hold {shapes[name]} here."
            )
        if tensor.device != x.device:
            raise UserError(f"{name} is on {tensor.device}, but x is on {x.device}.")
        if tensor.dtype not in _DTYPES or compute_dtype(tensor) != compute_dtype(x):
            raise UserError(
                f"{name} is {tensor.dtype}, but x is {x.dtype}. Cast one of them, or use autocast."
            )
    if mask is not None and (mask.shape != x.shape[:-1] or mask.device != x.device):
        raise UserError(
            f"mask must have one entry per token, {tuple(x.shape[:-1])} on {x.device}, "
            f"but it is {tuple(mask.shape)} on {mask.device}."
        )
