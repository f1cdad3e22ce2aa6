"""The matmul with quantized weights: its kernels, its CPU path, and its format."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors import pack_to_int32
from pruned_cases import eager_prefill

from sparsetrain import FallbackWarning
from sparsetrain.doctor import cases
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.ops import quantized
from sparsetrain.ops.ffn.quantized import quantized_hidden
from sparsetrain.ops.quantized import quantized_linear
from sparsetrain.ops.weight_formats import expand_weight

# The bits, the group size, the inputs, and whether there are zero points.
SCHEMES = [(4, 128, 1152, False), (4, 8, 40, True), (8, 32, 1056, True), (8, 24, 24, False)]


def make_weight(bits, group_size, inputs, asymmetric, dtype, device="cpu", outputs=37):
    """Return a weight that compressed-tensors packed, and its exact values in fp64."""
    low = -(2 ** (bits - 1))
    codes = torch.randint(low, -low, (outputs, inputs), dtype=torch.int8)
    scales = (torch.randn(outputs, inputs // group_size) / low).to(dtype)
    zero_points = torch.randint(low, -low, scales.shape) * asymmetric
    steps = codes.view(outputs, -1, group_size) - zero_points[..., None]
    exact = (steps * scales.double()[..., None]).flatten(1)
    unsigned = (zero_points - low).byte()[:, : scales.shape[1] * asymmetric].contiguous()
    weight = QuantizedMatrix(scales, pack_to_int32(codes, bits), unsigned, codes.shape)
    return weight.to(device), exact.to(device)


def assert_as_accurate_as_dense(weight, exact, x):
    bias = torch.randn(len(exact), device=x.device).to(x.dtype)
    expected = F.linear(x.double(), exact, bias.double())
    dense_error = (F.linear(x, exact.to(x.dtype), bias) - expected).norm()
    assert (quantized_linear(x, weight, bias) - expected).norm() <= 2 * dense_error


@pytest.fixture
def device(kernel_device, monkeypatch):
    """`kernel_device`, with unpacking in PyTorch made to fail."""
    monkeypatch.setattr(QuantizedMatrix, "dense_rows", lambda *_: pytest.fail("fell back"))
    return kernel_device


@pytest.mark.parametrize("scheme", [*SCHEMES, (8, 256, 512, False)])
@pytest.mark.parametrize("tokens", [1, 5, 40, 70, 130])
def test_the_kernels_match_the_expanded_weight(device, scheme, tokens):
    weight, exact = make_weight(*scheme, torch.float16, device)
    assert_as_accurate_as_dense(weight, exact, torch.randn(tokens, scheme[2]).to(device).half())


def test_a_layers_prefill_needs_no_operator(device):
    weight, _ = make_weight(8, 24, 24, False, torch.float16, device)
    x = torch.randn(2, 5, 24).to(device).half()
    assert torch.equal(eager_prefill(weight, x, None), quantized_linear(x, weight))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_expanding_rounds_each_weight_once(device, scheme):
    weight, exact = make_weight(*scheme, torch.float16, device)
    assert torch.equal(expand_weight(weight), exact.half())


@pytest.mark.parametrize("scheme", [(8, 32, 96, True), (8, 128, 128, False)])
def test_a_gemm_on_bytes_rounds_each_weight_once(device, scheme):
    dtype = torch.bfloat16 if torch.device(device).type == "cuda" else torch.float16
    weight, exact = make_weight(*scheme, dtype, device)
    identity = torch.eye(scheme[2], dtype=dtype, device=device)
    assert torch.equal(quantized_linear(identity, weight, path="sparse").T, exact.to(dtype))


def test_the_doctors_case_passes_on_the_kernels(kernel_device):
    inputs = cases.CaseInputs(torch.device(kernel_device), torch.float16)
    comparisons = [*cases.quantized(inputs), *cases.quantized_ffn(inputs)]
    assert len(comparisons) == 10
    assert max(each.error_over_limit for each in comparisons) <= 1


def check_hidden(scheme, dtype, device, firing, squared, neurons=21):
    """The rows of up that do not fire have NaN for scales, so reading one would show."""
    weight, exact = make_weight(*scheme, dtype, device, outputs=2 * neurons)
    x = (torch.randn(1, 1, scheme[2]) / scheme[2] ** 0.5).to(device, dtype)
    fires = torch.arange(neurons, device=device) % 10 < 10 * firing
    bias = torch.cat([fires * 16.0 - 8, torch.randn(neurons, device=device)]).to(dtype)
    weight.scales[neurons:][~fires] = torch.nan
    gate, up = F.linear(x.double(), exact, bias.double()).chunk(2, -1)
    expected = gate.relu() ** (1 + squared) * up
    h = quantized_hidden(x, weight, bias, squared)
    assert torch.equal(h[0, 0] != 0, fires)
    assert (h - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(
    ("scheme", "firing", "squared"),
    list(zip(SCHEMES, (0.1, 1, 0.5, 0), (False, True, True, False), strict=True)),
)
class TestAReluFfnReadsOnlyItsFiredRows:
    def test_the_kernel(self, device, scheme, firing, squared):
        check_hidden(scheme, torch.float16, device, firing, squared)

    def test_a_cpu(self, scheme, firing, squared):
        check_hidden(scheme, torch.float32, "cpu", firing, squared)


def test_strided_misaligned_and_missing_tokens(device):
    weight, exact = make_weight(*SCHEMES[1], torch.float16, device)
    storage = torch.randn(300).to(device).half()
    for x in (storage[1:41], storage[:80:2], storage[1:121].view(3, 1, 40)):
        assert_as_accurate_as_dense(weight, exact, x)
    assert quantized_linear(storage[:0].view(0, 40), weight).shape == (0, 37)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_unpacks_a_few_rows_at_a_time(scheme, dtype, monkeypatch):
    monkeypatch.setattr(quantized, "_CPU_CHUNK_WEIGHTS", 5 * scheme[2])
    weight, exact = make_weight(*scheme, dtype)
    assert torch.equal(weight.to_dense(), exact.to(dtype))
    assert_as_accurate_as_dense(weight, exact, torch.randn(2, 3, scheme[2]).to(dtype))


@pytest.mark.parametrize("bits", [4, 8])
def test_our_packing_is_that_of_compressed_tensors(bits):
    codes = torch.randint(2**bits, (3, 16), dtype=torch.uint8)
    signed = (codes.int() - 2 ** (bits - 1)).char()
    weight = QuantizedMatrix.from_codes(codes, bits, torch.ones(3, 2), None)
    assert torch.equal(weight.words, pack_to_int32(signed, bits))


def test_inputs_get_their_gradient():
    weight, exact = make_weight(*SCHEMES[1], torch.float64)
    x = torch.randn(2, 40, dtype=torch.float64, requires_grad=True)
    quantized_linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, exact.sum(0).expand(2, -1))


def test_the_kernels_compile_and_the_gemv_keeps_its_weights_in_registers():
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "86", "quantized"]
    kernels = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    )
    names = [f"quantized_{name}_kernel" for name in ("gemv", "gemm", "expand", "hidden")]
    assert [kernel["name"] for kernel in kernels] == names * 3
    assert all(kernel["stack_bytes"] == 0 for kernel in kernels)
    assert all(gemv["shared_bytes"] <= 256 for gemv in kernels[::4] + kernels[3::4])
    assert all(gemm["mma"] and gemm["shared_bytes"] <= 99 * 1024 for gemm in kernels[1::4])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scheme", [(4, 128, 13824, False), (8, 5120, 5120, True), (8, 128, 5120, False)]
)
@pytest.mark.parametrize("tokens", [1, 16, 128])
def test_a_real_layer_in_bf16(device, scheme, tokens):
    weight, exact = make_weight(*scheme, torch.bfloat16, device, outputs=1024)
    assert_as_accurate_as_dense(weight, exact, torch.randn(tokens, scheme[2]).cuda().bfloat16())


@pytest.mark.gpu
def test_a_real_relu_ffn_in_bf16(device):
    for neurons in (5632, 8200):  # The larger FFN gets larger tiles.
        check_hidden((4, 128, 2048, False), torch.bfloat16, device, 0.1, False, neurons)


@pytest.mark.gpu
def test_fp32_on_a_gpu_falls_back_with_a_warning():
    weight, exact = make_weight(*SCHEMES[0], torch.float32, "cuda")
    with pytest.warns(FallbackWarning, match="unpacked in PyTorch"):
        assert_as_accurate_as_dense(weight, exact, torch.randn(2, 1152).cuda())
