"""Keep a config's activation true while a model changes from SiLU to ReLU."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError

CHANGING = "sparsetrain_between_silu_and_relu"  # no activation of stock transformers, which thus cannot load it
_KEYS = ("hidden_act", "activation_function")


def name_activation(config: PreTrainedConfig, silu_share: float) -> None:
    key = next(key for key in _KEYS if hasattr(config, key))
    setattr(config, key, "silu" if silu_share == 1 else "relu" if silu_share == 0 else CHANGING)


def refuse_changing(values: Mapping[str, Any], what: str) -> None:
    """`values` are a config's. `what` starts the message."""
    if any(values.get(key) == CHANGING for key in _KEYS):
        raise UserError(
            f"{what} is caught between SiLU and ReLU, which no stock model computes. "
            "Continue its training until relu_steps have passed."
        )
