"""The callbacks in a Trainer that is not ours."""

import os
import subprocess
import sys

import own_module
import pytest
import torch
from ffn_cases import textbook
from lightning.pytorch import Trainer
from own_module import COEFFICIENT, LR, Regressor, fit
from training_cases import column, rows

from sparsetrain import UserError
from sparsetrain.callbacks import SparsityLogger, ThroughputLogger, throughput


def by_the_book():
    """Plain SGD on task + coefficient × l1. Returns the module and the rows that should be logged."""
    module, table = Regressor(), []
    for batch in module.data.split(8):
        y, l1, firing = textbook(batch, *module.parameters())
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


def assert_logged_by_the_book(folder):
    table = rows(folder)
    assert (column(table, "step"), column(table, "tokens")) == ([1, 2, 3, 4], [40, 80, 120, 160])
    for row, expected in zip(table, by_the_book()[1], strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("parts", [1, 4])
def test_unclipped_sgd_follows_the_book_however_a_batch_is_split(tmp_path, parts):
    module = fit(tmp_path, 8 // parts, accumulate_grad_batches=parts)
    torch.testing.assert_close(module.state_dict(), by_the_book()[0].state_dict())
    assert_logged_by_the_book(tmp_path)


def test_two_ranks_reduce_and_one_writes(tmp_path):
    loopback = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, own_module.__file__, tmp_path],
        env=loopback,
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr.decode()
    assert_logged_by_the_book(tmp_path)


def test_throughput_and_histogram(tmp_path):
    fit(tmp_path)
    row = rows(tmp_path)[-1]
    assert row["throughput/mfu"] == pytest.approx(
        row["throughput/tokens_per_s"] * 6 * 3 * 8 * 32 / 1e9
    )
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

    options = {
        "logger": False,
        "log_every_n_steps": 1,
        "max_steps": 3,
        "enable_checkpointing": False,
    }
    trainer = Trainer(
        accelerator="cpu", default_root_dir=tmp_path, callbacks=[ThroughputLogger()], **options
    )
    trainer.fit(Regressor(), torch.utils.data.DataLoader(SlowData(torch.randn(9, 10, 8))))
    assert column(rows(tmp_path), "throughput/tokens_per_s") == [5, 5, 5]


def test_the_sparsity_logger_needs_a_control(tmp_path):
    trainer = Trainer(
        accelerator="cpu", default_root_dir=tmp_path, callbacks=[SparsityLogger()], max_steps=1
    )
    with pytest.raises(UserError, match="needs a SparsityControl"):
        trainer.fit(Regressor(), [torch.zeros(1, 8)])
