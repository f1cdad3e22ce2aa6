"""Inputs, error measures and atlas records for the tests of `gram`, `matmul` and the atlas."""

import torch

from sparsetrain.atlas.records import AtlasRecord, library_versions

_OUTLIER_COLUMNS = slice(3, None, 97)


def gram_error(actual, x):
    """Return the largest error in H = xᵀx, relative to √(HᵢᵢHⱼⱼ).

    Where that is zero, any error counts as infinite.
    """
    exact = x.double().mT @ x.double()
    scale = exact.diagonal(dim1=-1, dim2=-2).sqrt()
    errors = (actual - exact).abs() / scale[..., None] / scale[..., None, :].clamp(min=1e-300)
    return errors.nan_to_num(0.0).max().item()


def assert_is_gram(actual, x, tolerance):
    """Assert that `actual` is finite, exactly symmetric, and within `tolerance` of xᵀx."""
    assert actual.isfinite().all()
    assert torch.equal(actual, actual.mT)
    assert gram_error(actual, x) < tolerance


def randn_with_outliers(rows, columns, dtype, device="cpu"):
    """Return a random matrix in which a few columns are 256 times the rest, and one is zero."""
    x = torch.randn(rows, columns, device=device) / 16
    x[:, _OUTLIER_COLUMNS] *= 256
    x[:, columns // 3] = 0
    return x.to(dtype)


def error_ratio(actual, stock, a, b, dim):
    """Return the error of `actual` over that of `stock`, as results of a b.

    Errors are relative to the norms along `dim`, so that every row or column weighs the same.
    """
    exact = a.double() @ b.double()
    scale = exact.norm(dim=dim, keepdim=True).clamp(min=1e-300)
    return (((actual - exact) / scale).norm() / ((stock - exact) / scale).norm()).item()


def error_ratio_with_outliers(actual, stock, a, b):
    """Return the larger `error_ratio` of columns and of rows, for a b from `randn_with_outliers`.

    The rows are measured without b's outlier columns. Those few entries would be all of a row's
    norm, and they nearly cancel in some rows, which says nothing about the GEMM's accuracy.
    """
    is_ordinary = torch.ones(b.shape[1], dtype=torch.bool, device=b.device)
    is_ordinary[_OUTLIER_COLUMNS] = False
    of_rows = error_ratio(actual[:, is_ordinary], stock[:, is_ordinary], a, b[:, is_ordinary], 1)
    return max(error_ratio(actual, stock, a, b, 0), of_rows)


def make_atlas_record(shape, speedup, path="strassen", **overrides):
    """Return an accurate measurement of an fp32 matmul on the CPU, with `overrides` applied."""
    fields = {
        "op": "matmul",
        "device": "CPU",
        "dtype": "fp32",
        "layout": "nt",
        "shape": shape,
        "density": 1.0,
        "path": path,
        "speedup": speedup,
        "stock_ms": 10.0,
        "noise": 0.005,
        "error": 2e-7,
        "stock_error": 1e-7,
        "accurate": True,
        "libraries": library_versions(),
    }
    return AtlasRecord(**fields | overrides)
