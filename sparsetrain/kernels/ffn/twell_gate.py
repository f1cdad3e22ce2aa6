"""The FFN's gate GEMM, relu(x Wᵀ + b), with an epilogue that writes the result as TwELL.

This is the sparse FFN's only dense GEMM. Its result is packed straight from the accumulator's
registers, so no dense activation reaches memory.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels import tiling
from sparsetrain.kernels.block_loads import block_source, load_block
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.kernels.primitives import EVERY_BYTE, INTERPRETED, popcount
from sparsetrain.kernels.tiling import TILE

# This many token tiles walk through the weight together, so that they share it in L2.
_SWIZZLE_GROUP = tl.constexpr(16)


class PackedGate(NamedTuple):
    """The gate's activations in TwELL, as the Triton kernels lay it out.

    Tokens are the innermost dimension, so the few slots in use are contiguous.
    """

    words: Tensor
    """[neuron tiles, TILE slots, padded tokens], int32: column << 16 | value.

    Unused slots are never touched.
    """
    counts: Tensor
    """[neuron tiles, padded tokens], int16: the number of slots in use."""
    fired: Tensor
    """[token tiles, padded neurons], uint8: not zero where a tile's tokens fired a neuron."""


def _store_word_ptx(packed_type: str) -> tl.constexpr:
    """Return the PTX of `_store_words`, which converts each value as `packed_type`.

    Its operands are $1 the address of the lane's first slot, $2 the bytes between slots, $3 the
    lane's bit mask, $4 this value's bit, $5 its column << 16, and $6 the value. $0 is a dummy.
    """
    return tl.constexpr(
        f"""{{
        .reg .pred p; .reg .b32 slot, word; .reg .b64 address;
        and.b32 slot, $3, $4; setp.ne.u32 p, slot, 0;
        sub.u32 slot, $4, 1; and.b32 slot, slot, $3; popc.b32 slot, slot;
        mad.wide.u32 address, slot, $2, $1;
        cvt.rn.{packed_type}.f32 word, 0f00000000, $6; or.b32 word, word, $5;
        @p st.global.b32 [address], word;
        mov.b32 $0, 0;
        }}"""
    )


_STORE_BF16_PTX = _store_word_ptx("bf16x2")
_STORE_FP16_PTX = _store_word_ptx("f16x2")


