"""The four pruning methods on one matrix, against their papers."""

import pytest
import torch
from compress_cases import problem
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from sparsetrain import UserError, compress
from sparsetrain.compress import gptq, sparsegpt
from sparsetrain.compress.layer_pruning import METHODS, Method, prune_group
from sparsetrain.compress.masks import Sparsity
from sparsetrain.compress.scores import prune_by_score

CALIBRATED = METHODS[1:]


def prune(weight, hessian, method, sparsity, **options):
    return prune_group(
        {"layer": weight}, hessian, Method(method, Sparsity.parse(sparsity), **options)
    )["layer"]


def lowest(scores, run, share):
    """In each run of that many scores."""
    ranks = scores.reshape(-1, run).argsort(1).argsort(1)
    return (ranks < round(share * run)).view(scores.shape)


def textbook_scores(weight, hessian, method, sparsity):
    size, norms = weight.double().abs(), hessian.double().diagonal().sqrt()
    scores = {
        "magnitude": size,
        "wanda": size * norms,
        "ria": (size / size.sum(0) + size / size.sum(1, keepdim=True)) * norms**0.5,
    }[method]
    run = weight.shape[1] if method == "wanda" else weight.numel()
    return weight * ~(
        lowest(scores, 4, 0.5) if sparsity == "2:4" else lowest(scores, run, sparsity)
    )


def textbook_sparsegpt(weight, hessian, sparsity):
    """From left to right, with every update made at once, in fp64."""
    w, h = weight.double(), hessian.double()
    upper = torch.linalg.cholesky(
        (h + 0.01 * h.diagonal().mean() * torch.eye(len(h))).inverse(), upper=True
    )
    span = 4 if sparsity == "2:4" else 128
    for j in range(len(h)):
        if j % span == 0:
            scores = w[:, j : j + span] ** 2 / upper.diagonal()[j : j + span] ** 2
            mask = (
                lowest(scores, 4, 0.5)
                if sparsity == "2:4"
                else lowest(scores, scores.numel(), sparsity)
            )
        gone = mask[:, j % span]
        w[:, j:] -= torch.outer(w[:, j] * gone / upper[j, j], upper[j, j:])
        w[gone, j] = 0
    return w.float()


@pytest.mark.parametrize("sparsity", [0.5, 0.7, "2:4"])
@pytest.mark.parametrize("method", METHODS[:3])
def test_scores_give_the_textbooks_weights(method, sparsity):
    weight, hessian = problem(24, 60)
    pruned = prune(weight, hessian, method, sparsity).weight
    assert torch.equal(pruned, textbook_scores(weight, hessian.matrix, method, sparsity))


@pytest.mark.parametrize("sparsity", [0.5, 0.75, "2:4"])
@pytest.mark.parametrize("inputs", [60, 256, 428])
def test_sparsegpt_gives_the_textbooks_weights_for_each_layer_of_a_group(inputs, sparsity):
    weight, hessian = problem(20, inputs)
    weights = {"large": 30 * weight[:8], "small": weight[8:]}
    for name, (pruned, report) in prune_group(
        weights, hessian, Method("sparsegpt", Sparsity.parse(sparsity))
    ).items():
        wanted = textbook_sparsegpt(weights[name], hessian.matrix, sparsity)
        assert torch.equal(pruned == 0, wanted == 0)
        torch.testing.assert_close(pruned, wanted, rtol=0, atol=1e-4 * wanted.abs().max())
        wrong, whole = (
            ((x @ hessian.matrix) * x).sum() for x in (weights[name] - wanted, weights[name])
        )
        assert report.error == pytest.approx((wrong / whole).sqrt().item(), rel=1e-3)
        assert report.error < prune(weights[name], hessian, "wanda", sparsity).report.error


