"""Decoding under thresholds: they apply to the new tokens alone, whatever a layer's format."""

import copy
import dataclasses
import functools
import json

import pytest
import torch
from generation_cases import (
    PROMPTS,
    decoded_logits,
    pruned_model,
    random_text,
    thresholded_logits,
    with_thresholds,
)
from models.tiny import tiny_tokenizer
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import sparsetrain
from sparsetrain import FallbackWarning, UserError
from sparsetrain.cli.main import app
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.inference.decoder import StaticDecoder
from sparsetrain.models.thresholds import applicable_thresholds, store_thresholds
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.packed_linear import ColumnMajorLinear, PackedLinear, ThresholdedLinear
from sparsetrain.ops.spmspv import RLC_CSC
from sparsetrain.ops.weight_formats import WEIGHT_FORMATS

# Each case has the model's options, the batch that it is packed for, and the formats to expect.
CASES = {
    "pruned": ({}, 1, {RlcCsc}),
    "pruned, for a batch": ({}, 16, {ThreeLayer}),
    "not pruned": ({"sparsity": 0}, 1, {ColumnMajorLinear}),
    "not pruned, for a batch": ({"sparsity": 0}, 16, set()),
    "gpt2": ({"family": "gpt2", "spare": ["attn"]}, 1, {RlcCsc, ColumnMajorLinear}),
    "biases": ({"family": "qwen2", "spare": ["k_proj"]}, 1, {RlcCsc, ColumnMajorLinear}),
    "relu": ({"activation": "relu", "sparsity": 0}, 1, {ColumnMajorLinear}),
}


def formats_in(model):
    """Return the classes of the model's packed weights, and of its other sparse modules."""
    classes = set()
    for module in model.modules():
        if isinstance(module, PackedLinear):
            classes.add(type(module.packed))
        classes.update(cls for cls in (ColumnMajorLinear, SparseFFN) if isinstance(module, cls))
    return classes


def two_sequences():
    return random_text((8, 6), prompt_length=4)


def make_decoder(model, thresholds, compiled=False):
    return StaticDecoder(model, batch=2, length=8, compiled=compiled, thresholds=thresholds)


@pytest.mark.parametrize("case", CASES)
def test_any_format_gives_the_logits_of_masked_inputs_and_saves_the_same(case, tmp_path):
    options, batch, expected_formats = CASES[case]
    stock = with_thresholds(pruned_model(**options).double())
    text = two_sequences()
    expected_logits, expected_sparsity = thresholded_logits(stock, text)
    model = copy.deepcopy(stock)
    sparsetrain.pack(model, batch=batch)
    assert formats_in(model) == expected_formats

    decoder = make_decoder(model, applicable_thresholds(model))
    for _ in range(2):
        torch.testing.assert_close(decoded_logits(decoder, text), expected_logits)
        assert 0.1 < decoder.activation_sparsity() == pytest.approx(expected_sparsity)
    # The model's own `forward` applies no threshold.
    torch.testing.assert_close(model(text.ids).logits, stock(text.ids).logits)

    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    torch.testing.assert_close(saved.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert applicable_thresholds(saved) == applicable_thresholds(stock)


def test_fused_siblings_can_get_different_thresholds_after_packing():
    stock = pruned_model().double()
    text = two_sequences()
    model = copy.deepcopy(stock)
    sparsetrain.pack(model)
    thresholds = {
        "model.layers.0.self_attn.k_proj": 0.5,
        "model.layers.1.mlp.up_proj": 0.3,
        "model.layers.1.mlp.gate_proj": 0.6,
    }
    store_thresholds(stock.config, thresholds, 0.5)
    expected, _ = thresholded_logits(stock, text)
    torch.testing.assert_close(decoded_logits(make_decoder(model, thresholds), text), expected)


@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("batch", [1, 16])
def test_layers_share_one_compiled_graph_that_still_counts_inputs(batch, monkeypatch):
    model = with_thresholds(pruned_model(spare=["o_proj"]).double())
    text = two_sequences()
    expected_logits, expected_sparsity = thresholded_logits(model, text)
    sparsetrain.pack(model, batch=batch)
    graphs = []

    def recording_backend(graph, example_inputs):
        """`aot_eager` functionalizes the graph, which must keep the in-place counting."""
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=recording_backend)
    )
    decoder = make_decoder(model, applicable_thresholds(model), compiled=True)
    torch.testing.assert_close(decoded_logits(decoder, text), expected_logits)
    assert len(graphs) == 1
    assert decoder.activation_sparsity() == pytest.approx(expected_sparsity)


