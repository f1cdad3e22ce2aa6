"""The four pruning methods on one matrix, against their papers."""

import re

import pytest
import torch
from compress_cases import random_layer
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from sparsetrain import UserError, compress
from sparsetrain.compress.pruning import sparsegpt
from sparsetrain.compress.pruning.masks import SparsityTarget, prune_by_score
from sparsetrain.compress.pruning.method import METHODS, PruningOptions, prune_group
from sparsetrain.compress.reconstruction import HessianFactor

SCORE_METHODS = ("magnitude", "wanda", "ria")
CALIBRATED_METHODS = ("wanda", "ria", "sparsegpt")


def prune_layer(weight, hessian, method, sparsity, **keywords):
    """Prune one layer, whose name is "layer"."""
    options = PruningOptions(method, SparsityTarget.parse(sparsity), **keywords)
    return prune_group({"layer": weight}, hessian, options)["layer"]


def textbook_mask(scores, group_size, sparsity):
    """Mask the lowest scores in each group of `group_size` neighbours, or of four for "2:4"."""
    if sparsity == "2:4":
        return textbook_mask(scores, 4, 0.5)
    ranks = scores.reshape(-1, group_size).argsort(1).argsort(1)
    return (ranks < round(sparsity * group_size)).view(scores.shape)


def textbook_prune_by_score(weight, hessian, method, sparsity):
    size = weight.double().abs()
    norms = hessian.double().diagonal().sqrt()
    scores = {
        "magnitude": size,
        "wanda": size * norms,
        "ria": (size / size.sum(0) + size / size.sum(1, keepdim=True)) * norms**0.5,
    }[method]
    group_size = weight.shape[1] if method == "wanda" else weight.numel()
    return weight * ~textbook_mask(scores, group_size, sparsity)


def textbook_sparsegpt(weight, hessian, sparsity):
    """Return SparseGPT's weights, going from left to right in fp64 with no update deferred."""
    weight = weight.double()
    hessian = hessian.double()
    damped = hessian + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))
    upper = torch.linalg.cholesky(damped.inverse(), upper=True)
    block_size = 4 if sparsity == "2:4" else 128
    for j in range(len(hessian)):
        if j % block_size == 0:
            block = slice(j, j + block_size)
            scores = weight[:, block] ** 2 / upper.diagonal()[block] ** 2
            mask = textbook_mask(scores, scores.numel(), sparsity)
        is_pruned = mask[:, j % block_size]
        weight[:, j:] -= torch.outer(weight[:, j] * is_pruned / upper[j, j], upper[j, j:])
        weight[is_pruned, j] = 0
    return weight.float()


@pytest.mark.parametrize("sparsity", [0.5, 0.7, "2:4"])
@pytest.mark.parametrize("method", SCORE_METHODS)
def test_the_score_methods_match_the_textbook(method, sparsity):
    weight, hessian = random_layer(24, 60)
    pruned = prune_layer(weight, hessian, method, sparsity).weight
    assert torch.equal(pruned, textbook_prune_by_score(weight, hessian.matrix, method, sparsity))


@pytest.mark.parametrize("sparsity", [0.5, 0.75, "2:4"])
@pytest.mark.parametrize("inputs", [60, 256, 428])
def test_sparsegpt_matches_the_textbook_for_each_layer_of_a_group(inputs, sparsity):
    stacked, hessian = random_layer(20, inputs)
    weights = {"large": 30 * stacked[:8], "small": stacked[8:]}
    options = PruningOptions("sparsegpt", SparsityTarget.parse(sparsity))

    def output_norm(matrix):
        return ((matrix @ hessian.matrix) * matrix).sum().sqrt().item()

    for name, (pruned, report) in prune_group(weights, hessian, options).items():
        weight = weights[name]
        expected = textbook_sparsegpt(weight, hessian.matrix, sparsity)
        assert torch.equal(pruned == 0, expected == 0)
        torch.testing.assert_close(pruned, expected, rtol=0, atol=1e-4 * expected.abs().max())
        expected_error = output_norm(weight - expected) / output_norm(weight)
        assert report.error == pytest.approx(expected_error, rel=1e-3)
        assert report.error < prune_layer(weight, hessian, "wanda", sparsity).report.error


