"""The dense FFN against which the sparse path is timed."""

import torch.nn.functional as F
from torch import Tensor


def baseline_ffn(
    x: Tensor, gate: Tensor | None, up: Tensor, down: Tensor, activation: str = "relu"
) -> Tensor:
    """Compute the dense FFN without the L1 term and statistics that the sparse FFN also returns."""
    h = F.linear(x, up if gate is None else gate).relu()
    if activation == "relu2":
        h = h.square()
    return F.linear(h if gate is None else h * F.linear(x, up), down)