def test_the_stock_loop_applies_thresholds_as_the_static_one_does(monkeypatch):
    model = with_thresholds(pruned_model().double())
    generate = functools.partial(
        sparsetrain.generate, model, PROMPTS, tokenizer=tiny_tokenizer(), max_new_tokens=6
    )
    static = generate()
    without_thresholds = generate(thresholds=False)
    sparsetrain.pack(model)
    spmspv_calls = []

    def recorded_spmspv(*args):
        spmspv_calls.append(1)
        return RLC_CSC.thresholded_linear(*args)

    recording_format = dataclasses.replace(RLC_CSC, thresholded_linear=recorded_spmspv)
    monkeypatch.setitem(WEIGHT_FORMATS, RlcCsc, recording_format)
    monkeypatch.setattr(
        "sparsetrain.inference.decoder.static_cache_unsupported_reason", lambda *_: "a test"
    )
    with pytest.warns(FallbackWarning):
        stock = generate()

    assert stock.tokens == static.tokens != without_thresholds.tokens
    # The first token comes from the prefill, which has no thresholds.
    assert [row[0] for row in static.tokens] == [row[0] for row in without_thresholds.tokens]
    assert stock.activation_sparsity == pytest.approx(static.activation_sparsity)
    assert without_thresholds.activation_sparsity is None
    assert len(spmspv_calls) == 5 * 2 * 4  # steps × decoder layers × matmuls
    assert not any(isinstance(layer, ThresholdedLinear) for layer in model.modules())


def test_thresholds_that_name_no_linear_layer(caplog):
    model = pruned_model()
    generate = functools.partial(
        sparsetrain.generate, model, "dog", tokenizer=tiny_tokenizer(), max_new_tokens=2
    )
    store_thresholds(model.config, {"layers.0.mlp.up_proj": 0.5}, 0.5)
    with caplog.at_level("INFO"):
        assert generate().activation_sparsity is None
    assert "layers.0.mlp.up_proj" in caplog.text
    store_thresholds(model.config, {"model.layers.0.self_attn": 0.5}, 0.5)
    with pytest.raises(UserError, match=r"model\.layers\.0\.self_attn.*LlamaAttention"):
        generate()


def test_the_command_reports_the_activation_sparsity(tmp_path):
    model = with_thresholds(pruned_model(sparsity=0))
    tokenizer = tiny_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = sparsetrain.generate(model, "dog", tokenizer=tokenizer, max_new_tokens=5)

    def run_command(*flags):
        options = ["--prompt", "dog", "--max-new-tokens", "5", "--device", "cpu", *flags]
        arguments = ["generate", str(tmp_path), *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    with pytest.warns(FallbackWarning, match="thresholds .* skip no weights"):
        report = run_command().stderr
    assert f"activation sparsity of {expected.activation_sparsity:.1%}" in report
    assert json.loads(run_command("--pack", "--json").stdout)["tokens"] == expected.tokens
    turned_off = json.loads(run_command("--no-thresholds", "--json").stdout)
    assert turned_off["activation_sparsity"] is None
    with pytest.raises(UserError, match=r"batch .* not 0"):
        sparsetrain.load_packed(tmp_path, batch=0)
