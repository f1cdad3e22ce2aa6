"""The index structures that let tensor cores skip zeros: unions and buckets.

A *tile* here is either a tile of `TILE` tokens or a group of `GROUP` neurons. Its *union* lists the
indices that its GEMMs gather: the neurons that any of its tokens fired, or the tokens on which any
of its neurons fired. The GEMMs then run densely over the union alone.

The sparse operand of such a GEMM is stored in *buckets*, each an unordered list of the entries at
`BUCKET_WIDTH` consecutive positions of a union.

Everything is allocated for the worst case, and what is not used is never touched. No size is read
back, so there is no host sync.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels.primitives import zero_fill
from sparsetrain.kernels.tiling import TILE

BUCKET_WIDTH = tl.constexpr(64)
"""The number of positions in a union that one bucket covers."""

_SORTED_NEURONS_PER_PROGRAM = 4
_MAX_EXPAND_PROGRAMS_PER_TILE = 32


class UnionIndex(NamedTuple):
    """The unions of all tiles. `capacity` is the padded number of neurons, or of tokens."""

    indices: Tensor
    """[tiles, capacity], int32: each union, ascending, then zeros up to a multiple of TILE."""
    positions: Tensor
    """[tiles, capacity], int32: for each index, how many smaller ones the union has.

    For an index that is in the union, that is its position in `indices`.
    """
    lengths: Tensor
    """[tiles], int32: the number of indices in each union."""


class BucketLists(NamedTuple):
    """A sparse matrix of one to three 16-bit values for each entry, in the buckets of all tiles.

    An entry is an integer of 16-bit fields. The lowest one is its coordinate within the bucket,
    row × BUCKET_WIDTH + position % BUCKET_WIDTH, where a row is one of the tile's own tokens or
    neurons. The values follow. A bucket has room for every coordinate, so it cannot overflow.
    """

    entries: Tensor
    """[tiles, capacity / BUCKET_WIDTH, rows × BUCKET_WIDTH]: int32 for one value, or else int64."""
    sizes: Tensor
    """[tiles × capacity / BUCKET_WIDTH], int32: the number of entries in each bucket."""

    @property
    def rows(self) -> int:
        """The number of tokens or neurons in a tile."""
        return self.entries.shape[2] // BUCKET_WIDTH.value


@triton.jit
def rank_neurons_kernel(
    firing_ptr: tl.tensor,  # [NEURONS]: the firing counts
    sorted_index_ptr: tl.tensor,  # [NEURONS]: receives each neuron's index in the sorted order
    order_ptr: tl.tensor,  # [NEURONS]: receives the neurons in the sorted order
    NEURONS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Sort the neurons by falling firing count, and break ties by index.

    A neuron's sorted index is the number of neurons that come before it. A program owns BLOCK_N
    neurons and compares them with all others, in [BLOCK_N, CHUNK] tiles.
    """
    neuron = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    count = tl.load(firing_ptr + neuron, neuron < NEURONS, other=0)
    ahead = tl.zeros((BLOCK_N, CHUNK), tl.int32)
    for start in range(0, NEURONS, CHUNK):
        other = start + tl.arange(0, CHUNK)
        other_count = tl.load(firing_ptr + other, other < NEURONS, other=-1)
        # A neuron of lower index gets one added to its count, so that it wins a tie.
        other_key = other_count[None, :] + (other[None, :] < neuron[:, None]).to(tl.int32)
        ahead += (other_key > count[:, None]).to(tl.int32)
    sorted_index = tl.sum(ahead, 1)
    tl.store(sorted_index_ptr + neuron, sorted_index, neuron < NEURONS)
    tl.store(order_ptr + sorted_index, neuron, neuron < NEURONS)


def sort_neurons(firing: Tensor, sorted_index: Tensor, order: Tensor) -> None:
    """Sort the neurons by falling `firing` count, into `order` and its inverse `sorted_index`.

    Consecutive neurons of `order` form the neuron groups. Comparing all pairs takes only one short
    launch.
    """
    neurons = len(firing)
    rank_neurons_kernel[(ceil_div(neurons, _SORTED_NEURONS_PER_PROGRAM),)](
        firing_ptr=firing,
        sorted_index_ptr=sorted_index,
        order_ptr=order,
        NEURONS=neurons,
        BLOCK_N=_SORTED_NEURONS_PER_PROGRAM,
        CHUNK=2048,
    )


