"""Whole models through `prune`, and back through stock transformers."""

import json
import shutil

import pytest
import torch
from compress_cases import (
    TEXT,
    distance,
    hooked_hessians,
    perplexity,
    prune_on_ranks,
    same_tensors,
    saved,
    tensors,
    token_ids,
)
from training_cases import contents
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from sparsetrain import UserError, compress
from sparsetrain.compress import prune_run
from sparsetrain.compress.calibration import Calibration

HELD_OUT = token_ids(4, seed=1)


def prune(model, out, **keywords):
    return compress.prune(
        model, out=out, **{"data": token_ids(), "eval_data": HELD_OUT, "device": "cpu"} | keywords
    )


def reloaded(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(folder, num_hidden_layers=3)


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("llama", {"method": "magnitude", "sparsity": 0.7}, 14),
        (
            "qwen2",
            {"method": "wanda", "sparsity": 0.3, "skip": ["down_proj", "layers.0.self_attn.*"]},
            8,
        ),
        ("opt", {"method": "ria", "sparsity": 0.5}, 12),
        ("gpt2", {"method": "sparsegpt", "sparsity": 0.7}, 8),
        ("mixtral", {"method": "sparsegpt", "sparsity": 0.6}, 24),
    ],
)
def test_stock_transformers_computes_what_was_reported(tmp_path, family, options, layers):
    model = saved(tmp_path / "model", family)
    source = contents(tmp_path / "model")
    report, loaded = (
        prune(tmp_path / "model", tmp_path / "out", **options),
        reloaded(tmp_path / "out"),
    )
    assert report.perplexity_before == pytest.approx(perplexity(model, HELD_OUT), rel=1e-5)
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)
    assert (len(report.layers), report.parameters) == (layers, model.num_parameters())
    assert all(x.zeros == round(options["sparsity"] * x.weights) for x in report.layers)
    old, new = model.state_dict(), loaded.state_dict()
    changed = [new[name] for name in old if not torch.equal(old[name], new[name])]
    assert sum(weight.numel() for weight in changed) == sum(x.weights for x in report.layers)
    assert sum((weight == 0).sum() for weight in changed) == sum(x.zeros for x in report.layers)
    assert contents(tmp_path / "model") == source
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


def test_two_of_four_is_ordinary_weights_and_the_config_stays_truthful(tmp_path):
    saved(tmp_path / "model", activation="relu")
    prune(tmp_path / "model", tmp_path / "out", sparsity="2:4")
    old, new = tensors(tmp_path / "model"), tensors(tmp_path / "out")
    assert {name: (x.shape, x.dtype) for name, x in new.items()} == {
        n: (x.shape, x.dtype) for n, x in old.items()
    }
    assert all(
        ((x == 0).view(-1, 4).sum(1) == 2).all() for name, x in new.items() if "proj" in name
    )
    before, after = (
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("model", "out")
    )
    assert (after, after["hidden_act"]) == (before, "relu")
    assert (tmp_path / "out/tokenizer.json").is_file()


@pytest.mark.parametrize(("sparsity", "run"), [(0.5, 16), ("2:4", 4)])
def test_a_square_conv1d_is_pruned_along_its_inputs(tmp_path, sparsity, run):
    model, name = saved(tmp_path / "model", "gpt2"), "transformer.h.0.attn.c_proj"
    prune(tmp_path / "model", tmp_path / "out", method="wanda", sparsity=sparsity)
    scores = (
        model.get_submodule(name).weight.T.abs()
        * hooked_hessians(model, token_ids())[name].diagonal().sqrt()
    )
    wanted = scores.reshape(-1, run).argsort(1).argsort(1) < run // 2
    assert torch.equal(
        reloaded(tmp_path / "out").get_submodule(name).weight.T.reshape(-1, run) == 0, wanted
    )


def test_a_block_is_calibrated_on_the_pruned_blocks_before_it_and_with_no_mask(
    tmp_path, llama, monkeypatch
):
    used, masks, real, forward = (
        {},
        [],
        prune_run.prune_group,
        modeling_llama.LlamaAttention.forward,
    )
    monkeypatch.setattr(
        prune_run, "prune_group", lambda w, h, m: used.update(dict.fromkeys(w, h)) or real(w, h, m)
    )
    monkeypatch.setattr(
        modeling_llama.LlamaAttention,
        "forward",
        lambda *a, **k: masks.append(k["attention_mask"]) or forward(*a, **k),
    )
    prune(llama[0], tmp_path / "out", method="wanda")
    assert set(masks) == {None}
    name = "model.layers.2.self_attn.k_proj"
    after, before = (
        hooked_hessians(model, token_ids())[name]
        for model in (reloaded(tmp_path / "out"), llama[1])
    )
    assert distance(used[name].matrix, after) < 1e-5 < 1e-2 < distance(used[name].matrix, before)


