"""hᵀh for activations h in TwELL, without telling the host how dense they are.

A token with few non-zeros adds each of their pairs to a packed triangle. Pairs grow with the square,
so a token with many becomes a dense row for the triangle kernel, which also mirrors the whole.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.formats import TwELL
from sparsetrain.kernels.ffn.unions import clear
from sparsetrain.kernels.gram.gram_triangle import gram_triangle

_TAIL = 128  # rows of zeros after the last dense one: the triangle kernel reads whole steps
_NEURONS_PER_ENTRY = (
    88  # with more non-zeros than neurons over this, a dense row costs less than the pairs
)


@triton.jit
def _entries(
    values: tl.tensor,
    columns: tl.tensor,
    counts: tl.tensor,
    ends: tl.tensor,
    index: tl.tensor,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the neuron and value of a token's entries at `index`, counted through its tiles."""
    before = ends[None, :] <= index[:, None]
    tile, slot = (
        tl.sum(before.to(tl.int32), 1),
        index - tl.sum(tl.where(before, counts[None, :], 0), 1),
    )
    exists = index < tl.max(ends)
    neuron = tile * SLOTS + tl.load(columns + tile * SLOTS + slot, exists, 0)
    return neuron, tl.load(values + tile * SLOTS + slot, exists, 0)


@triton.jit
def gram_pairs_kernel(
    values: tl.tensor,
    columns: tl.tensor,
    counts: tl.tensor,
    lower: tl.tensor,
    dense: tl.tensor,
    dense_rows: tl.tensor,
    most: tl.tensor,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    B: tl.constexpr,
) -> None:
    token, tile, e = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_TILES), tl.arange(0, B)
    count = tl.load(counts + token * TILES + tile, tile < TILES, 0).to(tl.int32)
    ends, total = tl.cumsum(count, 0), tl.sum(count)
    values, columns = values + token * (TILES * SLOTS), columns + token * (TILES * SLOTS)
    if total <= most:
        for first in range(0, total, B):
            neuron, value = _entries(values, columns, count, ends, first + e, SLOTS)
            for second in range(0, first + 1, B):
                other, its_value = _entries(values, columns, count, ends, second + e, SLOTS)
                high = tl.maximum(neuron[:, None], other[None, :]).to(tl.int64)
                place = high * (high + 1) // 2 + tl.minimum(neuron[:, None], other[None, :])
                pair = ((first + e)[:, None] >= (second + e)[None, :]) & (first + e < total)[
                    :, None
                ]
                product = value.to(tl.float32)[:, None] * its_value.to(tl.float32)[None, :]
                tl.atomic_add(lower + place, product, pair, sem="relaxed")
    else:
        row = dense + tl.atomic_add(dense_rows, 1, sem="relaxed").to(tl.int64) * WIDTH
        clear(row, WIDTH, 0, 1, 1024)
        tl.debug_barrier()
        for start in range(0, tl.max(count), 8):
            slot = start + tl.arange(0, 8)[None, :]
            at, used = tile[:, None] * SLOTS + slot, slot < count[:, None]
            tl.store(
                row + tile[:, None] * SLOTS + tl.load(columns + at, used, 0),
                tl.load(values + at, used, 0),
                used,
            )


@triton.jit
def clear_tail_kernel(dense: tl.tensor, dense_rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    clear(dense + (tl.load(dense_rows) + tl.program_id(0)).to(tl.int64) * WIDTH, WIDTH, 0, 1, 1024)


def gram_twell(h: TwELL, out: Tensor, add: bool) -> None:
    """Write or add hᵀh to the contiguous fp32 `out`, for a contiguous 16-bit h."""
    (tokens, tiles, slots), width = h.values.shape, triton.cdiv(h.width, 64) * 64
    lower, dense_rows = (
        out.new_zeros(h.width * (h.width + 1) // 2),
        out.new_zeros(1, dtype=torch.int32),
    )
    dense = h.values.new_empty(tokens + _TAIL, width)
    gram_pairs_kernel[(tokens,)](
        h.values, h.columns, h.counts, lower, dense, dense_rows, max(h.width // _NEURONS_PER_ENTRY, 16),
        tiles, triton.next_power_of_2(tiles), slots, width, 16, num_warps=1,
    )  # fmt: skip
    clear_tail_kernel[(_TAIL,)](dense, dense_rows, width)
    gram_triangle(dense[None, :, : h.width], out[None], add, rows=dense_rows, lower=lower)
