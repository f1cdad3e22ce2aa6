"""Convert the TwELL authors' checkpoints to stock `transformers` configs and tensors.

The layouts here were taken from the authors' code, and not from their published files. Throughout,
`config_dict` is the contents of the checkpoint's config.json.
"""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from sparsetrain.common.errors import UserError

_STOCK_FAMILIES = {"llama_sparse_relu": "llama", "qwen2_sparse_relu": "qwen2"}
_TWELL_KEY_PREFIX = "sparsity_"
# This key has the same prefix, but compressed-tensors writes it for pruned SiLU models.
_COMPRESSED_TENSORS_KEY = "sparsity_config"
_TRAINING_STATISTICS = re.compile(r"(^|\.)(tracker|metrics_accumulator)\.")
_FFN_WEIGHT = re.compile(r"(?P<ffn>.*\.mlp\.)(?P<name>GATE|UP|DOWN|(gate|up|down)_(proj\.)?weight)")


def is_twell_config(config_dict: dict[str, Any]) -> bool:
    """Return whether a config is in the TwELL authors' format."""
    family = config_dict.get("model_type")
    if family in _STOCK_FAMILIES:
        return True
    has_twell_keys = any(
        key.startswith(_TWELL_KEY_PREFIX) and key != _COMPRESSED_TENSORS_KEY for key in config_dict
    )
    return family in _STOCK_FAMILIES.values() and has_twell_keys


def to_stock_config(config_dict: dict[str, Any]) -> PreTrainedConfig:
    """Return the config of the stock model that computes the same function as the checkpoint."""
    family = _STOCK_FAMILIES.get(config_dict["model_type"], config_dict["model_type"])
    stock_dict: dict[str, Any] = {"tie_word_embeddings": True}
    for key, value in config_dict.items():
        if not key.startswith(_TWELL_KEY_PREFIX) and key != "architectures":
            stock_dict[key] = value
    stock_dict["model_type"] = family
    stock_dict["hidden_act"] = "relu"  # The authors' configs say SiLU, but their FFNs compute ReLU.
    if intermediate_size := config_dict.get("sparsity_new_intermediate_size"):
        stock_dict["intermediate_size"] = intermediate_size
    config = AutoConfig.for_model(**stock_dict)
    if _is_gated(config_dict):
        return config

    # Without a gate, the stock model is an Arcee. Its config is made from the parsed one, so that
    # unset keys get the defaults of the original family.
    if getattr(config, "use_sliding_window", False):
        raise UserError("no stock class has both FFNs without a gate and sliding-window attention")
    arcee_dict = config.to_dict() | {"model_type": "arcee"}
    if family == "qwen2":
        arcee_dict["attention_bias"] = True
    return AutoConfig.for_model(**arcee_dict)


def to_stock_tensors(
    tensors: dict[str, Tensor], config_dict: dict[str, Any], config: PreTrainedConfig
) -> dict[str, Tensor]:
    """Return the checkpoint's tensors under the names and in the layouts of the stock model.

    Args:
        tensors: The stored tensors. The dict is emptied, so that no weight is in memory twice.
        config_dict: The stored config.
        config: The result of `to_stock_config`.
    """
    is_qwen2_as_arcee = config.model_type == "arcee" and "qwen2" in config_dict["model_type"]
    stock_tensors = {}
    for key in list(tensors):
        tensor = tensors.pop(key)
        if _TRAINING_STATISTICS.search(key):
            continue
        ffn_weight = _FFN_WEIGHT.fullmatch(key)
        if ffn_weight and tensor.dim() == 2:
            if _is_transposed(ffn_weight["name"], tensor, config_dict, config):
                tensor = tensor.T.contiguous()
            projection = ffn_weight["name"].partition("_")[0].lower()  # gate, up or down
            key = f"{ffn_weight['ffn']}{projection}_proj.weight"
            if key in stock_tensors:
                raise UserError(f"it holds {key} in two layouts")
        stock_tensors[key] = tensor
        if is_qwen2_as_arcee and key.endswith(".o_proj.weight"):
            # Qwen2 has biases on q, k and v only, but Arcee has them on all four or on none.
            bias_key = key.replace(".weight", ".bias")
            stock_tensors[bias_key] = torch.zeros(len(tensor), dtype=tensor.dtype)
    return stock_tensors


def _is_gated(config_dict: dict[str, Any]) -> bool:
    return config_dict.get("sparsity_gated_mlp") is not False


def _is_transposed(
    name: str, tensor: Tensor, config_dict: dict[str, Any], config: PreTrainedConfig
) -> bool:
    """Return whether the FFN weight `name` is stored as the transpose of `nn.Linear`'s layout."""
    if name == "up_weight":
        return not _is_gated(config_dict)
    if name != "down_proj.weight":
        return name in ("gate_weight", "down_weight", "DOWN")
    # `down_proj.weight` occurs in both layouts. Its shape tells them apart, unless it is square.
    if config.hidden_size == config.intermediate_size:
        return bool(config_dict.get("sparsity_use_hybrid_kernel"))
    return tensor.shape == (config.intermediate_size, config.hidden_size)
