"""Whole models through `prune`, and back through stock transformers."""

import json
import shutil

import pytest
import torch
from compress_cases import (
    TEXT,
    have_same_tensors,
    load_with_transformers,
    perplexity,
    prune_on_ranks,
    read_tensors,
    reference_hessians,
    relative_distance,
    save_tiny_model,
    token_ids,
)
from training_cases import contents
from transformers.models.llama import modeling_llama

from sparsetrain import UserError, compress
from sparsetrain.compress import pipeline
from sparsetrain.compress.calibration.calibrator import Calibrator
from sparsetrain.compress.pruning import method as pruning_method
from sparsetrain.compress.pruning.method import PruningMethod

HELD_OUT = token_ids(4, seed=1)
BAD_SPARSITIES = (-0.1, 1, 50, "50%", "4:8", "nan", "", None, False)


def prune(model, out, **keywords):
    defaults = {"data": token_ids(), "eval_data": HELD_OUT, "device": "cpu"}
    return compress.prune(model, out=out, **defaults | keywords)


@pytest.mark.parametrize(
    ("family", "method", "sparsity", "skip", "layer_count"),
    [
        ("llama", "magnitude", 0.7, [], 14),
        ("qwen2", "wanda", 0.3, ["down_proj", "layers.0.self_attn.*"], 8),
        ("opt", "ria", 0.5, [], 12),
        ("gpt2", "sparsegpt", 0.7, [], 8),
        ("mixtral", "sparsegpt", 0.6, [], 24),
    ],
)
def test_stock_transformers_computes_what_was_reported(
    tmp_path, family, method, sparsity, skip, layer_count
):
    model = save_tiny_model(tmp_path / "model", family)
    source_files = contents(tmp_path / "model")
    out = tmp_path / "out"
    report = prune(tmp_path / "model", out, method=method, sparsity=sparsity, skip=skip)
    loaded = load_with_transformers(out)
    assert report.perplexity_before == pytest.approx(perplexity(model, HELD_OUT), rel=1e-5)
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)
    assert len(report.layers) == layer_count
    assert report.parameters == model.num_parameters()
    assert all(layer.zeros == round(sparsity * layer.weights) for layer in report.layers)

    old = model.state_dict()
    new = loaded.state_dict()
    changed = [new[name] for name in old if not torch.equal(old[name], new[name])]
    assert sum(x.numel() for x in changed) == sum(layer.weights for layer in report.layers)
    assert sum((x == 0).sum() for x in changed) == sum(layer.zeros for layer in report.layers)
    assert contents(tmp_path / "model") == source_files
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


def test_two_of_four_gives_ordinary_weights_and_the_same_config(tmp_path):
    def layouts(tensors):
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    save_tiny_model(tmp_path / "model", activation="relu")
    prune(tmp_path / "model", tmp_path / "out", sparsity="2:4")
    pruned = read_tensors(tmp_path / "out")
    assert layouts(pruned) == layouts(read_tensors(tmp_path / "model"))
    for name, tensor in pruned.items():
        if "proj" in name:
            assert ((tensor == 0).view(-1, 4).sum(1) == 2).all()

    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == json.loads((tmp_path / "model/config.json").read_text())
    assert config["hidden_act"] == "relu"
    assert (tmp_path / "out/tokenizer.json").is_file()


@pytest.mark.parametrize(("sparsity", "group_size"), [(0.5, 16), ("2:4", 4)])
def test_a_square_conv1d_is_pruned_along_its_inputs(tmp_path, sparsity, group_size):
    name = "transformer.h.0.attn.c_proj"
    model = save_tiny_model(tmp_path / "model", "gpt2")
    prune(tmp_path / "model", tmp_path / "out", method="wanda", sparsity=sparsity)

    input_norms = reference_hessians(model, token_ids())[name].diagonal().sqrt()
    scores = model.get_submodule(name).weight.T.abs() * input_norms
    expected_mask = scores.reshape(-1, group_size).argsort(1).argsort(1) < group_size // 2
    pruned = load_with_transformers(tmp_path / "out").get_submodule(name).weight.T
    assert torch.equal(pruned.reshape(-1, group_size) == 0, expected_mask)


