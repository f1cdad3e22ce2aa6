"""The sparse block on a GPU. No size is read back, so the host never waits."""

import torch
from torch import Tensor

from sparsetrain.kernels.buckets import Buckets, empty_buckets
from sparsetrain.kernels.ffn_entries import Kept, entries_backward, entries_forward
from sparsetrain.kernels.tiling import GROUP, TILE, tile_count
from sparsetrain.kernels.transpose import transpose
from sparsetrain.kernels.twell_gate import twell_gate
from sparsetrain.kernels.union_products import union_columns, union_rows, union_sample
from sparsetrain.kernels.unions import Unions, build_unions, empty_unions, rank_neurons
from sparsetrain.ops.ffn.block import Block, kept_capacity


def empty_saved(x: Tensor, block: Block) -> list[Tensor]:
    tokens, neurons = x.shape[0], block.gate.shape[0]
    tiles_m, tiles_n, capacity = tile_count(tokens), tile_count(neurons), kept_capacity(tokens, neurons)
    kept = Kept(
        places=x.new_empty(capacity, dtype=torch.int16),
        values=x.new_empty(capacity, 1 if block.up is None else 2),
        spans=x.new_empty(tiles_m * tiles_n, 2, dtype=torch.int64),
        used=x.new_zeros(1, dtype=torch.int64),
        spilled=x.new_zeros(1, dtype=torch.int32),
        ranks=x.new_empty(neurons, dtype=torch.int32),
        group_flags=x.new_zeros((neurons + GROUP.value - 1) // GROUP.value, tiles_m * TILE.value, dtype=torch.uint8),
    )
    return [torch.empty_like(kept.ranks), *empty_unions(x, tiles_m, tiles_n * TILE.value), *kept]


def _unpack(saved: list[Tensor]) -> tuple[Tensor, Unions, Kept]:
    """Return the neurons by falling count, the token tiles' unions and the entries."""
    return saved[0], Unions(*saved[1:4]), Kept(*saved[4:])


def forward(x: Tensor, block: Block, counted: Tensor | None, saved: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    firing = x.new_zeros(len(block.gate), dtype=torch.int32)
    packed = twell_gate(x, block.gate.to(x.dtype), block.gate_bias, firing=firing, counted=counted)
    unions = kept = None
    if saved:
        order, unions, kept = _unpack(saved)
        rank_neurons(firing, kept.ranks, order)
    unions = build_unions(packed.fired, unions)
    up = None if block.up is None else union_sample(x, block.up.to(x.dtype), block.up_bias, unions)
    hidden, l1 = entries_forward(packed, unions, up, counted, kept, x.dtype)
    del packed, up
    return union_rows(hidden, unions, [transpose(block.down, x.dtype)], block.down_bias, len(x)), l1, firing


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
    inward = [weight.to(x.dtype) for weight in (block.gate, block.up) if weight is not None]
    # These two launches do nothing unless the forward pass ran out of room.
    packed = twell_gate(x, inward[0], block.gate_bias, last_tiles=kept.spilled)
    up = None if block.up is None else union_sample(x, inward[1], block.up_bias, unions, kept.spilled)

    d_hidden = union_sample(dy, transpose(block.down, x.dtype), None, unions)
    by_token = empty_buckets(unions, TILE.value, len(inward)) if for_input else None
    groups = build_unions(kept.group_flags) if for_block else None
    by_neuron = empty_buckets(groups, GROUP.value, len(inward) + 1) if groups else None
    entries_backward(packed, unions, up, counted, kept, d_hidden, d_l1, by_token, by_neuron, groups)
    del packed, up, d_hidden

    dx = None if by_token is None else union_rows(by_token, unions, inward, None, len(x))
    del by_token
    if groups is None or by_neuron is None:
        return dx, None
    return dx, _block_gradients(x, block, dy, by_neuron, groups, order)


def _block_gradients(x: Tensor, block: Block, dy: Tensor, by_neuron: Buckets, groups: Unions, order: Tensor) -> Block:
    weights = [weight for weight in block[:3] if weight is not None]
    dtype = x.dtype if all(weight.dtype == x.dtype for weight in weights) else torch.float32
    *inward, d_down = union_columns(by_neuron, groups, order, x, dy, len(weights), dtype)
    d_gate, d_up = inward[0].to(block.gate.dtype), None if block.up is None else inward[1].to(block.up.dtype)
    d_biases: list[Tensor | None] = [None] * 3
    if block.gate_bias is not None or block.up_bias is not None:
        ones = x.new_ones(len(x), 8)
        for at, sums in enumerate(
            union_columns(by_neuron, groups, order, ones, ones, len(weights), torch.float32)[:-1]
        ):
            d_biases[at] = None if (bias := block[3 + at]) is None else sums[:, 0].to(bias.dtype).contiguous()
    if block.down_bias is not None:
        d_biases[2] = dy.sum(0, dtype=torch.float32).to(block.down_bias.dtype)
    return Block(d_gate, d_up, transpose(d_down, block.down.dtype), *d_biases)
