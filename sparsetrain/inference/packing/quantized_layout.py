"""Give each quantized layer the layout in which it decodes fastest.

A checkpoint stores its codes by row, which Triton's kernels read, and which lets a ReLU FFN skip
the rows of up that do not fire. The CUDA kernels read 4-bit codes by column, which lets one token
skip the columns of its zero inputs.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sparsetrain.formats.int4_columns import GROUP_MULTIPLE, Int4Columns
from sparsetrain.formats.quantized import CodedWeight, QuantizedMatrix
from sparsetrain.inference.packing.fused_linear import FusedLinearPart
from sparsetrain.inference.packing.quantized_ffn import QuantizedReluFFN, fused_gate_and_up
from sparsetrain.models.ffn_sites import find_ffns
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops import packed

_GATE_AND_UP = ("gate_proj", "up_proj")


def lay_out_quantized_layers(
    model: nn.Module, device: torch.device | None, thresholds: Mapping[str, float], batch: int
) -> None:
    """Change the model's quantized layers in place. Only one at a time is in both layouts.

    Args:
        model: A `transformers` model.
        device: Where the model is to run. None leaves each layer where it is.
        thresholds: The activation thresholds by layer name.
        batch: The number of prompts to expect.
    """
    layers: list[Any] = [layer for layer in model.modules() if _is_stored_by_row(layer)]
    if not layers:
        return

    for site in find_ffns(model):
        if site.activation not in ("relu", "relu2"):
            continue
        _, _, down = site.linears
        if isinstance(down, PackedLinear):
            down.has_sparse_inputs = True
        has_threshold = any(f"{site.name}.{name}" in thresholds for name in _GATE_AND_UP)
        if batch == 1 and not has_threshold and QuantizedReluFFN.can_replace(site):
            model.set_submodule(site.name, QuantizedReluFFN(site))

    ffns = (module for module in model.modules() if isinstance(module, QuantizedReluFFN))
    stay_by_row = set(map(fused_gate_and_up, ffns))
    for layer in layers:
        weight = layer.packed
        target = device or weight.device
        has_kernels = not packed.kernel_unsupported_reason(target, weight.dtype)
        if has_kernels and Int4Columns.can_hold(weight) and layer not in stay_by_row:
            layer.packed = Int4Columns.from_rows(weight.to(target))


def _is_stored_by_row(layer: nn.Module) -> bool:
    return isinstance(layer, PackedLinear) and isinstance(layer.packed, QuantizedMatrix)


def thresholds_skip_nothing_reason(
    model: nn.Module, thresholds: Mapping[str, float], batch: int
) -> str | None:
    """Return why the thresholds of quantized layers skip no weights, or None if some do."""
    weights = []
    for name in thresholds:
        layer = model.get_submodule(name)
        layer = layer.fused.linear if isinstance(layer, FusedLinearPart) else layer
        if isinstance(layer, PackedLinear) and isinstance(layer.packed, CodedWeight):
            weights.append(layer.packed)
    if not weights:
        return None
    if not any(isinstance(weight, Int4Columns) for weight in weights):
        reason = packed.kernel_unsupported_reason(weights[0].device, weights[0].dtype)
        return reason or f"skipping needs 4 bits, in groups of a multiple of {GROUP_MULTIPLE}"
    return "skipping needs batch 1" if batch > 1 else None
