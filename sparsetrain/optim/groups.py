"""Which parameters Shampoo preconditions, and which it refuses."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from sparsetrain.common.errors import UserError
from sparsetrain.ops.dtypes import is_plain
from sparsetrain.optim.blocks import check_count, is_matrix
from sparsetrain.optim.settings import check_settings

_MARKS_OF_SHARDING = ("ds_id", "_hp_mapping", "_is_flat_param", "_fsdp_flattened")
SHARDED = (
    "Shampoo needs whole matrices, but its parameters are sharded or flattened, as by ZeRO, FSDP or DTensor. "
    "Use DDP with process_group=, or `sparsetrain train` with optim.name=shampoo, which follows ZeRO's shards."
)


def model_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Matrices; embeddings and a `transformers` model's head, which get AdamW; and vectors, which do not decay."""
    heads = [
        part.get_output_embeddings()  # type: ignore[operator]
        for part in model.modules()
        if hasattr(part, "get_output_embeddings")
    ]
    tables = [part for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    plain = {p for part in (*tables, *heads) if part is not None for p in part.parameters()}
    plain |= {p for p in model.parameters() if not is_matrix(p)}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p not in plain]},
        {
            "params": [p for p in model.parameters() if p in plain and p.dim() >= 2],
            "precondition": False,
        },
        {
            "params": [p for p in model.parameters() if p.dim() < 2],
            "precondition": False,
            "weight_decay": 0.0,
        },
    ]
    return [group for group in groups if group["params"]]


def matrices_of(group: Mapping[str, Any]) -> list[Tensor]:
    return [p for p in group["params"] if group["precondition"] and is_matrix(p)]


def check_group(group: Mapping[str, Any]) -> None:
    check_settings(SimpleNamespace(**group), "Shampoo")
    for parameter in group["params"]:
        if any(hasattr(parameter, mark) for mark in (*_MARKS_OF_SHARDING, "device_mesh")):
            raise UserError(SHARDED)
        if not (is_plain(parameter) and parameter.is_floating_point()):
            kind = f"{type(parameter).__name__} of {parameter.dtype} in {parameter.layout}"
            raise UserError(f"Shampoo takes plain, dense, real tensors, not a {kind}.")
    check_count(matrices_of(group), group["block_size"])
    check_folding(matrices_of(group))


def check_folding(matrices: Iterable[Tensor]) -> None:
    """Folding any other would copy it, and its updates would be lost with the copy."""
    if any(p.dim() > 2 and not p.is_contiguous() for p in matrices):
        raise UserError(
            "Shampoo folds a parameter of more than two dimensions into a matrix, so it must be contiguous."
        )
