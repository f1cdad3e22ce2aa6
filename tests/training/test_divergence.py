"""A run whose steps are all skipped has diverged, although its loss and weights are finite."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from training_cases import column, last_checkpoint, smoke

from sparsetrain import UserError
from sparsetrain.training import run
from sparsetrain.training.hardware import Hardware
from sparsetrain.training.module import LanguageModel

SHAMPOO = "optim.name=shampoo", "data.seq_len=16"


def overflow_gradients_in(steps, monkeypatch):
    def training_step(self, batch, batch_idx):
        loss = self.forward(batch)
        if self.global_step + 1 in steps:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    monkeypatch.setattr(LanguageModel, "training_step", training_step)


def test_a_diverged_run_stops_early_and_keeps_its_checkpoint(tmp_path, monkeypatch):
    overflow_gradients_in(range(4, 100), monkeypatch)
    with pytest.raises(UserError, match=r"from 4 to 15 .*skipped.*step-00000003\.ckpt"):
        smoke(
            tmp_path,
            *SHAMPOO,
            "train.steps=99",
            "run.log_every=100",
            "run.save_every=3",
            "train.micro_batch_size=4",
        )
    assert last_checkpoint(tmp_path)["global_step"] == 3


def test_a_run_recovers_from_a_few_skipped_steps(tmp_path, monkeypatch):
    overflow_gradients_in({2, 3, 4, 6}, monkeypatch)
    assert column(smoke(tmp_path, *SHAMPOO), "shampoo/skipped_steps") == [0, 1, 2, 3, 3, 4]
    assert last_checkpoint(tmp_path)["global_step"] == 6


@pytest.fixture
def fp16_scaler(monkeypatch):
    """Train with torch's loss scaler, which a run otherwise has only on a GPU."""
    trainer_options = run.trainer_options

    def with_scaler(*arguments):
        options = trainer_options(*arguments)
        del options["precision"]
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12)
        options["plugins"].append(MixedPrecision("16-mixed", "cpu", scaler))
        return options

    monkeypatch.setattr(run, "trainer_options", with_scaler)
    monkeypatch.setattr(Hardware, "allows_fused_adamw", False)


@pytest.mark.parametrize("optimizer", ["adamw", "shampoo"])
def test_a_loss_scalers_skips_count_once_its_scale_has_run_down(
    tmp_path, monkeypatch, fp16_scaler, optimizer
):
    # Eleven skips leave the scale at 2. Step 12 is taken, and step 13 brings the scale to 1.
    overflow_gradients_in({*range(1, 12), *range(13, 100)}, monkeypatch)
    with pytest.raises(UserError, match=r"from 13 to 22 .*skipped.*step-00000010\.ckpt"):
        smoke(tmp_path, "data.seq_len=4", "train.steps=99", f"optim.name={optimizer}")


def test_too_high_a_learning_rate_fails_the_run(tmp_path):
    with pytest.raises(UserError, match=r"diverged.*optim\.lr"):
        smoke(tmp_path, *SHAMPOO, "optim.lr=1e5")


def test_nan_in_a_silent_neurons_up_row_stops_the_run(tmp_path, monkeypatch):
    losses = []

    def training_step(self, batch, batch_idx):
        ffn = self.model.model.layers[0].mlp
        ffn.gate_proj.weight.data[3] = 0
        ffn.up_proj.weight.data[3] = torch.nan
        losses.append(self.forward(batch))
        return losses[-1]

    monkeypatch.setattr(LanguageModel, "training_step", training_step)
    with pytest.raises(UserError, match="weights turned NaN"):
        smoke(tmp_path, "sparsity.path=sparse", "train.steps=2")
    assert torch.stack(losses).isfinite().all()
    assert not list(tmp_path.glob("checkpoints/*.ckpt"))
