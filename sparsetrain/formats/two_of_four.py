"""Any matrix as the sum of two 2:4 matrices, in tiles laid out as sparse tensor cores read them.

A group is four neighbours in a row. Its first two non-zeros are *kept*. A third or fourth can only be in the group's
last two columns, so this *surplus* needs no positions. Either matrix has two slots for each group.

A warp holds a tile's 1024 groups in 32 registers of each of its 32 lanes. Row 16 m + 8 h + g and columns from
16 c + 4 t on are in register 8 m + 2 c + h of lane 4 g + t.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 64
SLOTS = SIDE * SIDE // 2


def tile_count(size: int) -> int:
    return -(-size // SIDE)


def _code(live: int) -> int:
    """The columns of a group's two slots, rising, in two bits each. A lone non-zero takes the nearer slot."""
    columns = [column for column in range(4) if live >> column & 1] or [0]
    if len(columns) == 1:
        columns = [columns[0], 3] if columns[0] < 2 else [0, columns[0]]
    return columns[0] | columns[1] << 2


def by_lane(slots: Tensor) -> Tensor:
    """Reorder [tiles, SLOTS] from (register, lane, slot), as in memory, to (lane, slot, register)."""
    return slots.view(-1, 32, 64).mT.reshape(-1, SLOTS)


def by_register(slots: Tensor) -> Tensor:
    """Undo `by_lane`."""
    return slots.view(-1, 64, 32).mT.reshape(-1, SLOTS)


def split(bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From a matrix of integers, return what is kept [tiles, SLOTS], its positions [tiles, 512], and the surplus."""
    padded = F.pad(bits, (0, -bits.shape[1] % SIDE, 0, -len(bits) % SIDE))
    groups = (
        padded.reshape(tile_count(len(bits)), 4, 2, 8, -1, 4, 4, 4)
        .permute(0, 4, 1, 5, 2, 3, 6, 7)
        .reshape(-1, 4)
    )
    live = sum((groups[:, column] != 0).int() << column for column in range(4))
    codes = torch.tensor(
        [_code(pattern) for pattern in range(16)], dtype=torch.uint8, device=bits.device
    )[live]
    columns = torch.stack([codes & 3, codes >> 2], 1)
    surplus = groups[:, 2:] * (
        columns[:, 1:] < torch.arange(2, 4, dtype=torch.uint8, device=bits.device)
    )
    pairs = codes.view(-1, 4, 4, 2, 8, 2, 2).permute(
        0, 4, 2, 1, 3, 5, 6
    )  # lane 4 g + c has a word for each m
    positions = (pairs[..., 0] | pairs[..., 1] << 4).reshape(-1, SLOTS // 4)
    return groups.gather(1, columns.long()).view(-1, SLOTS), positions, surplus.reshape(-1, SLOTS)


def join(kept: Tensor, positions: Tensor, surplus: Tensor, width: int) -> Tensor:
    """Undo `split`, but for the rows that it added."""
    pairs = positions.view(-1, 8, 4, 4, 2, 2).permute(0, 3, 2, 4, 1, 5).reshape(-1, 1)
    columns = pairs >> torch.arange(0, 8, 2, dtype=torch.uint8, device=pairs.device) & 3
    groups = kept.new_zeros(kept.numel() // 2, 4).scatter_(
        1, columns.view(-1, 2).long(), kept.view(-1, 2)
    )
    groups[:, 2:] |= surplus.view(-1, 2)
    tiled = groups.view(-1, tile_count(width), 4, 4, 2, 8, 16).permute(0, 2, 4, 5, 1, 3, 6)
    return tiled.reshape(-1, tile_count(width) * SIDE)[:, :width]
