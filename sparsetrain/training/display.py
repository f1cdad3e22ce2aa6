"""What a run shows on the terminal: its plan, a progress bar and a closing summary."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import PreTrainedConfig

from sparsetrain.callbacks.reporter import Reporter, Row
from sparsetrain.callbacks.wandb_run import sync_command
from sparsetrain.common import run_files
from sparsetrain.common.console import Bar, progress
from sparsetrain.common.devices import device_name
from sparsetrain.config.schema import Config
from sparsetrain.models.build import count_parameters
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.hardware import Hardware


def describe_model(config: Config, architecture: PreTrainedConfig, ranks: int) -> str:
    settings = config.train
    return (
        f"{count_parameters(architecture) / 1e6:,.1f}M parameters, {config.model.ffn} FFN; {settings.steps:,} steps of "
        f"{settings.batch_size} × {config.data.seq_len} tokens, in {settings.split(ranks)[1]} micro-batch(es)"
        + (f" on each of {ranks} ranks" if ranks > 1 else "")
    )


def describe_hardware(hardware: Hardware) -> str:
    strategy = (
        ""
        if hardware.strategy == "single"
        else f", {hardware.strategy} on {hardware.ranks.size} rank(s)"
    )
    text = f"Device: {device_name(hardware.device)}, {hardware.precision}{strategy}."
    if (
        hardware.device.type == "cuda"
        and hardware.ranks.size == 1
        and (count := torch.cuda.device_count()) > 1
    ):
        text += f" train.devices={count} would use all GPUs."
    return text + (" The first step compiles." if hardware.compile else "")


def _note(row: Mapping[str, Any]) -> str:
    parts = [f"loss {row['train/loss']:.3f}"]
    if "sparsity/nonzeros" in row:
        parts += [
            f"non-zeros {row['sparsity/nonzeros']:.0f}",
            f"sparse layers {row['sparsity/sparse_layers']}",
        ]
    return "  ".join([*parts, f"{row['throughput/tokens_per_s']:,.0f} tokens/s"])


class TrainingBar(Reporter):
    """Shows the last row's figures, so that it never reads from the device itself."""

    def __init__(self) -> None:
        self._open, self._figures = contextlib.ExitStack(), ""
        self._bar: Bar | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._bar = self._open.enter_context(
            progress("Training", trainer.max_steps, trainer.global_step)
        )

    def _observe(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        if self._bar is not None:
            self._bar.update(trainer.global_step, f"step {trainer.global_step}  {self._figures}")

    def _after_row(self, trainer: Trainer, row: Row) -> None:
        self._figures = _note(row)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._open.close()


def summary(folder: RunFolder, wandb_url: str | None) -> str:
    """Where the run ended, and where its results are."""
    (step, checkpoint), rows = (
        folder.last_checkpoint(),
        [row for row in folder.rows() if "train/loss" in row],
    )
    lines = {}
    if rows:
        first, last = rows[0], rows[-1]
        lines["Training loss"] = f"{first['train/loss']:.3f} → {last['train/loss']:.3f}"
        if last.get("val/perplexity"):
            lines["Validation loss"] = (
                f"{last['val/loss']:.3f} (perplexity {last['val/perplexity']:,.1f})"
            )
        if "sparsity/nonzeros" in last:
            layers = sum(key.startswith("sparse_path/") for key in last)
            lines["Non-zeros per token"] = (
                f"{first['sparsity/nonzeros']:.0f} → {last['sparsity/nonzeros']:.1f}"
            )
            lines["Dead neurons"] = f"{last['sparsity/dead']:.1%}"
            lines["On the sparse path"] = f"{last['sparsity/sparse_layers']} of {layers} layers"
        lines["Speed at the end"] = f"{last['throughput/tokens_per_s']:,.0f} tokens/s"
    lines |= {
        "Checkpoint": str(checkpoint),
        "Metrics": str(folder.path / run_files.METRICS),
        "Config": str(folder.path / run_files.CONFIG),
    }
    if wandb_url:
        lines["W&B"] = wandb_url
    elif any(folder.path.glob("wandb/offline-run-*")):
        lines["W&B (offline)"] = sync_command(folder.path)
    body = "".join(f"\n  {label:<21}{value}" for label, value in lines.items())
    return f"Trained for {step:,} steps. The results are in {folder.path}{body}"
