"""The sparse FFN's kernels, on the GPU if there is one, or else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ffn_cases import (
    PATTERNS,
    assert_close_under_autocast,
    assert_matches_reference,
    assert_squares_without_overflow,
    make_case,
    reference_ffn,
)

from sparsetrain.formats import TwELL
from sparsetrain.ops import sparse_ffn

pytest.importorskip("triton")

from sparsetrain.kernels import cuda, tiling
from sparsetrain.kernels.ffn.twell_gate import twell_gate
from sparsetrain.ops.ffn.backends import triton
from sparsetrain.ops.ffn.interface import FfnWeights

# The interpreter multiplies bf16 wrongly.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
# This is one whole tile and a ragged one. It is smaller for the interpreter, whose time grows with
# the number of neurons that fire on one token.
NEURONS = 200 if torch.cuda.is_available() else 136


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_gate_writes_twell(kernel_device, pattern, dtype):
    case = make_case(200, 72, 300, pattern, dtype, kernel_device)
    x = case["x"].detach()
    gate = case["gate"].detach()
    firing = torch.zeros(300, dtype=torch.int32, device=kernel_device)
    packed = twell_gate(x, gate, None, firing=firing)
    expected = (x.float() @ gate.float().T).relu().to(dtype)
    # Split each word into its value and its column, as [tokens, tiles, slots, 2].
    halves = packed.words.unsqueeze(-1).view(torch.int16).permute(2, 0, 1, 3)[:200]
    twell = TwELL(
        values=halves[..., 0].view(dtype),
        columns=halves[..., 1],
        counts=packed.counts.T[:200],
        width=300,
    )
    assert torch.equal(twell.to_dense(), expected)
    assert torch.equal(firing.long(), (expected > 0).sum(0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_exact_at_any_density(each_kernel_backend, pattern, gated, dtype):
    case = make_case(300, 72, NEURONS, pattern, dtype, each_kernel_backend, gated)
    assert_matches_reference(sparse_ffn, case)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", ["sparse", "late burst"])
def test_biases_and_mask(each_kernel_backend, pattern, gated):
    case = make_case(
        260, 72, NEURONS, pattern, torch.float16, each_kernel_backend, gated, bias=True, masked=True
    )
    assert_matches_reference(sparse_ffn, case)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", ["sparse", "late burst"])
def test_squared_relu(each_kernel_backend, pattern, gated, dtype):
    options = {"gated": gated, "bias": True, "masked": True, "squared": True}
    case = make_case(260, 72, NEURONS, pattern, dtype, each_kernel_backend, **options)
    assert_matches_reference(sparse_ffn, case)


def test_a_square_beyond_fp16_does_not_overflow_if_the_hidden_value_fits(each_kernel_backend):
    assert_squares_without_overflow(sparse_ffn, each_kernel_backend)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 72, 200), (129, 37, 129), (128, 264, 64), (256, 64, 128)]
)
def test_any_shape(kernel_device, shape, monkeypatch):
    monkeypatch.setattr(cuda, "is_hopper", lambda device: False)
    pattern = "all" if shape[1] == 1 else "half"
    assert_matches_reference(sparse_ffn, make_case(*shape, pattern, torch.float16, kernel_device))


@pytest.mark.parametrize("frozen", [["x"], ["gate", "up", "down"], ["up"]])
def test_frozen_tensors(each_kernel_backend, frozen):
    case = make_case(130, 72, 200, "sparse", torch.float16, each_kernel_backend)
    assert_matches_reference(sparse_ffn, case | {name: case[name].detach() for name in frozen})


def test_strided_and_misaligned_tensors(kernel_device):
    case = make_case(130, 72, 200, "sparse", torch.float16, kernel_device)
    column_major = {
        name: tensor.detach().T.contiguous().T.requires_grad_()
        for name, tensor in case.items()
        if tensor is not None
    }
    assert_matches_reference(sparse_ffn, column_major)

    misaligned = torch.cat([case["x"].new_zeros(1), case["x"].detach().flatten()])[1:].view(130, 72)
    assert_matches_reference(sparse_ffn, case | {"x": misaligned.requires_grad_()})

    # The gradient of a sum has strides of zero.
    (actual,) = torch.autograd.grad(sparse_ffn(**case).y.sum(), case["x"])
    (expected,) = torch.autograd.grad(reference_ffn(**case)[0].sum(), case["x"])
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.01)


def test_autocast_gives_fp32_weights_fp32_gradients(each_kernel_backend):
    case = make_case(130, 72, 200, "sparse", torch.float32, each_kernel_backend)
    actual = assert_close_under_autocast(sparse_ffn, case)
    assert (actual["y"].dtype, actual["down"].dtype) == (torch.float16, torch.float32)


def test_inference_equals_training(kernel_device):
    case = make_case(130, 72, 200, "sparse", torch.float16, kernel_device)
    with torch.no_grad():
        inferred = sparse_ffn(**case)
    assert all(torch.equal(a, b) for a, b in zip(inferred, sparse_ffn(**case), strict=True))


def test_nan_reaches_its_own_token_only(each_kernel_backend):
    case = make_case(130, 72, 200, "sparse", torch.float16, each_kernel_backend)
    case["x"].data[5, 3] = torch.nan
    assert sparse_ffn(**case).y.isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(("pattern", "recomputes"), [("sparse", False), ("late burst", True)])
def test_cases_reach_both_saved_and_recomputed_tiles(kernel_device, pattern, recomputes):
    case = make_case(300, 72, NEURONS, pattern, torch.float16, kernel_device)
    x, gate, up, down = (case[name].detach() for name in ("x", "gate", "up", "down"))
    weights = FfnWeights(gate, up, down, gate_bias=None, up_bias=None, down_bias=None)
    saved = triton.empty_saved(x, weights)
    triton.forward(x, weights, False, None, saved)
    _, _, nonzeros = triton._unpack_saved(saved)
    assert bool(nonzeros.recomputed_tiles) == recomputes


@pytest.mark.parametrize("tuning", [tiling.HOPPER, tiling.PORTABLE], ids=["hopper", "portable"])
def test_every_tuning(kernel_device, monkeypatch, tuning):
    is_other_gpu = kernel_device == "cuda" and torch.cuda.get_device_capability()[0] != 9
    if tuning is tiling.HOPPER and is_other_gpu:
        pytest.skip("needs Hopper's shared memory")
    monkeypatch.setattr(tiling, "tuning", lambda device: tuning)
    monkeypatch.setattr(cuda, "is_hopper", lambda device: False)
    case = make_case(260, 264, 300, "late burst", torch.float16, kernel_device)
    assert_matches_reference(sparse_ffn, case)


def compile_kernels(capability, *mode):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        Path(__file__).with_name("compile_kernels.py"),
        str(capability),
        *mode,
    ]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_dense_blocks_are_pipelined(kernels):
    """Check that both operands of every stage come by 16-byte asynchronous loads."""
    configs = {
        "twell_gate_kernel": tiling.PORTABLE.gate,
        "gram_triangle_kernel": tiling.PORTABLE.gram,
    }
    assert configs.keys() <= {kernel["name"] for kernel in kernels}
    for kernel in kernels:
        if config := configs.get(kernel["name"]):
            stage_bytes = 2 * (tiling.TILE.value + config.block_n) * config.block_k
            assert kernel["cp_async_bytes"] >= config.num_stages * stage_bytes, kernel


@pytest.mark.parametrize("capability", [80, 89])  # The next test checks sm_86.
def test_gpus_without_tma_get_asynchronous_loads_and_lean_main_loops(capability):
    gemms = compile_kernels(capability, "gemms")
    assert_dense_blocks_are_pipelined(gemms)
    for kernel in gemms:
        # An A100 can issue 8 instructions in the time of one `mma.sync`.
        assert kernel["instructions_per_mma"] < 6, kernel
        # The gate's counts are the only 16-bit numbers that move one at a time.
        assert kernel["two_byte_accesses"] <= (kernel["name"] == "twell_gate_kernel"), kernel


def test_the_layer_kernels_move_whole_vectors_and_do_not_spill():
    for kernel in compile_kernels(90, "layer"):
        assert kernel["vectorized_loads"] or kernel["vectorized_cp_async"], kernel
        assert not kernel["stack_bytes"], kernel
        assert not kernel["two_byte_accesses"], kernel


def test_the_gemms_fit_a_consumer_gpu_that_has_tma():
    assert max(kernel["shared_bytes"] for kernel in compile_kernels(120, "gemms")) <= 99 * 1024


@pytest.mark.parametrize(
    ("capability", "shared_kib", "feature"), [(89, 99, "vectorized_cp_async"), (90, 113, "wgmma")]
)
def test_the_fp8_gate_compiles_for_the_gpus_with_fp8(capability, shared_kib, feature):
    (kernel,) = compile_kernels(capability, "fp8")
    assert kernel["fp8_mma"]
    assert kernel[feature]
    assert kernel["shared_bytes"] <= shared_kib * 1024  # Two programs share one of Hopper's SMs.


@pytest.mark.parametrize(
    ("capability", "shared_kib", "instruction"), [(90, 227, "wgmma"), (86, 99, "mma")]
)
def test_kernels_compile_for_tensor_cores(capability, shared_kib, instruction):
    kernels = compile_kernels(capability)
    if capability < 90:
        assert_dense_blocks_are_pipelined(kernels)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= shared_kib * 1024
    gemm_kernels = {
        "twell_gate_kernel",
        "union_sample_kernel",
        "union_rows_kernel",
        "union_columns_kernel",
        "gram_triangle_kernel",
    }
    assert {kernel["name"] for kernel in kernels if kernel[instruction]} == gemm_kernels
    assert "nesterov_kernel" in {kernel["name"] for kernel in kernels if kernel["vectorized_loads"]}