@pytest.mark.parametrize(
    ("method", "dtype"), [("magnitude", torch.float32), ("sparsegpt", torch.bfloat16)]
)
def test_types_and_ties_are_kept_and_a_model_in_memory_is_not_changed(tmp_path, method, dtype):
    model = saved(tmp_path / "model", dtype=dtype, tie_word_embeddings=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    prune(tmp_path / "model", tmp_path / "one", method=method)
    prune(model, tmp_path / "other", method=method)
    assert same_tensors(tmp_path / "one", tmp_path / "other")
    assert {tensor.dtype for tensor in tensors(tmp_path / "one").values()} == {dtype}
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    loaded = reloaded(tmp_path / "one")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_layers_that_are_tied_to_each_other_stay_whole(tmp_path, monkeypatch, caplog):
    one, other = (f"model.layers.{block}.mlp.up_proj.weight" for block in (0, 1))
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "_tied_weights_keys", {other: one})
    model = saved(tmp_path / "model", tie_word_embeddings=True)
    with caplog.at_level("INFO", "sparsetrain"):
        report = prune(tmp_path / "model", tmp_path / "out")
    assert (len(report.layers), "their weights are tied" in caplog.text) == (12, True)
    loaded = reloaded(tmp_path / "out")
    assert torch.equal(loaded.get_parameter(other), model.get_parameter(one))
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)


def test_magnitude_only_scores_the_text_and_on_the_tokens_that_the_others_do(
    tmp_path, llama, monkeypatch, caplog
):
    text = {"data": TEXT, "eval_data": None, "seq_len": 16, "eval_samples": 3}
    wanda = prune(llama[0], tmp_path / "wanda", method="wanda", samples=4, **text)
    monkeypatch.setattr(Calibration, "__init__", lambda *_: pytest.fail("calibrated"))
    same = prune(llama[0], tmp_path / "same", method="magnitude", samples=4, **text)
    assert (same.perplexity_before, same.held_out_tokens) == (wanda.perplexity_before, 45)
    assert (
        prune(
            llama[0], tmp_path / "short", method="magnitude", samples=10**5, **text
        ).held_out_tokens
        == 45
    )
    ids = prune(
        llama[0], tmp_path / "ids", method="magnitude", data=iter([HELD_OUT]), eval_data=None
    )
    assert ids.perplexity_before == pytest.approx(perplexity(llama[1], HELD_OUT), rel=1e-5)
    assert "not measured" not in caplog.text
    bare = prune(llama[0], tmp_path / "bare", method="magnitude", data=None, eval_data=None)
    assert (bare.perplexity_after, bare.layers[0].error, "not measured" in caplog.text) == (
        None,
        None,
        True,
    )
    assert same_tensors(tmp_path / "bare", tmp_path / "same")


def test_magnitude_does_not_score_blocks_in_an_order_that_the_model_lacks(
    tmp_path, llama, monkeypatch
):
    real = modeling_llama.LlamaModel.forward
    monkeypatch.setattr(
        modeling_llama.LlamaModel, "forward", lambda *a, **k: [real(*a, **k), real(*a, **k)][1]
    )
    with pytest.raises(UserError, match="once and in order"):
        prune(llama[0], tmp_path / "out", method="magnitude")


