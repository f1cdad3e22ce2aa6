"""The sparse FFN's work on single non-zeros, between its products.

A program takes one *cell*: a tile of tokens by a tile of neurons. It reads what the products before it left
at the cell's non-zeros, and drops entries into the buckets of the products after it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.ffn.buckets import Buckets, drop, empty_buckets
from sparsetrain.kernels.ffn.twell_gate import Packed
from sparsetrain.kernels.ffn.unions import Unions
from sparsetrain.kernels.tiling import GROUP, TILE


class Kept(NamedTuple):
    """What the forward pass keeps of its non-zeros. Token tiles that do not fit are recomputed."""

    places: Tensor
    """[capacity], int16: token × TILE + neuron, both within the cell."""
    values: Tensor
    """[capacity, 1 or 2]: g, and u if the block is gated."""
    spans: Tensor
    """[cells, 2], int64: where each cell's entries start, and how many they are."""
    used: Tensor
    """[1], int64: entries asked for so far. Starts at zero."""
    spilled: Tensor
    """[1], int32: how many token tiles, from the end, must be recomputed. Starts at zero."""
    ranks: Tensor
    """[neurons], int32: each neuron's place by falling firing count."""
    group_flags: Tensor
    """[neuron groups, padded tokens], uint8: whether a group fired on a token. Starts at zero."""


