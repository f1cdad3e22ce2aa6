"""TwELL (tile-wise ELLPACK): each row's non-zeros, packed separately in every tile of columns."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common.errors import UserError

TILE = 128
_MAX_TILE = 2**15 - 1  # columns and counts are int16


@dataclass(frozen=True, eq=False)
class TwELL:
    """A matrix cut into tiles of columns, with a row's non-zeros at the front of each tile's slots.

        dense row    | 0 a 0 b | 0 0 0 0 | c 0 0 0 |
        values       | a b . . | . . . . | c . . . |
        columns      | 1 3 . . | . . . . | 0 . . . |
        counts       |    2    |    0    |    1    |

    A tile has a slot for each of its columns, so nothing overflows. Slots past the count may hold
    anything, and a tile's entries may come in any order.
    """

    values: Tensor
    """[rows, tiles, tile]"""
    columns: Tensor
    """[rows, tiles, tile], int16: each value's column within its tile."""
    counts: Tensor
    """[rows, tiles], int16."""
    width: int
    """Columns of the dense matrix."""

    @classmethod
    def from_dense(cls, dense: Tensor, tile: int = TILE) -> "TwELL":
        """Pack a matrix without loss. NaN counts as a non-zero."""
        if dense.dim() != 2:
            raise UserError(
                f"TwELL packs a matrix, but this tensor has shape {tuple(dense.shape)}."
            )
        if not 1 <= tile <= _MAX_TILE:
            raise UserError(f"A TwELL tile has 1 to {_MAX_TILE} columns, not {tile}.")
        width = dense.shape[1]
        tiled = F.pad(dense, (0, -width % tile)).unflatten(1, (-(-width // tile), tile))
        live = tiled != 0
        counts = live.sum(-1)
        row, part, column = live.nonzero(as_tuple=True)
        first = counts.flatten().cumsum(0).view_as(counts) - counts
        slot = torch.arange(len(row), device=dense.device) - first[row, part]
        values, columns = torch.zeros_like(tiled), torch.zeros_like(tiled, dtype=torch.int16)
        values[row, part, slot] = tiled[row, part, column]
        columns[row, part, slot] = column.short()
        return cls(values, columns, counts.short(), width)

    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, column and value of every non-zero, ordered by row and then by tile."""
        tile = self.values.shape[-1]
        used = torch.arange(tile, device=self.counts.device) < self.counts.unsqueeze(-1)
        row, part, slot = used.nonzero(as_tuple=True)
        return row, part * tile + self.columns[row, part, slot], self.values[row, part, slot]

    def to_dense(self) -> Tensor:
        """Unpack to [rows, width]."""
        row, column, value = self.entries()
        return value.new_zeros(len(self.counts), self.width).index_put_((row, column), value)
