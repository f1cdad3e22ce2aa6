"""A `SparsityController`, driven by `transformers.Trainer`."""

import base64
import io
import logging
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.trainer_callback import ExportableState, TrainerCallback

from sparsetrain.common.errors import UserError
from sparsetrain.nn import SparsityController, SparsitySettings
from sparsetrain.nn.controller import StepStatistics

if TYPE_CHECKING:
    from transformers import Trainer

log = logging.getLogger(__name__)


class SparsityState(TrainerCallback, ExportableState):
    """Puts a controller's state into trainer_state.json, under this class's name.

    It is a callback of its own, because the Trainer may build such callbacks anew when it resumes.
    """

    controller: SparsityController | None = None

    def state(self) -> dict[str, Any]:
        if self.controller is None:
            return {}
        stream = io.BytesIO()
        torch.save(self.controller.state_dict(), stream)
        return {"controller": base64.b64encode(zlib.compress(stream.getvalue())).decode()}


def _restore(controller: SparsityController, stored: dict[str, Any]) -> None:
    if "controller" not in stored:
        log.warning("The checkpoint has no sparsity state, so the controller starts anew.")
        return
    try:
        stream = io.BytesIO(zlib.decompress(base64.b64decode(stored["controller"])))
        state = torch.load(stream, "cpu", weights_only=True)
    except Exception as error:  # each decoder has errors of its own
        raise UserError(
            "The sparsity state in the checkpoint's trainer_state.json is damaged."
        ) from error
    controller.load_state_dict(state)


def _count_tokens(batch: Any) -> Tensor:
    """Those that the blocks will count. Batches of an unknown form weigh the same."""
    values = batch if isinstance(batch, Mapping) else {}
    mask, ids = values.get("attention_mask"), values.get("input_ids")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask.count_nonzero()
    return torch.as_tensor(ids.numel() if isinstance(ids, Tensor) else 1)


class SparsityCallback(TrainerCallback):
    """Make every `SparseFFN` in a Trainer's model sparse. It adds itself to `trainer`, in place of an earlier one.

    The L1 term joins the loss as it goes into backward, so it does not matter how the loss was
    computed or divided. The term is a mean over the tokens of the whole step, on all ranks.
    """

    def __init__(
        self, trainer: "Trainer", settings: SparsitySettings | None = None, *, seed: int = 0
    ) -> None:
        if not hasattr(trainer, "callback_handler"):
            raise UserError(
                "Build the Trainer first, and then call SparsityCallback(trainer, settings)."
            )
        self._trainer: Any = trainer
        self._settings, self._seed = settings, seed
        self._controller: SparsityController | None = None
        self._statistics: StepStatistics | None = None
        self._shares: list[Tensor] = []  # of the step's micro-batches that are still to come
        handler = trainer.callback_handler
        others = [
            other
            for other in handler.callbacks
            if not isinstance(other, (SparsityCallback, SparsityState))
        ]
        handler.callbacks = [
            self,
            SparsityState(),
            *others,
        ]  # first, so that reporters see what it logs
        # No event shows a callback the batches or the loss.
        trainer.get_batch_samples = partial(self._get_batches, trainer.get_batch_samples)  # type: ignore[method-assign]
        trainer.accelerator.backward = partial(self._backward, trainer.accelerator.backward)

    def _running(self) -> SparsityController | None:
        return self._controller if self in self._trainer.callback_handler.callbacks else None

    def _get_batches(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = get(*args, **kwargs)
        if self._running() and result[0]:
            accelerator = self._trainer.accelerator
            tokens = torch.stack(
                [_count_tokens(batch).to(accelerator.device) for batch in result[0]]
            ).float()
            total = accelerator.reduce(tokens.sum(), "mean")  # as the gradients are
            self._shares = list(tokens / total.clamp(min=1e-6))
        return result

    def _backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        if (controller := self._running()) and self._shares:
            loss = controller.attach(loss, self._shares[0])
        backward(loss, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        if callbacks.count(self) != 1:
            raise UserError("SparsityCallback adds itself to its Trainer. Do not add it again.")
        if args.n_gpu > 1:
            raise UserError(
                "DataParallel would lose the L1 term. Launch with torchrun, or show the Trainer one GPU."
            )
        self._controller = controller = SparsityController(
            self._trainer.model, self._settings, seed=self._seed
        )
        if any(
            getattr(block.forward, "__func__", None) is not type(block).forward
            for block in controller.blocks
        ):
            raise UserError(
                "Something replaced the sparse blocks' forward. With Liger, pass swiglu=False."
            )
        stored = state.stateful_callbacks.setdefault(SparsityState.__name__, {})
        if state.global_step:
            _restore(controller, stored)
        for callback in callbacks:
            if isinstance(callback, SparsityState):
                callback.controller = controller

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._shares = self._shares[1:]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._shares = []
        if self._controller is None or self._controller._sums is None:
            raise UserError(
                f"{type(self._trainer).__name__} took a step without the L1 term: "
                "it must use get_batch_samples and accelerator.backward."
            )
        optimizer = self._trainer.optimizer
        self._statistics = self._controller.step(
            getattr(optimizer, "optimizer", optimizer)
        )  # inside accelerate's

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if (statistics := self._statistics) is None or "loss" not in logs:
            return
        row = {
            "sparsity/nonzeros": statistics.nonzeros.mean().item(),
            "sparsity/dead": statistics.dead.mean().item(),
            "sparsity/l1": statistics.l1.item(),
            "sparsity/coefficient": statistics.coefficient.item(),
            "sparsity/sparse_layers": statistics.paths.count("sparse"),
        }
        if self._settings and self._settings.relu_steps is not None:
            row["sparsity/silu_share"] = statistics.silu_share
        logs.update(row)
        state.log_history[-1].update(row)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        relu_steps = self._settings.relu_steps if self._settings else None
        if (
            args.load_best_model_at_end
            and relu_steps
            and (state.best_global_step or relu_steps) < relu_steps
        ):
            log.warning(
                "The best checkpoint, now loaded, is from step %d: its weights were not yet trained for ReLU.",
                state.best_global_step,
            )
        self._controller = None
