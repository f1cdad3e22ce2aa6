"""A Linear layer for a few tokens that reads only the weight columns whose input is not zero.

A program owns some outputs and sums over all inputs, so nothing is atomic and the order is fixed. It makes no list of
the columns in use. It notes them in one word for each stripe of 32, and a round takes the lowest bit of every word:

    stripes   | . a . b | . . . . | c . . . | . d e . |     stripes of 4, for the picture
    round 1   |    a    |         |    c    |    d    |
    round 2   |    b    |         |         |    e    |

The loads of several rounds are in flight together, and there are as many rounds as the fullest word has bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from sparsetrain.kernels.ffn.twell_gate import _popcount
from sparsetrain.kernels.tiling import supports_pdl

FEW = 16
"""Several tokens are padded to this many."""


class Rounds(NamedTuple):
    """A program takes 8, 16 or 32 `outputs`. It loads rounds `together` into registers, or in pipelined `stages`."""

    outputs: int
    stripes: int
    together: int
    warps: int
    stages: int


class Tuning(NamedTuple):
    one: Rounds
    several: Rounds


TUNING = Tuning(one=Rounds(32, 256, 3, 16, 1), several=Rounds(16, 256, 1, 4, 5))


@triton.jit(do_not_specialize=["tokens"])
def skip_columns_kernel(
    values: tl.tensor,
    used: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EARLY: tl.constexpr,
    BT: tl.constexpr,
    BN: tl.constexpr,
    STRIPES: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    t, lane = tl.arange(0, BT)[:, None], tl.arange(0, BN)[None, :]
    n = tl.program_id(0) * BN + lane
    total = tl.zeros((STRIPES if BT == 1 else BT, BN), tl.float32)
    if EARLY:
        gdc_wait()
    for start in range(0, INPUTS, 32 * STRIPES):
        first = start + 32 * tl.arange(0, STRIPES)[:, None]
        bits = tl.zeros((STRIPES, BN), tl.uint32)
        for part in tl.static_range(
            0, 32, BN
        ):  # shaped like the weights, so that no word has to change threads
            flags = (
                tl.load(used + first + part + lane, first + part + lane < INPUTS, 0).to(tl.float32)
                != 0
            )
            bits |= flags.to(tl.uint32) << (part + lane).to(tl.uint32)
        words = tl.sum(bits, 1, keep_dims=True)
        for _round in range(0, tl.max(_popcount(words).to(tl.int32)), TOGETHER):
            loaded = ()
            for _ in tl.static_range(TOGETHER):
                k, live = first + _popcount(words ^ (words - 1)).to(tl.int64) - 1, words != 0
                weights = tl.load(columns + k * OUTPUTS + n, live & (n < OUTPUTS), 0)
                inputs = (
                    tl.load(values + k, live, 0)
                    if BT == 1
                    else tl.load(values + k.T * BT + t, live.T, 0)
                )
                loaded += ((inputs, weights),)  # type: ignore[assignment]
                words &= words - 1
            for at in tl.static_range(TOGETHER):
                inputs, weights = loaded[at]
                if BT == 1:
                    total += inputs.to(tl.float32) * weights.to(tl.float32)
                else:
                    total = tl.dot(inputs, weights, total)
    if BT == 1:
        total = tl.sum(total, 0, keep_dims=True)
    if bias is not None:
        total += tl.load(bias + n, n < OUTPUTS).to(tl.float32)
    tl.store(y + t * OUTPUTS + n, total, (t < tokens) & (n < OUTPUTS))


def skip_columns(
    values: Tensor, used: Tensor, columns: Tensor, bias: Tensor | None, tokens: int
) -> Tensor:
    """Return valuesᵀ columns + bias, as [tokens, outputs]. All tensors are contiguous.

    Args:
        values: [inputs, 1] for one token, and otherwise [inputs, FEW].
        used: [inputs], zero where a column is to be skipped. One token's `values` will do.
        columns: [inputs, outputs], the transpose of what `nn.Linear` holds.
        bias: [outputs].
        tokens: How many of the tokens in `values` are real.
    """
    (inputs, outputs), early = columns.shape, supports_pdl(values.device)
    rounds, y = TUNING.one if tokens == 1 else TUNING.several, values.new_empty(tokens, outputs)
    stripes = min(rounds.stripes, max(16, triton.next_power_of_2(triton.cdiv(inputs, 32))))
    skip_columns_kernel[(triton.cdiv(outputs, rounds.outputs),)](
        values, used, columns, bias, y, tokens, inputs, outputs, early, values.shape[1],
        rounds.outputs, stripes, rounds.together, num_warps=rounds.warps, num_stages=rounds.stages, launch_pdl=early,
    )  # fmt: skip
    return y
