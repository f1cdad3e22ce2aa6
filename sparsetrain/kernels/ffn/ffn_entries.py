"""The sparse FFN's elementwise work on its non-zeros, which runs between its GEMMs.

With g = relu(x gateᵀ) and u = x upᵀ, the forward kernel computes h = g ⊙ u, and the backward kernel
computes the gradients dg and du. An FFN that is not gated has no u, and h = g. Under squared
ReLU, h has g² in the place of g. The square exists only in fp32, and g itself is what is saved.

In both kernels a program owns one *cell*: a tile of `TILE` tokens by a tile of `TILE` neurons. It
reads what the GEMMs before it left at the cell's non-zeros, and appends entries to the buckets that
the GEMMs after it read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.ffn.twell_gate import PackedGate
from sparsetrain.kernels.ffn.unions import BucketLists, UnionIndex, append_to_buckets, empty_buckets
from sparsetrain.kernels.tiling import GROUP, TILE


class SavedNonzeros(NamedTuple):
    """What the forward pass saves of its non-zeros. Token tiles that do not fit are recomputed."""

    coordinates: Tensor
    """[capacity], int16: token × TILE + neuron, both counted within the cell."""
    values: Tensor
    """[capacity, 1 or 2]: g, and u if the FFN is gated."""
    cell_ranges: Tensor
    """[cells, 2], int64: where each cell's entries start, and how many there are."""
    allocated: Tensor
    """[1], int64: how many entries the cells have asked room for so far. It starts at zero."""
    recomputed_tiles: Tensor
    """[1], int32: how many token tiles at the end backward must recompute. It starts at zero."""
    sorted_index: Tensor
    """[neurons], int32: each neuron's index when they are sorted by falling firing count."""
    group_fired: Tensor
    """[neuron groups, padded tokens], uint8: 1 where a group fired on a token. Starts at zero."""


