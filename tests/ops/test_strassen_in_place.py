"""The guards of the variant of Strassen's GEMM that large bf16 operands take."""

import pytest
import torch

from sparsetrain import FallbackWarning, ops
from sparsetrain.bench.ops.common import random_operand
from sparsetrain.ops.strassen import in_place
from sparsetrain.ops.strassen.backends import reference


@pytest.fixture(autouse=True)
def unrepaired(monkeypatch):
    """Let small GEMMs run in place. The list receives each such result before its repair."""
    results = []
    repair = in_place.repair

    def record(a, b, out, *args):
        results.append(out.clone())
        repair(a, b, out, *args)

    monkeypatch.setattr(in_place, "_MIN_SIZE", 0)
    monkeypatch.setattr(in_place, "_ROWS_PER_REPAIR", 2)
    monkeypatch.setattr(in_place, "repair", record)
    torch.manual_seed(0)
    return results


def worst_error_ratio(actual, a, b):
    """Return the error of the worst row or column of a b, over that of the rounded exact result."""
    exact = a.double() @ b.double()

    def error(result):
        ratios = [(result - exact).norm(dim=dim) / exact.norm(dim=dim) for dim in (0, 1)]
        return torch.cat(ratios).max()

    return error(actual) / error(exact.bfloat16())


def gaussian_operands():
    return torch.randn(301, 1024).bfloat16(), torch.randn(1024, 263).bfloat16()


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_outlier_channels_run_in_place(unrepaired, layout):
    a = random_operand(512, 1024, layout[0], torch.bfloat16, torch.device("cpu"))
    b = random_operand(1024, 512, layout[1], torch.bfloat16, torch.device("cpu"))
    assert worst_error_ratio(ops.matmul(a, b, path="strassen"), a, b) <= 4
    assert len(unrepaired) == 1


@pytest.mark.parametrize(("a_scale", "b_scale"), [(1, 1), (1e-25, 1e20), (1e-15, 1e-15)])
def test_gaussian_data_needs_no_repair(unrepaired, a_scale, b_scale):
    a, b = gaussian_operands()
    a *= a_scale
    b *= b_scale
    actual = ops.matmul(a, b, path="strassen")
    assert torch.equal(actual, unrepaired[0])
    assert worst_error_ratio(actual, a, b) <= 2.5


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("trouble", ["massive entries", "a row that grows", "overflow"])
def test_what_the_sample_misses_is_repaired(unrepaired, trouble, transposed):
    a, b = gaussian_operands()
    if trouble == "massive entries":
        a[[260, 270, 280], 900] = 3000
        b[900] *= 1e-3
        b[900, 260] = 10
    else:
        a[290, 600:] *= 1e9 if trouble == "overflow" else 100
    if transposed:
        a, b = b.T, a.T
    assert worst_error_ratio(ops.matmul(a, b, path="strassen"), a, b) <= 4
    assert not worst_error_ratio(unrepaired[0], a, b) <= 4


def test_a_lone_outlier_row_is_repaired():
    """Where its entry is small by chance, that entry's error outweighs the rest of the column."""
    a = torch.randn(256, 512).bfloat16()
    b = torch.randn(512, 4096).bfloat16()
    a[3] *= 64
    assert worst_error_ratio(ops.matmul(a, b, path="strassen"), a, b) <= 2.5


def test_rows_with_a_blank_sample_come_from_a_plain_gemm(unrepaired):
    a, b = gaussian_operands()
    a[7] = 0
    b[:, 9] = 0
    a[[20, 171], :600] = 0  # These two rows are summed with each other.
    a[[20, 171]] *= 1e-12
    actual = ops.matmul(a, b, path="strassen")
    assert len(unrepaired) == 1
    assert not actual[7].any() and not actual[:, 9].any()
    expected = (a.float() @ b.float())[[20, 171]]
    torch.testing.assert_close(actual[[20, 171]].float(), expected, rtol=0.01, atol=1e-14)


@pytest.mark.parametrize(
    "kind", ["heavy tails", "sparse", "padding", "a mean", "low rank", "zeros"]
)
def test_operands_that_the_check_cannot_serve_take_a_plain_gemm(unrepaired, kind):
    a, b = gaussian_operands()
    if kind == "heavy tails":
        a = a**3
    elif kind == "sparse":
        a *= torch.rand(a.shape) < 0.1
    elif kind == "a mean":
        a += 3
    elif kind == "low rank":
        b = b[:, :4] @ b[:4]
    else:
        a[-10 if kind == "padding" else 0 :] = 0
    with pytest.warns(FallbackWarning, match="operand"):
        assert torch.equal(ops.matmul(a, b, path="strassen"), a @ b)
    assert not unrepaired


@pytest.mark.parametrize("transposed", [False, True])
def test_terms_that_cancel_within_the_products_are_repaired(unrepaired, transposed):
    """Pairs of tokens have nearly the same input and opposite gradients, so all seven are small."""
    a, b = gaussian_operands()
    a[:, 1::2] = a[:, ::2] + 0.1 * a[:, 1::2]
    b[1::2] = -b[::2]
    if transposed:
        a, b = b.T, a.T
    assert worst_error_ratio(ops.matmul(a, b, path="strassen"), a, b) <= 4
    assert worst_error_ratio(unrepaired[0], a, b) > 4


def test_the_floor_follows_the_size_of_uncorrelated_entries():
    a, b = gaussian_operands()
    a[:, ::7] *= 30
    a *= 8 ** torch.rand(len(a), 1)
    (a_scales, b_scales), floor = in_place.balance_by_samples(a, b.T, reference._TorchNorms())
    scaled = a.float() @ b.float() * a_scales.row_scale[:, None] * b_scales.row_scale
    assert floor.item() == pytest.approx(2 * scaled.square().mean().item(), rel=0.1)


def test_infinity_is_where_a_plain_gemm_puts_it():
    a, b = gaussian_operands()
    a[290, 900] = torch.inf
    assert torch.equal(ops.matmul(a, b, path="strassen").isfinite(), (a @ b).isfinite())
