"""The indices of Hopper's sparse block, and its work on single non-zeros: orders.cu, unions.cu and ffn_entries.cu.

Tokens are sorted so that a tile's fire alike. A token's place in that order is its *seat*, and a neuron's place in
its own order its *rank*. Unions and buckets are those of unions.py and buckets.py, over seats and ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.formats.twell import TILE
from sparsetrain.kernels import cuda
from sparsetrain.kernels.tiling import sm_count, tile_count

MOST_NEURONS = 2**16
_GROUP = _MEMBERS = 64
_WINDOW = 2**14  # that one block orders, or searches for a group's members
_ENTRY_BLOCKS = 8  # on a multiprocessor


class Gated(NamedTuple):
    """TwELL, as layouts.cuh lays it out."""

    words: Tensor
    """[tokens, TILE / 4, cells, 4], int32: neuron << 16 | value. Unused slots are never touched."""
    counts: Tensor
    """[tokens, cells], uint8. Cells are padded to a multiple of 8."""


class Unions(NamedTuple):
    """Of the tiles of seats, or of the groups of ranks."""

    order: Tensor
    """int32: the token in each seat, or the neuron of each rank."""
    members: Tensor
    """[owners, capacity], int32: neurons or tokens, and then zeros up to a whole bucket."""
    lengths: Tensor
    """[owners], int32."""
    sizes: Tensor
    """The entries in each bucket, and a spare zero at the end. int32."""


class Work(NamedTuple):
    spans: Tensor
    """[2, most spans], int32: lists of `Span`s over all tiles, and over those whose entries were not kept."""
    tallies: Tensor
    """`Tallies`, as four float64."""


class Kept(NamedTuple):
    """What the forward pass keeps for backward, beside the tiles' unions."""

    member_ranks: Tensor
    """[tiles, capacity], int16."""
    starts: Tensor
    """For each bucket, int64: where its entries are kept, or -1 if its tile did not fit."""
    group_counts: Tensor
    """[groups, seats], uint8: how many of a group's neurons fired."""
    entries: Tensor
    """[room], int32: g << 16 | place."""
    up: Tensor
    """[room]: u. Empty without a gate."""
    neuron_order: Tensor
    """[neurons], int32."""