def test_a_block_is_calibrated_on_the_pruned_blocks_before_it_and_with_no_mask(
    tmp_path, llama, monkeypatch
):
    prune_group = pruning_method.prune_group
    attention_forward = modeling_llama.LlamaAttention.forward
    used_hessians = {}
    attention_masks = []

    def record_hessian(weights, hessian, options):
        used_hessians.update(dict.fromkeys(weights, hessian))
        return prune_group(weights, hessian, options)

    def record_mask(*arguments, **keywords):
        attention_masks.append(keywords["attention_mask"])
        return attention_forward(*arguments, **keywords)

    monkeypatch.setattr(pruning_method, "prune_group", record_hessian)
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", record_mask)
    prune(llama.folder, tmp_path / "out", method="wanda")
    assert set(attention_masks) == {None}

    name = "model.layers.2.self_attn.k_proj"
    of_pruned = reference_hessians(load_with_transformers(tmp_path / "out"), token_ids())[name]
    of_original = reference_hessians(llama.model, token_ids())[name]
    assert relative_distance(used_hessians[name].matrix, of_pruned) < 1e-5
    assert relative_distance(used_hessians[name].matrix, of_original) > 1e-2


@pytest.mark.parametrize(
    ("method", "dtype"), [("magnitude", torch.float32), ("sparsegpt", torch.bfloat16)]
)
def test_dtypes_and_ties_are_kept_and_a_model_in_memory_is_not_changed(tmp_path, method, dtype):
    model = save_tiny_model(tmp_path / "model", dtype=dtype, tie_word_embeddings=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    prune(tmp_path / "model", tmp_path / "from-folder", method=method)
    prune(model, tmp_path / "from-memory", method=method)
    assert have_same_tensors(tmp_path / "from-folder", tmp_path / "from-memory")
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "from-folder").values()} == {dtype}
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())

    loaded = load_with_transformers(tmp_path / "from-folder")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_layers_that_are_tied_to_each_other_are_not_pruned(tmp_path, monkeypatch, caplog):
    first = "model.layers.0.mlp.up_proj.weight"
    second = "model.layers.1.mlp.up_proj.weight"
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "_tied_weights_keys", {second: first})
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    with caplog.at_level("INFO", "sparsetrain"):
        report = prune(tmp_path / "model", tmp_path / "out")
    assert len(report.layers) == 12
    assert "weights are tied" in caplog.text

    loaded = load_with_transformers(tmp_path / "out")
    assert torch.equal(loaded.get_parameter(second), model.get_parameter(first))
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)


def test_magnitude_only_evaluates_and_on_the_tokens_that_other_methods_hold_out(
    tmp_path, llama, monkeypatch, caplog
):
    def prune_into(name, method="magnitude", **keywords):
        return prune(llama.folder, tmp_path / name, method=method, eval_data=None, **keywords)

    wanda = prune_into("wanda", "wanda", data=TEXT, samples=4, seq_len=16, eval_samples=3)
    monkeypatch.setattr(Calibrator, "__init__", lambda *_: pytest.fail("calibrated"))

    same_text = prune_into("same", data=TEXT, samples=4, seq_len=16, eval_samples=3)
    assert same_text.perplexity_before == wanda.perplexity_before
    assert same_text.held_out_tokens == 45

    short_text = prune_into("short", data=TEXT, samples=10**5, seq_len=16, eval_samples=3)
    assert short_text.held_out_tokens == 45

    from_ids = prune_into("ids", data=iter([HELD_OUT]))
    assert from_ids.perplexity_before == pytest.approx(perplexity(llama.model, HELD_OUT), rel=1e-5)
    assert "--eval-data" not in caplog.text

    without_data = prune_into("no-data", data=None)
    assert without_data.perplexity_after is None
    assert without_data.layers[0].error is None
    assert "--eval-data" in caplog.text
    assert have_same_tensors(tmp_path / "no-data", tmp_path / "same")


def test_magnitude_refuses_to_evaluate_a_model_that_calls_its_blocks_twice(
    tmp_path, llama, monkeypatch
):
    forward = modeling_llama.LlamaModel.forward

    def forward_twice(*arguments, **keywords):
        forward(*arguments, **keywords)
        return forward(*arguments, **keywords)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", forward_twice)
    with pytest.raises(UserError, match=r"LlamaForCausalLM .*in order"):
        prune(llama.folder, tmp_path / "out", method="magnitude")


