"""Which parameters get a matrix optimizer's update, which get AdamW, and which are refused.

In the checks, `optimizer_name` is how an error message names the optimizer, such as `Shampoo`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from sparsetrain.common.dtensors import compute_device, is_dtensor, local_tensor
from sparsetrain.common.errors import UserError
from sparsetrain.compat import deepspeed_internals, torch_internals
from sparsetrain.ops.dtypes import is_plain_tensor
from sparsetrain.optim.blocks import count_blocks, is_matrix

_MAX_BLOCKS = 2**20


def model_param_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Sort a model's parameters into up to three groups, and leave out any that is empty.

    1. The hidden matrices get the matrix update.
    2. Embeddings and the head of a `transformers` model get AdamW.
    3. Vectors get AdamW without weight decay.
    """
    adamw_parameters: set[Tensor] = {p for p in model.parameters() if not is_matrix(p)}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            adamw_parameters.update(module.parameters())
        if hasattr(module, "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            if head is not None:
                adamw_parameters.update(head.parameters())

    matrices = [p for p in model.parameters() if p not in adamw_parameters]
    embeddings = [p for p in model.parameters() if p in adamw_parameters and p.dim() >= 2]
    vectors = [p for p in model.parameters() if p.dim() < 2]
    groups: list[dict[str, Any]] = [
        {"params": matrices},
        {"params": embeddings, "precondition": False},
        {"params": vectors, "precondition": False, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def group_matrices(group: Mapping[str, Any]) -> list[Tensor]:
    """Return the parameters of a group that get the matrix update."""
    if not group["precondition"]:
        return []
    return [parameter for parameter in group["params"] if is_matrix(parameter)]


def sharded_parameters_error(optimizer_name: str) -> UserError:
    """Return the error for parameters of which this process holds only a part."""
    return UserError(
        f"{optimizer_name} needs matrices, but its parameters are sharded and flattened, as by "
        "ZeRO or FullyShardedDataParallel. Use FSDP2's fully_shard, DDP with process_group=, or "
        f"`sparsetrain train` with optim.name={optimizer_name.lower()}, which supports ZeRO."
    )


def check_parameters(parameters: Iterable[Tensor], optimizer_name: str) -> None:
    """Refuse any parameter that is not a dense floating-point tensor, or a DTensor of one."""
    for parameter in map(local_tensor, parameters):
        if torch_internals.is_sharded(parameter) or deepspeed_internals.is_sharded(parameter):
            raise sharded_parameters_error(optimizer_name)
        if not (is_plain_tensor(parameter) and parameter.is_floating_point()):
            raise UserError(
                f"{optimizer_name} takes plain, dense, real tensors, not a "
                f"{type(parameter).__name__} of {parameter.dtype} in {parameter.layout}."
            )


def sharding_group(group: Mapping[str, Any], process_group: Any, optimizer_name: str) -> Any:
    """Return the ranks that divide the work, once the optimizer has this parameter group.

    They are those over which FSDP2 has sharded the parameters, or else `process_group`, which is
    the user's argument or the result for the earlier groups. Other uses of DTensor are refused.
    """
    matrices = group_matrices(group)
    if len({is_dtensor(matrix) for matrix in matrices}) > 1:
        raise UserError(
            f"{optimizer_name} got sharded and unsharded matrices in one parameter group. Call "
            "fully_shard on the whole model too, or give the unsharded ones a group of their own."
        )
    dtensors: list[Any] = [parameter for parameter in group["params"] if is_dtensor(parameter)]
    for parameter in dtensors:
        *replicas, shards = parameter.placements
        if not shards.is_shard(0) or not all(each.is_replicate() for each in replicas):
            raise UserError(
                f"{optimizer_name} takes DTensors that are sharded along their first dimension "
                f"only, as fully_shard's are by default, and not {parameter.placements}."
            )
        if compute_device(parameter) != parameter.device:
            raise UserError(f"{optimizer_name} does not support FSDP2's CPUOffloadPolicy.")
    for mesh in dict.fromkeys(parameter.device_mesh for parameter in dtensors):
        mesh_group = mesh.get_group(mesh.ndim - 1)
        process_group = mesh_group if process_group is None else process_group
        ranks = dist.get_process_group_ranks(process_group)
        if ranks != dist.get_process_group_ranks(mesh_group):
            raise UserError(
                f"{optimizer_name}'s parameters must all be sharded over the same ranks. If you "
                "pass process_group, it must be those ranks too."
            )
    return process_group


def check_block_count(matrices: list[Tensor], block_size: int | None, optimizer_name: str) -> None:
    """Refuse a block size that gives too many blocks for a step to loop over."""
    count = sum(count_blocks(matrix, block_size) for matrix in matrices)
    if count > _MAX_BLOCKS:
        raise UserError(
            f"{optimizer_name}'s block_size={block_size} gives {count:,} blocks, and the limit is "
            f"{_MAX_BLOCKS:,}. Raise block_size."
        )


def check_foldable(matrices: Iterable[Tensor], optimizer_name: str) -> None:
    """Refuse a parameter that cannot be viewed as a matrix.

    Reshaping such a parameter would copy it, and its updates would be lost with the copy.
    """
    if any(matrix.dim() > 2 and not matrix.is_contiguous() for matrix in matrices):
        raise UserError(
            f"{optimizer_name} folds a parameter of more than two dimensions into a matrix, so the "
            "parameter must be contiguous."
        )
