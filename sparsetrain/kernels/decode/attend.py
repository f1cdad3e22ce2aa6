"""Attention of one query token over a static cache. It reads only the stretch that the mask lets through."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparsetrain.kernels.tiling import supports_pdl

_SCAN = 1024  # entries of the mask at a time
_PROGRAMS, _LEAST_SPAN = 512, 32  # the cache is cut into spans until every multiprocessor has a few


@triton.jit
def attend_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    shared_heads: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    SCAN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one head of the cache, the GROUP query heads that share it, and one span of positions."""
    head, begin = tl.program_id(0).to(tl.int64), tl.program_id(1) * span
    m, d = tl.arange(0, M), tl.arange(0, D)[None, :]
    real = (m[:, None] < GROUP) & (d < WIDTH)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    q = tl.load(query + (head * GROUP + m[:, None]) * WIDTH + d, real, other=0.0)
    mask += head // shared_heads * length
    keys += head * length * WIDTH
    values += head * length * WIDTH

    stop = tl.minimum(begin + span, length)
    first, end = stop, begin
    for at in range(begin, stop, SCAN):
        ahead = at + tl.arange(0, SCAN)
        open_ = tl.load(mask + ahead, ahead < stop, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(open_, ahead, stop)))
        end = tl.maximum(end, tl.max(tl.where(open_, ahead + 1, begin)))

    top, total, sums = (
        tl.full((M,), -1e30, tl.float32),
        tl.zeros((M,), tl.float32),
        tl.zeros((M, D), tl.float32),
    )
    for at in range(first, end, N):
        n = at + tl.arange(0, N)
        inside = (n[:, None] < end) & (d < WIDTH)
        k = tl.load(keys + n[:, None] * WIDTH + d, inside, other=0.0)
        v = tl.load(values + n[:, None] * WIDTH + d, inside, other=0.0)
        seen = tl.load(mask + n, n < end, other=0) != 0
        scores = tl.where(seen[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None])

    total = tl.maximum(total, 1e-30)  # a span may be all masked
    rows = (tl.program_id(1) * tl.num_programs(0) + head) * GROUP + m
    tl.store(out + rows[:, None] * WIDTH + d, sums / total[:, None], real)
    tl.store(log_sums + rows, top + tl.log(total), m < GROUP)


@triton.jit
def join_spans_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one query head, and weighs each span's own attention by its Σ exp(score)."""
    span, d = tl.arange(0, S)[:, None], tl.arange(0, D)[None, :]
    rows = span * tl.num_programs(0) + tl.program_id(0)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    logs = tl.load(log_sums + rows, span < spans, other=float("-inf"))
    part = tl.load(parts + rows * WIDTH + d, (span < spans) & (d < WIDTH), other=0.0)
    weights = tl.exp(logs - tl.max(logs))
    tl.store(
        out + tl.program_id(0) * WIDTH + d,
        tl.sum(part * weights, 0, keep_dims=True) / tl.sum(weights),
        d < WIDTH,
    )


def _tiles(span: int, padded: int, rows: int) -> tuple[int, int, int]:
    """Positions at a time, warps and stages."""
    if span <= _LEAST_SPAN and rows * padded <= 2048:
        return _LEAST_SPAN, 1, 1
    return max(min(8192 // padded, 128, triton.next_power_of_2(span)), 16), 4, 2


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return [batch, heads, width].

    The cache is [batch, shared heads, length, width], and `mask` [batch, length]. All are contiguous.
    """
    (batch, shared, length, width), heads, early = (
        keys.shape,
        query.shape[1],
        supports_pdl(query.device),
    )
    group, padded = heads // shared, max(triton.next_power_of_2(width), 16)
    spans = max(min(_PROGRAMS // (batch * shared), length // _LEAST_SPAN, 64), 1)
    span, rows = triton.cdiv(length, spans), max(triton.next_power_of_2(group), 16)
    step, warps, stages = _tiles(span, padded, rows)
    out, sums = (
        query.new_empty(batch, heads, width),
        query.new_empty(spans, batch, heads, dtype=torch.float32),
    )
    parts = out if spans == 1 else sums.new_empty(*sums.shape, width)
    attend_kernel[batch * shared, spans](
        query, keys, values, mask.view(torch.uint8), parts, sums, scale, shared, length, span, group, width, rows, step,
        padded, min(triton.next_power_of_2(span), _SCAN), early, num_warps=warps, num_stages=stages, launch_pdl=early,
    )  # fmt: skip
    if spans > 1:
        sizes = width, triton.next_power_of_2(spans), padded
        join_spans_kernel[(batch * heads,)](
            parts, sums, out, spans, *sizes, early, launch_pdl=early
        )
    return out
