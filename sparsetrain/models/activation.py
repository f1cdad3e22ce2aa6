"""Keep the activation in a model's config accurate while the model changes from SiLU to ReLU.

Pickles of patched models refer to `name_activation` in this module, so it must keep that name.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError

ACTIVATION_NAMES = {"silu": "SiLU", "relu": "ReLU", "relu2": "squared ReLU"}
"""What messages call the activations that we train, by their `hidden_act`."""

# Stock `transformers` has no activation of this name, so it cannot load a half-changed model.
_BLENDED_ACTIVATION = "sparsetrain_between_silu_and_relu"
# The config keys for the activation, of the Llama family and of OPT.
_ACTIVATION_KEYS = ("hidden_act", "activation_function")


def name_activation(config: PreTrainedConfig, silu_share: float) -> None:
    """Set the config's activation to SiLU, to ReLU, or to a marker for a blend of the two."""
    if silu_share == 1:
        activation = "silu"
    elif silu_share == 0:
        activation = "relu"
    else:
        activation = _BLENDED_ACTIVATION
    key = next(key for key in _ACTIVATION_KEYS if hasattr(config, key))
    setattr(config, key, activation)


def check_activation_not_blended(config_dict: Mapping[str, Any], model_name: str) -> None:
    """Raise `UserError` if the config is of a model in the middle of its change to ReLU."""
    if any(config_dict.get(key) == _BLENDED_ACTIVATION for key in _ACTIVATION_KEYS):
        raise UserError(
            f"{model_name} has an activation between SiLU and ReLU, which no stock model computes. "
            "Continue its training until relu_steps have passed."
        )
