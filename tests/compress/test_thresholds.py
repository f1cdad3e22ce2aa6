"""Whole models through `calibrate_thresholds` and `prune`, and back through stock transformers."""

import json
import re

import pytest
import torch
from compress_cases import TEXT, hooked_hessians, perplexity, same_tensors, saved, token_ids
from threshold_cases import ByTheBook, thresholds_on_ranks
from training_cases import contents
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from sparsetrain import UserError, compress
from sparsetrain.cli.main import app
from sparsetrain.compress.histogram import Histogram
from sparsetrain.compress.masks import Sparsity
from sparsetrain.compress.rewrite import Rewrite
from sparsetrain.compress.scores import prune_by_score
from sparsetrain.compress.shards import Shards
from sparsetrain.models.thresholds import KEY, read_thresholds

HELD_OUT = token_ids(4, seed=1)
COMMON = {"data": token_ids(), "eval_data": HELD_OUT, "device": "cpu"}


def calibrate(model, out, **keywords):
    return compress.calibrate_thresholds(model, out=out, **COMMON | keywords)


def prune(model, out, **keywords):
    return compress.prune(model, out=out, **COMMON | keywords)


def stored(folder):
    return read_thresholds(AutoConfig.from_pretrained(folder))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(folder)


@torch.no_grad()
def check_against_stock(report, folder, asked):
    model = AutoModelForCausalLM.from_pretrained(folder)
    book, layers = (
        ByTheBook(model),
        [layer for layer in report.layers if layer.threshold is not None],
    )
    assert stored(folder) == {layer.name: layer.threshold for layer in layers}
    model(input_ids=token_ids())
    assert book.by_layer() == pytest.approx(
        {layer.name: layer.input_sparsity for layer in layers}, abs=1e-3
    )
    assert all(layer.input_sparsity == pytest.approx(asked, abs=3e-3) for layer in layers)
    assert report.calibration_activation_sparsity == pytest.approx(book.sparsity(), abs=1e-3)
    book.zeros.clear(), book.inputs.clear()
    model(input_ids=HELD_OUT[:, :-1])
    assert report.activation_sparsity == pytest.approx(book.sparsity(), abs=1e-3)
    assert report.perplexity_after == pytest.approx(perplexity(model, HELD_OUT), rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_histogram_counts_exactly_what_its_threshold_cuts(dtype):
    x, histogram = (
        (torch.randn(40, 500) * torch.randn(500).exp()).to(dtype),
        Histogram(torch.device("cpu")),
    )
    for part in x.T.split(200):
        histogram.add(part)
    for asked in (0.0, 0.3, 0.99):
        threshold, reached = histogram.cut(asked)
        assert (
            reached
            == int((x.double().abs() <= threshold).sum()) / x.numel()
            == pytest.approx(asked, abs=2e-3)
        )
    for bad in (torch.inf, -torch.nan):
        (histogram := Histogram(torch.device("cpu"))).add(torch.tensor([1, bad], dtype=dtype))
        assert not histogram.finite


@pytest.mark.parametrize(
    ("family", "asked", "layers"),
    [("llama", 0.5, 14), ("opt", 0.8, 12), ("gpt2", 0.4, 8), ("mixtral", 0.6, 8)],
)
def test_stock_transformers_reaches_what_was_asked_and_reported(tmp_path, family, asked, layers):
    model = saved(tmp_path / "model", family)
    source = contents(tmp_path / "model")
    report = calibrate(
        tmp_path / "model", tmp_path / "out", activation_sparsity=asked, batch_size=3
    )
    check_against_stock(report, tmp_path / "out", asked)
    assert len(report.layers) == layers
    assert report.perplexity_before == pytest.approx(perplexity(model, HELD_OUT), rel=1e-5)
    assert same_tensors(tmp_path / "model", tmp_path / "out")
    assert contents(tmp_path / "model") == source


def test_layers_that_share_an_input_have_one_threshold_or_none(tmp_path, llama, caplog):
    calibrate(llama[1], tmp_path / "out", skip="layers.1.self_attn.k_proj")
    found = {
        re.sub(r"model.layers.|self_attn.|mlp.|_proj", "", k): x
        for k, x in stored(tmp_path / "out").items()
    }
    assert found["0.q"] == found["0.k"] == found["0.v"] != found["0.gate"] == found["0.up"]
    assert {name for name in found if name.startswith("1.")} == {"1.o", "1.gate", "1.up", "1.down"}
    assert not read_thresholds(llama[1].config)
    report = calibrate(llama[1], tmp_path / "none", skip=["[qo]_proj", "up_proj", "down_proj"])
    assert (report.layers, report.activation_sparsity, stored(tmp_path / "none")) == ([], None, {})
    assert "no layer got a threshold" in caplog.text


def test_an_input_that_is_sparser_than_asked_loses_nothing(tmp_path):
    saved(tmp_path / "model", activation="relu")
    report = calibrate(
        tmp_path / "model",
        tmp_path / "out",
        activation_sparsity=0.3,
        skip=["self_attn.*", "up_proj"],
    )
    assert [(layer.threshold, layer.input_sparsity > 0.4) for layer in report.layers] == [
        (0.0, True)
    ] * 2
    assert report.perplexity_after == report.perplexity_before


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_a_pruned_model_gets_the_thresholds_of_its_new_weights(tmp_path, llama, method):
    report = prune(
        llama[0], tmp_path / "both", method=method, sparsity=0.7, activation_sparsity=0.4
    )
    check_against_stock(report, tmp_path / "both", 0.4)
    assert report.sparsity == pytest.approx(0.7, abs=1e-3)


def test_pruning_scores_the_inputs_that_pass_the_thresholds(tmp_path, llama):
    calibrate(llama[0], tmp_path / "alone", activation_sparsity=0.7)
    prune(llama[0], tmp_path / "both", method="wanda", activation_sparsity=0.7)
    dense, pruned = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("alone", "both")
    )
    plain, differ = hooked_hessians(dense, token_ids()), 0
    ByTheBook(dense)
    for name, hessian in list(hooked_hessians(dense, token_ids()).items())[:7]:
        weight, found = (model.get_submodule(name).weight.detach() for model in (dense, pruned))
        cut, whole = (
            prune_by_score(weight, "wanda", h.diagonal().float(), Sparsity(0.5))
            for h in (hessian, plain[name])
        )
        assert torch.equal(found, cut)
        differ += not torch.equal(found, whole)
    assert differ > 3


