"""relu(x Wᵀ + b), written as TwELL by the product's own epilogue."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sparsetrain.kernels import tiling
from sparsetrain.kernels.tiling import TILE

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no PTX
_TILES_PER_BAND = tl.constexpr(
    16
)  # token tiles that walk the weights together, to share them in L2
_EVERY_BYTE = tl.constexpr(0x01010101)


class Packed(NamedTuple):
    """TwELL as the kernels lay it out. Tokens run fastest, so the few slots in use are contiguous."""

    words: Tensor
    """[neuron tiles, slots, padded tokens], int32: column << 16 | value. Unused slots are never touched."""
    counts: Tensor
    """[neuron tiles, padded tokens], int16."""
    fired: Tensor
    """[token tiles, padded neurons], uint8: not zero where a neuron fired on any of a tile's tokens."""


@triton.jit
def _popcount(bits: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        bits -= (bits >> 1) & 0x55555555
        bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
        count = (((bits + (bits >> 4)) & 0x0F0F0F0F) * _EVERY_BYTE) >> 24
    else:
        count = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [bits], tl.uint32, True, 1)
    return count


def _store_ptx(pair: str) -> tl.constexpr:
    return tl.constexpr(
        f"""{{
        .reg .pred p; .reg .b32 slot, word; .reg .b64 address;
        and.b32 slot, $3, $4; setp.ne.u32 p, slot, 0;
        sub.u32 slot, $4, 1; and.b32 slot, slot, $3; popc.b32 slot, slot;
        mad.wide.u32 address, slot, $2, $1;
        cvt.rn.{pair}.f32 word, 0f00000000, $6; or.b32 word, word, $5;
        @p st.global.b32 [address], word;
        mov.b32 $0, 0;
        }}"""
    )


_STORE_BF16, _STORE_FP16 = _store_ptx("bf16x2"), _store_ptx("f16x2")


@triton.jit
def _store_words(
    first: tl.tensor,
    stride: tl.tensor,
    bits: tl.tensor,
    bit: tl.tensor,
    column: tl.tensor,
    g: tl.tensor,
    dtype: tl.constexpr,
) -> None:
    """Where `bit` is set in `bits`, store a word as many strides past `first` as there are bits set below it.

    `tl.store` would first move addresses and values through shared memory into a coalesced layout,
    which costs more than all the rest of the epilogue.
    """
    if _INTERPRETED:
        word = (column << 16) | g.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)
        tl.store(first + _popcount(bits & (bit - 1)).to(tl.int64) * stride, word, (bits & bit) != 0)
    else:
        PTX: tl.constexpr = _STORE_BF16 if dtype == tl.bfloat16 else _STORE_FP16
        operands = [first.to(tl.int64), stride * 4, bits, bit, column << 16, g]
        tl.inline_asm_elementwise(PTX, "=r,l,r,r,r,r,f", operands, tl.int32, False, 1)


@triton.jit
def _column_sums(bits: tl.tensor) -> tl.tensor:
    """Count each bit of [token, part, lane] over the tokens, four to a word. Returns [part, lane, shift, byte]."""
    packed = tl.sum((bits[:, :, :, None] >> tl.arange(0, 8).to(tl.uint32)) & _EVERY_BYTE, 0)
    return (packed[:, :, :, None] >> (tl.arange(0, 4) * 8).to(tl.uint32)) & 0xFF


