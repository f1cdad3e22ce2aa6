"""Log the loss, its parts and the gradient."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sparsetrain.callbacks.control import step_statistics
from sparsetrain.callbacks.reporter import Reporter, Row, is_logged
from sparsetrain.nn.shards import inner_optimizer
from sparsetrain.optim import Shampoo


def _engine(trainer: Trainer) -> Any:
    """DeepSpeed's, if there is one. It keeps the gradients out of `.grad`, and takes their norm itself."""
    return getattr(trainer.strategy, "deepspeed_engine", None)


class LossLogger(Reporter):
    """Log the task's loss and the L1 term apart, perplexity, the learning rate and the gradient norm.

    Each is the logged step's own, over all its micro-batches and ranks. The norm is taken before clipping.
    With Shampoo, its skipped steps and its retried and failed roots so far are logged too.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._step = -1
        self._optimizer_metrics: dict[str, Tensor | float] = {}

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._optimizer_metrics = {"train/lr": optimizer.param_groups[0]["lr"]}
        if _engine(trainer) is None and is_logged(trainer, trainer.global_step + 1):
            gradients = [
                parameter.grad for parameter in pl_module.parameters() if parameter.grad is not None
            ]
            norm = torch.nn.utils.get_total_norm(gradients)
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            if scaler is not None and optimizer.defaults.get("fused"):
                norm = norm / scaler.get_scale()  # a fused optimizer unscales only inside its step
            self._optimizer_metrics["train/grad_norm"] = norm

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self._step:
            self._step, self._losses = trainer.global_step, []

    def _observe(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        if outputs and outputs.get("loss") is not None:  # Lightning has divided it for accumulation
            self._losses.append(outputs["loss"].detach().float() * trainer.accumulate_grad_batches)

    def _metrics(self, trainer: Trainer, module: LightningModule) -> Row:
        values = dict(self._optimizer_metrics)
        if (engine := _engine(trainer)) is not None and (
            norm := engine.get_global_grad_norm()
        ) is not None:
            values["train/grad_norm"] = norm
        if self._losses:
            loss = trainer.strategy.reduce(torch.stack(self._losses).mean(), reduce_op="mean")
            values = {"train/loss": loss, "train/perplexity": loss.double().exp()} | values
        if statistics := step_statistics(trainer):
            values |= {
                "train/l1": statistics.l1,
                "train/l1_loss": statistics.l1 * statistics.coefficient,
            }
        for optimizer in map(inner_optimizer, trainer.optimizers):
            if isinstance(optimizer, Shampoo):
                values |= {
                    f"shampoo/{name}": count
                    for name, count in optimizer.counts().items()
                    if name != "steps"
                }
        return {name: float(value) for name, value in values.items()}
