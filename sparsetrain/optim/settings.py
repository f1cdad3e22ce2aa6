"""The defaults and ranges of an optimizer's settings, for `Shampoo` and for a config alike."""

import math
from typing import Any

from sparsetrain.common.errors import require

BLOCK_SIZE, ROOT_EVERY, DAMPING = 1024, 25, 1e-6


def check_settings(settings: Any, prefix: str) -> None:
    def whole(value: object) -> bool:
        return isinstance(value, int) and not isinstance(value, bool)

    require(
        settings,
        prefix,
        lr=(0 <= settings.lr < math.inf, "zero or more"),
        betas=(
            len(settings.betas) == 2 and all(0 <= beta < 1 for beta in settings.betas),
            "two numbers in [0, 1)",
        ),
        eps=(0 < settings.eps < math.inf, "positive"),
        weight_decay=(0 <= settings.weight_decay < math.inf, "zero or more"),
        block_size=(
            whole(settings.block_size) and settings.block_size >= 2,
            "a whole number, 2 or more",
        ),
        root_every=(
            whole(settings.root_every) and settings.root_every > 0,
            "a positive whole number",
        ),
        damping=(1e-12 <= settings.damping <= 1, "from 1e-12 to 1"),
    )
