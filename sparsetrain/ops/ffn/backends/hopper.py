"""The sparse FFN's backend for Hopper GPUs, which runs the CUDA kernels of csrc/.

Only the gate GEMM is dense. Every other GEMM runs over unions, which list the neurons that a tile
of tokens fired, or the tokens on which a group of neurons fired. No size is read back, so there is
no host sync. Each large scratch tensor is deleted after its last use, to lower the peak memory.
docs/internals/sparse-ffn.md explains the method, and csrc/layouts.cuh defines its terms.
"""

from functools import partial

import torch
from torch import Tensor

from sparsetrain.kernels.ffn import hopper_indices as indices
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.kernels.ffn.hopper_gemms import twell_gate, union_columns, union_rows, union_sample
from sparsetrain.kernels.ffn.hopper_indices import HopperSaved, HopperUnions, HopperWorkspace
from sparsetrain.ops.ffn.backends.gpu_weights import (
    cast_down_by_neuron,
    cast_gate_and_up,
    weight_gradients,
)
from sparsetrain.ops.ffn.interface import FfnWeights, saved_capacity


def unsupported_reason(hidden: int, neurons: int) -> str | None:
    """Return the reason why these kernels cannot run an FFN of this size, or None if they can."""
    if hidden % 8:
        return "the hidden size is not a multiple of 8"
    if neurons > indices.MAX_NEURONS:
        return f"the FFN has over {indices.MAX_NEURONS} neurons"
    return None


def empty_saved(x: Tensor, params: FfnWeights) -> list[Tensor]:
    """Allocate what forward saves for backward, as the flat list that `_unpack_saved` takes."""
    neurons = params.gate.shape[0]
    capacity = saved_capacity(x.shape[0], neurons)
    return [
        *indices.empty_token_unions(x, neurons),
        *indices.empty_workspace(x, neurons),
        *indices.empty_saved(x, neurons, capacity, gated=params.up is not None),
    ]


def _unpack_saved(tensors: list[Tensor]) -> tuple[HopperUnions, HopperWorkspace, HopperSaved]:
    return HopperUnions(*tensors[:4]), HopperWorkspace(*tensors[4:6]), HopperSaved(*tensors[6:])


def _align(matrix: Tensor) -> Tensor:
    """Return the matrix at an address that is a multiple of 16, as TMA and cp.async require."""
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def forward(
    x: Tensor,
    params: FfnWeights,
    squared: bool,
    token_mask: Tensor | None,
    saved_tensors: list[Tensor],
    fp8: Fp8Operands | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, Σ|h| and the firing counts, and fill `saved_tensors` unless the list is empty."""
    neurons = len(params.gate)
    x = _align(x)
    gate_and_up = [_align(weight) for weight in cast_gate_and_up(params, x.dtype)]

    # 1. Compute g = relu(x gateᵀ) as TwELL. One launch zeroes `firing` and the sort's scratch.
    firing, peaks = x.new_zeros(2, neurons, dtype=torch.int32)
    twell = twell_gate(x, gate_and_up[0], params.gate_bias, firing, token_mask, fp8)

    # 2. Sort the tokens into tiles, and move g into the buckets of their unions.
    if saved_tensors:
        unions, workspace, saved = _unpack_saved(saved_tensors)
    else:
        unions = indices.empty_token_unions(x, neurons)
        workspace = indices.empty_workspace(x, neurons)
        saved = None
    sorted_neurons = indices.sort_tokens_and_neurons(
        x, twell, firing, peaks, unions, workspace, saved
    )
    entries = indices.build_token_unions(
        x, twell, neurons, sorted_neurons, unions, workspace, saved
    )
    del twell, sorted_neurons

    # 3. Compute u = x upᵀ over the unions, and replace g by h = g ⊙ u.
    up = None
    if params.up is not None:
        up = union_sample(x, gate_and_up[1], params.up_bias, unions, workspace)
    l1 = indices.entries_forward(x, entries, up, token_mask, unions, workspace, saved, squared)
    del up

    # 4. Compute y = h downᵀ.
    down = _align(cast_down_by_neuron(params, x.dtype))
    return union_rows(entries, unions, [down], params.down_bias), l1, firing


def backward(
    x: Tensor,
    params: FfnWeights,
    squared: bool,
    token_mask: Tensor | None,
    saved_tensors: list[Tensor],
    dy: Tensor,
    d_l1: Tensor,
    for_input: bool,
    for_params: bool,
    fp8: Fp8Operands | None = None,
) -> tuple[Tensor | None, FfnWeights | None]:
    """Return dx if `for_input`, and the parameters' gradients if `for_params`."""
    x = _align(x)
    dy = _align(dy)
    gate_and_up = [_align(weight) for weight in cast_gate_and_up(params, x.dtype)]
    unions, workspace, saved = _unpack_saved(saved_tensors)

    # 1. Recompute g and u for the tiles that forward had no room to save. The host cannot know
    #    whether there are any, and if there are none these launches do nothing.
    recompute = partial(union_sample, x, unions=unions, workspace=workspace, only_recomputed=True)
    gate = recompute(gate_and_up[0], params.gate_bias, fp8=fp8)
    up = None if params.up is None else recompute(gate_and_up[1], params.up_bias)

    # 2. Compute dh = dy down over the unions.
    d_hidden = union_sample(
        dy, _align(cast_down_by_neuron(params, x.dtype)), None, unions, workspace
    )

    # 3. Compute dg and du, in buckets by token tile for dx, and by neuron group for the weights.
    group_unions = cursors = None
    if for_params:
        group_unions, cursors = indices.build_neuron_unions(x, unions, saved)
    tile_entries, group_entries = indices.entries_backward(
        x,
        gate=gate,
        up=up,
        d_hidden=d_hidden,
        d_l1=d_l1,
        token_mask=token_mask,
        unions=unions,
        workspace=workspace,
        saved=saved,
        for_input=for_input,
        cursors=cursors,
        squared=squared,
    )
    del gate, up, d_hidden

    # 4. Compute dx = dg gate + du up, and then the parameters' gradients.
    dx = None if tile_entries is None else union_rows(tile_entries, unions, gate_and_up, None)
    del tile_entries, gate_and_up
    if group_unions is None or group_entries is None:
        return dx, None
    return dx, weight_gradients(x, params, dy, partial(union_columns, group_entries, group_unions))
