"""The Lightning callback that runs a `SparsityController`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from sparsetrain.common.errors import UserError
from sparsetrain.nn import SparsityController, SparsitySettings
from sparsetrain.nn.controller import StepStatistics


# Checkpoints store the callback's state under its class name, so the name must not change.
class SparsityControl(Callback):
    """Makes every `SparseFFN` in a LightningModule sparse, and keeps each on its faster path.

    The module needs no change, but it must use automatic optimization. The L1 term's gradient is
    added to the loss that `training_step` returns, and the value of that loss stays the same. The
    controller's state is saved in checkpoints.

    Args:
        settings: The target and the schedule. The default is `SparsitySettings()`.
        seed: The seed of the noise that revives dead neurons. It must be the same on every rank.
    """

    def __init__(self, settings: SparsitySettings | None = None, *, seed: int = 0) -> None:
        self._settings = settings
        self._seed = seed
        # The controller is built when training starts, once the module is on its device. Until
        # then, a checkpoint's state waits in `_loaded_state`.
        self._controller: SparsityController | None = None
        self._loaded_state: dict[str, Any] = {}
        # Where a steered coefficient starts if there is no state. For the package's own use.
        self._initial_coefficient: torch.Tensor | None = None
        self._statistics: StepStatistics | None = None
        self._finished_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            raise UserError(
                "With manual optimization, call sparsetrain.nn.SparsityController in training_step."
            )
        state = self.state_dict()  # A checkpoint or an earlier `fit` may have left one.
        controller = SparsityController(pl_module, self._settings, seed=self._seed)
        self._controller = controller
        if not state and (coefficient := self._initial_coefficient) is not None:
            no_error_yet = torch.full_like(coefficient, math.nan)
            state = controller.state_dict() | {"coefficient": coefficient, "level": no_error_yet}
        if state:
            controller.load_state_dict(state)
        self._loaded_state = {}
        self._finished_step = trainer.global_step

        # No hook sees the loss before Lightning scales it for accumulation and fp16, so the
        # strategy's method is wrapped until training ends.
        training_step = trainer.strategy.training_step

        def training_step_with_penalty(*args: Any, **kwargs: Any) -> Any:
            output = training_step(*args, **kwargs)
            if isinstance(output, Mapping):
                return {**output, "loss": controller.attach(output["loss"])}
            return None if output is None else controller.attach(output)

        trainer.strategy.training_step = training_step_with_penalty  # type: ignore[method-assign]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._finish_step(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Removing the wrapper from the instance uncovers the class's method again.
        vars(trainer.strategy).pop("training_step", None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)

    def _finish_step(self, trainer: Trainer) -> StepStatistics | None:
        """Step the controller if the optimizer has stepped, and return the latest statistics.

        Whichever callback asks first after an optimizer step causes the controller's step, so the
        order of the Trainer's callbacks does not matter.
        """
        if self._controller is not None and trainer.global_step > self._finished_step:
            self._finished_step = trainer.global_step
            # `training_step` may have skipped every micro-batch by returning None.
            if self._controller._has_attached_loss:
                self._statistics = self._controller.step(trainer.optimizers[0])
        return self._statistics

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state:
            return self._loaded_state
        return {} if self._controller is None else self._controller.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state = state_dict


def find_sparsity_control(trainer: Trainer) -> SparsityControl | None:
    """Return the first `SparsityControl` among the Trainer's callbacks, or None."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, SparsityControl):
            return callback
    return None


def step_statistics(trainer: Trainer) -> StepStatistics | None:
    """Return the latest optimizer step's statistics, or None without a `SparsityControl`."""
    control = find_sparsity_control(trainer)
    return None if control is None else control._finish_step(trainer)
