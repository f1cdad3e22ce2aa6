"""What all paths of the FFN share: its weights, outputs and checks, and the `Backend` protocol."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.ops.dtypes import compute_dtype

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The names are those of `hidden_act` in `transformers`.
_IS_SQUARED = {"relu": False, "relu2": True}


class FfnOutput(NamedTuple):
    """The results of `sparse_ffn`.

    Later releases may add fields at the end, so read them by name, or slice.
    """

    y: Tensor
    """The FFN's output, shaped like its input."""
    l1: Tensor
    """The mean over tokens of Σ|hidden|. It is a differentiable scalar, in fp32 (fp64 for fp64)."""
    firing: Tensor
    """[neurons], int32: on how many tokens each neuron fired."""


class FfnWeights(NamedTuple):
    """The parameters of y = (relu(x gateᵀ) ⊙ x upᵀ) downᵀ, or their gradients.

    Here `gate` is always the matrix that the ReLU follows, so an FFN that is not gated has no `up`.
    In the arguments of `sparse_ffn` it has no `gate` instead. `weights_from_arguments` converts.
    """

    gate: Tensor
    """[neurons, hidden]"""
    up: Tensor | None
    """[neurons, hidden]"""
    down: Tensor
    """[hidden, neurons]"""
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None


class Backend(Protocol):
    """An implementation of the sparse FFN. Each backend is a module with these three functions.

    x and dy are contiguous [tokens, hidden], and the GEMMs run in x's dtype. `token_mask` is a bool
    tensor [tokens] of the tokens that count in Σ|h| and in the firing counts, or None for all.
    `squared` selects squared ReLU. `fp8`, unless it is None, holds the operands from which forward
    computes the gate, and from which backward recomputes it. They take no part in the gradients.
    """

    def empty_saved(self, x: Tensor, weights: FfnWeights, /) -> list[Tensor]:
        """Allocate what forward saves for backward. Its shapes depend only on the arguments'."""

    def forward(
        self,
        x: Tensor,
        weights: FfnWeights,
        squared: bool,
        token_mask: Tensor | None,
        saved: list[Tensor],
        fp8: Fp8Operands | None,
        /,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return y, Σ|h| and the firing counts, and fill `saved` unless it is an empty list."""

    def backward(
        self,
        x: Tensor,
        weights: FfnWeights,
        squared: bool,
        token_mask: Tensor | None,
        saved: list[Tensor],
        dy: Tensor,
        d_l1: Tensor,
        needs_input_grad: bool,
        needs_weight_grads: bool,
        fp8: Fp8Operands | None,
        /,
    ) -> tuple[Tensor | None, FfnWeights | None]:
        """Return the gradients of x and of the weights, given those of y and of Σ|h|.

        Each is contiguous and in its tensor's dtype, or is None if it is not needed.
        """


def is_squared(activation: str) -> bool:
    """Return whether an activation is squared ReLU. Raise a `UserError` for an unknown name."""
    if not isinstance(activation, str) or activation not in _IS_SQUARED:
        raise UserError(f"activation must be 'relu' or 'relu2' (squared ReLU), not {activation!r}.")
    return _IS_SQUARED[activation]


def saved_capacity(tokens: int, neurons: int) -> int:
    """Return how many non-zeros forward can save for backward. What does not fit is recomputed."""
    return tokens * min(neurons, max(32, neurons // 16))


def weights_from_arguments(parameters: list[Any]) -> FfnWeights:
    """Convert the gate, up, down and three biases of `sparse_ffn`, in that order."""
    gate, up, down, gate_bias, up_bias, down_bias = parameters
    if gate is None:
        return FfnWeights(
            gate=up, up=None, down=down, gate_bias=up_bias, up_bias=None, down_bias=down_bias
        )
    return FfnWeights(gate, up, down, gate_bias, up_bias, down_bias)


def contiguous_or_none(tensor: Tensor | None) -> Tensor | None:
    """Return an optional tensor in contiguous form."""
    return None if tensor is None else tensor.contiguous()


def contiguous_weights(fields: list[Tensor | None]) -> FfnWeights:
    """Rebuild `FfnWeights` from a list of its fields, which is how a custom operator receives it.

    All tensors but `down` are made contiguous. That keeps its strides, since it needs no
    transposing if it is already stored by neuron.
    """
    gate, up, down, gate_bias, up_bias, down_bias = fields
    assert gate is not None and down is not None
    return FfnWeights(
        gate=gate.contiguous(),
        up=contiguous_or_none(up),
        down=down,
        gate_bias=contiguous_or_none(gate_bias),
        up_bias=contiguous_or_none(up_bias),
        down_bias=contiguous_or_none(down_bias),
    )


def mean_over_tokens(total: Tensor, tokens: int, token_mask: Tensor | None) -> Tensor:
    """Divide `total` by the number of tokens that count, or by one if there are none."""
    if token_mask is None:
        return total / max(tokens, 1)
    return total / token_mask.sum().clamp(min=1)


def check_arguments(x: Tensor, parameters: list[Tensor | None], mask: Tensor | None) -> None:
    """Raise a `UserError` if the arguments of `sparse_ffn` do not fit together.

    `parameters` lists its gate, up, down and three biases, in that order.
    """
    by_name = dict(zip(FfnWeights._fields, parameters, strict=True))
    up = by_name["up"]
    if up is None or up.dim() != 2 or 0 in up.shape or by_name["down"] is None:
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
    if by_name["gate"] is None and by_name["gate_bias"] is not None:
        raise UserError("gate_bias was given without a gate. A non-gated FFN takes up_bias.")

    expected_shapes = {
        "gate": (neurons, hidden),
        "up": (neurons, hidden),
        "down": (hidden, neurons),
        "gate_bias": (neurons,),
        "up_bias": (neurons,),
        "down_bias": (hidden,),
    }
    for name, tensor in by_name.items():
        if tensor is None:
            continue
        if tensor.shape != expected_shapes[name]:
            raise UserError(
                f"{name} has shape {tuple(tensor.shape)}, but it must be {expected_shapes[name]}, "
                "as nn.Linear stores it."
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
