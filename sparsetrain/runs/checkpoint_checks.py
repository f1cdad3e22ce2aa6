"""What a checkpoint must have in common with the run whose folder it lies in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.models.streamed import skeleton

RUN_KEY = "run_id"
_TO_CONTINUE = ("global_step", "optimizer_states", "loops", "random")


def _weights_differ(stored: Mapping[str, Any], architecture: PreTrainedConfig) -> str | None:
    """A tied weight need only be there under its first name."""
    model = skeleton(architecture, torch.float32)
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    found = {
        name.removeprefix("model."): tuple(getattr(tensor, "shape", ()))
        for name, tensor in stored.items()
    }
    for name, shape in found.items():
        if name not in wanted:
            return f"the model has no {name}"
        if shape != wanted[name]:
            return f"{name} has shape {shape}, not {wanted[name]}"
    return next(
        (f"it lacks {name}" for name, _ in model.named_parameters() if name not in found), None
    )


def check_belongs(
    checkpoint: Mapping[str, Any], path: Path, run_id: str, architecture: PreTrainedConfig
) -> None:
    """Only shapes are read. A checkpoint that names no run is judged by them alone."""
    if checkpoint.get(RUN_KEY, run_id) != run_id:
        raise UserError(
            f"{path} comes from another run. Move it back. model.pretrained starts a run from another."
        )
    if difference := _weights_differ(checkpoint["state_dict"], architecture):
        raise UserError(f"{path} does not fit its run's model: {difference}.")


def check_continues(checkpoint: Mapping[str, Any], path: Path, step: int, optimizer: str) -> None:
    if lacking := [key for key in _TO_CONTINUE if key not in checkpoint]:
        raise UserError(
            f"{path} lacks {lacking[0]}. It can be exported, but the run cannot continue from it."
        )
    if checkpoint["global_step"] != step:
        raise UserError(
            f"{path} holds step {checkpoint['global_step']}. Give it its old name back."
        )
    if ("shampoo" in checkpoint["optimizer_states"][0]) != (optimizer == "shampoo"):
        raise UserError(f"{path} comes from another run: its optimizer is not {optimizer}.")
