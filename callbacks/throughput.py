"""Log speed and memory."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from sparsetrain.callbacks.reporter import Reporter, Row
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import now, peak_memory


def _token_shape(batch: Any) -> torch.Size:
    while isinstance(batch, Sequence) and batch and not isinstance(batch, str):
        batch = batch[0]
    if isinstance(batch, Mapping):
        batch = batch.get("input_ids")
    if not isinstance(batch, torch.Tensor):
        raise UserError("ThroughputLogger found no input_ids in the batch. Give it count_tokens.")
    return batch.shape[:-1] if batch.is_floating_point() else batch.shape


def _dense_flops(module: nn.Module, seq_len: int) -> float:
    """Per token, forward and backward: six for each weight of a Linear, plus causal attention."""
    linears = [
        (name, child) for name, child in module.named_modules() if isinstance(child, nn.Linear)
    ]
    weights = sum(child.in_features * child.out_features for _, child in linears)
    queries = sum(child.out_features for name, child in linears if name.endswith("q_proj"))
    return 6.0 * (weights + queries * seq_len)


class ThroughputLogger(Reporter):
    """Log tokens per second, dense-equivalent FLOP/s and MFU, and peak memory.

    The rates cover the steps since the last row, without validation. Dense-equivalent means that
    skipped products count as done, so a sparse model's MFU can pass what the hardware could do.

    Args:
        count_tokens: A micro-batch's number of tokens. By default, the size of its `input_ids` or first tensor.
        peak_flops: One device's peak FLOP/s. By default a known GPU's 16-bit figure; without one, no MFU.
    """

    def __init__(
        self, *, count_tokens: Callable[[Any], int] | None = None, peak_flops: float | None = None
    ) -> None:
        self._count_tokens, self._peak_flops = count_tokens, peak_flops
        self._started: float | None = None
        self._seconds = 0.0
        self._seq_len = self._tokens = self._total = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._total += self._tokens  # of an earlier fit
        self._started, self._seconds, self._tokens = now(pl_module.device), 0.0, 0
        if self._peak_flops is None and pl_module.device.type == "cuda":
            with warnings.catch_warnings(action="ignore"):  # an unknown GPU only goes without MFU
                self._peak_flops = get_available_flops(pl_module.device, torch.float16)

    def _after_row(self, trainer: Trainer, row: Row) -> None:
        self._started = now(trainer.strategy.root_device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = now(pl_module.device)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause(pl_module.device)

    def _pause(self, device: torch.device) -> None:
        if self._started is not None:
            self._seconds += now(device) - self._started
            self._started = None

    def _observe(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        if self._count_tokens is None:
            shape = _token_shape(batch)
            tokens, self._seq_len = shape.numel(), shape[-1] if len(shape) > 1 else 0
        else:
            tokens = self._count_tokens(batch)
        self._tokens += tokens

    def _metrics(self, trainer: Trainer, module: LightningModule) -> Row:
        self._pause(module.device)
        tokens = int(
            trainer.strategy.reduce(
                torch.tensor(self._tokens, device=module.device), reduce_op="sum"
            )
        )
        rate, self._total = tokens / self._seconds, self._total + tokens
        self._seconds, self._tokens = 0.0, 0
        flops = rate * _dense_flops(module, self._seq_len) / trainer.world_size
        row: Row = {
            "tokens": self._total,
            "throughput/tokens_per_s": rate,
            "throughput/tflops": flops / 1e12,
            "throughput/peak_memory_gib": peak_memory(module.device) / 2**30,
        }
        return row | {"throughput/mfu": flops / self._peak_flops} if self._peak_flops else row

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self._total + self._tokens}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._total, self._tokens = state_dict["tokens"], 0
