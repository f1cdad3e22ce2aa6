"""The sparse block in Triton's kernels. No size is read back, so the host never waits."""

from functools import partial

import torch
from torch import Tensor

from sparsetrain.kernels.ffn.buckets import empty_buckets
from sparsetrain.kernels.ffn.ffn_entries import Kept, entries_backward, entries_forward
from sparsetrain.kernels.ffn.twell_gate import twell_gate
from sparsetrain.kernels.ffn.union_products import union_columns, union_rows, union_sample
from sparsetrain.kernels.ffn.unions import Unions, build_unions, empty_unions, rank_neurons
from sparsetrain.kernels.tiling import GROUP, TILE, tile_count
from sparsetrain.ops.ffn.block import Block, kept_capacity
from sparsetrain.ops.ffn.weights import block_gradients, down_by_neuron, inward_weights


def empty_saved(x: Tensor, block: Block) -> list[Tensor]:
    tokens, neurons = x.shape[0], block.gate.shape[0]
    tiles_m, tiles_n, capacity = (
        tile_count(tokens),
        tile_count(neurons),
        kept_capacity(tokens, neurons),
    )
    kept = Kept(
        places=x.new_empty(capacity, dtype=torch.int16),
        values=x.new_empty(capacity, 1 if block.up is None else 2),
        spans=x.new_empty(tiles_m * tiles_n, 2, dtype=torch.int64),
        used=x.new_zeros(1, dtype=torch.int64),
        spilled=x.new_zeros(1, dtype=torch.int32),
        ranks=x.new_empty(neurons, dtype=torch.int32),
        group_flags=x.new_zeros(
            (neurons + GROUP.value - 1) // GROUP.value, tiles_m * TILE.value, dtype=torch.uint8
        ),
    )
    return [torch.empty_like(kept.ranks), *empty_unions(x, tiles_m, tiles_n * TILE.value), *kept]


def _unpack(saved: list[Tensor]) -> tuple[Tensor, Unions, Kept]:
    """Return the neurons by falling count, the token tiles' unions and the entries."""
    return saved[0], Unions(*saved[1:4]), Kept(*saved[4:])


def forward(
    x: Tensor, block: Block, counted: Tensor | None, saved: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    inward = inward_weights(block, x.dtype)
    firing = x.new_zeros(len(block.gate), dtype=torch.int32)
    packed = twell_gate(x, inward[0], block.gate_bias, firing=firing, counted=counted)
    unions = kept = None
    if saved:
        order, unions, kept = _unpack(saved)
        rank_neurons(firing, kept.ranks, order)
    unions = build_unions(packed.fired, unions)
    up = None if block.up is None else union_sample(x, inward[1], block.up_bias, unions)
    hidden, l1 = entries_forward(packed, unions, up, counted, kept, x.dtype)
    del packed, up
    return (
        union_rows(hidden, unions, [down_by_neuron(block, x.dtype)], block.down_bias, len(x)),
        l1,
        firing,
    )


def backward(
    x: Tensor,
    block: Block,
    counted: Tensor | None,
    saved: list[Tensor],
    dy: Tensor,
    d_l1: Tensor,
    for_input: bool,
    for_block: bool,
) -> tuple[Tensor | None, Block | None]:
    order, unions, kept = _unpack(saved)
    inward = inward_weights(block, x.dtype)
    # These two launches do nothing unless the forward pass ran out of room.
    packed = twell_gate(x, inward[0], block.gate_bias, last_tiles=kept.spilled)
    up = (
        None
        if block.up is None
        else union_sample(x, inward[1], block.up_bias, unions, kept.spilled)
    )

    d_hidden = union_sample(dy, down_by_neuron(block, x.dtype), None, unions)
    of_tiles = empty_buckets(unions, TILE.value, len(inward)) if for_input else None
    groups = build_unions(kept.group_flags) if for_block else None
    of_groups = empty_buckets(groups, GROUP.value, len(inward) + 1) if groups else None
    entries_backward(packed, unions, up, counted, kept, d_hidden, d_l1, of_tiles, of_groups, groups)
    del packed, up, d_hidden

    dx = None if of_tiles is None else union_rows(of_tiles, unions, inward, None, len(x))
    del of_tiles, inward
    if groups is None or of_groups is None:
        return dx, None
    return dx, block_gradients(x, block, dy, partial(union_columns, of_groups, groups, order))
