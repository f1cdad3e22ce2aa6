"""The FFN's hidden activations for a few tokens: the first of the two kernels that decode an FFN.

It reads all of the gate weight, but only those rows of the up weight whose neuron fired. One token
is a GEMV on CUDA cores, with whole rows in flight. Several tokens are padded to `MAX_TOKENS`, and
use the tensor cores. `skip_columns` then applies the down projection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels.decode.skip_columns import MAX_TOKENS
from sparsetrain.kernels.tiling import GemmConfig, supports_pdl

_ONE_TOKEN = GemmConfig(block_n=1, block_k=2048, num_warps=4, num_stages=1)
_SEVERAL_TOKENS = GemmConfig(block_n=32, block_k=256, num_warps=4, num_stages=4)

# Prefetches the address $1 into L2 if $2 is not zero. Triton wants a result, so $0 is a dummy.
_PREFETCH_PTX = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
)


@triton.jit
def _project(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    neuron: tl.tensor,
    neuron_mask: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return x weightᵀ + bias for the given neurons, as fp32 [BLOCK_M, neurons].

    Only the rows of the weight in `neuron_mask` are read. The result is rounded to x's dtype, as
    that of a dense GEMM would be.
    """
    token = tl.arange(0, BLOCK_M)[:, None]
    row_ptrs = weight_ptr + neuron[:, None] * HIDDEN
    acc = tl.zeros((BLOCK_M, neuron.shape[0]), tl.float32)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + neuron, neuron_mask, other=0).to(tl.float32)[None, :]
    for start in range(0, HIDDEN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        w = tl.load(
            row_ptrs + k,
            neuron_mask[:, None] & (k < HIDDEN),
            other=0,
            eviction_policy="evict_first",  # each weight is read only once
        )
        if BLOCK_M == 1:
            terms = w.to(tl.float32) * tl.load(x_ptr + k, k < HIDDEN, other=0).to(tl.float32)
            acc += tl.sum(terms, 1)[None, :]
        else:
            x = tl.load(x_ptr + token * HIDDEN + k, (token < tokens) & (k < HIDDEN), other=0)
            acc = tl.dot(x, w.T, acc)
    return acc.to(x_ptr.dtype.element_ty).to(tl.float32)


@triton.jit
def _prefetch_rows(
    matrix_ptr: tl.tensor, row: tl.tensor, row_mask: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Prefetch into L2 those of the given rows of a [rows, WIDTH] matrix that are in `row_mask`."""
    for start in tl.static_range(0, WIDTH, 2048):
        k = start + 32 * tl.arange(0, 64)[None, :]  # one address in every 64 bytes
        address = matrix_ptr + row[:, None] * WIDTH + k
        enabled = (row_mask[:, None] & (k < WIDTH)).to(tl.int32)
        tl.inline_asm_elementwise(
            _PREFETCH_PTX, "=r,l,r", [address, enabled], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit(do_not_specialize=["tokens"])
def few_hidden_kernel(
    x_ptr: tl.tensor,  # [tokens, HIDDEN]
    gate_ptr: tl.tensor,  # [NEURONS, HIDDEN]
    up_ptr: tl.tensor,  # [NEURONS, HIDDEN], or None if the FFN is not gated
    gate_bias_ptr: tl.tensor,  # [NEURONS], or None
    up_bias_ptr: tl.tensor,  # [NEURONS], or None
    down_ptr: tl.tensor,  # [NEURONS, HIDDEN], only to be prefetched, or None
    h_ptr: tl.tensor,  # [NEURONS, BLOCK_M]
    fired_ptr: tl.tensor,  # [NEURONS]: whether any token fired a neuron. Unused for one token.
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    SQUARED: tl.constexpr,  # whether the ReLU is squared
    USE_PDL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute h = relu(x gateᵀ) ⊙ x upᵀ, and store it transposed.

    A program owns BLOCK_N neurons for all tokens, as a [BLOCK_M, BLOCK_N] tile, and walks along
    their weight rows BLOCK_K features at a time. BLOCK_M is the padded number of tokens.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.arange(0, BLOCK_M)[:, None]
    neuron = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    neuron_mask = neuron < NEURONS
    g = _project(
        x_ptr, gate_ptr, gate_bias_ptr, neuron, neuron_mask, tokens, HIDDEN, BLOCK_M, BLOCK_K
    )

    # Activation: ReLU passes g where it fires, and the store zeroes the rest. NaN fires too.
    h = g * g if SQUARED else g
    fired = ~(g <= 0) & (token < tokens) & neuron_mask[None, :]
    any_fired = tl.max(fired.to(tl.int32), 0)  # [BLOCK_N]

    # Only the rows of neurons that fired are read, here from up and in the next kernel from down.
    if tl.max(any_fired) != 0:
        if down_ptr is not None:
            _prefetch_rows(down_ptr, neuron, any_fired != 0, HIDDEN)
        if up_ptr is not None:
            h *= _project(
                x_ptr, up_ptr, up_bias_ptr, neuron, any_fired != 0, tokens, HIDDEN, BLOCK_M, BLOCK_K
            )

    h_ptrs = h_ptr + neuron[None, :] * BLOCK_M + token
    tl.store(h_ptrs, tl.where(fired, h, 0), neuron_mask[None, :])
    if BLOCK_M > 1:
        tl.store(fired_ptr + neuron, any_fired, neuron_mask)


def few_hidden(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down: Tensor,
    squared: bool,
) -> tuple[Tensor, Tensor]:
    """Compute h = relu(x gateᵀ) ⊙ x upᵀ for 1 to `MAX_TOKENS` tokens. All tensors are contiguous.

    Args:
        x: [tokens, hidden].
        gate: [neurons, hidden].
        up: [neurons, hidden], or None if the FFN is not gated.
        gate_bias: [neurons].
        up_bias: [neurons].
        down: [neurons, hidden]. Its fired rows are only prefetched into L2, on GPUs with PDL.
        squared: Whether the ReLU is squared.

    Returns:
        The transposed h, and a flag for each neuron that is zero unless it fired. They are the
        `values` and `used` arguments of `skip_columns`.
    """
    tokens, hidden = x.shape
    neurons = len(gate)
    use_pdl = supports_pdl(x.device)
    if tokens == 1:
        config = _ONE_TOKEN
        padded_tokens = 1
        h = x.new_empty(neurons, padded_tokens)
        fired = h  # a single token's activations are their own flags
    else:
        config = _SEVERAL_TOKENS
        padded_tokens = MAX_TOKENS
        h = x.new_empty(neurons, padded_tokens)
        fired = x.new_empty(neurons, dtype=torch.int16)
    few_hidden_kernel[(ceil_div(neurons, config.block_n),)](
        x_ptr=x,
        gate_ptr=gate,
        up_ptr=up,
        gate_bias_ptr=gate_bias,
        up_bias_ptr=up_bias,
        down_ptr=down if use_pdl else None,
        h_ptr=h,
        fired_ptr=fired,
        tokens=tokens,
        HIDDEN=hidden,
        NEURONS=neurons,
        SQUARED=squared,
        USE_PDL=use_pdl,
        BLOCK_M=padded_tokens,
        BLOCK_N=config.block_n,
        BLOCK_K=min(config.block_k, max(16, triton.next_power_of_2(hidden))),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=use_pdl,
    )
    return h, fired
