"""Pruned matrices that strain the packed formats, and tight checks of a matmul with one."""

import torch
import torch.nn.functional as F

from sparsetrain.nn.packed_linear import PackedLinear


def _random_mask(density, rows, columns):
    """`density` is a number, or a tensor that broadcasts to [rows, columns]."""
    return torch.rand(rows, columns) < density


def _skewed_rows(rows, columns):
    return _random_mask(torch.rand(rows, 1) ** 2 * 1.5, rows, columns)


def _skewed_columns(rows, columns):
    return _random_mask(torch.rand(columns) ** 2 * 1.5, rows, columns)


def _whole_groups(rows, columns):
    """Each group of four is full or empty, which gives a 2:4 split the most surplus."""
    return _random_mask(0.5, rows, columns)[:, torch.arange(columns) // 4]


def _far_apart(rows, columns):
    """Only the first and last of every eight rows are non-zero, and they are full."""
    return _random_mask(torch.arange(rows)[:, None] % 8 % 7 == 0, rows, columns)


# Each pattern returns the mask [rows, columns] of a matrix's non-zeros.
PATTERNS = {
    "half": lambda rows, columns: _random_mask(0.5, rows, columns),
    "70% zeros": lambda rows, columns: _random_mask(0.3, rows, columns),
    "95% zeros": lambda rows, columns: _random_mask(0.05, rows, columns),
    "empty": lambda rows, columns: _random_mask(0, rows, columns),
    "full": lambda rows, columns: _random_mask(1, rows, columns),
    "skewed rows": _skewed_rows,
    "skewed columns": _skewed_columns,
    "whole groups": _whole_groups,
    "far apart": _far_apart,
}


def pruned_matrix(rows, columns, pattern="half", dtype=torch.bfloat16, device="cpu"):
    """Return a random pruned matrix. Half of its zeros are −0, as after multiplying by a mask."""
    return (torch.randn(rows, columns) * PATTERNS[pattern](rows, columns)).to(device, dtype)


def assert_matches_linear(y, x, weight, bias=None):
    """Assert that y is the exact `F.linear` rounded once, up to what fp32 accumulation loses."""
    assert y.shape == (*x.shape[:-1], len(weight))
    assert y.dtype == x.dtype
    operands = [tensor.double() for tensor in (x, weight, bias) if tensor is not None]
    exact = F.linear(*operands)
    rounding_error = exact.abs() * torch.finfo(x.dtype).eps / 2
    accumulation_error = F.linear(*(tensor.abs() for tensor in operands)) * 2e-6
    assert ((y - exact).abs() <= rounding_error + accumulation_error + 1e-7).all()


def eager_prefill(packed, x, bias):
    """Return a `PackedLinear`'s output, which it must compute without a custom operator."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        y = PackedLinear(packed, bias)(x)
    assert not any(event.name.startswith("sparsetrain::") for event in profile.events())
    return y
