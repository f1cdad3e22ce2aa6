"""DeepSpeed ZeRO under Lightning, on GPUs or CPUs, with checkpoints that any strategy reads."""

import copy
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn

from sparsetrain.common.errors import UserError
from sparsetrain.nn.shards import saving_by_reference, shard_of, whole_shape
from sparsetrain.runs.checkpoint_files import Scattered, open_checkpoint, piece
from sparsetrain.training.hardware import Hardware
from sparsetrain.training.zero.optimizer import ZeroShampoo
from sparsetrain.training.zero.setup import forget_closed_groups, import_deepspeed

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Precision(DeepSpeedPrecision):
    def backward(self, *arguments: Any, **keywords: Any) -> None:  # type: ignore[override]
        """Lightning has divided the loss by the number of micro-batches, and DeepSpeed would do so again."""
        super().backward(*arguments, scale_wrt_gas=False, **keywords)


def _releasing(
    layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    with saving_by_reference(layer.parameters()):
        return forward(*arguments, **keywords)


class Zero(DeepSpeedStrategy):
    """DeepSpeed's own checkpoints are pickles of its classes, and tied to one number of ranks."""

    def __init__(self, config: dict[str, Any], hardware: Hardware, **options: Any) -> None:
        self._deepspeed = import_deepspeed(hardware.device)
        self._groups: list[list[Tensor]] = []
        self._ranks = hardware.ranks
        precision = _Precision(hardware.lightning_precision)
        # Lightning insists on setting the accumulation itself.
        config = {
            key: value for key, value in config.items() if key != "gradient_accumulation_steps"
        }
        super().__init__(config=config, precision_plugin=precision, **options)

    def setup_environment(self) -> None:
        if self.root_device.type == "cpu":
            self.parallel_devices = [torch.device("cpu", 0)]  # DeepSpeed wants an index
        DDPStrategy.setup_environment(self)  # without the refusal of CPUs

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        forget_closed_groups(self._deepspeed)
        self._deepspeed.init_distributed(
            self._get_process_group_backend()
        )  # adopts the open process group

    def setup(self, trainer: Trainer) -> None:
        module: Any = self.lightning_module
        if self.zero_stage_3:
            # A layer is gathered in one message, and its compiled graph has no hooks inside.
            for layer in module.model.model.layers:
                self._deepspeed.utils.set_z3_leaf_module(layer, True)
                layer.forward = functools.partial(_releasing, layer, layer.forward)
            self._deepspeed.zero.register_external_parameter(
                module, module.model.lm_head.weight
            )  # the loss reads it
        try:
            super().setup(trainer)
        except AssertionError as error:  # how it refuses settings that do not go together
            raise UserError(
                f"DeepSpeed refuses its settings; see train.deepspeed. {error}"
            ) from error
        if shampoo := self._shampoo:
            parameters = self._zero.fp16_groups if self.zero_stage_3 else self._groups
            partitions = dict(zip(self._flat_weights(), parameters, strict=True))
            shampoo.follow(self.deepspeed_engine, partitions, self._ranks)

    def teardown(self) -> None:
        if self.model is not self.lightning_module:
            self.deepspeed_engine.destroy()  # its hooks would keep the model in memory
        self.precision_plugin.teardown()

    def _init_optimizers(self) -> Any:
        optimizer, scheduler = super()._init_optimizers()
        self._groups = [
            list(group["params"]) for group in optimizer.param_groups
        ]  # ZeRO will flatten them
        return optimizer, scheduler

    @property
    def _zero(self) -> Any:
        return self.deepspeed_engine.optimizer

    @property
    def _shampoo(self) -> ZeroShampoo | None:
        return self._zero.optimizer if isinstance(self._zero.optimizer, ZeroShampoo) else None

    def _is_elementwise(self, tensor: Tensor) -> bool:
        """Whether the state of a parameter, or of a flat tensor, is sharded as its weights are."""
        return self._shampoo is None or not self._shampoo.preconditions(tensor)

    def _flat_weights(self) -> list[Tensor]:
        """What this rank's inner optimizer updates."""
        if self.zero_stage_3:
            return list(self._zero.fp32_partitioned_groups_flat)
        return [flat for group in self._zero.optimizer.param_groups for flat in group["params"]]

    def _parameters(self) -> list[Tensor]:
        """In the order in which an optimizer numbers them."""
        return [parameter for group in self._groups for parameter in group]

    def _named_parameters(self) -> dict[str, Tensor]:
        assert self.lightning_module is not None
        return dict(self.lightning_module.named_parameters(remove_duplicate=False))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        named = self._named_parameters()
        shards = {parameter: shard_of(parameter) for parameter in named.values()}
        pieces = {
            p: piece(whole_shape(p), shard.start or 0, shard.weights) for p, shard in shards.items()
        }
        return {name: pieces[parameter] for name, parameter in named.items()}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """This rank's pieces, laid out as a plain optimizer's `state_dict`."""
        inner, flat = self._zero.optimizer, next(filter(self._is_elementwise, self._flat_weights()))
        kept = inner.state.get(flat, {})
        moments = [
            name for name, value in kept.items() if getattr(value, "shape", None) == flat.shape
        ]
        common = {name: value for name, value in kept.items() if name not in moments}
        own = self._shampoo.own_state(self._parameters()) if self._shampoo else {"state": {}}
        state, groups, count = own["state"], [], 0
        for parameters, group in zip(self._groups, inner.param_groups, strict=True):
            groups.append(group | {"params": list(range(count, count + len(parameters)))})
            for index, parameter in (
                enumerate(parameters, count) if kept and self._is_elementwise(parameters[0]) else ()
            ):
                shard, shape = shard_of(parameter, inner), whole_shape(parameter)
                pieces = {
                    n: piece(shape, shard.start or 0, shard.moments.get(n, torch.empty(0)))
                    for n in moments
                }
                state[index] = (
                    copy.deepcopy(common) | pieces
                )  # a shared step count would grow once for each
            count += len(parameters)
        scaler = vars(getattr(self._zero, "loss_scaler", self))
        scale = {name: scaler[name] for name in _SCALER_STATE} if "cur_iter" in scaler else {}
        return own | {"param_groups": groups, "zero_loss_scale": scale}

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return open_checkpoint(Path(checkpoint_path))

    @torch.no_grad()
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        for name, parameter in self._named_parameters().items():
            shard = shard_of(parameter)
            Scattered.of(checkpoint["state_dict"][name]).read_into(shard.weights, shard.start or 0)
            shard.publish()

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    @torch.no_grad()
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (stored,) = checkpoint["optimizer_states"]
        if self.deepspeed_engine.fp16_enabled() and self._zero.dynamic_loss_scale:
            vars(self._zero.loss_scaler).update(stored.get("zero_loss_scale", {}))
        if self._shampoo:
            self._shampoo.load_own_state(self._parameters(), stored)
        if not stored["state"]:
            return
        parameters = {
            index: p for index, p in enumerate(self._parameters()) if self._is_elementwise(p)
        }
        for flat in filter(
            self._is_elementwise, self._flat_weights()
        ):  # else made only in the first step
            self._zero.optimizer.state[flat] = {
                name: torch.zeros_like(flat) if value.shape else value.to(flat.device, copy=True)
                for name, value in stored["state"][min(parameters)].items()
            }
        for index, parameter in parameters.items():
            shard = shard_of(parameter, self._zero.optimizer)
            for name, moment in shard.moments.items():
                Scattered.of(stored["state"][index][name]).read_into(moment, shard.start or 0)
