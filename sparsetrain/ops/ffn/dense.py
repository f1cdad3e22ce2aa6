"""The same block with dense products: the reference, and the faster path while many neurons fire."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.ops.cast_cache import linear
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.ops.ffn.block import FfnOutput, check_arguments, mean_over_tokens


def _activate(gate: Tensor, silu_share: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the activation, and where the ReLU fires."""
    relu = gate.relu()
    return relu if silu_share is None else silu_share * F.silu(gate) + (
        1 - silu_share
    ) * relu, relu != 0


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
    silu_share: Tensor | None = None,
) -> FfnOutput:
    """Compute what `sparse_ffn` does, in plain dense torch. The scalar `silu_share` blends SiLU into the ReLU."""
    check_arguments(x, [gate, up, down, gate_bias, up_bias, down_bias], mask)
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    if gate is None:
        hidden, fired = _activate(linear(rows, up, up_bias), silu_share)
    else:
        active, fired = _activate(linear(rows, gate, gate_bias), silu_share)
        hidden = active * linear(rows, up, up_bias)
    y = linear(hidden, down, down_bias)
    per_token = hidden.abs().sum(1, dtype=accumulator_dtype(hidden.dtype))
    counted = None if mask is None else mask.reshape(-1) != 0
    if counted is not None:
        per_token, fired = torch.where(counted, per_token, 0), fired & counted[:, None]
    l1 = mean_over_tokens(per_token.sum(), len(rows), counted)
    return FfnOutput(y.view(x.shape), l1, fired.sum(0, dtype=torch.int32))
