"""Muon's momentum and Nesterov look-ahead, in one pass over a matrix's gradient.

It moves 14 bytes for each weight. Stacking the gradients, masking them and taking the two moving
averages as separate PyTorch ops moves 38.
"""

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

_BLOCK = 1024


@triton.jit
def nesterov_kernel(
    gradient_ptr: tl.tensor,  # [numel], in any dtype
    momentum_ptr: tl.tensor,  # [numel], in fp32
    out_ptr: tl.tensor,  # [numel], in any dtype
    mask_ptr: tl.tensor,  # one element
    decay: tl.tensor,
    numel: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Do `nesterov`'s work for BLOCK elements."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    active = index < tl.where(tl.load(mask_ptr) != 0, numel, 0)
    share = (1 - decay) * tl.load(gradient_ptr + index, active, 0).to(tl.float32)
    momentum = decay * tl.load(momentum_ptr + index, active, 0) + share
    tl.store(momentum_ptr + index, momentum, active)
    tl.store(out_ptr + index, decay * momentum + share, index < numel)


def nesterov(gradient: Tensor, momentum: Tensor, out: Tensor, mask: Tensor, decay: float) -> None:
    """Advance `momentum` by the gradient, and write to `out` what a second such step would give.

    A step is decay × momentum + (1 − decay) × gradient. `momentum` and `out` are contiguous. If the
    single element of `mask` is zero, the gradient is not read, the momentum stays as it is, and
    `out` is zeroed.
    """
    nesterov_kernel[(ceil_div(out.numel(), _BLOCK),)](
        gradient_ptr=gradient.contiguous(),
        momentum_ptr=momentum,
        out_ptr=out,
        mask_ptr=mask,
        decay=float(decay),
        numel=out.numel(),
        BLOCK=_BLOCK,
    )
