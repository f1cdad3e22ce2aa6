"""When a run saves, how it avoids saving a diverged model, and what it needs to resume exactly.

runs/checkpoint_files.py reads and writes the files themselves.
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from sparsetrain.callbacks.reporter import MetricsRow, Reporter
from sparsetrain.common.files import remove, user_path
from sparsetrain.compat import lightning_internals
from sparsetrain.config.schema import Config
from sparsetrain.optim.matrix_optimizer import BLOCKS_KEY
from sparsetrain.optim.registry import is_matrix_optimizer
from sparsetrain.runs.checkpoint_files import (
    RUN_ID_KEY,
    checkpoint_path,
    keep_marker,
    list_checkpoints,
    read_checkpoint,
    write_checkpoint,
    write_sharded_checkpoint,
)
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.distributed.stopping import StopOnSignal
from sparsetrain.training.divergence import DivergenceError, DivergenceMonitor
from sparsetrain.training.hardware import Hardware

# One skipped step may be due to a bad batch. After this many in a row, regular saves are put off,
# and a run that has reached its last step fails.
_SKIPS_TO_SUSPEND_SAVING = 2
# After this many in a row, the run fails at the next logged step.
_SKIPS_TO_FAIL = 10


class CheckpointReader(TorchCheckpointIO):
    """A Lightning plugin that loads both single-file and sharded checkpoints."""

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(user_path(path))


class CheckpointSaver(Reporter):
    """A callback that saves at intervals, at the last step and on a signal, and deletes old saves.

    It stops a run that has diverged with a `UserError`, before a good checkpoint is replaced.
    """

    def __init__(self, config: Config, hardware: Hardware, stop: StopOnSignal) -> None:
        self._config = config
        self._run_folder = config.run.folder
        self._hardware = hardware
        self._ranks = hardware.ranks
        self._stop = stop
        self._monitor = DivergenceMonitor(hardware.ranks)
        self._running_step = 0
        self._should_save = False

    def _is_save_due(self, step: int) -> bool:
        settings = self._config.run
        is_regular = step % settings.save_every == 0 or step == self._config.train.steps
        return is_regular or settings.keeps(step) or bool(self._stop.signal)

    def _wants_row(self, step: int) -> bool:
        return self._is_save_due(step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._monitor.watch(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._running_step = trainer.global_step + 1

    def _record_micro_batch(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        self._monitor.record_loss(outputs["loss"], self._running_step)
        # `global_step` advances after a step's last micro-batch.
        if trainer.global_step == self._running_step:
            self._monitor.record_optimizer_step(trainer)

    def _metrics(self, trainer: Trainer, module: LightningModule) -> MetricsRow:
        """Check for divergence, and decide whether to save. This adds no metrics."""
        step = trainer.global_step
        if bad_step := self._monitor.first_nonfinite_loss_step():
            raise self._divergence_error(f"The loss turned NaN or infinite at step {bad_step}")

        # If the gradients overflow on every batch, the weights never change again, although the
        # loss may stay finite.
        skips = self._monitor.consecutive_skips()
        is_last = step == self._config.train.steps
        if skips >= (_SKIPS_TO_SUSPEND_SAVING if is_last else _SKIPS_TO_FAIL):
            raise self._divergence_error(
                f"The run has diverged: every step from {step - skips + 1} to {step} was skipped, "
                "because its gradients overflowed"
            )

        is_due = self._is_save_due(step)
        if is_due and not self._monitor.has_finite_weights(module):
            raise self._divergence_error(f"The weights turned NaN or infinite at step {step}")
        self._should_save = is_due and (skips < _SKIPS_TO_SUSPEND_SAVING or bool(self._stop.signal))
        return {}

    def _after_row(self, trainer: Trainer, row: MetricsRow) -> None:
        if self._should_save:
            self._save(trainer)
            self._delete_old_checkpoints()

    def _save(self, trainer: Trainer) -> None:
        # `Trainer.save_checkpoint` ends in a barrier, where the other ranks would wait forever for
        # a rank that failed to write.
        checkpoint = lightning_internals.dump_checkpoint(trainer)
        path = checkpoint_path(self._run_folder, trainer.global_step)
        if self._hardware.zero_stage:
            write_sharded_checkpoint(checkpoint, path, self._ranks)
        elif self._hardware.strategy == "ddp" and is_matrix_optimizer(self._config.optim.name):
            # Each rank owns some of the optimizer's blocks. All the rest is in rank 0's file.
            if not self._ranks.is_rank_zero:
                checkpoint = _only_optimizer_blocks(checkpoint)
            write_sharded_checkpoint(checkpoint, path, self._ranks)
        else:
            write_checkpoint(checkpoint, path, self._ranks)

    def _delete_old_checkpoints(self) -> None:
        """Delete all but the latest checkpoints, and those that are kept for good."""
        settings = self._config.run
        with self._ranks.fail_together():
            if self._ranks.is_rank_zero:
                paths = list_checkpoints(self._run_folder)
                # The marker outlasts the config, so a later start without these keys deletes none.
                for step, path in paths.items():
                    if settings.keeps(step):
                        keep_marker(path).touch()
                for path in list(paths.values())[: -settings.keep_checkpoints]:
                    if not keep_marker(path).exists():
                        remove(path)

    def _divergence_error(self, problem: str) -> DivergenceError:
        paths = list(list_checkpoints(self._run_folder).values())
        if paths:
            saved = f"The last good checkpoint is {paths[-1]}, which run.branch_from takes."
        else:
            saved = "No checkpoint had been saved."
        return DivergenceError(
            f"{problem}. {saved} Try a lower optim.lr or a longer optim.warmup_steps, in a new "
            "run.dir."
        )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add every rank's random state, and the run's id."""
        on_gpu = pl_module.device.type == "cuda"
        rng_state = {
            "cpu": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if on_gpu else None,
        }
        rng_states = self._ranks.gather(rng_state)
        checkpoint["random"] = rng_states[0]
        checkpoint["random_of_other_ranks"] = rng_states[1:]
        checkpoint[RUN_ID_KEY] = RunFolder(self._run_folder).id

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore this rank's random state, and adapt the checkpoint to this micro-batch size."""
        # Lightning finds the end of a step by counting micro-batches, and the number of them in a
        # step may have changed since the save.
        micro_batches = checkpoint["global_step"] * trainer.accumulate_grad_batches
        lightning_internals.set_finished_batches(checkpoint, micro_batches)

        rng_states = [checkpoint["random"], *checkpoint.get("random_of_other_ranks", ())]
        # A rank that did not exist at the time of the save keeps its own seed.
        if self._ranks.rank < len(rng_states):
            rng_state = rng_states[self._ranks.rank]
            torch.set_rng_state(rng_state["cpu"])
            if rng_state["cuda"] is not None and self._hardware.device.type == "cuda":
                torch.cuda.set_rng_state(rng_state["cuda"])


def _only_optimizer_blocks(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint that holds nothing but the state of a matrix optimizer's blocks."""
    states = checkpoint["optimizer_states"][0]["state"]
    block_states = {index: state for index, state in states.items() if BLOCKS_KEY in state}
    return {"state_dict": {}, "optimizer_states": [{"state": block_states}]}
