"""What a check draws its inputs from, and how it compares a result with the reference."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_FP32_SUMS = 1e-5


class Comparison(NamedTuple):
    what: str
    error: float
    limit: float

    @property
    def excess(self) -> float:
        """Above 1 if the result is wrong."""
        if not self.error:
            return 0.0
        return self.error / self.limit if self.limit and math.isfinite(self.error) else math.inf


class Trial:
    """Inputs are drawn on the CPU, so every machine gets the same. They are fp64, with values that `dtype` holds."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.rounding = max(torch.finfo(dtype).eps, _FP32_SUMS)
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, spread: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * spread).to(self.dtype).double()

    def signs(self, *shape: int) -> Tensor:
        """−1, 0 or 1."""
        return torch.randint(-1, 2, shape, generator=self._generator).double()

    def sparse(self, rows: int, columns: int, densities: tuple[float, ...]) -> Tensor:
        """The rows take `densities` in turn."""
        density = torch.tensor(densities)[torch.arange(rows) % len(densities), None]
        return self.normal(rows, columns) * (
            torch.rand(rows, columns, generator=self._generator) < density
        )

    def put(self, tensor: Tensor) -> Tensor:
        """A copy for the path under test."""
        return tensor.detach().to(self.device, self.dtype, copy=True)


def compare(what: str, found: Tensor, exact: Tensor, limit: float) -> Comparison:
    """The error is that of the worst row, over the norm of the reference's largest row."""
    if found.shape != exact.shape:
        return Comparison(what, math.inf, limit)
    rows, exact_rows = (
        torch.atleast_2d(tensor.detach().cpu().double()) for tensor in (found, exact)
    )
    return Comparison(
        what, float((rows - exact_rows).norm(dim=-1).max() / exact_rows.norm(dim=-1).max()), limit
    )
