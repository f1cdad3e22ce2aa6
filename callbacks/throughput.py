"""The Lightning callback that logs training speed and peak memory."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from sparsetrain.callbacks.reporter import MetricsRow, Reporter
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import now, peak_memory
from sparsetrain.models.ffn_probe import layer_features

_FUSED_QKV_NAMES = ("qkv_proj", "c_attn", "query_key_value")


# Checkpoints store the callback's state under its class name, so the name must not change.
class ThroughputLogger(Reporter):
    """Logs the tokens so far, tokens per second, dense-equivalent FLOP/s and MFU, and peak memory.

    The rates cover the steps since the last logged one, and leave out validation. Dense-equivalent
    means that the work which the sparse path skips counts as done, so a sparse model's MFU can
    exceed what the hardware could really do.

    Args:
        count_tokens: A function that returns the number of tokens in a micro-batch. By default,
            they are counted from the shape of the batch's `input_ids` or of its first tensor.
        peak_flops: One device's peak FLOP/s. The default is the fp16 peak of a GPU that Lightning
            knows. Without a peak, no MFU is logged.
    """

    def __init__(
        self, *, count_tokens: Callable[[Any], int] | None = None, peak_flops: float | None = None
    ) -> None:
        self._count_tokens = count_tokens
        self._peak_flops = peak_flops
        self._seq_len = 0  # It stays zero if unknown, and attention's FLOPs are then left out.
        self._timer_start: float | None = None  # It is None while the timer is paused.
        # The training time and this rank's tokens since the last row.
        self._seconds = 0.0
        self._tokens = 0
        # The tokens of all ranks up to the last row.
        self._total_tokens = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # An earlier `fit` may have ended between two rows.
        self._total_tokens += self._tokens_of_all_ranks(trainer)
        self._tokens = 0
        self._seconds = 0.0
        self._start_timer(pl_module.device)
        if self._peak_flops is None and pl_module.device.type == "cuda":
            # Lightning warns of a GPU that it does not know. For us that only means no MFU.
            with warnings.catch_warnings(action="ignore"):
                self._peak_flops = get_available_flops(pl_module.device, torch.float16)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause_timer(pl_module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_timer(pl_module.device)

    def _record_micro_batch(self, trainer: Trainer, outputs: Any, batch: Any) -> None:
        if self._count_tokens is not None:
            self._tokens += self._count_tokens(batch)
            return
        shape = _token_shape(batch)
        self._tokens += shape.numel()
        self._seq_len = shape[-1] if len(shape) > 1 else 0

    def _metrics(self, trainer: Trainer, module: LightningModule) -> MetricsRow:
        # The timer restarts in `_after_row`, so the time spent on logging is left out.
        self._pause_timer(module.device)
        tokens = self._tokens_of_all_ranks(trainer)
        tokens_per_second = tokens / self._seconds
        self._total_tokens += tokens
        self._tokens = 0
        self._seconds = 0.0

        flops_per_token = _dense_flops_per_token(module, self._seq_len)
        device_flops = tokens_per_second * flops_per_token / trainer.world_size
        row: MetricsRow = {
            "tokens": self._total_tokens,
            "throughput/tokens_per_s": tokens_per_second,
            "throughput/tflops": device_flops / 1e12,
            "throughput/peak_memory_gib": peak_memory(module.device) / 2**30,
        }
        if self._peak_flops:
            row["throughput/mfu"] = device_flops / self._peak_flops
        return row

    def _after_row(self, trainer: Trainer, row: MetricsRow) -> None:
        self._start_timer(trainer.strategy.root_device)

    def _tokens_of_all_ranks(self, trainer: Trainer) -> int:
        """Return the tokens since the last row. Every rank must call it."""
        local_tokens = torch.tensor(self._tokens, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(local_tokens, reduce_op="sum"))

    def _start_timer(self, device: torch.device) -> None:
        self._timer_start = now(device)

    def _pause_timer(self, device: torch.device) -> None:
        if self._timer_start is not None:
            self._seconds += now(device) - self._timer_start
            self._timer_start = None

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self._total_tokens + self._tokens}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Count the other ranks' tokens since the last row, which `state_dict` cannot know."""
        tokens = self._total_tokens + self._tokens_of_all_ranks(trainer)
        if state := checkpoint.get("callbacks", {}).get(self.state_key):
            state["tokens"] = tokens

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._total_tokens = state_dict["tokens"]
        self._tokens = 0


def _token_shape(batch: Any) -> torch.Size:
    """Return the shape of a batch's tokens, which is usually [batch, seq_len]."""
    while isinstance(batch, Sequence) and batch and not isinstance(batch, str):
        batch = batch[0]
    if isinstance(batch, Mapping):
        batch = batch.get("input_ids")
    if not isinstance(batch, torch.Tensor):
        raise UserError("ThroughputLogger found no input_ids in the batch. Give it count_tokens.")
    # A floating-point tensor holds a feature vector for each token, and not an id.
    return batch.shape[:-1] if batch.is_floating_point() else batch.shape


def _dense_flops_per_token(module: nn.Module, seq_len: int) -> float:
    """Return a dense model's FLOPs for one token's forward and backward pass.

    Each weight of a Linear or `Conv1D` layer costs six, and causal attention costs six for each
    query feature and position.
    """
    weights = 0
    query_features = 0
    for name, child in module.named_modules():
        if features := layer_features(child):
            inputs, outputs = features
            weights += inputs * outputs
            if name.endswith("q_proj"):
                query_features += outputs
            elif name.endswith(_FUSED_QKV_NAMES):
                query_features += inputs  # In these families, queries are as wide as the input.
    return 6.0 * (weights + query_features * seq_len)
