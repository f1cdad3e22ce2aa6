"""The sparse FFN's three kinds of product, on tensor cores over gathered rows.

sample   x Wᵀ at each token tile's union of neurons     up, and the hidden gradient
rows     h W, from the token tiles' buckets              y, and the input gradient
columns  hᵀ x, over each neuron group's union of tokens  the weight gradients

Buckets are first expanded to dense blocks.
"""

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels import tiling
from sparsetrain.kernels.ffn.buckets import Buckets, expand
from sparsetrain.kernels.ffn.unions import Unions
from sparsetrain.kernels.tiling import GROUP, TILE, Tiles


@triton.jit
def _load_within(
    pointers: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Load with zeros where `index` passes SIZE; unmasked if whole steps cover SIZE."""
    return tl.load(pointers) if SIZE % STEP == 0 else tl.load(pointers, index < SIZE, 0)


@triton.jit(do_not_specialize=["tokens"])
def union_sample_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    members: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    last_tiles: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    CAPACITY: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    tile = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    length = tl.load(lengths + tile)
    if last_tiles is not None:
        length = tl.where(tile + tl.load(last_tiles) < tl.cdiv(tokens, TILE), 0, length)
    t, k = tl.arange(0, TILE), tl.arange(0, BK)
    xs = x + tl.minimum(tile * TILE + t, tokens - 1)[None, :] * HIDDEN + k[:, None]
    for start in range(tl.program_id(0) % PROGRAMS * BN, length, PROGRAMS * BN):
        position = tile * CAPACITY + start + tl.arange(0, BN)
        neuron = tl.load(members + position)
        ws = weight + neuron.to(tl.int64)[:, None] * HIDDEN + k[None, :]
        total = tl.zeros((BN, TILE), tl.float32)
        for d in range(0, HIDDEN, BK):
            w = _load_within(ws + d, d + k[None, :], HIDDEN, BK)
            total = tl.dot(w, _load_within(xs + d, d + k[:, None], HIDDEN, BK), total)
        if bias is not None:
            total += tl.load(bias + neuron).to(tl.float32)[:, None]
        tl.store(
            out + (tile * TILE + t[None, :]) * CAPACITY + start + tl.arange(0, BN)[:, None], total
        )


def union_sample(
    x: Tensor, weight: Tensor, bias: Tensor | None, unions: Unions, last_tiles: Tensor | None = None
) -> Tensor:
    """Return x weightᵀ + bias as [padded tokens, position in the tile's union]; `last_tiles` as in `twell_gate`."""
    (tokens, hidden), (tiles, capacity) = x.shape, unions.members.shape
    out = x.new_empty(tiles * TILE.value, capacity)
    tuning = tiling.tuning(x.device)
    programs = min(tuning.sample_programs_per_tile, capacity // tuning.sample.width)
    union_sample_kernel[(tiles * programs,)](
        x, weight, bias, unions.members, unions.lengths, out, last_tiles, tokens, hidden, capacity, programs,
        **tuning.sample.options(),
    )  # fmt: skip
    return out


@triton.jit
def _block_product(
    block: tl.tensor,
    members: tl.tensor,
    depth: tl.tensor,
    source: tl.tensor,
    d: tl.tensor,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    REPEAT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """Σₖ block[k, :]ᵀ source[members[k // REPEAT], d], as [ROWS, BN]."""
    k = tl.arange(0, BK)
    block += k[None, :] * STRIDE + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, BN), tl.float32)
    for step in range(tl.cdiv(depth, BK)):
        member = tl.load(members + step * (BK // REPEAT) + k // REPEAT).to(tl.int64)
        gathered = _load_within(
            source + member[:, None] * HIDDEN + d[None, :], d[None, :], HIDDEN, BN
        )
        total = tl.dot(tl.load(block), gathered, total)
        block += BK * STRIDE
    return total


@triton.jit(do_not_specialize=["tokens"])
def union_rows_kernel(
    blocks: tl.tensor,
    members: tl.tensor,
    lengths: tl.tensor,
    weight: tl.tensor,
    second: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    CAPACITY: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (HIDDEN + BN - 1) // BN
    PAIR: tl.constexpr = 1 if second is None else 2
    tile = (tl.program_id(0) // SLICES).to(tl.int64)
    d = tl.program_id(0) % SLICES * BN + tl.arange(0, BN)
    if second is not None:
        weight = tl.where(tl.arange(0, BK)[:, None] % 2 == 0, weight, second)
    block, depth = blocks + tile * CAPACITY * PAIR * TILE, tl.load(lengths + tile) * PAIR
    total = _block_product(
        block, members + tile * CAPACITY, depth, weight, d, HIDDEN, TILE, TILE, PAIR, BN, BK
    )
    if bias is not None:
        total += tl.load(bias + d, d < HIDDEN, 0).to(tl.float32)[None, :]
    token = (tile * TILE + tl.arange(0, TILE))[:, None]
    tl.store(out + token * HIDDEN + d[None, :], total, (token < tokens) & (d[None, :] < HIDDEN))


def _fitted(tiles: Tiles, hidden: int) -> Tiles:
    return tiles._replace(width=min(tiles.width, max(32, triton.next_power_of_2(hidden))))


def union_rows(
    buckets: Buckets, unions: Unions, weights: list[Tensor], bias: Tensor | None, tokens: int
) -> Tensor:
    """Return Σᵢ hᵢ weights[i] + bias, where the token tiles' `buckets` hold one or two h."""
    hidden, (owners, capacity) = weights[0].shape[1], unions.members.shape
    out = weights[0].new_empty(tokens, hidden)
    blocks, tiles = (
        expand(buckets, unions, len(weights), out.dtype),
        _fitted(tiling.tuning(out.device).rows, hidden),
    )
    second = weights[1] if len(weights) == 2 else None
    union_rows_kernel[(owners * triton.cdiv(hidden, tiles.width),)](
        blocks, unions.members, unions.lengths, weights[0], second, bias, out, tokens, hidden, capacity,
        **tiles.options(),
    )  # fmt: skip
    return out


@triton.jit
def union_columns_kernel(
    blocks: tl.tensor,
    members: tl.tensor,
    lengths: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    second: tl.tensor,
    capacity: tl.tensor,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    STRIDE: tl.constexpr,
    ADD: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (HIDDEN + BN - 1) // BN
    PAIR: tl.constexpr = 1 if second is None else 2
    group = tl.program_id(0) // SLICES  # the hottest groups take longest, and start first
    d = tl.program_id(0) % SLICES * BN + tl.arange(0, BN)
    start, depth = group.to(tl.int64) * capacity, tl.load(lengths + group)
    block = blocks + start * STRIDE
    total = _block_product(
        block, members + start, depth, x, d, HIDDEN, GROUP * PAIR, STRIDE, 1, BN, BK
    )
    row = tl.arange(0, GROUP * PAIR)[:, None]
    rank = group * GROUP + row % GROUP
    neuron = tl.load(order + rank, rank < NEURONS, 0).to(tl.int64)
    if second is not None:
        out = tl.where(row < GROUP, out, second)
    out, inside = out + neuron * HIDDEN + d[None, :], (rank < NEURONS) & (d[None, :] < HIDDEN)
    if ADD:
        total += tl.load(out, inside)
    tl.store(out, total, inside)


def _columns(
    blocks: Tensor, unions: Unions, order: Tensor, x: Tensor, outs: list[Tensor], add: bool
) -> None:
    """A pair of `outs` shares its loads of x."""
    hidden, (groups, capacity) = x.shape[1], unions.members.shape
    tuning = tiling.tuning(x.device)
    second = outs[1] if len(outs) == 2 else None
    tiles = _fitted(tuning.columns if second is None else tuning.paired_columns, hidden)
    union_columns_kernel[(groups * triton.cdiv(hidden, tiles.width),)](
        blocks, unions.members, unions.lengths, order, x, outs[0], second, capacity, hidden, len(order),
        blocks.stride(1), add, **tiles.options(),
    )  # fmt: skip


def union_columns(
    buckets: Buckets,
    unions: Unions,
    order: Tensor,
    x: Tensor,
    dy: Tensor,
    outs: list[Tensor],
    add: bool,
) -> None:
    """Write vᵀ x for each value v in the neuron groups' `buckets`, but vᵀ dy for the last.

    `order` lists the neurons of the groups. With `add`, all but the last are added to `outs`.
    """
    blocks = expand(buckets, unions, len(outs), x.dtype)
    _columns(blocks, unions, order, x, outs[:-1], add)
    _columns(blocks[:, :, -GROUP.value :], unions, order, dy, outs[-1:], False)
