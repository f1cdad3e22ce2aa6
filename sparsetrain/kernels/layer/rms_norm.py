"""RMSNorm's backward, with the residual's gradient added and the gain's summed in the same pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels import tiling

_FEATURES_PER_WARP = 512
_FEATURES_PER_SM = 4096  # An SM runs programs for at least this many, and at least two programs.
_MAX_PIPELINED_BYTES = 8192  # Longer rows would not fit every GPU's shared memory.


@triton.jit
def rms_norm_backward_kernel(
    x_ptr: tl.tensor,  # [tokens, WIDTH]
    dy_ptr: tl.tensor,
    d_residual_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    gain_ptr: tl.tensor,  # [WIDTH]
    d_gain_ptr: tl.tensor,  # [programs, WIDTH], in fp32
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Do `rms_norm_backward`'s work for every `programs`th token."""
    program = tl.program_id(0).to(tl.int64)
    feature = tl.arange(0, BLOCK)
    mask = feature < WIDTH
    gain = tl.load(gain_ptr + feature, mask, 0).to(tl.float32)
    d_gain = tl.zeros((BLOCK,), tl.float32)
    for token in tl.range(program, tokens, tl.num_programs(0), num_stages=STAGES):
        offset = token * WIDTH + feature
        x = tl.load(x_ptr + offset, mask, 0).to(tl.float32)
        dy = tl.load(dy_ptr + offset, mask, 0).to(tl.float32)
        d_residual = tl.load(d_residual_ptr + offset, mask, 0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= inverse_rms
        d_gain += dy * x
        dy *= gain
        dx = (dy - x * (tl.sum(dy * x) / WIDTH)) * inverse_rms
        tl.store(dx_ptr + offset, dx + d_residual, mask)
    tl.store(d_gain_ptr + program * WIDTH + feature, d_gain, mask)


def rms_norm_backward(
    x: Tensor, gain: Tensor, dy: Tensor, d_residual: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradient of x plus `d_residual`, and that of `gain`."""
    width = len(gain)
    tokens = x.numel() // width
    block = triton.next_power_of_2(width)
    programs = min(tokens, tiling.sm_count(x.device) * max(_FEATURES_PER_SM // block, 2))
    dx = x.new_empty(x.shape)
    d_gain = x.new_empty(programs, width, dtype=torch.float32)
    rms_norm_backward_kernel[(programs,)](
        x_ptr=x.contiguous(),
        dy_ptr=dy.contiguous(),
        d_residual_ptr=d_residual.contiguous(),
        dx_ptr=dx,
        gain_ptr=gain,
        d_gain_ptr=d_gain,
        tokens=tokens,
        eps=eps,
        WIDTH=width,
        BLOCK=block,
        STAGES=3 if block * x.element_size() <= _MAX_PIPELINED_BYTES else 1,
        num_warps=min(ceil_div(block, _FEATURES_PER_WARP), 32),
    )
    return dx, d_gain.sum(0).to(gain.dtype)
