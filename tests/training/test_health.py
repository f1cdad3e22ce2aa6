"""A run whose steps are all skipped has diverged, though its loss and its weights are finite."""

import pytest
import torch
from training_cases import column, last_checkpoint, smoke

from sparsetrain import UserError
from sparsetrain.training.module import LanguageModel

SHAMPOO = "optim.name=shampoo", "data.seq_len=16"


def overflow_in(steps, monkeypatch):
    def training_step(self, batch, batch_idx):
        loss = self.forward(batch)
        if self.global_step + 1 in steps:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    monkeypatch.setattr(LanguageModel, "training_step", training_step)


def test_a_diverged_run_stops_early_and_keeps_its_checkpoint(tmp_path, monkeypatch):
    overflow_in(range(4, 100), monkeypatch)
    with pytest.raises(
        UserError, match=r"every step from 4 to 15 was skipped.*step-00000003\.ckpt"
    ):
        smoke(
            tmp_path,
            *SHAMPOO,
            "train.steps=99",
            "run.log_every=100",
            "run.save_every=3",
            "train.micro_batch_size=4",
        )
    assert last_checkpoint(tmp_path)["global_step"] == 3


def test_skips_that_end_do_no_harm(tmp_path, monkeypatch):
    overflow_in({2, 3, 4, 6}, monkeypatch)
    assert column(smoke(tmp_path, *SHAMPOO), "shampoo/skipped_steps") == [0, 1, 2, 3, 3, 4]
    assert last_checkpoint(tmp_path)["global_step"] == 6


def test_too_high_a_rate_is_no_success(tmp_path):
    with pytest.raises(UserError, match=r"has diverged.*lower optim\.lr"):
        smoke(tmp_path, *SHAMPOO, "optim.lr=1e5")
