import pytest
import torch
from optim.cases import DEVICES, assert_moved_alike, build, draw, feed, inverse_root, published

from sparsetrain.optim import roots


def hard_factors(size):
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64))[0]
    one, few = torch.randn(size, 1), torch.randn(size, 4) * torch.randn(size, 1).mul(2).exp()
    few[::2] = 0
    spectra = [(basis * torch.logspace(0, -decades, size)) @ basis.T for decades in (0, 3, 6, 12)]
    return torch.stack([*spectra, one @ one.T * 1e-25, few @ few.T * 1e25]).float()


def unit_root(factor):
    return inverse_root(factor.double() / factor.double().norm())


@pytest.mark.parametrize("device", DEVICES)
def test_newton_on_ill_conditioned_factors_whatever_the_tf32_flag(device):
    factors = hard_factors(96)
    found = torch.zeros_like(factors, device=device)
    with roots.multiplying_in("tf32"):
        assert roots.refresh_roots(factors.to(device), found, 1e-6) == (0, 0)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    for root, factor in zip(found.cpu(), factors, strict=True):
        assert (root - unit_root(factor)).norm() < 3e-3 * root.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_only_what_fails_is_retried_and_only_what_fails_again_is_kept(device):
    diagonals = torch.tensor([[1.0, 0.1], [1.0, -1e-3], [1.0, torch.nan], [0.0, 0.0]])
    found = torch.full((4, 2, 2), 7.0, device=device)
    assert roots.refresh_roots(torch.diag_embed(diagonals).to(device), found, 1e-6) == (2, 1)
    expected = torch.stack([unit_root(diagonal.clamp(min=0).diag()) for diagonal in diagonals[:2]])
    torch.testing.assert_close(found[:2].cpu(), expected.float())
    assert found[2:].eq(7).all()


def test_retries_and_kept_roots_are_counted_and_said(monkeypatch, caplog):
    def fail(*_):
        raise torch.linalg.LinAlgError("failed to converge")

    monkeypatch.setattr(roots, "_TOLERANCE", 0)
    start, history = draw(shapes=[(5, 6)])
    parameters, optimizer = build(start)
    feed(parameters, optimizer, history[:4])
    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, "eigh", fail)
        found = feed(parameters, optimizer, history[4:])
    assert_moved_alike(found, published(start, history, root_steps=(1, 2, 4)), start, 1e-2)
    assert optimizer.counts() == {
        "steps": 12,
        "skipped_steps": 0,
        "root_retries": 10,
        "root_failures": 4,
    }
    assert caplog.text.count("in fp64 at step") == 1
    assert "keeps 2 old root(s) at step 10" in caplog.text
