"""`export --gguf`, checked by llama.cpp's own programs. Tests that lack them are skipped."""

import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
from compress_cases import relative_distance
from models import tiny
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.runs.export import export_model

gguf = pytest.importorskip("gguf")

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-results"), reason="needs llama.cpp's programs on the PATH"
)
PROMPT = tiny.TEXT[:150]
HARD_TEXT = (
    "In 2024 IT'S 1234567 cafés;\n\n\tdon't  stop. f(x)=[y];\n日本語 🙂 <|endoftext|>The end"
)
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def save(folder, family="llama", activation="relu", tokenizer=None, **changes):
    sizes = {"hidden_size": 32, "head_dim": 16, "max_position_embeddings": 128}
    model = tiny.tiny_model(family, activation, **sizes | changes).eval()
    model.save_pretrained(folder / "model")
    (tokenizer or tiny.tiny_tokenizer()).save_pretrained(folder / "model")
    return model


def export(folder, dtype=None):
    export_model(str(folder / "model"), folder / "model.gguf", dtype, gguf=True)
    return folder / "model.gguf"


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def llama_cpp_logits(path):
    """Return the tokens of `PROMPT` and their logits, as llama.cpp computes them."""
    results = path.with_name("results.gguf")
    run("llama-results", "-m", path, "-p", PROMPT, "-o", results, "--threads", 1)
    tokens, logits = (torch.tensor(each.data) for each in gguf.GGUFReader(results).tensors)
    return tokens.long(), logits.view(len(tokens), -1)


def perplexity(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]).exp().item()


@torch.no_grad()
def assert_llama_cpp_computes(model, path, tolerance):
    tokens, theirs = llama_cpp_logits(path)
    assert tokens.tolist() == tiny.tiny_tokenizer()(PROMPT)["input_ids"]
    ours = model(tokens[None]).logits[0]
    assert relative_distance(theirs, ours) < tolerance
    assert perplexity(theirs, tokens) == pytest.approx(perplexity(ours, tokens), rel=0.005)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "activation", "changes"),
    [
        ("llama", "relu", {"tie_word_embeddings": True, "vocab_size": 384}),
        ("llama", "relu", {"mlp_bias": True, "attention_bias": True, "head_dim": 32}),
        ("llama", "silu", {"rope_parameters": LLAMA3_ROPE}),
        ("mistral", "relu", {}),
        ("qwen2", "relu", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("qwen3", "relu", {"head_dim": 32}),
        ("arcee", "relu", {}),
        ("arcee", "relu2", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    ],
)
def test_llama_cpp_gets_our_perplexity_in_f16(tmp_path, family, activation, changes):
    model = save(tmp_path, family, activation, **changes)
    assert_llama_cpp_computes(model, export(tmp_path, torch.float16), tolerance=0.005)


@needs_llama_cpp
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.005), (torch.bfloat16, 0.03)])
def test_the_other_dtypes(tmp_path, dtype, tolerance):
    model = save(tmp_path)
    assert_llama_cpp_computes(model, export(tmp_path, dtype), tolerance)


def train_bpe(pre_tokenizer, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=[tiny.EOS_TOKEN], show_progress=False, **options
    )
    backend.train_from_iterator([tiny.TEXT, HARD_TEXT], trainer)
    return backend


def wrap(backend):
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=tiny.EOS_TOKEN, eos_token=tiny.EOS_TOKEN
    )


def byte_level_tokenizer(*splitters, use_regex=False):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    sequence = pre_tokenizers.Sequence([*splitters, byte_level])
    return wrap(train_bpe(sequence, initial_alphabet=byte_level.alphabet()))


def split_by(pattern):
    return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")


def sentencepiece_tokenizer():
    """Return a tokenizer that is built like Llama 2's, and adds a BOS as that does."""
    trained = json.loads(train_bpe(pre_tokenizers.Metaspace(), limit_alphabet=30).to_str())["model"]
    tokens = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(pair) for pair in trained["merges"]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing(
        f"{tiny.EOS_TOKEN} $A", special_tokens=[(tiny.EOS_TOKEN, 0)]
    )
    return wrap(backend)


TOKENIZERS = {
    "gpt-2": lambda: byte_level_tokenizer(use_regex=True),
    "smollm": lambda: byte_level_tokenizer(pre_tokenizers.Digits(True), use_regex=True),
    "llama-bpe": lambda: byte_level_tokenizer(split_by(LLAMA3_PATTERN)),
    "qwen2": lambda: byte_level_tokenizer(split_by(LLAMA3_PATTERN.replace("{1,3}", ""))),
    "sentencepiece": sentencepiece_tokenizer,
}


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gets_the_same_tokens(tmp_path, kind):
    tokenizer = TOKENIZERS[kind]()
    save(tmp_path, tokenizer=tokenizer, vocab_size=512)
    (tmp_path / "text.txt").write_text(HARD_TEXT)
    result = run("llama-tokenize", "-m", export(tmp_path), "-f", tmp_path / "text.txt", "--ids")
    assert json.loads(result.stdout) == tokenizer(HARD_TEXT)["input_ids"]


def test_the_command_stores_the_chat_template_and_every_eos_token(tmp_path):
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    save(tmp_path, "mistral", tokenizer=tokenizer, eos_token_id=[7, 0], sliding_window=48)
    arguments = ["export", str(tmp_path / "model"), "--gguf", "--out", str(tmp_path / "out")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 0
    assert fields["tokenizer.ggml.eot_token_id"].contents() == 7
    assert fields["llama.context_length"].contents() == 48


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"activation": "relu2"}, "llama model with the activation relu2"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"family": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"tokenizer": byte_level_tokenizer(split_by(r"\w+"))}, "tokenizer"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused_at_once(tmp_path, changes, pattern):
    save(tmp_path, **changes)
    (tmp_path / "model/model.safetensors").unlink()
    with pytest.raises(UserError, match=pattern):
        export(tmp_path)
    assert not list(tmp_path.glob("*.gguf*"))


def test_a_file_is_never_replaced_and_never_mistaken_for_a_folder(tmp_path, caplog):
    save(tmp_path)
    (tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(UserError, match=r"model\.gguf .*exists"):
        export(tmp_path)
    assert (tmp_path / "model.gguf").read_text() == "mine"
    # A folder may have any name, as in the first release.
    export_model(str(tmp_path / "model"), tmp_path / "other.gguf", None)
    assert (tmp_path / "other.gguf/config.json").is_file()
    assert "needs --gguf" in caplog.text


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "sparsetrain.runs.gguf_file", raising=False)
    monkeypatch.delattr("sparsetrain.runs.gguf_file", raising=False)
    with pytest.raises(UserError, match=r"sparsetrain\[gguf\]"):
        export(tmp_path)
