"""The `pack-quantized` checkpoint format of compressed-tensors, and the layers that can use it.

In place of a quantized layer's `weight`, a checkpoint holds these tensors:

    weight_packed       int32 [outputs, ⌈inputs × bits / 32⌉], the codes
    weight_scale        [outputs, groups]
    weight_shape        int64 [2], the outputs and the inputs
    weight_zero_point   int32 [⌈outputs × bits / 32⌉, groups], only if the scheme is asymmetric

compressed-tensors packs the bits. It is imported only where it does, since nothing else needs it.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.compress.layers import LinearLayer, find_all_layers
from sparsetrain.compress.quantization.grid import QuantizationGrid, QuantizationScheme
from sparsetrain.models.streamed import StreamedModel, build_skeleton

log = logging.getLogger(__name__)


def pack_layer(
    key: str, codes: Tensor, grid: QuantizationGrid, scheme: QuantizationScheme
) -> dict[str, Tensor]:
    """Return the tensors that replace the weight `key`, given its `codes` [outputs, inputs]."""
    from compressed_tensors.compressors import pack_to_int32

    tensors = {
        f"{key}_packed": pack_to_int32(codes, scheme.bits),
        f"{key}_scale": grid.scales,
        f"{key}_shape": torch.tensor(codes.shape),
    }
    if not scheme.symmetric:
        tensors[f"{key}_zero_point"] = pack_to_int32(grid.zero_points, scheme.bits, packed_dim=0)
    return tensors


def _pop_unpacked_weight(tensors: dict[str, Tensor], key: str, bits: int) -> Tensor:
    """Remove the tensors that replace the weight `key`, and return that weight in fp32."""
    from compressed_tensors.compressors import unpack_from_int32

    shape = torch.Size(tensors.pop(f"{key}_shape").tolist())
    codes = unpack_from_int32(tensors.pop(f"{key}_packed"), bits, shape)
    scales = tensors.pop(f"{key}_scale")
    packed_zero_points = tensors.pop(f"{key}_zero_point", None)
    if packed_zero_points is None:
        zero_points = torch.zeros_like(scales)
    else:
        zero_points = unpack_from_int32(packed_zero_points, bits, scales.shape, packed_dim=0)
    return QuantizationGrid(scales, zero_points).dequantize(codes)


def unpack_layers(tensors: Mapping[str, Tensor], scheme: QuantizationScheme) -> dict[str, Tensor]:
    """Return a checkpoint's `tensors`, with each packed layer turned back into a weight."""
    unpacked = dict(tensors)
    for name in tensors:
        if name.endswith("weight_packed"):
            key = name.removesuffix("_packed")
            unpacked[key] = _pop_unpacked_weight(unpacked, key, scheme.bits)
    return unpacked


def quantization_config(
    model: StreamedModel, packed_layers: Collection[LinearLayer], scheme: QuantizationScheme
) -> dict[str, Any]:
    """Return the value of `quantization_config` in the quantized model's `config.json`.

    It names no activation order: groups are static, so that order leaves no trace in the file. It
    is a plain dict because compressed-tensors' config classes would add all their defaults, and
    so make the file depend on the installed release.
    """
    weights: dict[str, Any] = {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": scheme.symmetric,
        "dynamic": False,
    }
    if scheme.group_size:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    else:
        weights |= {"strategy": "channel"}

    modules = model.module.named_modules(remove_duplicate=False)
    linear_names = {name for name, module in modules if isinstance(module, nn.Linear)}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}
        },
        "ignore": sorted(linear_names - {layer.name for layer in packed_layers}),
    }


def _can_load_packed(model: StreamedModel, layers: Sequence[LinearLayer]) -> bool:
    """Return whether `transformers` can load this model's family with `layers` packed.

    Some families are rebuilt when they load quantized. Others initialize a layer through its
    `weight`, which a packed layer lacks, so we try that on a copy of the model without weights.
    """
    trial = build_skeleton(model.config, model.dtype)
    if any(transformers_internals.is_rebuilt_when_quantized(module) for module in trial.modules()):
        return False
    for module in {trial.get_submodule(layer.name) for layer in layers if layer.expert is None}:
        del module.weight
    transformers_internals.mark_uninitialized(trial)
    try:
        trial.initialize_weights()
    except AttributeError:
        return False
    return True


def _check_experts(
    model: StreamedModel, packed_layers: Collection[LinearLayer], scheme: QuantizationScheme
) -> None:
    """Refuse a packed model whose separately stored experts `transformers` could not load."""
    for layer in find_all_layers(model):
        # The first expert stands for its whole stack, which is taken or left out together.
        is_stored_separately = layer.expert == 0 and model.stores_experts_separately(
            layer.parameter
        )
        if is_stored_separately and not (layer in packed_layers and scheme.symmetric):
            raise UserError(
                f"transformers loads the experts of a quantized model, such as {layer.name}, only "
                "if all of them are quantized symmetrically. Leave out --asymmetric, and any "
                "--skip that matches them."
            )


def choose_packed_layers(
    model: StreamedModel, layers: Sequence[LinearLayer], scheme: QuantizationScheme
) -> set[LinearLayer]:
    """Return those of the quantized `layers` that `transformers` can load packed.

    The others are to be written with their quantized values at full size, and get a warning.
    """
    # compressed-tensors takes no Conv1D, and only experts that a checkpoint stores one by one.
    candidates = [
        layer
        for layer in layers
        if not layer.transposed
        and (layer.expert is None or model.stores_experts_separately(layer.parameter))
    ]
    packed_layers = set()
    if candidates and _can_load_packed(model, candidates):
        packed_layers = set(candidates)
        _check_experts(model, packed_layers, scheme)

    full_size_names = [layer.name for layer in layers if layer not in packed_layers]
    if full_size_names:
        log.warning(
            "Warning: transformers cannot load %d layer(s) such as %s packed. They get their "
            "quantized values, at full size.",
            len(full_size_names),
            full_size_names[0],
        )
    return packed_layers