@triton.jit
def build_unions_kernel(
    flags_ptr: tl.tensor,  # [tiles, capacity]: not zero where an index belongs to a tile's union
    indices_ptr: tl.tensor,  # this and the next two are the fields of a `UnionIndex`
    positions_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    capacity: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Compact each row of flags into the list of its non-zero columns, by a prefix sum.

    A program owns one tile's row, and scans it CHUNK flags at a time.
    """
    row_start = tl.program_id(0).to(tl.int64) * capacity
    length = 0
    for start in range(0, capacity, CHUNK):
        index = start + tl.arange(0, CHUNK)
        flag = tl.load(flags_ptr + row_start + index, index < capacity, other=0)
        in_union = (flag != 0).to(tl.int32)
        position = length + tl.cumsum(in_union, 0) - in_union
        tl.store(positions_ptr + row_start + index, position, index < capacity)
        tl.store(indices_ptr + row_start + position, index, in_union != 0)
        length += tl.sum(in_union)

    # Pad the list with index 0, so that the GEMMs can gather whole tiles without a mask.
    padding = length + tl.arange(0, TILE)
    tl.store(indices_ptr + row_start + padding, 0, padding < tl.cdiv(length, TILE) * TILE)
    tl.store(lengths_ptr + tl.program_id(0), length)


def empty_unions(like: Tensor, tiles: int, capacity: int) -> UnionIndex:
    """Allocate uninitialized unions on the device of `like`."""
    return UnionIndex(
        indices=like.new_empty(tiles, capacity, dtype=torch.int32),
        positions=like.new_empty(tiles, capacity, dtype=torch.int32),
        lengths=like.new_empty(tiles, dtype=torch.int32),
    )


def build_unions(flags: Tensor, out: UnionIndex | None = None) -> UnionIndex:
    """List the non-zero columns in each row of `flags`, whose width is a multiple of TILE."""
    tiles, capacity = flags.shape
    unions = empty_unions(flags, tiles, capacity) if out is None else out
    build_unions_kernel[(tiles,)](
        flags_ptr=flags,
        indices_ptr=unions.indices,
        positions_ptr=unions.positions,
        lengths_ptr=unions.lengths,
        capacity=capacity,
        CHUNK=8192,
        num_warps=16,
    )
    return unions


def empty_buckets(unions: UnionIndex, rows: int, values_per_entry: int) -> BucketLists:
    """Allocate empty buckets for `unions`, whose tiles each have `rows` tokens or neurons."""
    tiles, capacity = unions.indices.shape
    buckets_per_tile = capacity // BUCKET_WIDTH.value
    dtype = torch.int32 if values_per_entry == 1 else torch.int64
    return BucketLists(
        entries=unions.indices.new_empty(
            tiles, buckets_per_tile, rows * BUCKET_WIDTH.value, dtype=dtype
        ),
        sizes=unions.indices.new_zeros(tiles * buckets_per_tile),
    )


@triton.jit
def append_to_buckets(
    entries_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    flat_position: tl.tensor,
    row: tl.tensor,
    values: tl.tuple,
    mask: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Append a vector of entries to their buckets, where `mask` is true.

    `flat_position` is tile × capacity + the position in that tile's union, in int64. `row` is the
    token or neuron within the tile, and `values` is a tuple of 16-bit vectors.
    """
    entry = (row * BUCKET_WIDTH + flat_position % BUCKET_WIDTH).to(entries_ptr.dtype.element_ty)
    for index in tl.static_range(len(values)):
        entry |= values[index].to(tl.uint16, bitcast=True).to(entry.dtype) << 16 * (index + 1)
    bucket = flat_position // BUCKET_WIDTH
    slot = tl.atomic_add(sizes_ptr + bucket, 1, mask, sem="relaxed")
    tl.store(entries_ptr + bucket * (ROWS * BUCKET_WIDTH) + slot, entry, mask)


@triton.jit
def expand_kernel(
    entries_ptr: tl.tensor,  # this and the next are the fields of a `BucketLists`
    sizes_ptr: tl.tensor,
    lengths_ptr: tl.tensor,  # [tiles]: the unions' lengths
    dense_ptr: tl.tensor,  # [tiles, capacity, VALUES, ROWS]
    buckets_per_tile: tl.tensor,
    ROWS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scatter each bucket's entries into a dense [BUCKET_WIDTH, VALUES, ROWS] block.

    The grid is (tiles, programs for each tile). A tile's programs take its buckets in turn, as far
    as its union reaches, and scatter BLOCK entries at a time.
    """
    tile = tl.program_id(0).to(tl.int64)
    for bucket_in_tile in range(
        tl.program_id(1), tl.cdiv(tl.load(lengths_ptr + tile), BUCKET_WIDTH), tl.num_programs(1)
    ):
        bucket = tile * buckets_per_tile + bucket_in_tile
        block_ptr = dense_ptr + bucket * (BUCKET_WIDTH * VALUES * ROWS)
        size = tl.load(sizes_ptr + bucket)
        zero_fill(block_ptr, BUCKET_WIDTH * VALUES * ROWS, CHUNK=4096)
        tl.debug_barrier()  # so that no zero lands on top of an entry

        for start in range(0, size, BLOCK):
            slot = start + tl.arange(0, BLOCK)
            entry_ptrs = entries_ptr + bucket * (ROWS * BUCKET_WIDTH) + slot
            entry = tl.load(entry_ptrs, slot < size, other=0)
            coordinate = (entry & 0xFFFF).to(tl.int32)
            position_ptrs = block_ptr + coordinate % BUCKET_WIDTH * (VALUES * ROWS)
            out_ptrs = position_ptrs + coordinate // BUCKET_WIDTH
            for index in tl.static_range(VALUES):
                bits = (entry >> 16 * (index + 1)).to(tl.int16)
                tl.store(
                    out_ptrs + index * ROWS,
                    bits.to(dense_ptr.dtype.element_ty, bitcast=True),
                    slot < size,
                )


def expand_buckets(
    buckets: BucketLists, unions: UnionIndex, values_per_entry: int, dtype: torch.dtype
) -> Tensor:
    """Return the buckets' matrix in dense form, as [tiles, capacity, values_per_entry × rows].

    Each tile's part is written only as far as the last bucket of its union.
    """
    tiles, buckets_per_tile, _ = buckets.entries.shape
    capacity = buckets_per_tile * BUCKET_WIDTH.value
    dense = buckets.entries.new_empty(tiles, capacity, values_per_entry * buckets.rows, dtype=dtype)
    expand_kernel[tiles, min(buckets_per_tile, _MAX_EXPAND_PROGRAMS_PER_TILE)](
        entries_ptr=buckets.entries,
        sizes_ptr=buckets.sizes,
        lengths_ptr=unions.lengths,
        dense_ptr=dense,
        buckets_per_tile=buckets_per_tile,
        ROWS=buckets.rows,
        VALUES=values_per_entry,
        BLOCK=256,
    )
    return dense
