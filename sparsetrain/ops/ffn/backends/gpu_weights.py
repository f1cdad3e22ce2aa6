"""What the Hopper and Triton backends share: casting the weights, and collecting their gradients.

The kernels read every weight in x's dtype, with a row for each neuron. Autograd expects each
gradient in its parameter's own dtype and shape.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsetrain.kernels.ffn.transpose import transpose
from sparsetrain.ops import cast_cache
from sparsetrain.ops.ffn.interface import FfnWeights

UnionColumns = Callable[[Tensor, Tensor, list[Tensor], bool], None]
"""A backend's `union_columns` with its sparse operand bound, which leaves (x, dy, outs, add)."""

_ONES_WIDTH = 8  # the fewest columns that make a row of 16 bytes


def cast_gate_and_up(weights: FfnWeights, dtype: torch.dtype) -> list[Tensor]:
    """Return gate in `dtype`, followed by up if the FFN is gated."""
    matrices = (weights.gate, weights.up)
    return [cast_cache.cached_cast(matrix, dtype) for matrix in matrices if matrix is not None]


def cast_down_by_neuron(weights: FfnWeights, dtype: torch.dtype) -> Tensor:
    """Return down in `dtype`, as [neurons, hidden].

    Call this just before the GEMM that reads the result, which is then still in L2.
    """
    return cast_cache.cached_cast(weights.down, dtype, transpose)


def weight_gradients(
    x: Tensor, weights: FfnWeights, dy: Tensor, union_columns: UnionColumns
) -> FfnWeights:
    """Return the gradients of all the FFN's parameters.

    While the cast cache is on, the matrices' gradients are added in place to those of the earlier
    micro-batches.
    """
    matrices = [matrix for matrix in (weights.gate, weights.up, weights.down) if matrix is not None]
    dtype = x.dtype if all(matrix.dtype == x.dtype for matrix in matrices) else torch.float32
    accumulated = cast_cache.take_gradients(matrices)
    if accumulated:
        d_gate_and_up = accumulated[:-1]
        accumulated_d_down = accumulated[-1]
    else:
        d_gate_and_up = [x.new_empty(weights.gate.shape, dtype=dtype) for _ in matrices[:-1]]
        accumulated_d_down = None

    # The gradient of down comes out by neuron. It is accumulated later, when it is transposed.
    d_down_by_neuron = torch.empty_like(d_gate_and_up[0])
    union_columns(x, dy, [*d_gate_and_up, d_down_by_neuron], bool(accumulated))
    d_gate = d_gate_and_up[0].to(weights.gate.dtype)
    d_up = None if weights.up is None else d_gate_and_up[1].to(weights.up.dtype)

    d_gate_bias = d_up_bias = d_down_bias = None
    if weights.gate_bias is not None or weights.up_bias is not None:
        # The same SpMM with a matrix of ones sums dg and du over the tokens.
        ones = x.new_ones(len(x), _ONES_WIDTH)
        sums = [x.new_empty(len(d_gate), _ONES_WIDTH, dtype=torch.float32) for _ in matrices]
        union_columns(ones, ones, sums, False)
        if weights.gate_bias is not None:
            d_gate_bias = sums[0][:, 0].to(weights.gate_bias.dtype).contiguous()
        if weights.up_bias is not None:
            d_up_bias = sums[1][:, 0].to(weights.up_bias.dtype).contiguous()
    if weights.down_bias is not None:
        d_down_bias = dy.sum(0, dtype=torch.float32).to(weights.down_bias.dtype)

    d_down = transpose(d_down_by_neuron, weights.down.dtype, add_to=accumulated_d_down)
    return FfnWeights(d_gate, d_up, d_down, d_gate_bias, d_up_bias, d_down_bias)
