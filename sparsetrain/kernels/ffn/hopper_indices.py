"""The index structures of the sparse FFN on Hopper, and the launchers of the kernels around them.

csrc/orders.cu sorts the tokens and the neurons so that neighbours fire alike, csrc/unions.cu builds
the unions and their buckets, and csrc/ffn_entries.cu does the elementwise work on the non-zeros.
The GEMMs are in hopper_gemms.py, and csrc/layouts.cuh defines the terms that all of them use.

Everything is allocated for the worst case, and what is not used is never touched. No size is read
back, so there is no host sync. In the shapes below, `capacity` is the neurons and `sorted rows` is
the tokens, each rounded up to a multiple of 128. Most functions take x [tokens, hidden] only for
its device, its dtype and its length.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.formats.twell import TILE
from sparsetrain.kernels import cuda
from sparsetrain.kernels.tiling import sm_count, tile_count

MAX_NEURONS = 2**16
"""The kernels store a neuron's index in 16 bits."""

# These must agree with the CUDA sources.
_GROUP = 64  # layouts.cuh
_BUCKET_WIDTH = 64  # layouts.cuh
_THREADS_PER_TOKEN = 8  # layouts.cuh
_WINDOW = 2**14  # WINDOW of orders.cu, and CHUNK of unions.cu

_ENTRY_BLOCKS_PER_SM = 8


class HopperTwell(NamedTuple):
    """The gate's activations in TwELL, laid out as `Twell` in layouts.cuh."""

    words: Tensor
    """[tokens, TILE / 4, TwELL tiles, 4], int32: neuron << 16 | value."""
    counts: Tensor
    """[tokens, TwELL tiles], uint8: the slots in use. The tiles are padded to a multiple of 8."""


class HopperUnions(NamedTuple):
    """The unions of all token tiles, or of all neuron groups. Either is called a tile here."""

    order: Tensor
    """[tokens] or [neurons], int32: the token or the neuron at each sorted position."""
    indices: Tensor
    """[tiles, capacity] or [groups, sorted rows], int32: each union, zero-padded to a bucket."""
    lengths: Tensor
    """[tiles], int32: the length of each union."""
    bucket_sizes: Tensor
    """[buckets + 1], int32: the entries in each bucket, and then the SpMM's job counter."""


class HopperWorkspace(NamedTuple):
    """The job lists and counters that the kernels of one FFN call share, forward and backward."""

    spans: Tensor
    """[2, most spans], int32: the `BucketSpan`s of all token tiles, and of the recomputed ones."""
    counters: Tensor
    """[4], float64: the bytes of an `FfnCounters`, whose first field is Σ|h|."""


class HopperSaved(NamedTuple):
    """What forward saves for backward, besides the token tiles' unions and the workspace."""

    union_sorted_neurons: Tensor
    """[tiles, capacity], int16: the sorted position of each neuron in the token tiles' unions."""
    starts: Tensor
    """[buckets], int64: where each bucket starts in `entries`, or -1 if its tile did not fit."""
    group_counts: Tensor
    """[groups, sorted rows], uint8: how many of a group's neurons fired on each token."""
    entries: Tensor
    """[saved capacity], int32: g << 16 | coordinate."""
    up: Tensor
    """[saved capacity]: each entry's u. It is empty if the FFN is not gated."""
    neuron_order: Tensor
    """[neurons], int32: the neuron at each sorted position."""


