"""Activation thresholds: an input with |x| <= threshold counts as zero.

The input and the threshold are compared as real numbers, whatever the dtype. NaN always passes.
"""

import functools

import torch
from torch import Tensor


@functools.lru_cache(maxsize=4096)
def round_threshold_down(threshold: float, dtype: torch.dtype) -> float:
    """Return the largest value of `dtype` that is at most `threshold`.

    Left to itself, a comparison rounds the threshold to the nearest value, which may lie above it.
    """
    nearest = torch.tensor(threshold, dtype=torch.float64, device="cpu").to(dtype)
    if float(nearest) > threshold:
        return float(nearest.nextafter(torch.zeros_like(nearest)))
    return float(nearest)


@functools.lru_cache(maxsize=4096)
def threshold_bits(threshold: float, dtype: torch.dtype) -> int:
    """Return the bits of the largest 16-bit |x| that counts as zero. The kernels compare bits."""
    largest = abs(round_threshold_down(threshold, dtype))  # `abs` clears the sign of −0.
    return int(torch.tensor(largest, dtype=dtype, device="cpu").view(torch.int16))


def apply_threshold(x: Tensor, threshold: float) -> Tensor:
    """Return a copy of x with zeros where |x| <= threshold."""
    return x.masked_fill(x.abs() <= round_threshold_down(threshold, x.dtype), 0)


def host_threshold(threshold: float) -> Tensor:
    """Return the threshold as a CPU tensor, which is how layers pass it to an operator.

    `torch.compile` would specialize on a float, so that each layer needed a graph of its own.
    Reading a CPU tensor needs no host sync.
    """
    return torch.tensor([threshold], dtype=torch.float64, device="cpu")


def add_input_counts(counts: Tensor, x: Tensor) -> None:
    """Add the number of non-zeros in x, and its size, to `counts` [2], without a host sync."""
    counts[0] += x.count_nonzero()
    counts[1] += x.numel()