@triton.jit
def _pack(
    g: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    fired: tl.tensor,
    firing: tl.tensor,
    counted: tl.tensor,
    tile_m: tl.tensor,
    tile_n: tl.tensor,
    tokens: tl.tensor,
    dtype: tl.constexpr,
    NEURONS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Pack the positive entries of a [TILE, BN] accumulator.

    A tensor-core accumulator spreads a row over four lanes: column 8 j + 2 lane + e. Each lane
    notes its 32 signs in one word, so a slot is a population count plus the counts of the lanes
    before it, and no value leaves its registers until it is stored.
    """
    PARTS: tl.constexpr = BN // TILE
    TILES: tl.constexpr = (NEURONS + TILE - 1) // TILE
    padded = tl.cdiv(tokens, TILE) * TILE
    token = tile_m * TILE + tl.arange(0, TILE)
    part = tile_n * PARTS + tl.arange(0, PARTS)
    lane = tl.arange(0, 4)

    g = tl.reshape(g, (TILE, PARTS, 16, 4, 2))
    j, e = tl.arange(0, 16)[None, None, :, None, None], tl.arange(0, 2)[None, None, None, None, :]
    column = 8 * j + 2 * lane[None, None, None, :, None] + e
    bit = (1 << (2 * j + e)).to(tl.uint32)
    # Values up to this one round to zero. NaN fires, as it passes through torch's ReLU.
    live = ~(g <= tl.full((), 2.0**-134 if dtype == tl.bfloat16 else 2.0**-25, tl.float32))
    if NEURONS % BN != 0:
        live &= part[None, :, None, None, None] * TILE + column < NEURONS
    bits = tl.sum(tl.sum(tl.where(live, bit, 0), 4), 2)
    bits = tl.where((token < tokens)[:, None, None], bits, 0)

    # One multiplication turns the four lanes' counts, a byte each, into their running sums.
    shift = (8 * lane).to(tl.uint32)
    running = tl.sum(_popcount(bits) << shift, 2) * _EVERY_BYTE
    before = ((running << 8)[:, :, None] >> shift) & 0xFF
    first = (
        words
        + (part[None, :, None] * TILE + before.to(tl.int32)).to(tl.int64) * padded
        + token[:, None, None]
    )
    _store_words(
        first[:, :, None, :, None], padded, bits[:, :, None, :, None], bit, column, g, dtype
    )
    tl.store(
        counts + part[None, :].to(tl.int64) * padded + token[:, None],
        running >> 24,
        part[None, :] < TILES,
    )

    k = tl.arange(0, 8)[None, None, :, None] + 8 * tl.arange(0, 4)[None, None, None, :]
    neuron = part[:, None, None, None] * TILE + 8 * (k // 2) + 2 * lane[None, :, None, None] + k % 2
    sums = _column_sums(bits)
    tl.store(fired + tile_m.to(tl.int64) * (TILES * TILE) + neuron, sums, neuron < TILES * TILE)
    if firing is not None:
        if counted is not None:
            sums = _column_sums(
                tl.where(tl.load(counted + token, token < tokens, 0)[:, None, None], bits, 0)
            )
        tl.atomic_add(firing + neuron, sums.to(tl.int32), sums != 0, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def twell_gate_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    fired: tl.tensor,
    firing: tl.tensor,
    counted: tl.tensor,
    last_tiles: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    tiles_n: tl.constexpr = (NEURONS + BN - 1) // BN
    tiles_m = tl.cdiv(tokens, TILE)
    todo = tiles_m
    if last_tiles is not None:
        todo = tl.load(last_tiles).to(tl.int32)
    for job in range(tl.program_id(0), todo * tiles_n, tl.num_programs(0)):
        tile_m, tile_n = tl.swizzle2d(job // tiles_n, job % tiles_n, todo, tiles_n, _TILES_PER_BAND)
        tile_m += tiles_m - todo
        total = tl.zeros((TILE, BN), tl.float32)
        for k in range(0, HIDDEN, BK):
            total = tl.dot(x.load([tile_m * TILE, k]), weight.load([tile_n * BN, k]).T, total)
        if bias is not None:
            neuron = tile_n * BN + tl.arange(0, BN)
            total += tl.load(bias + neuron, neuron < NEURONS, 0).to(tl.float32)[None, :]
        _pack(
            total,
            words,
            counts,
            fired,
            firing,
            counted,
            tile_m,
            tile_n,
            tokens,
            x.dtype,
            NEURONS,
            BN,
        )


def _aligned(matrix: Tensor) -> Tensor:
    """The copy engine needs every row to start on 16 bytes."""
    if matrix.shape[1] % 8:
        return F.pad(matrix, (0, -matrix.shape[1] % 8))
    matrix = matrix.as_strided(matrix.shape, (matrix.shape[1], 1))  # a lone row may have any stride
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def twell_gate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    firing: Tensor | None = None,
    counted: Tensor | None = None,
    last_tiles: Tensor | None = None,
) -> Packed:
    """Pack relu(x weightᵀ + bias), for contiguous 16-bit operands.

    Each neuron's number of firings, on the tokens that `counted` marks, is added to `firing`.
    Given `last_tiles`, a count on the device, only that many token tiles at the end are computed,
    and `fired` means nothing.
    """
    (tokens, hidden), neurons = x.shape, len(weight)
    tile, tiles_m, tiles_n = TILE.value, tiling.tile_count(tokens), tiling.tile_count(neurons)
    x, weight = _aligned(x), _aligned(weight)
    packed = Packed(
        x.new_empty(tiles_n, tile, tiles_m * tile, dtype=torch.int32),
        x.new_empty(tiles_n, tiles_m * tile, dtype=torch.int16),
        x.new_empty(tiles_m, tiles_n * tile, dtype=torch.uint8),
    )
    tuning = tiling.tuning(x.device)
    tiles = tuning.gate
    programs = min(tiles_m * tiles_n, tuning.gate_programs_per_sm * tiling.sm_count(x.device))
    twell_gate_kernel[(programs,)](
        TensorDescriptor.from_tensor(x, [tile, tiles.depth]),
        TensorDescriptor.from_tensor(weight, [tiles.width, tiles.depth]),
        bias, *packed, firing, counted, last_tiles, tokens, hidden, neurons, **tiles.options(),
    )  # fmt: skip
    return packed
