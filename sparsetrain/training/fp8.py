"""`train.fp8`: which of a model's layers multiply in FP8.

These are the Linear layers of its transformer blocks, except that a `SparseFFN` has only its gate
in FP8, on both of its paths. The parameters do not change.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.models.build import build_model
from sparsetrain.models.families import LLAMA_LIKE_FAMILIES, decoder_layers
from sparsetrain.nn.sparse_ffn import SparseFFN, find_sparse_ffns, sparse_ffn_projections
from sparsetrain.ops.fp8 import FP8_MULTIPLE, fp8_linear, norm_output_bound


class Fp8Linear(nn.Linear):
    """An `nn.Linear` that trains in FP8. It evaluates as the exported model does, without FP8."""

    norm: nn.Module | None = None
    """The RMSNorm whose output is this layer's input, if that is known."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        return fp8_linear(input, [self.weight], self.bias, norm_output_bound(self.norm, input))


def _fp8_layers(model: nn.Module) -> dict[str, nn.Linear]:
    blocks = decoder_layers(model)
    excluded = sparse_ffn_projections(blocks)
    return {
        name: module
        for name, module in blocks.named_modules()
        if isinstance(module, nn.Linear) and module not in excluded
    }


def fp8_weight_names(architecture: PreTrainedConfig, sparse: bool) -> list[str]:
    """Return the names of the weights that `enable_fp8` makes a model read in FP8."""
    model = build_model(architecture, sparse, torch.device("meta"))
    layers = {*_fp8_layers(model).values(), *(ffn._relu_proj for ffn in find_sparse_ffns(model))}
    return [f"{name}.weight" for name, module in model.named_modules() if module in layers]


def enable_fp8(model: Any) -> None:
    """Switch the layers of a model from `build_model` to FP8."""
    for layer in _fp8_layers(model).values():
        layer.__class__ = Fp8Linear
    for ffn in find_sparse_ffns(model):
        ffn._fp8_gate = True
    if model.config.model_type in LLAMA_LIKE_FAMILIES:
        for block in decoder_layers(model):
            _link_norms(block)


def _link_norms(block: Any) -> None:
    """Tell the FP8 layers of a Llama-like block which norm they follow."""
    readers = {
        block.input_layernorm: [block.self_attn.q_proj],  # Its GEMM computes k and v too.
        block.post_attention_layernorm: [getattr(block.mlp, "gate_proj", None), block.mlp.up_proj],
    }
    for norm, layers in readers.items():
        for layer in layers:
            if isinstance(layer, Fp8Linear):
                vars(layer)["norm"] = norm  # An assignment would register it as a submodule.
    if isinstance(block.mlp, SparseFFN):
        vars(block.mlp)["_norm"] = block.post_attention_layernorm


def check_fp8_model(architecture: PreTrainedConfig, sparse: bool) -> None:
    """Refuse a model whose layers cannot multiply in FP8."""
    layers = _fp8_layers(build_model(architecture, sparse, torch.device("meta")))
    if not layers:
        raise UserError(
            f"train.fp8 needs Linear layers, and a {architecture.model_type} model has none in "
            "its blocks."
        )
    for name, layer in layers.items():
        if layer.out_features % FP8_MULTIPLE or layer.in_features % FP8_MULTIPLE:
            raise UserError(
                f"train.fp8 needs sizes that are multiples of {FP8_MULTIPLE}, but "
                f"{name.partition('.')[2]} is {layer.out_features} × {layer.in_features}."
            )