@pytest.mark.parametrize("method", METHODS)
@given(
    st.integers(1, 9),
    st.sampled_from([1, 7, 100, 131, 260]),
    st.floats(0, 1, exclude_max=True),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_the_count_is_exact_when_everything_ties(method, outputs, inputs, share, dtype):
    weight, hessian = (
        torch.randn(outputs, inputs).sign().to(dtype),
        compress.Hessian(torch.eye(inputs), 1),
    )
    pruned, report = prune(weight, hessian, method, share)
    zeros = (pruned == 0).sum(1)
    assert zeros.sum() == report.zeros == round(share * outputs * inputs)
    assert pruned.dtype == dtype
    assert torch.equal(pruned, weight * (pruned != 0))
    assert method != "wanda" or zeros.max() - zeros.min() <= 1
    if inputs % 4 == 0:
        assert (
            (prune(weight, hessian, method, "2:4").weight == 0).unflatten(1, (-1, 4)).sum(2) == 2
        ).all()


def test_wandas_remainder_goes_to_the_rows_that_it_costs_least():
    weight = torch.tensor([[1.0, 9, 9], [1, 2, 9], [1, 8, 9], [3, 1, 9]])
    pruned = prune(weight, compress.Hessian(torch.eye(3), 1), "wanda", 0.5).weight
    assert pruned.tolist() == [[0, 9, 9], [0, 0, 9], [0, 8, 9], [0, 0, 9]]


def test_a_kept_weight_does_not_round_to_zero():
    weight, hessian = problem(64, 64)
    faint = ((weight.sign() + weight) * 2.0**-24).half()  # a few steps of the smallest fp16
    assert prune(faint, hessian, "sparsegpt", 0.5).report.zeros == 64 * 32


@pytest.mark.parametrize("method", METHODS)
def test_zeros_stay_and_count(method):
    weight, hessian = problem(16, 160)
    weight[3] = weight[:, 5] = 0  # of which RIA's sums are zero
    weight *= torch.rand(16, 160) > 0.2
    pruned, report = prune(weight, hessian, method, 0.5)
    assert not pruned[weight == 0].any()
    assert pruned.isfinite().all()
    assert report.zeros == 16 * 80 + 80 * (
        method == "wanda"
    )  # which takes from every other row as well
    again = prune(pruned, hessian, method, 0.25)
    assert torch.equal(again.weight, pruned)
    assert again.report.sparsity == report.sparsity


@pytest.mark.parametrize("damping", [0.0, 0.01])
@pytest.mark.parametrize("method", CALIBRATED)
def test_inputs_that_were_always_zero_go_smallest_first_and_only_as_needed(method, damping):
    weight = torch.randn(1, 64).sign() * (1 + torch.rand(1, 64))
    hessian = compress.Hessian(torch.diag((torch.arange(64) >= 48).float()), 100)
    pruned = prune(torch.cat([weight, weight]), hessian, method, 0.5, damping=damping).weight[:1]
    assert torch.equal(pruned[:, 48:], weight[:, 48:])
    assert torch.equal(pruned[:, :48] == 0, lowest(weight[:, :48].abs(), 48, 32 / 48))


def test_sparsegpts_damping_rises_and_says_so(caplog):
    weight, hessian = problem(16, 64, tokens=8)
    report = prune(weight, hessian, "sparsegpt", 0.5, damping=0.0).report
    assert report.damping > 0
    assert f"layer needed a damping of {report.damping:g} in place of 0" in caplog.text
    assert report.error < prune(weight, hessian, "wanda", 0.5).report.error / 2


@pytest.mark.parametrize(
    ("method", "hessian", "reason"),
    [
        ("wanda", compress.Hessian.zeros(32), "no calibration token"),
        ("ria", compress.Hessian(torch.zeros(32, 32), 5), "always zero"),
        ("sparsegpt", compress.Hessian.zeros(32), "no calibration token"),
        (
            "sparsegpt",
            compress.Hessian(torch.eye(32) + 9 * torch.eye(32).flip(0), 5),
            "at any damping",
        ),
    ],
)
def test_magnitude_stands_in_only_when_asked(method, hessian, reason, caplog):
    weight = torch.randn(4, 32)
    with pytest.raises(UserError, match=f"layer: .*{reason}.*--allow-magnitude"):
        prune(weight, hessian, method, 0.5)
    pruned, report = prune(weight, hessian, method, 0.5, allow_magnitude=True)
    assert torch.equal(pruned, prune(weight, None, "magnitude", 0.5).weight)
    assert (report.method, report.damping) == ("magnitude", None)
    assert "layer is pruned by magnitude" in caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_what_is_not_finite_is_refused_by_name(method):
    weight, hessian = problem(4, 8)
    with pytest.raises(UserError, match="weights of layer are not finite"):
        prune(weight / 0, hessian, method, 0.5)
    with pytest.raises(UserError, match="Hessian of layer is not finite"):
        prune(weight, compress.Hessian(hessian.matrix / 0, 1), method, 0.5)


@pytest.mark.parametrize("sparsity", [Sparsity(0.7), Sparsity.parse("2:4")])
def test_no_value_is_read_on_the_host(sparsity):
    with FakeTensorMode():  # whose tensors have no values, and raise if one is asked for
        weight, diagonal = torch.empty(6, 132), torch.empty(132)
        factor = gptq.Factor(torch.arange(132), torch.empty(132, 132), diagonal, 0.01)
        results = [prune_by_score(weight, method, diagonal, sparsity) for method in METHODS[:3]]
        results += sparsegpt.solve([weight, weight], diagonal, factor, sparsity)
    assert [result.shape for result in results] == [weight.shape] * 5
