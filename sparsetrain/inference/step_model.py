"""The model as a decode step runs it: with thresholds, our attention, and compiled layers.

These changes are made to a shallow copy that shares every tensor with the user's model. That model
stays as it is, and the prefill runs without them.
"""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig

from sparsetrain.common import devices
from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.inference.kv_cache import DECODE_ATTENTION, KVCache, SingleLayerCache
from sparsetrain.inference.packing.fused_linear import FusedLinear, FusedLinearPart
from sparsetrain.models.streamed import find_transformer_blocks
from sparsetrain.nn.packed_linear import ThresholdedLinear


def shallow_eval_copy(model: Any, *, use_decode_attention: bool = False) -> Any:
    """Return a copy of the module tree, in eval mode, that shares the model's tensors and hooks.

    With `use_decode_attention`, modules that would call SDPA call `decode_attention`.
    """
    copies: dict[int, Any] = {}  # By the id of a module or a config, so shared ones stay shared.

    def copy_module(module: Any) -> Any:
        if module is None:
            return None
        if id(module) in copies:
            return copies[id(module)]
        clone = copies[id(module)] = copy.copy(module)
        clone.training = False
        children = torch_internals.submodule_table(module)
        torch_internals.set_submodule_table(
            clone, {name: copy_module(child) for name, child in children.items()}
        )
        if isinstance(module, FusedLinearPart) and module.part > 0:  # It is not a child of these.
            vars(clone)["fused"] = copy_module(module.fused)

        config = vars(module).get("config")
        if (
            use_decode_attention
            and isinstance(config, PreTrainedConfig)
            and transformers_internals.attention_implementation(config) == "sdpa"
        ):
            clone.config = copies.setdefault(id(config), copy.copy(config))
            transformers_internals.set_attention_implementation(clone.config, DECODE_ATTENTION)
        return clone

    return copy_module(model)


class StepThresholds:
    """Wraps a model's layers in `ThresholdedLinear`s, and reports the sparsity that they reach.

    Args:
        model: It is changed in place, so it should come from `shallow_eval_copy`.
        thresholds: The thresholds by layer name.
    """

    def __init__(self, model: Any, thresholds: dict[str, float]) -> None:
        self._wrappers: list[ThresholdedLinear] = []
        layers = {name: model.get_submodule(name) for name in thresholds}

        # If all parts of a fused matmul have the same threshold, it is applied once, inside.
        part_thresholds: dict[FusedLinear, list[float]] = defaultdict(list)
        for name, layer in layers.items():
            if isinstance(layer, FusedLinearPart):
                part_thresholds[layer.fused].append(thresholds[name])
        wrapped_inside = set()
        for fused, values in part_thresholds.items():
            if len(values) == fused.part_count and len(set(values)) == 1:
                fused.linear = self._wrap(model, fused.linear, values[0])
                wrapped_inside.add(fused)

        for name, layer in layers.items():
            if not (isinstance(layer, FusedLinearPart) and layer.fused in wrapped_inside):
                model.set_submodule(name, self._wrap(model, layer, thresholds[name]))

    def _wrap(self, model: Any, layer: Any, threshold: float) -> ThresholdedLinear:
        wrapper = ThresholdedLinear(layer, threshold, model.device, model.dtype)
        self._wrappers.append(wrapper)
        return wrapper

    def reset_counts(self) -> None:
        """Forget the steps so far. This is done in place, because a graph holds the counters."""
        if self._wrappers:
            torch._foreach_zero_([wrapper.counts for wrapper in self._wrappers])

    def sparsity(self) -> float | None:
        """Return the share of the layers' weights that met a zero input, or None before a step."""
        if not self._wrappers:
            return None
        input_counts = torch.stack([wrapper.counts for wrapper in self._wrappers]).cpu()
        # Each input meets one weight for every output.
        outputs = torch.tensor([[wrapper.out_features] for wrapper in self._wrappers])
        used_weights, all_weights = (input_counts * outputs).sum(0).tolist()
        return 1 - used_weights / all_weights if all_weights else None


def _call_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return layer.forward(*args, **kwargs)


def _compile_decoder_layers(model: nn.Module, cache: KVCache) -> None:
    """Make each decoder layer run compiled. Layers of the same structure share one graph."""
    _, layers = find_transformer_blocks(model)
    compiled_call = torch.compile(_call_layer, fullgraph=True, dynamic=False)

    def compile_layer(layer: nn.Module, layer_cache: SingleLayerCache) -> None:
        uncompiled = copy.copy(layer)  # This copy keeps the class's own `forward`.

        def swap_cache(value: Any) -> Any:
            return layer_cache if isinstance(value, Cache) else value

        def forward(*args: Any, **kwargs: Any) -> Any:
            args = tuple(swap_cache(value) for value in args)
            kwargs = {name: swap_cache(value) for name, value in kwargs.items()}
            return compiled_call(uncompiled, args, kwargs)

        layer.forward = forward

    for index, layer in enumerate(layers):
        cache_indices = {getattr(module, "layer_idx", None) for module in layer.modules()} - {None}
        if len(layers) != len(cache.layers) or cache_indices != {index}:
            raise NotImplementedError("a decoder layer has no layer of the KV cache to itself")
        compile_layer(layer, SingleLayerCache(cache.layers[index]))


class StepModel(NamedTuple):
    """The shallow copy that runs the decode steps, and the thresholds inside it."""

    module: Any
    thresholds: StepThresholds


def make_step_model(
    model: Any, cache: KVCache, thresholds: dict[str, float], *, compiled: bool
) -> StepModel:
    """Return the step model for `model`. If `compiled`, it works only with this `cache`."""
    has_kernel = devices.kernel_unsupported_reason(model.device, model.dtype) is None
    module = shallow_eval_copy(model, use_decode_attention=has_kernel)
    step_thresholds = StepThresholds(module, thresholds)
    if compiled:
        _compile_decoder_layers(module, cache)
    return StepModel(module, step_thresholds)
