"""Write a model and its tokenizer as one GGUF file, for llama.cpp and what is built on it.

llama.cpp's own converter knows a BPE tokenizer by a hash, and so refuses any that we trained. This
writer uses its `gguf` package, and knows a tokenizer by how it splits text. A GGUF file names no
activation: each architecture has a fixed one, which the caller must have given the model.
"""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic, sole_writer

try:
    import gguf
except ImportError as error:
    raise UserError(
        "--gguf needs the gguf package. Install it with: pip install 'sparsetrain[gguf]'"
    ) from error

# By `model_type`.
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "arcee": gguf.MODEL_ARCH.ARCEE,
}
# For these, llama.cpp's RoPE turns neighbouring channels, where `transformers` turns a channel of
# each half of a head. Only they read a tensor of RoPE factors.
_LLAMA_LIKE = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.ARCEE)
_FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
    torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16,
}


def check_convertible(config: PreTrainedConfig, tokenizer: Any, name: str) -> None:
    """Raise `UserError` if llama.cpp has no equal of the architecture or of the tokenizer."""
    family = config.model_type
    if family not in _ARCHITECTURES:
        raise UserError(
            f"{name} is of type {family!r}, and --gguf writes only {', '.join(_ARCHITECTURES)}. "
            "Try llama.cpp's convert_hf_to_gguf.py."
        )
    rope_types = ["default", "linear"]
    if _ARCHITECTURES[family] in _LLAMA_LIKE:
        rope_types.append("llama3")
    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in rope_types:
        raise UserError(
            f"{name} has RoPE of type {rope_type!r}, and --gguf writes only "
            f"{', '.join(rope_types)} for a {family} model."
        )
    # llama.cpp reads these biases only for a Llama, which a ReLU Arcee becomes.
    if family == "qwen3" or (family == "arcee" and config.hidden_act != "relu"):
        for key in ("attention_bias", "mlp_bias"):
            if getattr(config, key, False):
                raise UserError(f"{name} has {key}, which llama.cpp lacks for a {family} model.")
    if not _is_sentencepiece(tokenizer) and _find_pre_tokenizer(tokenizer) is None:
        raise UserError(
            f"The tokenizer of {name} splits text in a way that --gguf does not know. It writes "
            f"SentencePiece's BPE, and byte-level BPE that splits like {', '.join(_SPLITTERS)}."
        )


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    """Write the file atomically. Matrices keep their dtype, and vectors become fp32."""
    architecture = _ARCHITECTURES[model.config.model_type]
    with sole_writer(path), atomic(path) as temporary:
        writer = gguf.GGUFWriter(temporary, gguf.MODEL_ARCH_NAMES[architecture])
        try:
            writer.add_name(path.stem)
            writer.add_file_type(_FILE_TYPES[model.dtype])
            _add_hyperparameters(writer, model)
            _add_tokenizer(writer, tokenizer, model)
            _add_tensors(writer, model, architecture)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


# The model


def _add_hyperparameters(writer: Any, model: Any) -> None:
    config = model.config
    head_size = model.model.layers[0].self_attn.head_dim
    # llama.cpp has no sliding window for these architectures, so the context ends with the window.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    rope = config.rope_parameters
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        factors = unscaled / model.model.rotary_emb.inv_freq.float()
        _add_tensor(writer, "rope_freqs.weight", factors)


