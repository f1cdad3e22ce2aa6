"""Choose between exact fp32 and TF32 for the matmuls inside a `with` block."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def use_matmul_precision(precision: str) -> Iterator[None]:
    """Make a GPU run fp32 matmuls in `ieee` or `tf32`, whatever the process has chosen."""
    matmul = torch.backends.cuda.matmul
    original = matmul.fp32_precision
    # torch has a third value, `none`, which acts as `ieee` and need not be touched.
    if (original == "tf32") == (precision == "tf32"):
        yield
        return
    matmul.fp32_precision = precision
    try:
        yield
    finally:
        matmul.fp32_precision = original