@triton.jit
def _read_slots(
    words: tl.tensor, slot: tl.tensor, live: tl.tensor, padded: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the columns and the values in a slot of TwELL."""
    word = tl.load(words + tl.cast(slot, tl.int64) * padded, live, 0)
    return word >> 16, word.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def entries_forward_kernel(
    words: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    up: tl.tensor,
    counted: tl.tensor,
    hidden: tl.tensor,
    hidden_sizes: tl.tensor,
    l1: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    used: tl.tensor,
    spilled: tl.tensor,
    ranks: tl.tensor,
    group_flags: tl.tensor,
    capacity: tl.tensor,
    padded: tl.tensor,
    TILES_N: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    PAIR: tl.constexpr = 1 if up is None else 2
    cell = tl.program_id(0).to(tl.int64)
    tile_m, tile_n = cell // TILES_N, cell % TILES_N
    t = tl.arange(0, TILE)
    token = tile_m * TILE + t
    count = tl.load(counts + tile_n * padded + token).to(tl.int32)
    if places is not None:
        size = tl.sum(count).to(tl.int64)
        start = tl.atomic_add(used, size, sem="relaxed")
        fits = start + size <= capacity
        tl.atomic_max(spilled, (padded // TILE - tile_m).to(tl.int32), ~fits, sem="relaxed")
        tl.store(spans + 2 * cell, start)
        tl.store(spans + 2 * cell + 1, size)
        first, kept = start + tl.cumsum(count, 0) - count, tl.where(fits, count, 0)

    total = tl.zeros((TILE,), tl.float32)
    for slot in range(tl.max(count)):
        live = slot < count
        column, g = _read_slots(words + tile_n * TILE * padded + token, slot, live, padded, DTYPE)
        position = tl.load(positions + cell * TILE + column, live, 0)
        h = g.to(tl.float32)
        if up is not None:
            u = tl.load(up + token * (TILES_N * TILE) + position, live, 0)
            h *= u.to(tl.float32)
        drop(
            hidden,
            hidden_sizes,
            tile_m * (TILES_N * TILE) + position,
            t,
            (h.to(DTYPE),),
            live,
            TILE,
        )
        total += tl.abs(h)
        if places is not None:
            group = tl.load(ranks + tile_n * TILE + column, live, 0) // GROUP
            tl.store(group_flags + group.to(tl.int64) * padded + token, 1, live)
            tl.store(places + first + slot, t * TILE + column, slot < kept)
            tl.store(values + (first + slot) * PAIR, g, slot < kept)
            if up is not None:
                tl.store(values + (first + slot) * PAIR + 1, u, slot < kept)
    if counted is not None:
        total = tl.where(tl.load(counted + token, count > 0, 0), total, 0)
    tl.store(l1 + cell, tl.sum(total))


def entries_forward(
    packed: Packed,
    unions: Unions,
    up: Tensor | None,
    counted: Tensor | None,
    kept: Kept | None,
    dtype: torch.dtype,
) -> tuple[Buckets, Tensor]:
    """Return h = g ⊙ u, and Σ|h| over the counted tokens. Fills `kept`, given its ranks."""
    (tiles_n, padded), hidden = packed.counts.shape, empty_buckets(unions, TILE.value, 1)
    l1 = packed.words.new_empty(len(unions.lengths) * tiles_n, dtype=torch.float32)
    entries_forward_kernel[(len(l1),)](
        packed.words, packed.counts, unions.positions, up, counted, *hidden, l1,
        *(kept or [None] * len(Kept._fields)), len(kept.places) if kept else 0, padded, tiles_n,
        tl.bfloat16 if dtype == torch.bfloat16 else tl.float16,
    )  # fmt: skip
    return hidden, l1.sum()


@triton.jit
def _scatter_gradients(
    g: tl.tensor,
    u: tl.tensor,
    position: tl.tensor,
    token: tl.tensor,
    rank: tl.tensor,
    live: tl.tensor,
    d_hidden: tl.tensor,
    d_l1: tl.tensor,
    counted: tl.tensor,
    by_token: tl.tensor,
    token_sizes: tl.tensor,
    by_neuron: tl.tensor,
    neuron_sizes: tl.tensor,
    group_positions: tl.tensor,
    padded: tl.tensor,
    CAPACITY: tl.constexpr,
) -> None:
    """Differentiate some entries, each at `position` in its token tile's union. `u` is None if not gated."""
    dtype: tl.constexpr = g.dtype
    dh = tl.load(d_hidden + token * CAPACITY + position, live, 0).to(tl.float32)
    pull = tl.load(d_l1)
    if counted is not None:
        pull = tl.where(tl.load(counted + token, live, 0), pull, 0)
    if u is None:
        h, inward = g, ((dh + pull).to(dtype),)
    else:
        g, u = g.to(tl.float32), u.to(tl.float32)
        dh += tl.where(u > 0, pull, tl.where(u < 0, -pull, 0))
        h, inward = (g * u).to(dtype), ((dh * u).to(dtype), (dh * g).to(dtype))  # type: ignore[assignment]
    if by_neuron is not None:
        start = (rank // GROUP).to(tl.int64) * padded
        member = start + tl.load(group_positions + start + token, live, 0)
    if by_token is not None:
        drop(
            by_token,
            token_sizes,
            token // TILE * CAPACITY + position,
            token % TILE,
            inward,
            live,
            TILE,
        )
    if by_neuron is not None:
        drop(by_neuron, neuron_sizes, member, rank % GROUP, inward + (h,), live, GROUP)  # noqa: RUF005


@triton.jit
def entries_backward_kernel(
    words: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    up: tl.tensor,
    counted: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    spilled: tl.tensor,
    ranks: tl.tensor,
    d_hidden: tl.tensor,
    d_l1: tl.tensor,
    by_token: tl.tensor,
    token_sizes: tl.tensor,
    by_neuron: tl.tensor,
    neuron_sizes: tl.tensor,
    group_positions: tl.tensor,
    padded: tl.tensor,
    TILES_N: tl.constexpr,
) -> None:
    PAIR: tl.constexpr = 1 if up is None else 2
    cell = tl.program_id(0).to(tl.int64)
    tile_m, tile_n = cell // TILES_N, cell % TILES_N
    CAPACITY: tl.constexpr = TILES_N * TILE
    positions += cell * TILE
    ranks += tile_n * TILE

    if tile_m + tl.load(spilled) < padded // TILE:
        start, size = tl.load(spans + 2 * cell), tl.load(spans + 2 * cell + 1).to(tl.int32)
        for base in range(0, size, TILE):
            entry = start + base + tl.arange(0, TILE)
            live = entry < start + size
            place = tl.load(places + entry, live, 0).to(tl.int32)
            _scatter_gradients(
                tl.load(values + entry * PAIR, live, 0),
                None if up is None else tl.load(values + entry * PAIR + 1, live, 0),
                tl.load(positions + place % TILE, live, 0),
                tile_m * TILE + place // TILE,
                tl.load(ranks + place % TILE, live, 0),
                live, d_hidden, d_l1, counted, by_token, token_sizes, by_neuron, neuron_sizes, group_positions, padded,
                CAPACITY,
            )  # fmt: skip
    else:
        token = tile_m * TILE + tl.arange(0, TILE)
        count = tl.load(counts + tile_n * padded + token).to(tl.int32)
        for slot in range(tl.max(count)):
            live = slot < count
            column, g = _read_slots(
                words + tile_n * TILE * padded + token, slot, live, padded, values.dtype.element_ty
            )
            position = tl.load(positions + column, live, 0)
            _scatter_gradients(
                g,
                None if up is None else tl.load(up + token * CAPACITY + position, live, 0),
                position,
                token,
                tl.load(ranks + column, live, 0),
                live, d_hidden, d_l1, counted, by_token, token_sizes, by_neuron, neuron_sizes, group_positions, padded,
                CAPACITY,
            )  # fmt: skip


def entries_backward(
    packed: Packed,
    unions: Unions,
    up: Tensor | None,
    counted: Tensor | None,
    kept: Kept,
    d_hidden: Tensor,
    d_l1: Tensor,
    by_token: Buckets | None,
    by_neuron: Buckets | None,
    groups: Unions | None,
) -> None:
    """Scatter every entry's gradients. `packed` and `up` need only hold the spilled token tiles.

    `by_token` gets dg and du, for the input gradient. `by_neuron` gets those and h, for the weight gradients.
    """
    tiles_n, padded = packed.counts.shape
    entries_backward_kernel[(len(kept.spans),)](
        packed.words, packed.counts, unions.positions, up, counted,
        kept.places, kept.values, kept.spans, kept.spilled, kept.ranks,
        d_hidden, d_l1, *(by_token or (None, None)), *(by_neuron or (None, None)),
        groups.positions if groups else None, padded, tiles_n,
    )  # fmt: skip
