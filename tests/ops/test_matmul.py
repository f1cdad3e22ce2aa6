"""`ops.matmul` and `FmmLinear` on a CPU: Strassen's reference, path selection, and gradients."""

import copy

import pytest
import torch
from gemm_cases import error_ratio, make_atlas_record, randn_with_outliers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

from sparsetrain import FallbackWarning, UserError, ops
from sparsetrain.atlas import zones
from sparsetrain.bench.ops.common import make_matmul_error, random_operand
from sparsetrain.nn import FmmLinear, SparseFFN, patch_linears
from sparsetrain.ops.strassen.backends import reference

each_strassen_path = pytest.mark.parametrize(("path", "levels"), zones.STRASSEN_LEVELS.items())


@pytest.fixture
def strassen_shapes(monkeypatch):
    """A list that receives the (M, N, K) of every GEMM that runs Strassen's method."""
    shapes = []
    multiply = reference.multiply

    def record_shape(a, b, *args):
        shapes.append((len(a), *b.shape))
        return multiply(a, b, *args)

    monkeypatch.setattr(reference, "multiply", record_shape)
    return shapes


@given(
    m=st.integers(1, 40),
    n=st.integers(1, 40),
    k=st.integers(1, 40),
    path=st.sampled_from(list(zones.STRASSEN_LEVELS)),
)
def test_int8_is_exact_at_any_size(m, n, k, path):
    a = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    b = torch.randint(-128, 128, (k, n), dtype=torch.int8)
    assert torch.equal(ops.matmul(a, b, path=path), a.int() @ b.int())


@each_strassen_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("outliers", ["along K", "along M and N", "along K, undone in b"])
def test_the_error_with_outliers(path, levels, dtype, outliers):
    a = randn_with_outliers(400, 400, dtype)
    b = torch.randn(400, 400).to(dtype)
    if outliers == "along M and N":
        a = a.T
        b = randn_with_outliers(400, 400, dtype)
    elif outliers == "along K, undone in b":
        b[3::97] /= 256
    actual = ops.matmul(a, b, path=path)
    assert max(error_ratio(actual, a @ b, a, b, dim) for dim in (0, 1)) <= 4**levels


@each_strassen_path
def test_bf16_is_accurate_in_its_worst_row_and_column(path, levels):
    """If all sums were rounded to bf16, one level would be past its limit here."""
    torch.manual_seed(0)
    a = random_operand(1024, 1024, "n", torch.bfloat16, torch.device("cpu"))
    b = random_operand(1024, 1024, "t", torch.bfloat16, torch.device("cpu"))
    error = make_matmul_error(a, b)
    stock = (a.float() @ b.float()).bfloat16()
    assert error(ops.matmul(a, b, path=path)) <= 4**levels * error(stock)


def test_bf16_is_accurate_next_to_massive_activations():
    """A few tokens have huge entries in a few channels, which make a few huge outputs."""
    torch.manual_seed(0)
    x = torch.randn(512, 512)
    weight = torch.randn(512, 512)
    x[::128, [7, 300]] = torch.tensor([3000.0, -2000.0])
    weight[:, [7, 300]] *= 1e-3
    weight[40, 7] = 10
    x, weight = x.bfloat16(), weight.bfloat16()
    actual = ops.matmul(x, weight.T, path="strassen")
    stock = (x.float() @ weight.float().T).bfloat16()
    assert max(error_ratio(actual, stock, x, weight.T, dim) for dim in (0, 1)) <= 4


@each_strassen_path
def test_very_small_and_very_large_numbers(path, levels):
    a = (torch.randn(64, 64) * 1e-25).bfloat16()
    b = (torch.randn(64, 64) * 1e20).bfloat16()
    assert error_ratio(ops.matmul(a, b, path=path), a @ b, a, b, 1) <= 4**levels
    a[5, 7] = torch.inf
    assert not ops.matmul(a, b, path=path)[5].isfinite().any()


@pytest.mark.parametrize("path", zones.STRASSEN_LEVELS)
@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(path, transposed):
    a = torch.randn(2, 3, 5, dtype=torch.float64)
    b = torch.randn(4, 5, dtype=torch.float64).T
    if not transposed:
        b = b.contiguous()
    operands = (a.requires_grad_(), b.requires_grad_())
    assert torch.autograd.gradcheck(lambda a, b: ops.matmul(a, b, path=path), operands)
    assert torch.autograd.gradgradcheck(lambda a, b: ops.matmul(a, b, path=path), operands)


@pytest.mark.parametrize(
    "shapes",
    [[(64, 64), (64, 48)], [(64,), (64,)], [(3, 64, 64), (3, 64, 64)], [(2, 8, 64), (64, 64)]],
)
def test_outside_a_win_zone_the_stock_gemm_runs(own_atlas, strassen_shapes, shapes):
    zones.add_measurements([make_atlas_record((2, 2, 2), 1.2)])
    a, b = (torch.randn(shape) for shape in shapes)
    assert torch.equal(ops.matmul(a, b), a @ b)
    assert not strassen_shapes


