"""The products with packed weights under compute-sanitizer, each in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the sanitizer"),
]

PRODUCTS = [
    "three-layer sparse",
    "three-layer expand",
    "rlc-csc sparse",
    "rlc-csc expand",
    "columns sparse",
]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_it_finds_nothing(product, tool):
    """Without torch's cache of memory, every tensor ends where its allocation does."""
    options = [
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        "--report-api-errors",
        "no",
        "--kernel-name",
        "kns=_hopper",
    ]
    program = [sys.executable, Path(__file__).with_name("packed_products.py"), *product.split()]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        ["compute-sanitizer", *options, *program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[:2000]
    assert "0 errors" in done.stdout
