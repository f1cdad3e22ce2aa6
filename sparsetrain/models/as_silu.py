"""Turn a ReLU model into a stock SiLU model that computes the same function, and back.

silu(βg) / β differs from relu(g) by at most 0.28 / β. So the gate projection is multiplied by β,
and the up and down projections are divided by β between them. All factors are powers of two, which
change no mantissa. They are stored in the config as a mark, by which our own commands know that the
model is a ReLU model.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedConfig
from transformers.activations import ACT2FN

from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format, format_header
from sparsetrain.models.thresholds import calibrated_sparsity, read_thresholds, store_thresholds

MARK_KEY = "sparsetrain_as_silu"
"""The key of the mark in config.json."""

GATED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""The `model_type`s whose FFN is down(act(gate(x)) * up(x)) after an RMSNorm, and no more."""

_FORMAT = "as-silu-mark"
_VERSION = 1
_MARK_NAME = f"{MARK_KEY} in the model's config.json"
# A larger factor gains little, and brings the up and down weights nearer to fp16's subnormals.
_MAX_GATE_FACTOR = 256
_FP16_MAX = torch.finfo(torch.float16).max


class FfnScale(NamedTuple):
    """The factors of one FFN. The up projection is divided by `gate / hidden`."""

    gate: int
    """β, by which the gate projection is multiplied."""
    hidden: int
    """The factor by which the hidden activations grow, and the down projection is divided."""


def read_scales(config: PreTrainedConfig) -> list[FfnScale]:
    """Return each layer's factors from the config's mark. The list is empty if it has no mark."""
    mark = getattr(config, MARK_KEY, None)
    if mark is None:
        return []
    check_format(mark, _FORMAT, _VERSION, _MARK_NAME)
    if config.model_type not in GATED_FAMILIES:
        raise UserError(f"{_MARK_NAME} does not fit a model of type {config.model_type!r}.")
    allowed = [2**exponent for exponent in range(16)]
    for field in FfnScale._fields:
        factors = mark.get(field)
        if (
            not isinstance(factors, list)
            or len(factors) != config.num_hidden_layers
            or not all(factor in allowed for factor in factors)
        ):
            raise UserError(
                f"{_MARK_NAME} is damaged: {field} must hold a power of two for each of the "
                f"{config.num_hidden_layers} layers."
            )
    return [FfnScale(*pair) for pair in zip(mark["gate"], mark["hidden"], strict=True)]


def name_relu_if_marked(config: PreTrainedConfig) -> None:
    """Make a marked config build ReLU FFNs, in which the factors cancel exactly."""
    if read_scales(config):
        config.hidden_act = "relu"


def name_silu_if_marked(config: PreTrainedConfig) -> None:
    """Give a marked config the activation that it is stored with, for other programs."""
    if read_scales(config):
        config.hidden_act = "silu"


def drop_mark(config: PreTrainedConfig) -> None:
    """Remove the config's mark, if it has one."""
    vars(config).pop(MARK_KEY, None)


def restore_relu_weights(model: Any) -> None:
    """Undo the rescaling of a marked model that was loaded as ReLU, so that it can be trained.

    A quantized model keeps its mark, since its quantization scales belong to the rescaled weights.
    """
    scales = read_scales(model.config)
    if scales and not getattr(model.config, "quantization_config", None):
        _rescale(model, scales, power=-1)
        drop_mark(model.config)


def to_silu(model: Any) -> Any:
    """Return the marked SiLU model for a ReLU model, which must not be used afterwards.

    `model` is of one of `GATED_FAMILIES`, or an Arcee, which becomes a Llama.
    """
    if model.config.model_type == "arcee":
        model = _add_constant_up_projections(model)
    scales = [_choose_scale(layer) for layer in model.model.layers]
    _rescale(model, scales, power=1)
    for layer in model.model.layers:
        layer.mlp.act_fn = ACT2FN["silu"]
    factors = {
        "gate": [scale.gate for scale in scales],
        "hidden": [scale.hidden for scale in scales],
    }
    setattr(model.config, MARK_KEY, format_header(_FORMAT, _VERSION) | factors)
    name_silu_if_marked(model.config)
    return model


