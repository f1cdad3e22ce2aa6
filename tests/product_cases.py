"""Inputs, references and measurements for the tests of `gram`, `matmul` and the atlas."""

import torch

from sparsetrain.atlas.records import Record, libraries


def gram_error(found, x):
    """The worst, relative to √(HᵢᵢHⱼⱼ). Where that is zero, any error is infinite."""
    exact = x.double().mT @ x.double()
    scale = exact.diagonal(dim1=-1, dim2=-2).sqrt()
    return (
        ((found - exact).abs() / scale[..., None] / scale[..., None, :].clamp(min=1e-300))
        .nan_to_num(0.0)
        .max()
        .item()
    )


def check_gram(found, x, within):
    assert found.isfinite().all()
    assert torch.equal(found, found.mT)
    assert gram_error(found, x) < within


def with_outliers(rows, columns, dtype, device="cpu"):
    """A few columns are 256 times the rest, and one is zero."""
    x = torch.randn(rows, columns, device=device) / 16
    x[:, 3::97] *= 256
    x[:, columns // 3] = 0
    return x.to(dtype)


def error_ratio(found, stock, a, b, dim):
    """Our error over PyTorch's, with every row (or column) of the result weighing the same."""
    exact = a.double() @ b.double()
    scale = exact.norm(dim=dim, keepdim=True).clamp(min=1e-300)
    return (((found - exact) / scale).norm() / ((stock - exact) / scale).norm()).item()


def measured(shape, speedup, path="strassen", **changes):
    values = {
        "op": "matmul",
        "device": "CPU",
        "dtype": "fp32",
        "layout": "nt",
        "density": 1.0,
        "stock_ms": 10.0,
    }
    values |= {
        "noise": 0.005,
        "error": 2e-7,
        "stock_error": 1e-7,
        "accurate": True,
        "libraries": libraries(),
    }
    return Record(**values | {"shape": shape, "speedup": speedup, "path": path} | changes)
