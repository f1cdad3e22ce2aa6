"""GPTQ on one matrix: the solver and its kernel, the grids, and the packed format."""

import re

import pytest
import torch
from compress_cases import random_layer
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain import UserError, compress
from sparsetrain.bench.models import textbook_gptq as textbook
from sparsetrain.compress.quantization import gptq
from sparsetrain.compress.quantization.grid import (
    QuantizationGrid,
    QuantizationScheme,
    fit_grid,
    min_max_grid,
)
from sparsetrain.compress.quantization.method import GptqOptions, quantize_group
from sparsetrain.compress.quantization.packing import pack_layer
from sparsetrain.compress.reconstruction import factorize, relative_output_errors
from sparsetrain.models.quantized import UnpackedTensors

INT4 = QuantizationScheme(bits=4, group_size=32)
INT4_BY_ROW = QuantizationScheme(bits=4, group_size=0, symmetric=False)
INT8 = QuantizationScheme(bits=8, group_size=16, symmetric=False)
SCHEMES = [INT4, INT4_BY_ROW, INT8]


@pytest.fixture
def only_kernel(monkeypatch):
    """Fail the test if the solver falls back to the PyTorch reference."""
    monkeypatch.setattr(gptq, "_round_columns_reference", lambda *_: pytest.fail("no kernel"))


def quantize_layer(weight, hessian, **options):
    """Quantize one layer, whose name is "layer", to INT4."""
    return quantize_group({"layer": weight}, hessian, GptqOptions(INT4, **options))["layer"]


def round_to_nearest(weight, grid, scheme):
    return grid.dequantize(grid.quantize(weight, scheme))


def check_against_the_textbook(weight, hessian, scheme, act_order):
    grid = min_max_grid(weight, scheme)
    factor = factorize(hessian.matrix, 0.01, act_order)
    ours = grid.dequantize(gptq.solve(weight, grid, factor, scheme))
    expected = textbook.gptq(weight, hessian.matrix.double(), grid, scheme, 0.01, act_order).float()

    # One value that rounds the other way changes the rest of its row, so not all rows can agree.
    row_agrees = (ours - expected).abs().amax(1) < 1e-5
    assert row_agrees.float().mean() >= 0.8
    our_error, textbook_error, rounding_error = relative_output_errors(
        weight, hessian.matrix, [ours, expected, round_to_nearest(weight, grid, scheme)]
    )
    assert our_error == pytest.approx(textbook_error, rel=0.02)
    assert our_error < 0.9 * rounding_error


@pytest.mark.parametrize("act_order", [True, False])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_solver_matches_the_textbook(scheme, act_order):
    weight, hessian = random_layer(40, 416)
    check_against_the_textbook(weight, hessian, scheme, act_order)


