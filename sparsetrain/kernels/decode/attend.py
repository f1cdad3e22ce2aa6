"""Attention of one query token over a static KV cache, in the manner of flash-decoding.

The cache is split along its length, so that a small batch still fills the GPU. One kernel attends
within each span, and a second one joins the spans. Only the stretch of the cache that the mask
lets through is read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels.tiling import supports_pdl

# The cache is split into spans until there are this many programs, which is a few for every SM.
_TARGET_PROGRAMS = 512
_MIN_SPAN = 32
_MAX_SPANS = 64
_MAX_MASK_BLOCK = 1024  # entries of the mask that are scanned at a time
_MIN_DOT_SIZE = 16  # `tl.dot` takes no smaller dimension


@triton.jit
def attend_kernel(
    query_ptr: tl.tensor,  # [batch, kv_heads × GROUP_SIZE, HEAD_DIM]
    keys_ptr: tl.tensor,  # [batch, kv_heads, length, HEAD_DIM]
    values_ptr: tl.tensor,  # [batch, kv_heads, length, HEAD_DIM]
    mask_ptr: tl.tensor,  # [batch, length], uint8: not zero where a position is visible
    out_ptr: tl.tensor,  # [spans, batch, kv_heads × GROUP_SIZE, HEAD_DIM]
    logsumexp_ptr: tl.tensor,  # [spans, batch, kv_heads × GROUP_SIZE]
    scale: tl.tensor,
    kv_heads: tl.tensor,
    length: tl.tensor,
    span_length: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_MASK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute softmax(scale · q Kᵀ) V within each span of the cache, and its scores' log-sum-exp.

    The grid is (batch × kv_heads, spans). A program takes one KV head of one sequence, the
    GROUP_SIZE query heads that share it, and one span of positions. Those query heads are the rows
    of a [BLOCK_M, BLOCK_D] tile, and the keys and values pass by in [BLOCK_N, BLOCK_D] tiles.
    """
    kv_head = tl.program_id(0).to(tl.int64)  # counted across the batch
    span_start = tl.program_id(1) * span_length
    m = tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    query_mask = (m[:, None] < GROUP_SIZE) & (d < HEAD_DIM)
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    query_ptrs = query_ptr + (kv_head * GROUP_SIZE + m[:, None]) * HEAD_DIM + d
    q = tl.load(query_ptrs, query_mask, other=0.0)
    mask_ptr += kv_head // kv_heads * length
    keys_ptr += kv_head * length * HEAD_DIM
    values_ptr += kv_head * length * HEAD_DIM

    # Shrink the span to [first, end), from its first visible position to its last.
    span_end = tl.minimum(span_start + span_length, length)
    first = span_end
    end = span_start
    for start in range(span_start, span_end, BLOCK_MASK):
        position = start + tl.arange(0, BLOCK_MASK)
        is_open = tl.load(mask_ptr + position, position < span_end, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(is_open, position, span_end)))
        end = tl.maximum(end, tl.max(tl.where(is_open, position + 1, span_start)))

    # Online softmax: `row_sum` and `acc` are relative to the largest score so far.
    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(first, end, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        kv_mask = (n[:, None] < end) & (d < HEAD_DIM)
        k = tl.load(keys_ptr + n[:, None] * HEAD_DIM + d, kv_mask, other=0.0)
        v = tl.load(values_ptr + n[:, None] * HEAD_DIM + d, kv_mask, other=0.0)
        visible = tl.load(mask_ptr + n, n < end, other=0) != 0
        scores = tl.where(visible[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None])

    row_sum = tl.maximum(row_sum, 1e-30)  # a span may be masked entirely
    row = (tl.program_id(1) * tl.num_programs(0) + kv_head) * GROUP_SIZE + m
    tl.store(out_ptr + row[:, None] * HEAD_DIM + d, acc / row_sum[:, None], query_mask)
    tl.store(logsumexp_ptr + row, row_max + tl.log(row_sum), m < GROUP_SIZE)


@triton.jit
def join_spans_kernel(
    span_outputs_ptr: tl.tensor,  # [spans, batch, heads, HEAD_DIM]
    logsumexp_ptr: tl.tensor,  # [spans, batch, heads]
    out_ptr: tl.tensor,  # [batch, heads, HEAD_DIM]
    spans: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Average the spans' attention outputs, each weighted by its Σ exp(score).

    A program takes one query head of one sequence, with all its spans in one
    [BLOCK_SPANS, BLOCK_D] tile.
    """
    span = tl.arange(0, BLOCK_SPANS)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    row = span * tl.num_programs(0) + tl.program_id(0)
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    logsumexp = tl.load(logsumexp_ptr + row, span < spans, other=float("-inf"))
    span_outputs = tl.load(
        span_outputs_ptr + row * HEAD_DIM + d, (span < spans) & (d < HEAD_DIM), other=0.0
    )
    weights = tl.exp(logsumexp - tl.max(logsumexp))
    out_ptrs = out_ptr + tl.program_id(0) * HEAD_DIM + d
    average = tl.sum(span_outputs * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out_ptrs, average, d < HEAD_DIM)


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return the attention of one query token for each sequence, as [batch, heads, head_dim].

    All tensors must be contiguous.

    Args:
        query: [batch, heads, 1, head_dim].
        keys: [batch, kv_heads, length, head_dim], where kv_heads divides heads.
        values: [batch, kv_heads, length, head_dim].
        mask: [batch, length], bool: true where a position is visible.
        scale: The factor on the scores.
    """
    batch, kv_heads, length, head_dim = keys.shape
    heads = query.shape[1]
    group_size = heads // kv_heads
    use_pdl = supports_pdl(query.device)
    spans = max(min(_TARGET_PROGRAMS // (batch * kv_heads), length // _MIN_SPAN, _MAX_SPANS), 1)
    span_length = ceil_div(length, spans)

    padded_span = triton.next_power_of_2(span_length)
    block_m = max(triton.next_power_of_2(group_size), _MIN_DOT_SIZE)
    block_d = max(triton.next_power_of_2(head_dim), _MIN_DOT_SIZE)
    if span_length <= _MIN_SPAN and block_m * block_d <= 2048:
        # One warp takes the whole span in one step.
        block_n = _MIN_SPAN
        num_warps = 1
        num_stages = 1
    else:
        block_n = max(min(8192 // block_d, 128, padded_span), _MIN_DOT_SIZE)
        num_warps = 4
        num_stages = 2

    out = query.new_empty(batch, heads, head_dim)
    logsumexp = query.new_empty(spans, batch, heads, dtype=torch.float32)
    span_outputs = out if spans == 1 else logsumexp.new_empty(spans, batch, heads, head_dim)
    attend_kernel[batch * kv_heads, spans](
        query_ptr=query,
        keys_ptr=keys,
        values_ptr=values,
        mask_ptr=mask.view(torch.uint8),
        out_ptr=span_outputs,
        logsumexp_ptr=logsumexp,
        scale=scale,
        kv_heads=kv_heads,
        length=length,
        span_length=span_length,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        BLOCK_MASK=min(padded_span, _MAX_MASK_BLOCK),
        USE_PDL=use_pdl,
        num_warps=num_warps,
        num_stages=num_stages,
        launch_pdl=use_pdl,
    )
    if spans > 1:
        join_spans_kernel[(batch * heads,)](
            span_outputs_ptr=span_outputs,
            logsumexp_ptr=logsumexp,
            out_ptr=out,
            spans=spans,
            HEAD_DIM=head_dim,
            BLOCK_SPANS=triton.next_power_of_2(spans),
            BLOCK_D=block_d,
            USE_PDL=use_pdl,
            launch_pdl=use_pdl,
        )
    return out