@triton.jit
def _load_twell_slot(
    first_slot_ptrs: tl.tensor,
    slot: tl.tensor,
    mask: tl.tensor,
    padded_tokens: tl.tensor,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the column and the value that each token has in one slot of a TwELL tile."""
    word = tl.load(first_slot_ptrs + tl.cast(slot, tl.int64) * padded_tokens, mask, other=0)
    return word >> 16, word.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def entries_forward_kernel(
    words_ptr: tl.tensor,  # g: this and the next are fields of a `PackedGate`
    counts_ptr: tl.tensor,
    positions_ptr: tl.tensor,  # [token tiles, padded neurons]: neuron → position in the union
    u_ptr: tl.tensor,  # [padded tokens, position in the union], or None if the FFN is not gated
    token_mask_ptr: tl.tensor,  # [tokens]: which tokens count in `l1`, or None for all
    h_entries_ptr: tl.tensor,  # h: this and the next are the fields of a `BucketLists`
    h_sizes_ptr: tl.tensor,
    l1_ptr: tl.tensor,  # [cells]: receives each cell's Σ|h|
    coordinates_ptr: tl.tensor,  # this and the next six are a `SavedNonzeros`, or all None
    values_ptr: tl.tensor,
    cell_ranges_ptr: tl.tensor,
    allocated_ptr: tl.tensor,
    recomputed_tiles_ptr: tl.tensor,
    sorted_index_ptr: tl.tensor,
    group_fired_ptr: tl.tensor,
    saved_capacity: tl.tensor,
    padded_tokens: tl.tensor,
    NEURON_TILES: tl.constexpr,
    DTYPE: tl.constexpr,
    SQUARED: tl.constexpr,
) -> None:
    """Compute h = g ⊙ u and Σ|h| at the non-zeros of g, and save g and u for backward.

    A program owns one cell. Its vectors have an element for each of the cell's TILE tokens, and it
    loops over the TwELL slots, as far as the token with the most non-zeros needs.
    """
    VALUES: tl.constexpr = 1 if u_ptr is None else 2
    PADDED_NEURONS: tl.constexpr = NEURON_TILES * TILE
    cell = tl.program_id(0).to(tl.int64)
    tile_m = cell // NEURON_TILES
    tile_n = cell % NEURON_TILES
    row = tl.arange(0, TILE)
    token = tile_m * TILE + row
    count = tl.load(counts_ptr + tile_n * padded_tokens + token).to(tl.int32)

    if coordinates_ptr is not None:
        # Reserve room to save this cell. If there is none, backward recomputes this token tile
        # and all later ones.
        size = tl.sum(count).to(tl.int64)
        start = tl.atomic_add(allocated_ptr, size, sem="relaxed")
        fits = start + size <= saved_capacity
        tiles_from_here = (padded_tokens // TILE - tile_m).to(tl.int32)
        tl.atomic_max(recomputed_tiles_ptr, tiles_from_here, ~fits, sem="relaxed")
        tl.store(cell_ranges_ptr + 2 * cell, start)
        tl.store(cell_ranges_ptr + 2 * cell + 1, size)
        first_entry = start + tl.cumsum(count, 0) - count
        saved_count = tl.where(fits, count, 0)

    l1 = tl.zeros((TILE,), tl.float32)
    for slot in range(tl.max(count)):
        mask = slot < count
        first_slot_ptrs = words_ptr + tile_n * TILE * padded_tokens + token
        column, g = _load_twell_slot(first_slot_ptrs, slot, mask, padded_tokens, DTYPE)
        position = tl.load(positions_ptr + cell * TILE + column, mask, other=0)

        # Activation: g is positive here, so ReLU leaves it as it is.
        h = g.to(tl.float32)
        if u_ptr is not None:
            u = tl.load(u_ptr + token * PADDED_NEURONS + position, mask, other=0)
            h *= u.to(tl.float32)
        if SQUARED:
            h *= g.to(tl.float32)

        flat_position = tile_m * PADDED_NEURONS + position
        values = (h.to(DTYPE),)
        append_to_buckets(h_entries_ptr, h_sizes_ptr, flat_position, row, values, mask, TILE)
        l1 += tl.abs(h)

        if coordinates_ptr is not None:
            # Mark the token for the union of the neuron's group, and save the entry.
            group = tl.load(sorted_index_ptr + tile_n * TILE + column, mask, other=0) // GROUP
            tl.store(group_fired_ptr + group.to(tl.int64) * padded_tokens + token, 1, mask)
            coordinate_ptrs = coordinates_ptr + first_entry + slot
            tl.store(coordinate_ptrs, row * TILE + column, slot < saved_count)
            value_ptrs = values_ptr + (first_entry + slot) * VALUES
            tl.store(value_ptrs, g, slot < saved_count)
            if u_ptr is not None:
                tl.store(value_ptrs + 1, u, slot < saved_count)

    if token_mask_ptr is not None:
        # Padding tokens have no non-zeros, so `count > 0` keeps this load in bounds.
        l1 = tl.where(tl.load(token_mask_ptr + token, count > 0, other=0), l1, 0)
    tl.store(l1_ptr + cell, tl.sum(l1))


def entries_forward(
    g: PackedGate,
    unions: UnionIndex,
    u: Tensor | None,
    token_mask: Tensor | None,
    saved: SavedNonzeros | None,
    dtype: torch.dtype,
    squared: bool,
) -> tuple[BucketLists, Tensor]:
    """Return h = g ⊙ u in the token tiles' buckets, and Σ|h| as an fp32 scalar.

    Args:
        g: The gate's activations.
        unions: The token tiles' unions.
        u: The up projection as `union_sample` returns it, or None if the FFN is not gated.
        token_mask: [tokens], bool: the tokens that count in Σ|h|, or None for all.
        saved: Filled for backward, if given. Its `sorted_index` must already be set.
        dtype: The dtype of g, u and h: bf16 or fp16.
        squared: Whether the activation is squared ReLU, so that h = g² ⊙ u.
    """
    neuron_tiles, padded_tokens = g.counts.shape
    cells = len(unions.lengths) * neuron_tiles
    h = empty_buckets(unions, rows=TILE.value, values_per_entry=1)
    l1_by_cell = g.words.new_empty(cells, dtype=torch.float32)
    entries_forward_kernel[(cells,)](
        words_ptr=g.words,
        counts_ptr=g.counts,
        positions_ptr=unions.positions,
        u_ptr=u,
        token_mask_ptr=token_mask,
        h_entries_ptr=h.entries,
        h_sizes_ptr=h.sizes,
        l1_ptr=l1_by_cell,
        coordinates_ptr=saved.coordinates if saved else None,
        values_ptr=saved.values if saved else None,
        cell_ranges_ptr=saved.cell_ranges if saved else None,
        allocated_ptr=saved.allocated if saved else None,
        recomputed_tiles_ptr=saved.recomputed_tiles if saved else None,
        sorted_index_ptr=saved.sorted_index if saved else None,
        group_fired_ptr=saved.group_fired if saved else None,
        saved_capacity=len(saved.coordinates) if saved else 0,
        padded_tokens=padded_tokens,
        NEURON_TILES=neuron_tiles,
        DTYPE=tl.bfloat16 if dtype == torch.bfloat16 else tl.float16,
        SQUARED=squared,
    )
    return h, l1_by_cell.sum()


@triton.jit
def _differentiate_entries(
    g: tl.tensor,
    u: tl.tensor,
    position: tl.tensor,
    token: tl.tensor,
    sorted_index: tl.tensor,
    mask: tl.tensor,
    dh_ptr: tl.tensor,
    d_l1_ptr: tl.tensor,
    token_mask_ptr: tl.tensor,
    token_entries_ptr: tl.tensor,
    token_sizes_ptr: tl.tensor,
    group_entries_ptr: tl.tensor,
    group_sizes_ptr: tl.tensor,
    group_positions_ptr: tl.tensor,
    padded_tokens: tl.tensor,
    PADDED_NEURONS: tl.constexpr,
    SQUARED: tl.constexpr,
) -> None:
    """Compute dg and du for a vector of non-zeros, and append them to both kinds of bucket.

    Each non-zero's neuron is at `position` in its token tile's union, and at `sorted_index` among
    the sorted neurons. `u` is None if the FFN is not gated. The pointers are those of
    `entries_backward_kernel`.
    """
    dtype: tl.constexpr = g.dtype
    dh = tl.load(dh_ptr + token * PADDED_NEURONS + position, mask, other=0).to(tl.float32)
    d_l1 = tl.load(d_l1_ptr)
    if token_mask_ptr is not None:
        d_l1 = tl.where(tl.load(token_mask_ptr + token, mask, other=0), d_l1, 0)

    # Activation derivative: g is positive here, so ReLU's is 1, and its square's is 2g. The L1 term
    # adds d_l1 × sign(h) to dh, and h has the sign of u.
    if u is None:
        h = g
        dh += d_l1
        if SQUARED:
            g = g.to(tl.float32)
            h = (g * g).to(dtype)
            dh *= 2 * g
        gradients = (dh.to(dtype),)
    else:
        g = g.to(tl.float32)
        u = u.to(tl.float32)
        dh += tl.where(u > 0, d_l1, tl.where(u < 0, -d_l1, 0))
        if SQUARED:
            h = (g * u * g).to(dtype)
            dg = (dh * u * (2 * g)).to(dtype)
            du = (dh * g * g).to(dtype)
        else:
            h = (g * u).to(dtype)
            dg = (dh * u).to(dtype)
            du = (dh * g).to(dtype)
        gradients = (dg, du)  # type: ignore[assignment]

    # Look up the token in its neuron group's union first, so that this load does not wait behind
    # the atomics below.
    if group_entries_ptr is not None:
        group_start = (sorted_index // GROUP).to(tl.int64) * padded_tokens
        position_in_group = tl.load(group_positions_ptr + group_start + token, mask, other=0)
        group_flat_position = group_start + position_in_group
    if token_entries_ptr is not None:
        append_to_buckets(
            token_entries_ptr,
            token_sizes_ptr,
            flat_position=token // TILE * PADDED_NEURONS + position,
            row=token % TILE,
            values=gradients,
            mask=mask,
            ROWS=TILE,
        )
    if group_entries_ptr is not None:
        append_to_buckets(
            group_entries_ptr,
            group_sizes_ptr,
            flat_position=group_flat_position,
            row=sorted_index % GROUP,
            values=gradients + (h,),  # noqa: RUF005
            mask=mask,
            ROWS=GROUP,
        )


@triton.jit
def entries_backward_kernel(
    words_ptr: tl.tensor,  # the recomputed g: this and the next are fields of a `PackedGate`
    counts_ptr: tl.tensor,
    positions_ptr: tl.tensor,  # [token tiles, padded neurons]: neuron → position in the union
    u_ptr: tl.tensor,  # the recomputed u, shaped like dh, or None if the FFN is not gated
    token_mask_ptr: tl.tensor,  # [tokens]: which tokens count in the L1 term, or None for all
    coordinates_ptr: tl.tensor,  # this and the next four are fields of a `SavedNonzeros`
    values_ptr: tl.tensor,
    cell_ranges_ptr: tl.tensor,
    recomputed_tiles_ptr: tl.tensor,
    sorted_index_ptr: tl.tensor,
    dh_ptr: tl.tensor,  # [padded tokens, position in the union]: dy down
    d_l1_ptr: tl.tensor,  # a scalar: the gradient of Σ|h|
    token_entries_ptr: tl.tensor,  # this and the next are the token tiles' buckets, or None
    token_sizes_ptr: tl.tensor,
    group_entries_ptr: tl.tensor,  # this and the next are the neuron groups' buckets, or None
    group_sizes_ptr: tl.tensor,
    group_positions_ptr: tl.tensor,  # [groups, padded tokens]: token → position in the union
    padded_tokens: tl.tensor,
    NEURON_TILES: tl.constexpr,
    SQUARED: tl.constexpr,
) -> None:
    """Compute dg and du at the non-zeros of g, including the L1 term's gradient.

    The token tiles' buckets receive (dg, du), and the neuron groups' buckets (dg, du, h). A program
    owns one cell, and works on vectors of TILE non-zeros.
    """
    VALUES: tl.constexpr = 1 if u_ptr is None else 2
    PADDED_NEURONS: tl.constexpr = NEURON_TILES * TILE
    cell = tl.program_id(0).to(tl.int64)
    tile_m = cell // NEURON_TILES
    tile_n = cell % NEURON_TILES
    positions_ptr += cell * TILE
    sorted_index_ptr += tile_n * TILE

    if tile_m + tl.load(recomputed_tiles_ptr) < padded_tokens // TILE:
        # Forward saved this cell's non-zeros, as one list.
        start = tl.load(cell_ranges_ptr + 2 * cell)
        size = tl.load(cell_ranges_ptr + 2 * cell + 1).to(tl.int32)
        for offset in range(0, size, TILE):
            entry = start + offset + tl.arange(0, TILE)
            mask = entry < start + size
            coordinate = tl.load(coordinates_ptr + entry, mask, other=0).to(tl.int32)
            value_ptrs = values_ptr + entry * VALUES
            g = tl.load(value_ptrs, mask, other=0)
            u = None if u_ptr is None else tl.load(value_ptrs + 1, mask, other=0)
            column = coordinate % TILE
            position = tl.load(positions_ptr + column, mask, other=0)
            token = tile_m * TILE + coordinate // TILE
            sorted_index = tl.load(sorted_index_ptr + column, mask, other=0)
            _differentiate_entries(
                g,
                u,
                position,
                token,
                sorted_index,
                mask,
                dh_ptr,
                d_l1_ptr,
                token_mask_ptr,
                token_entries_ptr,
                token_sizes_ptr,
                group_entries_ptr,
                group_sizes_ptr,
                group_positions_ptr,
                padded_tokens,
                PADDED_NEURONS,
                SQUARED,
            )
    else:
        # This token tile was recomputed, so walk through its TwELL slots as forward does.
        token = tile_m * TILE + tl.arange(0, TILE)
        count = tl.load(counts_ptr + tile_n * padded_tokens + token).to(tl.int32)
        for slot in range(tl.max(count)):
            mask = slot < count
            first_slot_ptrs = words_ptr + tile_n * TILE * padded_tokens + token
            column, g = _load_twell_slot(
                first_slot_ptrs, slot, mask, padded_tokens, values_ptr.dtype.element_ty
            )
            position = tl.load(positions_ptr + column, mask, other=0)
            if u_ptr is None:
                u = None
            else:
                u = tl.load(u_ptr + token * PADDED_NEURONS + position, mask, other=0)
            sorted_index = tl.load(sorted_index_ptr + column, mask, other=0)
            _differentiate_entries(
                g,
                u,
                position,
                token,
                sorted_index,
                mask,
                dh_ptr,
                d_l1_ptr,
                token_mask_ptr,
                token_entries_ptr,
                token_sizes_ptr,
                group_entries_ptr,
                group_sizes_ptr,
                group_positions_ptr,
                padded_tokens,
                PADDED_NEURONS,
                SQUARED,
            )


def entries_backward(
    *,
    saved: SavedNonzeros,
    recomputed_g: PackedGate,
    recomputed_u: Tensor | None,
    dh: Tensor,
    d_l1: Tensor,
    token_mask: Tensor | None,
    token_unions: UnionIndex,
    token_buckets: BucketLists | None,
    group_unions: UnionIndex | None,
    group_buckets: BucketLists | None,
    squared: bool,
) -> None:
    """Compute the gradients at every non-zero, and append them to the buckets that are given.

    Args:
        saved: What `entries_forward` saved.
        recomputed_g: The gate's activations. Only the token tiles that were not saved are read.
        recomputed_u: The up projection for those tiles, or None if the FFN is not gated.
        dh: dy down, as `union_sample` returns it.
        d_l1: The gradient of Σ|h|, a scalar.
        token_mask: [tokens], bool: the tokens that count in Σ|h|, or None for all.
        token_unions: The token tiles' unions.
        token_buckets: Receives dg and du, for the input gradient.
        group_unions: The neuron groups' unions. It goes with `group_buckets`.
        group_buckets: Receives dg, du and h, for the weight gradients.
        squared: Whether the activation is squared ReLU.
    """
    neuron_tiles, padded_tokens = recomputed_g.counts.shape
    entries_backward_kernel[(len(saved.cell_ranges),)](
        words_ptr=recomputed_g.words,
        counts_ptr=recomputed_g.counts,
        positions_ptr=token_unions.positions,
        u_ptr=recomputed_u,
        token_mask_ptr=token_mask,
        coordinates_ptr=saved.coordinates,
        values_ptr=saved.values,
        cell_ranges_ptr=saved.cell_ranges,
        recomputed_tiles_ptr=saved.recomputed_tiles,
        sorted_index_ptr=saved.sorted_index,
        dh_ptr=dh,
        d_l1_ptr=d_l1,
        token_entries_ptr=token_buckets.entries if token_buckets else None,
        token_sizes_ptr=token_buckets.sizes if token_buckets else None,
        group_entries_ptr=group_buckets.entries if group_buckets else None,
        group_sizes_ptr=group_buckets.sizes if group_buckets else None,
        group_positions_ptr=group_unions.positions if group_unions else None,
        padded_tokens=padded_tokens,
        NEURON_TILES=neuron_tiles,
        SQUARED=squared,
    )
