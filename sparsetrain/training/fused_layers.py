"""The decoder layer that Llama-like models train with.

It has one GEMM for q, k and v. Where Triton runs, RoPE with QK-norm, and the norms' backward, are
kernels of ours. Only `forward` methods change. The parameters keep their names and their order, so
checkpoints and exports are those of the stock model.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from sparsetrain.common import devices
from sparsetrain.compat import transformers_internals
from sparsetrain.models.families import LLAMA_LIKE_FAMILIES, decoder_layers
from sparsetrain.ops import cast_cache
from sparsetrain.ops.dtypes import compute_dtype
from sparsetrain.ops.fp8 import (
    fp8_linear,
    fp8_linear_with_probe,
    largest_magnitude,
    norm_output_bound,
)
from sparsetrain.ops.rms_norm import residual_and_norm
from sparsetrain.ops.rope import apply_rope, split_and_rotate
from sparsetrain.training.fp8 import Fp8Linear

_BACKENDS = AttentionInterface()
_Tables = tuple[Tensor, Tensor]
"""RoPE's cosines and sines, each [batch, length, head size]."""


def _gain_and_eps(norm: Any) -> tuple[Tensor, float]:
    if type(norm).__name__ == "GemmaRMSNorm":
        return 1 + norm.weight.float(), norm.eps
    return norm.weight, norm.variance_epsilon


class _FusedAttention(nn.Module):
    """Overrides the `forward` of a family's attention class. Training needs no KV cache."""

    uses_kernels = False

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: _Tables,
        attention_mask: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        in_fp8 = self.training and isinstance(self.q_proj, Fp8Linear)
        qkv, probe = self._project(hidden_states, in_fp8)
        q, k, v = self._heads(qkv.unflatten(-1, (-1, self.head_dim)), position_embeddings, probe)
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

    def _project(self: Any, x: Tensor, in_fp8: bool) -> tuple[Tensor, Tensor | None]:
        """Return q, k and v side by side, and the probe of an FP8 GEMM if RoPE is to take one."""
        layers = [self.q_proj, self.k_proj, self.v_proj]
        weights = [layer.weight for layer in layers]
        bias = None if self.q_proj.bias is None else torch.cat([layer.bias for layer in layers])
        if not in_fp8:
            return cast_cache.stacked_linear(x, weights, bias), None
        bound = norm_output_bound(self.q_proj.norm, x)
        if self.uses_kernels:
            return fp8_linear_with_probe(x, weights, bias, bound)
        return fp8_linear(x, weights, bias, bound), None

    def _heads(
        self: Any, qkv: Tensor, tables: _Tables, probe: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v as attention reads them, each [batch, length, heads, head size]."""
        q_heads = self.q_proj.out_features // self.head_dim
        has_norms = hasattr(self, "q_norm")
        if self.uses_kernels:
            gains = [self.q_norm.weight, self.k_norm.weight] if has_norms else []
            eps = self.q_norm.variance_epsilon if has_norms else 0.0
            return split_and_rotate(qkv, q_heads, tables, gains, eps, probe)
        kv_heads = self.k_proj.out_features // self.head_dim
        q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 2)
        if has_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        else:
            # Attention saves v for backward, and a view would keep q and k from before RoPE too.
            # QK-norm saves them in any case.
            v = v.contiguous()
        return *apply_rope(q, k, *tables), v


class _FusedLayer(nn.Module):
    """Overrides the `forward` of a family's decoder layer class, to run the norms' kernel."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_embeddings: _Tables | None = None,
        **_: Any,
    ) -> Tensor:
        multiplier = getattr(self, "residual_multiplier", 1)  # Granite has one.
        residual, x = residual_and_norm(hidden_states, *_gain_and_eps(self.input_layernorm))
        branch, _weights = self.self_attn(x, position_embeddings, attention_mask)
        residual = torch.add(residual, branch, alpha=multiplier)
        residual, x = residual_and_norm(residual, *_gain_and_eps(self.post_attention_layernorm))
        return torch.add(residual, self.mlp(x), alpha=multiplier)


@functools.cache  # Layers of one class share one compiled graph.
def _fused_class(override: type, stock: type) -> type:
    return type(f"Fused{stock.__name__}", (override, stock), {})


def has_bf16_residual(architecture: PreTrainedConfig, precision: str) -> bool:
    """Return whether `fuse_layers` keeps the residual stream in bf16, although weights are fp32."""
    return architecture.model_type in LLAMA_LIKE_FAMILIES and precision == "bf16"


def _start_residual_in_bf16(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
    """Follow autocast, unless that is to fp16, whose range a residual stream can exceed."""
    return embeddings.bfloat16() if compute_dtype(embeddings) == torch.bfloat16 else embeddings


def fuse_layers(model: Any, device: torch.device) -> None:
    """Switch a model from `build_model` to the fused layers, if its family has them."""
    if model.config.model_type not in LLAMA_LIKE_FAMILIES:
        return
    uses_kernels = devices.triton_unsupported_reason(device) is None
    model.get_input_embeddings().register_forward_hook(_start_residual_in_bf16)
    layer: Any
    for layer in decoder_layers(model):
        attention = layer.self_attn
        attention.__class__ = _fused_class(_FusedAttention, attention.__class__)
        attention.uses_kernels = uses_kernels
        if uses_kernels:
            layer.__class__ = _fused_class(_FusedLayer, layer.__class__)