def test_stored_hessians_take_the_place_of_calibration(tmp_path, llama):
    hessians = tmp_path / "hessians"
    compress.compute_hessians(llama.folder, token_ids(), hessians, device="cpu")
    stored = prune(llama.folder, tmp_path / "stored", data=None, hessians=hessians)
    # Only the first block's seven layers get the same inputs in both ways.
    assert (
        stored.layers[:7]
        == prune(llama.folder, tmp_path / "fresh", match_original=False).layers[:7]
    )

    magnitude = prune(
        llama.folder, tmp_path / "magnitude", data=None, hessians=hessians, method="magnitude"
    )
    for by_sparsegpt, by_magnitude in zip(stored.layers, magnitude.layers, strict=True):
        assert by_sparsegpt.error < by_magnitude.error
    with pytest.raises(UserError, match="another model"):
        prune(tmp_path / "stored", tmp_path / "again", hessians=hessians)


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_an_interrupted_job_keeps_its_finished_blocks(tmp_path, llama, monkeypatch, method):
    out = tmp_path / "out"
    whole = prune(llama.folder, tmp_path / "whole", method=method)
    compress_block = PruningMethod.compress_block
    calls = 0

    def interrupt_third_call(*arguments):
        nonlocal calls
        calls += 1
        if calls == 3:
            raise KeyboardInterrupt
        return compress_block(*arguments)

    monkeypatch.setattr(PruningMethod, "compress_block", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        prune(llama.folder, out, method=method)
    assert not out.exists()

    with pytest.raises(UserError, match=r"sparsity 0\.5, not 2:4"):
        prune(llama.folder, out, method=method, sparsity="2:4")
    with pytest.raises(UserError, match=r"\.out\.unfinished"):
        compress.quantize(llama.folder, token_ids(), out, group_size=8, device="cpu")
    assert prune(llama.folder, out, method=method) == whole
    assert calls == 4
    assert have_same_tensors(out, tmp_path / "whole")


def test_an_expert_without_tokens_is_pruned_by_magnitude_only_when_allowed(tmp_path):
    folder = tmp_path / "model"
    save_tiny_model(folder, "mixtral", num_local_experts=16)
    four_tokens = token_ids(1, 4)
    with pytest.raises(UserError, match=r"experts\.\d+\.gate_up_proj: no calibration token"):
        prune(folder, tmp_path / "out", data=four_tokens, method="wanda")

    report = prune(folder, tmp_path / "out", data=four_tokens, method="wanda", allow_magnitude=True)
    fallbacks = [layer for layer in report.layers if layer.method == "magnitude"]
    assert {(layer.tokens, layer.error, layer.sparsity) for layer in fallbacks} == {(0, None, 0.5)}
    assert f"{len(fallbacks)} of them by magnitude" in str(report)


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_ranks_prune_as_one_process_does(tmp_path, llama, pair, method):
    held_out = HELD_OUT[:1]  # One sequence leaves the second rank nothing to score.
    out = tmp_path / "two"
    report, other_report = pair.each(
        prune_on_ranks, llama.folder, token_ids(), out, method=method, eval_data=held_out
    )
    assert report == other_report
    loaded = load_with_transformers(out)
    assert report.perplexity_after == pytest.approx(perplexity(loaded, held_out), rel=1e-5)
    alone = prune(llama.folder, tmp_path / "one", method=method, eval_data=held_out)
    assert report.perplexity_after == pytest.approx(alone.perplexity_after, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"sparsity": sparsity}, "`sparsity` must be") for sparsity in BAD_SPARSITIES),
        ({"method": "wando"}, r"`method` wando.*wanda\?"),
        ({"damping": 2}, "`damping` .* not 2"),
        ({"data": None, "method": "ria"}, "ria needs `data`"),
        ({"skip": "dwon_proj"}, "`skip` dwon_proj .*to prune"),
        ({"skip": ["*"]}, "no layer left to prune"),
        ({"data": TEXT, "samples": 10**5}, r"squares\.txt .*100,000 samples"),
        ({"data": TEXT, "seq_len": 33, "method": "magnitude"}, "32 positions"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, llama, options, message, monkeypatch):
    monkeypatch.setattr(pipeline, "_process_block", lambda *_: pytest.fail("work began"))
    with pytest.raises(UserError, match=message):
        prune(llama.folder, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_width_that_four_does_not_divide_is_refused_or_skipped(tmp_path):
    save_tiny_model(tmp_path / "model", intermediate_size=42)
    with pytest.raises(UserError, match=r"layers\.0\.mlp\.down_proj has 42 inputs.*`skip`"):
        prune(tmp_path / "model", tmp_path / "out", sparsity="2:4")
    report = prune(tmp_path / "model", tmp_path / "out", sparsity="2:4", skip="down_proj")
    assert report.sparsity == 0.5


def test_a_quantized_model_a_used_folder_and_a_full_disk_are_refused(tmp_path, llama, monkeypatch):
    int4 = tmp_path / "int4"
    compress.quantize(llama.folder, token_ids(), int4, group_size=8, eval_samples=0, device="cpu")
    with pytest.raises(UserError, match=r"model is (already )?quantized"):
        prune(int4, tmp_path / "out")
    with pytest.raises(UserError, match=r"int4 .*exists"):
        prune(llama.folder, int4)

    usage = shutil.disk_usage(tmp_path)._replace(free=4 * llama.model.num_parameters() - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="GB free"):
        prune(llama.folder, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["int4"]
