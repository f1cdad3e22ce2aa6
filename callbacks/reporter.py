"""The base class of the logging callbacks, which together write one row for each logged step."""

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
    """A histogram with one more edge than counts. The field names are keys in metrics.jsonl."""

    counts: list[int]
    edges: list[float]


MetricsRow = dict[str, float | Histogram]
"""The metrics of one logged step, by name."""


class Reporter(Callback):
    """A callback that contributes metrics to the row of each logged step.

    The Trainer's last reporter collects the metrics of all reporters and writes the row. Subclasses
    override the four hooks below, which are for the package's own use. They should read from the
    device only in `_metrics` and `_after_row`, so that other steps need no host sync.
    """

    _last_seen_step = 0

    def _record_micro_batch(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        """Record what is needed from a micro-batch that has just been trained on."""

    def _wants_row(self, step: int) -> bool:
        """Return whether optimizer step `step` must be logged even if it is not otherwise due."""
        return False

    def _metrics(self, trainer: Trainer, module: LightningModule) -> MetricsRow:
        """Return this reporter's metrics for the row. It is called on every rank."""
        return {}

    def _after_row(self, trainer: Trainer, row: MetricsRow) -> None:
        """React to the complete row once it is written. Reporters are called in reverse order."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_seen_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._record_micro_batch(trainer, outputs, batch)
        step = trainer.global_step
        reporters = _find_reporters(trainer)
        # The step stays the same while gradients accumulate.
        if self is not reporters[-1] or step == self._last_seen_step:
            return
        self._last_seen_step = step
        if is_logged_step(trainer, step):
            row: MetricsRow = {"step": step}
            for reporter in reporters:
                row |= reporter._metrics(trainer, pl_module)
            _write_row(trainer, row, step)
            for reporter in reversed(reporters):
                reporter._after_row(trainer, row)


def is_logged_step(trainer: Trainer, step: int) -> bool:
    """Return whether optimizer step `step`, counted from 1, gets a row."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    is_last = step == trainer.max_steps or ends_last_epoch
    if step == 1 or is_last or (interval > 0 and step % interval == 0):
        return True
    return any(reporter._wants_row(step) for reporter in _find_reporters(trainer))


def _find_reporters(trainer: Trainer) -> list[Reporter]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if isinstance(callback, Reporter)]


def _write_row(trainer: Trainer, row: MetricsRow, step: int) -> None:
    """Show a row to the callbacks of every rank, and write it to file and loggers on rank 0."""
    histograms = {name: value for name, value in row.items() if isinstance(value, Histogram)}
    scalars = {name: value for name, value in row.items() if not isinstance(value, Histogram)}
    for name, value in scalars.items():
        trainer.callback_metrics[name] = torch.tensor(float(value))
    if not trainer.is_global_zero:
        return
    _append_to_metrics_file(Path(trainer.default_root_dir), scalars, histograms)
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            _log_to_wandb(logger, scalars, histograms, step)
        else:
            logger.log_metrics(scalars, step)


def _append_to_metrics_file(
    folder: Path, scalars: dict[str, float], histograms: dict[str, Histogram]
) -> None:
    """Append a line to metrics.jsonl. JSON has no NaN or infinity, so those become null."""
    record: dict[str, Any] = {
        name: value if math.isfinite(value) else None for name, value in scalars.items()
    }
    record |= {name: histogram._asdict() for name, histogram in histograms.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / run_files.METRICS).open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def _log_to_wandb(
    logger: WandbLogger, scalars: dict[str, float], histograms: dict[str, Histogram], step: int
) -> None:
    """Log a row to W&B. If that fails, warn once and let training go on.

    A job scheduler's SIGTERM also ends W&B's service, just before the run has to save a checkpoint.
    """
    import wandb

    plots: dict[str, Any] = {
        name: wandb.Histogram(np_histogram=histogram)  # type: ignore[arg-type]
        for name, histogram in histograms.items()
    }
    try:
        logger.log_metrics(scalars | plots, step)
    except Exception as error:  # W&B raises socket errors, mailbox errors and errors of its own.
        if not vars(logger).get("_sparsetrain_warned"):
            vars(logger)["_sparsetrain_warned"] = True
            log.warning(
                "W&B takes no more metrics (%s). They still go to %s.", error, run_files.METRICS
            )