def _empty_int32(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def empty_twell(x: Tensor, neurons: int) -> HopperTwell:
    """Allocate the output of the gate GEMM."""
    twell_tiles = round_up(tile_count(neurons), _THREADS_PER_TOKEN)
    return HopperTwell(
        words=_empty_int32(x, len(x), TILE // 4, twell_tiles, 4),
        counts=x.new_empty(len(x), twell_tiles, dtype=torch.uint8),
    )


def _empty_unions(order: Tensor, tiles: int, capacity: int) -> HopperUnions:
    return HopperUnions(
        order=order,
        indices=_empty_int32(order, tiles, capacity),
        lengths=_empty_int32(order, tiles),
        bucket_sizes=_empty_int32(order, tiles * capacity // _BUCKET_WIDTH + 1),
    )


# The next three also run on fake tensors under torch.compile, where `len` would fix a dynamic size.
def empty_token_unions(x: Tensor, neurons: int) -> HopperUnions:
    """Allocate the unions of the token tiles."""
    tokens = x.shape[0]
    return _empty_unions(_empty_int32(x, tokens), tile_count(tokens), tile_count(neurons) * TILE)


def empty_workspace(x: Tensor, neurons: int) -> HopperWorkspace:
    """Allocate the job lists and the counters."""
    spans_per_tile = ceil_div(tile_count(neurons), 2)  # A span covers up to 2 × TILE neurons.
    return HopperWorkspace(
        spans=_empty_int32(x, 2, tile_count(x.shape[0]) * spans_per_tile),
        counters=x.new_empty(4, dtype=torch.float64),
    )


def empty_saved(x: Tensor, neurons: int, saved_capacity: int, gated: bool) -> HopperSaved:
    """Allocate what forward saves, with room for `saved_capacity` non-zeros."""
    tiles = tile_count(x.shape[0])
    capacity = tile_count(neurons) * TILE
    return HopperSaved(
        union_sorted_neurons=x.new_empty(tiles, capacity, dtype=torch.int16),
        starts=x.new_empty(tiles * capacity // _BUCKET_WIDTH, dtype=torch.int64),
        group_counts=x.new_empty(ceil_div(neurons, _GROUP), tiles * TILE, dtype=torch.uint8),
        entries=_empty_int32(x, saved_capacity),
        up=x.new_empty(saved_capacity if gated else 0),
        neuron_order=_empty_int32(x, neurons),
    )


def sort_tokens_and_neurons(
    x: Tensor,
    twell: HopperTwell,
    firing: Tensor,
    peaks: Tensor,
    unions: HopperUnions,
    workspace: HopperWorkspace,
    saved: HopperSaved | None,
) -> Tensor | None:
    """Fill `unions.order` and, given `saved`, `saved.neuron_order`. Also zero the counters.

    Args:
        x: [tokens, hidden].
        twell: The gate's activations.
        firing: [neurons], int32: how often each neuron fired.
        peaks: [neurons], int32: scratch, which must be zero.
        unions: The token tiles' unions.
        workspace: The job lists and counters of this call.
        saved: What backward will need, or None if there will be no backward.

    Returns:
        The sorted position of each neuron, as [neurons] 16-bit integers, or None without `saved`.
    """
    tokens = len(x)
    neurons = len(firing)
    tiles, capacity = unions.indices.shape
    # Both hold 16-bit integers, for which x's dtype has the right size.
    token_keys = x.new_empty(tokens)
    sorted_neurons = x.new_empty(neurons) if saved else None
    cuda.launch(
        "orders.order_keys",
        x,
        grid=tiles,
        shared_bytes=3 * capacity,
        arguments={
            "words": twell.words,
            "counts": twell.counts,
            "firing": firing,
            "token_keys": token_keys,
            "peaks": peaks if saved else None,
            "counters": workspace.counters,
            "tokens": tokens,
            "neurons": neurons,
        },
    )
    groups = len(saved.group_counts) if saved else 0
    cuda.launch(
        "orders.order_parts",
        x,
        grid=tiles + groups,
        shared_bytes=6 * _WINDOW,
        arguments={
            "token_keys": token_keys,
            "firing": firing,
            "peaks": peaks,
            "token_order": unions.order,
            "neuron_order": saved.neuron_order if saved else None,
            "sorted_neurons": sorted_neurons,
            "tokens": tokens,
            "neurons": neurons,
        },
    )
    return sorted_neurons


def build_token_unions(
    x: Tensor,
    twell: HopperTwell,
    neurons: int,
    sorted_neurons: Tensor | None,
    unions: HopperUnions,
    workspace: HopperWorkspace,
    saved: HopperSaved | None,
) -> Tensor:
    """Fill the rest of `unions` and the job lists, and reserve each tile's room in `saved`.

    `sorted_neurons` is the result of `sort_tokens_and_neurons`, which must have run before.

    Returns:
        The entries of the token tiles' buckets, with g as their value: int32, with room for
        [tiles, capacity, TILE] of them.
    """
    tiles, capacity = unions.indices.shape
    entries = _empty_int32(x, tiles, capacity, TILE)
    cuda.launch(
        "unions.token_unions",
        x,
        grid=tiles,
        arguments={
            "words": twell.words,
            "counts": twell.counts,
            "entries": entries,
            "sorted_neurons": sorted_neurons,
            "token_order": unions.order,
            "union_indices": unions.indices,
            "union_lengths": unions.lengths,
            "bucket_sizes": unions.bucket_sizes,
            "spans": workspace.spans,
            "counters": workspace.counters,
            "union_sorted_neurons": saved.union_sorted_neurons if saved else None,
            "saved_starts": saved.starts if saved else None,
            "group_counts": saved.group_counts if saved else None,
            "tokens": len(x),
            "neurons": neurons,
            "saved_capacity": len(saved.entries) if saved else 0,
        },
    )
    return entries


def build_neuron_unions(
    x: Tensor, token_unions: HopperUnions, saved: HopperSaved
) -> tuple[HopperUnions, Tensor]:
    """Return the neuron groups' unions, and the cursors through which their buckets are filled.

    The cursors are [groups, sorted rows], int64, and are meant for `entries_backward`.
    """
    groups, sorted_rows = saved.group_counts.shape
    unions = _empty_unions(saved.neuron_order, groups, sorted_rows)
    cursors = x.new_empty(groups, sorted_rows, dtype=torch.int64)
    cuda.launch(
        "unions.neuron_unions",
        x,
        grid=groups,
        shared_bytes=6 * _WINDOW,
        arguments={
            "group_counts": saved.group_counts,
            "token_order": token_unions.order,
            "union_indices": unions.indices,
            "union_lengths": unions.lengths,
            "bucket_sizes": unions.bucket_sizes,
            "cursors": cursors,
            "sorted_rows": sorted_rows,
        },
    )
    return unions, cursors


def _entries_grid(x: Tensor, unions: HopperUnions) -> int:
    """Return the grid of the persistent kernels in ffn_entries.cu.

    Those count four jobs for each span, which is at most two for each bucket that a tile can have.
    """
    return min(2 * len(unions.bucket_sizes), _ENTRY_BLOCKS_PER_SM * sm_count(x.device))


def entries_forward(
    x: Tensor,
    entries: Tensor,
    up: Tensor | None,
    token_mask: Tensor | None,
    unions: HopperUnions,
    workspace: HopperWorkspace,
    saved: HopperSaved | None,
    squared: bool,
) -> Tensor:
    """Replace each entry's g by h = g ⊙ u, fill the rest of `saved`, and return Σ|h| in fp32.

    Args:
        x: [tokens, hidden].
        entries: The result of `build_token_unions`, which is changed in place.
        up: [sorted rows, capacity]: u from `union_sample`, or None if the FFN is not gated.
        token_mask: [tokens], bool: the tokens that count in Σ|h|, or None for all.
        unions: The token tiles' unions.
        workspace: The job lists and counters of this call.
        saved: What backward will need, or None if there will be no backward.
        squared: Whether the activation is squared ReLU, so that h = g² ⊙ u.
    """
    tiles, capacity = unions.indices.shape
    cuda.launch(
        "ffn_entries.entries_forward",
        x,
        grid=_entries_grid(x, unions),
        defines={"GATED": int(up is not None), "SQUARED": int(squared)},
        arguments={
            "entries": entries,
            "up": up,
            "token_mask": token_mask,
            "token_order": unions.order,
            "bucket_sizes": unions.bucket_sizes,
            "spans": workspace.spans,
            "counters": workspace.counters,
            "union_sorted_neurons": saved.union_sorted_neurons if saved else None,
            "saved_starts": saved.starts if saved else None,
            "group_counts": saved.group_counts if saved else None,
            "saved_entries": saved.entries if saved else None,
            "saved_up": saved.up if saved else None,
            "sorted_rows": tiles * TILE,
            "capacity": capacity,
        },
    )
    return workspace.counters[0].float()


def entries_backward(
    x: Tensor,
    *,
    gate: Tensor,
    up: Tensor | None,
    d_hidden: Tensor,
    d_l1: Tensor,
    token_mask: Tensor | None,
    unions: HopperUnions,
    workspace: HopperWorkspace,
    saved: HopperSaved,
    for_input: bool,
    cursors: Tensor | None,
    squared: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Compute dg and du for each non-zero, and write them into buckets for the SpMMs.

    Args:
        x: [tokens, hidden].
        gate: [sorted rows, capacity]: x gateᵀ from `union_sample`. Only the tiles that were not
            saved are read.
        up: u, in the same way, or None if the FFN is not gated.
        d_hidden: [sorted rows, capacity]: dy down from `union_sample`, for all tiles.
        d_l1: The gradient with respect to Σ|h|, as an fp32 scalar.
        token_mask: [tokens], bool: the tokens that count in Σ|h|, or None for all.
        unions: The token tiles' unions.
        workspace: The job lists and counters from forward.
        saved: What forward saved.
        for_input: Whether dx is wanted.
        cursors: From `build_neuron_unions`, or None if no weight gradient is wanted.
        squared: Whether the activation is squared ReLU.

    Returns:
        The entries of the token tiles' buckets, or None without `for_input`, and those of the
        neuron groups' buckets, or None without `cursors`.
    """
    gated = up is not None
    tiles, capacity = unions.indices.shape
    words_per_entry = 2 if gated else 1
    tile_entries = _empty_int32(x, tiles, capacity, TILE, words_per_entry) if for_input else None
    group_entries = None if cursors is None else cursors.new_empty(*cursors.shape, _GROUP)
    cuda.launch(
        "ffn_entries.entries_backward",
        x,
        grid=_entries_grid(x, unions),
        defines={"GATED": int(gated), "SQUARED": int(squared)},
        arguments={
            "tile_entries": tile_entries,
            "group_entries": group_entries,
            "cursors": cursors,
            "gate": gate,
            "up": up,
            "d_hidden": d_hidden,
            "d_l1": d_l1,
            "token_mask": token_mask,
            "token_order": unions.order,
            "union_lengths": unions.lengths,
            "bucket_sizes": unions.bucket_sizes,
            "spans": workspace.spans,
            "counters": workspace.counters,
            "union_sorted_neurons": saved.union_sorted_neurons,
            "saved_starts": saved.starts,
            "saved_entries": saved.entries,
            "saved_up": saved.up,
            "tokens": len(x),
            "capacity": capacity,
        },
    )
    return tile_entries, group_entries
