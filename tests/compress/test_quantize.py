"""Whole models through `quantize`, and back through stock transformers."""

import json

import pytest
import torch
from compress_cases import (
    TEXT,
    distance,
    hooked_hessians,
    perplexity,
    quantize_on_ranks,
    same_tensors,
    saved,
    tensors,
    token_ids,
)
from models.tiny import tiny_model
from training_cases import contents
from transformers import AutoModelForCausalLM

from sparsetrain import UserError, compress
from sparsetrain.compress import quantize_run
from sparsetrain.compress.held_out import HeldOut

HELD_OUT = token_ids(4, seed=1)


def quantize(model, out, data=None, **keywords):
    usual = {"group_size": 8, "eval_data": HELD_OUT, "device": "cpu"}
    return compress.quantize(model, token_ids() if data is None else data, out, **usual | keywords)


def reloaded(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    model(input_ids=HELD_OUT)  # which unpacks the weights
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(folder, num_hidden_layers=3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"symmetric": False}),
        ("llama", {"bits": 8, "group_size": 0, "symmetric": False, "act_order": False}),
        ("qwen2", {"bits": 8, "skip": ["down_proj", "layers.0.self_attn.*"]}),
        ("opt", {"group_size": 0}),
        ("mixtral", {}),
    ],
)
def test_stock_transformers_computes_what_was_reported(tmp_path, family, options):
    model = saved(tmp_path / "model", family)
    source = contents(tmp_path / "model")
    report = quantize(tmp_path / "model", tmp_path / "out", **options)
    assert report.perplexity_before == pytest.approx(perplexity(model, HELD_OUT), rel=1e-5)
    assert report.perplexity_after == pytest.approx(
        perplexity(reloaded(tmp_path / "out"), HELD_OUT), rel=1e-5
    )
    assert report.perplexity_after != report.perplexity_before
    assert (
        sum(x.error for x in report.layers)
        < sum(x.rounding_error for x in report.layers)
        < 0.12 * len(report.layers)
    )
    stored = tensors(tmp_path / "out")
    assert sum(name.endswith("_packed") for name in stored) == {
        "qwen2": 8,
        "opt": 12,
        "mixtral": 32,
    }.get(family, 14)
    assert not any("g_idx" in name for name in stored)
    assert report.bytes_after == sum(
        file.stat().st_size for file in tmp_path.glob("out/*.safetensors")
    )
    assert contents(tmp_path / "model") == source
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


@pytest.mark.parametrize("family", ["gpt2", "gpt_bigcode"])
def test_what_cannot_load_packed_gets_its_quantized_values_and_a_warning(tmp_path, family, caplog):
    model = saved(tmp_path / "model", family)
    report = quantize(tmp_path / "model", tmp_path / "out", group_size=0)
    assert "at full size" in caplog.text
    loaded, name = reloaded(tmp_path / "out"), "transformer.h.0.attn.c_proj"  # which is square
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)
    old, new = (m.get_submodule(name).weight.detach().double() for m in (model, loaded))
    old, new = (old.T, new.T) if family == "gpt2" else (old, new)
    steps = new / new.sort().values.diff().where(new.sort().values.diff() > 1e-6, 1).amin(
        1, keepdim=True
    )
    torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)
    hessian = hooked_hessians(model, token_ids())[name]
    error = (
        (((old - new) @ hessian * (old - new)).sum() / (old @ hessian * old).sum()).sqrt().item()
    )
    assert next(layer.error for layer in report.layers if layer.name == name) == pytest.approx(
        error, rel=1e-3
    )


def test_a_block_is_calibrated_on_the_quantized_blocks_before_it(tmp_path, llama, monkeypatch):
    used, real = {}, quantize_run.quantize_group
    monkeypatch.setattr(
        quantize_run,
        "quantize_group",
        lambda w, h, m: used.update(dict.fromkeys(w, h)) or real(w, h, m),
    )
    quantize(llama[0], tmp_path / "out")
    name = "model.layers.2.self_attn.k_proj"
    after, before = (
        hooked_hessians(model, token_ids())[name]
        for model in (reloaded(tmp_path / "out"), llama[1])
    )
    assert distance(used[name].matrix, after) < 1e-5 < 1e-2 < distance(used[name].matrix, before)