@pytest.mark.parametrize("compiled", [False, True])
def test_each_gemm_of_a_linear_layer_is_chosen_separately(own_atlas, strassen_shapes, compiled):
    """Only the GEMM of the weight gradient lies in the win zone."""
    zones.add_measurements([make_atlas_record((256, 512, 1024), 1.2, layout="tn")])
    stock = nn.Linear(512, 256)
    x = torch.randn(4, 256, 512, requires_grad=True)
    ours = copy.deepcopy(stock)
    patch_linears(ours)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    y = run(x)
    expected = stock(x)
    assert torch.equal(y, expected)
    assert not strassen_shapes
    gradients = torch.autograd.grad(y.sin().sum(), [x, *ours.parameters()])
    expected_gradients = torch.autograd.grad(expected.sin().sum(), [x, *stock.parameters()])
    assert strassen_shapes == [(256, 512, 1024)]
    assert gradients[1].is_contiguous()
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-3)


def test_a_forced_layer_follows_autocast(strassen_shapes):
    layer = FmmLinear(32, 16)
    x = torch.randn(5, 32, requires_grad=True)
    layer.path = "strassen"
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        expected = nn.functional.linear(x, layer.weight, layer.bias)
    y.sum().backward()
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.01)
    assert len(strassen_shapes) == 3
    assert layer.weight.grad.dtype == torch.float32


def test_patch_linears_reports_and_keeps_the_parameters():
    model = nn.Sequential(nn.Linear(8, 8), SparseFFN(8, 16), nn.MultiheadAttention(8, 2))
    before = dict(model.named_parameters())
    report = patch_linears(model)
    assert report.swapped == ["0"]
    assert type(model[0]) is FmmLinear
    assert "1 of 5" in str(report)
    assert "sparse" in report.skipped["1.up_proj"].lower()
    assert all(before[name] is parameter for name, parameter in model.named_parameters())


def test_without_room_for_scratch_the_stock_gemm_runs_with_a_warning(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(reference, "multiply", out_of_memory)
    a = torch.randn(8, 8)
    with pytest.warns(FallbackWarning, match="scratch.*free memory"):
        assert torch.equal(ops.matmul(a, a, path="strassen"), a @ a)


def test_bad_arguments():
    a = torch.ones(4, 4)
    with pytest.raises(UserError, match=r"'strasen'.*strassen"):
        ops.matmul(a, a, path="strasen")
    with pytest.raises(UserError, match=r"torch\.float32.*torch\.float64"):
        ops.matmul(a, a.double(), path="strassen")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ops.matmul(a, a[:3])


@pytest.fixture
def in_zone(own_atlas, strassen_shapes):
    """A square matrix whose product with itself lies in a win zone."""
    records = [
        make_atlas_record((256,) * 3, 1.2, dtype=name, layout="nn") for name in ("fp32", "bf16")
    ]
    zones.add_measurements(records)
    a = torch.randn(256, 256)
    ops.matmul(a, a)
    assert strassen_shapes.pop() == (256,) * 3
    return a


@pytest.mark.parametrize("kind", ["int64", "complex", "coo", "csr"])
def test_other_kinds_of_tensor_run_the_stock_gemm(in_zone, strassen_shapes, kind):
    a = {
        "int64": in_zone.long(),
        "complex": in_zone * 1j,
        "coo": in_zone.to_sparse(),
        "csr": in_zone.to_sparse_csr(),
    }[kind]
    with torch.autocast("cpu", enabled=a.layout == torch.strided):
        assert torch.equal(ops.matmul(a, a.to_dense()), a @ a.to_dense())
    assert not strassen_shapes


def test_transforms_and_frozen_weights_in_a_zone(in_zone):
    expected = in_zone.sum(1).expand(256, -1)
    gradient = torch.func.grad(lambda a: ops.matmul(a, in_zone).sum())(in_zone)
    torch.testing.assert_close(gradient, expected)

    leaf = in_zone.clone().requires_grad_()
    hidden = leaf * 1
    y = ops.matmul(hidden, in_zone)
    hidden.add_(1)  # with a frozen weight, backward must not have saved this
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaf)[0], expected)


def test_forward_mode_ad_in_a_zone(in_zone):
    with forward_ad.dual_level():
        result = ops.matmul(forward_ad.make_dual(in_zone, 2 * in_zone), in_zone)
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, 2 * in_zone @ in_zone)


def test_sizes_that_vary_compile_to_the_stock_gemm(in_zone):
    layer = FmmLinear(8, 8)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for rows in (3, 5, 7):
        x = torch.randn(rows, 8)
        assert torch.equal(compiled(x), nn.functional.linear(x, layer.weight, layer.bias))


def test_a_stock_decision_is_cached_only_for_the_same_call(in_zone, strassen_shapes):
    wide = torch.randn(256, 2048)
    outside = [
        (in_zone.to("meta"), in_zone.to("meta")),
        (in_zone.double(), in_zone.double()),
        (in_zone, in_zone.T),
        (in_zone, wide),
    ]
    for a, b in outside * 2:
        ops.matmul(a, b)
    assert len(zones.stock_matmul_cases) == 4
    assert not strassen_shapes
    ops.matmul(in_zone, in_zone)
    zones.add_measurements([make_atlas_record((256, 2048, 256), 1.2, layout="nn")])
    ops.matmul(in_zone, wide)
    assert strassen_shapes == [(256, 256, 256), (256, 2048, 256)]
