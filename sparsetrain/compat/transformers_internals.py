"""The private parts of `transformers` and `accelerate` that we use.

Imports stand inside the functions, so that a module that moves breaks only the feature that needs it.
"""

from pathlib import Path
from typing import Any

from torch import nn

FROM_MODEL_CONFIG = "_from_model_config"
"""The key that marks a generation config as derived from config.json."""


def attention_implementation(config: Any) -> str | None:
    """Return the name of the attention backend that a model with this config calls, such as `sdpa`."""
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """Set it on this config alone. The public setter also changes sub-configs, which a shallow copy shares."""
    config._attn_implementation_internal = name


def supports_attention_backends(model: Any) -> bool:
    """Return whether the model takes its attention function from `AttentionInterface`."""
    return bool(model._supports_attention_backend)


def has_recurrent_state(model: Any) -> bool:
    """Return whether the model says that its cache holds more than keys and values.

    Version 5.17 has this flag and 5.27 does not, so callers check the cache's layer types too.
    """
    return bool(getattr(model, "_is_stateful", False))


def fp32_parameter_patterns(model: Any) -> tuple[str, ...]:
    """Return regular expressions for the parameters that stay in fp32 whatever the model's dtype."""
    return tuple(model._keep_in_fp32_modules_strict or ())


def mark_uninitialized(model: nn.Module) -> None:
    """Make `initialize_weights` visit every module again, as it does while a checkpoint loads."""
    for module in model.modules():
        module._is_hf_initialized = False  # type: ignore[assignment]


def is_rebuilt_when_quantized(module: nn.Module) -> bool:
    """Return whether `transformers` replaces this module with another class when it loads a quantized model."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    return type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION


def weight_conversions(model: Any) -> list[Any]:
    """Return the renamings and merges that `from_pretrained` applies to a checkpoint's tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def tokenizer_config(name: str | Path) -> dict[str, Any]:
    """Return the contents of tokenizer_config.json for a folder or a Hub name."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    return get_tokenizer_config(name)


def is_offloaded(module: nn.Module) -> bool:
    """Return whether `accelerate` keeps this module's weights on the CPU or on disk between calls."""
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))
