"""Shampoo's inverse roots: the Newton iteration, and what happens when it fails."""

import re

import pytest
import torch
from optim.shampoo_cases import (
    DEVICES,
    assert_updates_close,
    inverse_root,
    make_shampoo,
    random_problem,
    reference_weights,
    take_steps,
)

from sparsetrain.common.matmul_precision import use_matmul_precision
from sparsetrain.optim.shampoo import roots


def ill_conditioned_factors(size):
    """Return factors with condition numbers up to 1e12, and singular ones of extreme scale."""
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64))[0]
    rank_one = torch.randn(size, 1)
    rank_four = torch.randn(size, 4) * torch.randn(size, 1).mul(2).exp()
    rank_four[::2] = 0
    spectra = [(basis * torch.logspace(0, -decades, size)) @ basis.T for decades in (0, 3, 6, 12)]
    return torch.stack(
        [*spectra, rank_one @ rank_one.T * 1e-25, rank_four @ rank_four.T * 1e25]
    ).float()


def reference_root(factor):
    return inverse_root(factor.double() / factor.double().norm())


@pytest.mark.parametrize("device", DEVICES)
def test_newton_converges_on_ill_conditioned_factors_even_with_tf32_on(device):
    factors = ill_conditioned_factors(96)
    actual = torch.zeros_like(factors, device=device)
    with use_matmul_precision("tf32"):
        assert roots.refresh_roots(factors.to(device), actual, 1e-6) == (0, 0)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    for root, factor in zip(actual.cpu(), factors, strict=True):
        assert (root - reference_root(factor)).norm() < 3e-3 * root.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_a_failed_root_is_retried_and_after_a_second_failure_the_old_one_stays(device):
    # These factors are well-behaved, indefinite, NaN and zero.
    diagonals = torch.tensor([[1.0, 0.1], [1.0, -1e-3], [1.0, torch.nan], [0.0, 0.0]])
    actual = torch.full((4, 2, 2), 7.0, device=device)
    assert roots.refresh_roots(torch.diag_embed(diagonals).to(device), actual, 1e-6) == (2, 1)
    expected = torch.stack(
        [reference_root(diagonal.clamp(min=0).diag()) for diagonal in diagonals[:2]]
    )
    torch.testing.assert_close(actual[:2].cpu(), expected.float())
    assert actual[2:].eq(7).all()


def test_retries_and_failures_are_counted_and_logged(monkeypatch, caplog):
    def fail(*_):
        raise torch.linalg.LinAlgError("failed to converge")

    monkeypatch.setattr(roots, "_TOLERANCE", 0)
    start, history = random_problem(shapes=[(5, 6)])
    parameters, optimizer = make_shampoo(start)
    take_steps(parameters, optimizer, history[:4])
    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, "eigh", fail)
        actual = take_steps(parameters, optimizer, history[4:])
    assert_updates_close(
        actual, reference_weights(start, history, root_steps=(1, 2, 4)), start, 1e-2
    )
    assert optimizer.counts() == {
        "steps": 12,
        "skipped_steps": 0,
        "root_retries": 10,
        "root_failures": 4,
    }
    assert caplog.text.count("retried") == 1
    assert re.search(r"2 old root.* step 10\b", caplog.text)
