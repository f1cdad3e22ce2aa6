"""RLC-CSC: each column's non-zeros, and for each of them four bits that count the zeros before it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.formats.packed import AT_ONCE, Packed

STRIP = 1024
"""Rows. A column is cut into strips of so many, which warps can decode apart."""
UNIT = 8
"""Entries. Every strip of a column has a whole number of units."""

_LONGEST_RUN = 15


def strip_count(rows: int) -> int:
    return -(-rows // STRIP)


def _height(rows: int) -> int:
    return min(rows + -rows % UNIT, STRIP)


def _columns_at_once(rows: int) -> int:
    return max(AT_ONCE // (strip_count(rows) * _height(rows)), 1)


def _stored(columns: Tensor) -> Tensor:
    """The non-zeros, a zero wherever a run would grow too long, and the first other zeros to fill the last unit."""
    nonzero, row = (
        columns != 0,
        torch.arange(columns.shape[1], device=columns.device, dtype=torch.int16),
    )
    last = torch.where(nonzero, row, -1).cummax(1).values
    stored = ((row - last) % (_LONGEST_RUN + 1) == 0) & (row <= last[:, -1:])
    return stored | ((~stored).cumsum(1, dtype=torch.int16) <= -stored.sum(1, keepdim=True) % UNIT)


def _pack_columns(columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of [columns, rows]. Each strip is then packed as if it were a column."""
    height = _height(columns.shape[1])
    columns = F.pad(columns.masked_fill(columns == 0, 0), (0, -columns.shape[1] % height)).reshape(
        -1, height
    )
    stored = _stored(columns)
    column, row = stored.nonzero().T
    follows = column.diff(prepend=column.new_full((1,), -1)) == 0
    runs = torch.where(follows, row - row.roll(1) - 1, row).to(torch.uint8)
    return columns[column, row], runs[::2] | runs[1::2] << 4, stored.sum(1) // UNIT


@dataclass(frozen=True, eq=False, repr=False)
class RlcCsc(Packed):
    """A weight matrix [outputs, inputs], column by column, for `ops.spmspv`. docs/dual-sparse.md draws it.

    Build one with `from_dense`. Its tensors are laid out for the kernel, and may change between releases.
    """

    _values: Tensor
    _runs: Tensor
    """uint8: two entries' runs in a byte, the earlier one in its lower half. Padded to 16 bytes."""
    _starts: Tensor
    """[strips + 1, inputs], int32: the first unit of each strip of each column, and where the column ends."""
    shape: torch.Size

    @staticmethod
    def _pack(dense: Tensor) -> tuple[Tensor, ...]:
        rows, columns = dense.shape
        if not dense.numel():
            return (
                dense.new_empty(0),
                dense.new_empty(0, dtype=torch.uint8),
                dense.new_empty(1, 0, dtype=torch.int32),
            )
        parts = [_pack_columns(part) for part in dense.T.split(_columns_at_once(rows))]
        values, runs, units = map(torch.cat, zip(*parts, strict=True))
        starts = (
            F.pad(units.cumsum(0), (1, 0))
            .int()
            .as_strided((strip_count(rows) + 1, columns), (1, strip_count(rows)))
        )
        return values, F.pad(runs, (0, -len(runs) % 16)), starts.contiguous()

    def to_dense(self) -> Tensor:
        dense, first, rows = self._values.new_empty(self.shape), 0, self.shape[0]
        for part in dense.T.split(_columns_at_once(rows)) if dense.numel() else ():
            strip, row, values = self._entries(first, first + len(part))
            strips = values.new_zeros(len(part) * strip_count(rows), _height(rows)).index_put_(
                (strip, row), values
            )
            part.copy_(strips.view(len(part), -1)[:, :rows])
            first += len(part)
        return dense

    def _entries(self, first: int, end: int) -> tuple[Tensor, Tensor, Tensor]:
        """Of these columns: each entry's strip, counted on from the first column's, its row there, and its value."""
        edges = (
            torch.cat([self._starts[:-1, first:end].T.flatten(), self._starts[-1:, end - 1]]).long()
            * UNIT
        )
        begin, stop = int(edges[0]), int(edges[-1])
        pairs, strip = self._runs[begin // 2 : stop // 2], torch.repeat_interleave(edges.diff())
        passed = F.pad((torch.stack([pairs & 15, pairs >> 4], 1).flatten() + 1).cumsum(0), (1, 0))
        return strip, passed[1:] - 1 - passed[edges - begin][strip], self._values[begin:stop]

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._values, self._runs, self._starts
