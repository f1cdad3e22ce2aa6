"""The two layers that hold what 2:4 cannot: moves into a tile's empty slots, and a list of the rest.

Each tile has a run of records in either layer. Zeros pad a run to a multiple of 16 bytes, at 16 bits a value.
"""

import torch
from torch import Tensor

from sparsetrain.formats.two_of_four import SLOTS

DISTANCE_UNIT, RESIDUAL_UNIT = 16, 4
"""Records in 16 bytes."""
_LONGEST_RUN = 32 * DISTANCE_UNIT  # what a warp decodes at once
_FARTHEST = 15


def _before(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _running(values: Tensor, tile: Tensor, tiles: int) -> Tensor:
    """Running sums that start anew in each tile. `tile` is sorted."""
    sums = values.cumsum(0)
    firsts = torch.searchsorted(tile, torch.arange(tiles, device=tile.device))
    return sums - torch.cat([sums.new_zeros(1), sums])[firsts][tile]


def _tile_of_each(units: Tensor, unit: int) -> Tensor:
    return torch.repeat_interleave(units.long() * unit)


def _gaps(slot: Tensor, tile: Tensor) -> Tensor:
    """From the tile's slot before, or from just before the tile."""
    first = torch.diff(tile, prepend=tile[:1] - 1) != 0
    return slot - slot.roll(1).masked_fill(first, -1)


def fill(kept: Tensor, surplus: Tensor) -> tuple[Tensor, Tensor]:
    """Move a tile's n-th surplus value to its n-th empty slot, in place. Return the distances, and each run's units.

    A byte moves one value. Its low four bits say how far the slot that holds it is from the one before, and its high
    four the same of its true slot. A byte with a zero in either half is a dummy: it advances, and moves nothing.
    """
    tiles, sides = len(kept), (kept == 0, surplus != 0)
    pairs = torch.minimum(*(side.sum(1) for side in sides))[:, None]
    (tile, held), (_, true) = (
        (side & (side.cumsum(1, dtype=torch.int16) <= pairs)).nonzero().T for side in sides
    )
    tile = tile.contiguous()
    gaps = torch.stack([_gaps(held, tile), _gaps(true, tile)])
    dummies = (gaps - 1) // _FARTHEST
    ends = _running(1 + dummies.sum(0), tile, tiles)
    fits = ends <= _LONGEST_RUN
    lengths = tile.new_zeros(tiles).scatter_reduce_(0, tile, ends * fits, "amax")
    units = -(-lengths // DISTANCE_UNIT)
    units *= units * RESIDUAL_UNIT < torch.bincount(
        tile[fits], minlength=tiles
    )  # else a plain list is no larger
    moved = (fits & (units > 0)[tile]).nonzero()[:, 0]
    tile, held, true, gaps, dummies, ends = (
        part[..., moved] for part in (tile, held, true, gaps, dummies, ends)
    )

    kept[tile, held] = surplus[tile, true]
    surplus[tile, true] = 0
    distances = torch.zeros(int(units.sum()) * DISTANCE_UNIT, dtype=torch.uint8, device=kept.device)
    place, last = _before(units)[tile] * DISTANCE_UNIT + ends - 1, gaps - _FARTHEST * dummies
    distances[place] = (last[0] | last[1] << 4).byte()
    for half, counts in enumerate(dummies):
        place, owner = place - counts, torch.repeat_interleave(counts)
        distances[
            (place - _before(counts))[owner] + torch.arange(len(owner), device=kept.device)
        ] = _FARTHEST << 4 * half
    return distances, units


def unfill(kept: Tensor, surplus: Tensor, distances: Tensor, units: Tensor) -> None:
    """Undo `fill`, in place."""
    tile, halves = _tile_of_each(units, DISTANCE_UNIT), (distances & 15, distances >> 4)
    real = ((halves[0] != 0) & (halves[1] != 0)).nonzero()[:, 0]
    held, true = ((_running(half, tile, len(kept)) - 1 + tile * SLOTS)[real] for half in halves)
    surplus.view(-1)[true] = kept.view(-1)[held]
    kept.view(-1)[held] = 0


def listed(surplus: Tensor) -> tuple[Tensor, Tensor]:
    """Return the non-zeros as (value, slot) records, and each run's units: CSR, with a tile for a row."""
    tile, slot = surplus.nonzero().T
    counts = torch.bincount(tile, minlength=len(surplus))
    units = -(-counts // RESIDUAL_UNIT)
    records = surplus.new_zeros(int(units.sum()) * RESIDUAL_UNIT, 2)
    place = (
        torch.arange(len(tile), device=tile.device) + _before(units * RESIDUAL_UNIT - counts)[tile]
    )
    records[place] = torch.stack([surplus[tile, slot], slot.to(surplus.dtype)], 1)
    return records, units


def unlist(surplus: Tensor, records: Tensor, units: Tensor) -> None:
    """Undo `listed`, into `surplus`."""
    real = records[:, 0] != 0
    surplus[_tile_of_each(units, RESIDUAL_UNIT)[real], records[real, 1].long()] = records[real, 0]
