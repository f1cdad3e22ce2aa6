"""Decoding under thresholds: they apply to the new tokens alone, whatever form each layer takes."""

import copy
import functools
import json

import pytest
import torch
from generation_cases import (
    PROMPTS,
    forced_logits,
    pruned_model,
    thresholded_logits,
    with_thresholds,
)
from models.tiny import padded, tiny_tokenizer
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import sparsetrain
from sparsetrain import FallbackWarning, UserError
from sparsetrain.cli.main import app
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.inference.decoder import Decoder
from sparsetrain.models.thresholding import thresholds_of
from sparsetrain.models.thresholds import store_thresholds
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.nn.thresholded import ColumnLinear, Thresholded
from sparsetrain.ops.spmspv import tallied_spmspv

CASES = {
    "pruned": ({}, 1, {RlcCsc}),
    "pruned, for a batch": ({}, 16, {ThreeLayer}),
    "not pruned": ({"sparsity": 0}, 1, {ColumnLinear}),
    "not pruned, for a batch": ({"sparsity": 0}, 16, set()),
    "gpt2": ({"family": "gpt2", "spare": ["attn"]}, 1, {RlcCsc, ColumnLinear}),
    "biases": ({"family": "qwen2", "spare": ["k_proj"]}, 1, {RlcCsc, ColumnLinear}),
    "relu": ({"activation": "relu", "sparsity": 0}, 1, {ColumnLinear}),
}


def forms(model):
    kinds = (
        type(layer.packed) if isinstance(layer, PackedLinear) else type(layer)
        for layer in model.modules()
    )
    return {
        form
        for kind in kinds
        for form in (RlcCsc, ThreeLayer, ColumnLinear, SparseFFN)
        if issubclass(kind, form)
    }


def given():
    batch = padded((8, 6), left=True)
    return batch["input_ids"], batch["attention_mask"], 4


@pytest.mark.parametrize("case", CASES)
def test_any_form_gives_the_logits_of_masked_inputs_and_saves_the_same(case, tmp_path):
    options, batch, expected = CASES[case]
    stock, inputs = with_thresholds(pruned_model(**options).double()), given()
    wanted, reached = thresholded_logits(stock, *inputs)
    sparsetrain.pack(model := copy.deepcopy(stock), batch=batch)
    assert forms(model) == expected
    decoder = Decoder(model, 2, 8, False, thresholds_of(model))
    for _ in range(2):
        torch.testing.assert_close(forced_logits(decoder, *inputs), wanted)
        assert 0.1 < decoder.activation_sparsity() == pytest.approx(reached)
    torch.testing.assert_close(model(inputs[0]).logits, stock(inputs[0]).logits)
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    torch.testing.assert_close(saved.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert thresholds_of(saved) == thresholds_of(stock)


def test_siblings_that_get_thresholds_of_their_own_after_packing():
    stock, inputs = pruned_model().double(), given()
    sparsetrain.pack(model := copy.deepcopy(stock))
    thresholds = {"model.layers.0.self_attn.k_proj": 0.5, "model.layers.1.mlp.up_proj": 0.3}
    store_thresholds(
        stock.config, thresholds := thresholds | {"model.layers.1.mlp.gate_proj": 0.6}, 0.5
    )
    found = forced_logits(Decoder(model, 2, 8, False, thresholds), *inputs)
    torch.testing.assert_close(found, thresholded_logits(stock, *inputs)[0])


@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("batch", [1, 16])
def test_blocks_share_one_compiled_graph_that_still_counts(batch, monkeypatch):
    stock, inputs, graphs = with_thresholds(pruned_model(spare=["o_proj"]).double()), given(), []
    wanted, reached = thresholded_logits(stock, *inputs)
    sparsetrain.pack(stock, batch=batch)
    torch._dynamo.reset()
    functional = torch._dynamo.lookup_backend("aot_eager")
    compiler = functools.partial(
        torch.compile, backend=lambda *job: graphs.append(job) or functional(*job)
    )
    monkeypatch.setattr(torch, "compile", compiler)
    decoder = Decoder(stock, 2, 8, True, thresholds_of(stock))
    torch.testing.assert_close(forced_logits(decoder, *inputs), wanted)
    assert (len(graphs), decoder.activation_sparsity()) == (1, pytest.approx(reached))


def test_the_stock_loop_applies_them_as_the_static_one_does(monkeypatch):
    model = with_thresholds(pruned_model().double())
    run = functools.partial(
        sparsetrain.generate, model, PROMPTS, tokenizer=tiny_tokenizer(), max_new_tokens=6
    )
    static, without = run(), run(thresholds=False)
    sparsetrain.pack(model)
    calls = []
    monkeypatch.setattr("sparsetrain.inference.decoder._obstacle", lambda *_: "a test")
    monkeypatch.setattr(
        "sparsetrain.nn.thresholded.tallied_spmspv",
        lambda *job: calls.append(1) or tallied_spmspv(*job),
    )
    with pytest.warns(FallbackWarning):
        stock = run()
    assert stock.tokens == static.tokens != without.tokens
    assert [row[0] for row in static.tokens] == [row[0] for row in without.tokens]
    assert (stock.activation_sparsity, without.activation_sparsity) == (
        pytest.approx(static.activation_sparsity),
        None,
    )
    assert len(calls) == 5 * 2 * 4
    assert not any(isinstance(layer, Thresholded) for layer in model.modules())


def test_thresholds_that_fit_no_layer(caplog):
    model = pruned_model()
    run = functools.partial(
        sparsetrain.generate, model, "dog", tokenizer=tiny_tokenizer(), max_new_tokens=2
    )
    store_thresholds(model.config, {"layers.0.mlp.up_proj": 0.5}, 0.5)
    with caplog.at_level("INFO"):
        assert run().activation_sparsity is None
    assert "layers.0.mlp.up_proj run without thresholds" in caplog.text
    store_thresholds(model.config, {"model.layers.0.self_attn": 0.5}, 0.5)
    with pytest.raises(UserError, match="a LlamaAttention and no linear layer"):
        run()


def test_the_command_reports_what_they_reach(tmp_path):
    for part in (model := with_thresholds(pruned_model(sparsity=0)), tokenizer := tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    wanted = sparsetrain.generate(model, "dog", tokenizer=tokenizer, max_new_tokens=5)
    command = [
        "generate",
        str(tmp_path),
        "--prompt",
        "dog",
        "--max-new-tokens",
        "5",
        "--device",
        "cpu",
    ]
    with pytest.warns(FallbackWarning, match="apply, but skip no weights"):
        done = CliRunner().invoke(app, command, catch_exceptions=False)
    assert f"activation sparsity of {wanted.activation_sparsity:.1%}" in done.stderr
    assert (
        json.loads(CliRunner().invoke(app, [*command, "--pack", "--json"]).stdout)["tokens"]
        == wanted.tokens
    )
    off = json.loads(CliRunner().invoke(app, [*command, "--no-thresholds", "--json"]).stdout)
    assert off["activation_sparsity"] is None
    with pytest.raises(UserError, match="batch is the number of prompts"):
        sparsetrain.load_packed(tmp_path, batch=0)
