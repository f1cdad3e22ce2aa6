"""A static cache whose layers share one position, on the device. A step leaves no trace on the host."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, StaticCache
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

_WINDOW_MASKS = (
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
)  # some leave it to the cache


class _Layer(StaticLayer):
    """It serves a sliding window too, which is then the mask's business alone."""

    keys: Tensor
    values: Tensor

    def __init__(self, length: int, position: Tensor) -> None:
        super().__init__(max_cache_len=length)
        self.position, self.in_prompt = position, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.in_prompt:
            self.keys.index_copy_(2, self.position, key_states)
            self.values.index_copy_(2, self.position, value_states)
            return self.keys, self.values
        if not self.is_initialized:
            self.keys, self.values = (
                states.new_zeros(*states.shape[:2], self.max_cache_len, states.shape[3])
                for states in (key_states, value_states)
            )
            self.is_initialized = True
        self.keys[:, :, : key_states.shape[2]] = key_states
        self.values[:, :, : value_states.shape[2]] = value_states
        return key_states, value_states  # a prompt attends to itself, not to the empty slots

    def get_seq_length(self) -> Any:
        return 0 if self.in_prompt else self.position[0]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length if self.in_prompt else self.max_cache_len, 0


class KVCache(Cache):
    """Takes one prompt after `begin_prompt`, and one token at a time after `end_prompt`."""

    layers: list[Any]

    def __init__(self, depth: int, length: int, device: torch.device) -> None:
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        super().__init__(layers=[_Layer(length, self.position) for _ in range(depth)])

    def begin_prompt(self) -> None:
        for layer in self.layers:
            layer.in_prompt, layer.is_compileable = (
                True,
                False,
            )  # which lets `transformers` omit a plain causal mask

    def end_prompt(self, length: int) -> None:
        self.position.fill_(length)
        for layer in self.layers:
            layer.in_prompt, layer.is_compileable = False, True


class BlockCache:
    """One layer of the cache. It ignores the layer's index, which would give each block a compiled graph of its own."""

    def __init__(self, layer: _Layer) -> None:
        self._layer = layer

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._layer.update(key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._layer.get_seq_length()


def plain_depth(model: Any) -> int | None:
    """How many layers the model's cache has, or None if a `KVCache` cannot replace it."""
    layers = StaticCache(config=model.config, max_cache_len=1).layers
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    masks_windows = any(hasattr(source, name) for source in sources for name in _WINDOW_MASKS)
    kinds = {StaticLayer, StaticSlidingWindowLayer} if masks_windows else {StaticLayer}
    return len(layers) if {type(layer) for layer in layers} <= kinds else None
