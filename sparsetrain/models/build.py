"""Build a `transformers` model for training, and swap our blocks into it."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sparsetrain.nn import SparseFFN

# SDPA under a name that has no mask builder. The stock builder makes the host wait for the GPU on
# every forward pass, only to find that packed, unpadded sequences need no mask.
_CAUSAL_SDPA = "sparsetrain_causal"
AttentionInterface.register(_CAUSAL_SDPA, sdpa_attention_forward)


def sparse_block(mlp: Any) -> SparseFFN:
    """Return a block that shares the Linear layers of a Llama-style `mlp`."""
    gate: nn.Linear | None = getattr(mlp, "gate_proj", None)
    block = SparseFFN(
        mlp.up_proj.in_features, mlp.up_proj.out_features, gated=gate is not None, device="meta"
    )
    block.gate_proj, block.up_proj, block.down_proj = gate, mlp.up_proj, mlp.down_proj
    return block.to(mlp.up_proj.weight.device)


def build_model(config: PreTrainedConfig, sparse: bool, device: torch.device) -> PreTrainedModel:
    """Return a fresh fp32 model for unpadded batches. A seed gives the same weights whatever the FFN."""
    attention = "sdpa" if getattr(config, "sliding_window", None) else _CAUSAL_SDPA
    with device:
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
        )
    for layer in model.model.layers if sparse else ():
        layer.mlp = sparse_block(layer.mlp)
    return model


def count_parameters(config: PreTrainedConfig) -> int:
    return sum(
        parameter.numel()
        for parameter in build_model(config, False, torch.device("meta")).parameters()
    )
