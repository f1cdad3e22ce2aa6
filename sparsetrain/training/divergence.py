"""The signs that a run has diverged: NaN in its loss or its weights, and steps that are skipped."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from sparsetrain.callbacks.loss import deepspeed_engine
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.compat import deepspeed_internals
from sparsetrain.nn.shards import local_shard, unwrap_optimizer
from sparsetrain.optim.matrix_optimizer import MatrixOptimizer


class DivergenceError(UserError):
    """A run has stopped, because its loss, its gradients or its weights are no longer finite."""


class DivergenceMonitor:
    """Collects the signs that a run has diverged.

    The `record_*` methods work on the device, with no host sync. The other methods sync and are
    collectives: every rank must call them, and all get the same answer.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._first_nonfinite_step: Tensor | None = None  # It is 0 while every loss is finite.
        self._consecutive_skips: Tensor | int = 0
        self._seen_zero_skips = 0
        self._optimizer_ran = False

    def watch(self, trainer: Trainer) -> None:
        """Prepare to see an fp16 loss scaler's skips. Call it when training starts."""
        engine = deepspeed_engine(trainer)
        if engine is None:
            trainer.optimizers[0].register_step_post_hook(self._note_optimizer_ran)
        elif engine.fp16_enabled():
            deepspeed_internals.skip_steps_at_minimum_loss_scale(engine)

    def _note_optimizer_ran(self, *_: object) -> None:
        self._optimizer_ran = True

    def record_loss(self, loss: Tensor, step: int) -> None:
        current = torch.where(loss.isfinite(), 0, step)
        first = self._first_nonfinite_step
        if first is None:
            self._first_nonfinite_step = current
        else:
            self._first_nonfinite_step = torch.where(first > 0, first, current)

    def record_optimizer_step(self, trainer: Trainer) -> None:
        """Note whether the step was skipped because its gradients overflowed.

        An fp16 loss scaler skips steps as a matter of course while it finds its scale. Its skips
        count only once the scale has run down, so that it cannot be the cause of the overflow.
        """
        engine = deepspeed_engine(trainer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        optimizer = unwrap_optimizer(trainer.optimizers[0])
        skipped: Tensor | bool = False
        if engine is not None and engine.skipped_steps > self._seen_zero_skips:
            self._seen_zero_skips = engine.skipped_steps
            finds_scale = engine.fp16_enabled() and deepspeed_internals.can_lower_loss_scale(engine)
            skipped = not finds_scale
        elif scaler is not None and not self._optimizer_ran:
            # torch's scaler has no minimum. It has just synced to decide on the skip.
            skipped = scaler.get_scale() <= 1
        elif isinstance(optimizer, MatrixOptimizer):
            skipped = optimizer.last_step_skipped
        self._optimizer_ran = False
        # Multiplying resets the count after a step that was taken. A branch would be a host sync.
        self._consecutive_skips = (self._consecutive_skips + 1) * skipped

    def first_nonfinite_loss_step(self) -> int:
        """Return the first step whose loss was not finite on some rank, or 0 if there was none."""
        steps = self._ranks.gather(int(self._first_nonfinite_step or 0))
        return min((step for step in steps if step), default=0)

    def consecutive_skips(self) -> int:
        """Return how many of the latest steps were skipped in a row."""
        return self._ranks.all_reduce_max(int(self._consecutive_skips))

    def has_finite_weights(self, module: nn.Module) -> bool:
        """Return whether the master weights on all ranks are finite."""
        shards = [local_shard(parameter).weights for parameter in module.parameters()]
        weights = [shard.detach() for shard in shards if shard.numel()]
        largest = torch.nn.utils.get_total_norm(weights, norm_type=float("inf"))
        any_nonfinite = self._ranks.all_reduce_max(0 if largest.isfinite() else 1)
        return not any_nonfinite
