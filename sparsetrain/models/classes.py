"""Which class of `transformers` runs a config on text, and which class a checkpoint was saved from.

The two differ for some multimodal models. `AutoModelForCausalLM` builds only the text model of a
Qwen3.5 or a Llama 4, builds all of a Gemma 3, and does not know Mistral Small 3.
"""

import inspect
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel


def auto_class_for(config: PreTrainedConfig) -> Any:
    """Return the auto class that builds a causal language model from `config`, or None."""
    # BERT and its relatives have a causal LM class too, but are causal only with `is_decoder`.
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_masked_lm and not getattr(config, "is_decoder", False):
        return None
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM

    wrappers = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    if type(config) not in wrappers or getattr(config, "is_encoder_decoder", False):
        return None
    wrapper: Any = wrappers[type(config)]
    parameters = inspect.signature(wrapper.forward).parameters
    required = {
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    }
    runs_on_text_alone = "input_ids" in parameters and required <= {"self", "input_ids"}
    if runs_on_text_alone and wrapper.can_generate():
        return transformers.AutoModelForMultimodalLM
    return None


def saved_class(config: PreTrainedConfig) -> Any:
    """Return the stock class that the config's `architectures` names, if that takes this config."""
    names = config.architectures or [""]
    named = getattr(transformers, str(names[0]), None)
    is_model = isinstance(named, type) and issubclass(named, PreTrainedModel)
    return named if is_model and getattr(named, "config_class", None) is type(config) else None
