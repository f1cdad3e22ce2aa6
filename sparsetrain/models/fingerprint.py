"""A digest that tells models apart without reading all their weights.

Stored Hessians hold it, so it must not change. That is why it leaves out the tensors' names, and all of the config
but a few numbers: `transformers` renames and adds from release to release.
"""

import hashlib
import json

import torch
from torch import Tensor

from sparsetrain.models.streamed import StreamedModel

_ROTARY = ("rope_theta", "factor")
_SETTINGS = (
    "hidden_act",
    "activation_function",
    "rms_norm_eps",
    "layer_norm_epsilon",
    "layer_norm_eps",
    "num_attention_heads",
    "sliding_window",
    "num_experts_per_tok",
)


def _sample(tensor: Tensor) -> str:
    """Three rows, in a form that survives a cast to bf16."""
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    sample = rows[[0, len(rows) // 2, -1]].bfloat16().cpu().contiguous().view(torch.int16)
    return f"{tuple(tensor.shape)} {hashlib.sha256(sample.numpy().tobytes()).hexdigest()}"


def fingerprint(model: StreamedModel) -> str:
    config = model.config.get_text_config().to_dict()
    rotary = config.get("rope_parameters") or {}
    values = [*map(config.get, _SETTINGS), *map(rotary.get, _ROTARY)]
    settings = [float(value) if isinstance(value, int) else value for value in values]
    blocks = (model.stored_tensors(block) for block in (None, *range(len(model.blocks))))
    weights = [
        sorted(_sample(tensor) for tensor in tensors if tensor.numel()) for tensors in blocks
    ]
    return hashlib.sha256(json.dumps([settings, weights]).encode()).hexdigest()
