"""What the logging callbacks share: one row a logged step, with a part from each."""

import json
import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from sparsetrain.common import run_files

log = logging.getLogger(__name__)


class Histogram(NamedTuple):
    counts: list[int]
    edges: list[float]


Row = dict[str, float | Histogram]


def _reporters(trainer: Trainer) -> list["Reporter"]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Reporter)]  # type: ignore[attr-defined]


def is_logged(trainer: Trainer, step: int) -> bool:
    """Whether optimizer step `step`, counted from 1, gets a row."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    last = step == trainer.max_steps or (
        trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    )
    regular = step == 1 or last or (every > 0 and step % every == 0)
    return regular or any(reporter._wants_row(step) for reporter in _reporters(trainer))


class Reporter(Callback):
    """Reads from the device only when a row is due. The last reporter of a Trainer writes for all."""

    _seen_step = 0

    def _observe(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        """Take note of a micro-batch."""

    def _wants_row(self, step: int) -> bool:
        return False

    def _metrics(self, trainer: Trainer, module: LightningModule) -> Row:
        """This reporter's part of the row. Called on every rank."""
        return {}

    def _after_row(self, trainer: Trainer, row: Row) -> None:
        """See the whole row, once it is written. Reporters are called last to first."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._observe(trainer, outputs, batch)
        step, reporters = trainer.global_step, _reporters(trainer)
        if self is not reporters[-1] or step == self._seen_step:
            return
        self._seen_step = step
        if is_logged(trainer, step):
            row: Row = {"step": step}
            for reporter in reporters:
                row |= reporter._metrics(trainer, pl_module)
            _publish(trainer, row, step)
            for reporter in reversed(reporters):
                reporter._after_row(trainer, row)


def _publish(trainer: Trainer, row: Row, step: int) -> None:
    """Every rank's callbacks see the row; rank 0 alone writes it."""
    histograms = {name: value for name, value in row.items() if isinstance(value, Histogram)}
    numbers = {name: value for name, value in row.items() if not isinstance(value, Histogram)}
    trainer.callback_metrics.update(
        {name: torch.tensor(float(value)) for name, value in numbers.items()}
    )
    if not trainer.is_global_zero:
        return
    line = {
        name: value if math.isfinite(value) else None for name, value in numbers.items()
    }  # JSON has no NaN
    folder = Path(trainer.default_root_dir)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / run_files.METRICS).open("a", encoding="utf-8") as file:
        file.write(
            json.dumps(line | {name: value._asdict() for name, value in histograms.items()}) + "\n"
        )
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            _log_to_wandb(logger, numbers, histograms, step)
        else:
            logger.log_metrics(numbers, step)


def _log_to_wandb(
    logger: WandbLogger, numbers: dict[str, float], histograms: dict[str, Histogram], step: int
) -> None:
    """A scheduler's SIGTERM ends W&B's service too, just before the run has to save."""
    import wandb

    pictures: dict[str, Any] = {
        name: wandb.Histogram(np_histogram=value)  # type: ignore[arg-type]
        for name, value in histograms.items()
    }
    try:
        logger.log_metrics(numbers | pictures, step)
    except Exception as error:  # of its socket, its mailbox or its own
        if not vars(logger).get("_sparsetrain_warned"):
            vars(logger)["_sparsetrain_warned"] = True
            log.warning(
                "W&B takes no more metrics (%s). They still go to %s.", error, run_files.METRICS
            )
