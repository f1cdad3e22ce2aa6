"""Whole models through `calibrate_thresholds` and `prune`, and back through stock transformers."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from compress_cases import (
    TEXT,
    ReferenceThresholds,
    have_same_tensors,
    perplexity,
    reference_hessians,
    save_tiny_model,
    thresholds_on_ranks,
    token_ids,
)
from training_cases import contents
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from sparsetrain import UserError, compress
from sparsetrain.cli.main import app
from sparsetrain.compress import pipeline
from sparsetrain.compress.pruning.masks import SparsityTarget, prune_by_score
from sparsetrain.compress.shards import ShardWriter
from sparsetrain.compress.thresholds import MagnitudeHistogram
from sparsetrain.models.thresholds import THRESHOLDS_KEY, read_thresholds

HELD_OUT = token_ids(4, seed=1)
DEFAULTS = {"data": token_ids(), "eval_data": HELD_OUT, "device": "cpu"}
BAD_SPARSITIES = (-0.1, 1, torch.nan, "2:4", False)


def calibrate(model, out, **keywords):
    return compress.calibrate_thresholds(model, out=out, **DEFAULTS | keywords)


def prune(model, out, **keywords):
    return compress.prune(model, out=out, **DEFAULTS | keywords)


def stored_thresholds(folder):
    return read_thresholds(AutoConfig.from_pretrained(folder))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A tiny Llama with two blocks, in place of the usual three."""
    folder = tmp_path_factory.mktemp("llama")
    return SimpleNamespace(folder=folder, model=save_tiny_model(folder))


