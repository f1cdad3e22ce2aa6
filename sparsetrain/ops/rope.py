"""RoPE in training, by plain ops or by our kernels.

The kernels take the output of the stacked GEMM for q, k and v, and apply QK-norm too. Their
backward rotates the three gradients straight into the stacked layout, for which the compiler's own
kernel takes over three times as long.
"""

from typing import Any

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.ops.derivatives import refuse_second_derivative
from sparsetrain.ops.operators import custom_operator


def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate q and k [batch, length, heads, head size] with plain ops, keeping their dtype."""
    cos, sin = (table[:, :, None].unflatten(-1, (2, -1)) for table in (cos, sin))
    signed_sin = sin * torch.arange(-1, 2, 2, device=sin.device)[:, None]

    def rotate(x: Tensor) -> Tensor:
        halves = x.unflatten(-1, (2, -1))
        rotated: Tensor = halves * cos + halves.flip(-2) * signed_sin
        return rotated.flatten(-2).to(x.dtype)

    return rotate(q), rotate(k)


@custom_operator("rope_in_place", lambda *_: None, mutated="qkv")
def _rope_in_place(qkv: Tensor, cos: Tensor, sin: Tensor, q_heads: int) -> None:
    from sparsetrain.kernels.layer.rope import rope

    with devices.device_guard(qkv.device):
        rope(qkv, qkv, cos, sin, [], 0.0, q_heads)


def _empty_q_and_k(qkv: Tensor, *rest: Any) -> Tensor:
    batch, length, heads, head_size = qkv.shape
    return qkv.new_empty(batch, length, (heads + rest[-1]) // 2, head_size)


@custom_operator("qk_norm_and_rope", _empty_q_and_k)
def _norm_and_rope(
    qkv: Tensor, cos: Tensor, sin: Tensor, gains: list[Tensor], eps: float, q_heads: int
) -> Tensor:
    from sparsetrain.kernels.layer.rope import rope

    out = _empty_q_and_k(qkv, q_heads)
    with devices.device_guard(qkv.device):
        rope(qkv, out, cos, sin, gains, eps, q_heads)
    return out


def _fake_backward(
    gradients: list[Tensor], qkv: Any, cos: Tensor, sin: Tensor, gains: list[Tensor], eps: float
) -> list[Tensor]:
    dq, dk, _ = gradients
    batch, length, q_heads, head_size = dq.shape
    largest = dq.new_empty(batch * length, dtype=torch.float32)
    d_gains = [largest.new_empty(batch * length, head_size) for _ in gains]
    return [dq.new_empty(batch, length, q_heads + 2 * dk.shape[2], head_size), largest, *d_gains]


@custom_operator("rope_backward", _fake_backward)
def _backward(
    gradients: list[Tensor],
    qkv: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    gains: list[Tensor],
    eps: float,
) -> list[Tensor]:
    from sparsetrain.kernels.layer.rope import rope_backward

    with devices.device_guard(cos.device):
        return rope_backward(gradients, qkv, cos, sin, gains, eps)


class _RopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        probe: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        q_heads: int,
        eps: float,
        *gains: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.eps = eps
        ctx.has_probe = probe is not None
        ctx.save_for_backward(qkv if gains else None, cos, sin, *gains)
        # A function may not change its input, nor return a view of it when it is compiled. The
        # compiler optimizes the clone away.
        if torch.compiler.is_compiling() or not gains:
            qkv = qkv.clone()
        if gains:
            q_and_k = _norm_and_rope(qkv, cos, sin, list(gains), eps, q_heads)
        else:
            _rope_in_place(qkv, cos, sin, q_heads)
            q_and_k = qkv
        first_of_v = (qkv.shape[2] + q_heads) // 2
        q, k = q_and_k[:, :, :q_heads], q_and_k[:, :, q_heads:first_of_v]
        return q, k, qkv[:, :, first_of_v:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Fused RoPE")
        qkv, cos, sin, *gains = ctx.saved_tensors
        d_qkv, largest, *parts = _backward(list(gradients), qkv, cos, sin, gains, ctx.eps)
        d_gains = [part.sum(0).to(gain.dtype) for part, gain in zip(parts, gains, strict=True)]
        return d_qkv, largest.amax() if ctx.has_probe else None, None, None, None, None, *d_gains


def split_and_rotate(
    qkv: Tensor,
    q_heads: int,
    tables: tuple[Tensor, Tensor],
    gains: list[Tensor],
    eps: float,
    probe: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v, each [batch, length, heads, head size]. This needs Triton.

    Args:
        qkv: [batch, length, heads of q, k and v, head size].
        q_heads: The number of q's heads. The rest are k's and v's in equal parts.
        tables: The cosines and the sines, each [1 or batch, length, head size].
        gains: QK-norm's gains for q and for k, or an empty list.
        eps: QK-norm's epsilon.
        probe: That of `fp8_linear_with_probe`, if it computed `qkv`.
    """
    heads: tuple[Tensor, Tensor, Tensor] = _RopeFunction.apply(
        qkv.contiguous(), probe, *tables, q_heads, eps, *gains
    )
    return heads
