"""A tiny model of any widely used family, made by shrinking the defaults of its config class."""

import dataclasses

import torch
import transformers
from models.tiny import VOCAB_SIZE

DENSE = """llama mistral ministral3 qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 olmo3
granite cohere cohere2 glm4 smollm3 starcoder2 stablelm nemotron arcee apertus exaone4 seed_oss
ernie4_5 hunyuan_v1_dense gpt2 gpt_neox gptj gpt_bigcode opt bloom falcon mpt"""
MIXTURES = """mixtral qwen2_moe qwen3_moe deepseek_v2 deepseek_v3 glm4_moe gpt_oss granitemoe olmoe
phimoe minimax_m2 ernie4_5_moe hunyuan_v1_moe llama4_text"""
HYBRIDS = """qwen3_next qwen3_5_text lfm2 jamba bamba falcon_h1 nemotron_h granitemoehybrid mamba
mamba2 kimi_linear olmo_hybrid"""
WRAPPERS = """gemma3 gemma4 qwen3_5 qwen3_5_moe llama4 mistral3 llava llava_next qwen2_vl
qwen2_5_vl qwen3_vl qwen3_vl_moe glm4v idefics3 smolvlm internvl aya_vision qwen2_audio voxtral"""
FAMILIES = " ".join([DENSE, MIXTURES, HYBRIDS, WRAPPERS]).split()

# Each value replaces the default of those of its keys that a config has.
_SIZES = {
    32: "hidden_size n_embd d_model embed_dim out_hidden_size word_embed_proj_dim ffn_dim "
    "intermediate_size ffn_hidden_size dense_intermediate_size block_ff_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp encoder_ffn_dim moe_shared_expert_intermediate_size "
    "projector_input_dim projector_output_dim max_position_embeddings n_positions max_seq_len",
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim "
    "linear_value_head_dim mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
    "mamba_chunk_size chunk_size sliding_window hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads",
    2: "num_hidden_layers n_layer n_layers depth encoder_layers num_attention_heads n_head n_heads "
    "num_heads encoder_attention_heads attention_heads num_key_value_heads num_experts_per_tok "
    "moe_k moe_topk linear_num_key_heads linear_num_value_heads",
    1: "n_group n_groups topk_group first_k_dense_replace num_global_layers eos_token_id",
    0: "bos_token_id pad_token_id",
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
}
_DERIVED_KEYS = "layer_types no_rope_layers moe_layers mlp_layer_types per_layer_config"
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 8}
_LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
_CHANGES = {
    "qwen3": {"rope_parameters": _YARN, "tie_word_embeddings": True},
    "hunyuan_v1_dense": {"head_dim": 16},
    "qwen3_next": _LINEAR_THEN_FULL,
    "qwen3_5_text": _LINEAR_THEN_FULL,
    "qwen3_5_moe_text": _LINEAR_THEN_FULL,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 8},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mlp"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "mamba": {"time_step_rank": 8},
    "mamba2": {"num_heads": 4},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "glm4v_text": {"rope_parameters": _MROPE},
}


def _shrink(default):
    """Return the arguments for a tiny config of the class of `default`."""
    fields = {field.name for field in dataclasses.fields(default)}
    values = {key: value for key, value in default.to_dict().items() if key in fields}
    for key in _DERIVED_KEYS.split():
        values.pop(key, None)
    values |= {key: size for size, keys in _SIZES.items() for key in keys.split() if key in fields}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            values[name] = _shrink(part) | {"model_type": part.model_type}
    return values | _CHANGES.get(default.model_type, {})


def tiny_family_model(family):
    """Return a seeded model in the class that the family's checkpoints are published in."""
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**_shrink(config_class()))
    is_wrapper = config_class in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    auto = "AutoModelForMultimodalLM" if is_wrapper else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.15)
    return model.eval()
