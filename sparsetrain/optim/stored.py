"""The stored form of Shampoo's state: its version, and what must hold before it is loaded."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format, stamp
from sparsetrain.optim.blocks import Block
from sparsetrain.optim.preconditioner import state_shapes

_FORMAT, _VERSION = "shampoo", 1


def stamped(counts: Mapping[str, int]) -> dict[str, Any]:
    """What a `state_dict` holds beside torch's own two keys."""
    return {"shampoo": stamp(_FORMAT, _VERSION) | dict(counts)}


def read_counts(stored: Mapping[str, Any]) -> dict[str, int]:
    check_format(stored.get("shampoo"), _FORMAT, _VERSION, "The optimizer's state")
    return {
        name: count
        for name, count in stored["shampoo"].items()
        if name not in ("format", "version")
    }


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def check_blocks(stored: Mapping[str, Any], blocks: list[Block], index: int) -> None:
    for block in blocks:
        if _shapes(stored.get("blocks", {}).get(block.name, {})) != state_shapes(*block.shape):
            raise UserError(
                f"The optimizer's state lacks block {block.name} of parameter {index}. It is another model's, or one "
                "rank's share; for all ranks' blocks, call consolidate_state_dict() before state_dict()."
            )


def check_moments(stored: Mapping[str, Any], parameter: Tensor, index: int) -> None:
    if _shapes(stored) != {"step": (), "exp_avg": parameter.shape, "exp_avg_sq": parameter.shape}:
        raise UserError(
            f"The optimizer's state does not fit parameter {index}, of shape {tuple(parameter.shape)}."
        )
