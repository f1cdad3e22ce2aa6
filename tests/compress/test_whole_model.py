"""What a command does not change comes through as it was, and loaders are told what is packed."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from compress_cases import (
    read_tensors,
    save_tiny_model,
    token_ids,
)
from family_cases import tiny_family_model
from models.tiny import tiny_config, tiny_tokenizer
from safetensors.torch import save_file

from sparsetrain import UserError, compress, generate
from sparsetrain.compress import pipeline
from sparsetrain.models import load_model, side_files
from sparsetrain.models.streamed import StreamedModel
from sparsetrain.runs.export import export_model

STORED = Path(__file__).parents[1] / "stored"
IDS = token_ids()


def quantize(model, out, **options):
    return compress.quantize(model, IDS, out, device="cpu", **options)


def prune(model, out, **options):
    return compress.prune(model, None, out, method="magnitude", device="cpu", **options)


def thresholds(model, out):
    return compress.calibrate_thresholds(model, IDS, out, device="cpu")


def export(model, out):
    return export_model(str(model), out, None)


def save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def ignored_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]


@pytest.mark.parametrize("command", [quantize, prune, thresholds, export])
def test_side_files_and_unused_tensors_are_copied(tmp_path, llama, command):
    source = save(llama.model, tmp_path / "model")
    extra = {"mtp.fc.weight": torch.randn(16, 32).half(), "mtp.steps": torch.tensor([3])}
    save_file(read_tensors(source) | extra, source / "model.safetensors", {"format": "pt"})
    kept = ["LICENSE", "README.md", "processor_config.json", "additional_chat_templates/rag.jinja"]
    stale = ["pytorch_model.bin", "consolidated.safetensors", "params.json", "onnx/config.json"]
    for name in kept + stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{ }")

    out = tmp_path / "out"
    command(source, out)
    for name in [*kept, "tokenizer.json", "tokenizer_config.json"]:
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not [name for name in stale if (out / name).exists()]
    written = read_tensors(out)
    torch.testing.assert_close({name: written[name] for name in extra}, extra, rtol=0, atol=0)
    if command is quantize:
        assert ignored_in(out) == ["lm_head", "mtp.fc"]


def test_another_tokenizer_replaces_all_of_the_sources_tokenizer_files(tmp_path, llama):
    source = save(llama.model, tmp_path / "model")
    for name in ("tokenizer.model", "LICENSE"):
        (source / name).write_text("old")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    prune(source, tmp_path / "out", tokenizer=tokenizer)
    assert "<new>" in (tmp_path / "out/tokenizer.json").read_text()
    assert (tmp_path / "out/LICENSE").exists()
    assert not (tmp_path / "out/tokenizer.model").exists()


def test_only_a_hub_models_side_files_are_downloaded(tmp_path, monkeypatch, caplog):
    sizes = {"LICENSE": 5, "model.safetensors": 9, "onnx/vocab.json": 5, "demo.mp4": 2**30}
    siblings = [SimpleNamespace(rfilename=name, size=size) for name, size in sizes.items()]
    hub = SimpleNamespace(
        model_info=lambda *_, **__: SimpleNamespace(siblings=siblings),
        hf_hub_download=lambda _, name: (tmp_path / name).write_text("text"),
    )
    monkeypatch.setattr(side_files, "huggingface_hub", hub)
    monkeypatch.setattr(side_files, "find_model_file", lambda _, name: str(tmp_path / name))
    assert list(side_files.find_side_files("owner/model")) == ["LICENSE"]
    assert [path.name for path in tmp_path.iterdir()] == ["LICENSE"]

    def fail(*_, **__):
        raise OSError("offline")

    hub.model_info = fail
    assert list(side_files.find_side_files("owner/model")) == ["LICENSE"]
    assert "offline" in caplog.text


@pytest.mark.parametrize("command", [quantize, export])
def test_a_model_with_another_head_keeps_its_head_and_its_class(tmp_path, command):
    config = tiny_config("qwen3", "silu", tie_word_embeddings=True, pad_token_id=0)
    source = transformers.Qwen3ForSequenceClassification(config)
    command(save(source, tmp_path / "model"), tmp_path / "out")
    loaded, problems = type(source).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(problems.values())
    assert loaded.config.architectures == [type(source).__name__]
    assert torch.equal(loaded.score.weight, source.score.weight)


def test_a_multimodal_model_stays_whole_from_memory_and_after_the_first_release(
    tmp_path, monkeypatch
):
    source = tiny_family_model("qwen3_5")
    prune(source, tmp_path / "from-memory")

    # The first release wrote its blocks under the keys of the text model.
    folder = save(source, tmp_path / "model")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(StreamedModel, "_find_stored_prefixes", lambda _: {})
        patch.setattr(pipeline, "_finish_output", lambda *_: 1 / 0)
        prune(folder, tmp_path / "continued")
    assert "model.layers.0.mlp.up_proj.weight" in read_tensors(tmp_path / ".continued.unfinished")
    prune(folder, tmp_path / "continued")

    for name in ("from-memory", "continued"):
        assert read_tensors(tmp_path / name).keys() == read_tensors(folder).keys()
        assert type(source).__name__ in (tmp_path / name / "config.json").read_text()


def test_routers_and_full_size_experts_are_ignored_under_their_stored_names(tmp_path):
    save_tiny_model(tmp_path / "mixtral", "mixtral")
    quantize(tmp_path / "mixtral", tmp_path / "a")
    assert "model.layers.1.block_sparse_moe.gate" in ignored_in(tmp_path / "a")

    quantize(tiny_family_model("gpt_oss"), tmp_path / "b", allow_rounding=True)
    patterns = [entry[3:] for entry in ignored_in(tmp_path / "b") if entry.startswith("re:")]
    assert "model.layers.0.mlp.router" in ignored_in(tmp_path / "b")
    assert any(re.match(each, "model.layers.0.mlp.experts.0.up_proj") for each in patterns)
    assert not any(re.match(each, "model.layers.0.self_attn.q_proj") for each in patterns)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"skip": "v_proj"}, r"v_proj with \S+k_proj"),
        ({"skip": "layers.1.mlp.up_proj"}, r"1\.mlp\.up_proj with \S+gate_proj"),
        ({"group_size": 8}, "groups of 8"),
        ({"bits": 8, "symmetric": False}, "8 bits with zero points"),
        ({"bits": 3}, "3 bits"),
        ({"skip": ["down_proj", "self_attn.*"], "symmetric": False}, None),
    ],
)
def test_what_vllm_refuses_gets_a_warning_before_the_work(
    tmp_path, llama, monkeypatch, caplog, options, warning
):
    monkeypatch.setattr(pipeline, "_process_block", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quantize(llama.folder, tmp_path / "out", **{"group_size": 0} | options)
    assert re.search(f"vLLM.*{warning}", caplog.text) if warning else "vLLM" not in caplog.text


def test_quantized_values_at_full_size_are_marked(tmp_path):
    save_tiny_model(tmp_path / "model", "gpt2")
    quantize(tmp_path / "model", tmp_path / "quantized")
    thresholds(tmp_path / "quantized", tmp_path / "thresholded")
    for marked in (tmp_path / "quantized", tmp_path / "thresholded", STORED / "quantized-mark-1"):
        with pytest.raises(UserError, match="quantized already"):
            prune(marked, tmp_path / "pruned")
    export(tmp_path / "quantized", tmp_path / "plain")
    assert prune(tmp_path / "plain", tmp_path / "pruned").sparsity >= 0.5


def test_zero_points_load_where_transformers_cannot_load_them(tmp_path, llama, monkeypatch):
    report = quantize(llama.folder, tmp_path / "out", group_size=0, symmetric=False, eval_data=IDS)
    monkeypatch.setattr("sparsetrain.models.load.transformers_loads_zero_points", lambda: False)
    loss = load_model(tmp_path / "out")(input_ids=IDS, labels=IDS).loss
    assert loss.exp().item() == pytest.approx(report.perplexity_after, rel=1e-5)


@pytest.mark.filterwarnings("ignore::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("bits", [3, 4])
def test_a_quantized_model_decodes_with_its_thresholds(tmp_path, bits, monkeypatch):
    # On a GPU, `generate` would take bf16, whose rounding can change a random model's tokens.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    save_tiny_model(tmp_path / "model", hidden_size=32, intermediate_size=64, head_dim=16)
    quantize(tmp_path / "model", tmp_path / "quantized", bits=bits)
    thresholds(tmp_path / "quantized", tmp_path / "both")
    export(tmp_path / "both", tmp_path / "plain")
    packed, plain, without = (
        generate(tmp_path / name, "The quick", max_new_tokens=12, temperature=0)
        for name in ("both", "plain", "quantized")
    )
    assert packed.tokens == plain.tokens != without.tokens
    assert packed.activation_sparsity == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"num_bits": 4', '"num_bits": 8', "8 bits"), ('"int"', '"float"', "integer")],
)
def test_thresholds_refuse_packed_weights_that_they_would_misread(tmp_path, old, new, message):
    config = shutil.copytree(STORED / "pack-quantized", tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        thresholds(tmp_path / "model", tmp_path / "out")
