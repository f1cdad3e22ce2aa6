"""The FFN's dense path. It is faster than the sparse one while many neurons fire."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.ops.cast_cache import linear
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.ops.ffn.interface import FfnOutput, check_arguments, is_squared, mean_over_tokens

SMOOTH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}
"""The activations from which an FFN can change to ReLU, by their names in `transformers`."""


def _activate(
    pre_activation: Tensor, smooth: str, smooth_share: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the activations, and a mask of where the ReLU fires."""
    # Activation: ReLU, optionally blended with SiLU or GELU.
    relu = pre_activation.relu()
    if smooth_share is None:
        return relu, relu != 0
    blend = smooth_share * SMOOTH_ACTIVATIONS[smooth](pre_activation) + (1 - smooth_share) * relu
    return blend, relu != 0


def dense_ffn(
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
    smooth: str = "silu",
    smooth_share: Tensor | None = None,
) -> FfnOutput:
    """Compute the results of `sparse_ffn`, from the same arguments, with dense PyTorch ops.

    If the scalar `smooth_share` is given, the activation is that share of `smooth` and the rest of
    ReLU. That is not defined for squared ReLU.
    """
    check_arguments(x, [gate, up, down, gate_bias, up_bias, down_bias], mask)
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    gate_output = None if gate is None else linear(rows, gate, gate_bias)
    up_output = linear(rows, up, up_bias)
    h, l1, firing = hidden_values(gate_output, up_output, mask, activation, smooth, smooth_share)
    return FfnOutput(linear(h, down, down_bias).view(x.shape), l1, firing)


def hidden_values(
    gate_output: Tensor | None,
    up_output: Tensor,
    mask: Tensor | None,
    activation: str,
    smooth: str,
    smooth_share: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the down projection's input [..., neurons], and the `l1` and `firing` of `FfnOutput`.

    The first two arguments are [..., neurons], and the others are those of `dense_ffn`.
    """
    squared = is_squared(activation)
    assert smooth_share is None or not squared
    g, fired = _activate(up_output if gate_output is None else gate_output, smooth, smooth_share)
    h = g if gate_output is None else g * up_output
    if squared:
        h = h * g  # Activation: the square.

    l1_by_token = h.abs().sum(-1, dtype=accumulator_dtype(h.dtype)).flatten()
    fired = fired.reshape(len(l1_by_token), h.shape[-1])
    token_mask = None if mask is None else mask.reshape(-1) != 0
    if token_mask is not None:
        l1_by_token = torch.where(token_mask, l1_by_token, 0)
        fired = fired & token_mask[:, None]
    l1 = mean_over_tokens(l1_by_token.sum(), len(fired), token_mask)
    return h, l1, fired.sum(0, dtype=torch.int32)