def test_old_thresholds_are_dropped_aloud_or_replaced(tmp_path, llama, caplog):
    calibrate(llama[0], old := tmp_path / "old", activation_sparsity=0.8)
    assert prune(old, tmp_path / "pruned", method="wanda") == prune(
        llama[0], tmp_path / "plain", method="wanda"
    )
    compress.quantize(old, out=tmp_path / "int4", group_size=8, **COMMON)
    assert caplog.text.count("are dropped") == 2
    assert all(
        KEY not in (tmp_path / name / "config.json").read_text() for name in ("pruned", "int4")
    )
    assert calibrate(old, tmp_path / "again", skip="mlp.*") == calibrate(
        llama[0], tmp_path / "new", skip="mlp.*"
    )
    assert stored(tmp_path / "again") == stored(tmp_path / "new")


@pytest.mark.parametrize("job", [calibrate, prune])
def test_an_interrupted_job_ends_as_a_whole_one_does(tmp_path, llama, monkeypatch, job):
    whole, real = job(llama[0], tmp_path / "whole", activation_sparsity=0.5), Shards.write

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shards, "write", interrupted)
        job(llama[0], tmp_path / "out", activation_sparsity=0.5)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match=r"has activation_sparsity 0\.5, not 0\.6"):
        job(llama[0], tmp_path / "out", activation_sparsity=0.6)
    with pytest.raises(UserError, match="An unfinished job"):
        prune(llama[0], tmp_path / "out")
    assert job(llama[0], tmp_path / "out", activation_sparsity=0.5) == whole
    assert stored(tmp_path / "out") == stored(tmp_path / "whole")


def test_ranks_calibrate_on_all_samples(tmp_path, llama, pair):
    reports = pair.each(
        thresholds_on_ranks, llama[0], token_ids(), tmp_path / "two", eval_data=HELD_OUT
    )
    assert reports[0] == reports[1]
    check_against_stock(reports[0], tmp_path / "two", 0.5)


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        *(
            (calibrate, {"activation_sparsity": x}, "must be a fraction")
            for x in (-0.1, 1, torch.nan, "2:4", False)
        ),
        (calibrate, {"data": None}, "need --data"),
        (calibrate, {"skip": "dwon_proj"}, "matches no layer"),
        (calibrate, {"data": TEXT, "samples": 10**5}, "Too little calibration text"),
        (prune, {"activation_sparsity": 50}, "must be a fraction"),
        (prune, {"activation_sparsity": 0.5, "method": "magnitude", "data": None}, "needs --data"),
        (
            prune,
            {"activation_sparsity": 0.5, "hessians": "hessians"},
            "cannot use stored --hessians",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, llama, monkeypatch, job, options, message):
    monkeypatch.setattr(Rewrite, "write", lambda *_: pytest.fail("work began"))
    with pytest.raises(UserError, match=message):
        job(llama[0], tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_an_input_that_is_not_finite_is_named(tmp_path):
    model = saved(tmp_path / "model")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(UserError, match=r"input of model\.layers\.0\.mlp\.down_proj is not finite"):
        calibrate(model, tmp_path / "out")


def test_the_commands(tmp_path, llama):
    def call(*arguments):
        words = [
            *map(str, arguments),
            "--data",
            str(TEXT),
            "--samples",
            "8",
            "--seq-len",
            "16",
            "--device",
            "cpu",
        ]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    told = call("thresholds", llama[0], "--out", tmp_path / "t", "--activation-sparsity", 0.6)
    assert re.search(r"model.layers.1.mlp.down_proj +[\d.]+ +(59\.9|60\.0)\d%", told)
    assert re.search(
        r"inputs of 14 layers: [\d.]+% on the calibration text, [\d.]+% on the held-out text", told
    )
    report = json.loads(
        call("prune", llama[0], "--out", tmp_path / "p", "--activation-sparsity", 0.6, "--json")
    )
    assert report["calibration_activation_sparsity"] == pytest.approx(0.6, abs=0.01)
    runs = [llama[0]], [tmp_path / "t", "--no-thresholds"], [tmp_path / "t"]
    dense, ignored, applied = (json.loads(call("eval", *arguments, "--json")) for arguments in runs)
    assert (ignored["loss"], ignored["activation_sparsity"]) == (dense["loss"], None)
    assert applied["activation_sparsity"] == pytest.approx(0.6, abs=0.03)
    assert f"activation sparsity is {applied['activation_sparsity']:.2%}" in call(
        "eval", tmp_path / "t"
    )
