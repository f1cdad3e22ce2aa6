"""The sparse block in Hopper's own kernels. No size is read back, so the host never waits."""

from functools import partial

import torch
from torch import Tensor

from sparsetrain.kernels.ffn import hopper_indices as indices
from sparsetrain.kernels.ffn.hopper_indices import Kept, Unions, Work
from sparsetrain.kernels.ffn.hopper_products import (
    twell_gate,
    union_columns,
    union_rows,
    union_sample,
)
from sparsetrain.ops.ffn.block import Block, kept_capacity
from sparsetrain.ops.ffn.weights import block_gradients, down_by_neuron, inward_weights


def unsupported_reason(hidden: int, neurons: int) -> str | None:
    """Say why these kernels do not take such a block, or return None if they do."""
    if hidden % 8:
        return "the hidden size is no multiple of 8"
    return (
        f"the block has over {indices.MOST_NEURONS} neurons"
        if neurons > indices.MOST_NEURONS
        else None
    )


def empty_saved(x: Tensor, block: Block) -> list[Tensor]:
    neurons = block.gate.shape[0]
    tiles, work = indices.empty_tiles(x, neurons)
    return [
        *tiles,
        *work,
        *indices.empty_kept(x, neurons, kept_capacity(x.shape[0], neurons), block.up is not None),
    ]


def _unpack(saved: list[Tensor]) -> tuple[Unions, Work, Kept]:
    return Unions(*saved[:4]), Work(*saved[4:6]), Kept(*saved[6:])


def _aligned(matrix: Tensor) -> Tensor:
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def forward(
    x: Tensor, block: Block, counted: Tensor | None, saved: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    x, inward = _aligned(x), [*map(_aligned, inward_weights(block, x.dtype))]
    firing, peaks = x.new_zeros(2, len(block.gate), dtype=torch.int32)
    gated = twell_gate(x, inward[0], block.gate_bias, firing, counted)
    tiles, work, kept = (
        _unpack(saved) if saved else (*indices.empty_tiles(x, len(block.gate)), None)
    )
    entries = indices.token_unions(x, gated, firing, peaks, tiles, work, kept)
    del gated
    up = (
        None
        if block.up is None
        else union_sample(x, inward[1], block.up_bias, tiles, work, spilled=False)
    )
    l1 = indices.entries_forward(x, entries, up, counted, tiles, work, kept)
    del up
    return (
        union_rows(entries, tiles, [_aligned(down_by_neuron(block, x.dtype))], block.down_bias),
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
    x, dy, inward = _aligned(x), _aligned(dy), [*map(_aligned, inward_weights(block, x.dtype))]
    tiles, work, kept = _unpack(saved)
    samples = [
        # These two launches do nothing unless the forward pass ran out of room.
        union_sample(x, inward[0], block.gate_bias, tiles, work, spilled=True),
        None
        if block.up is None
        else union_sample(x, inward[1], block.up_bias, tiles, work, spilled=True),
        union_sample(
            dy, _aligned(down_by_neuron(block, x.dtype)), None, tiles, work, spilled=False
        ),
    ]
    groups, cursors = indices.neuron_unions(x, tiles, kept) if for_block else (None, None)
    of_tiles, of_groups = indices.entries_backward(
        x, samples, d_l1, counted, tiles, work, kept, for_input, cursors
    )
    del samples

    dx = None if of_tiles is None else union_rows(of_tiles, tiles, inward, None)
    del of_tiles, inward
    if groups is None or of_groups is None:
        return dx, None
    return dx, block_gradients(x, block, dy, partial(union_columns, of_groups, groups))