@pytest.mark.parametrize("method", METHODS)
@given(
    st.integers(1, 9),
    st.sampled_from([1, 7, 100, 131, 260]),
    st.floats(0, 1, exclude_max=True),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_the_count_is_exact_when_all_scores_tie(method, outputs, inputs, sparsity, dtype):
    weight = torch.randn(outputs, inputs).sign().to(dtype)
    hessian = compress.Hessian(torch.eye(inputs), tokens=1)
    pruned, report = prune_layer(weight, hessian, method, sparsity)
    row_zeros = (pruned == 0).sum(1)
    assert row_zeros.sum() == report.zeros == round(sparsity * outputs * inputs)
    assert pruned.dtype == dtype
    assert torch.equal(pruned, weight * (pruned != 0))
    if method == "wanda":
        assert row_zeros.max() - row_zeros.min() <= 1
    if inputs % 4 == 0:
        is_zero = prune_layer(weight, hessian, method, "2:4").weight == 0
        assert (is_zero.unflatten(1, (-1, 4)).sum(2) == 2).all()


def test_wandas_remainder_goes_to_the_rows_where_it_costs_least():
    weight = torch.tensor([[1.0, 9, 9], [1, 2, 9], [1, 8, 9], [3, 1, 9]])
    pruned = prune_layer(weight, compress.Hessian(torch.eye(3), tokens=1), "wanda", 0.5).weight
    assert pruned.tolist() == [[0, 9, 9], [0, 0, 9], [0, 8, 9], [0, 0, 9]]


def test_a_kept_weight_does_not_round_to_zero():
    weight, hessian = random_layer(64, 64)
    tiny = ((weight.sign() + weight) * 2.0**-24).half()  # 2⁻²⁴ is the smallest step of fp16.
    assert prune_layer(tiny, hessian, "sparsegpt", 0.5).report.zeros == 64 * 32


@pytest.mark.parametrize("method", METHODS)
def test_existing_zeros_stay_and_count(method):
    weight, hessian = random_layer(16, 160)
    # A whole row and a whole column of zeros make RIA's sums zero.
    weight[3] = 0
    weight[:, 5] = 0
    weight *= torch.rand(16, 160) > 0.2
    pruned, report = prune_layer(weight, hessian, method, 0.5)
    assert not pruned[weight == 0].any()
    assert pruned.isfinite().all()
    # Wanda prunes half of each other row too, so the row of zeros adds 80 to its count.
    assert report.zeros == (17 * 80 if method == "wanda" else 16 * 80)

    again = prune_layer(pruned, hessian, method, 0.25)
    assert torch.equal(again.weight, pruned)
    assert again.report.sparsity == report.sparsity


@pytest.mark.parametrize("damping", [0.0, 0.01])
@pytest.mark.parametrize("method", CALIBRATED_METHODS)
def test_inputs_that_were_always_zero_go_smallest_first_and_only_as_needed(method, damping):
    row = torch.randn(1, 64).sign() * (1 + torch.rand(1, 64))
    # The first 48 inputs were always zero, and 32 weights of each row must go.
    hessian = compress.Hessian(torch.diag((torch.arange(64) >= 48).float()), tokens=100)
    pruned = prune_layer(torch.cat([row, row]), hessian, method, 0.5, damping=damping).weight[:1]
    assert torch.equal(pruned[:, 48:], row[:, 48:])
    assert torch.equal(pruned[:, :48] == 0, textbook_mask(row[:, :48].abs(), 48, 32 / 48))


def test_sparsegpts_damping_rises_with_a_warning(caplog):
    weight, hessian = random_layer(16, 64, tokens=8)
    report = prune_layer(weight, hessian, "sparsegpt", 0.5, damping=0.0).report
    assert report.damping > 0
    assert re.search(rf"layer .*damping of {report.damping:g} .* 0\.$", caplog.text, re.MULTILINE)
    assert report.error < prune_layer(weight, hessian, "wanda", 0.5).report.error / 2


@pytest.mark.parametrize(
    ("method", "hessian", "reason"),
    [
        ("wanda", compress.Hessian.zeros(32), "no calibration token"),
        ("ria", compress.Hessian(torch.zeros(32, 32), 5), "always zero"),
        ("sparsegpt", compress.Hessian.zeros(32), "no calibration token"),
        ("sparsegpt", compress.Hessian(torch.eye(32) + 9 * torch.eye(32).flip(0), 5), "Cholesky"),
    ],
)
def test_magnitude_replaces_a_method_only_when_allowed(method, hessian, reason, caplog):
    weight = torch.randn(4, 32)
    with pytest.raises(UserError, match=f"layer: .*{reason}.*--allow-magnitude"):
        prune_layer(weight, hessian, method, 0.5)

    pruned, report = prune_layer(weight, hessian, method, 0.5, allow_magnitude=True)
    assert torch.equal(pruned, prune_layer(weight, None, "magnitude", 0.5).weight)
    assert (report.method, report.damping) == ("magnitude", None)
    assert "layer is pruned by magnitude" in caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_what_is_not_finite_is_refused_by_name(method):
    weight, hessian = random_layer(4, 8)
    with pytest.raises(UserError, match=r"weights of layer .*not finite"):
        prune_layer(weight / 0, hessian, method, 0.5)
    with pytest.raises(UserError, match=r"Hessian of layer .*not finite"):
        prune_layer(weight, compress.Hessian(hessian.matrix / 0, tokens=1), method, 0.5)


@pytest.mark.parametrize("sparsity", [SparsityTarget(0.7), SparsityTarget.parse("2:4")])
def test_no_method_causes_a_host_sync(sparsity):
    # Fake tensors have no values, and raise if the host asks for one.
    with FakeTensorMode():
        weight = torch.empty(6, 132)
        diagonal = torch.empty(132)
        factor = HessianFactor(
            order=torch.arange(132), feedback=torch.empty(132, 132), pivots=diagonal, damping=0.01
        )
        results = [prune_by_score(weight, method, diagonal, sparsity) for method in SCORE_METHODS]
        results += sparsegpt.solve([weight, weight], diagonal, factor, sparsity)
    assert [result.shape for result in results] == [weight.shape] * 5
