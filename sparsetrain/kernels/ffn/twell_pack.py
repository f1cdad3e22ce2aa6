"""Pack a dense matrix as TwELL, in one pass over it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.formats import TwELL
from sparsetrain.kernels.tiling import TILE, tile_count

_TILES_PER_PROGRAM = 16


@triton.jit
def twell_pack_kernel(
    x: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    counts: tl.tensor,
    all_tiles: tl.tensor,
    WIDTH: tl.constexpr,
    B: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    tile, column = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B), tl.arange(0, TILE)[None, :]
    neuron = (tile % TILES * TILE)[:, None] + column
    found = tl.load(
        x + (tile // TILES * WIDTH)[:, None] + neuron,
        (tile < all_tiles)[:, None] & (neuron < WIDTH),
        0.0,
    )
    live = found.to(tl.float32) != 0
    slot = tile[:, None] * TILE + tl.cumsum(live.to(tl.int32), 1) - 1
    tl.store(values + slot, found, live)
    tl.store(columns + slot, tl.broadcast_to(column, slot.shape), live)
    tl.store(counts + tile, tl.sum(live.to(tl.int32), 1), tile < all_tiles)


def twell_pack(x: Tensor) -> TwELL:
    """For a contiguous x [rows, width]."""
    shape = len(x), tile_count(x.shape[1]), TILE.value
    values, columns = x.new_empty(shape), x.new_empty(shape, dtype=torch.int16)
    counts = columns.new_empty(shape[:2])
    twell_pack_kernel[(triton.cdiv(counts.numel(), _TILES_PER_PROGRAM),)](
        x, values, columns, counts, counts.numel(), x.shape[1], _TILES_PER_PROGRAM
    )
    return TwELL(values, columns, counts, x.shape[1])
