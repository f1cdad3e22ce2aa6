"""Both paths of an FFN whose gate GEMM runs in FP8, for training.

The gate is the GEMM that the ReLU follows. Both paths round its input and its weight to E4M3 in the
same way, so they compute the same function. Gradients pass straight through that rounding. The
sparse path computes them in 16 bits, and the dense path computes the gate's as `fp8_linear` does.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.ops.cast_cache import linear
from sparsetrain.ops.dtypes import compute_dtype
from sparsetrain.ops.ffn.dense import hidden_values
from sparsetrain.ops.ffn.function import run_sparse_path
from sparsetrain.ops.ffn.interface import FfnOutput, check_arguments, weights_from_arguments
from sparsetrain.ops.fp8 import FP8_MULTIPLE, fp8_linear, quantize_input


def sparse_path(
    x: Tensor,
    parameters: list[Any],
    mask: Tensor | None,
    activation: str,
    bound: Tensor | None,
    slices: int = 1,
) -> FfnOutput:
    """Compute `sparse_ffn` with an FP8 gate.

    `parameters` lists its gate, up, down and three biases. `bound` is that of `fp8_linear`, and
    `slices` that of `run_sparse_path`.
    """
    _check(x, parameters, mask)
    rows = x.detach().reshape(-1, x.shape[-1]).to(compute_dtype(x))
    fp8_x = list(quantize_input(rows, bound))
    return run_sparse_path(x, parameters, mask, activation, fp8_x, slices)


def dense_path(
    x: Tensor,
    parameters: list[Any],
    mask: Tensor | None,
    activation: str,
    bound: Tensor | None,
    smooth: str,
    smooth_share: Tensor | None,
) -> FfnOutput:
    """Compute `dense_ffn` with an FP8 gate. The first five arguments are those of `sparse_path`."""
    _check(x, parameters, mask)
    weights = weights_from_arguments(parameters)
    neurons = len(weights.gate)
    padding = -neurons % FP8_MULTIPLE
    gate = F.pad(weights.gate, (0, 0, 0, padding)) if padding else weights.gate
    g = fp8_linear(x, [gate], bound=bound)[..., :neurons]
    if weights.gate_bias is not None:
        g = g + weights.gate_bias.to(g.dtype)
    outputs: tuple[Tensor | None, Tensor] = (None, g)
    if weights.up is not None:
        outputs = (g, linear(x, weights.up, weights.up_bias))
    h, l1, firing = hidden_values(*outputs, mask, activation, smooth, smooth_share)
    return FfnOutput(linear(h, weights.down, weights.down_bias), l1, firing)


def _check(x: Tensor, parameters: list[Any], mask: Tensor | None) -> None:
    check_arguments(x, parameters, mask)
    if x.shape[-1] % FP8_MULTIPLE:
        raise UserError(
            f"An FP8 gate needs a hidden size that is a multiple of {FP8_MULTIPLE}, "
            f"but it is {x.shape[-1]}."
        )
