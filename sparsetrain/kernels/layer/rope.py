"""RoPE, after QK-norm if there is one, on the output of the stacked GEMM for q, k and v.

A program handles one token. It reads each head as two halves, so that a rotation's two inputs lie
in the same thread.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The most elements of one half that a program holds at a time, and its warps.
_LAUNCH = (2048, 4)
_QK_NORM_BACKWARD_LAUNCH = (512, 2)  # Heads of over 64 would not be read as whole vectors.


@triton.jit
def _load_halves(
    ptr: tl.tensor, offset: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(ptr + offset, mask, 0).to(tl.float32)
    return first, tl.load(ptr + offset + HALF, mask, 0).to(tl.float32)


@triton.jit
def _inverse_rms(
    first: tl.tensor, second: tl.tensor, eps: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    return tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]


@triton.jit
def _rotate(
    source_ptr: tl.tensor,  # [HEADS, 2 × HALF]
    out_ptr: tl.tensor,  # the same, and it may be the source
    cos_ptr: tl.tensor,  # [2 × HALF]
    sin_ptr: tl.tensor,
    gain_ptr: tl.tensor,  # [2 × HALF], or None
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Normalize and rotate one token's heads of q or of k."""
    feature = tl.arange(0, BLOCK_HALF)[None, :]
    cos_0, cos_1 = _load_halves(cos_ptr, feature, feature < HALF, HALF)
    sin_0, sin_1 = _load_halves(sin_ptr, feature, feature < HALF, HALF)
    for start in tl.static_range(0, HEADS, BLOCK_HEADS):
        head = start + tl.arange(0, BLOCK_HEADS)[:, None]
        offset = head * 2 * HALF + feature
        mask = (head < HEADS) & (feature < HALF)
        first, second = _load_halves(source_ptr, offset, mask, HALF)
        if gain_ptr is not None:
            gain_0, gain_1 = _load_halves(gain_ptr, feature, feature < HALF, HALF)
            inverse_rms = _inverse_rms(first, second, eps, HALF)
            first *= inverse_rms * gain_0
            second *= inverse_rms * gain_1
        tl.store(out_ptr + offset, first * cos_0 - second * sin_0, mask)
        tl.store(out_ptr + offset + HALF, second * cos_1 + first * sin_1, mask)


