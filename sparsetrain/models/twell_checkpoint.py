"""Read the TwELL authors' checkpoints as stock models. The layouts come from their code, not from published files."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from sparsetrain.common.errors import UserError

_TYPES = {"llama_sparse_relu": "llama", "qwen2_sparse_relu": "qwen2"}
_PREFIX = "sparsity_"
_NOT_THEIRS = "sparsity_config"  # compressed-tensors writes it for pruned SiLU models
_BOOKKEEPING = re.compile(r"(^|\.)(tracker|metrics_accumulator)\.")
_FFN_TENSOR = re.compile(
    r"(?P<block>.*\.mlp\.)(?P<name>GATE|UP|DOWN|(gate|up|down)_(proj\.)?weight)"
)


def is_twell(values: dict[str, Any]) -> bool:
    """`values` are those of config.json."""
    family = values.get("model_type")
    marked = any(key.startswith(_PREFIX) and key != _NOT_THEIRS for key in values)
    return family in _TYPES or (family in _TYPES.values() and marked)


def _is_gated(values: dict[str, Any]) -> bool:
    return values.get("sparsity_gated_mlp") is not False


def stock_config(values: dict[str, Any]) -> PreTrainedConfig:
    """Their `hidden_act` says SiLU, but their blocks compute ReLU."""
    family = _TYPES.get(values["model_type"], values["model_type"])
    stock = {
        key: value
        for key, value in values.items()
        if not key.startswith(_PREFIX) and key != "architectures"
    }
    stock = {"tie_word_embeddings": True} | stock | {"model_type": family, "hidden_act": "relu"}
    if width := values.get("sparsity_new_intermediate_size"):
        stock["intermediate_size"] = width
    config = AutoConfig.for_model(**stock)
    if _is_gated(values):
        return config
    if getattr(config, "use_sliding_window", False):
        raise UserError(
            "no stock class has both blocks without a gate and sliding-window attention"
        )
    stock = config.to_dict() | {"model_type": "arcee"}  # with the first family's defaults filled in
    if family == "qwen2":
        stock["attention_bias"] = True
    return AutoConfig.for_model(**stock)


def _is_transposed(
    name: str, tensor: Tensor, values: dict[str, Any], config: PreTrainedConfig
) -> bool:
    if name == "up_weight":
        return not _is_gated(values)
    if name != "down_proj.weight":
        return name in ("gate_weight", "down_weight", "DOWN")
    if config.hidden_size == config.intermediate_size:  # only the config can tell
        return bool(values.get("sparsity_use_hybrid_kernel"))
    return tensor.shape == (config.intermediate_size, config.hidden_size)


def stock_tensors(
    tensors: dict[str, Tensor], values: dict[str, Any], config: PreTrainedConfig
) -> dict[str, Tensor]:
    """Rename and transpose. `tensors` is emptied on the way, so that no weight is held twice."""
    stock = {}
    for key in list(tensors):
        tensor = tensors.pop(key)
        if _BOOKKEEPING.search(key):
            continue
        if (found := _FFN_TENSOR.fullmatch(key)) and tensor.dim() == 2:
            if _is_transposed(found["name"], tensor, values, config):
                tensor = tensor.T.contiguous()
            key = f"{found['block']}{found['name'].partition('_')[0].lower()}_proj.weight"
            if key in stock:
                raise UserError(f"it holds {key} in two layouts")
        stock[key] = tensor
        if (
            key.endswith(".o_proj.weight")
            and config.model_type == "arcee"
            and "qwen2" in values["model_type"]
        ):
            # Qwen2 has no bias here, and Arcee has one wherever its other projections do.
            stock[key.replace(".weight", ".bias")] = torch.zeros(len(tensor), dtype=tensor.dtype)
    return stock
