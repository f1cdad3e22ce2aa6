"""The attention layer that Llama-like models train with: one GEMM for q, k and v, and fused RoPE.

Only the layer's `forward` changes. Its parameters keep their names and their order, so checkpoints
and exports are those of the stock model.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sparsetrain.compat import transformers_internals
from sparsetrain.models.families import LLAMA_LIKE_FAMILIES, decoder_layers
from sparsetrain.ops import cast_cache
from sparsetrain.ops.fp8 import fp8_linear, largest_magnitude, norm_output_bound
from sparsetrain.training.fp8 import Fp8Linear

_BACKENDS = AttentionInterface()


def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate q and k [batch, length, heads, head size], given tables [batch, length, head size].

    A flip swaps the halves of a head, where `transformers` slices and concatenates. A flip is its
    own transpose and only changes an index, so forward and backward each compile to one pass. The
    results keep the layout and the dtype of the inputs, in which attention reads them.
    """
    cos, sin = (table[:, :, None].unflatten(-1, (2, -1)) for table in (cos, sin))
    signed_sin = sin * torch.arange(-1, 2, 2, device=sin.device)[:, None]

    def rotate(x: Tensor) -> Tensor:
        halves = x.unflatten(-1, (2, -1))
        rotated: Tensor = halves * cos + halves.flip(-2) * signed_sin
        return rotated.flatten(-2).to(x.dtype)

    return rotate(q), rotate(k)


class _FusedAttention(nn.Module):
    """Overrides the `forward` of a family's attention class. Training needs no KV cache."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        layers = [self.q_proj, self.k_proj, self.v_proj]
        weights = [layer.weight for layer in layers]
        bias = None if self.q_proj.bias is None else torch.cat([layer.bias for layer in layers])
        in_fp8 = self.training and isinstance(self.q_proj, Fp8Linear)
        if in_fp8:
            bound = norm_output_bound(self.q_proj.norm, hidden_states)
            qkv = fp8_linear(hidden_states, weights, bias, bound)
        else:
            qkv = cast_cache.stacked_linear(hidden_states, weights, bias)
        heads = [layer.out_features // self.head_dim for layer in layers]
        q, k, v = qkv.unflatten(-1, (-1, self.head_dim)).split(heads, 2)
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        else:
            # Attention saves v for backward, and a view would keep q and k from before RoPE too.
            # QK-norm saves them in any case.
            v = v.contiguous()
        q, k = apply_rope(q, k, *position_embeddings)

        attend = _BACKENDS[str(transformers_internals.attention_implementation(self.config))]
        output, _weights = attend(
            self,
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attention_mask,
            dropout=self.attention_dropout if self.training else 0.0,
            scaling=self.scaling,
        )
        output = output.flatten(2)
        if in_fp8 and not self.attention_dropout:
            # The output is a weighted mean of v, and so is no larger than v's maximum.
            bound = largest_magnitude(v.flatten(2))
            return fp8_linear(output, [self.o_proj.weight], self.o_proj.bias, bound), None
        return self.o_proj(output), None


@functools.cache  # Layers of one class share one compiled graph.
def _fused_class(stock: type) -> type:
    return type(f"Fused{stock.__name__}", (_FusedAttention, stock), {})


def fuse_attention(model: Any) -> None:
    """Switch a model from `build_model` to the fused attention layer, if its family has one."""
    if model.config.model_type in LLAMA_LIKE_FAMILIES:
        for layer in decoder_layers(model):
            attention: Any = layer.self_attn
            attention.__class__ = _fused_class(attention.__class__)