def _output_bounds(linear: nn.Linear, norm_weight: Tensor) -> Tensor:
    """Return the largest magnitude that each output can have on any input, after an RMSNorm.

    Before its weight is applied, the norm's output has a length of at most √width.
    """
    rows = linear.weight.detach().float() * norm_weight.detach().float()
    bounds = rows.norm(dim=1) * math.sqrt(linear.in_features)
    return bounds if linear.bias is None else bounds + linear.bias.detach().float().abs()


def _largest_factor(bound: Tensor, limit: int) -> int:
    """Return the largest power of two up to `limit` that keeps `bound` within fp16, or else 1."""
    factor = limit
    while factor > 1 and not factor * bound <= _FP16_MAX:
        factor //= 2
    return factor


def _choose_scale(layer: Any) -> FfnScale:
    """Return factors under which no input can overflow fp16, unless it did so in the ReLU model."""
    norm_weight = layer.post_attention_layernorm.weight
    gate_bounds = _output_bounds(layer.mlp.gate_proj, norm_weight)
    up_bounds = _output_bounds(layer.mlp.up_proj, norm_weight)
    largest_weight = layer.mlp.gate_proj.weight.detach().abs().max().float()
    gate = _largest_factor(torch.maximum(gate_bounds.max(), largest_weight), _MAX_GATE_FACTOR)
    # An even split shrinks each of the two projections least.
    even_split = 2 ** (int(math.log2(gate)) // 2)
    return FfnScale(gate, hidden=_largest_factor((gate_bounds * up_bounds).max(), even_split))


@torch.no_grad()
def _rescale(model: Any, scales: list[FfnScale], power: int) -> None:
    """Apply the factors in place, or with `power` -1, their inverses."""
    thresholds = read_thresholds(model.config)
    for index, (layer, scale) in enumerate(zip(model.model.layers, scales, strict=True)):
        gate = float(scale.gate) ** power
        hidden = float(scale.hidden) ** power
        for parameter in layer.mlp.gate_proj.parameters():
            parameter *= gate
        for parameter in layer.mlp.up_proj.parameters():
            parameter *= hidden / gate
        layer.mlp.down_proj.weight /= hidden
        if (name := f"model.layers.{index}.mlp.down_proj") in thresholds:
            thresholds[name] *= hidden
    if thresholds:
        store_thresholds(model.config, thresholds, calibrated_sparsity(model.config))


def _add_constant_up_projections(arcee: Any) -> Any:
    """Return a Llama whose gates are the Arcee's up projections, and whose up projections give 1.

    An Arcee that names SiLU would not do, because llama.cpp and vLLM know it only as squared ReLU.
    """
    settings = arcee.config.to_dict()
    for key in ("model_type", "architectures"):
        settings.pop(key, None)
    config = LlamaConfig(**settings | {"mlp_bias": True})
    thresholds = read_thresholds(config)

    weights = arcee.state_dict()
    for index, layer in enumerate(arcee.model.layers):
        mlp = f"model.layers.{index}.mlp"
        up = layer.mlp.up_proj.weight.detach()
        weights[f"{mlp}.gate_proj.weight"] = up
        weights[f"{mlp}.gate_proj.bias"] = weights.get(f"{mlp}.up_proj.bias", up.new_zeros(len(up)))
        weights[f"{mlp}.up_proj.weight"] = torch.zeros_like(up)
        weights[f"{mlp}.up_proj.bias"] = up.new_ones(len(up))
        weights.setdefault(f"{mlp}.down_proj.bias", up.new_zeros(up.shape[1]))
        if f"{mlp}.up_proj" in thresholds:
            thresholds[f"{mlp}.gate_proj"] = thresholds[f"{mlp}.up_proj"]
    if thresholds:
        store_thresholds(config, thresholds, calibrated_sparsity(config))
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]

    llama = LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, dtype=arcee.dtype
    )
    llama.generation_config = arcee.generation_config
    return llama
