"""The kernels for RoPE, RMSNorm's backward and FP8 casts, against plain PyTorch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsetrain import UserError
from sparsetrain.ops import fp8
from sparsetrain.ops.rms_norm import residual_and_norm
from sparsetrain.ops.rope import apply_rope, split_and_rotate

EPS = 1e-2
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_matches_fp64(fused, plain, *inputs):
    """Compare outputs and gradients. Each may be off by one rounding to the first input's dtype."""

    def results(function, tensors):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        outputs = function(*leaves)
        torch.manual_seed(1)
        gradients = [torch.randn(each.shape).to(inputs[0]).to(each) for each in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, gradients)]

    tolerance = max(torch.finfo(inputs[0].dtype).eps / 2, 1e-6)
    expected = results(plain, [tensor.double() for tensor in inputs])
    for actual, exact in zip(results(fused, inputs), expected, strict=True):
        assert actual.shape == exact.shape
        assert (actual - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "head_size", "table_rows"),
    [(4, 4, 64, 1), (9, 3, 20, 2), (40, 1, 128, 1)],
)
def test_rope(kernel_device, dtype, has_norms, q_heads, kv_heads, head_size, table_rows):
    qkv = torch.randn(2, 3, q_heads + 2 * kv_heads, head_size).to(kernel_device, dtype)
    tables = torch.randn(2, table_rows, 3, head_size).to(qkv)
    gains = torch.randn(2 * has_norms, head_size, device=kernel_device)

    def fused(qkv, *gains):
        before = qkv.detach().clone()
        heads = split_and_rotate(qkv, q_heads, tuple(tables), list(gains), EPS)
        assert torch.equal(qkv, before)
        return heads

    def plain(qkv, *gains):
        q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 2)
        if gains:
            q, k = (
                F.rms_norm(x, [head_size], gain, EPS) for x, gain in zip((q, k), gains, strict=True)
            )
        return *apply_rope(q, k, *tables.double()), v

    assert_matches_fp64(fused, plain, qkv, *gains)


@pytest.mark.parametrize("part", range(3))
def test_the_probe_gets_the_largest_magnitude_of_the_gradient(kernel_device, part):
    qkv = torch.randn(2, 3, 5, 8).to(kernel_device, torch.float16).requires_grad_()
    probe = torch.zeros((), device=kernel_device, requires_grad=True)
    heads = split_and_rotate(qkv, 3, tuple(torch.randn(2, 1, 3, 8).to(qkv)), [], 0.0, probe)
    gradients = [torch.randn_like(each) for each in heads]
    gradients[part][1, 1, 0, 5] = -1000
    d_qkv, largest = torch.autograd.grad(heads, [qkv, probe], gradients)
    assert largest == d_qkv.abs().max() > 100


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (35, 100), (16, 5120)])
def test_the_norm_adds_the_gradient_of_the_residual(kernel_device, dtype, tokens, width):
    def plain(x, gain):
        return x + 0, F.rms_norm(x, [width], gain, EPS)

    x = torch.randn(1, tokens, width).to(kernel_device, dtype)
    gain = torch.randn(width, device=kernel_device)
    assert_matches_fp64(lambda x, gain: residual_and_norm(x, gain, EPS), plain, x, gain)


def test_a_second_derivative_is_refused(kernel_device):
    x = torch.randn(1, 2, 3, 8, device=kernel_device, requires_grad=True)
    table = x.new_ones(1, 2, 8)
    for outputs in (
        residual_and_norm(x, table[0, 0], EPS),
        split_and_rotate(x, 1, (table, table), [], 0.0),
    ):
        with pytest.raises(UserError, match="second derivative"):
            torch.autograd.grad(outputs[1].sum(), x, create_graph=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(16, 16), (144, 272), (7, 48)])
def test_fp8_casts_have_the_bits_of_pytorchs(kernel_device, dtype, shape):
    if kernel_device == "cpu":  # The interpreter does not round to nearest.
        matrix = (torch.randint(1, 8, shape) * torch.randn(shape).sign()).half()
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    else:
        matrix = (torch.randn(shape) * (4 * torch.randn(shape)).exp()).cuda().bfloat16()
    scale = torch.tensor(0.25, device=kernel_device)
    expected = fp8._cast(matrix, scale, dtype)
    transposes = shape[0] % 16 == 0
    cast, *transposed = fp8._casts(matrix, scale, dtype, transposes)
    assert_close(cast.view(torch.uint8), expected.view(torch.uint8))
    if transposes:
        for actual in (*transposed, fp8._transpose(cast)):
            assert actual.is_contiguous()
            assert_close(actual.view(torch.uint8), expected.T.view(torch.uint8))
