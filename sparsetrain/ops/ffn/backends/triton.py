"""The sparse FFN's Triton backend, for NVIDIA GPUs from Ampere on. It makes no host sync.

With g = relu(x gateᵀ), u = x upᵀ and h = g ⊙ u, only the gate GEMM is dense. Every other GEMM
touches just the neurons that fired. Scratch is sized for the worst case, so each tensor is deleted
as soon as it has been used.
"""

from functools import partial

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels.ffn.ffn_entries import SavedNonzeros, entries_backward, entries_forward
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.kernels.ffn.twell_gate import twell_gate
from sparsetrain.kernels.ffn.union_gemms import union_columns, union_rows, union_sample
from sparsetrain.kernels.ffn.unions import (
    UnionIndex,
    build_unions,
    empty_buckets,
    empty_unions,
    sort_neurons,
)
from sparsetrain.kernels.tiling import GROUP, TILE, tile_count
from sparsetrain.ops.ffn.backends.gpu_weights import (
    cast_down_by_neuron,
    cast_gate_and_up,
    weight_gradients,
)
from sparsetrain.ops.ffn.interface import FfnWeights, saved_capacity


def empty_saved(x: Tensor, weights: FfnWeights) -> list[Tensor]:
    """Allocate what forward saves for backward, as the flat list that `_unpack_saved` reads."""
    tokens = x.shape[0]
    neurons = weights.gate.shape[0]
    token_tiles = tile_count(tokens)
    neuron_tiles = tile_count(neurons)
    groups = ceil_div(neurons, GROUP.value)
    capacity = saved_capacity(tokens, neurons)
    nonzeros = SavedNonzeros(
        coordinates=x.new_empty(capacity, dtype=torch.int16),
        values=x.new_empty(capacity, 1 if weights.up is None else 2),
        cell_ranges=x.new_empty(token_tiles * neuron_tiles, 2, dtype=torch.int64),
        allocated=x.new_zeros(1, dtype=torch.int64),
        recomputed_tiles=x.new_zeros(1, dtype=torch.int32),
        sorted_index=x.new_empty(neurons, dtype=torch.int32),
        group_fired=x.new_zeros(groups, token_tiles * TILE.value, dtype=torch.uint8),
    )
    neuron_order = torch.empty_like(nonzeros.sorted_index)
    token_unions = empty_unions(x, token_tiles, capacity=neuron_tiles * TILE.value)
    return [neuron_order, *token_unions, *nonzeros]


def _unpack_saved(saved: list[Tensor]) -> tuple[Tensor, UnionIndex, SavedNonzeros]:
    """Return the neurons by falling firing count, the token tiles' unions, and the non-zeros."""
    return saved[0], UnionIndex(*saved[1:4]), SavedNonzeros(*saved[4:])


def forward(
    x: Tensor,
    weights: FfnWeights,
    squared: bool,
    token_mask: Tensor | None,
    saved: list[Tensor],
    fp8: Fp8Operands | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, Σ|h| and the firing counts, as `Backend.forward` describes."""
    gate_and_up = cast_gate_and_up(weights, x.dtype)
    firing = x.new_zeros(len(weights.gate), dtype=torch.int32)
    g = twell_gate(
        x, gate_and_up[0], weights.gate_bias, firing=firing, token_mask=token_mask, fp8=fp8
    )

    # List the neurons that each token tile fired, and sort them into groups for backward.
    token_unions = nonzeros = None
    if saved:
        neuron_order, token_unions, nonzeros = _unpack_saved(saved)
        sort_neurons(firing, nonzeros.sorted_index, neuron_order)
    token_unions = build_unions(g.fired, out=token_unions)

    u = None
    if weights.up is not None:
        u = union_sample(x, gate_and_up[1], weights.up_bias, token_unions)
    h, l1_sum = entries_forward(g, token_unions, u, token_mask, nonzeros, x.dtype, squared)
    del g, u

    down = cast_down_by_neuron(weights, x.dtype)
    y = union_rows(h, token_unions, [down], weights.down_bias, tokens=len(x))
    return y, l1_sum, firing


def backward(
    x: Tensor,
    weights: FfnWeights,
    squared: bool,
    token_mask: Tensor | None,
    saved: list[Tensor],
    dy: Tensor,
    d_l1: Tensor,
    needs_input_grad: bool,
    needs_weight_grads: bool,
    fp8: Fp8Operands | None = None,
) -> tuple[Tensor | None, FfnWeights | None]:
    """Return the gradients of x and of the weights, as `Backend.backward` describes."""
    neuron_order, token_unions, nonzeros = _unpack_saved(saved)
    gate_and_up = cast_gate_and_up(weights, x.dtype)

    # Recompute g and u where forward had no room to save them. Otherwise these launches do nothing.
    last_tiles = nonzeros.recomputed_tiles
    g = twell_gate(x, gate_and_up[0], weights.gate_bias, last_tiles=last_tiles, fp8=fp8)
    u = None
    if weights.up is not None:
        u = union_sample(x, gate_and_up[1], weights.up_bias, token_unions, last_tiles=last_tiles)

    dh = union_sample(dy, cast_down_by_neuron(weights, x.dtype), bias=None, unions=token_unions)

    # dg and du go to the token tiles' buckets for dx, and with h to the neuron groups' buckets for
    # the weight gradients.
    token_buckets = group_unions = group_buckets = None
    if needs_input_grad:
        token_buckets = empty_buckets(token_unions, TILE.value, values_per_entry=len(gate_and_up))
    if needs_weight_grads:
        group_unions = build_unions(nonzeros.group_fired)
        group_buckets = empty_buckets(
            group_unions, GROUP.value, values_per_entry=len(gate_and_up) + 1
        )
    entries_backward(
        saved=nonzeros,
        recomputed_g=g,
        recomputed_u=u,
        dh=dh,
        d_l1=d_l1,
        token_mask=token_mask,
        token_unions=token_unions,
        token_buckets=token_buckets,
        group_unions=group_unions,
        group_buckets=group_buckets,
        squared=squared,
    )
    del g, u, dh

    dx = None
    if token_buckets is not None:
        dx = union_rows(token_buckets, token_unions, gate_and_up, bias=None, tokens=len(x))
    del token_buckets, gate_and_up

    if group_unions is None or group_buckets is None:
        return dx, None
    spmm = partial(union_columns, group_buckets, group_unions, neuron_order)
    return dx, weight_gradients(x, weights, dy, spmm)
