"""The private parts of DeepSpeed that we use.

ZeRO hangs its bookkeeping on the parameters and on its optimizer, so most of these functions need
no import of DeepSpeed. The others import it when they are called. `engine` is a `DeepSpeedEngine`.

A *flat partition* is the 1-D fp32 tensor in which a rank keeps its share of the master weights of
many parameters. ZeRO hands these to the optimizer that it wraps, in place of the parameters.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.compat.deepspeed_gradients import summed_ranks

_LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def is_zero3_parameter(parameter: Tensor) -> bool:
    """Return whether ZeRO-3 manages `parameter`, which is then empty unless it is gathered."""
    return hasattr(parameter, "ds_id")


def is_sharded(parameter: Tensor) -> bool:
    """Return whether ZeRO, at any stage, has sharded the master weights of `parameter`."""
    return is_zero3_parameter(parameter) or hasattr(parameter, "_hp_mapping")


def full_shape(parameter: Tensor) -> torch.Size:
    """Return a parameter's shape, even if ZeRO-3 has left an empty tensor in its place."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def shard_like(parameter: Tensor, zero3_parameter: Any) -> None:
    """Shard a whole parameter with the settings of one that ZeRO-3 manages. All ranks must call."""
    zero3_parameter.convert_to_zero_parameters(param_list=[parameter])


def is_swapped_to_nvme(parameter: Any) -> bool:
    """Return whether a parameter's master weights and optimizer state are kept on NVMe."""
    return is_zero3_parameter(parameter) and bool(parameter._z3_optimizer.swap_optimizer)


class ZeroFragment(NamedTuple):
    """The consecutive elements of a flattened parameter that this rank holds."""

    start: int
    """The index of the first of them in the flattened parameter."""
    weights: Tensor
    """A view of their master weights."""
    flat_range: slice
    """Where they lie in the flat partition."""
    flat: Tensor | None
    """The flat partition, if `optimizer` is known."""
    optimizer: Any
    """The wrapped optimizer, whose `state[flat]` holds the partition's moments, or None."""


def find_fragment(parameter: Any, optimizer: Any) -> ZeroFragment | None:
    """Return this rank's fragment of a sharded parameter.

    Args:
        parameter: A parameter for which `is_sharded` is true.
        optimizer: The optimizer that ZeRO wraps, or None. ZeRO-3 finds it without this argument.

    Returns:
        The fragment, or None if stage 1 or 2 has put all of the parameter on other ranks.
    """
    if is_zero3_parameter(parameter):
        zero = parameter._z3_optimizer
        sub_group, offset, padded_size = zero.grad_position[zero.get_param_id(parameter)]
        flat = zero.fp32_partitioned_groups_flat[sub_group]
        start = padded_size * zero._get_param_partition_rank(parameter)
        # Every rank has an equal share, so the last ranks' shares end in padding.
        size = max(min(padded_size, parameter.ds_numel - start), 0)
        flat_range = slice(offset, offset + size)
        optimizer = zero._sub_group_optimizer(sub_group)
        return ZeroFragment(start, flat.data[flat_range], flat_range, flat, optimizer)

    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    # The mapping has links to the moments too, but ZeRO makes them for the first group only.
    flat = None
    if optimizer is not None:
        flat = optimizer.param_groups[mapping.param_group_index]["params"][0]
    address = mapping.hp_fragment_address
    return ZeroFragment(
        start=mapping.lp_fragment_address.start,
        weights=mapping.hp_fragment.data,
        flat_range=slice(address.start, address.start + address.numel),
        flat=flat,
        optimizer=optimizer,
    )


def copy_master_weights_to_model(parameter: Any, fragment_weights: Tensor) -> None:
    """Refresh the copy of a sharded parameter that the model computes with.

    Every rank must call it, with the master weights of its own fragment.
    """
    if not is_zero3_parameter(parameter):
        parameter.data.copy_(parameter.get_full_hp_param())
        return
    parameter.ds_tensor.data[: len(fragment_weights)].copy_(fragment_weights)
    # ZeRO-3 keeps small parameters gathered, so they have a second copy.
    if parameter.numel():
        parameter.data.copy_(parameter._z3_optimizer.get_full_hp_param(parameter))


def wrapped_optimizer(engine: Any) -> Any:
    """Return the torch optimizer that ZeRO wraps."""
    return engine.optimizer.optimizer


def flat_partitions(engine: Any) -> list[Tensor]:
    """Return this rank's flat partitions, in the order in which ZeRO steps them.

    Stages 1 and 2 have one for each parameter group. Stage 3 may cut a group into several.
    """
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [flat for group in wrapped_optimizer(engine).param_groups for flat in group["params"]]


def zero3_partition_parameters(engine: Any) -> list[list[Tensor]]:
    """Return the parameters that each flat partition of ZeRO-3 holds a share of."""
    return engine.optimizer.fp16_groups


def current_gradient_norm(engine: Any) -> Tensor | float:
    """Return the running step's gradient norm before clipping, or -1 if it is not finite.

    The engine's public getter returns it only once the step is over.
    """
    return engine.optimizer._global_grad_norm


def unscaled_gradient(engine: Any, parameter: Tensor) -> Tensor | None:
    """Return a parameter's whole fp32 gradient, without fp16's loss scale.

    Every rank must call it, between a step's last backward pass and its update.
    """
    from deepspeed.utils import safe_get_full_grad

    gradient = safe_get_full_grad(parameter)
    if gradient is None:
        return None
    loss_scale = engine.optimizer.loss_scale if engine.fp16_enabled() else 1
    return gradient.float() / (loss_scale * summed_ranks(engine))


def loss_scaler_state(engine: Any) -> dict[str, Any]:
    """Return the state of the dynamic fp16 loss scaler, or an empty dict if there is none."""
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    fields = {} if scaler is None else vars(scaler)
    if "cur_iter" not in fields:
        return {}
    return {name: fields[name] for name in _LOSS_SCALER_FIELDS}


def load_loss_scaler_state(engine: Any, state: dict[str, Any]) -> None:
    """Restore what `loss_scaler_state` returned, if this engine has a dynamic loss scaler."""
    if engine.fp16_enabled() and engine.optimizer.dynamic_loss_scale:
        vars(engine.optimizer.loss_scaler).update(state)


def can_lower_loss_scale(engine: Any) -> bool:
    """Return whether the engine has a dynamic fp16 loss scale that is still above its minimum."""
    scaler = engine.optimizer.loss_scaler
    return bool(scaler.dynamic and scaler.cur_scale > scaler.min_scale)


def skip_steps_at_minimum_loss_scale(engine: Any) -> None:
    """Make an overflow at the smallest loss scale skip its step, and not raise an `Exception`."""
    engine.optimizer.loss_scaler.raise_error_at_min_scale = False


def disable_unwanted_features() -> None:
    """Switch off three features that DeepSpeed has no setting for."""
    import deepspeed

    # A CPU run would first spend a minute compiling this op.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # This function prints, whatever the log level.
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: None
    # A step would emit 500 NVTX ranges, and ZeRO-3 is already limited by the host.
    deepspeed.utils.nvtx.enable_nvtx = False


def forget_closed_process_group() -> None:
    """Drop DeepSpeed's cached copy of the world group if an earlier run has destroyed it."""
    from deepspeed.utils import groups

    if groups._WORLD_GROUP is not None:
        try:
            dist.get_backend(groups._WORLD_GROUP)
        except ValueError:
            groups._WORLD_GROUP = None
