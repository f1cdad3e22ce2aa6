"""A user's own LightningModule and Trainer, with our callbacks.

Run as a script, it trains on two ranks.
"""

import sys

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from sparsetrain.callbacks import LossLogger, SparsityControl, SparsityLogger, ThroughputLogger
from sparsetrain.nn import SparseFFN, SparsitySettings

COEFFICIENT = 0.05
LR = 0.1


class Regressor(LightningModule):
    """One `SparseFFN` that learns the identity on 32 sequences of 5 tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.ffn = SparseFFN(8, 32)
        self.data = torch.randn(32, 5, 8)

    def training_step(self, batch, batch_idx):
        return {"loss": (self.ffn(batch) - batch).square().mean(), "other": 1}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def fit(folder, batch_size=8, more_callbacks=(), **options):
    """Train a `Regressor` for one epoch and return it. `options` go to the Trainer."""
    module = Regressor()
    control = SparsityControl(SparsitySettings(coefficient=COEFFICIENT, path="sparse"))
    # The control comes last, to show that the order of the callbacks does not matter.
    callbacks = [LossLogger(), SparsityLogger(), ThroughputLogger(peak_flops=1e9), control]
    defaults = {
        "logger": False,
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
    }
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=folder,
        callbacks=[*callbacks, *more_callbacks],
        **defaults | options,
    )
    sampler = range(trainer.global_rank, len(module.data), trainer.world_size)
    trainer.fit(module, DataLoader(module.data, batch_size, sampler=sampler))
    return module


class SaveAtStep3(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.save_checkpoint(f"{trainer.default_root_dir}/step-3.ckpt")


if __name__ == "__main__":
    on_two_ranks = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    fit(sys.argv[1], batch_size=4, **on_two_ranks)
    fit(f"{sys.argv[1]}/between-rows", 4, [SaveAtStep3()], log_every_n_steps=50, **on_two_ranks)