def _integers(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def empty_gated(x: Tensor, neurons: int) -> Gated:
    cells = -(-tile_count(neurons) // 8) * 8
    return Gated(
        _integers(x, len(x), TILE // 4, cells, 4), x.new_empty(len(x), cells, dtype=torch.uint8)
    )


def _empty_unions(order: Tensor, owners: int, capacity: int) -> Unions:
    shapes = (owners, capacity), (owners,), (owners * capacity // _MEMBERS + 1,)
    return Unions(order, *(_integers(order, *shape) for shape in shapes))


def empty_tiles(x: Tensor, neurons: int) -> tuple[Unions, Work]:
    tiles, cells = tile_count(x.shape[0]), tile_count(neurons)
    work = Work(_integers(x, 2, tiles * ((cells + 1) // 2)), x.new_empty(4, dtype=torch.float64))
    return _empty_unions(_integers(x, x.shape[0]), tiles, cells * TILE), work


def empty_kept(x: Tensor, neurons: int, room: int, gated: bool) -> Kept:
    tiles, capacity = tile_count(x.shape[0]), tile_count(neurons) * TILE
    return Kept(
        member_ranks=x.new_empty(tiles, capacity, dtype=torch.int16),
        starts=x.new_empty(tiles * capacity // _MEMBERS, dtype=torch.int64),
        group_counts=x.new_empty((neurons + _GROUP - 1) // _GROUP, tiles * TILE, dtype=torch.uint8),
        entries=_integers(x, room),
        up=x.new_empty(room if gated else 0),
        neuron_order=_integers(x, neurons),
    )


def token_unions(
    x: Tensor,
    gated: Gated,
    firing: Tensor,
    peaks: Tensor,
    tiles: Unions,
    work: Work,
    kept: Kept | None,
) -> Tensor:
    """Order the tokens and fill `tiles` and `work`. Returns the buckets' entries, with g as their value.

    `peaks` is scratch that starts as zeros, shaped like `firing`.
    """
    tokens, neurons, (count, capacity) = len(x), len(firing), tiles.members.shape
    keys, ranks = x.new_empty(tokens), x.new_empty(neurons) if kept else None
    cuda.launch(
        "orders.order_keys",
        x,
        grid=count,
        shared_bytes=3 * capacity,
        arguments={
            "words": gated.words,
            "counts": gated.counts,
            "firing": firing,
            "keys": keys,
            "peaks": peaks if kept else None,
            "tallies": work.tallies,
            "tokens": tokens,
            "neurons": neurons,
        },
    )
    groups = len(kept.group_counts) if kept else 0
    cuda.launch(
        "orders.order_parts",
        x,
        grid=count + groups,
        shared_bytes=6 * _WINDOW,
        arguments={
            "keys": keys,
            "firing": firing,
            "peaks": peaks,
            "token_order": tiles.order,
            "neuron_order": kept.neuron_order if kept else None,
            "ranks": ranks,
            "tokens": tokens,
            "neurons": neurons,
        },
    )
    entries = _integers(x, count, capacity, TILE)
    cuda.launch(
        "unions.token_unions",
        x,
        grid=count,
        arguments={
            "words": gated.words,
            "counts": gated.counts,
            "entries": entries,
            "ranks": ranks,
            "order": tiles.order,
            "members": tiles.members,
            "lengths": tiles.lengths,
            "sizes": tiles.sizes,
            "spans": work.spans,
            "tallies": work.tallies,
            "member_ranks": kept.member_ranks if kept else None,
            "starts": kept.starts if kept else None,
            "group_counts": kept.group_counts if kept else None,
            "tokens": tokens,
            "neurons": neurons,
            "room": len(kept.entries) if kept else 0,
        },
    )
    return entries


def neuron_unions(x: Tensor, tiles: Unions, kept: Kept) -> tuple[Unions, Tensor]:
    """Return the groups' unions, and the cursors with which `entries_backward` fills their buckets."""
    count, seats = kept.group_counts.shape
    groups, cursors = (
        _empty_unions(kept.neuron_order, count, seats),
        x.new_empty(count, seats, dtype=torch.int64),
    )
    cuda.launch(
        "unions.neuron_unions",
        x,
        grid=count,
        shared_bytes=6 * _WINDOW,
        arguments={
            "group_counts": kept.group_counts,
            "order": tiles.order,
            "members": groups.members,
            "lengths": groups.lengths,
            "sizes": groups.sizes,
            "cursors": cursors,
            "seats": seats,
        },
    )
    return groups, cursors


def _entries_grid(x: Tensor, tiles: Unions) -> int:
    return min(2 * len(tiles.sizes), _ENTRY_BLOCKS * sm_count(x.device))


def entries_forward(
    x: Tensor,
    entries: Tensor,
    up: Tensor | None,
    counted: Tensor | None,
    tiles: Unions,
    work: Work,
    kept: Kept | None,
) -> Tensor:
    """Turn the entries' g into h = g ⊙ u, and fill the rest of `kept`. Returns Σ|h| over the counted tokens."""
    cuda.launch(
        "ffn_entries.entries_forward",
        x,
        grid=_entries_grid(x, tiles),
        defines={"GATED": int(up is not None)},
        arguments={
            "entries": entries,
            "up": up,
            "counted": counted,
            "order": tiles.order,
            "sizes": tiles.sizes,
            "spans": work.spans,
            "tallies": work.tallies,
            "member_ranks": kept.member_ranks if kept else None,
            "starts": kept.starts if kept else None,
            "group_counts": kept.group_counts if kept else None,
            "kept": kept.entries if kept else None,
            "kept_up": kept.up if kept else None,
            "seats": len(tiles.lengths) * TILE,
            "capacity": tiles.members.shape[1],
        },
    )
    return work.tallies[0].float()


def entries_backward(
    x: Tensor,
    samples: list[Tensor | None],
    d_l1: Tensor,
    counted: Tensor | None,
    tiles: Unions,
    work: Work,
    kept: Kept,
    for_input: bool,
    cursors: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the entries of the tiles' buckets, if `for_input`, and those of the groups', given `cursors`.

    `samples` are the products with gate, up and down. The first two need only hold the tiles that were not kept.
    """
    gated = samples[1] is not None
    by_token = _integers(x, *tiles.members.shape, TILE, 1 + gated) if for_input else None
    by_neuron = None if cursors is None else cursors.new_empty(*cursors.shape, _GROUP)
    gate, up, d_hidden = samples
    cuda.launch(
        "ffn_entries.entries_backward",
        x,
        grid=_entries_grid(x, tiles),
        defines={"GATED": int(gated)},
        arguments={
            "by_token": by_token,
            "by_neuron": by_neuron,
            "cursors": cursors,
            "gate": gate,
            "up": up,
            "d_hidden": d_hidden,
            "d_l1": d_l1,
            "counted": counted,
            "order": tiles.order,
            "lengths": tiles.lengths,
            "sizes": tiles.sizes,
            "spans": work.spans,
            "tallies": work.tallies,
            "member_ranks": kept.member_ranks,
            "starts": kept.starts,
            "kept": kept.entries,
            "kept_up": kept.up,
            "tokens": len(x),
            "capacity": tiles.members.shape[1],
        },
    )
    return by_token, by_neuron
