"""Pruned matrices that strain the three-layer format, and the check of a product with one."""

import torch
import torch.nn.functional as F


def _where(density, rows, columns):
    return torch.rand(rows, columns) < density


PATTERNS = {
    "half": lambda rows, columns: _where(0.5, rows, columns),
    "70% zeros": lambda rows, columns: _where(0.3, rows, columns),
    "95% zeros": lambda rows, columns: _where(0.05, rows, columns),
    "empty": lambda rows, columns: _where(0, rows, columns),
    "full": lambda rows, columns: _where(1, rows, columns),
    "skewed rows": lambda rows, columns: _where(torch.rand(rows, 1) ** 2 * 1.5, rows, columns),
    "skewed columns": lambda rows, columns: _where(torch.rand(columns) ** 2 * 1.5, rows, columns),
    "whole groups": lambda rows, columns: _where(0.5, rows, columns)[:, torch.arange(columns) // 4],
    "far apart": lambda rows, columns: _where(
        torch.arange(rows)[:, None] % 8 % 7 == 0, rows, columns
    ),
}


def pruned(rows, columns, pattern="half", dtype=torch.bfloat16, device="cpu"):
    """Half of its zeros are −0, as after multiplying by a mask."""
    return (torch.randn(rows, columns) * PATTERNS[pattern](rows, columns)).to(device, dtype)


def assert_product(found, x, weight, bias=None):
    """Every number is the exact one rounded once, up to what sums in fp32 can lose."""
    assert (found.shape, found.dtype) == ((*x.shape[:-1], len(weight)), x.dtype)
    wide = [None if tensor is None else tensor.double() for tensor in (x, weight, bias)]
    exact, magnitude = (
        F.linear(*wide),
        F.linear(*(None if tensor is None else tensor.abs() for tensor in wide)),
    )
    assert (
        (found - exact).abs()
        <= exact.abs() * torch.finfo(x.dtype).eps / 2 + magnitude * 2e-6 + 1e-7
    ).all()
