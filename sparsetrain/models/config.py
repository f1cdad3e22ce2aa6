"""The Hugging Face config of a model to be trained. It always names the true activation."""

import copy
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.json_files import read_json
from sparsetrain.models.settings import ModelSettings
from sparsetrain.models.thresholds import drop_thresholds

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "arcee")
_NON_GATED = "arcee"  # stock transformers' Llama without a gate
_VOCABULARY_MULTIPLE = 64  # keeps the head's product on aligned tiles


def _from_file(settings: ModelSettings) -> dict[str, Any]:
    path = user_path(settings.config or "")
    path = path / "config.json" if path.is_dir() else path
    try:
        values = read_json(path, 2**20)
    except UserError as error:
        raise UserError(f"model.config: {error}") from error
    family = values.get("model_type") if isinstance(values, dict) else None
    if family not in _FAMILIES:
        raise UserError(
            f"model.config: {path} has model_type {family!r}. We train {', '.join(_FAMILIES)}."
        )
    if family not in ("llama", _NON_GATED) and not settings.gated:
        raise UserError(
            f"model.gated=false needs a llama or {_NON_GATED} config, but {path} is {family}."
        )
    if family == _NON_GATED and settings.gated:
        raise UserError(f"{path} describes blocks without a gate. Set model.gated=false.")
    ignored = ("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config")
    return {key: value for key, value in values.items() if key not in ignored}


def model_config(
    settings: ModelSettings, vocab_size: int, end_token: int, seq_len: int
) -> PreTrainedConfig:
    """`vocab_size` and `end_token` are the tokenizer's."""
    values: dict[str, Any] = {
        "model_type": "llama",
        "hidden_size": settings.hidden_size,
        "intermediate_size": settings.intermediate_size,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads or settings.heads,
        "tie_word_embeddings": settings.tie_embeddings,
        "rope_theta": settings.rope_theta,
        "rms_norm_eps": 1e-5,
    }
    if settings.config is not None:
        values = _from_file(settings)
    activation = "silu" if settings.ffn == "silu" else "relu"
    values |= {
        "hidden_act": activation,
        "vocab_size": vocab_size + -vocab_size % _VOCABULARY_MULTIPLE,
        "bos_token_id": end_token,
        "eos_token_id": end_token,
        "pad_token_id": None,
    }
    if not settings.gated:
        values["model_type"] = _NON_GATED
    try:
        values["max_position_embeddings"] = max(seq_len, values.get("max_position_embeddings", 0))
        config = AutoConfig.for_model(**values)
    except Exception as error:  # the config classes validate with errors of their own
        raise UserError(f"These model settings do not make a model: {error}") from error
    heads, shared = config.num_attention_heads, config.num_key_value_heads
    if shared <= 0 or heads % shared:
        raise UserError(
            f"model.config: num_key_value_heads is {shared}, which does not divide the {heads} heads."
        )
    return config


def continued_config(
    settings: ModelSettings, pretrained: PreTrainedConfig, to_relu: bool, seq_len: int
) -> PreTrainedConfig:
    """Return the config that a pretrained model has at the end of its run. `to_relu` is the consent to a change."""
    name, family = settings.pretrained, pretrained.model_type
    if family not in _FAMILIES:
        raise UserError(
            f"model.pretrained: {name} has model_type {family!r}. We train {', '.join(_FAMILIES)}."
        )
    if getattr(pretrained, "quantization_config", None):
        raise UserError(
            f"model.pretrained: {name} is quantized. Name the model that it was made from."
        )
    found = "silu" if pretrained.hidden_act == "swish" else pretrained.hidden_act
    wanted = "silu" if settings.ffn == "silu" else "relu"
    if found not in ("silu", "relu"):
        raise UserError(
            f"model.pretrained: {name} computes {found}. We continue from SiLU and ReLU models."
        )
    if found == "relu" and (to_relu or wanted == "silu"):
        raise UserError(
            f"{name} computes ReLU already. Set model.ffn=sparse or relu, and sparsity.relu_steps=null."
        )
    if found != wanted and not to_relu:
        raise UserError(
            f"{name} computes SiLU, and ReLU in its place harms it until it has trained on. To change it gradually, "
            "set model.ffn=sparse and sparsity.relu_steps to a number of steps (0 swaps at once). "
            "To keep SiLU, set model.ffn=silu."
        )
    config = copy.deepcopy(pretrained)
    config.hidden_act, config.dtype = wanted, None
    drop_thresholds(config)  # they would not fit the trained weights
    config.max_position_embeddings = max(seq_len, config.max_position_embeddings)
    return config
