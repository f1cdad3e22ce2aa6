"""Read and change this rank's part of a parameter's master weights and optimizer state.

The same code works with DeepSpeed ZeRO, where a rank holds a flat slice of each parameter, with
FSDP2, where it holds a part of a DTensor, and with neither. Nothing here imports DeepSpeed.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.dtensors import is_dtensor, local_part, local_tensor
from sparsetrain.common.errors import UserError
from sparsetrain.compat import deepspeed_internals, torch_internals
from sparsetrain.compat.deepspeed_internals import full_shape


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside any wrappers of ZeRO, Lightning or accelerate."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def list_optimizers(optimizers: Any) -> list[Any]:
    """Return None, an optimizer, or a collection of optimizers as a list of them."""
    if not isinstance(optimizers, Iterable):
        return [] if optimizers is None else [optimizers]
    found = list(optimizers)
    for optimizer in found:
        if not hasattr(optimizer, "param_groups"):
            raise UserError(
                f"The {type(optimizers).__name__} of optimizers holds a "
                f"{type(optimizer).__name__}, which is not an optimizer."
            )
    return found


def optimizer_of(parameter: Tensor, optimizers: Sequence[Any]) -> Any:
    """Return the optimizer that updates `parameter`, or None if there is none."""
    if len(optimizers) == 1:
        return optimizers[0]  # Under ZeRO, its groups hold flat partitions and not the parameter.
    for optimizer in optimizers:
        if any(each is parameter for group in optimizer.param_groups for each in group["params"]):
            return optimizer
    return None


class ParameterShard(NamedTuple):
    """Views of this rank's part of a parameter and of its elementwise optimizer state.

    The views may be changed in place. After changing `weights`, call `sync_to_model`.
    """

    parameter: Tensor
    start: int | None
    """Where the 1-D views begin in the flattened parameter.

    It is None without ZeRO, where the views have as many dimensions as the parameter.
    """
    weights: Tensor
    """The master weights, which the optimizer updates."""
    moments: dict[str, Tensor]
    """Each state tensor in which the optimizer keeps one number for each weight."""

    def select(self, tensor: Tensor) -> Tensor:
        """Return this shard's part of a tensor that broadcasts to the parameter's full shape."""
        if self.start is None:
            return local_part(tensor, like=self.parameter)
        flat = tensor.expand(full_shape(self.parameter)).flatten()
        return flat[self.start : self.start + len(self.weights)].to(self.weights.device)

    def sync_to_model(self) -> None:
        """Copy the master weights to those that the model computes with. All ranks must call it."""
        if self.start is not None:
            deepspeed_internals.copy_master_weights_to_model(self.parameter, self.weights)


def local_shard(
    parameter: Tensor, optimizer: torch.optim.Optimizer | None = None
) -> ParameterShard:
    """Return this rank's shard of `parameter`. Pass its `optimizer` to get the moments too."""
    if torch_internals.is_sharded(parameter) and not is_dtensor(parameter):
        raise UserError(
            "FullyShardedDataParallel has flattened the weights, and sparsetrain cannot change "
            "them there. Use FSDP2's fully_shard."
        )
    if not deepspeed_internals.is_sharded(parameter):
        moments = _elementwise_state(optimizer, parameter, index=...)
        return ParameterShard(parameter, None, local_tensor(parameter), moments)

    if deepspeed_internals.is_swapped_to_nvme(parameter):
        raise UserError(
            "DeepSpeed keeps the weights and the optimizer state on NVMe, where sparsetrain "
            "cannot change them."
        )
    fragment = deepspeed_internals.find_fragment(parameter, optimizer)
    if fragment is None:
        return ParameterShard(parameter, start=0, weights=torch.empty(0), moments={})
    moments = _elementwise_state(fragment.optimizer, fragment.flat, fragment.flat_range)
    return ParameterShard(parameter, fragment.start, fragment.weights, moments)


def _elementwise_state(optimizer: Any, weights: Tensor | None, index: Any) -> dict[str, Tensor]:
    """Return `tensor[index]` for each state tensor of `weights` that has the weights' shape."""
    if optimizer is None or weights is None:
        return {}
    return {
        name: local_tensor(value)[index]
        for name, value in optimizer.state.get(weights, {}).items()
        if getattr(value, "shape", None) == weights.shape
    }


def save_weights_by_reference(
    parameters: Iterable[Tensor | None],
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which autograd does not keep ZeRO-3's gathered weights alive.

    A matmul saves a view of its weight for backward, so ZeRO-3 could not free the gathered weight
    after forward. In this context autograd saves the parameter and the view's layout instead, and
    rebuilds the view in backward, when ZeRO-3 has gathered the parameter again.

    The context does nothing without ZeRO-3, while torch.compile traces, or under other saved-tensor
    hooks, such as those of activation checkpointing.
    """
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    gathered = {
        p.data_ptr(): p
        for p in parameters
        if p is not None and deepspeed_internals.is_zero3_parameter(p) and p.numel()
    }
    if not gathered or torch_internals.has_saved_tensors_hooks():
        return contextlib.nullcontext()

    def pack(tensor: Tensor) -> Any:
        base = gathered.get(tensor.data_ptr())
        if base is not None and base.dtype == tensor.dtype and base.numel() == tensor.numel():
            return base, tensor.shape, tensor.stride()
        return tensor.detach()

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        base, shape, strides = saved
        return base.data.as_strided(shape, strides)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
