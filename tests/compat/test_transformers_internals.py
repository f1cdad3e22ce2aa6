"""Each private part of `transformers` that we use still does what we need."""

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


@pytest.fixture
def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))


def test_stacked_experts_are_seen(mixtral):
    experts = mixtral.model.layers[0].mlp.experts
    assert [m for m in mixtral.modules() if transformers_internals.is_expert_stack(m)] == [experts]
    assert not transformers_internals.has_transposed_experts(experts)


def test_experts_are_split_for_a_checkpoint_and_map_back(mixtral):
    conversion = transformers_internals.CheckpointConversion(mixtral)
    tensors = mixtral.state_dict()
    name = "model.layers.0.mlp.experts.down_proj"
    keys = conversion.revert({name: tensors[name]})
    assert len(keys) == mixtral.config.num_local_experts
    ((renamed, pattern),) = {conversion.rename(key, tensors) for key in keys}
    assert renamed == name
    assert pattern in conversion.converter(pattern).source_patterns
    assert conversion.sort_keys(["e.10", "e.2"]) == ["e.2", "e.10"]


def test_a_missing_file_is_none(tmp_path):
    (tmp_path / "here.json").touch()
    assert transformers_internals.optional_cached_file(str(tmp_path), "here.json")
    assert transformers_internals.optional_cached_file(str(tmp_path), "missing.json") is None


def test_a_forgotten_warning_is_given_again(monkeypatch):
    logger = transformers.utils.logging.get_logger("transformers.test")
    given = []
    monkeypatch.setattr(logger, "warning", given.append)
    for _ in range(2):
        logger.warning_once("once")
        transformers_internals.forget_warnings()
    assert given == ["once", "once"]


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
