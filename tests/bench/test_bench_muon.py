"""`bench muon` adds up a whole step, and checks the updates. No test judges a time."""

import json

import pytest
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.bench.models import muon as benchmark
from sparsetrain.cli.main import app
from sparsetrain.optim import muon


def run_benchmark(*extra):
    small_model = ["model.layers=1", "data.seq_len=16", "train.micro_batch_size=2"]
    arguments = ["bench", "muon", "smoke", *small_model, "--size=48x32", *extra, "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


@pytest.fixture(autouse=True)
def fixed_times(monkeypatch):
    """Run each call once, and say that those of a comparison took 3, 4, 1 and 1 ms."""

    def median_ms(calls, *_):
        for call in calls:
            call()
        return [3.0, 4.0, 1.0, 1.0][: len(calls)]

    monkeypatch.setattr(benchmark, "median_ms", median_ms)


def test_a_whole_step_has_all_its_micro_batches():
    report = run_benchmark("train.batch_size=8")
    assert report["step_ratio"] == pytest.approx((4 * 3 + 3) / (4 * 3 + 1))
    assert report["normuon_step_ratio"] == pytest.approx((4 * 3 + 4) / (4 * 3 + 1))
    assert 0 < report["rows"][0]["difference"] < 0.05
    assert "48 × 32" in report["rows"][-1]["measured"]


def test_a_missing_iteration_fails_the_benchmark(monkeypatch):
    monkeypatch.setattr(muon, "_ITERATIONS", 4)
    with pytest.raises(UserError, match=r"differs .*Update"):
        run_benchmark()


def test_a_wrong_triangle_fails_the_benchmark(monkeypatch):
    monkeypatch.setattr(muon, "rounded_gram", lambda x, beta=0: (x.mT @ x).tril())
    with pytest.raises(UserError, match=r"differs .*48 × 32"):
        run_benchmark()


def test_zero_is_refused():
    with pytest.raises(UserError, match="zero2"):
        run_benchmark("train.strategy=zero2")
