"""The dense FFN against which the sparse path is timed."""

import torch.nn.functional as F
from torch import Tensor


def baseline_ffn(x: Tensor, gate: Tensor | None, up: Tensor, down: Tensor) -> Tensor:
    """Compute the dense FFN without the L1 term and statistics that the sparse FFN also returns."""
    if gate is None:
        return F.linear(F.linear(x, up).relu(), down)
    return F.linear(F.linear(x, gate).relu() * F.linear(x, up), down)
