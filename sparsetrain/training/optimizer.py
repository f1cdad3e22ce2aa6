"""The optimizer and its learning-rate schedule."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sparsetrain.config.schema import OptimSettings
from sparsetrain.optim import Shampoo
from sparsetrain.training.hardware import Hardware
from sparsetrain.training.zero.optimizer import ZeroShampoo


def lr_factor(settings: OptimSettings, steps: int, done: int) -> float:
    """The share of `settings.lr` for the step that follows `done` others, in a run of `steps`."""
    if done < settings.warmup_steps:
        return (done + 1) / settings.warmup_steps
    start = settings.warmup_steps
    if settings.schedule == "wsd":
        start = max(start, steps - round(steps * settings.decay_fraction))
    share = min(max((done + 1 - start) / max(steps - start, 1), 0.0), 1.0)
    height = 1 - share if settings.schedule == "wsd" else (1 + math.cos(math.pi * share)) / 2
    return settings.final_lr_fraction + (1 - settings.final_lr_fraction) * height


def changeable_options(settings: OptimSettings, hardware: Hardware) -> dict[str, Any]:
    """Those that a run takes from its present config, and not from its checkpoint."""
    if settings.name == "shampoo":
        return {"root_every": settings.root_every, "low_precision": hardware.precision == "bf16"}
    return {"fused": hardware.fused_optimizer or None}


def build_optimizer(
    model: nn.Module, settings: OptimSettings, hardware: Hardware
) -> torch.optim.Optimizer:
    """Matrices decay; norms and biases do not."""
    (first, second), options = settings.betas, changeable_options(settings, hardware)
    if settings.name == "shampoo":
        options |= {"block_size": settings.block_size, "damping": settings.damping}
        options["process_group"] = None if hardware.strategy == "single" else dist.group.WORLD
        kind = ZeroShampoo if hardware.zero_stage else Shampoo
        return kind(
            model, settings.lr, (first, second), settings.eps, settings.weight_decay, **options
        )
    groups = [
        {
            "params": [p for p in model.parameters() if p.dim() >= 2],
            "weight_decay": settings.weight_decay,
        },
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, settings.lr, (first, second), settings.eps, **options)
