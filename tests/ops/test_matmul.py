"""`ops.matmul` and `FmmLinear` in plain torch: the method, the fall-through and the gradients."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from product_cases import error_ratio, measured, with_outliers
from torch import nn

from sparsetrain import FallbackWarning, UserError, ops
from sparsetrain.atlas import zones
from sparsetrain.nn import FmmLinear, SparseFFN, patch_linears
from sparsetrain.ops.strassen import torch_passes

forced = pytest.mark.parametrize(("path", "levels"), zones.LEVELS.items())


@pytest.fixture
def products(monkeypatch):
    """The (rows, columns, depth) that went to Strassen."""
    seen, multiply = [], torch_passes.multiply
    monkeypatch.setattr(
        torch_passes,
        "multiply",
        lambda a, b, *r: seen.append((len(a), *b.shape)) or multiply(a, b, *r),
    )
    return seen


@given(
    st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.sampled_from(list(zones.LEVELS))
)
def test_int8_is_exact_at_any_size(rows, columns, depth, path):
    a, b = (
        torch.randint(-128, 128, shape, dtype=torch.int8)
        for shape in ((rows, depth), (depth, columns))
    )
    assert torch.equal(ops.matmul(a, b, path=path), a.int() @ b.int())


@forced
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("outliers", ["depth", "rows and columns", "depth, undone in b"])
def test_the_error_with_outliers(path, levels, dtype, outliers):
    a, b = with_outliers(400, 400, dtype), torch.randn(400, 400).to(dtype)
    if outliers == "rows and columns":
        a, b = a.T, with_outliers(400, 400, dtype)
    elif outliers != "depth":
        b[3::97] /= 256
    found = ops.matmul(a, b, path=path)
    assert max(error_ratio(found, a @ b, a, b, dim) for dim in (0, 1)) <= 4**levels


@forced
def test_very_small_and_very_large_numbers(path, levels):
    a, b = (torch.randn(64, 64) * 1e-25).bfloat16(), (torch.randn(64, 64) * 1e20).bfloat16()
    assert error_ratio(ops.matmul(a, b, path=path), a @ b, a, b, 1) <= 4**levels
    a[5, 7] = torch.inf
    assert not ops.matmul(a, b, path=path)[5].isfinite().any()


@pytest.mark.parametrize("path", zones.LEVELS)
@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(path, transposed):
    a, b = torch.randn(2, 3, 5, dtype=torch.float64), torch.randn(4, 5, dtype=torch.float64).T
    arguments = a.requires_grad_(), (b if transposed else b.contiguous()).requires_grad_()
    assert torch.autograd.gradcheck(lambda *both: ops.matmul(*both, path=path), arguments)
    assert torch.autograd.gradgradcheck(lambda *both: ops.matmul(*both, path=path), arguments)


@pytest.mark.parametrize(
    "shapes",
    [[(64, 64), (64, 48)], [(64,), (64,)], [(3, 64, 64), (3, 64, 64)], [(2, 8, 64), (64, 64)]],
)
def test_outside_a_zone_it_is_torchs_own(own_atlas, products, shapes):
    zones.remember([measured((2, 2, 2), 1.2)])
    a, b = (torch.randn(shape) for shape in shapes)
    assert torch.equal(ops.matmul(a, b), a @ b)
    assert not products


@pytest.mark.parametrize("compiled", [False, True])
def test_each_of_a_linears_products_is_chosen_by_itself(own_atlas, products, compiled):
    zones.remember([measured((256, 512, 1024), 1.2, layout="tn")])
    stock, x = nn.Linear(512, 256), torch.randn(4, 256, 512, requires_grad=True)
    ours = copy.deepcopy(stock)
    patch_linears(ours)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    y, expected = run(x), stock(x)
    assert torch.equal(y, expected)
    assert not products
    found, wanted = (
        torch.autograd.grad(out.sin().sum(), [x, *m.parameters()])
        for out, m in ((y, ours), (expected, stock))
    )
    assert products == [(256, 512, 1024)]
    assert found[1].is_contiguous()
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3)


def test_a_forced_layer_follows_autocast(products):
    layer, x = FmmLinear(32, 16), torch.randn(5, 32, requires_grad=True)
    layer.path = "strassen"
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = layer(x), nn.functional.linear(x, layer.weight, layer.bias)
    y.sum().backward()
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.01)
    assert len(products) == 3
    assert layer.weight.grad.dtype == torch.float32


def test_a_patch_reports_and_keeps_the_parameters():
    model = nn.Sequential(nn.Linear(8, 8), SparseFFN(8, 16), nn.MultiheadAttention(8, 2))
    before = dict(model.named_parameters())
    report = patch_linears(model)
    assert (report.swapped, type(model[0])) == (["0"], FmmLinear)
    assert "Swapped 1 of 5 Linear layers" in str(report)
    assert report.skipped["1.up_proj"] == "it is part of a sparse block"
    assert all(before[name] is parameter for name, parameter in model.named_parameters())


def test_without_room_for_scratch_it_falls_through_and_says_so(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch_passes, "multiply", no_room)
    a = torch.randn(8, 8)
    with pytest.warns(FallbackWarning, match="does not fit"):
        assert torch.equal(ops.matmul(a, a, path="strassen"), a @ a)


def test_bad_arguments():
    a = torch.ones(4, 4)
    with pytest.raises(UserError, match="Did you mean strassen"):
        ops.matmul(a, a, path="strasen")
    with pytest.raises(UserError, match="of one type"):
        ops.matmul(a, a.double(), path="strassen")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ops.matmul(a, a[:3])


@pytest.fixture
def zone(own_atlas, products):
    zones.remember(
        [measured((256,) * 3, 1.2, dtype=name, layout="nn") for name in ("fp32", "bf16")]
    )
    a = torch.randn(256, 256)
    ops.matmul(a, a)
    assert products.pop() == (256,) * 3
    return a


@pytest.mark.parametrize("kind", ["int64", "complex", "coo", "csr"])
def test_other_kinds_of_tensor_stay_torchs_own(zone, products, kind):
    a = {
        "int64": zone.long(),
        "complex": zone * 1j,
        "coo": zone.to_sparse(),
        "csr": zone.to_sparse_csr(),
    }[kind]
    with torch.autocast("cpu", enabled=a.layout == torch.strided):
        assert torch.equal(ops.matmul(a, a.to_dense()), a @ a.to_dense())
    assert not products


def test_transforms_and_frozen_weights_in_a_zone(zone):
    torch.testing.assert_close(
        torch.func.grad(lambda a: ops.matmul(a, zone).sum())(zone), zone.sum(1).expand(256, -1)
    )
    leaf = zone.clone().requires_grad_()
    hidden = leaf * 1
    y = ops.matmul(hidden, zone)
    hidden.add_(1)  # which is not needed for backward
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaf)[0], zone.sum(1).expand(256, -1))


def test_sizes_that_vary_compile_to_torchs_own(zone):
    layer = FmmLinear(8, 8)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for rows in (3, 5, 7):
        x = torch.randn(rows, 8)
        assert torch.equal(compiled(x), nn.functional.linear(x, layer.weight, layer.bias))


def test_falling_through_is_remembered_only_for_the_same_case(zone, products):
    wide = torch.randn(256, 2048)
    for a, b in [(zone.to("meta"),) * 2, (zone.double(),) * 2, (zone, zone.T), (zone, wide)] * 2:
        ops.matmul(a, b)
    assert (len(zones.fell_through), products) == (4, [])
    ops.matmul(zone, zone)
    zones.remember([measured((256, 2048, 256), 1.2, layout="nn")])
    ops.matmul(zone, wide)
    assert products == [(256, 256, 256), (256, 2048, 256)]
