"""Build the model that a run trains: first its Hugging Face config, and then the model itself.

The config always names the activation that the trained model really computes, so that stock
`transformers` can run the result.
"""

import contextlib
import copy
from typing import Any, NamedTuple

import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sparsetrain.common.arithmetic import round_up
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.json_files import read_json
from sparsetrain.models.activation import (
    ACTIVATION_NAMES,
    STARTED_FROM_KEY,
    canonical_activation,
    config_activation,
    drop_start,
    set_activation,
)
from sparsetrain.models.as_silu import MARK_KEY, drop_mark
from sparsetrain.models.deferred_weights import DeferredWeights
from sparsetrain.models.families import LEARNED_POSITION_FAMILIES, check_family, decoder_layers
from sparsetrain.models.ffn_probe import layer_features
from sparsetrain.models.ffn_sites import find_ffns
from sparsetrain.models.padding import Padding
from sparsetrain.models.quantized import QUANTIZED_KEY, is_quantized
from sparsetrain.models.settings import ModelSettings
from sparsetrain.models.thresholds import THRESHOLDS_KEY, drop_thresholds
from sparsetrain.ops.ffn.dense import SMOOTH_ACTIVATIONS

# Arcee is the stock model that equals a Llama without a gate projection.
_NON_GATED_FAMILY = "arcee"
# Qwen3 is the stock model that equals a Llama with QK-norm.
_QK_NORM_FAMILY = "qwen3"
# The vocabulary is padded to a multiple of this, so that the LM head's GEMM has aligned tiles.
_VOCABULARY_MULTIPLE = 64
_MAX_CONFIG_CHARACTERS = 2**20
# These keys of a config file describe a stored model's code and weights, not its architecture.
_IGNORED_CONFIG_KEYS = (
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "quantization_config",
    THRESHOLDS_KEY,
    MARK_KEY,
    QUANTIZED_KEY,
    STARTED_FROM_KEY,
)

# This registers SDPA under a name for which `transformers` has no mask builder. The stock builder
# causes a host sync in every forward pass, only to find that packed, unpadded sequences need no
# mask.
_CAUSAL_SDPA = "sparsetrain_causal"
AttentionInterface.register(_CAUSAL_SDPA, sdpa_attention_forward)