def test_stored_types_are_kept_and_a_model_in_memory_is_not_changed(tmp_path):
    model = saved(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    quantize(tmp_path / "model", tmp_path / "one")
    quantize(model, tmp_path / "other")
    assert same_tensors(tmp_path / "one", tmp_path / "other")
    assert {tensor.dtype for tensor in tensors(tmp_path / "one").values()} == {
        torch.bfloat16,
        torch.int32,
        torch.int64,
    }
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(reloaded(tmp_path / "one").lm_head.weight, model.lm_head.weight)


def test_stored_hessians_take_the_place_of_calibration(tmp_path, llama, monkeypatch):
    sizes, held_out, start = {"samples": 6, "seq_len": 16}, [], HeldOut.__init__
    monkeypatch.setattr(
        HeldOut, "__init__", lambda self, job, ids: held_out.append(ids) or start(self, job, ids)
    )
    compress.compute_hessians(llama[0], TEXT, tmp_path / "h", layers=[0, 2], device="cpu", **sizes)
    with pytest.raises(UserError, match=r"lacks the Hessians of block\(s\) 1\."):
        quantize(llama[0], tmp_path / "out", hessians=tmp_path / "h")
    compress.compute_hessians(llama[0], TEXT, tmp_path / "h", device="cpu", **sizes)
    stored = quantize(llama[0], tmp_path / "stored", TEXT, hessians=tmp_path / "h", eval_data=None)
    fresh = quantize(llama[0], tmp_path / "fresh", TEXT, eval_data=None, **sizes)
    assert stored.layers[:7] == fresh.layers[:7]
    quantize(llama[0], tmp_path / "same", TEXT, eval_data=TEXT, **sizes)
    assert all(torch.equal(torch.cat(held_out[0]), torch.cat(other)) for other in held_out[1:])
    bare = compress.quantize(
        llama[0], None, tmp_path / "bare", hessians=tmp_path / "h", group_size=8, device="cpu"
    )
    assert (bare.layers, bare.perplexity_after) == (stored.layers, None)
    tuned = tiny_model("llama", "silu", num_hidden_layers=3)
    tuned.model.layers[1].mlp.up_proj.weight.data *= 1.05
    with pytest.raises(UserError, match="come from another model"):
        quantize(tuned, tmp_path / "out", hessians=tmp_path / "h")


def test_an_interrupted_job_keeps_its_finished_blocks(tmp_path, llama, monkeypatch, caplog):
    caplog.set_level("INFO", "sparsetrain")
    whole, calls, real = (
        quantize(llama[0], tmp_path / "whole", skip="o_proj"),
        [],
        quantize_run.quantize_block,
    )

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(quantize_run, "quantize_block", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(llama[0], tmp_path / "out", skip="o_proj")
    assert not (tmp_path / "out").exists()
    assert "Kept 2 of 3 blocks" in caplog.text
    with pytest.raises(UserError, match="has bits 4, not 8"):
        quantize(llama[0], tmp_path / "out", bits=8, skip="o_proj")
    (damaged := next(tmp_path.glob(".out.unfinished/model-00002-*"))).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"model-00002-of-00004.safetensors is damaged"):
        quantize(llama[0], tmp_path / "out", skip="o_proj")
    damaged.unlink()
    assert quantize(llama[0], tmp_path / "out", skip=["o_proj"]) == whole
    assert len(calls) == 5
    assert same_tensors(tmp_path / "out", tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_an_expert_without_tokens_is_rounded_only_when_asked(tmp_path):
    saved(tmp_path / "model", "mixtral", num_local_experts=16)
    with pytest.raises(UserError, match=r"experts\.\d+\.gate_up_proj: no calibration token"):
        quantize(tmp_path / "model", tmp_path / "out", token_ids(1, 4))
    with pytest.raises(UserError, match="Leave out --asymmetric"):
        quantize(tmp_path / "model", tmp_path / "out", symmetric=False)
    report = quantize(tmp_path / "model", tmp_path / "out", token_ids(1, 4), allow_rounding=True)
    assert {layer.tokens for layer in report.layers if layer.damping is None} == {0}
    assert "by plain rounding" in str(report)


def test_ranks_quantize_as_one_process_does(tmp_path, llama, pair):
    reports = pair.each(
        quantize_on_ranks, llama[0], token_ids(), tmp_path / "two", group_size=8, eval_data=HELD_OUT
    )
    assert reports[0] == reports[1]
    assert reports[0].perplexity_after == pytest.approx(
        perplexity(reloaded(tmp_path / "two"), HELD_OUT), rel=1e-5
    )
    alone = quantize(llama[0], tmp_path / "one")
    assert [x.error for x in reports[0].layers] == pytest.approx(
        [x.error for x in alone.layers], rel=0.05
    )
    with pytest.raises(UserError, match="already exists"):
        pair(quantize_on_ranks, llama[0], token_ids(), tmp_path / "two", group_size=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 16}, r"down_proj has 40 inputs, .* Try 8, which fits every layer"),
        ({"bits": 3}, "4 or 8"),
        ({"damping": float("nan")}, "between 0 and 1"),
        ({"skip": ["dwon_proj"]}, "matches no layer"),
        ({"skip": ["*"]}, "no layer left"),
        ({"hessians": "nowhere"}, "holds no Hessians"),
        ({"data": TEXT, "samples": 10**5}, "Too little calibration text"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, llama, options, message, monkeypatch):
    monkeypatch.setattr(quantize_run.Run, "finish", lambda _: pytest.fail("work began"))
    with pytest.raises(UserError, match=message):
        quantize(llama[0], tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_source_is_no_destination_and_a_result_no_source(tmp_path, llama):
    (tmp_path / "link").symlink_to(llama[0])
    with pytest.raises(UserError, match="the model's own folder"):
        quantize(llama[0], tmp_path / "link")
    quantize(llama[0], tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"][
        "ignore"
    ] == ["lm_head"]
    with pytest.raises(UserError, match="quantized already"):
        quantize(tmp_path / "out", tmp_path / "again")
