"""An input with |x| <= threshold counts as zero. The two are compared as real numbers, and NaN is kept."""

import functools

import torch
from torch import Tensor


@functools.lru_cache(maxsize=4096)
def rounded_down(threshold: float, dtype: torch.dtype) -> float:
    """A comparison would round the threshold to the nearest value of the input's type, which may lie above it."""
    nearest = torch.tensor(threshold, dtype=torch.float64, device="cpu").to(dtype)
    return float(
        nearest.nextafter(torch.zeros_like(nearest)) if float(nearest) > threshold else nearest
    )


def thresholded(x: Tensor, threshold: float) -> Tensor:
    return x.masked_fill(x.abs() <= rounded_down(threshold, x.dtype), 0)


def count_into(tally: Tensor, x: Tensor) -> None:
    """Add x's non-zeros, and all its entries, to two int64. The host does not wait."""
    tally[0] += x.count_nonzero()
    tally[1] += x.numel()