def config_from_settings(
    settings: ModelSettings, vocab_size: int, eos_token_id: int, seq_len: int
) -> PreTrainedConfig:
    """Return the config of a model that is trained from scratch.

    Args:
        settings: The `model` section of the run's config.
        vocab_size: The number of tokens in the tokenizer.
        eos_token_id: The id of the tokenizer's EOS token, which also serves as BOS.
        seq_len: The length of the training sequences.
    """
    if settings.config is None:
        config_dict: dict[str, Any] = {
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
        if settings.qk_norm:
            config_dict["model_type"] = _QK_NORM_FAMILY
            config_dict["head_dim"] = settings.hidden_size // settings.heads
    else:
        config_dict = _read_config_file(settings.config)
    config_dict |= {
        "vocab_size": round_up(vocab_size, _VOCABULARY_MULTIPLE),
        "bos_token_id": eos_token_id,
        "eos_token_id": eos_token_id,
        "pad_token_id": None,
    }
    if not settings.gated and config_dict["model_type"] == "llama":
        config_dict["model_type"] = _NON_GATED_FAMILY

    try:
        key = "n_positions" if "n_positions" in config_dict else "max_position_embeddings"
        config_dict[key] = max(seq_len, config_dict.get(key, 0))
        config = AutoConfig.for_model(**config_dict)
    except Exception as error:  # The config classes raise validation errors of their own.
        raise UserError(f"These model settings do not make a model: {error}") from error
    set_activation(config, _activation_name(settings))

    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    if kv_heads is None or kv_heads <= 0 or heads % kv_heads:
        raise UserError(
            f"model.config: num_key_value_heads is {kv_heads}, "
            f"which does not divide the {heads} heads."
        )
    if not settings.gated and ffn_shape(config).gated:
        raise UserError(
            f"model.gated=false needs a llama config, or one whose FFNs have no gate, "
            f"but {settings.config} is {config.model_type}."
        )
    return config


def config_from_pretrained(
    settings: ModelSettings, pretrained: PreTrainedConfig, to_relu: bool, seq_len: int
) -> PreTrainedConfig:
    """Return the config that a pretrained model will have at the end of its run.

    Args:
        settings: The `model` section of the run's config.
        pretrained: The config of the model that `settings.pretrained` names. It is not changed.
        to_relu: Whether the user has asked for a change from SiLU or GELU to ReLU.
        seq_len: The length of the training sequences.
    """
    name = settings.pretrained
    check_family(pretrained.model_type, f"model.pretrained: {name}")
    if is_quantized(pretrained):
        raise UserError(
            f"model.pretrained: {name} is quantized. Name the model that it was made from."
        )

    positions = pretrained.max_position_embeddings
    if pretrained.model_type in LEARNED_POSITION_FAMILIES and seq_len > positions:
        raise UserError(
            f"model.pretrained: {name} has embeddings for {positions} positions, "
            f"but data.seq_len is {seq_len}."
        )

    config = copy.deepcopy(pretrained)
    old = str(canonical_activation(config_activation(pretrained)))
    new = _final_activation(settings, old, to_relu)
    if new != old or old == "silu":
        set_activation(config, new)
    drop_start(config)
    if new != old and old != "silu":
        setattr(config, STARTED_FROM_KEY, old)
    config.dtype = None
    drop_thresholds(config)  # They were calibrated for the old weights.
    drop_mark(config)  # Loading undoes the rescaling.
    config.max_position_embeddings = max(seq_len, positions)
    return config


def _final_activation(settings: ModelSettings, old: str, to_relu: bool) -> str:
    """Return the activation that a pretrained model ends with, or refuse the change to it."""
    name = settings.pretrained
    if old not in ACTIVATION_NAMES:
        raise UserError(
            f"model.pretrained: {name} computes {old}, "
            "but training can continue only from SiLU, GELU, ReLU and squared ReLU."
        )
    if settings.activation == "relu2" and old != "relu2":
        raise UserError(
            f"{name} computes {ACTIVATION_NAMES[old]}, which cannot be changed to squared ReLU. "
            "Leave out model.activation=relu2."
        )
    if old not in SMOOTH_ACTIVATIONS:
        if to_relu or settings.ffn == "silu":
            raise UserError(
                f"{name} computes {ACTIVATION_NAMES[old]} already. "
                "Set model.ffn=sparse or relu, and sparsity.relu_steps=null."
            )
        return old
    if settings.ffn == "silu":
        return old
    if not to_relu:
        raise UserError(
            f"{name} computes {ACTIVATION_NAMES[old]}, and ReLU in its place harms the model until "
            "it has been trained further. To change it gradually, set model.ffn=sparse and "
            "sparsity.relu_steps to a number of steps (0 swaps at once). "
            f"To keep {ACTIVATION_NAMES[old]}, set model.ffn=silu."
        )
    return "relu"


def _activation_name(settings: ModelSettings) -> str:
    return "silu" if settings.ffn == "silu" else settings.activation


def _read_config_file(file_or_folder: str) -> dict[str, Any]:
    """Return the architecture's keys from the config.json that `model.config` names."""
    path = user_path(file_or_folder)
    if path.is_dir():
        path = path / "config.json"
    try:
        config_dict = read_json(path, _MAX_CONFIG_CHARACTERS)
    except UserError as error:
        raise UserError(f"model.config: {error}") from error

    family = config_dict.get("model_type") if isinstance(config_dict, dict) else None
    check_family(family, f"model.config: {path}")
    return {key: value for key, value in config_dict.items() if key not in _IGNORED_CONFIG_KEYS}


def build_model(
    config: PreTrainedConfig,
    sparse: bool,
    device: torch.device,
    deferred: DeferredWeights | None = None,
) -> PreTrainedModel:
    """Return a randomly initialized fp32 model for batches without padding.

    Args:
        config: The architecture. It is not changed.
        sparse: Whether the FFNs are `SparseFFN`s. A seed gives the same weights either way.
        device: The device on which the weights are created.
        deferred: If it is given, it produces the matrices later, with the same values.
    """
    # A sliding window needs the mask that only the stock SDPA backend builds.
    attention = "sdpa" if getattr(config, "sliding_window", None) else _CAUSAL_SDPA
    if config.model_type == "gemma2":
        attention = "eager"  # SDPA cannot cap the attention scores.
    with device, contextlib.nullcontext() if deferred is None else deferred.recording():
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
        )
    if sparse:
        for site in find_ffns(model):
            if site.reason is not None:
                raise UserError(f"The model's {site.name} cannot become sparse: {site.reason}.")
            site.replace(Padding.unknown())
    return model


class FfnShape(NamedTuple):
    """The number of neurons in each of a model's FFNs, and whether they have a gate."""

    neurons: int
    gated: bool


def head_size(config: PreTrainedConfig) -> int:
    """Return the features of one attention head."""
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def attention_widths(config: PreTrainedConfig) -> tuple[int, int]:
    """Return the features of a token's queries, and those of its keys or its values."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return head_size(config) * heads, head_size(config) * kv_heads


def has_qk_norm(config: PreTrainedConfig) -> bool:
    """Return whether this config's model normalizes its queries and keys."""
    model = build_model(config, sparse=False, device=torch.device("meta"))
    return any(name.endswith((".q_norm", ".q_layernorm")) for name, _ in model.named_modules())


def ffn_shape(config: PreTrainedConfig) -> FfnShape:
    """Return the shape of the FFNs of this config's model, which families name in several ways."""
    try:
        layer = decoder_layers(build_model(config, sparse=False, device=torch.device("meta")))[0]
    except Exception as error:  # The model classes check some settings too.
        raise UserError(f"These model settings do not make a model: {error}") from error
    # OPT's FFN has no module of its own. In every family, the down projection is created last.
    children = getattr(layer, "mlp", layer).children()
    *inputs, (neurons, _) = filter(None, map(layer_features, children))
    return FfnShape(neurons, gated=sum(outputs for _, outputs in inputs) > neurons)


def count_parameters(config: PreTrainedConfig) -> int:
    """Return the number of parameters in the model of this config, without allocating them."""
    model = build_model(config, sparse=False, device=torch.device("meta"))
    return sum(parameter.numel() for parameter in model.parameters())
