"""The model as a decoding step runs it: a twin that shares every tensor, so that the user's model stays as it is."""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig

from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.inference.attention import ONE_QUERY, has_kernel
from sparsetrain.inference.cache import BlockCache, KVCache
from sparsetrain.inference.packing.fused_linear import JointPart
from sparsetrain.inference.step_thresholds import StepThresholds
from sparsetrain.models.streamed import find_blocks


class StepModel(NamedTuple):
    twin: Any
    thresholds: StepThresholds


def _twin(module: Any, made: dict[int, Any], attention: bool) -> Any:
    if module is None or id(module) in made:
        return made.get(id(module))
    twin = made[id(module)] = copy.copy(module)
    twin.training = False
    children = torch_internals.submodule_table(module)
    torch_internals.set_submodule_table(
        twin, {name: _twin(child, made, attention) for name, child in children.items()}
    )
    if isinstance(module, JointPart) and module.part:
        vars(twin)["joint"] = _twin(module.joint, made, attention)
    config = vars(module).get("config")
    if (
        attention
        and isinstance(config, PreTrainedConfig)
        and transformers_internals.attention_implementation(config) == "sdpa"
    ):
        twin.config = made.setdefault(id(config), copy.copy(config))
        transformers_internals.set_attention_implementation(twin.config, ONE_QUERY)
    return twin


def in_eval_mode(model: Any) -> Any:
    return _twin(model, {}, attention=False)


def _run_block(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return block.forward(*args, **kwargs)


def _compile_blocks(twin: nn.Module, cache: KVCache) -> None:
    blocks, compiled = (
        find_blocks(twin)[1],
        torch.compile(_run_block, fullgraph=True, dynamic=False),
    )

    def compile_block(block: nn.Module, own: BlockCache) -> None:
        plain = copy.copy(block)

        def forward(*args: Any, **kwargs: Any) -> Any:
            args = tuple(own if isinstance(value, Cache) else value for value in args)
            kwargs = {
                name: own if isinstance(value, Cache) else value for name, value in kwargs.items()
            }
            return compiled(plain, args, kwargs)

        block.forward = forward

    for index, block in enumerate(blocks):
        indices = {getattr(module, "layer_idx", None) for module in block.modules()} - {None}
        if len(blocks) != len(cache.layers) or indices != {index}:
            raise NotImplementedError("a block does not have one layer of the cache to itself")
        compile_block(block, BlockCache(cache.layers[index]))


def step_model(
    model: Any, cache: KVCache, compiled: bool, thresholds: dict[str, float]
) -> StepModel:
    """If `compiled`, blocks that are alike share one compiled graph."""
    twin = _twin(model, {}, attention=has_kernel(model.device, model.dtype))
    applied = StepThresholds(twin, thresholds)
    if compiled:
        _compile_blocks(twin, cache)
    return StepModel(twin, applied)
