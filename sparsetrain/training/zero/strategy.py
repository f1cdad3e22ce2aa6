"""The Lightning strategy for DeepSpeed ZeRO, on GPUs or CPUs."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn

from sparsetrain.common.devices import choose_dtype
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.compat import deepspeed_gradients, deepspeed_internals, lightning_internals
from sparsetrain.models.deferred_weights import DeferredWeights
from sparsetrain.models.families import decoder_layers
from sparsetrain.nn.shards import full_shape, local_shard, save_weights_by_reference
from sparsetrain.runs.checkpoint_files import open_checkpoint, read_slice_into, stored_piece
from sparsetrain.training.hardware import Hardware
from sparsetrain.training.zero.optimizer import ZeroAdapter
from sparsetrain.training.zero.setup import import_deepspeed

_LOSS_SCALE_KEY = "zero_loss_scale"


class _ZeroPrecision(DeepSpeedPrecision):
    """Keeps DeepSpeed from dividing the loss by the micro-batch count, as Lightning already has."""

    def backward(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        super().backward(*args, scale_wrt_gas=False, **kwargs)


class ZeroStrategy(lightning_internals.OptimizerCreationHook, DeepSpeedStrategy):
    """ZeRO with checkpoints that any strategy can read, on any number of ranks.

    DeepSpeed's own checkpoints are pickles of its classes, and are tied to one number of ranks.
    Here each rank saves and loads its pieces of an ordinary Lightning checkpoint instead.

    Args:
        config: DeepSpeed's config.
        hardware: This rank's device and precision.
    """

    def __init__(self, config: dict[str, Any], hardware: Hardware) -> None:
        self._deepspeed = import_deepspeed(hardware.device)
        self._ranks = hardware.ranks
        self._dtype = choose_dtype(hardware.precision, hardware.device)
        # These are the parameters of each optimizer group, from before ZeRO flattened them.
        self._parameter_groups: list[list[Tensor]] = []
        # Lightning insists on setting the accumulation itself.
        config = dict(config)
        config.pop("gradient_accumulation_steps", None)
        precision_plugin = _ZeroPrecision(hardware.lightning_precision)
        super().__init__(config=config, precision_plugin=precision_plugin)

    # Setup and teardown

    def setup_environment(self) -> None:
        if self.root_device.type == "cpu":
            # DeepSpeed needs a device with an index.
            self.parallel_devices = [torch.device("cpu", 0)]
        # Skip the method of `DeepSpeedStrategy`, which refuses CPUs.
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        deepspeed_internals.forget_closed_process_group()
        # DeepSpeed adopts the process group that is already open.
        self._deepspeed.init_distributed(lightning_internals.process_group_backend(self))

    def on_optimizer_created(self, optimizer: Any) -> None:
        self._parameter_groups = [list(group["params"]) for group in optimizer.param_groups]
        # The optimizer had to see the parameters' shapes, which sharding takes away.
        module: Any = self.lightning_module
        if module.deferred_weights is not None:
            self._shard_one_by_one(list(module.parameters()), module.deferred_weights)

    def _shard_one_by_one(self, parameters: list[Tensor], deferred: DeferredWeights) -> None:
        """Materialize and shard each parameter in turn, so that only one is ever whole."""
        first, *others = parameters
        deferred.materialize(first, self._dtype)
        self._deepspeed.zero.Init(
            nn.ParameterList([first]), config_dict_or_path=self.config, dtype=self._dtype
        )
        for parameter in others:
            deferred.materialize(parameter, self._dtype)
            deepspeed_internals.shard_like(parameter, first)

    def setup(self, trainer: Trainer) -> None:
        if self.zero_stage_3:
            self._prepare_for_stage_3(self.lightning_module)
        try:
            super().setup(trainer)
        except AssertionError as error:
            # DeepSpeed refuses settings that do not go together with assertions.
            raise UserError(
                f"DeepSpeed refuses its settings; see train.deepspeed. {error}"
            ) from error
        if reason := deepspeed_gradients.fuse_gradient_passes(self.deepspeed_engine):
            message = f"ZeRO takes DeepSpeed's own, slower step, because {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=1)

        if self._matrix_optimizer is not None:
            engine = self.deepspeed_engine
            parameters = self._parameter_groups
            if self.zero_stage_3:
                parameters = deepspeed_internals.zero3_partition_parameters(engine)
            flats = deepspeed_internals.flat_partitions(engine)
            partitions = dict(zip(flats, parameters, strict=True))
            self._matrix_optimizer.attach(engine, partitions, self._ranks)

    def _prepare_for_stage_3(self, module: Any) -> None:
        for layer in decoder_layers(module.model):
            # A leaf module is gathered in one collective, and has no hooks in its compiled graph.
            self._deepspeed.utils.set_z3_leaf_module(layer, True)
            layer.forward = functools.partial(_forward_by_reference, layer, layer.forward)
        # The loss reads the head's weight without calling the head, so ZeRO must be told of it.
        head = module.model.get_output_embeddings()
        self._deepspeed.zero.register_external_parameter(module, head.weight)

    def teardown(self) -> None:
        if self.model is not self.lightning_module:
            # The engine's hooks would keep the model in memory.
            self.deepspeed_engine.destroy()
        self.precision_plugin.teardown()

    # The optimizer and its parameters

    @property
    def _inner_optimizer(self) -> Any:
        return deepspeed_internals.wrapped_optimizer(self.deepspeed_engine)

    @property
    def _matrix_optimizer(self) -> ZeroAdapter | None:
        optimizer = self._inner_optimizer
        return optimizer if isinstance(optimizer, ZeroAdapter) else None

    def _has_elementwise_state(self, tensor: Tensor) -> bool:
        """Return whether the state of a parameter or partition is sharded as its weights are."""
        return self._matrix_optimizer is None or not self._matrix_optimizer.has_block_state(tensor)

    def _elementwise_partitions(self) -> list[Tensor]:
        flats = deepspeed_internals.flat_partitions(self.deepspeed_engine)
        return [flat for flat in flats if self._has_elementwise_state(flat)]

    def _optimized_parameters(self) -> list[Tensor]:
        """Return the parameters in the order in which an optimizer's state dict numbers them."""
        return [parameter for group in self._parameter_groups for parameter in group]

    def _elementwise_parameters(self) -> dict[int, Tensor]:
        """Return the parameters that have elementwise state, under their state-dict numbers."""
        return {
            index: parameter
            for index, parameter in enumerate(self._optimized_parameters())
            if self._has_elementwise_state(parameter)
        }

    def _named_parameters(self) -> dict[str, Tensor]:
        """Return the model's parameters, with a tied one under each of its names."""
        assert self.lightning_module is not None
        return dict(self.lightning_module.named_parameters(remove_duplicate=False))

    # Saving

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return this rank's pieces of the fp32 master weights."""
        named_parameters = self._named_parameters()
        # A tied weight's names share one piece, so that it is stored only once.
        pieces = {}
        for parameter in dict.fromkeys(named_parameters.values()):
            shard = local_shard(parameter)
            pieces[parameter] = stored_piece(full_shape(parameter), shard.start or 0, shard.weights)
        return {name: pieces[parameter] for name, parameter in named_parameters.items()}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Return this rank's part of the optimizer's state, laid out as a plain `state_dict`."""
        state_dict: dict[str, Any] = {"state": {}}
        if self._matrix_optimizer is not None:
            state_dict = self._matrix_optimizer.block_state_dict(self._optimized_parameters())
        state_dict["state"] |= self._elementwise_state_pieces()

        state_dict["param_groups"] = []
        first_index = 0
        for parameters, group in zip(
            self._parameter_groups, self._inner_optimizer.param_groups, strict=True
        ):
            indices = list(range(first_index, first_index + len(parameters)))
            state_dict["param_groups"].append(group | {"params": indices})
            first_index += len(parameters)

        state_dict[_LOSS_SCALE_KEY] = deepspeed_internals.loss_scaler_state(self.deepspeed_engine)
        return state_dict

    def _elementwise_state_pieces(self) -> dict[int, dict[str, Any]]:
        """Cut the flat partitions' state, such as AdamW's moments, into one entry per parameter."""
        # All these partitions have state of the same names, so the first serves as the template.
        flat = self._elementwise_partitions()[0]
        template = self._inner_optimizer.state.get(flat)
        if not template:
            return {}
        moment_names = [
            name for name, value in template.items() if getattr(value, "shape", None) == flat.shape
        ]
        scalars = {name: value for name, value in template.items() if name not in moment_names}

        states = {}
        for index, parameter in self._elementwise_parameters().items():
            shard = local_shard(parameter, self._inner_optimizer)
            # Each parameter needs its own step count. A shared tensor would be incremented once for
            # each of them by an optimizer that loads this state.
            states[index] = copy.deepcopy(scalars)
            for name in moment_names:
                values = shard.moments.get(name, torch.empty(0))
                states[index][name] = stored_piece(full_shape(parameter), shard.start or 0, values)
        return states

    # Loading

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return open_checkpoint(Path(checkpoint_path))

    @torch.no_grad()
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        for name, parameter in self._named_parameters().items():
            shard = local_shard(parameter)
            read_slice_into(shard.weights, checkpoint["state_dict"][name], shard.start or 0)
            shard.sync_to_model()

    @property
    def lightning_restore_optimizer(self) -> bool:
        """True, so that Lightning calls `load_optimizer_state_dict`."""
        return True

    @torch.no_grad()
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (saved,) = checkpoint["optimizer_states"]
        loss_scale = saved.get(_LOSS_SCALE_KEY, {})
        deepspeed_internals.load_loss_scaler_state(self.deepspeed_engine, loss_scale)
        if self._matrix_optimizer is not None:
            self._matrix_optimizer.load_block_state_dict(self._optimized_parameters(), saved)
        if saved["state"]:
            self._load_elementwise_state(saved["state"])

    def _load_elementwise_state(self, saved_states: Mapping[int, Mapping[str, Any]]) -> None:
        parameters = self._elementwise_parameters()
        # The optimizer would create the partitions' state only in its first step, so do it here.
        # Scalars such as the step count are the same for all parameters.
        template = saved_states[min(parameters)]
        for flat in self._elementwise_partitions():
            self._inner_optimizer.state[flat] = {
                name: torch.zeros_like(flat) if value.shape else value.to(flat.device, copy=True)
                for name, value in template.items()
            }
        for index, parameter in parameters.items():
            shard = local_shard(parameter, self._inner_optimizer)
            for name, moment in shard.moments.items():
                read_slice_into(moment, saved_states[index][name], shard.start or 0)


def _forward_by_reference(
    layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call a layer's `forward` so that ZeRO-3 can free the layer's gathered weights afterwards."""
    with save_weights_by_reference(layer.parameters()):
        return forward(*args, **kwargs)
