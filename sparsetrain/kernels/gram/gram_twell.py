"""The Gram matrix hᵀh of sparse activations h, and the kernel that packs them as TwELL for it.

A token with few non-zeros adds the product of each pair of them to a packed lower triangle. The
number of pairs grows quadratically, so a token with many non-zeros becomes a dense row instead.
`gram_triangle` then multiplies the dense rows, adds the packed triangle, and mirrors the result.
The host never learns how dense h is, so there is no host sync.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.formats import TwELL
from sparsetrain.kernels.gram.gram_triangle import gram_triangle
from sparsetrain.kernels.primitives import zero_fill
from sparsetrain.kernels.tiling import TILE, tile_count

_PACKED_TILES_PER_PROGRAM = 16
# `gram_triangle` reads whole steps along K, so this many rows of zeros follow the last dense row.
_TAIL_ROWS = 128
# If more than one neuron in this many is non-zero, a dense row costs less than the token's pairs.
_NEURONS_PER_NONZERO = 88


@triton.jit
def twell_pack_kernel(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    values_ptr: tl.tensor,  # [rows, tiles, TILE]
    columns_ptr: tl.tensor,  # [rows, tiles, TILE]
    counts_ptr: tl.tensor,  # [rows, tiles]
    total_tiles: tl.tensor,  # rows × tiles
    WIDTH: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    """Pack a dense matrix as TwELL, in one pass over it.

    A program owns BLOCK_TILES consecutive TwELL tiles, counted across rows, as one
    [BLOCK_TILES, TILE] block.
    """
    TILES_PER_ROW: tl.constexpr = (WIDTH + TILE - 1) // TILE
    tile = tl.program_id(0).to(tl.int64) * BLOCK_TILES + tl.arange(0, BLOCK_TILES)
    column = tl.arange(0, TILE)[None, :]
    neuron = (tile % TILES_PER_ROW * TILE)[:, None] + column
    x_ptrs = x_ptr + (tile // TILES_PER_ROW * WIDTH)[:, None] + neuron
    x = tl.load(x_ptrs, (tile < total_tiles)[:, None] & (neuron < WIDTH), other=0.0)

    # A non-zero's slot is the number of non-zeros before it in its tile.
    is_nonzero = x.to(tl.float32) != 0
    slot = tile[:, None] * TILE + tl.cumsum(is_nonzero.to(tl.int32), 1) - 1
    tl.store(values_ptr + slot, x, is_nonzero)
    tl.store(columns_ptr + slot, tl.broadcast_to(column, slot.shape), is_nonzero)
    tl.store(counts_ptr + tile, tl.sum(is_nonzero.to(tl.int32), 1), tile < total_tiles)


def twell_pack(x: Tensor) -> TwELL:
    """Pack the contiguous matrix x as TwELL. Unused slots are left uninitialized."""
    rows, width = x.shape
    tiles = tile_count(width)
    values = x.new_empty(rows, tiles, TILE.value)
    columns = x.new_empty(rows, tiles, TILE.value, dtype=torch.int16)
    counts = x.new_empty(rows, tiles, dtype=torch.int16)
    twell_pack_kernel[(ceil_div(rows * tiles, _PACKED_TILES_PER_PROGRAM),)](
        x_ptr=x,
        values_ptr=values,
        columns_ptr=columns,
        counts_ptr=counts,
        total_tiles=rows * tiles,
        WIDTH=width,
        BLOCK_TILES=_PACKED_TILES_PER_PROGRAM,
    )
    return TwELL(values, columns, counts, width)


@triton.jit
def _load_nonzeros(
    values_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    counts: tl.tensor,
    tile_ends: tl.tensor,
    index: tl.tensor,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the neuron and value of a token's non-zeros at `index`, counted through its tiles.

    `counts` has the number of non-zeros in each tile, and `tile_ends` their prefix sums.
    """
    is_earlier_tile = tile_ends[None, :] <= index[:, None]
    tile = tl.sum(is_earlier_tile.to(tl.int32), 1)
    slot = index - tl.sum(tl.where(is_earlier_tile, counts[None, :], 0), 1)
    mask = index < tl.max(tile_ends)
    neuron = tile * SLOTS + tl.load(columns_ptr + tile * SLOTS + slot, mask, other=0)
    return neuron, tl.load(values_ptr + tile * SLOTS + slot, mask, other=0)


