"""TwELL (tile-wise ELLPACK), the sparse format of the FFN's activations, in PyTorch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError

TILE = 128
"""The number of columns in a tile, by default and in the kernels."""
_MAX_TILE = 2**15 - 1  # columns and counts are int16


@dataclass(frozen=True, eq=False)
class TwELL:
    """A sparse matrix whose rows are packed separately in every tile of columns.

    A row's non-zeros are at the front of each tile's slots (drawn with tiles of 4):

        dense row    | 0 a 0 b | 0 0 0 0 | c 0 0 0 |
        values       | a b . . | . . . . | c . . . |
        columns      | 1 3 . . | . . . . | 0 . . . |
        counts       |    2    |    0    |    1    |

    A tile has a slot for each of its columns, so nothing overflows. Slots past the count may hold
    anything, and a tile's entries may come in any order.
    """

    values: Tensor
    """[rows, tiles, tile]: the non-zeros."""
    columns: Tensor
    """[rows, tiles, tile], int16: each value's column within its tile."""
    counts: Tensor
    """[rows, tiles], int16: the number of slots in use."""
    width: int
    """The number of columns of the dense matrix."""

    @classmethod
    def from_dense(cls, dense: Tensor, tile: int = TILE) -> "TwELL":
        """Pack a matrix without loss. NaN counts as a non-zero.

        Args:
            dense: [rows, width].
            tile: The number of columns in a tile.
        """
        if dense.dim() != 2:
            raise UserError(
                f"TwELL packs a matrix, but this tensor has shape {tuple(dense.shape)}."
            )
        if not 1 <= tile <= _MAX_TILE:
            raise UserError(f"A TwELL tile has 1 to {_MAX_TILE} columns, not {tile}.")
        width = dense.shape[1]
        tiled = F.pad(dense, (0, -width % tile)).unflatten(1, (ceil_div(width, tile), tile))
        is_nonzero = tiled != 0
        counts = is_nonzero.sum(-1)
        row, tile_index, column = is_nonzero.nonzero(as_tuple=True)

        # A non-zero's slot is its index among all non-zeros, less that of its tile's first one.
        tile_starts = counts.flatten().cumsum(0).view_as(counts) - counts
        slot = torch.arange(len(row), device=dense.device) - tile_starts[row, tile_index]

        values = torch.zeros_like(tiled)
        columns = torch.zeros_like(tiled, dtype=torch.int16)
        values[row, tile_index, slot] = tiled[row, tile_index, column]
        columns[row, tile_index, slot] = column.short()
        return cls(values, columns, counts.short(), width)

    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, column and value of every non-zero, ordered by row and then by tile."""
        tile = self.values.shape[-1]
        is_used = torch.arange(tile, device=self.counts.device) < self.counts.unsqueeze(-1)
        row, tile_index, slot = is_used.nonzero(as_tuple=True)
        column = tile_index * tile + self.columns[row, tile_index, slot]
        return row, column, self.values[row, tile_index, slot]

    def to_dense(self) -> Tensor:
        """Return the dense matrix, [rows, width]."""
        row, column, value = self.entries()
        return value.new_zeros(len(self.counts), self.width).index_put_((row, column), value)