@triton.jit
def rope_kernel(
    qkv_ptr: tl.tensor,  # [tokens, Q_HEADS + 2 × KV_HEADS, 2 × HALF]
    out_ptr: tl.tensor,  # [tokens, OUT_HEADS, 2 × HALF], which starts with q and k
    cos_ptr: tl.tensor,  # [positions, 2 × HALF]
    sin_ptr: tl.tensor,
    q_gain_ptr: tl.tensor,  # [2 × HALF], or None
    k_gain_ptr: tl.tensor,
    positions: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    OUT_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Do `rope`'s work for one token."""
    token = tl.program_id(0).to(tl.int64)
    qkv_ptr += token * (Q_HEADS + 2 * KV_HEADS) * 2 * HALF
    out_ptr += token * OUT_HEADS * 2 * HALF
    cos_ptr += token % positions * 2 * HALF
    sin_ptr += token % positions * 2 * HALF
    _rotate(qkv_ptr, out_ptr, cos_ptr, sin_ptr, q_gain_ptr, eps, Q_HEADS, HALF, BLOCK_Q, BLOCK_HALF)
    qkv_ptr += Q_HEADS * 2 * HALF
    out_ptr += Q_HEADS * 2 * HALF
    _rotate(
        qkv_ptr, out_ptr, cos_ptr, sin_ptr, k_gain_ptr, eps, KV_HEADS, HALF, BLOCK_KV, BLOCK_HALF
    )


@triton.jit
def _rotate_back(
    gradient_ptr: tl.tensor,  # [tokens, HEADS, 2 × HALF]
    out_ptr: tl.tensor,  # [tokens, ALL_HEADS, 2 × HALF]
    qkv_ptr: tl.tensor,  # the same, and read only with a gain
    cos_ptr: tl.tensor,  # [2 × HALF], or None for v
    sin_ptr: tl.tensor,
    gain_ptr: tl.tensor,  # [2 × HALF], or None
    d_gain_ptr: tl.tensor,  # [tokens, 2 × HALF], or None
    eps: tl.tensor,
    FIRST_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> tl.tensor:
    """Write one token's gradient of q, k or v, and return its largest magnitude."""
    token = tl.program_id(0).to(tl.int64)
    stacked = (token * ALL_HEADS + FIRST_HEAD) * 2 * HALF
    feature = tl.arange(0, BLOCK_HALF)[None, :]
    largest = tl.zeros((BLOCK_HEADS, BLOCK_HALF), tl.float32)
    d_gain_0 = tl.zeros((BLOCK_HEADS, BLOCK_HALF), tl.float32)
    d_gain_1 = tl.zeros((BLOCK_HEADS, BLOCK_HALF), tl.float32)
    for start in tl.static_range(0, HEADS, BLOCK_HEADS):
        head = start + tl.arange(0, BLOCK_HEADS)[:, None]
        offset = head * 2 * HALF + feature
        mask = (head < HEADS) & (feature < HALF)
        d_0, d_1 = _load_halves(gradient_ptr + token * HEADS * 2 * HALF, offset, mask, HALF)
        if cos_ptr is not None:
            cos_0, cos_1 = _load_halves(cos_ptr, feature, feature < HALF, HALF)
            sin_0, sin_1 = _load_halves(sin_ptr, feature, feature < HALF, HALF)
            d_0, d_1 = d_0 * cos_0 + d_1 * sin_1, d_1 * cos_1 - d_0 * sin_0
        if gain_ptr is not None:
            gain_0, gain_1 = _load_halves(gain_ptr, feature, feature < HALF, HALF)
            first, second = _load_halves(qkv_ptr + stacked, offset, mask, HALF)
            inverse_rms = tl.where(head < HEADS, _inverse_rms(first, second, eps, HALF), 0)
            first *= inverse_rms
            second *= inverse_rms
            d_gain_0 += d_0 * first
            d_gain_1 += d_1 * second
            d_0 *= gain_0
            d_1 *= gain_1
            mean = tl.sum(d_0 * first + d_1 * second, 1)[:, None] / (2 * HALF)
            d_0 = (d_0 - first * mean) * inverse_rms
            d_1 = (d_1 - second * mean) * inverse_rms
        d_0 = d_0.to(out_ptr.dtype.element_ty)
        d_1 = d_1.to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + stacked + offset, d_0, mask)
        tl.store(out_ptr + stacked + offset + HALF, d_1, mask)
        magnitude = tl.maximum(tl.abs(d_0.to(tl.float32)), tl.abs(d_1.to(tl.float32)))
        largest = tl.maximum(largest, magnitude)
    if gain_ptr is not None:
        d_gain_ptr += token * 2 * HALF + feature
        tl.store(d_gain_ptr, tl.sum(d_gain_0, 0)[None, :], feature < HALF)
        tl.store(d_gain_ptr + HALF, tl.sum(d_gain_1, 0)[None, :], feature < HALF)
    return tl.max(largest)


@triton.jit
def rope_backward_kernel(
    dq_ptr: tl.tensor,  # [tokens, Q_HEADS, 2 × HALF]
    dk_ptr: tl.tensor,  # [tokens, KV_HEADS, 2 × HALF]
    dv_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [tokens, Q_HEADS + 2 × KV_HEADS, 2 × HALF]
    qkv_ptr: tl.tensor,  # the same, or None without gains
    cos_ptr: tl.tensor,  # [positions, 2 × HALF]
    sin_ptr: tl.tensor,
    q_gain_ptr: tl.tensor,  # [2 × HALF], or None
    k_gain_ptr: tl.tensor,
    d_q_gain_ptr: tl.tensor,  # [tokens, 2 × HALF], or None
    d_k_gain_ptr: tl.tensor,
    largest_ptr: tl.tensor,  # [tokens]
    positions: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Do `rope_backward`'s work for one token."""
    token = tl.program_id(0).to(tl.int64)
    cos_ptr += token % positions * 2 * HALF
    sin_ptr += token % positions * 2 * HALF
    ALL_HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    # fmt: off
    in_q = _rotate_back(
        dq_ptr, out_ptr, qkv_ptr, cos_ptr, sin_ptr, q_gain_ptr, d_q_gain_ptr, eps,
        0, Q_HEADS, ALL_HEADS, HALF, BLOCK_Q, BLOCK_HALF,
    )
    in_k = _rotate_back(
        dk_ptr, out_ptr, qkv_ptr, cos_ptr, sin_ptr, k_gain_ptr, d_k_gain_ptr, eps,
        Q_HEADS, KV_HEADS, ALL_HEADS, HALF, BLOCK_KV, BLOCK_HALF,
    )
    in_v = _rotate_back(
        dv_ptr, out_ptr, None, None, None, None, None, eps,
        Q_HEADS + KV_HEADS, KV_HEADS, ALL_HEADS, HALF, BLOCK_KV, BLOCK_HALF,
    )
    # fmt: on
    tl.store(largest_ptr + token, tl.maximum(tl.maximum(in_q, in_k), in_v))


def _shared_arguments(
    cos: Tensor,
    sin: Tensor,
    gains: list[Tensor],
    eps: float,
    q_heads: int,
    kv_heads: int,
    launch: tuple[int, int],
) -> dict[str, Any]:
    half = cos.shape[-1] // 2
    block_half = triton.next_power_of_2(half)
    max_block, warps = launch
    max_heads = max(max_block // block_half, 1)
    q_gain, k_gain = gains or (None, None)
    return {
        "cos_ptr": cos.contiguous(),
        "sin_ptr": sin.contiguous(),
        "q_gain_ptr": q_gain,
        "k_gain_ptr": k_gain,
        "positions": cos.numel() // cos.shape[-1],
        "eps": eps,
        "Q_HEADS": q_heads,
        "KV_HEADS": kv_heads,
        "HALF": half,
        "BLOCK_Q": min(triton.next_power_of_2(q_heads), max_heads),
        "BLOCK_KV": min(triton.next_power_of_2(kv_heads), max_heads),
        "BLOCK_HALF": block_half,
        "num_warps": warps,
    }


def rope(
    qkv: Tensor,
    out: Tensor,
    cos: Tensor,
    sin: Tensor,
    gains: list[Tensor],
    eps: float,
    q_heads: int,
) -> None:
    """Write the rotated q and k to the first heads of `out`, which may be `qkv` itself.

    Args:
        qkv: [batch, length, heads of q, k and v, head size], contiguous.
        out: The same, with or without the heads of v.
        cos: [1 or batch, length, head size].
        sin: The same.
        gains: QK-norm's gains for q and for k, or an empty list.
        eps: QK-norm's epsilon.
        q_heads: The number of q's heads.
    """
    batch, length, heads, _ = qkv.shape
    rope_kernel[(batch * length,)](
        qkv_ptr=qkv,
        out_ptr=out,
        OUT_HEADS=out.shape[2],
        **_shared_arguments(cos, sin, gains, eps, q_heads, (heads - q_heads) // 2, _LAUNCH),
    )


def rope_backward(
    gradients: list[Tensor],
    qkv: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    gains: list[Tensor],
    eps: float,
) -> list[Tensor]:
    """Return the gradient of qkv, its largest magnitude for each token, and the gains' gradients.

    `gradients` are those of q, k and v, and `qkv` is needed only with gains. The gains' gradients
    are in fp32, and have yet to be summed over their first axis.
    """
    dq, dk, dv = (gradient.contiguous() for gradient in gradients)
    batch, length, q_heads, head_size = dq.shape
    kv_heads = dk.shape[2]
    out = dq.new_empty(batch, length, q_heads + 2 * kv_heads, head_size)
    largest = dq.new_empty(batch * length, dtype=torch.float32)
    d_gains = [largest.new_empty(batch * length, head_size) for _ in gains]
    d_q_gain, d_k_gain = d_gains or (None, None)
    launch = _QK_NORM_BACKWARD_LAUNCH if gains and head_size <= 64 else _LAUNCH
    rope_backward_kernel[(batch * length,)](
        dq_ptr=dq,
        dk_ptr=dk,
        dv_ptr=dv,
        out_ptr=out,
        qkv_ptr=qkv,
        d_q_gain_ptr=d_q_gain,
        d_k_gain_ptr=d_k_gain,
        largest_ptr=largest,
        **_shared_arguments(cos, sin, gains, eps, q_heads, kv_heads, launch),
    )
    return [out, largest, *d_gains]
