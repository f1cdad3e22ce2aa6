"""The signs that a run has diverged. They gather on the device, and the host reads them only when it asks."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from sparsetrain.common.ranks import Ranks
from sparsetrain.nn.shards import inner_optimizer, shard_of
from sparsetrain.optim import Shampoo


class Health:
    """Every rank must ask each question, and all get the same answer."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._first_bad_step: Tensor | None = None  # 0 while all is well
        self._skips: Tensor | int = 0
        self._zero_skips = 0

    def note_loss(self, loss: Tensor, step: int) -> None:
        bad, first = torch.where(loss.isfinite(), 0, step), self._first_bad_step
        self._first_bad_step = bad if first is None else torch.where(first > 0, first, bad)

    def note_step(self, trainer: Trainer) -> None:
        """Shampoo and ZeRO each skip a step whose gradients overflow. Under fp16, ZeRO's only find the loss scale."""
        engine, optimizer = (
            getattr(trainer.strategy, "deepspeed_engine", None),
            inner_optimizer(trainer.optimizers[0]),
        )
        skipped: Tensor | bool = False
        if engine is not None and engine.skipped_steps > self._zero_skips:
            skipped, self._zero_skips = not engine.fp16_enabled(), engine.skipped_steps
        elif isinstance(optimizer, Shampoo):
            skipped = optimizer._tally.skipped_last
        self._skips = (self._skips + 1) * skipped

    def first_bad_step(self) -> int:
        """The first whose loss was not finite, or 0."""
        return min(filter(None, self._ranks.gather(int(self._first_bad_step or 0))), default=0)

    def skips_in_a_row(self) -> int:
        """Up to the last step."""
        return self._ranks.all_reduce_max(int(self._skips))

    def has_finite_weights(self, module: nn.Module) -> bool:
        weights = [
            part.detach() for p in module.parameters() if (part := shard_of(p).weights).numel()
        ]
        return not self._ranks.all_reduce_max(
            int(not torch.nn.utils.get_total_norm(weights, float("inf")).isfinite())
        )
