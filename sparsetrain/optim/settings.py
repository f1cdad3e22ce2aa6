"""The `optim` section of a config, and the ranges of the optimizers' hyperparameters.

The optimizers check their parameter groups with the same functions. This module does not import
torch.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from sparsetrain.common.errors import one_of, require
from sparsetrain.optim.registry import OPTIMIZERS


@dataclass(kw_only=True)
class OptimSettings:
    """The optimizer and its learning-rate schedule. docs/reference/config.md explains each key."""

    name: str = "adamw"
    lr: float = 1e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.1

    schedule: str = "cosine"
    warmup_steps: int = 100
    rewarmup_steps: int = 0
    decay_fraction: float = 0.2
    final_lr_fraction: float = 0.1

    # Only Muon and NorMuon read this key.
    momentum: float = 0.95

    # Only Shampoo reads these keys.
    block_size: int = 1024
    root_every: int = 25
    damping: float = 1e-6

    def check(self) -> None:
        """Raise a `UserError` for the first key that is out of range."""
        require(
            self,
            "optim",
            name=one_of(self.name, tuple(OPTIMIZERS)),
            schedule=one_of(self.schedule, ("cosine", "wsd", "cooldown")),
            warmup_steps=(self.warmup_steps >= 0, "zero or more"),
            rewarmup_steps=(self.rewarmup_steps >= 0, "zero or more"),
            decay_fraction=(0 <= self.decay_fraction <= 1, "from 0 to 1"),
            final_lr_fraction=(0 <= self.final_lr_fraction <= 1, "from 0 to 1"),
        )
        check_adamw_options(self, "optim")
        check_muon_options(self, "optim")
        check_shampoo_options(self, "optim")


def check_adamw_options(options: Any, prefix: str) -> None:
    """Check `lr`, `betas`, `eps` and `weight_decay`, which every optimizer takes.

    Args:
        options: An object that has these values as attributes.
        prefix: What an error message puts before the option's name, such as `optim`.
    """
    valid_betas = len(options.betas) == 2 and all(0 <= beta < 1 for beta in options.betas)
    require(
        options,
        prefix,
        lr=(0 <= options.lr < math.inf, "zero or more"),
        betas=(valid_betas, "two numbers in [0, 1)"),
        eps=(0 < options.eps < math.inf, "positive"),
        weight_decay=(0 <= options.weight_decay < math.inf, "zero or more"),
    )


def check_muon_options(options: Any, prefix: str) -> None:
    """Check `momentum`, with `check_adamw_options`'s arguments."""
    require(options, prefix, momentum=(0 <= options.momentum < 1, "in [0, 1)"))


def check_shampoo_options(options: Any, prefix: str) -> None:
    """Check `block_size`, `root_every` and `damping`, with `check_adamw_options`'s arguments."""
    require(
        options,
        prefix,
        block_size=(_is_int_at_least(options.block_size, 2), "a whole number, 2 or more"),
        root_every=(_is_int_at_least(options.root_every, 1), "a positive whole number"),
        damping=(1e-12 <= options.damping <= 1, "from 1e-12 to 1"),
    )


def _is_int_at_least(value: object, minimum: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= minimum
