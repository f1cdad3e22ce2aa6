"""Each private part of Lightning that we use still does what we need.

A failure here names the one that moved.
"""

import inspect

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from sparsetrain.compat import lightning_internals


class LinearModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_trainer(**options):
    return Trainer(accelerator="cpu", barebones=True, **options)


@pytest.fixture(scope="module")
def checkpoint():
    """A checkpoint from the end of the third batch."""
    dumped = []

    class Dump(Callback):
        def on_train_batch_end(self, trainer, *_):
            dumped.append(lightning_internals.dump_checkpoint(trainer))

    batches = torch.utils.data.DataLoader(torch.ones(5, 2))
    make_trainer(max_steps=3, callbacks=[Dump()]).fit(LinearModule(), batches)
    return dumped[-1]


def test_a_dumped_checkpoint_has_what_resuming_needs(checkpoint):
    assert checkpoint["global_step"] == 3
    assert checkpoint.keys() >= {"state_dict", "optimizer_states", "loops"}


def test_the_batch_counters_are_set_as_lightning_sets_them(checkpoint):
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
    expected = dict(progress)
    progress.clear()
    lightning_internals.set_finished_batches(checkpoint, 3)
    assert progress == expected


def test_the_sigterm_broadcast_is_the_one_that_the_loop_calls():
    trainer = make_trainer()
    loop = trainer.fit_loop.epoch_loop
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(type(loop))
    lightning_internals.disable_sigterm_broadcast(trainer)
    assert "_broadcast_sigterm_tensor" in vars(loop)


def test_a_strategy_names_its_backend():
    strategy = make_trainer(strategy=DDPStrategy()).strategy
    assert lightning_internals.process_group_backend(strategy) == "gloo"


def test_an_argument_of_wandb_init_is_removed(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True, notes="unwanted")
    assert lightning_internals.wandb_init_arguments(logger).pop("notes") == "unwanted"
    assert "notes" not in logger._wandb_init


def test_the_hook_sees_the_optimizer_that_deepspeed_gets():
    assert "self._init_optimizers()" in inspect.getsource(DeepSpeedStrategy)
    seen = []

    class Strategy(lightning_internals.OptimizerCreationHook, DeepSpeedStrategy):
        def __init__(self):
            """Skip the constructor, which would import DeepSpeed."""

        def on_optimizer_created(self, optimizer):
            seen.append(optimizer)

    module = LinearModule()
    module.trainer = make_trainer()
    module.trainer.strategy.connect(module)
    strategy = Strategy()
    strategy.connect(module)
    optimizer, _ = strategy._init_optimizers()
    assert seen == [optimizer]
    assert isinstance(optimizer, torch.optim.SGD)
