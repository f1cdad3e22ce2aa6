"""Keep the weights of a `pack-quantized` checkpoint packed, where stock loading would expand them.

`transformers` loads such a checkpoint into layers of compressed-tensors, which hold the codes until
the first forward pass. Before that pass, they are swapped for `PackedLinear`s on the same tensors.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError
from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.formats.quantized import GROUP_MULTIPLE, QUANTIZED_BITS, QuantizedMatrix
from sparsetrain.inference.packing.fused_linear import FusedLinear, FusedLinearPart
from sparsetrain.inference.packing.plan import sibling_groups
from sparsetrain.inference.packing.weight_reads import find_weight_reads
from sparsetrain.models.load import shape_mismatch_error
from sparsetrain.models.quantized import packed_schemes, packed_shape, unpack_rows
from sparsetrain.nn.packed_linear import PackedLinear


def can_stay_packed(config: PreTrainedConfig) -> bool:
    """Return whether a model is quantized, and only in ways that `QuantizedMatrix` stores."""
    quantization = config.to_dict().get("quantization_config") or {}
    bits = {scheme["num_bits"] for scheme in packed_schemes(config)}
    return (
        quantization.get("quant_method") == "compressed-tensors"
        and quantization.get("quantization_status") == "compressed"
        and bool(bits)
        and bits.issubset(QUANTIZED_BITS)
    )


def has_compressed_layers(model: nn.Module) -> bool:
    """Return whether `swap_compressed_layers` has something to do, and can do all of it."""
    layers = [module for module in model.modules() if hasattr(module, "weight_packed")]
    return (
        bool(layers)
        and can_stay_packed(model.config)  # type: ignore[arg-type]
        and all(map(_can_swap, layers))
    )


def _group_size(layer: Any) -> int:
    scheme = layer.quantization_scheme.weights
    return int(scheme.group_size if scheme.strategy == "group" else layer.in_features)


def _can_swap(layer: Any) -> bool:
    return (
        type(layer) is nn.Linear
        and not torch_internals.has_forward_hooks(layer)
        and not transformers_internals.is_offloaded(layer)
        and _group_size(layer) % GROUP_MULTIPLE == 0
        and layer.in_features % _group_size(layer) == 0
    )


def swap_compressed_layers(model: Any) -> list[str]:
    """Make the model a plain one with packed layers, and return the names of those.

    Siblings that read the same input are fused. A layer whose weight another module reads is
    expanded.
    """
    names = [name for name, layer in model.named_modules() if hasattr(layer, "weight_packed")]
    # All are checked before the model changes.
    weights = {name: _read_weight(model, name, model.get_submodule(name)) for name in names}
    for name in names:
        model.set_submodule(name, PackedLinear(weights.pop(name), model.get_submodule(name).bias))
    transformers_internals.forget_quantizer(model)

    read_names = find_weight_reads(model)
    for name in [name for name in names if name.rpartition(".")[2] in read_names]:
        model.set_submodule(name, _expand(model.get_submodule(name)))
        names.remove(name)
    fuse_quantized_siblings(model, names)
    return names


def fuse_quantized_siblings(model: nn.Module, names: list[str]) -> None:
    """Among these quantized layers, make one matmul of those that read the same input."""
    for group in sibling_groups(names):
        _fuse_if_alike(model, group)


def _read_weight(model: Any, name: str, layer: Any) -> QuantizedMatrix:
    """Return a layer's weight, once its tensors are known to have the shapes that kernels index."""
    scheme = layer.quantization_scheme.weights
    bits = scheme.num_bits
    outputs = layer.out_features
    inputs = layer.in_features
    groups = inputs // _group_size(layer)

    def stored(key: str, *shape: int) -> Tensor:
        tensor = getattr(layer, key).detach()
        if tensor.shape != shape:
            raise shape_mismatch_error(model.name_or_path, f"{name}.{key}", tensor.shape, shape)
        return tensor.contiguous()

    words = stored("weight_packed", *packed_shape(outputs, inputs, bits))
    if words.dtype != torch.int32:
        raise UserError(
            f"{name}.weight_packed of {model.name_or_path} is {words.dtype}, not int32."
        )
    scales = stored("weight_scale", outputs, groups).to(model.dtype)
    zero_points = words.new_empty(outputs, 0, dtype=torch.uint8)
    if not scheme.symmetric:
        packed = stored("weight_zero_point", ceil_div(outputs * bits, 32), groups)
        signed = unpack_rows(packed.T, bits, scales.T.shape).T
        zero_points = (signed.int() + 2 ** (bits - 1)).to(torch.uint8).contiguous()
    return QuantizedMatrix(scales, words, zero_points, torch.Size((outputs, inputs)))


def _expand(layer: PackedLinear) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, device="meta")
    dense.load_state_dict(layer.state_dict(), assign=True)
    return dense.to(layer.packed.device)


def _fuse_if_alike(model: nn.Module, group: list[str]) -> None:
    layers: list[Any] = [model.get_submodule(name) for name in group]
    if len({(layer.packed.row_layout, layer.bias is None) for layer in layers}) > 1:
        return
    weight = QuantizedMatrix.concatenate([layer.packed for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    fused = FusedLinear(PackedLinear(weight, bias), [layer.out_features for layer in layers])
    for part, name in enumerate(group):
        model.set_submodule(name, FusedLinearPart(fused, part))
