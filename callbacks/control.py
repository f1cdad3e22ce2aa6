"""A `SparsityController`, driven by Lightning."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from sparsetrain.common.errors import UserError
from sparsetrain.nn import SparsityController, SparsitySettings
from sparsetrain.nn.controller import StepStatistics


class SparsityControl(Callback):
    """Make every `SparseFFN` in the module sparse, and keep each on its faster path.

    The module needs no change: the L1 term joins the loss that `training_step` returns, whose
    value stays the task's alone. The controller's state goes into checkpoints.
    """

    def __init__(self, settings: SparsitySettings | None = None, *, seed: int = 0) -> None:
        self._settings, self._seed = settings, seed
        self._controller: SparsityController | None = None
        self._loaded: dict[str, Any] = {}
        self._statistics: StepStatistics | None = None
        self._closed_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            raise UserError(
                "With manual optimization, call sparsetrain.nn.SparsityController in training_step."
            )
        state = self.state_dict()
        self._controller = controller = SparsityController(
            pl_module, self._settings, seed=self._seed
        )
        if state:
            controller.load_state_dict(state)
        self._loaded, self._closed_step = {}, trainer.global_step
        training_step = trainer.strategy.training_step

        # No hook sees the loss before Lightning scales it for accumulation and fp16.
        def with_penalty(*args: Any, **kwargs: Any) -> Any:
            output = training_step(*args, **kwargs)
            if isinstance(output, Mapping):
                return {**output, "loss": controller.attach(output["loss"])}
            return None if output is None else controller.attach(output)

        trainer.strategy.training_step = with_penalty  # type: ignore[method-assign]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        vars(trainer.strategy).pop("training_step", None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._close_step(trainer)

    def _close_step(self, trainer: Trainer) -> StepStatistics | None:
        """Once per optimizer step, for whichever callback asks first."""
        if self._controller is not None and trainer.global_step > self._closed_step:
            self._closed_step = trainer.global_step
            if self._controller._sums is not None:  # training_step may have skipped every batch
                self._statistics = self._controller.step(trainer.optimizers[0])
        return self._statistics

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._controller.state_dict() if self._controller else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


def step_statistics(trainer: Trainer) -> StepStatistics | None:
    """The latest optimizer step's statistics, or None without a `SparsityControl`."""
    controls = [callback for callback in trainer.callbacks if isinstance(callback, SparsityControl)]  # type: ignore[attr-defined]
    return controls[0]._close_step(trainer) if controls else None
