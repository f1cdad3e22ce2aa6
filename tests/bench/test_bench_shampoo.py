"""`bench shampoo` measures the right steps and checks the update. No test judges a time."""

import json

import pytest
import torch
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.optim.shampoo import optimizer as shampoo_module


def run_benchmark(*overrides):
    small_model = [
        "train.accelerator=cpu",
        "data.seq_len=16",
        "train.micro_batch_size=4",
        "optim.block_size=64",
    ]
    arguments = ["bench", "shampoo", "smoke", *small_model, *overrides, "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_root_steps_are_weighted_by_their_interval():
    report = run_benchmark("optim.root_every=10")
    assert [row.get("timed_steps") for row in report["rows"]] == [5, 4, 1, None]
    adamw, ordinary, with_roots, _ = (row["ms_per_step"] for row in report["rows"])
    assert report["ratio"] == pytest.approx((9 * ordinary + with_roots) / 10 / adamw)
    assert report["update_error"] < 5e-3


def test_identity_roots_fail_the_benchmark(monkeypatch):
    def identity(factors, roots, damping):
        roots.copy_(torch.eye(roots.shape[1]))
        return 0, 0

    monkeypatch.setattr(shampoo_module, "refresh_roots", identity)
    with pytest.raises(UserError, match=r"update .*fp64"):
        run_benchmark("--steps=2")
