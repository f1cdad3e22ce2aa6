"""Tests of the callbacks in a user's own Lightning Trainer."""

import os
import subprocess
import sys

import own_module
import pytest
import torch
from ffn_cases import reference_ffn
from lightning.pytorch import Trainer
from own_module import COEFFICIENT, LR, Regressor, fit
from training_cases import column, rows

from sparsetrain import UserError
from sparsetrain.callbacks import SparsityLogger, ThroughputLogger, throughput


def train_reference():
    """Run plain SGD on loss + coefficient × l1. Return the module and the rows to be logged."""
    module = Regressor()
    table = []
    for batch in module.data.split(8):
        y, l1, firing = reference_ffn(batch, *module.parameters())
        loss = (y - batch).square().mean()
        gradients = torch.autograd.grad(loss + COEFFICIENT * l1, list(module.parameters()))
        row = {
            "train/loss": loss,
            "train/perplexity": loss.exp(),
            "train/l1": l1,
            "train/l1_loss": COEFFICIENT * l1,
            "train/grad_norm": torch.cat([gradient.flatten() for gradient in gradients]).norm(),
            "sparsity/nonzeros": firing.sum() / 40,
        }
        table.append({name: value.item() for name, value in row.items()})
        for parameter, gradient in zip(module.parameters(), gradients, strict=True):
            parameter.data -= LR * gradient
    return module, table


def assert_metrics_match_reference(folder):
    table = rows(folder)
    assert column(table, "step") == [1, 2, 3, 4]
    assert column(table, "tokens") == [40, 80, 120, 160]
    _, expected_table = train_reference()
    for row, expected in zip(table, expected_table, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_unclipped_sgd_matches_the_reference_however_a_batch_is_split(tmp_path, micro_batches):
    module = fit(tmp_path, 8 // micro_batches, accumulate_grad_batches=micro_batches)
    expected_module, _ = train_reference()
    torch.testing.assert_close(module.state_dict(), expected_module.state_dict())
    assert_metrics_match_reference(tmp_path)


def test_two_ranks_reduce_and_one_writes(tmp_path):
    loopback = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        [sys.executable, own_module.__file__, tmp_path],
        env=loopback,
        capture_output=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr.decode()
    assert_metrics_match_reference(tmp_path)
    saved_between_rows = torch.load(tmp_path / "between-rows/step-3.ckpt", weights_only=True)
    assert saved_between_rows["callbacks"]["ThroughputLogger"] == {"tokens": 120}


def test_throughput_and_histogram(tmp_path):
    fit(tmp_path)
    row = rows(tmp_path)[-1]
    flops_per_token = 6 * 3 * 8 * 32  # Six for each weight of three 8 × 32 matrices.
    expected_mfu = row["throughput/tokens_per_s"] * flops_per_token / 1e9
    assert row["throughput/mfu"] == pytest.approx(expected_mfu)
    assert row["throughput/peak_memory_gib"] > 0
    assert sum(row["sparsity/log10_firing_rate"]["counts"]) == 32


def test_the_last_step_is_logged_and_other_callbacks_can_watch(tmp_path):
    module = fit(tmp_path, log_every_n_steps=50)
    assert column(rows(tmp_path), "step") == [1, 4]
    assert module.trainer.callback_metrics["train/loss"] == rows(tmp_path)[-1]["train/loss"]


def test_waiting_for_data_counts_against_throughput(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(throughput, "now", lambda device: clock[0])

    class SlowData(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            clock[0] += 2.0
            return self.tensors[0][index]

    trainer = Trainer(
        accelerator="cpu",
        default_root_dir=tmp_path,
        callbacks=[ThroughputLogger()],
        logger=False,
        log_every_n_steps=1,
        max_steps=3,
        enable_checkpointing=False,
    )
    trainer.fit(Regressor(), torch.utils.data.DataLoader(SlowData(torch.randn(9, 10, 8))))
    assert column(rows(tmp_path), "throughput/tokens_per_s") == [5, 5, 5]


def test_the_sparsity_logger_needs_a_control(tmp_path):
    trainer = Trainer(
        accelerator="cpu", default_root_dir=tmp_path, callbacks=[SparsityLogger()], max_steps=1
    )
    with pytest.raises(UserError, match="SparsityControl"):
        trainer.fit(Regressor(), [torch.zeros(1, 8)])
