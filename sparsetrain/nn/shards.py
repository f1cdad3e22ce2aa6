"""This rank's part of a parameter's fp32 weights and optimizer state, under DeepSpeed ZeRO or without it.

ZeRO hangs its bookkeeping on the parameters, so no import of DeepSpeed is needed to follow it.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.compat import torch_internals


def whole_shape(parameter: Tensor) -> torch.Size:
    """ZeRO-3 leaves an empty tensor in a parameter's place."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def inner_optimizer(optimizer: Any) -> Any:
    """The one inside the wrappers of ZeRO, Lightning or accelerate."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _moments(optimizer: Any, updated: Tensor, part: Any = ...) -> dict[str, Tensor]:
    """A part of each tensor in which `optimizer` keeps one number for each of `updated`."""
    state = {} if optimizer is None else optimizer.state.get(updated, {})
    return {
        name: value[part]
        for name, value in state.items()
        if getattr(value, "shape", None) == updated.shape
    }


class Shard(NamedTuple):
    """Views, to be changed in place. Call `publish` after changing `weights`."""

    parameter: Any
    start: int | None
    """Where the views begin in the flattened parameter. None if they are the whole of it, in its own shape."""
    weights: Tensor
    moments: dict[str, Tensor]

    def take(self, whole: Tensor) -> Tensor:
        """The same part of a tensor that broadcasts to the whole parameter."""
        if self.start is None:
            return whole
        flat = whole.expand(whole_shape(self.parameter)).flatten()
        return flat[self.start : self.start + len(self.weights)].to(self.weights.device)

    def publish(self) -> None:
        """Bring the weights that the model computes with up to date. Every rank must call it."""
        parameter = self.parameter
        if hasattr(parameter, "ds_id"):
            parameter.ds_tensor.data[: len(self.weights)].copy_(self.weights)
            if parameter.numel():  # small parameters stay gathered
                parameter.data.copy_(parameter._z3_optimizer.get_full_hp_param(parameter))
        elif self.start is not None:
            parameter.data.copy_(parameter.get_full_hp_param())


def _stage_3(parameter: Any) -> Shard:
    zero = parameter._z3_optimizer
    if zero.swap_optimizer:
        raise UserError(
            "Weights and optimizer state that DeepSpeed keeps on NVMe cannot be changed from outside."
        )
    group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
    flat, start = (
        zero.fp32_partitioned_groups_flat[group],
        size * zero._get_param_partition_rank(parameter),
    )
    part = slice(
        offset, offset + max(min(size, parameter.ds_numel - start), 0)
    )  # the last ranks hold padding
    return Shard(
        parameter, start, flat.data[part], _moments(zero._sub_group_optimizer(group), flat, part)
    )


def _stage_1_or_2(parameter: Any, optimizer: Any) -> Shard:
    if (mapping := parameter._hp_mapping) is None:  # other ranks hold all of it
        return Shard(parameter, 0, torch.empty(0), {})
    # Not through the mapping's own links to the moments, which ZeRO makes for the first parameter group only.
    flat = optimizer and optimizer.param_groups[mapping.param_group_index]["params"][0]
    place = mapping.hp_fragment_address
    moments = _moments(optimizer, flat, slice(place.start, place.start + place.numel))
    return Shard(parameter, mapping.lp_fragment_address.start, mapping.hp_fragment.data, moments)


def shard_of(parameter: Tensor, optimizer: torch.optim.Optimizer | None = None) -> Shard:
    if hasattr(parameter, "ds_id"):
        return _stage_3(parameter)
    if hasattr(parameter, "_hp_mapping"):
        return _stage_1_or_2(parameter, optimizer)
    return Shard(parameter, None, parameter, _moments(optimizer, parameter))


def saving_by_reference(
    parameters: Iterable[Tensor | None],
) -> contextlib.AbstractContextManager[None]:
    """Let ZeRO-3 free gathered weights after forward, although a product saved a view of them for backward."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    gathered = {
        p.data_ptr(): p for p in parameters if p is not None and hasattr(p, "ds_id") and p.numel()
    }
    if not gathered or torch_internals.has_saved_tensors_hooks():
        return contextlib.nullcontext()

    def pack(tensor: Tensor) -> Any:
        owner = gathered.get(tensor.data_ptr())
        is_view = owner is not None and (owner.dtype, owner.numel()) == (
            tensor.dtype,
            tensor.numel(),
        )
        return (owner, tensor.shape, tensor.stride()) if is_view else tensor.detach()

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved[0].data.as_strided(*saved[1:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