@triton.jit
def gram_pairs_kernel(
    values_ptr: tl.tensor,  # [tokens, TILES, SLOTS]
    columns_ptr: tl.tensor,  # [tokens, TILES, SLOTS]
    counts_ptr: tl.tensor,  # [tokens, TILES]
    lower_ptr: tl.tensor,  # the packed lower triangle, with (i, j ≤ i) at i (i + 1) / 2 + j
    dense_ptr: tl.tensor,  # [at least tokens, DENSE_WIDTH]
    dense_rows_ptr: tl.tensor,  # [1]: the number of dense rows so far
    max_nonzeros: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    SLOTS: tl.constexpr,
    DENSE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add each sparse token's outer product to `lower`, and unpack the other tokens into `dense`.

    A program, one warp, owns one token. If that has at most `max_nonzeros` non-zeros, the program
    walks through the lower triangle of their pairs in [BLOCK, BLOCK] tiles.
    """
    token = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, BLOCK_TILES)
    offset = tl.arange(0, BLOCK)
    counts = tl.load(counts_ptr + token * TILES + tile, tile < TILES, other=0).to(tl.int32)
    tile_ends = tl.cumsum(counts, 0)
    nonzeros = tl.sum(counts)
    values_ptr += token * (TILES * SLOTS)
    columns_ptr += token * (TILES * SLOTS)

    if nonzeros <= max_nonzeros:
        for i_start in range(0, nonzeros, BLOCK):
            i = i_start + offset
            neuron_i, value_i = _load_nonzeros(values_ptr, columns_ptr, counts, tile_ends, i, SLOTS)
            for j_start in range(0, i_start + 1, BLOCK):
                j = j_start + offset
                neuron_j, value_j = _load_nonzeros(
                    values_ptr, columns_ptr, counts, tile_ends, j, SLOTS
                )
                # A tile's non-zeros come in any order, so either neuron may be the larger.
                row = tl.maximum(neuron_i[:, None], neuron_j[None, :]).to(tl.int64)
                row_start = row * (row + 1) // 2
                packed_index = row_start + tl.minimum(neuron_i[:, None], neuron_j[None, :])
                is_pair = (i[:, None] >= j[None, :]) & (i < nonzeros)[:, None]
                product = value_i.to(tl.float32)[:, None] * value_j.to(tl.float32)[None, :]
                tl.atomic_add(lower_ptr + packed_index, product, is_pair, sem="relaxed")
    else:
        # Claim the next dense row, zero it, and scatter eight slots of every tile at a time.
        dense_row = tl.atomic_add(dense_rows_ptr, 1, sem="relaxed").to(tl.int64)
        row_ptr = dense_ptr + dense_row * DENSE_WIDTH
        zero_fill(row_ptr, DENSE_WIDTH, CHUNK=1024)
        tl.debug_barrier()  # so that no zero lands on top of a value
        for start in range(0, tl.max(counts), 8):
            slot = start + tl.arange(0, 8)[None, :]
            source = tile[:, None] * SLOTS + slot
            mask = slot < counts[:, None]
            tile_ptrs = row_ptr + tile[:, None] * SLOTS
            out_ptrs = tile_ptrs + tl.load(columns_ptr + source, mask, other=0)
            tl.store(out_ptrs, tl.load(values_ptr + source, mask, other=0), mask)


@triton.jit
def clear_tail_kernel(
    dense_ptr: tl.tensor,  # [rows, DENSE_WIDTH]
    dense_rows_ptr: tl.tensor,  # [1]: the number of rows in use
    DENSE_WIDTH: tl.constexpr,
) -> None:
    """Zero the rows that follow the last one in use. A program owns one row."""
    row = (tl.load(dense_rows_ptr) + tl.program_id(0)).to(tl.int64)
    zero_fill(dense_ptr + row * DENSE_WIDTH, DENSE_WIDTH, CHUNK=1024)


def gram_twell(h: TwELL, out: Tensor, add: bool) -> None:
    """Write hᵀh to `out`, or add it if `add` is set.

    Args:
        h: [tokens, width], with contiguous fields and bf16 or fp16 values.
        out: [width, width], contiguous, in fp32.
        add: Whether to add to `out`.
    """
    tokens, tiles, slots = h.values.shape
    dense_width = round_up(h.width, 64)
    lower = out.new_zeros(h.width * (h.width + 1) // 2)
    dense_rows = out.new_zeros(1, dtype=torch.int32)
    dense = h.values.new_empty(tokens + _TAIL_ROWS, dense_width)
    gram_pairs_kernel[(tokens,)](
        values_ptr=h.values,
        columns_ptr=h.columns,
        counts_ptr=h.counts,
        lower_ptr=lower,
        dense_ptr=dense,
        dense_rows_ptr=dense_rows,
        max_nonzeros=max(h.width // _NEURONS_PER_NONZERO, 16),
        TILES=tiles,
        BLOCK_TILES=triton.next_power_of_2(tiles),
        SLOTS=slots,
        DENSE_WIDTH=dense_width,
        BLOCK=16,
        num_warps=1,
    )
    clear_tail_kernel[(_TAIL_ROWS,)](
        dense_ptr=dense, dense_rows_ptr=dense_rows, DENSE_WIDTH=dense_width
    )
    gram_triangle(dense[None, :, : h.width], out[None], add, rows=dense_rows, lower=lower)
