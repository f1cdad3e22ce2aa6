"""Write the `pack-quantized` format of compressed-tensors, and choose the layers that can use it.

`models/quantized.py` describes the format, and reads it. compressed-tensors packs the bits. It is
imported only where it does, since nothing else needs it.
"""

import copy
import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.compress.layers import LinearLayer, find_all_layers
from sparsetrain.compress.quantization.grid import QuantizationGrid, QuantizationScheme
from sparsetrain.models.classes import saved_class
from sparsetrain.models.quantized import transformers_loads_zero_points
from sparsetrain.models.skeleton import build_skeleton
from sparsetrain.models.streamed import StreamedModel

# vLLM joins each of these sets of sibling layers into one layer.
_FUSED_IN_VLLM = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})
_MARLIN_GROUP_SIZES = (0, 32, 64, 128)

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

    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}
        },
        "ignore": _list_unpacked_modules(model, packed_layers),
    }


def _list_unpacked_modules(
    model: StreamedModel, packed_layers: Collection[LinearLayer]
) -> list[str]:
    """Return the config's `ignore`: whatever a loader could take for a Linear, and is not packed.

    Loaders name a module in different ways. `transformers` goes by the class that it builds, which
    may be the text model or the whole one. vLLM goes by the checkpoint's keys, and counts a router
    as a Linear.
    """
    packed_parameters = {layer.parameter for layer in packed_layers}
    plain: dict[str, Tensor] = {}
    packed: dict[str, Tensor] = {}
    for module_name, module in model.module.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(module_name, recurse=False):
            if not isinstance(module, nn.Embedding):
                meta = parameter.to("meta")
                (packed if name in packed_parameters else plain)[name] = meta

    ignored = set()
    for key, tensor in (plain | model.to_checkpoint(plain) | model.unused_tensors()).items():
        module_name, _, attribute = key.rpartition(".")
        if attribute == "weight" and tensor.dim() == 2:
            ignored.add(module_name)
        elif tensor.dim() == 3 and "experts" in key:  # vLLM names each expert of such a stack.
            ignored.add(rf"re:{re.escape(key[: key.index('experts')])}experts\.")

    whole_class = saved_class(model.config)
    if whole_class not in (None, type(model.module)):
        with torch.device("meta"):
            whole = whole_class(copy.deepcopy(model.config))
        conversion = transformers_internals.CheckpointConversion(whole)
        tensors = whole.state_dict()
        packed_names = {conversion.rename(key, tensors)[0] for key in model.to_checkpoint(packed)}
        ignored |= {
            name
            for name, module in whole.named_modules()
            if isinstance(module, nn.Linear) and f"{name}.weight" not in packed_names
        }
    return sorted(ignored)


def warn_of_loaders(
    model: StreamedModel, packed_layers: Collection[LinearLayer], scheme: QuantizationScheme
) -> None:
    """Warn of each reason why vLLM, or the installed `transformers`, would refuse the model."""
    reasons = []
    if scheme.bits == 3:
        reasons.append("3 bits")
    if scheme.bits == 8 and not scheme.symmetric:
        reasons.append("8 bits with zero points")
    if scheme.group_size not in _MARLIN_GROUP_SIZES:
        reasons.append(f"groups of {scheme.group_size}")
    if reasons:
        log.warning(
            "Warning: vLLM may refuse this model, since its Marlin kernel does not take %s.",
            " or ".join(reasons),
        )
    if split := _find_split_fusion(model, packed_layers):
        log.warning(
            "Warning: vLLM will refuse this model. It fuses %s with %s, so --skip must leave out "
            "both or neither.",
            *split,
        )
    if not scheme.symmetric and not transformers_loads_zero_points():
        log.warning(
            "Warning: transformers loads an --asymmetric model only with compressed-tensors 0.21 "
            "or later. Our own commands load it with the installed release too."
        )


def _find_split_fusion(
    model: StreamedModel, packed_layers: Collection[LinearLayer]
) -> tuple[str, str] | None:
    """Return a layer that is not packed and one that is, if vLLM would fuse the two."""
    packed_names = {layer.name for layer in packed_layers}
    for layer in find_all_layers(model):
        parent, _, name = layer.name.rpartition(".")
        for siblings in _FUSED_IN_VLLM:
            if name in siblings and layer.name not in packed_names:
                packed_siblings = packed_names & {f"{parent}.{other}" for other in siblings}
                if packed_siblings:
                    return layer.name, min(packed_siblings)
    return None


def _can_load_packed(model: StreamedModel, layers: Sequence[LinearLayer]) -> bool:
    """Return whether `transformers` can load this model's family with `layers` packed.

    Some families are rebuilt when they load quantized. Others initialize a layer through its
    `weight`, which a packed layer lacks, so we try that on a copy of the model without weights.
    """
    # In a packed model, loading takes every weight that it converts for a stack of experts.
    experts = {layer.parameter for layer in find_all_layers(model) if layer.expert is not None}
    if not experts.issuperset(model.converted_weights()):
        return False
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
