"""The callback that runs a `SparsityController` inside `transformers.Trainer`."""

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


class SparsityCallback(TrainerCallback):
    """Makes every `SparseFFN` in the model of a `transformers.Trainer` sparse.

    The callback adds itself to the Trainer, in place of any earlier `SparsityCallback`:

        trainer = Trainer(model, ...)
        SparsityCallback(trainer, SparsitySettings(target=30))
        trainer.train()

    The L1 term is attached to the loss just before the backward pass, so it does not matter how the
    loss was computed or divided. The term is a mean over the unpadded tokens of the whole step, on
    all ranks. The Trainer's logs gain `sparsity/` metrics, and the controller's state is saved in
    each checkpoint's trainer_state.json.

    Training raises `UserError` wherever the term would be lost: under `DataParallel`, with Liger's
    SwiGLU, or in a subclass of the Trainer that bypasses `accelerator.backward`.

    Args:
        trainer: The Trainer. Its model must contain `SparseFFN`s, such as those from `patch`.
        settings: The target and the schedule. The default is `SparsitySettings()`.
        seed: The seed of the noise that revives dead neurons. It must be the same on every rank.
    """

    def __init__(
        self, trainer: "Trainer", settings: SparsitySettings | None = None, *, seed: int = 0
    ) -> None:
        if not hasattr(trainer, "callback_handler"):
            raise UserError(
                "Build the Trainer first, and then call SparsityCallback(trainer, settings)."
            )
        self._trainer: Any = trainer
        self._settings = settings
        self._seed = seed
        self._controller: SparsityController | None = None  # It exists only during training.
        self._statistics: StepStatistics | None = None
        # For each micro-batch that is still to come in this step, its share of the step's tokens.
        self._token_shares: list[Tensor] = []

        # This callback goes first, so that the reporting callbacks see what it adds to the logs.
        handler = trainer.callback_handler
        other_callbacks = [
            callback
            for callback in handler.callbacks
            if not isinstance(callback, (SparsityCallback, SparsityState))
        ]
        handler.callbacks = [self, SparsityState(), *other_callbacks]

        # No event shows a callback the batches or the loss, so two methods are wrapped.
        get_batch_samples = partial(self._get_batch_samples, trainer.get_batch_samples)
        trainer.get_batch_samples = get_batch_samples  # type: ignore[method-assign]
        trainer.accelerator.backward = partial(self._backward, trainer.accelerator.backward)

    def _active_controller(self) -> SparsityController | None:
        """Return the controller, or None outside training or once this callback was replaced.

        The wrappers of a replaced callback stay on the Trainer, and must then do nothing.
        """
        return self._controller if self in self._trainer.callback_handler.callbacks else None

    def _get_batch_samples(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Fetch a step's micro-batches, and compute the share of the L1 term that each gets."""
        result = original(*args, **kwargs)
        if self._active_controller() is None:
            return result
        batches = result[0]
        if batches:
            accelerator = self._trainer.accelerator
            counts = [_count_tokens(batch).to(accelerator.device) for batch in batches]
            tokens = torch.stack(counts).float()
            # The gradients are averaged over the ranks, so the divisor is averaged too.
            tokens_per_rank = accelerator.reduce(tokens.sum(), "mean")
            self._token_shares = list(tokens / tokens_per_rank.clamp(min=1e-6))
        return result

    def _backward(self, original: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        """Attach the L1 term to a micro-batch's loss, and run the backward pass."""
        controller = self._active_controller()
        if controller is not None and self._token_shares:
            loss = controller.attach(loss, self._token_shares[0])
        original(loss, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        if callbacks.count(self) != 1:
            raise UserError("SparsityCallback adds itself to its Trainer. Do not add it again.")
        if args.n_gpu > 1:
            raise UserError(
                "DataParallel would lose the L1 term. "
                "Launch with torchrun, or make only one GPU visible to the Trainer."
            )
        controller = SparsityController(self._trainer.model, self._settings, seed=self._seed)
        self._controller = controller
        for ffn in controller.blocks:
            # Liger patches a module by binding another function as its `forward`.
            if getattr(ffn.forward, "__func__", None) is not type(ffn).forward:
                raise UserError(
                    "Something replaced the forward method of a SparseFFN. "
                    "With Liger, pass swiglu=False."
                )

        saved_state = state.stateful_callbacks.setdefault(SparsityState.__name__, {})
        if state.global_step > 0:
            _restore_controller(controller, saved_state)
        for callback in callbacks:
            if isinstance(callback, SparsityState):
                callback.controller = controller

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._token_shares = self._token_shares[1:]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._token_shares = []
        if self._controller is None or not self._controller._has_attached_loss:
            raise UserError(
                f"{type(self._trainer).__name__} took a step without the L1 term: "
                "it must use get_batch_samples and accelerator.backward."
            )
        # accelerate wraps the optimizer, and the controller needs the one inside.
        optimizer = getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)
        self._statistics = self._controller.step(optimizer)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        statistics = self._statistics
        if statistics is None or "loss" not in logs:  # Only a training step's logs have "loss".
            return
        metrics = {
            "sparsity/nonzeros": statistics.nonzeros.mean().item(),
            "sparsity/dead": statistics.dead.mean().item(),
            "sparsity/l1": statistics.l1.mean().item(),
            "sparsity/coefficient": statistics.coefficient.mean().item(),
            "sparsity/sparse_layers": statistics.paths.count("sparse"),
        }
        if self._settings and self._settings.relu_steps is not None:
            metrics["sparsity/silu_share"] = statistics.silu_share
        if statistics.coefficient.dim():
            per_layer = {"nonzeros": statistics.nonzeros, "coefficient": statistics.coefficient}
            for name, values in per_layer.items():
                for layer, value in enumerate(values.tolist()):
                    metrics[f"{name}/layer_{layer:02d}"] = value
        logs.update(metrics)
        state.log_history[-1].update(metrics)  # The Trainer has already copied the logs there.

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        relu_steps = self._settings.relu_steps if self._settings else None
        if args.load_best_model_at_end and relu_steps:
            best_step = state.best_global_step
            if best_step and best_step < relu_steps:
                log.warning(
                    "The best checkpoint, now loaded, is from step %d: "
                    "its weights were not yet trained for ReLU.",
                    best_step,
                )
        self._controller = None


# trainer_state.json stores the state under this class's name, so the name must not change.
class SparsityState(TrainerCallback, ExportableState):
    """Saves a controller's state in trainer_state.json.

    It is separate from `SparsityCallback`, because a Trainer that resumes may construct its
    `ExportableState` callbacks again.
    """

    controller: SparsityController | None = None

    def state(self) -> dict[str, Any]:
        """Return the controller's state dict, serialized as a string that JSON can hold."""
        if self.controller is None:
            return {}
        stream = io.BytesIO()
        torch.save(self.controller.state_dict(), stream)
        return {"controller": base64.b64encode(zlib.compress(stream.getvalue())).decode()}


def _restore_controller(controller: SparsityController, saved_state: dict[str, Any]) -> None:
    """Load the result of `SparsityState.state` into a controller."""
    if "controller" not in saved_state:
        log.warning("The checkpoint has no sparsity state, so the controller starts from scratch.")
        return
    try:
        stream = io.BytesIO(zlib.decompress(base64.b64decode(saved_state["controller"])))
        state = torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # Each of the three decoders raises errors of its own.
        raise UserError(
            "The sparsity state in the checkpoint's trainer_state.json is damaged."
        ) from error
    controller.load_state_dict(state)


def _count_tokens(batch: Any) -> Tensor:
    """Return the number of tokens that the FFNs will count in a micro-batch.

    A batch of an unknown form counts as one token, so that all such batches get equal shares.
    """
    fields = batch if isinstance(batch, Mapping) else {}
    mask = fields.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask.count_nonzero()
    input_ids = fields.get("input_ids")
    return torch.as_tensor(input_ids.numel() if isinstance(input_ids, Tensor) else 1)
