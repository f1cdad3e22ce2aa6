"""What a run prints: its model and hardware, a progress bar, and a closing summary."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import PreTrainedConfig

from sparsetrain.callbacks.reporter import MetricsRow, Reporter
from sparsetrain.callbacks.wandb_run import wandb_sync_command
from sparsetrain.common import run_files
from sparsetrain.common.console import ProgressBar, progress
from sparsetrain.common.devices import device_name
from sparsetrain.config.schema import Config
from sparsetrain.models.activation import config_activation
from sparsetrain.models.build import count_parameters
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.hardware import Hardware


def describe_model(config: Config, architecture: PreTrainedConfig, world_size: int) -> str:
    """Return the model's size, the run's length and its batch size as one line."""
    settings = config.train
    ffn = f"{config.model.ffn} FFN"
    if config_activation(architecture) == "relu2":
        ffn += " with squared ReLU"
    if settings.fp8:
        ffn += ", FP8 in attention's projections"
        if config.model.ffn != "sparse":
            ffn += " and the FFN"
    text = (
        f"{count_parameters(architecture) / 1e6:,.1f}M parameters, {ffn}; "
        f"{settings.steps:,} steps of {settings.batch_size} × {config.data.seq_len} tokens, "
        f"in {settings.micro_batches(world_size).per_step} micro-batch(es)"
    )
    if world_size > 1:
        text += f" on each of {world_size} ranks"
    return text


def slicing_notes(config: Config) -> list[str]:
    """Return what a GPU's user should know if the sparse path will run in slices."""
    if (
        config.model.ffn != "sparse"
        or config.sparsity.path == "dense"
        or not config.train._takes_slices
    ):
        return []
    return [
        "With activation checkpointing, the sparse path runs in slices to save memory, and beats "
        "the dense path only on large micro-batches. If the layers stay dense or the steps are "
        "slow, set train.slice_sparse_path=false."
    ]


def describe_hardware(hardware: Hardware) -> str:
    """Return the device, the precision and the strategy as one line."""
    text = f"Device: {device_name(hardware.device)}, {hardware.precision}"
    if hardware.strategy != "single":
        text += f", {hardware.strategy} on {hardware.ranks.size} rank(s)"
    text += "."
    if hardware.device.type == "cuda" and hardware.ranks.size == 1:
        gpu_count = torch.cuda.device_count()
        if gpu_count > 1:
            text += f" train.devices={gpu_count} would use all GPUs."
    if hardware.compile:
        text += " The first step compiles the model."
    return text


class TrainingProgressBar(Reporter):
    """A progress bar that shows the last logged metrics, so that it causes no host sync itself."""

    def __init__(self) -> None:
        self._exit_stack = contextlib.ExitStack()
        self._progress_bar: ProgressBar | None = None
        self._metrics_text = ""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._progress_bar = self._exit_stack.enter_context(
            progress("Training", trainer.max_steps, trainer.global_step)
        )

    def _record_micro_batch(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        if self._progress_bar is not None:
            step = trainer.global_step
            self._progress_bar.update(step, f"step {step}  {self._metrics_text}")

    def _after_row(self, trainer: Trainer, row: MetricsRow) -> None:
        self._metrics_text = _format_progress(row)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._exit_stack.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._exit_stack.close()


def _format_progress(row: Mapping[str, Any]) -> str:
    fields = [f"loss {row['train/loss']:.3f}"]
    if "sparsity/nonzeros" in row:
        fields.append(f"non-zeros {row['sparsity/nonzeros']:.0f}")
        fields.append(f"sparse layers {row['sparsity/sparse_layers']}")
    fields.append(f"{row['throughput/tokens_per_s']:,.0f} tokens/s")
    return "  ".join(fields)


def summarize_run(folder: RunFolder, wandb_url: str | None) -> str:
    """Return a table of a run's final metrics and of where its results are."""
    step, checkpoint = folder.last_checkpoint()
    first = last = None
    for row in folder.iter_rows():
        if "train/loss" in row:
            first = first or row
            last = row
    table = _summarize_metrics(first, last) if first and last else {}
    table["Checkpoint"] = str(checkpoint)
    table["Metrics"] = str(folder.path / run_files.METRICS)
    table["Config"] = str(folder.path / run_files.CONFIG)
    if wandb_url:
        table["W&B"] = wandb_url
    elif any(folder.path.glob("wandb/offline-run-*")):
        table["W&B (offline)"] = wandb_sync_command(folder.path)
    body = "".join(f"\n  {label:<21}{value}" for label, value in table.items())
    return f"Trained for {step:,} steps. The results are in {folder.path}{body}"


def _summarize_metrics(first: Mapping[str, Any], last: Mapping[str, Any]) -> dict[str, str]:
    """Return {label: text} from the first and the last logged step."""
    table = {"Training loss": f"{first['train/loss']:.3f} → {last['train/loss']:.3f}"}
    if perplexity := last.get("val/perplexity"):
        table["Validation loss"] = f"{last['val/loss']:.3f} (perplexity {perplexity:,.1f})"
    if "sparsity/nonzeros" in last:
        layer_count = sum(key.startswith("sparse_path/") for key in last)
        nonzeros = f"{first['sparsity/nonzeros']:.0f} → {last['sparsity/nonzeros']:.1f}"
        table["Non-zeros per token"] = nonzeros
        table["Dead neurons"] = f"{last['sparsity/dead']:.1%}"
        table["On the sparse path"] = f"{last['sparsity/sparse_layers']} of {layer_count} layers"
    table["Speed at the end"] = f"{last['throughput/tokens_per_s']:,.0f} tokens/s"
    return table