def _add_tensors(writer: Any, model: Any, architecture: Any) -> None:
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    head_size = model.model.layers[0].self_attn.head_dim
    # A tied head is not listed, and llama.cpp then uses the embeddings too.
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        if architecture in _LLAMA_LIKE and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = tensor.unflatten(0, (-1, 2, head_size // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        _add_tensor(writer, names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)


def _add_tensor(writer: Any, name: str | None, tensor: Tensor) -> None:
    tensor = tensor.contiguous() if tensor.dim() > 1 else tensor.float()
    if tensor.dtype == torch.bfloat16:  # NumPy has no bf16.
        raw_bytes = tensor.view(torch.uint8).numpy()
        writer.add_tensor(name, raw_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, tensor.numpy())


# The tokenizer


def _split_by(pattern: str) -> Any:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


_GPT2_SPLITTER = pre_tokenizers.ByteLevel(add_prefix_space=False)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# What llama.cpp's pre-tokenizers do, by its names for them.
_SPLITTERS = {
    "gpt-2": _GPT2_SPLITTER,
    "smollm": pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), _GPT2_SPLITTER]
    ),
    "llama-bpe": _split_by(rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"),
    "qwen2": _split_by(rf"{_WORDS}|\p{{N}}|{_SIGNS_AND_SPACES}"),
}
_SAMPLE_TEXT = "It'S 1234567.89, camelCase's\r\n\n\tdon't   f(x)=[café];\n/a_b ﬁ 日本語12 🙂  \n"


def _tokenizer_model(tokenizer: Any) -> dict[str, Any]:
    return dict(json.loads(tokenizer.backend_tokenizer.to_str())["model"])


def _is_sentencepiece(tokenizer: Any) -> bool:
    """Return whether it is a BPE over characters, with ▁ for a space and bytes as a fallback."""
    model = _tokenizer_model(tokenizer)
    if model["type"] != "BPE" or not model.get("byte_fallback"):
        return False
    return "▁" in model["vocab"] and "<0x00>" in model["vocab"]


def _find_pre_tokenizer(tokenizer: Any) -> str | None:
    """Return llama.cpp's name for how a byte-level BPE splits text, or None if we know of none."""
    backend = tokenizer.backend_tokenizer
    if _tokenizer_model(tokenizer)["type"] != "BPE" or backend.pre_tokenizer is None:
        return None
    # llama.cpp does not normalize. NFC leaves this text alone, as it does nearly all text.
    if backend.normalizer and backend.normalizer.normalize_str(_SAMPLE_TEXT) != _SAMPLE_TEXT:
        return None
    words = backend.pre_tokenizer.pre_tokenize_str(_SAMPLE_TEXT)
    for name, splitter in _SPLITTERS.items():
        if splitter.pre_tokenize_str(_SAMPLE_TEXT) == words:
            return name
    return None


def _add_tokenizer(writer: Any, tokenizer: Any, model: Any) -> None:
    is_sentencepiece = _is_sentencepiece(tokenizer)
    tokens_by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    added_tokens = tokenizer.added_tokens_decoder
    tokens = []
    token_types = []
    for index in range(model.config.vocab_size):
        token = tokens_by_id.get(index, f"[PAD{index}]")
        tokens.append(token)
        if index not in tokens_by_id:  # The embeddings are padded.
            token_types.append(gguf.TokenType.UNUSED)
        elif is_sentencepiece and len(token) == 6 and token.startswith("<0x"):
            token_types.append(gguf.TokenType.BYTE)
        elif index not in added_tokens:
            token_types.append(gguf.TokenType.NORMAL)
        elif added_tokens[index].special:
            token_types.append(gguf.TokenType.CONTROL)
        else:
            token_types.append(gguf.TokenType.USER_DEFINED)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)

    merges = _tokenizer_model(tokenizer)["merges"]
    if is_sentencepiece:
        # llama.cpp first makes the token of the highest score, where BPE takes the first merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_find_pre_tokenizer(tokenizer))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    _add_special_tokens(writer, tokenizer, model)


def _add_special_tokens(writer: Any, tokenizer: Any, model: Any) -> None:
    listed = model.generation_config.eos_token_id
    listed = listed if isinstance(listed, list) else [listed]
    eos_ids = dict.fromkeys(each for each in (tokenizer.eos_token_id, *listed) if each is not None)
    # Generation ends at each of these three.
    add_end_tokens = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token_id in zip(add_end_tokens, eos_ids, strict=False):
        add(token_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
