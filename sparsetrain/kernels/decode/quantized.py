"""A Linear layer on 4-bit or 8-bit weights, for inputs of 16 bits: a GEMV, a GEMM, and expanding.

    x            [tokens, INPUTS]
    words        int32 [outputs, INPUTS × BITS / 32]
    scales       [outputs, INPUTS / GROUP], and so are the uint8 zero points
    y            [tokens, outputs]

A fourth kernel is two GEMVs in one, for the gate and the fired rows of up in a ReLU FFN.

All work on tiles of BLOCK_N rows and BLOCK_K inputs. In the GEMVs and the GEMM, a program sums over
all inputs of its rows, so nothing is atomic and results repeat bit for bit.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.kernels.tiling import supports_pdl

_MIN_BLOCK_M = 16  # The tensor cores' smallest tile.
_MAX_BLOCK_M = 64


class _QuantizedConfig(NamedTuple):
    """A launch configuration."""

    block_n: int
    """The number of outputs in a tile."""
    block_k: int
    """The number of inputs in a tile."""
    num_warps: int
    num_stages: int


# The GEMVs and the GEMMs were timed on an H100 with a 13B's layers.
_GEMV = _QuantizedConfig(block_n=8, block_k=1024, num_warps=4, num_stages=1)
_BYTE_GEMV = _GEMV._replace(block_n=4)
_GEMM = _QuantizedConfig(block_n=64, block_k=128, num_warps=4, num_stages=3)
# The first is for up to 16 tokens.
_NARROW_BYTE_GEMM = _QuantizedConfig(block_n=32, block_k=128, num_warps=2, num_stages=6)
_BYTE_GEMM = _QuantizedConfig(block_n=64, block_k=128, num_warps=4, num_stages=4)
# A small FFN has too few tiles of `_GEMV` to fill the GPU. This was timed on the 1.5B.
_SMALL_HIDDEN = _GEMV._replace(block_n=2)
_MAX_SMALL_NEURONS = 8192
_EXPAND = _QuantizedConfig(block_n=4, block_k=1024, num_warps=4, num_stages=1)


@triton.jit
def _code(words: tl.tensor, zero: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Return each word's code number INDEX minus `zero`, in fp32.

    Converting an integer is slow. So the code stays where it is in its half of the word, and gets
    the exponent under which its lowest bit is worth 1. That float is a power of two plus the code.
    """
    position: tl.constexpr = INDEX * BITS % 16
    half = words >> (INDEX * BITS - position)
    bits = (half & (((1 << BITS) - 1) << position)) | ((127 + 23 - position) << 23)
    return bits.to(tl.float32, bitcast=True) - (zero + (1 << (23 - position)))


