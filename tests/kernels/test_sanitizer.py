"""The kernels for packed weights under compute-sanitizer, each in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

PROGRAM = Path(__file__).with_name("run_packed_kernel.py")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    ("weight_format", "path"),
    [
        ("three-layer", "sparse"),
        ("three-layer", "expand"),
        ("rlc-csc", "sparse"),
        ("rlc-csc", "expand"),
        ("columns", "sparse"),
        ("int4", "sparse"),
        ("int4", "expand"),
    ],
)
def test_the_sanitizer_finds_no_errors(weight_format, path, tool):
    options = f"--tool {tool} --error-exitcode 1 --report-api-errors no --kernel-name kns=_hopper"
    command = ["compute-sanitizer", *options.split(), sys.executable, PROGRAM, weight_format, path]
    # Without torch's caching allocator, every tensor ends where its allocation does.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[:2000]
    assert "0 errors" in result.stdout
