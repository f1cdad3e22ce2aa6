"""The private parts of `transformers` and `accelerate` that we use.

Imports stand inside the functions, so a module that moves breaks only the feature that needs it.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

FROM_MODEL_CONFIG = "_from_model_config"
"""The key that marks a generation config as derived from config.json."""


def attention_implementation(config: Any) -> str | None:
    """Return the name of the config's attention backend, such as `sdpa`."""
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """Set the attention backend of one config. The public setter also changes its sub-configs."""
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
    """Return patterns for the parameters that stay in fp32, whatever the model's dtype."""
    return tuple(model._keep_in_fp32_modules_strict or ())


def mark_uninitialized(model: nn.Module) -> None:
    """Make `initialize_weights` visit every module again, as it does while a checkpoint loads."""
    for module in model.modules():
        module._is_hf_initialized = False  # type: ignore[assignment]


def is_rebuilt_when_quantized(module: nn.Module) -> bool:
    """Return whether `transformers` swaps this module's class when it loads a quantized model."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    return type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION


def forget_quantizer(model: Any) -> None:
    """Make a model of compressed-tensors a plain one, once its quantized layers have been swapped.

    It is then saved without a `quantization_config`, and its first forward pass expands nothing.
    """
    model.ct_decompress_hook.remove()
    for name in ("ct_decompress_hook", "hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    for module in model.modules():
        if (config := vars(module).get("config")) is not None:
            vars(config).pop("quantization_config", None)
            vars(config).pop("_is_quantized", None)


def is_expert_stack(module: nn.Module) -> bool:
    """Return whether the module holds a mixture's experts in stacked weights, one for each."""
    return hasattr(module, "is_transposed")


def has_transposed_experts(expert_stack: nn.Module) -> bool:
    """Return whether each expert's weight is stored as [inputs, outputs]."""
    return bool(expert_stack.is_transposed)


class CheckpointConversion:
    """The renamings and merges by which `from_pretrained` turns a checkpoint into a model."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._model = model
        steps = get_model_conversion_mapping(model)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]

    @staticmethod
    def sort_keys(keys: Iterable[str]) -> list[str]:
        """Sort a checkpoint's keys in the order of stacking, with expert 2 before expert 10."""
        from transformers.core_model_loading import dot_natural_key

        return sorted(keys, key=dot_natural_key)

    def rename(self, key: str, model_tensors: dict[str, Tensor]) -> tuple[str, str | None]:
        """Return the model's name for a checkpoint's key, and its converter's pattern if any."""
        from transformers.core_model_loading import rename_source_key

        prefix = self._model.base_model_prefix
        return rename_source_key(key, self._renamings, self._converters, prefix, model_tensors)

    def converter(self, pattern: str | None) -> Any:
        """Return the `WeightConverter` for a pattern from `rename`."""
        return next(each for each in self._converters if pattern in each.source_patterns)

    def revert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename and split the model's tensors, as `save_pretrained` does."""
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self._model, dict(tensors))


def optional_cached_file(source: str, file_name: str) -> str | None:
    """Return the local path of a model's file, or None if it is missing or out of reach."""
    from transformers.utils import cached_file

    return cached_file(
        source,
        file_name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def forget_warnings() -> None:
    """Let `transformers` give again the warnings that it gives only once."""
    from transformers.utils import logging

    logging.warning_once.cache_clear()


def tokenizer_config(name: str | Path) -> dict[str, Any]:
    """Return the contents of tokenizer_config.json for a folder or a Hub name."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    return get_tokenizer_config(name)


def is_offloaded(module: nn.Module) -> bool:
    """Return whether `accelerate` keeps this module's weights on the CPU or on disk."""
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))