def test_stored_hessians_take_the_place_of_calibration(tmp_path, llama):
    compress.compute_hessians(llama[0], token_ids(), tmp_path / "h", device="cpu")
    stored = prune(llama[0], tmp_path / "stored", data=None, hessians=tmp_path / "h")
    assert stored.layers[:7] == prune(llama[0], tmp_path / "fresh").layers[:7]
    plain = prune(
        llama[0], tmp_path / "plain", data=None, hessians=tmp_path / "h", method="magnitude"
    )
    assert all(best.error < x.error for best, x in zip(stored.layers, plain.layers, strict=True))
    with pytest.raises(UserError, match="come from another model"):
        prune(tmp_path / "stored", tmp_path / "again", hessians=tmp_path / "h")


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_an_interrupted_job_keeps_its_finished_blocks(tmp_path, llama, monkeypatch, method):
    whole, calls, real = (
        prune(llama[0], tmp_path / "whole", method=method),
        [],
        prune_run.Run.change,
    )

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(prune_run.Run, "change", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prune(llama[0], tmp_path / "out", method=method)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match=r"has sparsity 0\.5, not 2:4"):
        prune(llama[0], tmp_path / "out", method=method, sparsity="2:4")
    with pytest.raises(UserError, match="An unfinished job"):
        compress.quantize(llama[0], token_ids(), tmp_path / "out", group_size=8, device="cpu")
    assert prune(llama[0], tmp_path / "out", method=method) == whole
    assert len(calls) == 4
    assert same_tensors(tmp_path / "out", tmp_path / "whole")


def test_an_expert_without_tokens_is_pruned_by_magnitude_only_when_asked(tmp_path):
    saved(tmp_path / "model", "mixtral", num_local_experts=16)
    options = {"data": token_ids(1, 4), "method": "wanda"}
    with pytest.raises(UserError, match=r"experts\.\d+\.gate_up_proj: no calibration token"):
        prune(tmp_path / "model", tmp_path / "out", **options)
    report = prune(tmp_path / "model", tmp_path / "out", allow_magnitude=True, **options)
    assert {(x.tokens, x.error, x.sparsity) for x in report.layers if x.method == "magnitude"} == {
        (0, None, 0.5)
    }
    assert "of them by magnitude" in str(report)


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_ranks_prune_as_one_process_does(tmp_path, llama, pair, method):
    options = {
        "method": method,
        "eval_data": HELD_OUT[:1],
    }  # which leaves the second rank nothing to score
    reports = pair.each(prune_on_ranks, llama[0], token_ids(), tmp_path / "two", **options)
    assert reports[0] == reports[1]
    assert reports[0].perplexity_after == pytest.approx(
        perplexity(reloaded(tmp_path / "two"), HELD_OUT[:1]), rel=1e-5
    )
    assert reports[0].perplexity_after == pytest.approx(
        prune(llama[0], tmp_path / "one", **options).perplexity_after, rel=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"sparsity": x}, "--sparsity must be")
            for x in (-0.1, 1, 50, "50%", "4:8", "nan", "", None, False)
        ),
        ({"method": "wando"}, "Did you mean wanda"),
        ({"damping": 2}, "between 0 and 1"),
        ({"data": None, "method": "ria"}, "ria needs --data"),
        ({"skip": "dwon_proj"}, "matches no layer to prune"),
        ({"skip": ["*"]}, "no layer left to prune"),
        ({"data": TEXT, "samples": 10**5}, "Too little calibration text"),
        ({"data": TEXT, "seq_len": 33, "method": "magnitude"}, "only 32 positions"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, llama, options, message, monkeypatch):
    monkeypatch.setattr(prune_run.Run, "finish", lambda _: pytest.fail("work began"))
    with pytest.raises(UserError, match=message):
        prune(llama[0], tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_width_that_two_of_four_does_not_divide_is_refused_or_skipped(tmp_path):
    saved(tmp_path / "model", intermediate_size=42)
    with pytest.raises(UserError, match=r"layers\.0\.mlp\.down_proj has 42 inputs.*--skip"):
        prune(tmp_path / "model", tmp_path / "out", sparsity="2:4")
    assert (
        prune(tmp_path / "model", tmp_path / "out", sparsity="2:4", skip="down_proj").sparsity
        == 0.5
    )


def test_a_quantized_model_a_used_folder_and_a_full_disk_are_refused(tmp_path, llama, monkeypatch):
    compress.quantize(
        llama[0], token_ids(), tmp_path / "int4", group_size=8, eval_samples=0, device="cpu"
    )
    with pytest.raises(UserError, match="quantized already"):
        prune(tmp_path / "int4", tmp_path / "out")
    with pytest.raises(UserError, match="already exists"):
        prune(llama[0], tmp_path / "int4")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=4 * llama[1].num_parameters() - 1)
    )
    with pytest.raises(UserError, match="GB free"):
        prune(llama[0], tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["int4"]
