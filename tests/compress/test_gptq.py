"""GPTQ on one matrix, its kernel, and the packed layout."""

import pytest
import torch
from compress_cases import problem
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain import UserError, compress
from sparsetrain.bench.models import textbook_gptq as textbook
from sparsetrain.compress import gptq
from sparsetrain.compress.grid import Grid, Scheme, fit_grid, spanning_grid
from sparsetrain.compress.layer_gptq import Method, output_errors, quantize_group
from sparsetrain.compress.packed import pack_layer, unpack_layers

SCHEMES = [Scheme(4, 32), Scheme(4, 0, False), Scheme(8, 16, False)]


def check_against_the_textbook(weight, hessian, scheme, act_order):
    grid = spanning_grid(weight, scheme)
    ours = grid.decode(
        gptq.solve(weight, grid, gptq.factorize(hessian.matrix, 0.01, act_order), scheme)
    )
    theirs = textbook.gptq(weight, hessian.matrix.double(), grid, scheme, 0.01, act_order).float()
    # One value that rounds the other way changes the rest of its row.
    assert ((ours - theirs).abs().amax(1) < 1e-5).float().mean() >= 0.8
    errors = output_errors(
        weight, hessian.matrix, [ours, theirs, grid.decode(grid.nearest(weight, scheme))]
    )
    assert errors[0] == pytest.approx(errors[1], rel=0.02)
    assert errors[0] < 0.9 * errors[2]


@pytest.mark.parametrize("act_order", [True, False])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_weights_are_the_textbooks(scheme, act_order):
    check_against_the_textbook(*problem(40, 416), scheme, act_order)


@pytest.mark.parametrize(
    ("outputs", "inputs", "scheme"),
    [
        (19, 160, SCHEMES[0]),
        (5, 7, SCHEMES[1]),
        *(pytest.param(1001, 1056, s, marks=pytest.mark.gpu) for s in SCHEMES[:2]),
    ],
)
def test_the_kernel_gives_the_textbooks_weights(
    kernel_device, monkeypatch, outputs, inputs, scheme
):
    monkeypatch.setattr(gptq, "_round_in_torch", lambda *_: pytest.fail("fell back to plain torch"))
    check_against_the_textbook(*problem(outputs, inputs, 4000, kernel_device), scheme, True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_without_feedback_the_kernel_rounds_as_torch_does(kernel_device, monkeypatch, scheme):
    monkeypatch.setattr(gptq, "_round_in_torch", lambda *_: pytest.fail("fell back to plain torch"))
    weight = (
        torch.arange(-272.0, 272, device=kernel_device).view(17, 32) / 4
    )  # with ties, and values to clip
    shape = 17, 32 // (scheme.group_size or 32)
    grid = Grid(
        weight.new_full(shape, 0.5),
        weight.new_full(shape, 0 if scheme.symmetric else 3, dtype=torch.int8),
    )
    factor = gptq.factorize(torch.eye(32, device=kernel_device), 0.0, True)
    assert torch.equal(gptq.solve(weight, grid, factor, scheme), grid.nearest(weight, scheme))


def test_a_fitted_grid_is_better_than_the_spanning_one():
    weight, scheme, importance = torch.randn(50, 128).bfloat16(), Scheme(4, 64), torch.rand(128)
    weight[7] = 0
    grids = fit_grid(weight, importance, scheme), spanning_grid(weight, scheme)
    fitted, plain = (
        ((g.decode(g.nearest(weight, scheme)) - weight) ** 2 * importance).sum(1) for g in grids
    )
    assert (fitted <= plain).all()
    assert fitted.sum() < 0.95 * plain.sum()
    assert (fitted[7], grids[0].scales.dtype) == (0, torch.bfloat16)


def test_damping_rises_and_says_so(caplog):
    weight, hessian = problem(16, 64, tokens=8)
    report = quantize_group({"thin": weight}, hessian, Method(SCHEMES[0], damping=0.0))[
        "thin"
    ].report
    assert report.damping > 0
    assert f"thin needed a damping of {report.damping:g} in place of 0" in caplog.text
    assert report.error < report.rounding_error / 2


@pytest.mark.parametrize("damping", [0.0, 0.01])
def test_inputs_that_are_always_zero_are_counted_and_rounded(damping):
    weight, hessian = problem(16, 64)
    hessian.matrix[:5] = hessian.matrix[:, :5] = 0
    codes, grid, report = quantize_group(
        {"down": weight}, hessian, Method(SCHEMES[0], damping=damping)
    )["down"]
    assert (report.silent_inputs, report.damping) == (5, damping)
    assert torch.equal(codes[:, :5], grid.nearest(weight, SCHEMES[0])[:, :5])
    assert codes[:, :5].any()


@pytest.mark.parametrize(
    ("matrix", "reason"),
    [
        (torch.zeros(32, 32), "no calibration token"),
        (torch.eye(32) + 9 * torch.eye(32).flip(0), "at any damping"),
    ],
)
def test_plain_rounding_is_asked_for_and_reported(matrix, reason, caplog):
    weights, hessian = {"odd": torch.randn(4, 32)}, compress.Hessian(matrix)
    with pytest.raises(UserError, match=f"odd: .*{reason}.*--allow-rounding"):
        quantize_group(weights, hessian, Method(SCHEMES[0]))
    codes, grid, report = quantize_group(weights, hessian, Method(SCHEMES[0], allow_rounding=True))[
        "odd"
    ]
    assert torch.equal(codes, grid.nearest(weights["odd"], SCHEMES[0]))
    assert report.damping is None
    assert "odd is rounded plainly" in caplog.text


@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([4, 8]), st.booleans())
def test_packing_loses_nothing(outputs, inputs, bits, symmetric):
    scheme = Scheme(bits, 0, symmetric)
    codes, zeros = (
        torch.randint(scheme.codes[0], scheme.codes[1] + 1, (outputs, n)).char()
        for n in (inputs, 1)
    )
    grid = Grid(torch.rand(outputs, 1), zeros * (not symmetric))
    assert torch.equal(
        unpack_layers(pack_layer("weight", codes, grid, scheme), scheme)["weight"],
        grid.decode(codes),
    )
