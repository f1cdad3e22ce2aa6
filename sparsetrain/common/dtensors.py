"""Work on this rank's part of a DTensor, which is what FSDP2's `fully_shard` makes of a parameter.

Each function also takes a plain tensor, of which a rank holds all. Importing DTensor takes about a
second, so that happens only once one has been seen.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local_tensor(tensor: Any) -> Tensor:
    """Return the elements that this rank holds, as a plain tensor that shares their memory."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_part(whole: Tensor, like: Any) -> Tensor:
    """Return the elements of `whole` in the places that this rank holds of `like`.

    `whole` is a plain tensor that broadcasts to the shape of `like`. Nothing is communicated.
    """
    if not is_dtensor(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    distributed = distribute_tensor(
        whole.expand(like.shape), like.device_mesh, like.placements, src_data_rank=None
    )
    return local_tensor(distributed).to(like.device)


def compute_device(parameter: Any) -> torch.device:
    """Return the device on which a parameter is used, even if FSDP2 offloads it to the CPU."""
    if is_dtensor(parameter) and parameter.is_cpu:
        return torch.empty(0, device=parameter.device_mesh.device_type).device
    return parameter.device


def reshard(model: nn.Module) -> None:
    """Make each module's parameters the sharded ones again, which the optimizer updates.

    After a forward pass with no backward pass, FSDP2 can leave gathered copies in their place.
    """
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
