"""Build a Hugging Face model without its weights."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig

from sparsetrain.models.classes import auto_class_for


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Return a causal language model in eval mode, with its parameters on the meta device.

    Its buffers are real tensors, because no checkpoint holds the rotary tables.
    """
    auto_class = auto_class_for(config) or AutoModelForCausalLM
    with register_module_parameter_registration_hook(_move_to_meta):  # type: ignore[arg-type]
        model = auto_class.from_config(
            copy.deepcopy(config),
            dtype=dtype,
            experts_implementation="eager",
            trust_remote_code=False,
        )
    return model.eval()


def _move_to_meta(
    module: nn.Module, name: str, parameter: nn.Parameter | None
) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return parameter
    return nn.Parameter(parameter.data.to("meta"), requires_grad=False)
