"""Split any matrix into two 2:4 matrices, in tiles laid out as sparse tensor cores read them.

A *group* is four neighbouring weights in a row, and a 2:4 matrix has two *slots* for each group.
A group's first two non-zeros are *kept* in the first matrix, with their positions. A third or
fourth can only lie in the group's last two columns, so this *surplus* needs no positions.

A warp holds the 1024 groups of a 64 × 64 tile in 32 registers of each of its 32 lanes:

    row    = 16 m + 8 h + g        register = 8 m + 2 c + h        m, c, t < 4
    column = 16 c + 4 t + (0..3)   lane     = 4 g + t              h < 2, g < 8

The comments below name tensor dimensions by these letters.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

TILE_SIZE = 64
"""The rows of a tile, and its columns."""

SLOTS_PER_TILE = TILE_SIZE * TILE_SIZE // 2


def tile_count(size: int) -> int:
    """Return the number of tiles that cover `size` rows or columns."""
    return ceil_div(size, TILE_SIZE)


def _position_code(nonzero_bits: int) -> int:
    """Return the columns of a group's two slots, in increasing order and in two bits each.

    Bit i of `nonzero_bits` says whether column i is non-zero. A lone non-zero takes the first slot
    if it lies in the group's first half, and otherwise the second.
    """
    columns = [column for column in range(4) if nonzero_bits >> column & 1] or [0]
    if len(columns) == 1:
        columns = [columns[0], 3] if columns[0] < 2 else [0, columns[0]]
    return columns[0] | columns[1] << 2


def to_lane_order(slots: Tensor) -> Tensor:
    """Reorder each tile of [tiles, slots] from (register, lane, slot) to (lane, slot, register)."""
    return slots.view(-1, 32, 64).mT.reshape(-1, SLOTS_PER_TILE)


def to_register_order(slots: Tensor) -> Tensor:
    """Undo `to_lane_order`. Register order is the order in memory."""
    return slots.view(-1, 64, 32).mT.reshape(-1, SLOTS_PER_TILE)


def split(bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split a matrix, given as the integer bit patterns of its values, into two 2:4 matrices.

    Returns:
        The kept values [tiles, slots], their positions [tiles, 512] in uint8, and the surplus
        [tiles, slots]. The slots are in register order.
    """
    rows, columns = bits.shape
    padded = F.pad(bits, (0, -columns % TILE_SIZE, 0, -rows % TILE_SIZE))
    # [tile row, m, h, g, tile column, c, t, 4] to [tile row, tile column, m, c, h, g, t, 4]
    tiled = padded.reshape(tile_count(rows), 4, 2, 8, -1, 4, 4, 4)
    groups = tiled.permute(0, 4, 1, 5, 2, 3, 6, 7).reshape(-1, 4)

    # Look up each group's slot columns by its pattern of non-zeros.
    nonzero_bits = sum((groups[:, column] != 0).int() << column for column in range(4))
    code_table = [_position_code(pattern) for pattern in range(16)]
    codes = torch.tensor(code_table, dtype=torch.uint8, device=bits.device)[nonzero_bits]
    slot_columns = torch.stack([codes & 3, codes >> 2], 1)
    kept = groups.gather(1, slot_columns.long())

    # Whatever lies to the right of the second slot is surplus.
    last_columns = torch.arange(2, 4, dtype=torch.uint8, device=bits.device)
    surplus = groups[:, 2:] * (slot_columns[:, 1:] < last_columns)

    # `mma.sp` reads the positions from lane 4 g + c, as one 32-bit word for each m.
    # [tile, m, c, h, g, t // 2, t % 2] to [tile, g, c, m, h, t // 2, t % 2]
    code_pairs = codes.view(-1, 4, 4, 2, 8, 2, 2).permute(0, 4, 2, 1, 3, 5, 6)
    positions = code_pairs[..., 0] | code_pairs[..., 1] << 4
    return (
        kept.view(-1, SLOTS_PER_TILE),
        positions.reshape(-1, SLOTS_PER_TILE // 4),
        surplus.reshape(-1, SLOTS_PER_TILE),
    )


def merge(kept: Tensor, positions: Tensor, surplus: Tensor, columns: int) -> Tensor:
    """Undo `split` for a matrix with `columns` columns. Its rows stay padded to whole tiles."""
    # [tile, g, c, m, h, t // 2] to [tile, m, c, h, g, t // 2]
    code_pairs = positions.view(-1, 8, 4, 4, 2, 2).permute(0, 3, 2, 4, 1, 5).reshape(-1, 1)
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=positions.device)
    slot_columns = (code_pairs >> shifts & 3).view(-1, 2)

    groups = kept.new_zeros(kept.numel() // 2, 4)
    groups.scatter_(1, slot_columns.long(), kept.view(-1, 2))
    groups[:, 2:] |= surplus.view(-1, 2)

    # [tile row, tile column, m, c, h, g, 16] to [tile row, m, h, g, tile column, c, 16]
    tiled = groups.view(-1, tile_count(columns), 4, 4, 2, 8, 16).permute(0, 2, 4, 5, 1, 3, 6)
    return tiled.reshape(-1, tile_count(columns) * TILE_SIZE)[:, :columns]
