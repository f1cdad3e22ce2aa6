"""When a run saves, never with a NaN in it, and what it needs besides tensors to continue exactly."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from sparsetrain.callbacks.reporter import Reporter, Row
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import remove, user_path
from sparsetrain.config.schema import Config
from sparsetrain.runs.checkpoint_checks import RUN_KEY
from sparsetrain.runs.checkpoint_files import (
    checkpoint_path,
    list_checkpoints,
    read_checkpoint,
    write_shards,
    write_whole,
)
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.distributed.stopping import Stop
from sparsetrain.training.hardware import Hardware
from sparsetrain.training.health import Health

_SUSPECT_SKIPS, _HOPELESS_SKIPS = 2, 10  # in a row. A single one may be a bad batch's.


class CheckpointReader(TorchCheckpointIO):
    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(user_path(path))


class Checkpoints(Reporter):
    """Save every so often and keep the last few. Stop a run that has diverged, before it overwrites anything."""

    def __init__(self, config: Config, hardware: Hardware, stop: Stop) -> None:
        self._config, self._run, self._stop = config, config.run.folder, stop
        self._hardware, self._ranks = hardware, hardware.ranks
        self._health, self._saves = Health(hardware.ranks), False
        self._step = 0

    def _wants_row(self, step: int) -> bool:
        return (
            step % self._config.run.save_every == 0
            or step == self._config.train.steps
            or bool(self._stop.signal)
        )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._step = trainer.global_step + 1

    def _observe(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        self._health.note_loss(outputs["loss"], self._step)
        if trainer.global_step == self._step:
            self._health.note_step(trainer)

    def _metrics(self, trainer: Trainer, module: LightningModule) -> Row:
        step, due = trainer.global_step, self._wants_row(trainer.global_step)
        if bad := self._health.first_bad_step():
            raise self._diverged(f"The loss turned NaN or infinite at step {bad}")
        # Weights whose gradients overflow on every batch never change again, and their loss may stay finite.
        skips = self._health.skips_in_a_row()
        if skips >= (_SUSPECT_SKIPS if step == self._config.train.steps else _HOPELESS_SKIPS):
            steps = f"every step from {step - skips + 1} to {step}"
            raise self._diverged(
                f"The run has diverged: {steps} was skipped, since its gradients overflowed"
            )
        if due and not self._health.has_finite_weights(module):
            raise self._diverged(f"The weights turned NaN or infinite at step {step}")
        self._saves = due and (skips < _SUSPECT_SKIPS or bool(self._stop.signal))
        return {}

    def _after_row(self, trainer: Trainer, row: Row) -> None:
        if not self._saves:
            return
        # Not Trainer.save_checkpoint, in whose barrier the others would wait for a rank that failed to write.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        divided = self._config.optim.name == "shampoo" and self._hardware.strategy == "ddp"
        if divided and not self._ranks.is_rank_zero:  # all but its blocks is in rank 0's file
            blocks = {
                i: state
                for i, state in checkpoint["optimizer_states"][0]["state"].items()
                if "blocks" in state
            }
            checkpoint = {"state_dict": {}, "optimizer_states": [{"state": blocks}]}
        write = write_shards if self._hardware.zero_stage or divided else write_whole
        write(checkpoint, checkpoint_path(self._run, trainer.global_step), self._ranks)
        with self._ranks.together():
            if self._ranks.is_rank_zero:
                for old in list(list_checkpoints(self._run).values())[
                    : -self._config.run.keep_checkpoints
                ]:
                    remove(old)

    def _diverged(self, what: str) -> UserError:
        saved = list(list_checkpoints(self._run).values())
        kept = (
            f"The last good checkpoint stays: {saved[-1]}."
            if saved
            else "No checkpoint had been saved."
        )
        return UserError(
            f"{what}. {kept} Try a lower optim.lr or a longer optim.warmup_steps, in a new run.dir."
        )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        gpu = pl_module.device.type == "cuda"
        mine = {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state() if gpu else None}
        checkpoint["random"], *checkpoint["random_of_other_ranks"] = self._ranks.gather(mine)
        checkpoint[RUN_KEY] = RunFolder(self._run).id

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning finds a step's end by counting micro-batches, and their number may have changed since.
        batches = checkpoint["global_step"] * trainer.accumulate_grad_batches
        counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
        counts.update(ready=batches, started=batches, processed=batches, completed=batches - 1)
        states = [checkpoint["random"], *checkpoint.get("random_of_other_ranks", ())]
        if self._ranks.rank < len(states):  # a new rank keeps its own seed
            state = states[self._ranks.rank]
            torch.set_rng_state(state["cpu"])
            if state["cuda"] is not None and self._hardware.device.type == "cuda":
                torch.cuda.set_rng_state(state["cuda"])
