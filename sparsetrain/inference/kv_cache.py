"""A static KV cache that a CUDA graph can replay, and the attention of a decode step over it.

All layers of the cache share one write position, which is a tensor on the device. A decode step
therefore changes no Python state, and a replayed step does all that an eager one does.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, StaticCache
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sparsetrain.common import devices
from sparsetrain.ops.operators import custom_operator

DECODE_ATTENTION = "sparsetrain_one_query"
"""The name under which `transformers` knows `decode_attention`."""

# The limits of the attention kernel.
_MAX_HEAD_DIM = 256
_MAX_HEADS_PER_KV_HEAD = 64

# A model whose source file imports one of these applies its window in the attention mask. Other
# models with a window leave it to the cache.
_WINDOW_MASK_FUNCTIONS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


class _KVCacheLayer(StaticLayer):
    """The keys and values of one decoder layer, each [batch, KV heads, length, head dim].

    It keeps every position even for a sliding window, which the attention mask alone then applies.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, length: int, position: Tensor) -> None:
        super().__init__(max_cache_len=length)
        self.position = position
        self.in_prefill = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, and return those that attention should read."""
        if not self.in_prefill:
            self.keys.index_copy_(2, self.position, key_states)
            self.values.index_copy_(2, self.position, value_states)
            return self.keys, self.values
        if not self.is_initialized:
            self.keys = self._allocate_like(key_states)
            self.values = self._allocate_like(value_states)
            self.is_initialized = True
        self.keys[:, :, : key_states.shape[2]] = key_states
        self.values[:, :, : value_states.shape[2]] = value_states
        # A prompt attends only to itself, so the prefill need not read the empty slots.
        return key_states, value_states

    def _allocate_like(self, states: Tensor) -> Tensor:
        batch, kv_heads, _, head_dim = states.shape
        return states.new_zeros(batch, kv_heads, self.max_cache_len, head_dim)

    def get_seq_length(self) -> Any:
        return 0 if self.in_prefill else self.position[0]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        kv_length = query_length if self.in_prefill else self.max_cache_len
        return kv_length, 0


class KVCache(Cache):
    """Takes a batch of prompts after `begin_prefill`, and then single tokens after `end_prefill`.

    Attributes:
        position: [1], the slot that the next decode step writes. The decoder advances it.
    """

    layers: list[Any]

    def __init__(self, layer_count: int, length: int, device: torch.device) -> None:
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        super().__init__(layers=[_KVCacheLayer(length, self.position) for _ in range(layer_count)])

    def begin_prefill(self) -> None:
        """Start again from an empty cache."""
        for layer in self.layers:
            layer.in_prefill = True
            layer.is_compileable = False  # This lets `transformers` omit a plain causal mask.

    def end_prefill(self, prompt_length: int) -> None:
        """Switch to decode steps, the first of which writes just after the prompts."""
        self.position.fill_(prompt_length)
        for layer in self.layers:
            layer.in_prefill = False
            layer.is_compileable = True


class SingleLayerCache:
    """One layer of a `KVCache`, as a compiled decoder layer sees it.

    It ignores the layer index, on which `torch.compile` would specialize a graph for each layer.
    """

    def __init__(self, layer: _KVCacheLayer) -> None:
        self._layer = layer

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._layer.update(key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._layer.get_seq_length()


def count_cache_layers(model: Any) -> int:
    """Return the number of layers in the model's cache, or 0 if a `KVCache` cannot replace it."""
    layers = StaticCache(config=model.config, max_cache_len=1).layers
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    replaceable: set[type] = {StaticLayer}
    if any(hasattr(source, name) for source in sources for name in _WINDOW_MASK_FUNCTIONS):
        replaceable.add(StaticSlidingWindowLayer)
    return len(layers) if all(type(layer) in replaceable for layer in layers) else 0


def _fake_attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    batch, heads, _, head_dim = query.shape
    return query.new_empty(batch, heads, head_dim)


@custom_operator("attend_one_query", _fake_attend)
def _attend_op(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    from sparsetrain.kernels.decode.attend import attend

    with devices.device_guard(query.device):
        return attend(
            query.contiguous(), keys.contiguous(), values.contiguous(), mask.contiguous(), scale
        )


def decode_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute attention for one query per sequence, reading only the filled part of the cache.

    Given a mask, SDPA's own kernels work on tiles of 64 queries or more, and read the whole cache.
    Calls that our kernel cannot take still go to SDPA.

    Args:
        module: The attention module that calls this.
        query: [batch, heads, 1, head dim].
        key, value: [batch, KV heads, length, head dim].
        attention_mask: [batch, 1, 1, length], true where the query may attend.
        options: What else `transformers` passes, such as `scaling`.

    Returns:
        The output [batch, 1, heads, head dim], and None in place of the attention weights.
    """
    batch, heads, queries, head_dim = query.shape
    _, kv_heads, length, _ = key.shape
    if (
        attention_mask is None
        or attention_mask.dtype != torch.bool
        or attention_mask.shape != (batch, 1, 1, length)
        or queries != 1
        or key.shape != value.shape
        or key.dtype != query.dtype
        or value.dtype != query.dtype
        or head_dim > _MAX_HEAD_DIM
        or heads > kv_heads * _MAX_HEADS_PER_KV_HEAD
        or options.get("position_bias") is not None
        or options.get("softcap") is not None
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = head_dim**-0.5 if options.get("scaling") is None else float(options["scaling"])
    return _attend_op(query, key, value, attention_mask[:, 0, 0], scale)[:, None], None


AttentionInterface.register(DECODE_ATTENTION, decode_attention)
AttentionMaskInterface.register(DECODE_ATTENTION, sdpa_mask)