@triton.jit
def _load_group(
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,
    group: tl.tensor,
    exists: tl.tensor,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scales and the zero points of these groups in fp32. A missing scale is zero."""
    scales = tl.load(scales_ptr + group, exists, other=0).to(tl.float32)
    if zero_points_ptr is None:
        zero = tl.full((), 1 << (BITS - 1), tl.float32)
    else:
        zero = tl.load(zero_points_ptr + group, exists, other=0).to(tl.float32)
    return scales, zero


@triton.jit
def _load_tile(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,
    rows: tl.tensor,  # [BLOCK_N], all of which exist
    start: tl.tensor,  # the first input
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return a [BLOCK_N, BLOCK_K] tile of the dense matrix. Past the end of a row, it is zero."""
    PER_WORD: tl.constexpr = 32 // BITS
    # A span lies within one group. If it can, it has 32 inputs, which make one 16-byte load.
    SPAN: tl.constexpr = 32 if GROUP % 32 == 0 else 8
    SPANS: tl.constexpr = BLOCK_K // SPAN
    row = rows.to(tl.int64)[:, None, None]
    span = start // SPAN + tl.arange(0, SPANS)[None, :, None]
    word = span * (SPAN // PER_WORD) + tl.arange(0, SPAN // PER_WORD)[None, None, :]
    exists = span < INPUTS // SPAN
    words = tl.load(words_ptr + row * (INPUTS // PER_WORD) + word, exists, other=0)
    group = row * (INPUTS // GROUP) + span // (GROUP // SPAN)
    scales, zero = _load_group(scales_ptr, zero_points_ptr, group, exists, BITS)

    # Each `join` adds a last axis, so the outermost one pairs neighbouring codes.
    STEP: tl.constexpr = PER_WORD // 2
    even = tl.join(_code(words, zero, 0, BITS), _code(words, zero, STEP, BITS))
    odd = tl.join(_code(words, zero, 1, BITS), _code(words, zero, STEP + 1, BITS))
    if BITS == 4:
        even = tl.join(even, tl.join(_code(words, zero, 2, BITS), _code(words, zero, 6, BITS)))
        odd = tl.join(odd, tl.join(_code(words, zero, 3, BITS), _code(words, zero, 7, BITS)))
    tile = tl.join(even, odd).reshape(rows.shape[0], SPANS, SPAN) * scales
    return tile.to(scales_ptr.dtype.element_ty).reshape(rows.shape[0], BLOCK_K)


@triton.jit
def _load_byte_tile(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Like `_load_tile` for 8 bits and a tile within one group.

    Nothing is reshaped, so Triton pipelines the bytes and unpacks them in the MMA's registers. A
    code less its zero point is exact in 16 bits, so each weight is still rounded only once.
    """
    dtype: tl.constexpr = scales_ptr.dtype.element_ty
    row = rows.to(tl.int64)[:, None]
    bytes_ptr = words_ptr.to(tl.pointer_type(tl.int8))
    codes = tl.load(bytes_ptr + row * INPUTS + start + tl.arange(0, BLOCK_K)[None, :])
    steps = (codes ^ -128).to(dtype)  # Flipping the top bit subtracts the middle code.
    group = row * (INPUTS // GROUP) + start // GROUP
    if zero_points_ptr is not None:
        steps -= (tl.load(zero_points_ptr + group).to(tl.int32) - 128).to(dtype)
    return steps * tl.load(scales_ptr + group)


@triton.jit
def _multiply_rows(
    x_ptr: tl.tensor,  # int64 [INPUTS / 4]: four inputs in each
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    first_row: tl.tensor,
    wanted: tl.tensor,  # [BLOCK_N]: the rows to read, or None for all of them below END_ROW
    END_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return BLOCK_N outputs of one token in fp32. A word's sum is scaled, and not each weight."""
    PER_WORD: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = INPUTS // PER_WORD
    BLOCK_WORDS: tl.constexpr = BLOCK_K // PER_WORD
    n = first_row + tl.arange(0, BLOCK_N)
    # The tile is loaded flat. In two dimensions, Triton 3.6 gives the scales a layout of their own.
    place = tl.arange(0, BLOCK_N * BLOCK_WORDS)
    row = first_row.to(tl.int64) + (place // BLOCK_WORDS).to(tl.int64)
    if wanted is not None:
        # Each thread gets all the flags as the bits of one number, so that no tile has to move.
        wanted_bits = tl.sum(wanted.to(tl.int32) << tl.arange(0, BLOCK_N))
    acc = tl.zeros((BLOCK_N, BLOCK_WORDS), tl.float32)
    for start in range(0, WORDS, BLOCK_WORDS):
        column = start + place % BLOCK_WORDS
        in_matrix = column < WORDS
        if wanted is not None:
            in_matrix &= (wanted_bits >> (place // BLOCK_WORDS)) & 1 != 0
        elif END_ROW % BLOCK_N:
            in_matrix &= row < END_ROW
        words = tl.load(words_ptr + row * WORDS + column, in_matrix, other=0)
        group = row * (INPUTS // GROUP) + column // (GROUP // PER_WORD)
        scales, zero = _load_group(scales_ptr, zero_points_ptr, group, in_matrix, BITS)

        word = start + tl.arange(0, BLOCK_WORDS)
        total = tl.zeros_like(acc)
        for index in tl.static_range(PER_WORD):
            if index % 4 == 0:
                four = tl.load(x_ptr + word * (PER_WORD // 4) + index // 4, word < WORDS, other=0)
            x_bits = (four >> (index % 4 * 16)).to(tl.int16)
            x = x_bits.to(scales_ptr.dtype.element_ty, bitcast=True)
            codes = _code(words, zero, index, BITS).reshape(BLOCK_N, BLOCK_WORDS)
            total = tl.fma(codes, x.to(tl.float32)[None, :], total)
        acc = tl.fma(total, scales.reshape(BLOCK_N, BLOCK_WORDS), acc)
    y = tl.sum(acc, 1)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + n, n < END_ROW, other=0).to(tl.float32)
    return y


# Each thread takes one word of each row. If Triton knew these pointers to be aligned, it would
# widen their loads differently, and pass every weight through shared memory to meet its input.
@triton.jit(do_not_specialize_on_alignment=["x_ptr", "words_ptr"])
def quantized_gemv_kernel(
    x_ptr: tl.tensor,  # int64 [INPUTS / 4]
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    y_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute BLOCK_N outputs of one token."""
    first = tl.program_id(0) * BLOCK_N
    y = _multiply_rows(
        x_ptr, words_ptr, scales_ptr, zero_points_ptr, bias_ptr, first, None,
        OUTPUTS, INPUTS, GROUP, BITS, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    n = first + tl.arange(0, BLOCK_N)
    tl.store(y_ptr + n, y, n < OUTPUTS)


@triton.jit(do_not_specialize_on_alignment=["x_ptr", "words_ptr"])
def quantized_hidden_kernel(
    x_ptr: tl.tensor,  # int64 [INPUTS / 4]
    words_ptr: tl.tensor,  # the gate's rows, and then those of up
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    h_ptr: tl.tensor,  # [OUTPUTS / 2]
    SQUARED: tl.constexpr,  # whether the ReLU is squared
    USE_PDL: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute h = relu(gate x) ⊙ up x for BLOCK_N neurons. Only fired rows of up are read."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    NEURONS: tl.constexpr = OUTPUTS // 2
    first = tl.program_id(0) * BLOCK_N
    neuron = first + tl.arange(0, BLOCK_N)
    g = _multiply_rows(
        x_ptr, words_ptr, scales_ptr, zero_points_ptr, bias_ptr, first, None,
        NEURONS, INPUTS, GROUP, BITS, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    g = g.to(h_ptr.dtype.element_ty).to(tl.float32)  # as a separate layer would round it
    fired = ~(g <= 0) & (neuron < NEURONS)  # NaN fires too.
    h = g * g if SQUARED else g
    if tl.max(fired.to(tl.int32)) != 0:
        h *= _multiply_rows(
            x_ptr, words_ptr, scales_ptr, zero_points_ptr, bias_ptr, NEURONS + first, fired,
            OUTPUTS, INPUTS, GROUP, BITS, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    tl.store(h_ptr + neuron, tl.where(fired, h, 0), neuron < NEURONS)


@triton.jit(do_not_specialize=["tokens"])
def quantized_gemm_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,  # or None
    bias_ptr: tl.tensor,  # or None
    y_ptr: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute a [BLOCK_N, BLOCK_M] tile of yᵀ on tensor cores, from the expanded weights."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(n, OUTPUTS - 1)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    k = tl.arange(0, BLOCK_K)[:, None]
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        if BITS == 8 and GROUP % BLOCK_K == 0:
            tile = _load_byte_tile(
                words_ptr, scales_ptr, zero_points_ptr, rows, start, INPUTS, GROUP, BLOCK_K
            )
        else:
            tile = _load_tile(
                words_ptr, scales_ptr, zero_points_ptr, rows, start, INPUTS, GROUP, BITS, BLOCK_K
            )
        exists = (token < tokens) & (start + k < INPUTS)
        x = tl.load(x_ptr + token * INPUTS + start + k, exists, other=0)
        acc = tl.dot(tile, x, acc)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + rows).to(tl.float32)[:, None]
    tl.store(y_ptr + token * OUTPUTS + n[:, None], acc, (token < tokens) & (n[:, None] < OUTPUTS))


@triton.jit
def quantized_expand_kernel(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,  # or None
    dense_ptr: tl.tensor,  # [OUTPUTS, INPUTS]
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write one tile of the dense matrix."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(n, OUTPUTS - 1)
    start = tl.program_id(1) * BLOCK_K
    tile = _load_tile(
        words_ptr, scales_ptr, zero_points_ptr, rows, start, INPUTS, GROUP, BITS, BLOCK_K
    )
    k = start + tl.arange(0, BLOCK_K)[None, :]
    row = n.to(tl.int64)[:, None]
    tl.store(dense_ptr + row * INPUTS + k, tile, (row < OUTPUTS) & (k < INPUTS))


def _weight_arguments(weight: QuantizedMatrix, config: _QuantizedConfig) -> dict[str, Any]:
    """Return the arguments that all the kernels take."""
    outputs, inputs = weight.shape
    return {
        "words_ptr": weight.words,
        "scales_ptr": weight.scales,
        "zero_points_ptr": None if weight.is_symmetric else weight.zero_points,
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "GROUP": weight.group_size,
        "BITS": weight.bits,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }


def _gemm_config(weight: QuantizedMatrix, tokens: int) -> _QuantizedConfig:
    if weight.bits != 8 or weight.group_size % 32:  # A tile of bytes lies within one group.
        return _GEMM
    config = _NARROW_BYTE_GEMM if tokens <= _MIN_BLOCK_M else _BYTE_GEMM
    return config._replace(block_k=math.gcd(weight.group_size, config.block_k))


def _in_fours(x: Tensor) -> Tensor:
    """Return one token with four inputs in each int64."""
    return (x.clone() if x.storage_offset() % 4 else x).flatten().view(torch.int64)


def quantized_linear(x: Tensor, weight: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    """Return `F.linear` for x [tokens, inputs]. All tensors are contiguous, and none is empty."""
    tokens = len(x)
    outputs = weight.shape[0]
    y = x.new_empty(tokens, outputs)
    if tokens == 1:
        config = _BYTE_GEMV if weight.bits == 8 else _GEMV
        quantized_gemv_kernel[(ceil_div(outputs, config.block_n),)](
            x_ptr=_in_fours(x),
            bias_ptr=bias,
            y_ptr=y,
            **_weight_arguments(weight, config),
        )
        return y
    config = _gemm_config(weight, tokens)
    block_m = min(max(triton.next_power_of_2(tokens), _MIN_BLOCK_M), _MAX_BLOCK_M)
    quantized_gemm_kernel[(ceil_div(outputs, config.block_n), ceil_div(tokens, block_m))](
        x_ptr=x,
        bias_ptr=bias,
        y_ptr=y,
        tokens=tokens,
        BLOCK_M=block_m,
        **_weight_arguments(weight, config),
    )
    return y


def quantized_hidden(
    x: Tensor, gate_and_up: QuantizedMatrix, bias: Tensor | None, squared: bool
) -> Tensor:
    """Return relu(x gateᵀ) ⊙ x upᵀ for x [1, inputs]. All tensors are contiguous."""
    neurons = gate_and_up.shape[0] // 2
    h = x.new_empty(1, neurons)
    use_pdl = supports_pdl(x.device)
    config = _SMALL_HIDDEN if neurons <= _MAX_SMALL_NEURONS else _GEMV
    quantized_hidden_kernel[(ceil_div(neurons, config.block_n),)](
        x_ptr=_in_fours(x),
        bias_ptr=bias,
        h_ptr=h,
        SQUARED=squared,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        **_weight_arguments(gate_and_up, config),
    )
    return h


def expand(weight: QuantizedMatrix) -> Tensor:
    """Return `weight.to_dense()`."""
    outputs, inputs = weight.shape
    dense = weight.scales.new_empty(outputs, inputs)
    grid = (ceil_div(outputs, _EXPAND.block_n), ceil_div(inputs, _EXPAND.block_k))
    quantized_expand_kernel[grid](dense_ptr=dense, **_weight_arguments(weight, _EXPAND))
    return dense
