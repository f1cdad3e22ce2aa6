"""RLC-CSC: compressed sparse columns whose row indices are run-length coded in four bits.

Each column is cut into strips of rows. A strip stores its non-zeros, and for each of them a *run*,
which is the number of zeros since the entry before:

    strip     | a . . b c (18 zeros) d . . . |
    values    | a  b  c  0  d |
    runs      | 0  2  0 15  2 |

A gap of more than 15 zeros is bridged by a stored zero. More stored zeros pad each strip to whole
units of eight entries. They lie on the strip's first empty rows, so no two entries share a row and
none lies outside the strip. docs/internals/packed-weights.md describes the format in full.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.formats.packed import WEIGHTS_PER_CHUNK, PackedWeight

STRIP_ROWS = 1024
"""The rows in a strip. Warps decode the strips of a column independently of each other."""

UNIT_ENTRIES = 8
"""The entries in a unit, which is one 16-byte load of 16-bit values. A strip has whole units."""

_MAX_RUN = 15


def strip_count(rows: int) -> int:
    """Return the number of strips in a column of `rows` rows."""
    return ceil_div(rows, STRIP_ROWS)


def _strip_height(rows: int) -> int:
    """Return the rows that a strip spans in scratch memory, where a short column is not padded."""
    return min(round_up(rows, UNIT_ENTRIES), STRIP_ROWS)


def _columns_per_chunk(rows: int) -> int:
    return max(WEIGHTS_PER_CHUNK // (strip_count(rows) * _strip_height(rows)), 1)


def _stored_mask(strips: Tensor) -> Tensor:
    """Return which elements of `strips` [strips, height] become entries."""
    row = torch.arange(strips.shape[1], device=strips.device, dtype=torch.int16)
    latest_nonzero = torch.where(strips != 0, row, -1).cummax(1).values

    # Store each non-zero, and every 16th zero of a gap that another non-zero follows.
    ends_run = (row - latest_nonzero) % (_MAX_RUN + 1) == 0
    stored = ends_run & (row <= latest_nonzero[:, -1:])

    # Fill the last unit with the first zeros that are not stored yet.
    padding = -stored.sum(1, keepdim=True) % UNIT_ENTRIES
    return stored | ((~stored).cumsum(1, dtype=torch.int16) <= padding)


def _pack_columns(columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pack `columns` [columns, rows]. Return the values, the run bytes and each strip's units."""
    height = _strip_height(columns.shape[1])
    columns = columns.masked_fill(columns == 0, 0)  # turns −0 into 0
    strips = F.pad(columns, (0, -columns.shape[1] % height)).reshape(-1, height)

    stored = _stored_mask(strips)
    strip, row = stored.nonzero().T
    continues_strip = strip.diff(prepend=strip.new_full((1,), -1)) == 0
    runs = torch.where(continues_strip, row - row.roll(1) - 1, row).to(torch.uint8)
    run_bytes = runs[::2] | runs[1::2] << 4
    return strips[strip, row], run_bytes, stored.sum(1) // UNIT_ENTRIES


@dataclass(frozen=True, eq=False, repr=False)
class RlcCsc(PackedWeight):
    """A pruned weight matrix [outputs, inputs], stored column by column for `ops.spmspv`.

    Build one with `from_dense`, which loses nothing. Its tensors are laid out for the kernel, and
    may change between releases.
    """

    _values: Tensor
    """[entries]: column after column, and within a column strip after strip."""
    _runs: Tensor
    """uint8, padded to 16 bytes: the runs of two entries per byte, the earlier in the low bits."""
    _starts: Tensor
    """[strips + 1, inputs], int32: the first unit of each strip, and then the column's end."""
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
        chunks = [_pack_columns(chunk) for chunk in dense.T.split(_columns_per_chunk(rows))]
        values, runs, units = map(torch.cat, zip(*chunks, strict=True))

        # A column ends where the next one starts, so the columns of this view overlap by one.
        strips = strip_count(rows)
        offsets = F.pad(units.cumsum(0), (1, 0)).int()
        starts = offsets.as_strided(size=(strips + 1, columns), stride=(1, strips))
        return values, F.pad(runs, (0, -len(runs) % 16)), starts.contiguous()

    def to_dense(self) -> Tensor:
        """Return the dense matrix, unpacked in PyTorch."""
        dense = self._values.new_empty(self.shape)
        if not dense.numel():
            return dense
        rows = self.shape[0]
        first_column = 0
        for chunk in dense.T.split(_columns_per_chunk(rows)):
            strip, row, values = self._entries(first_column, first_column + len(chunk))
            strips = values.new_zeros(len(chunk) * strip_count(rows), _strip_height(rows))
            strips[strip, row] = values
            chunk.copy_(strips.view(len(chunk), -1)[:, :rows])
            first_column += len(chunk)
        return dense

    def _entries(self, first_column: int, end_column: int) -> tuple[Tensor, Tensor, Tensor]:
        """Decode a range of columns. Return each entry's strip, its row there, and its value.

        Strips are numbered from the first strip of `first_column`.
        """
        strip_starts = self._starts[:-1, first_column:end_column].T.flatten()
        last_end = self._starts[-1:, end_column - 1]
        edges = torch.cat([strip_starts, last_end]).long() * UNIT_ENTRIES
        begin = int(edges[0])
        end = int(edges[-1])
        strip = torch.repeat_interleave(edges.diff())

        # Each entry advances by its run and its own row. The count restarts in every strip.
        run_bytes = self._runs[begin // 2 : end // 2]
        runs = torch.stack([run_bytes & 15, run_bytes >> 4], 1).flatten()
        rows_passed = F.pad((runs + 1).cumsum(0), (1, 0))
        row = rows_passed[1:] - 1 - rows_passed[edges - begin][strip]
        return strip, row, self._values[begin:end]

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._values, self._runs, self._starts

    def _ragged_tensors(self) -> tuple[Tensor, ...]:
        return self._values, self._runs
