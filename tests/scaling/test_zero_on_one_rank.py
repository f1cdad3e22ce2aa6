"""ZeRO on a single rank, which opens and closes a process group for each run."""

import os

import pytest
import torch
import torch.distributed as dist
from training_cases import column, smoke

from sparsetrain import UserError
from sparsetrain.bench.models.train import bench_train
from sparsetrain.training import hardware
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.zero.setup import import_deepspeed, preserve_local_rank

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
    overrides = [*SHORT, "train.strategy=zero2", "train.accelerator=cpu"]
    assert bench_train("smoke", overrides, steps=1).failure is None
    assert "LOCAL_RANK" not in os.environ


def test_deepspeed_that_has_chosen_another_device_is_refused_before_any_work(tmp_path, monkeypatch):
    with preserve_local_rank():
        accelerator = import_deepspeed(torch.device("cpu")).get_accelerator()
    monkeypatch.setattr(accelerator, "device_name", lambda: "cuda")
    with pytest.raises(UserError, match=r"cuda.*DS_ACCELERATOR=cpu"):
        smoke(tmp_path / "run", *SHORT, "train.strategy=zero2")
    assert not (tmp_path / "run").exists()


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


@pytest.mark.parametrize(
    ("fp16", "steps"), [('{"initial_scale_power": 3}', "4 to 13"), ('{"loss_scale": 8}', "1 to 10")]
)
def test_fp16_skips_count_once_the_scale_can_fall_no_further(tmp_path, monkeypatch, fp16, steps):
    def training_step(self, batch, batch_idx):
        loss = self.forward(batch)
        loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    monkeypatch.setattr(LanguageModel, "training_step", training_step)
    # fp16 is refused on a CPU only because it is slow there.
    monkeypatch.setattr(hardware, "_choose_precision", lambda *_: "fp16")
    monkeypatch.setenv("LOCAL_RANK", "0")
    accelerator = import_deepspeed(torch.device("cpu")).get_accelerator()
    monkeypatch.setattr(accelerator, "is_fp16_supported", lambda: True)
    (tmp_path / "z.json").write_text(f'{{"fp16": {fp16}}}')
    overrides = ["data.seq_len=4", "train.steps=99", f"train.deepspeed={tmp_path}/z.json"]
    with pytest.raises(UserError, match=f"from {steps} .*skipped"):
        smoke(tmp_path / "run", *overrides)
