"""A block's hidden activations for a few tokens: all of gate streams past, and only the fired rows of up.

One token is multiplied on CUDA cores, with whole rows in flight. More are padded to `FEW`, for the tensor cores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparsetrain.kernels.decode.skip_columns import FEW
from sparsetrain.kernels.tiling import Tiles, supports_pdl


class Tuning(NamedTuple):
    """A program takes `width` neurons, `depth` features at a time."""

    one: Tiles
    several: Tiles


TUNING = Tuning(one=Tiles(1, 2048, 4, 1), several=Tiles(32, 256, 4, 4))


@triton.jit
def _products(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    neuron: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    BT: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """x weightᵀ + bias as [BT, neurons], rounded as a dense product would be. Reads only the `wanted` rows."""
    t, rows = tl.arange(0, BT)[:, None], weight + neuron[:, None] * HIDDEN
    total = tl.zeros((BT, neuron.shape[0]), tl.float32)
    if bias is not None:
        total += tl.load(bias + neuron, wanted, 0).to(tl.float32)[None, :]
    for start in range(0, HIDDEN, BK):
        k = start + tl.arange(0, BK)[None, :]
        w = tl.load(rows + k, wanted[:, None] & (k < HIDDEN), 0, eviction_policy="evict_first")
        if BT == 1:
            total += tl.sum(w.to(tl.float32) * tl.load(x + k, k < HIDDEN, 0).to(tl.float32), 1)[
                None, :
            ]
        else:
            total = tl.dot(tl.load(x + t * HIDDEN + k, (t < tokens) & (k < HIDDEN), 0), w.T, total)
    return total.to(x.dtype.element_ty).to(tl.float32)


@triton.jit
def _prefetch(matrix: tl.tensor, row: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Start these rows on their way to L2."""
    for start in tl.static_range(0, WIDTH, 2048):
        k = start + 32 * tl.arange(0, 64)[None, :]
        operands = [matrix + row[:, None] * WIDTH + k, (wanted[:, None] & (k < WIDTH)).to(tl.int32)]
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r", operands, tl.int32, False, 1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def few_hidden_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_bias: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    hidden: tl.tensor,
    used: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    EARLY: tl.constexpr,
    BT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    t, neuron = tl.arange(0, BT)[:, None], tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    inside = neuron < NEURONS
    h = _products(x, gate, gate_bias, neuron, inside, tokens, HIDDEN, BT, BK)
    fired = ~(h <= 0) & (t < tokens) & inside[None, :]  # NaN fires
    anywhere = tl.max(fired.to(tl.int32), 0)
    if tl.max(anywhere) != 0:
        if down is not None:
            _prefetch(down, neuron, anywhere != 0, HIDDEN)
        if up is not None:
            h *= _products(x, up, up_bias, neuron, anywhere != 0, tokens, HIDDEN, BT, BK)
    tl.store(hidden + neuron[None, :] * BT + t, tl.where(fired, h, 0), inside[None, :])
    if BT > 1:
        tl.store(used + neuron, anywhere, inside)


def few_hidden(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return relu(x gateᵀ) ⊙ x upᵀ for 1 to `FEW` tokens, as the `values` and `used` of `skip_columns`.

    All tensors are contiguous. The fired rows of `down` [neurons, hidden] are only fetched into L2.
    """
    (tokens, features), neurons = x.shape, len(gate)
    padded, tiles = (1, TUNING.one) if tokens == 1 else (FEW, TUNING.several)
    tiles = tiles._replace(depth=min(tiles.depth, max(16, triton.next_power_of_2(features))))
    hidden, early = x.new_empty(neurons, padded), supports_pdl(x.device)
    used = hidden if tokens == 1 else x.new_empty(neurons, dtype=torch.int16)
    few_hidden_kernel[(triton.cdiv(neurons, tiles.width),)](
        x, gate, up, gate_bias, up_bias, down if early else None, hidden, used, tokens, features, neurons,
        early, padded, launch_pdl=early, **tiles.options(),
    )  # fmt: skip
    return hidden, used
