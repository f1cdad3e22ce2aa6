"""A callback that logs the loss, the L1 term, the learning rate and the gradient norm."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sparsetrain.callbacks.control import step_statistics
from sparsetrain.callbacks.reporter import MetricsRow, Reporter, is_logged_step
from sparsetrain.nn.shards import unwrap_optimizer
from sparsetrain.optim.matrix_optimizer import MatrixOptimizer


def deepspeed_engine(trainer: Trainer) -> Any:
    """Return the trainer's `DeepSpeedEngine`, or None under any other strategy."""
    return getattr(trainer.strategy, "deepspeed_engine", None)


class LossLogger(Reporter):
    """Log the task loss, its perplexity, the L1 term, the learning rate and the gradient norm.

    Each value is that of the logged step, over all its micro-batches and ranks. The loss does not
    include the L1 term, and the norm is taken before clipping. An optimizer from
    `sparsetrain.optim` also has its `counts()` logged under its name, such as its skipped steps.
    """

    def __init__(self) -> None:
        self._micro_batch_losses: list[Tensor] = []
        self._step = -1
        self._optimizer_metrics: dict[str, Tensor | float] = {}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._micro_batch_losses = []

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._optimizer_metrics = {"train/lr": optimizer.param_groups[0]["lr"]}
        # DeepSpeed keeps the gradients out of `.grad`, and computes their norm itself.
        if deepspeed_engine(trainer) is None and is_logged_step(trainer, trainer.global_step + 1):
            gradients = [p.grad for p in pl_module.parameters() if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            if scaler is not None and optimizer.defaults.get("fused"):
                # A fused optimizer unscales the gradients only inside its step.
                norm = norm / scaler.get_scale()
            self._optimizer_metrics["train/grad_norm"] = norm

    def _record_micro_batch(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        if outputs and outputs.get("loss") is not None:
            # Lightning has divided the loss by the number of micro-batches.
            loss = outputs["loss"].detach().float() * trainer.accumulate_grad_batches
            self._micro_batch_losses.append(loss)

    def _metrics(self, trainer: Trainer, module: LightningModule) -> MetricsRow:
        metrics: dict[str, Tensor | float] = {}
        if self._micro_batch_losses:
            local_loss = torch.stack(self._micro_batch_losses).mean()
            loss = trainer.strategy.reduce(local_loss, reduce_op="mean")
            metrics["train/loss"] = loss
            metrics["train/perplexity"] = loss.double().exp()

        metrics |= self._optimizer_metrics
        engine = deepspeed_engine(trainer)
        norm = None if engine is None else engine.get_global_grad_norm()
        if norm is not None:
            metrics["train/grad_norm"] = norm

        if statistics := step_statistics(trainer):
            metrics["train/l1"] = statistics.l1.mean()
            metrics["train/l1_loss"] = (statistics.l1 * statistics.coefficient).mean()

        for optimizer in map(unwrap_optimizer, trainer.optimizers):
            if isinstance(optimizer, MatrixOptimizer):
                counts = optimizer.counts()
                del counts["steps"]
                metrics |= {f"{optimizer.name}/{key}": count for key, count in counts.items()}
        return {name: float(value) for name, value in metrics.items()}
