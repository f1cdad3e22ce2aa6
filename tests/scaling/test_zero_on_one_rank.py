"""ZeRO on a single rank, which opens and closes a process group for each run."""

import os

import pytest
import torch
import torch.distributed as dist
from training_cases import column, smoke

from sparsetrain import UserError
from sparsetrain.bench.models.train import bench_train
from sparsetrain.training.module import LanguageModel

SHORT = "train.steps=3", "data.seq_len=16"


@pytest.fixture(autouse=True)
def close_process_group():
    yield
    # An error leaves the group open.
    if dist.is_initialized():
        dist.destroy_process_group()


def test_one_process_can_train_two_runs(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    losses = [
        column(smoke(tmp_path / name, *SHORT, f"train.strategy={name}"), "train/loss")
        for name in ("zero2", "zero3")
    ]
    assert len(losses[0]) == 3
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert "LOCAL_RANK" not in os.environ


def test_a_benchmark_leaves_no_local_rank_behind(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert bench_train("smoke", [*SHORT, "train.strategy=zero2"], steps=1).failure is None
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.parametrize("optimizer", ["adamw", "shampoo"])
def test_a_run_fails_if_zero_skips_its_last_steps(tmp_path, monkeypatch, optimizer):
    def training_step(self, batch, batch_idx):
        loss = self.forward(batch)
        loss.register_hook(lambda gradient: gradient * (torch.inf if self.global_step else 1))
        return loss

    monkeypatch.setattr(LanguageModel, "training_step", training_step)
    with pytest.raises(UserError, match=r"from 2 to 3 .*skipped"):
        smoke(
            tmp_path,
            *SHORT,
            "train.strategy=zero2",
            "train.precision=bf16",
            f"optim.name={optimizer}",
        )
