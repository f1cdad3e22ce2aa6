"""The FFN for inference, which computes only y. The number of tokens decides how.

fired rows  A few tokens read only the rows of up and down whose neurons fired.
unions      A long prompt on a sparse FFN runs the kernels of `sparse_ffn`.
dense       Everything else runs dense GEMMs.
"""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.ffn import MIN_UNION_WORK
from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.ops.derivatives import transform_needs_plain_ops
from sparsetrain.ops.dtypes import compute_dtype
from sparsetrain.ops.ffn import function
from sparsetrain.ops.ffn.interface import (
    FfnWeights,
    check_arguments,
    contiguous_weights,
    is_squared,
    weights_from_arguments,
)
from sparsetrain.ops.operators import custom_operator

FIRED_ROWS = "fired rows"
UNIONS = "unions"
DENSE = "dense"

# This is the kernels' `MAX_TOKENS`, which cannot be imported without Triton.
_MAX_FIRED_ROWS_TOKENS = 16
# A CPU copies the rows that it gathers. Above this share, reading all rows in place is cheaper.
_MAX_GATHERED_SHARE = 0.25


def lay_out_by_neuron(down: Tensor) -> None:
    """Store the parameter `down` [hidden, neurons] transposed, keeping its shape and values."""
    # The new storage must be an inference tensor if and only if the old one is.
    with torch.inference_mode(down.is_inference()):
        down.data = down.data.T.contiguous().T


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return devices.kernel_unsupported_reason(device, dtype) is None


def _choose_method(tokens: int, down: Tensor, sparse: bool) -> str:
    """Return `FIRED_ROWS`, `UNIONS` or `DENSE`.

    Even if every neuron fires, reading the fired rows costs about as much as dense GEMMs. Unions
    would cost far more, so they run only if the FFN is known to be `sparse`.
    """
    if 0 < tokens <= _MAX_FIRED_ROWS_TOKENS:
        return FIRED_ROWS
    is_large = tokens * down.numel() >= MIN_UNION_WORK
    if sparse and is_large and _has_kernels(down.device, compute_dtype(down)):
        return UNIONS
    return DENSE


def describe_decoding(tokens: int, down: Tensor, sparse: bool) -> str:
    """Return the name of what `decoding_ffn` runs for this many tokens, for reports."""
    method = _choose_method(tokens, down, sparse)
    if method != FIRED_ROWS:
        return method
    if _has_kernels(down.device, compute_dtype(down)):
        return f"{method} (Triton)"
    return f"{method} (torch)" if down.is_cpu else DENSE


def _dense(x: Tensor, weights: FfnWeights, squared: bool) -> Tensor:
    """Return y from dense GEMMs."""
    h = g = F.linear(x, weights.gate, weights.gate_bias).relu()  # Activation: ReLU.
    if weights.up is not None:
        h = h * F.linear(x, weights.up, weights.up_bias)
    if squared:
        h = h * g  # Activation: the square.
    return F.linear(h, weights.down, weights.down_bias)


def _fired_rows_reference(x: Tensor, weights: FfnWeights, squared: bool) -> Tensor:
    """Return y by gathering the fired rows in PyTorch, which is what a CPU runs."""
    g = F.linear(x, weights.gate, weights.gate_bias).relu_()  # Activation: ReLU.
    fired = g.any(0).nonzero()[:, 0]
    rows = fired if len(fired) <= _MAX_GATHERED_SHARE * len(weights.gate) else slice(None)
    h = g = g[:, rows]
    if weights.up is not None:
        up_bias = None if weights.up_bias is None else weights.up_bias[rows]
        h = h * F.linear(x, weights.up[rows], up_bias)
    if squared:
        h = h * g  # Activation: the square.
    return F.linear(h, weights.down.T[rows].T, weights.down_bias)


def _fired_rows_triton(x: Tensor, weights: FfnWeights, squared: bool) -> Tensor:
    """Return y from the two Triton kernels, which read only the fired rows."""
    from sparsetrain.kernels.decode.few_hidden import few_hidden
    from sparsetrain.kernels.decode.skip_columns import skip_columns

    down = weights.down.T.contiguous()  # this is free after `lay_out_by_neuron`
    h, fired = few_hidden(
        x.contiguous(), weights.gate, weights.up, weights.gate_bias, weights.up_bias, down, squared
    )
    return skip_columns(h, fired, down, weights.down_bias, tokens=len(x))


@custom_operator("fired_rows_ffn", lambda x, *_: x.new_empty(x.shape))
def _fired_rows(x: Tensor, parameters: list[Tensor | None], squared: bool) -> Tensor:
    """Return y for a few tokens x [tokens, hidden], given the fields of `FfnWeights`."""
    weights = contiguous_weights(
        [None if parameter is None else parameter.to(x.dtype) for parameter in parameters]
    )
    with devices.device_guard(x.device):
        reason = devices.kernel_unsupported_reason(x.device, x.dtype)
        if reason is None:
            return _fired_rows_triton(x, weights, squared)
        if x.is_cpu:
            return _fired_rows_reference(x, weights, squared)
        warnings.warn(
            f"Sparse FFNs decode with dense GEMMs: {reason}.", FallbackWarning, stacklevel=1
        )
        return _dense(x, weights, squared)


def decoding_ffn(
    x: Tensor, parameters: list[Any], sparse: bool, activation: str = "relu"
) -> Tensor:
    """Return the y of `sparse_ffn`. Call this with gradients turned off.

    Args:
        x: [..., hidden].
        parameters: The gate, up, down and three biases of `sparse_ffn`, in that order.
        sparse: Whether so few neurons fire that a long prompt gains from the sparse path.
        activation: As for `sparse_ffn`.
    """
    squared = is_squared(activation)
    check_arguments(x, parameters, mask=None)
    weights = weights_from_arguments(parameters)
    tokens = math.prod(x.shape[:-1])
    method = _choose_method(tokens, weights.down, sparse)
    if method == DENSE or transform_needs_plain_ops("A decoding FFN"):
        return _dense(x, weights, squared)
    if method == UNIONS:
        gate, up, down, gate_bias, up_bias, down_bias = parameters
        return function.sparse_ffn(
            x,
            gate,
            up,
            down,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            activation=activation,
        ).y
    rows = x.reshape(tokens, x.shape[-1]).to(compute_dtype(x))
    return _fired_rows(rows, list(weights), squared).view(x.shape)
