"""Keep the activation in a model's config accurate while the model changes to ReLU.

Pickles of patched models refer to `name_activation` in this module, so it must keep that name.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError

ACTIVATION_NAMES = {
    "relu": "ReLU",
    "relu2": "squared ReLU",
    "silu": "SiLU",
    "gelu": "GELU",
    "gelu_pytorch_tanh": "GELU",
}
"""What messages call the activations that we train, by their `hidden_act`."""

STARTED_FROM_KEY = "sparsetrain_started_from"
"""The key under which a run's config names the activation that it changes from, unless SiLU."""

# Other names that `transformers` has for the same functions.
_SYNONYMS = {
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "gelu_accurate": "gelu_pytorch_tanh",
    "gelu_python_tanh": "gelu_pytorch_tanh",
}
# Stock `transformers` has no activation of this name, so it cannot load a half-changed model.
_BLENDED_ACTIVATION = "sparsetrain_between_silu_and_relu"
# A config that has this key keeps the others for layers that are not FFNs.
_FFN_ONLY_KEY = "mlp_hidden_act"
# Gemma's configs often have both of the first two, and the key that counts depends on the version.
_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "activation")


def canonical_activation(name: str | None) -> str | None:
    """Return the name under which `ACTIVATION_NAMES` would list an activation of `transformers`."""
    return _SYNONYMS.get(name or "", name)


def activation_keys(config: PreTrainedConfig) -> list[str]:
    """Return the keys in which a config names its FFNs' activation."""
    candidates = (_FFN_ONLY_KEY,) if hasattr(config, _FFN_ONLY_KEY) else _ACTIVATION_KEYS
    keys = [key for key in candidates if isinstance(getattr(config, key, None), str)]
    # A model reads only what its config's class declares. Other keys came with an old file, and are
    # kept in step for the older programs that read them.
    parameters = inspect.signature(type(config)).parameters
    declared = [key for key in keys if hasattr(type(config), key) or key in parameters]
    return declared and declared + [key for key in keys if key not in declared]


def config_activation(config: PreTrainedConfig) -> str | None:
    """Return the activation that a config names for its FFNs, if it names one."""
    return next((getattr(config, key) for key in activation_keys(config)), None)


def set_activation(config: PreTrainedConfig, activation: str) -> None:
    """Make a config name this activation for its FFNs."""
    for key in activation_keys(config):
        setattr(config, key, activation)


def starting_activation(config: PreTrainedConfig) -> str:
    """Return the activation from which the run with this config changes to ReLU."""
    return getattr(config, STARTED_FROM_KEY, "silu")


def drop_start(config: PreTrainedConfig) -> None:
    """Remove the record of the activation that a run started from, if the config has one."""
    vars(config).pop(STARTED_FROM_KEY, None)


def name_activation(config: PreTrainedConfig, silu_share: float, old: str = "silu") -> None:
    """Set the config's activation to `old`, to ReLU, or to a marker for a blend of the two."""
    set_activation(config, {1.0: old, 0.0: "relu"}.get(silu_share, _BLENDED_ACTIVATION))


def check_activation_not_blended(config_dict: Mapping[str, Any], model_name: str) -> None:
    """Raise `UserError` if the config is of a model in the middle of its change to ReLU."""
    keys = (_FFN_ONLY_KEY, *_ACTIVATION_KEYS)
    if any(config_dict.get(key) == _BLENDED_ACTIVATION for key in keys):
        raise UserError(
            f"{model_name} has an activation between SiLU or GELU and ReLU, which no stock model "
            "computes. Continue its training until relu_steps have passed."
        )
