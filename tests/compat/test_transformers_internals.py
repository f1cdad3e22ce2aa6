"""Each private part of `transformers` that we use still does what we need. A failure here names the one that moved."""

import copy

import pytest
import torch
import transformers
from models.tiny import tiny_model, tiny_tokenizer

from sparsetrain.compat import transformers_internals


def test_the_attention_backend_is_read_and_set_on_one_config():
    config = tiny_model("llama", "silu").config
    clone = copy.copy(config)
    transformers_internals.set_attention_implementation(clone, "eager")
    assert [transformers_internals.attention_implementation(each) for each in (config, clone)] == [
        "sdpa",
        "eager",
    ]


def test_model_classes_describe_their_attention_and_their_state():
    assert transformers_internals.supports_attention_backends(transformers.LlamaForCausalLM)
    assert not transformers_internals.supports_attention_backends(transformers.BloomForCausalLM)
    has_the_flag = hasattr(transformers.PreTrainedModel, "_is_stateful")
    assert transformers_internals.has_recurrent_state(transformers.MambaForCausalLM) == has_the_flag
    assert not transformers_internals.has_recurrent_state(transformers.LlamaForCausalLM)


def test_model_classes_name_their_fp32_parameters():
    assert "e_score_correction_bias" in transformers_internals.fp32_parameter_patterns(
        transformers.DeepseekV3ForCausalLM
    )
    assert transformers_internals.fp32_parameter_patterns(transformers.LlamaForCausalLM) == ()


def test_marked_modules_are_initialized_again():
    model = tiny_model("llama", "silu")
    before = model.model.layers[0].mlp.up_proj.weight.clone()
    transformers_internals.mark_uninitialized(model)
    model.initialize_weights()
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight, before)


def test_llama_4s_experts_are_rebuilt_when_quantized():
    from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

    config = transformers.Llama4TextConfig(hidden_size=8, intermediate_size=8, num_local_experts=2)
    assert transformers_internals.is_rebuilt_when_quantized(Llama4TextExperts(config))
    assert not transformers_internals.is_rebuilt_when_quantized(torch.nn.Linear(2, 2))


def test_mixtrals_experts_are_merged_as_they_load():
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=1))
    conversions = transformers_internals.weight_conversions(model)
    assert any(
        "gate_up_proj" in target
        for conversion in conversions
        for target in conversion.target_patterns
    )


def test_a_tokenizers_config_is_read(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    assert "tokenizer_class" in transformers_internals.tokenizer_config(tmp_path)


def test_a_derived_generation_config_is_marked():
    derived = transformers.GenerationConfig.from_model_config(transformers.LlamaConfig())
    assert derived.to_dict()[transformers_internals.FROM_MODEL_CONFIG] is True


def test_offloaded_weights_are_seen():
    accelerate = pytest.importorskip("accelerate")
    layer = torch.nn.Linear(2, 2)
    assert not transformers_internals.is_offloaded(layer)
    accelerate.cpu_offload(torch.nn.Sequential(layer), execution_device="cpu")
    assert transformers_internals.is_offloaded(layer)
