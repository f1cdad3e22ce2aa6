"""The three-layer format: a 2:4 matrix, more values in the slots that it leaves empty, and a list of the rest."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.formats import slot_filling
from sparsetrain.formats.packed import AT_ONCE, BITS, Packed
from sparsetrain.formats.slot_filling import DISTANCE_UNIT, RESIDUAL_UNIT
from sparsetrain.formats.two_of_four import (
    SIDE,
    SLOTS,
    by_lane,
    by_register,
    join,
    split,
    tile_count,
)


class Entries(NamedTuple):
    """How many non-zeros each layer holds."""

    sparse_tc: int
    slot_filling: int
    residual: int


def _rows_at_once(width: int) -> int:
    return max(AT_ONCE // (SIDE * SIDE * tile_count(width)), 1) * SIDE


def _pack_rows(dense: Tensor) -> tuple[Tensor, ...]:
    kept, positions, surplus = split(dense.masked_fill(dense == 0, 0).view(BITS[dense.dtype]))
    kept, surplus = by_lane(kept), by_lane(surplus)
    distances, distance_units = slot_filling.fill(kept, surplus)
    residual, residual_units = slot_filling.listed(by_register(surplus))
    return (
        by_register(kept),
        positions,
        distances,
        residual,
        torch.stack([distance_units, residual_units], 1),
    )


@dataclass(frozen=True, eq=False, repr=False)
class ThreeLayer(Packed):
    """A weight matrix [outputs, inputs] in tiles of 64 × 64, for `ops.spmm`. docs/pruned-weights.md draws it.

    Build one with `from_dense`. Its tensors are laid out for the kernel, and may change between releases.
    """

    _values: Tensor
    """[tiles, 2048]: two slots for each four weights."""
    _positions: Tensor
    """[tiles, 512], uint8: two bits for each slot."""
    _distances: Tensor
    """uint8."""
    _residual: Tensor
    """[entries, 2], integers as wide as a value."""
    _starts: Tensor
    """[tiles + 1, 2], int32: of a tile's distances and of its residual, in their units."""
    shape: torch.Size

    @staticmethod
    def _pack(dense: Tensor) -> tuple[Tensor, ...]:
        if dense.numel():
            parts = [_pack_rows(rows) for rows in dense.split(_rows_at_once(dense.shape[1]))]
        else:
            parts = [tuple(part[:0] for part in _pack_rows(dense.new_zeros(1, 1)))]
        values, positions, distances, residual, units = map(torch.cat, zip(*parts, strict=True))
        starts = F.pad(units.T.cumsum(1), (1, 0)).T.int().contiguous()
        return values.view(dense.dtype), positions, distances, residual, starts

    def to_dense(self) -> Tensor:
        dense, width = self._values.new_empty(self.shape), self.shape[1]
        first = 0
        for rows in dense.split(_rows_at_once(width)) if dense.numel() else ():
            end = first + tile_count(len(rows)) * tile_count(width)
            rows.copy_(self._unpack(first, end)[: len(rows)])
            first = end
        return dense

    def _unpack(self, first: int, end: int) -> Tensor:
        starts = self._starts[first : end + 1]
        (moves, listed), (moves_end, listed_end), units = (
            starts[0].tolist(),
            starts[-1].tolist(),
            starts.diff(dim=0),
        )
        kept = by_lane(self._values[first:end].view(self._residual.dtype))
        surplus = kept.new_zeros(end - first, SLOTS)
        distances = self._distances[moves * DISTANCE_UNIT : moves_end * DISTANCE_UNIT]
        slot_filling.unfill(kept, surplus, distances, units[:, 0])
        surplus = by_register(surplus)
        slot_filling.unlist(
            surplus,
            self._residual[listed * RESIDUAL_UNIT : listed_end * RESIDUAL_UNIT],
            units[:, 1],
        )
        return join(by_register(kept), self._positions[first:end], surplus, self.shape[1]).view(
            self.dtype
        )

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self._values, self._positions, self._distances, self._residual, self._starts

    def entries(self) -> Entries:
        filled = int(((self._distances & 15 != 0) & (self._distances >> 4 != 0)).sum())
        return Entries(
            int(self._values.count_nonzero()) - filled,
            filled,
            int(self._residual[:, 0].count_nonzero()),
        )
