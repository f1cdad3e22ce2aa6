"""Recognize a quantized model, and read the `pack-quantized` weights of compressed-tensors.

In place of a quantized layer's `weight`, such a checkpoint holds these tensors:

    weight_packed       int32 [outputs, ⌈inputs × bits / 32⌉], the codes
    weight_scale        [outputs, groups]
    weight_shape        int64 [2], the outputs and the inputs
    weight_zero_point   int32 [⌈outputs × bits / 32⌉, groups], only if the scheme is asymmetric

A model whose quantized values are all written at full size has a mark in its config instead.
"""

import copy
import importlib.metadata
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format, format_header
from sparsetrain.models.files import as_user_error
from sparsetrain.models.skeleton import build_skeleton

QUANTIZED_KEY = "sparsetrain_quantized"
"""The key of the mark in config.json."""

_FORMAT = "quantized-mark"
_VERSION = 1
_PARTS = ("_packed", "_scale", "_shape", "_zero_point")


def quantized_mark(bits: int, group_size: int, symmetric: bool) -> dict[str, Any]:
    """Return the value of `QUANTIZED_KEY` for a model with quantized values at full size."""
    scheme = {"bits": bits, "group_size": group_size, "symmetric": symmetric}
    return format_header(_FORMAT, _VERSION) | scheme


def is_quantized(config: PreTrainedConfig) -> bool:
    """Return whether the model's weights are quantized, be they packed or at full size."""
    mark = getattr(config, QUANTIZED_KEY, None)
    if mark is not None:
        check_format(mark, _FORMAT, _VERSION, f"{QUANTIZED_KEY} in the model's config.json")
    return mark is not None or bool(getattr(config, "quantization_config", None))


def drop_quantization(config: PreTrainedConfig) -> None:
    """Make the config that of a plain model."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        vars(part).pop(QUANTIZED_KEY, None)


def dequantize(model: PreTrainedModel, source: str) -> PreTrainedModel:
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


def packed_schemes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Return the `weights` entry of each group in a `quantization_config`, if all are plain.

    A plain group packs integers for the weights alone, in groups of neighbouring inputs.
    """
    quantization = config.to_dict().get("quantization_config") or {}
    groups = list((quantization.get("config_groups") or {}).values())
    is_plain = all(_is_plain_group(group, quantization.get("format")) for group in groups)
    return (
        [group["weights"] for group in groups] if is_plain and _is_weight_only(quantization) else []
    )


def _is_plain_group(group: Any, default_format: str | None) -> bool:
    weights = group.get("weights") if isinstance(group, dict) else None
    return (
        isinstance(weights, dict)
        and (group.get("format") or default_format) == "pack-quantized"
        and weights.get("type", "int") == "int"
        and bool(weights.get("num_bits"))
        and weights.get("strategy") in ("group", "channel")
        # With these, each input may belong to any group.
        and weights.get("actorder") not in ("group", "dynamic", True)
    )


def packed_scheme(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Return a model's scheme if it has only one, which `UnpackedTensors` then reads."""
    schemes = packed_schemes(config)
    return schemes[0] if len(schemes) == 1 else None


def transformers_loads_zero_points() -> bool:
    """Return whether `from_pretrained` takes asymmetric weights, with this compressed-tensors."""
    return Version(importlib.metadata.version("compressed-tensors")) >= Version("0.21")


def packed_keys(key: str, stored: Container[str]) -> list[str]:
    """Return the keys in `stored` that hold the weight `key`: its parts if it is packed."""
    if f"{key}_packed" not in stored:
        return [key]
    return [key + part for part in _PARTS if key + part in stored]


def packed_shape(rows: int, columns: int, bits: int) -> torch.Size:
    """Return the shape of the int32 words that hold a matrix of codes, packed row by row."""
    return torch.Size((rows, ceil_div(columns * bits, 32)))


def mismatched_packed_weights(model: nn.Module) -> set[tuple[str, torch.Size, torch.Size]]:
    """Return the key, shape and expected shape of each packed weight that does not fit its layer.

    `transformers` 5.17 checks no shape in a quantized model, and would unpack it all the same.
    """
    mismatched = set()
    for name, module in model.named_modules():
        layer: Any = module
        words = getattr(layer, "weight_packed", None)
        if isinstance(module, nn.Linear) and words is not None and words.dtype == torch.int32:
            bits = layer.quantization_scheme.weights.num_bits
            expected = packed_shape(layer.out_features, layer.in_features, bits)
            if words.shape != expected:
                mismatched.add((f"{name}.weight_packed", words.shape, expected))
    return mismatched


def unpack_rows(words: Tensor, bits: int, shape: torch.Size) -> Tensor:
    """Return the signed codes that each row of `words` packs, as an int8 matrix of `shape`."""
    from compressed_tensors.compressors import unpack_from_int32

    # Release 0.20 needs the usual strides even in a dimension of size 1.
    return unpack_from_int32(words.clone(memory_format=torch.contiguous_format), bits, shape)


class UnpackedTensors(Mapping[str, Tensor]):
    """A view of a checkpoint in which each packed layer has an ordinary weight, in fp32."""

    def __init__(self, stored: Mapping[str, Tensor], bits: int) -> None:
        self._stored = stored
        self._bits = bits
        packed = [key.removesuffix("_packed") for key in stored if key.endswith("weight_packed")]
        parts = {part for key in packed for part in packed_keys(key, stored)}
        self._keys = [key for key in stored if key not in parts] + packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, key: str) -> Tensor:
        if f"{key}_packed" not in self._stored:
            return self._stored[key]
        try:
            scales = self._stored[f"{key}_scale"]
            shape = torch.Size(self._stored[f"{key}_shape"].tolist())
            codes = self._unpack(self._stored[f"{key}_packed"], shape)
            steps = codes.float().unflatten(1, (scales.shape[1], -1))
            if f"{key}_zero_point" in self._stored:
                zero_points = self._stored[f"{key}_zero_point"]
                steps -= self._unpack(zero_points.T, scales.T.shape).T[..., None]
            return steps.mul_(scales[..., None]).flatten(1)
        except (KeyError, IndexError, RuntimeError, ValueError) as error:
            raise UserError(f"The packed weight {key} is damaged: {error}.") from error

    def _unpack(self, words: Tensor, shape: torch.Size) -> Tensor:
        if words.shape != packed_shape(shape[0], shape[1], self._bits):
            raise ValueError(f"its shape does not fit {self._bits} bits")
        return unpack_rows(words, self._bits, shape)