@torch.no_grad()
def check_against_stock(report, folder, sparsity):
    """Check `report` against what a stock model computes under the thresholds in `folder`."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    reference = ReferenceThresholds(model)
    layers = [layer for layer in report.layers if layer.threshold is not None]
    assert stored_thresholds(folder) == {layer.name: layer.threshold for layer in layers}

    model(input_ids=token_ids())
    reported = {layer.name: layer.input_sparsity for layer in layers}
    assert reference.by_layer() == pytest.approx(reported, abs=1e-3)
    assert all(layer.input_sparsity == pytest.approx(sparsity, abs=3e-3) for layer in layers)
    assert report.calibration_activation_sparsity == pytest.approx(reference.sparsity(), abs=1e-3)

    reference.zeros.clear()
    reference.inputs.clear()
    model(input_ids=HELD_OUT[:, :-1])
    assert report.activation_sparsity == pytest.approx(reference.sparsity(), abs=1e-3)
    assert report.perplexity_after == pytest.approx(perplexity(model, HELD_OUT), rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_histogram_counts_exactly_what_its_threshold_zeroes(dtype):
    x = (torch.randn(40, 500) * torch.randn(500).exp()).to(dtype)
    histogram = MagnitudeHistogram(torch.device("cpu"))
    for chunk in x.T.split(200):
        histogram.add(chunk)
    for sparsity in (0.0, 0.3, 0.99):
        threshold, reached = histogram.find_threshold(sparsity)
        assert reached == int((x.double().abs() <= threshold).sum()) / x.numel()
        assert reached == pytest.approx(sparsity, abs=2e-3)

    for non_finite in (torch.inf, -torch.nan):
        histogram = MagnitudeHistogram(torch.device("cpu"))
        histogram.add(torch.tensor([1, non_finite], dtype=dtype))
        assert not histogram.is_finite


@pytest.mark.parametrize(
    ("family", "sparsity", "layer_count"),
    [("llama", 0.5, 14), ("opt", 0.8, 12), ("gpt2", 0.4, 8), ("mixtral", 0.6, 8)],
)
def test_stock_transformers_reaches_what_was_requested_and_reported(
    tmp_path, family, sparsity, layer_count
):
    model = save_tiny_model(tmp_path / "model", family)
    source_files = contents(tmp_path / "model")
    out = tmp_path / "out"
    report = calibrate(tmp_path / "model", out, activation_sparsity=sparsity, batch_size=3)
    check_against_stock(report, out, sparsity)
    assert len(report.layers) == layer_count
    assert report.perplexity_before == pytest.approx(perplexity(model, HELD_OUT), rel=1e-5)
    assert have_same_tensors(tmp_path / "model", out)
    assert contents(tmp_path / "model") == source_files


def test_layers_that_share_an_input_have_one_threshold_or_none(tmp_path, llama, caplog):
    calibrate(llama.model, tmp_path / "out", skip="layers.1.self_attn.k_proj")
    # The names are shortened to such as "0.q" and "1.gate".
    thresholds = {
        re.sub(r"model.layers.|self_attn.|mlp.|_proj", "", name): threshold
        for name, threshold in stored_thresholds(tmp_path / "out").items()
    }
    assert thresholds["0.q"] == thresholds["0.k"] == thresholds["0.v"]
    assert thresholds["0.gate"] == thresholds["0.up"] != thresholds["0.q"]
    in_second_block = {name for name in thresholds if name.startswith("1.")}
    assert in_second_block == {"1.o", "1.gate", "1.up", "1.down"}
    assert not read_thresholds(llama.model.config)

    report = calibrate(llama.model, tmp_path / "none", skip=["[qo]_proj", "up_proj", "down_proj"])
    assert report.layers == []
    assert report.activation_sparsity is None
    assert stored_thresholds(tmp_path / "none") == {}
    assert "no layer got a threshold" in caplog.text


def test_an_input_that_is_sparser_than_requested_loses_nothing(tmp_path):
    save_tiny_model(tmp_path / "model", activation="relu")
    skip = ["self_attn.*", "up_proj"]  # This leaves only the two down projections.
    report = calibrate(tmp_path / "model", tmp_path / "out", activation_sparsity=0.3, skip=skip)
    assert [layer.threshold for layer in report.layers] == [0.0, 0.0]
    assert all(layer.input_sparsity > 0.4 for layer in report.layers)
    assert report.perplexity_after == report.perplexity_before


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_a_pruned_model_gets_the_thresholds_of_its_new_weights(tmp_path, llama, method):
    out = tmp_path / "out"
    report = prune(llama.folder, out, method=method, sparsity=0.7, activation_sparsity=0.4)
    check_against_stock(report, out, 0.4)
    assert report.sparsity == pytest.approx(0.7, abs=1e-3)


def test_pruning_scores_the_inputs_that_pass_the_thresholds(tmp_path, llama):
    def wanda(weight, hessian):
        return prune_by_score(weight, "wanda", hessian.diagonal().float(), SparsityTarget(0.5))

    calibrate(llama.folder, tmp_path / "dense", activation_sparsity=0.7)
    prune(llama.folder, tmp_path / "pruned", method="wanda", activation_sparsity=0.7)
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    pruned = AutoModelForCausalLM.from_pretrained(tmp_path / "pruned")
    plain_hessians = reference_hessians(dense, token_ids())
    ReferenceThresholds(dense)
    thresholded_hessians = reference_hessians(dense, token_ids())

    layers_that_differ = 0
    for name in list(thresholded_hessians)[:7]:  # These are the layers of the first block.
        weight = dense.get_submodule(name).weight.detach()
        actual = pruned.get_submodule(name).weight.detach()
        assert torch.equal(actual, wanda(weight, thresholded_hessians[name]))
        if not torch.equal(actual, wanda(weight, plain_hessians[name])):
            layers_that_differ += 1
    assert layers_that_differ > 3


def test_old_thresholds_are_dropped_with_a_warning_or_replaced(tmp_path, llama, caplog):
    old = tmp_path / "old"
    calibrate(llama.folder, old, activation_sparsity=0.8)

    from_old = prune(old, tmp_path / "pruned", method="wanda")
    assert from_old == prune(llama.folder, tmp_path / "plain", method="wanda")
    compress.quantize(old, out=tmp_path / "int4", group_size=8, **DEFAULTS)
    assert caplog.text.count(f"{old} are dropped") == 2
    assert THRESHOLDS_KEY not in (tmp_path / "pruned/config.json").read_text()
    assert THRESHOLDS_KEY not in (tmp_path / "int4/config.json").read_text()

    from_old = calibrate(old, tmp_path / "again", skip="mlp.*")
    assert from_old == calibrate(llama.folder, tmp_path / "new", skip="mlp.*")
    assert stored_thresholds(tmp_path / "again") == stored_thresholds(tmp_path / "new")


@pytest.mark.parametrize("job", [calibrate, prune])
def test_an_interrupted_job_ends_as_a_whole_one_does(tmp_path, llama, monkeypatch, job):
    out = tmp_path / "out"
    whole = job(llama.folder, tmp_path / "whole", activation_sparsity=0.5)
    write = ShardWriter.write

    def write_and_interrupt(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWriter, "write", write_and_interrupt)
        job(llama.folder, out, activation_sparsity=0.5)
    assert not out.exists()

    with pytest.raises(UserError, match=r"activation_sparsity 0\.5, not 0\.6"):
        job(llama.folder, out, activation_sparsity=0.6)
    with pytest.raises(UserError, match=r"\.out\.unfinished"):
        prune(llama.folder, out)
    assert job(llama.folder, out, activation_sparsity=0.5) == whole
    assert stored_thresholds(out) == stored_thresholds(tmp_path / "whole")


def test_ranks_calibrate_on_all_samples(tmp_path, llama, pair):
    report, other_report = pair.each(
        thresholds_on_ranks, llama.folder, token_ids(), tmp_path / "two", eval_data=HELD_OUT
    )
    assert report == other_report
    check_against_stock(report, tmp_path / "two", 0.5)


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        *(
            (calibrate, {"activation_sparsity": sparsity}, "`activation_sparsity` must be")
            for sparsity in BAD_SPARSITIES
        ),
        (calibrate, {"data": None}, "need `data`"),
        (calibrate, {"skip": "dwon_proj"}, "`skip` dwon_proj"),
        (calibrate, {"data": TEXT, "samples": 10**5}, r"squares\.txt .*100,000 samples"),
        (prune, {"activation_sparsity": 50}, "`activation_sparsity` .* not 50"),
        (prune, {"activation_sparsity": 0.5, "method": "magnitude", "data": None}, "needs `data`"),
        (prune, {"activation_sparsity": 0.5, "hessians": "stored"}, "cannot .*`hessians`"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, llama, monkeypatch, job, options, message):
    monkeypatch.setattr(pipeline, "_process_block", lambda *_: pytest.fail("work began"))
    with pytest.raises(UserError, match=message):
        job(llama.folder, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_an_input_that_is_not_finite_names_its_layer(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(UserError, match=r"input of model\.layers\.0\.mlp\.down_proj is not finite"):
        calibrate(model, tmp_path / "out")


def test_the_commands_fit_and_apply_thresholds(tmp_path, llama):
    def run_command(*arguments):
        words = [*arguments, "--data", TEXT, "--samples", 8, "--seq-len", 16, "--device", "cpu"]
        return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False).stdout

    def run_for_json(*arguments):
        return json.loads(run_command(*arguments, "--json"))

    out = tmp_path / "thresholded"
    output = run_command("thresholds", llama.folder, "--out", out, "--activation-sparsity", 0.6)
    assert re.search(r"model.layers.1.mlp.down_proj +[\d.]+ +(59\.9|60\.0)\d%", output)
    assert re.search(r"14 layers: [\d.]+% .*calibration.*, [\d.]+% .*held-out", output)

    report = run_for_json(
        "prune", llama.folder, "--out", tmp_path / "pruned", "--activation-sparsity", 0.6
    )
    assert report["calibration_activation_sparsity"] == pytest.approx(0.6, abs=0.01)

    dense = run_for_json("eval", llama.folder)
    ignored = run_for_json("eval", out, "--no-thresholds")
    applied = run_for_json("eval", out)
    assert ignored["loss"] == dense["loss"]
    assert ignored["activation_sparsity"] is None
    assert applied["activation_sparsity"] == pytest.approx(0.6, abs=0.03)
    assert f"{applied['activation_sparsity']:.2%}" in run_command("eval", out)