@pytest.mark.parametrize(
    ("outputs", "inputs", "scheme"),
    [
        (19, 160, INT4),
        (5, 7, INT4_BY_ROW),
        pytest.param(1001, 1056, INT4, marks=pytest.mark.gpu),
        pytest.param(1001, 1056, INT4_BY_ROW, marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_matches_the_textbook(kernel_device, only_kernel, outputs, inputs, scheme):
    weight, hessian = random_layer(outputs, inputs, tokens=4000, device=kernel_device)
    check_against_the_textbook(weight, hessian, scheme, act_order=True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_without_feedback_the_kernel_rounds_as_torch_does(kernel_device, only_kernel, scheme):
    # On a grid with steps of 0.5, these weights include ties, and values that must be clipped.
    weight = torch.arange(-272.0, 272, device=kernel_device).view(17, 32) / 4
    grid_shape = (17, 32 // (scheme.group_size or 32))
    grid = QuantizationGrid(
        scales=weight.new_full(grid_shape, 0.5),
        zero_points=weight.new_full(grid_shape, 0 if scheme.symmetric else 3, dtype=torch.int8),
    )
    factor = factorize(torch.eye(32, device=kernel_device), damping=0.0, act_order=True)
    assert torch.equal(gptq.solve(weight, grid, factor, scheme), grid.quantize(weight, scheme))


@pytest.mark.parametrize("scheme", [INT4, QuantizationScheme(3, 0, symmetric=False)])
def test_the_kernel_keeps_zeros_and_takes_offsets(kernel_device, monkeypatch, scheme):
    weight, hessian = random_layer(19, 64, device=kernel_device)
    weight[torch.rand_like(weight) < 0.5] = 0
    grid = min_max_grid(weight, scheme)
    factor = factorize(hessian.matrix, 0.01, act_order=True)
    offsets = torch.randn(64, 19, device=kernel_device) / 4
    with monkeypatch.context() as patch:
        patch.setattr(gptq, "_round_columns_reference", lambda *_: pytest.fail("no kernel"))
        codes = gptq.solve(weight, grid, factor, scheme, offsets)
    assert not grid.dequantize(codes)[weight == 0].any()

    monkeypatch.setattr(gptq, "_choose_backend", lambda _: gptq._round_columns_reference)
    expected = gptq.solve(weight, grid, factor, scheme, offsets)
    assert (codes == expected).all(1).float().mean() >= 0.8


def test_a_fitted_grid_is_better_than_the_min_max_grid():
    scheme = QuantizationScheme(bits=4, group_size=64)
    weight = torch.randn(50, 128).bfloat16()
    weight[7] = 0
    importance = torch.rand(128)

    def row_errors(grid):
        return ((round_to_nearest(weight, grid, scheme) - weight) ** 2 * importance).sum(1)

    grid = fit_grid(weight, importance, scheme)
    fitted_errors = row_errors(grid)
    min_max_errors = row_errors(min_max_grid(weight, scheme))
    assert (fitted_errors <= min_max_errors).all()
    assert fitted_errors.sum() < 0.95 * min_max_errors.sum()
    assert fitted_errors[7] == 0
    assert grid.scales.dtype == torch.bfloat16


def test_damping_rises_with_a_warning(caplog):
    weight, hessian = random_layer(16, 64, tokens=8)
    report = quantize_layer(weight, hessian, damping=0.0).report
    assert report.damping > 0
    assert re.search(rf"layer .*damping of {report.damping:g} .* 0\.$", caplog.text, re.MULTILINE)
    assert report.error < report.rounding_error / 2


@pytest.mark.parametrize("damping", [0.0, 0.01])
def test_inputs_that_are_always_zero_are_counted_and_rounded(damping):
    weight, hessian = random_layer(16, 64)
    hessian.matrix[:5] = 0
    hessian.matrix[:, :5] = 0
    codes, grid, report = quantize_layer(weight, hessian, damping=damping)
    assert report.silent_inputs == 5
    assert report.damping == damping
    assert torch.equal(codes[:, :5], grid.quantize(weight, INT4)[:, :5])
    assert codes[:, :5].any()


@pytest.mark.parametrize(
    ("matrix", "reason"),
    [
        (torch.zeros(32, 32), "no calibration token"),
        (torch.eye(32) + 9 * torch.eye(32).flip(0), "Cholesky"),
    ],
)
def test_rounding_replaces_gptq_only_when_allowed(matrix, reason, caplog):
    weight = torch.randn(4, 32)
    hessian = compress.Hessian(matrix)
    with pytest.raises(UserError, match=f"layer: .*{reason}.*--allow-rounding"):
        quantize_layer(weight, hessian)

    codes, grid, report = quantize_layer(weight, hessian, allow_rounding=True)
    assert torch.equal(codes, grid.quantize(weight, INT4))
    assert report.damping is None
    assert "layer is rounded" in caplog.text


@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([3, 4, 8]), st.booleans())
def test_packing_loses_nothing(outputs, inputs, bits, symmetric):
    scheme = QuantizationScheme(bits, group_size=0, symmetric=symmetric)
    min_code, max_code = scheme.code_range
    codes = torch.randint(min_code, max_code + 1, (outputs, inputs), dtype=torch.int8)
    zero_points = torch.randint(min_code, max_code + 1, (outputs, 1), dtype=torch.int8)
    if symmetric:
        zero_points.zero_()
    grid = QuantizationGrid(torch.rand(outputs, 1), zero_points)
    unpacked = UnpackedTensors(pack_layer("weight", codes, grid, scheme), bits)
    assert torch.equal(unpacked["weight"], grid.dequantize(codes))


def test_packing_puts_the_first_code_in_the_lowest_bits():
    """compressed-tensors does the packing, and a new release of it must not change our files."""
    scheme = QuantizationScheme(bits=4, group_size=0, symmetric=False)
    codes = torch.tensor([[-8, -7, 7], [0, 1, 2]], dtype=torch.int8)
    grid = QuantizationGrid(torch.ones(2, 1), torch.tensor([[-1], [3]], dtype=torch.int8))
    packed = pack_layer("weight", codes, grid, scheme)
    assert packed["weight_packed"].tolist() == [[0xF10], [0xA98]]
    assert packed["weight_zero_point"].tolist() == [[0xB7]]
