"""A Linear layer for a few tokens that reads only the weight columns whose input is not zero.

This is the down projection, the second of the two kernels that decode an FFN. It builds no list of
the columns in use. It marks them in one 32-bit word for each stripe of 32 inputs, and each round
takes the lowest set bit of every word (drawn with stripes of 4):

    stripes   | . a . b | . . . . | c . . . | . d e . |
    round 1   |    a    |         |    c    |    d    |
    round 2   |    b    |         |         |    e    |

There are as many rounds as the fullest word has bits, and the loads of several rounds are in flight
together.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels.primitives import popcount
from sparsetrain.kernels.tiling import supports_pdl

MAX_TOKENS = 16
"""The most tokens that the decoding kernels take. More than one token is padded to this many."""


class _SkipColumnsConfig(NamedTuple):
    """A launch configuration. The loads of rounds overlap by `unroll` or by `num_stages`."""

    block_n: int
    """The number of outputs that a program owns: 8, 16 or 32."""
    stripes: int
    """The number of stripes that one pass over the inputs covers."""
    unroll: int
    """The number of rounds that are loaded into registers together."""
    num_warps: int
    num_stages: int


_ONE_TOKEN = _SkipColumnsConfig(block_n=32, stripes=256, unroll=3, num_warps=16, num_stages=1)
_SEVERAL_TOKENS = _SkipColumnsConfig(block_n=16, stripes=256, unroll=1, num_warps=4, num_stages=5)


@triton.jit(do_not_specialize=["tokens"])
def skip_columns_kernel(
    values_ptr: tl.tensor,  # [INPUTS, BLOCK_M]
    used_ptr: tl.tensor,  # [INPUTS]: zero where an input is skipped
    columns_ptr: tl.tensor,  # [INPUTS, OUTPUTS]
    bias_ptr: tl.tensor,  # [OUTPUTS], or None
    y_ptr: tl.tensor,  # [tokens, OUTPUTS]
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    USE_PDL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STRIPES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Compute y = valuesᵀ columns + bias over the inputs in use.

    A program owns BLOCK_N outputs of all tokens and sums over all inputs, so nothing is atomic and
    the order of summation is fixed. A round gathers a [STRIPES, BLOCK_N] tile of weights, with one
    row from each stripe. One token (BLOCK_M = 1) accumulates that tile elementwise and reduces it
    at the end. Several tokens use the tensor cores, with a [BLOCK_M, BLOCK_N] accumulator.
    """
    token = tl.arange(0, BLOCK_M)[:, None]
    lane = tl.arange(0, BLOCK_N)[None, :]
    n = tl.program_id(0) * BLOCK_N + lane
    acc = tl.zeros((STRIPES if BLOCK_M == 1 else BLOCK_M, BLOCK_N), tl.float32)
    if USE_PDL:
        gdc_wait()
    for start in range(0, INPUTS, 32 * STRIPES):
        # Build each stripe's word. The flags are loaded in the shape of the weight tile, so that
        # no word has to move between threads.
        stripe_start = start + 32 * tl.arange(0, STRIPES)[:, None]
        bits = tl.zeros((STRIPES, BLOCK_N), tl.uint32)
        for first_bit in tl.static_range(0, 32, BLOCK_N):
            used = tl.load(
                used_ptr + stripe_start + first_bit + lane,
                stripe_start + first_bit + lane < INPUTS,
                other=0,
            )
            bits |= (used.to(tl.float32) != 0).to(tl.uint32) << (first_bit + lane).to(tl.uint32)
        words = tl.sum(bits, 1, keep_dims=True)  # [STRIPES, 1]

        for _round in range(0, tl.max(popcount(words).to(tl.int32)), UNROLL):
            # Issue the loads of UNROLL rounds before any of them is used.
            loaded = ()
            for _ in tl.static_range(UNROLL):
                # The input at each word's lowest set bit.
                k = stripe_start + popcount(words ^ (words - 1)).to(tl.int64) - 1
                active = words != 0
                weights = tl.load(columns_ptr + k * OUTPUTS + n, active & (n < OUTPUTS), other=0)
                if BLOCK_M == 1:
                    inputs = tl.load(values_ptr + k, active, other=0)
                else:
                    inputs = tl.load(values_ptr + k.T * BLOCK_M + token, active.T, other=0)
                loaded += ((inputs, weights),)  # type: ignore[assignment]
                words &= words - 1  # clears the lowest set bit
            for index in tl.static_range(UNROLL):
                inputs, weights = loaded[index]
                if BLOCK_M == 1:
                    acc += inputs.to(tl.float32) * weights.to(tl.float32)
                else:
                    acc = tl.dot(inputs, weights, acc)

    if BLOCK_M == 1:
        acc = tl.sum(acc, 0, keep_dims=True)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + n, n < OUTPUTS).to(tl.float32)
    tl.store(y_ptr + token * OUTPUTS + n, acc, (token < tokens) & (n < OUTPUTS))


def skip_columns(
    values: Tensor, used: Tensor, columns: Tensor, bias: Tensor | None, tokens: int
) -> Tensor:
    """Return valuesᵀ columns + bias, as [tokens, outputs]. All tensors are contiguous.

    Args:
        values: [inputs, 1] for one token, and otherwise [inputs, MAX_TOKENS].
        used: [inputs], zero where a column is to be skipped. One token's `values` can serve.
        columns: [inputs, outputs], the transpose of an `nn.Linear`'s weight.
        bias: [outputs].
        tokens: How many of the tokens in `values` are not padding.
    """
    inputs, outputs = columns.shape
    use_pdl = supports_pdl(values.device)
    config = _ONE_TOKEN if tokens == 1 else _SEVERAL_TOKENS
    y = values.new_empty(tokens, outputs)
    skip_columns_kernel[(ceil_div(outputs, config.block_n),)](
        values_ptr=values,
        used_ptr=used,
        columns_ptr=columns,
        bias_ptr=bias,
        y_ptr=y,
        tokens=tokens,
        INPUTS=inputs,
        OUTPUTS=outputs,
        USE_PDL=use_pdl,
        BLOCK_M=values.shape[1],
        BLOCK_N=config.block_n,
        STRIPES=min(config.stripes, max(16, triton.next_power_of_2(ceil_div(inputs, 32)))),
        UNROLL=config.unroll,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=use_pdl,
    )
    return y
