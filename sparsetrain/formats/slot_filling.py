"""The second and third layers of the three-layer format, which hold the surplus of a 2:4 split.

*Slot filling* moves surplus values into the empty slots of the same tile's 2:4 matrix, and records
each move in one byte. The *residual* lists the values that are left, each with its slot.

In either layer, each tile has a run of records. Zeros pad a run to whole *units*, which are 16
bytes long when the values have 16 bits. `kept` and `surplus` are [tiles, slots] throughout.
"""

import torch
from torch import Tensor

from sparsetrain.formats.two_of_four import SLOTS_PER_TILE

DISTANCES_PER_UNIT = 16
RESIDUALS_PER_UNIT = 4

_MAX_DISTANCE = 15
_MAX_BYTES_PER_TILE = 32 * DISTANCES_PER_UNIT  # A warp decodes one unit per lane, all at once.


def _exclusive_cumsum(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _cumsum_per_tile(values: Tensor, tile: Tensor, tiles: int) -> Tensor:
    """Return running sums of `values` that restart in each tile. `tile` must be sorted."""
    sums = values.cumsum(0)
    tile_starts = torch.searchsorted(tile, torch.arange(tiles, device=tile.device))
    sum_before_tile = torch.cat([sums.new_zeros(1), sums])[tile_starts]
    return sums - sum_before_tile[tile]


def _unit_counts(records: Tensor, records_per_unit: int) -> Tensor:
    """Return the units that each tile needs for its number of `records`."""
    return (records + records_per_unit - 1) // records_per_unit


def _tile_of_each_record(units: Tensor, records_per_unit: int) -> Tensor:
    return torch.repeat_interleave(units.long() * records_per_unit)


def _first_true(mask: Tensor, counts: Tensor) -> Tensor:
    """Return [2, n]: the tile and the slot of the first `counts[tile]` true slots of each tile."""
    return (mask & (mask.cumsum(1, dtype=torch.int16) <= counts[:, None])).nonzero().T


def _gaps(slot: Tensor, tile: Tensor) -> Tensor:
    """Return each slot's distance from the one before it in its tile, or from −1 for the first."""
    starts_tile = torch.diff(tile, prepend=tile[:1] - 1) != 0
    return slot - slot.roll(1).masked_fill(starts_tile, -1)


def fill_slots(kept: Tensor, surplus: Tensor) -> tuple[Tensor, Tensor]:
    """Move each tile's n-th surplus value into its n-th empty slot of `kept`, in place.

    One byte records a move by two distances from the move before. Its low four bits lead to the
    *host* slot of `kept` that now holds the value, and its high four to the value's *home* slot in
    `surplus`. A byte with a zero in either half is a dummy, which advances and moves nothing.

    Returns:
        The distance bytes of all tiles, and the number of units [tiles] that each tile has.
    """
    tiles = len(kept)

    # Pair empty slots with surplus values, in order.
    is_empty = kept == 0
    is_surplus = surplus != 0
    move_counts = torch.minimum(is_empty.sum(1), is_surplus.sum(1))
    tile, host = _first_true(is_empty, move_counts)
    _, home = _first_true(is_surplus, move_counts)
    tile = tile.contiguous()

    # A gap that four bits cannot hold takes dummy bytes before the move's own byte.
    gaps = torch.stack([_gaps(host, tile), _gaps(home, tile)])  # [2, moves]
    dummies = (gaps - 1) // _MAX_DISTANCE
    byte_ends = _cumsum_per_tile(1 + dummies.sum(0), tile, tiles)

    # Drop the moves beyond a tile's limit, and all of a tile's if the residual would be no larger.
    fits = byte_ends <= _MAX_BYTES_PER_TILE
    tile_bytes = tile.new_zeros(tiles).scatter_reduce_(0, tile, byte_ends * fits, "amax")
    units = _unit_counts(tile_bytes, DISTANCES_PER_UNIT)
    saves_space = units * RESIDUALS_PER_UNIT < torch.bincount(tile[fits], minlength=tiles)
    units = units.masked_fill(~saves_space, 0)
    chosen = (fits & (units > 0)[tile]).nonzero()[:, 0]
    tile, host, home, gaps, dummies, byte_ends = (
        per_move[..., chosen] for per_move in (tile, host, home, gaps, dummies, byte_ends)
    )

    kept[tile, host] = surplus[tile, home]
    surplus[tile, home] = 0

    # Write each move's own byte, which holds what its dummies leave of the two gaps.
    total_bytes = int(units.sum()) * DISTANCES_PER_UNIT
    distances = torch.zeros(total_bytes, dtype=torch.uint8, device=kept.device)
    offset = _exclusive_cumsum(units)[tile] * DISTANCES_PER_UNIT + byte_ends - 1
    host_distance, home_distance = gaps - _MAX_DISTANCE * dummies
    distances[offset] = (host_distance | home_distance << 4).byte()

    # Write the dummies of the low half just before that byte, and those of the high half earlier.
    for half, counts in enumerate(dummies):
        offset = offset - counts
        move = torch.repeat_interleave(counts)
        index_in_move = (
            torch.arange(len(move), device=kept.device) - _exclusive_cumsum(counts)[move]
        )
        distances[offset[move] + index_in_move] = _MAX_DISTANCE << (4 * half)
    return distances, units


def unfill_slots(kept: Tensor, surplus: Tensor, distances: Tensor, units: Tensor) -> None:
    """Undo `fill_slots`, in place."""
    tile = _tile_of_each_record(units, DISTANCES_PER_UNIT)
    host_distances = distances & 15
    home_distances = distances >> 4
    moves = ((host_distances != 0) & (home_distances != 0)).nonzero()[:, 0]

    def flat_slots(steps: Tensor) -> Tensor:
        return (_cumsum_per_tile(steps, tile, len(kept)) - 1 + tile * SLOTS_PER_TILE)[moves]

    host = flat_slots(host_distances)
    home = flat_slots(home_distances)
    surplus.view(-1)[home] = kept.view(-1)[host]
    kept.view(-1)[host] = 0


def count_filled_slots(distances: Tensor) -> int:
    """Return the number of moves that `distances` records, without dummies and padding."""
    return int(((distances & 15 != 0) & (distances >> 4 != 0)).sum())


def pack_residual(surplus: Tensor) -> tuple[Tensor, Tensor]:
    """List the non-zeros of `surplus` as CSR does, with a tile in place of a row.

    Returns:
        The (value, slot) records [records, 2], and the number of units [tiles] that each tile has.
    """
    tile, slot = surplus.nonzero().T
    counts = torch.bincount(tile, minlength=len(surplus))
    units = _unit_counts(counts, RESIDUALS_PER_UNIT)
    padding_before_tile = _exclusive_cumsum(units * RESIDUALS_PER_UNIT - counts)
    offset = torch.arange(len(tile), device=tile.device) + padding_before_tile[tile]

    records = surplus.new_zeros(int(units.sum()) * RESIDUALS_PER_UNIT, 2)
    records[offset] = torch.stack([surplus[tile, slot], slot.to(surplus.dtype)], 1)
    return records, units


def unpack_residual(surplus: Tensor, records: Tensor, units: Tensor) -> None:
    """Write the records of `pack_residual` back into `surplus`."""
    is_entry = records[:, 0] != 0  # The other records are padding.
    tile = _tile_of_each_record(units, RESIDUALS_PER_UNIT)[is_entry]
    surplus[tile, records[is_entry, 1].long()] = records[is_entry, 0]