@triton.jit
def _store_words(
    first_slot_ptrs: tl.tensor,
    slot_stride: tl.tensor,
    bits: tl.tensor,
    bit: tl.tensor,
    column: tl.tensor,
    g: tl.tensor,
    dtype: tl.constexpr,
) -> None:
    """Store the word column << 16 | g wherever `bit` is set in `bits`.

    The word goes as many slots past `first_slot_ptrs` as `bits` has set bits below `bit`. This is
    inline PTX because `tl.store` would first move addresses and values through shared memory into
    a coalesced layout, which costs more than all the rest of the epilogue.
    """
    if INTERPRETED:
        word = (column << 16) | g.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)
        slot = popcount(bits & (bit - 1)).to(tl.int64)
        tl.store(first_slot_ptrs + slot * slot_stride, word, (bits & bit) != 0)
    else:
        PTX: tl.constexpr = _STORE_BF16_PTX if dtype == tl.bfloat16 else _STORE_FP16_PTX
        operands = [first_slot_ptrs.to(tl.int64), slot_stride * 4, bits, bit, column << 16, g]
        tl.inline_asm_elementwise(
            PTX, "=r,l,r,r,r,r,f", operands, dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def _count_over_tokens(bits: tl.tensor) -> tl.tensor:
    """Count on how many tokens each bit of the masks `bits` [token, subtile, lane] is set.

    Returns [subtile, lane, shift, byte], the count for bit 8 × byte + shift. Four bits are summed
    at once, each in its own byte of a word.
    """
    byte_sums = tl.sum((bits[:, :, :, None] >> tl.arange(0, 8).to(tl.uint32)) & EVERY_BYTE, 0)
    return (byte_sums[:, :, :, None] >> (tl.arange(0, 4) * 8).to(tl.uint32)) & 0xFF


@triton.jit
def _pack_epilogue(
    g: tl.tensor,
    words_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    fired_ptr: tl.tensor,
    firing_ptr: tl.tensor,
    token_mask_ptr: tl.tensor,
    tile_m: tl.tensor,
    tile_n: tl.tensor,
    tokens: tl.tensor,
    dtype: tl.constexpr,
    NEURONS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Apply ReLU to the [TILE, BLOCK_N] accumulator `g`, and store its non-zeros as TwELL.

    The accumulator spans one or more TwELL tiles, its subtiles. Tensor cores spread each row of a
    subtile over four lanes, with column 8 j + 2 lane + e for j < 16 and e < 2. Each lane marks
    which of its 32 values fire in one word, at bit 2 j + e. A value's slot is then a population
    count plus the counts of the lanes before it, so no value leaves its register until it is
    stored.
    """
    SUBTILES: tl.constexpr = BLOCK_N // TILE
    NEURON_TILES: tl.constexpr = (NEURONS + TILE - 1) // TILE
    padded_tokens = tl.cdiv(tokens, TILE) * TILE
    token = tile_m * TILE + tl.arange(0, TILE)
    neuron_tile = tile_n * SUBTILES + tl.arange(0, SUBTILES)
    lane = tl.arange(0, 4)

    g = tl.reshape(g, (TILE, SUBTILES, 16, 4, 2))  # [token, subtile, j, lane, e]
    j = tl.arange(0, 16)[None, None, :, None, None]
    e = tl.arange(0, 2)[None, None, None, None, :]
    column = 8 * j + 2 * lane[None, None, None, :, None] + e
    bit = (1 << (2 * j + e)).to(tl.uint32)

    # Activation: ReLU is applied by storing only the values that fire. Values up to this threshold
    # round to zero in `dtype`. NaN fires, as it passes through torch's ReLU.
    fires = ~(g <= tl.full((), 2.0**-134 if dtype == tl.bfloat16 else 2.0**-25, tl.float32))
    if NEURONS % BLOCK_N != 0:
        fires &= neuron_tile[None, :, None, None, None] * TILE + column < NEURONS
    bits = tl.sum(tl.sum(tl.where(fires, bit, 0), 4), 2)  # [token, subtile, lane]
    bits = tl.where((token < tokens)[:, None, None], bits, 0)

    # Find each lane's first slot. With the four lanes' counts in a byte each, one multiplication
    # gives their prefix sums, and the top byte is the total.
    lane_shift = (8 * lane).to(tl.uint32)
    prefix_sums = tl.sum(popcount(bits) << lane_shift, 2) * EVERY_BYTE
    first_slot = ((prefix_sums << 8)[:, :, None] >> lane_shift) & 0xFF
    slot_row = (neuron_tile[None, :, None] * TILE + first_slot.to(tl.int32)).to(tl.int64)
    first_slot_ptrs = words_ptr + slot_row * padded_tokens + token[:, None, None]

    _store_words(
        first_slot_ptrs=first_slot_ptrs[:, :, None, :, None],
        slot_stride=padded_tokens,
        bits=bits[:, :, None, :, None],
        bit=bit,
        column=column,
        g=g,
        dtype=dtype,
    )
    count_ptrs = counts_ptr + neuron_tile[None, :].to(tl.int64) * padded_tokens + token[:, None]
    tl.store(count_ptrs, prefix_sums >> 24, neuron_tile[None, :] < NEURON_TILES)

    # Count each neuron's firings in this token tile. The shapes are [subtile, lane, shift, byte].
    bit_index = tl.arange(0, 8)[None, None, :, None] + 8 * tl.arange(0, 4)[None, None, None, :]
    neuron = (
        neuron_tile[:, None, None, None] * TILE
        + 8 * (bit_index // 2)
        + 2 * lane[None, :, None, None]
        + bit_index % 2
    )
    firing = _count_over_tokens(bits)
    fired_ptrs = fired_ptr + tile_m.to(tl.int64) * (NEURON_TILES * TILE) + neuron
    tl.store(fired_ptrs, firing, neuron < NEURON_TILES * TILE)
    if firing_ptr is not None:
        if token_mask_ptr is not None:
            token_mask = tl.load(token_mask_ptr + token, token < tokens, other=0)
            firing = _count_over_tokens(tl.where(token_mask[:, None, None], bits, 0))
        tl.atomic_add(firing_ptr + neuron, firing.to(tl.int32), firing != 0, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def twell_gate_kernel(
    x_source: tl.tensor_descriptor,  # [tokens, HIDDEN], a `block_source` like the next
    weight_source: tl.tensor_descriptor,  # [NEURONS, HIDDEN]
    x_scale_ptr: tl.tensor,  # this and the next are the scales of FP8 operands, or None
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # [NEURONS], or None
    words_ptr: tl.tensor,  # this and the next two are the fields of a `PackedGate`
    counts_ptr: tl.tensor,
    fired_ptr: tl.tensor,
    firing_ptr: tl.tensor,  # [NEURONS]: the firing counts are added to it. Or None.
    token_mask_ptr: tl.tensor,  # [tokens]: which tokens count in `firing`, or None for all
    last_tiles_ptr: tl.tensor,  # [1]: how many token tiles at the end to compute, or None for all
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    BF16: tl.constexpr,  # whether the result is in bf16, and not in fp16
) -> None:
    """Compute relu(x weightᵀ + bias), and store it as TwELL.

    The programs take the [TILE tokens, BLOCK_N neurons] output tiles in turn, so the grid may have
    any size.
    """
    dtype: tl.constexpr = tl.bfloat16 if BF16 else tl.float16
    tiles_n: tl.constexpr = (NEURONS + BLOCK_N - 1) // BLOCK_N
    all_tiles_m = tl.cdiv(tokens, TILE)
    tiles_m = all_tiles_m
    if last_tiles_ptr is not None:
        tiles_m = tl.load(last_tiles_ptr).to(tl.int32)

    for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        tile_m, tile_n = tl.swizzle2d(
            tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, _SWIZZLE_GROUP
        )
        tile_m += all_tiles_m - tiles_m
        acc = tl.zeros((TILE, BLOCK_N), tl.float32)
        for k in range(0, HIDDEN, BLOCK_K):
            x = load_block(x_source, None, tile_m * TILE, k, TILE, BLOCK_K, False, TMA)
            weight = load_block(
                weight_source, None, tile_n * BLOCK_N, k, BLOCK_N, BLOCK_K, True, TMA
            )
            acc = tl.dot(x, weight, acc)
        if x_scale_ptr is not None:
            acc *= tl.load(x_scale_ptr) * tl.load(weight_scale_ptr)
        if bias_ptr is not None:
            neuron = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
            bias = tl.load(bias_ptr + neuron, neuron < NEURONS, other=0)
            acc += bias.to(tl.float32)[None, :]
        _pack_epilogue(
            acc,
            words_ptr,
            counts_ptr,
            fired_ptr,
            firing_ptr,
            token_mask_ptr,
            tile_m,
            tile_n,
            tokens,
            dtype,
            NEURONS,
            BLOCK_N,
        )


def _align_rows(matrix: Tensor) -> Tensor:
    """Return the contiguous 16-bit `matrix` with every row on a 16-byte boundary."""
    width = matrix.shape[1]
    if width % 8:
        return F.pad(matrix, (0, -width % 8))
    # A matrix of one row counts as contiguous whatever its row stride is.
    matrix = matrix.as_strided(matrix.shape, (width, 1))
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def twell_gate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    firing: Tensor | None = None,
    token_mask: Tensor | None = None,
    last_tiles: Tensor | None = None,
    fp8: Fp8Operands | None = None,
) -> PackedGate:
    """Return relu(x weightᵀ + bias) in TwELL.

    Args:
        x: [tokens, hidden], contiguous, in bf16 or fp16.
        weight: [neurons, hidden], contiguous, in x's dtype.
        bias: [neurons].
        firing: [neurons], int32. Each neuron's number of firings is added to it.
        token_mask: [tokens], bool: the tokens that count in `firing`. By default all do.
        last_tiles: [1], on the device. If given, only that many token tiles at the end are
            computed, and the result's `fired` is not valid.
        fp8: What to multiply in place of x and `weight`, or None.
    """
    tokens, hidden = x.shape
    neurons = len(weight)
    token_tiles = tiling.tile_count(tokens)
    neuron_tiles = tiling.tile_count(neurons)
    padded_tokens = token_tiles * TILE.value
    left = _align_rows(x) if fp8 is None else fp8.x
    right = _align_rows(weight) if fp8 is None else fp8.weight
    packed = PackedGate(
        words=x.new_empty(neuron_tiles, TILE.value, padded_tokens, dtype=torch.int32),
        counts=x.new_empty(neuron_tiles, padded_tokens, dtype=torch.int16),
        fired=x.new_empty(token_tiles, neuron_tiles * TILE.value, dtype=torch.uint8),
    )
    tuning = tiling.tuning(x.device)
    config = tuning.gate
    block_k = config.block_k * (1 if fp8 is None else 2)  # A stage has the same bytes.
    programs = token_tiles * ceil_div(neurons, config.block_n)
    # There are seldom any last tiles, and a full grid would take a while to find that out.
    programs_per_sm = tuning.gate_programs_per_sm or (None if last_tiles is None else 2)
    if programs_per_sm is not None:
        programs = min(programs, programs_per_sm * tiling.sm_count(x.device))
    twell_gate_kernel[(programs,)](
        x_source=block_source(left, TILE.value, block_k, tuning.tma),
        weight_source=block_source(right, config.block_n, block_k, tuning.tma),
        x_scale_ptr=None if fp8 is None else fp8.x_scale,
        weight_scale_ptr=None if fp8 is None else fp8.weight_scale,
        bias_ptr=bias,
        words_ptr=packed.words,
        counts_ptr=packed.counts,
        fired_ptr=packed.fired,
        firing_ptr=firing,
        token_mask_ptr=token_mask,
        last_tiles_ptr=last_tiles,
        tokens=tokens,
        HIDDEN=hidden,
        NEURONS=neurons,
        BLOCK_N=config.block_n,
        BLOCK_K=block_k,
        TMA=tuning.tma,
        BF16=x.dtype == torch.bfloat16,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return packed
