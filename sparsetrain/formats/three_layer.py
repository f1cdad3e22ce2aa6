"""The three-layer format, which lets sparse tensor cores multiply any pruned matrix.

    dense          | a b c . | . d . . | e f g h |
    1. Sparse-TC   |  a b    |  d [c]  |  e f    |    a 2:4 matrix (two_of_four.py)
    2. slot filling    c lies in a slot that was empty (slot_filling.py)
    3. residual        g and h found no such slot, and are listed (slot_filling.py)

docs/internals/packed-weights.md describes the format in full.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.formats import slot_filling, two_of_four
from sparsetrain.formats.packed import BITS_DTYPE, WEIGHTS_PER_CHUNK, PackedWeight
from sparsetrain.formats.slot_filling import DISTANCES_PER_UNIT, RESIDUALS_PER_UNIT
from sparsetrain.formats.two_of_four import (
    SLOTS_PER_TILE,
    TILE_SIZE,
    tile_count,
    to_lane_order,
    to_register_order,
)


class EntryCounts(NamedTuple):
    """The number of non-zeros in each of the three layers."""

    sparse_tc: int
    slot_filling: int
    residual: int


def _rows_per_chunk(columns: int) -> int:
    weights_per_tile_row = TILE_SIZE * TILE_SIZE * tile_count(columns)
    return max(WEIGHTS_PER_CHUNK // weights_per_tile_row, 1) * TILE_SIZE


def _pack_rows(dense: Tensor) -> tuple[Tensor, ...]:
    """Return the first four fields of a `ThreeLayer`, and each tile's unit counts [tiles, 2]."""
    # Values are handled as bit patterns, so −0 has to become 0 first.
    bits = dense.masked_fill(dense == 0, 0).view(BITS_DTYPE[dense.dtype])
    kept, positions, surplus = two_of_four.split(bits)

    # Distances count slots in lane order, which is bank by bank in the kernel's shared memory.
    kept = to_lane_order(kept)
    surplus = to_lane_order(surplus)
    distances, distance_units = slot_filling.fill_slots(kept, surplus)
    residual, residual_units = slot_filling.pack_residual(to_register_order(surplus))
    units = torch.stack([distance_units, residual_units], 1)
    return to_register_order(kept), positions, distances, residual, units


@dataclass(frozen=True, eq=False, repr=False)
class ThreeLayer(PackedWeight):
    """A pruned weight matrix [outputs, inputs], stored in tiles of 64 × 64 for `ops.spmm`.

    Build one with `from_dense`, which loses nothing. Its tensors are laid out for the kernel, and
    may change between releases.
    """

    _values: Tensor
    """[tiles, 2048]: two slots for each group of four weights."""
    _positions: Tensor
    """[tiles, 512], uint8: each slot's column within its group, in two bits."""
    _distances: Tensor
    """[bytes], uint8: the moves of slot filling, tile after tile."""
    _residual: Tensor
    """[records, 2], in integers as wide as a value: the bits of a value, and its slot."""
    _starts: Tensor
    """[tiles + 1, 2], int32: the unit at which a tile's distances start, and its residual."""
    shape: torch.Size

    @staticmethod
    def _pack(dense: Tensor) -> tuple[Tensor, ...]:
        if dense.numel():
            chunks = [_pack_rows(rows) for rows in dense.split(_rows_per_chunk(dense.shape[1]))]
        else:  # Pack one zero to get empty tensors of the right dtypes and shapes.
            chunks = [tuple(tensor[:0] for tensor in _pack_rows(dense.new_zeros(1, 1)))]
        values, positions, distances, residual, units = map(torch.cat, zip(*chunks, strict=True))
        starts = F.pad(units.T.cumsum(1), (1, 0)).T.int().contiguous()
        return values.view(dense.dtype), positions, distances, residual, starts

    def to_dense(self) -> Tensor:
        """Return the dense matrix, unpacked in PyTorch."""
        dense = self._values.new_empty(self.shape)
        if not dense.numel():
            return dense
        columns = self.shape[1]
        first_tile = 0
        for chunk in dense.split(_rows_per_chunk(columns)):
            end_tile = first_tile + tile_count(len(chunk)) * tile_count(columns)
            chunk.copy_(self._unpack_tiles(first_tile, end_tile)[: len(chunk)])
            first_tile = end_tile
        return dense

    def _unpack_tiles(self, first_tile: int, end_tile: int) -> Tensor:
        """Return the dense rows of a range of tiles, which must be whole rows of tiles."""
        starts = self._starts[first_tile : end_tile + 1]
        distance_units, residual_units = starts.diff(dim=0).T
        first_distance, first_residual = starts[0].tolist()
        end_distance, end_residual = starts[-1].tolist()
        distances = self._distances[
            first_distance * DISTANCES_PER_UNIT : end_distance * DISTANCES_PER_UNIT
        ]
        residual = self._residual[
            first_residual * RESIDUALS_PER_UNIT : end_residual * RESIDUALS_PER_UNIT
        ]

        kept = to_lane_order(self._values[first_tile:end_tile].view(self._residual.dtype))
        surplus = kept.new_zeros(end_tile - first_tile, SLOTS_PER_TILE)
        slot_filling.unfill_slots(kept, surplus, distances, distance_units)
        surplus = to_register_order(surplus)
        slot_filling.unpack_residual(surplus, residual, residual_units)

        positions = self._positions[first_tile:end_tile]
        bits = two_of_four.merge(to_register_order(kept), positions, surplus, self.shape[1])
        return bits.view(self.dtype)

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self._values, self._positions, self._distances, self._residual, self._starts

    def _ragged_tensors(self) -> tuple[Tensor, ...]:
        return self._distances, self._residual

    def entries(self) -> EntryCounts:
        """Return how many non-zeros each of the three layers holds."""
        filled = slot_filling.count_filled_slots(self._distances)
        return EntryCounts(
            sparse_tc=int(self._values.count_nonzero()) - filled,
            slot_filling=filled,
            residual=int(self._residual[:, 0].count_nonzero()),
        )
