"""Write a run's checkpoint, or any other model, as a stock Hugging Face folder."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from sparsetrain.common.errors import UserError
from sparsetrain.models.files import as_user_error
from sparsetrain.models.save import check_destination, save_model
from sparsetrain.models.streamed import build_skeleton
from sparsetrain.runs.opening import find_checkpoint, open_model, open_tokenizer

_RELU_NAMES = {"relu": "ReLU", "relu2": "squared ReLU"}  # by `hidden_act`
# llama.cpp never reads `hidden_act`. Its graph for each `model_type` has a fixed activation.
_LLAMA_CPP_ACTIVATIONS = {
    "llama": "SiLU",
    "mistral": "SiLU",
    "mixtral": "SiLU",
    "qwen2": "SiLU",
    "qwen2_moe": "SiLU",
    "qwen3": "SiLU",
    "qwen3_moe": "SiLU",
    "arcee": "squared ReLU",
}


def export_model(source: str, out: Path, dtype: torch.dtype | None) -> str:
    """Write a model and its tokenizer to a new folder, and return a message for the user.

    Args:
        source: A run, a checkpoint, a Hugging Face folder or a Hub name.
        out: The folder, which must be new or empty.
        dtype: The dtype of the weights, or None to keep the stored one.
    """
    check_destination(out)
    checkpoint = find_checkpoint(source)
    tokenizer = open_tokenizer(source)
    # Open the checkpoint by its own path, since a run that is still training may save a later one.
    model = open_model(checkpoint.path if checkpoint else source, dtype=dtype)
    if getattr(model.config, "quantization_config", None):
        model = _dequantize(model, source)
    save_model(model, tokenizer, out)

    what = f"step {checkpoint.step:,} of {checkpoint.folder.path}" if checkpoint else source
    message = f"Wrote {what} to {out}: {_describe_model(model)}."
    if warning := llama_cpp_warning(model.config):
        message += f"\n{warning}"
    return message


def _describe_model(model: PreTrainedModel) -> str:
    details = [type(model).__name__]
    if hasattr(model.config, "hidden_act"):
        details.append(str(model.config.hidden_act))
    details.append(str(model.dtype).removeprefix("torch."))
    return ", ".join(details)


def llama_cpp_warning(config: PreTrainedConfig) -> str | None:
    """Return a warning if this is a ReLU model that llama.cpp would run with another activation."""
    ours = _RELU_NAMES.get(str(getattr(config, "hidden_act", None)))
    theirs = _LLAMA_CPP_ACTIVATIONS.get(config.model_type)
    if ours is None or theirs is None or ours == theirs:
        return None
    return (
        f"Warning: llama.cpp ignores hidden_act and would silently run this {ours} model as "
        f"{theirs}, which ruins its output. transformers runs it correctly."
    )


def _dequantize(model: PreTrainedModel, source: str) -> PreTrainedModel:
    """Return a plain model with the weights that compressed-tensors unpacked into `model`.

    `model` itself cannot be saved as a plain one, because it keeps its scales beside those weights.
    """
    config = copy.deepcopy(model.config)
    if not _is_weight_only(config.to_dict()["quantization_config"]):
        raise UserError(
            f"{source} is quantized in a way that no plain model computes. Use its folder as it is."
        )
    del config.quantization_config
    stored = model.state_dict()
    weights = {name: stored[name] for name in build_skeleton(config, model.dtype).state_dict()}
    with as_user_error(f"Cannot unpack {source}"):
        plain = type(model).from_pretrained(
            None, config=config, state_dict=weights, dtype=model.dtype
        )
    plain.generation_config = model.generation_config
    return plain


def _is_weight_only(quantization: dict[str, Any]) -> bool:
    """Return whether a `quantization_config` is of compressed-tensors, and rounds only weights."""
    groups = quantization.get("config_groups")
    if not groups or quantization.get("kv_cache_scheme") or quantization.get("transform_config"):
        return False
    return not any(
        group.get("input_activations") or group.get("output_activations")
        for group in groups.values()
    )
