"""The command `sparsetrain bench decode`."""

import json
from pathlib import Path

import pytest
import torch
from generation_cases import pruned_model
from typer.testing import CliRunner

from sparsetrain import UserError, compress
from sparsetrain.bench.models import decode
from sparsetrain.cli.main import app
from sparsetrain.nn.packed_linear import PackedLinear

STORED_RUN = Path(__file__).parents[1] / "stored/checkpoint-1"
SHORT_RUN = ["--device", "cpu", "--prompt-tokens", "4", "--new-tokens", "4", "--rounds", "1"]


def bench(*arguments):
    command = ["bench", "decode", *SHORT_RUN, *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def test_a_pruned_shape():
    result = json.loads(bench("--sparsity", 0.7, "--json"))
    dense, sparse = result["rows"]
    assert result["weights"] == "random"
    assert result["correct"] is True
    assert result["kernels"]["unpacked in plain torch"] == 14
    assert dense["loop"] == sparse["loop"] == "static cache"
    assert max(dense["logit_error"], sparse["logit_error"]) < 1e-5
    assert result["speedup"] == dense["ms_per_step"] / sparse["ms_per_step"]
    assert result["prefill_slowdown"] == sparse["prefill_ms"] / dense["prefill_ms"]


@pytest.mark.parametrize(
    ("options", "whole_layers"),
    [
        (["--bits", 4], 14),
        (["--bits", 8, "--nonzeros", 12], 12),
        (["--bits", 4, "--activation-sparsity", 0.4], 14),
    ],
)
def test_a_quantized_shape_has_the_same_weights_on_both_sides(options, whole_layers):
    result = json.loads(bench(*options, "--json"))
    assert (result["bits"], result["batch"]) == (options[1], 1)
    assert result["kernels"]["unpacked in plain torch"] == whole_layers
    assert result["rows"][1]["logit_error"] < 1e-5
    if "--activation-sparsity" in options:
        assert result["activation_sparsity"] == pytest.approx(0.4, abs=0.1)


@pytest.mark.parametrize("kind", ["silu", "relu", "thresholded"])
def test_a_quantized_folder_runs_packed_beside_its_expanded_self(tmp_path, monkeypatch, kind):
    model = pruned_model(sparsity=0)
    model.config.hidden_act = "relu" if kind == "relu" else "silu"
    model.save_pretrained(tmp_path / "model")
    ids = torch.randint(model.config.vocab_size, (4, 16), generator=torch.manual_seed(0))
    folder = tmp_path / "int4"
    compress.quantize(tmp_path / "model", ids, folder, group_size=8, device="cpu")
    if kind == "thresholded":
        compress.calibrate_thresholds(folder, ids, tmp_path / kind, device="cpu")
        folder = tmp_path / kind

    layer_types = []

    def recording_measure(model, *arguments, measure=decode._measure, **options):
        layer_types.append({type(module).__name__ for module in model.modules()})
        return measure(model, *arguments, **options)

    monkeypatch.setattr(decode, "_measure", recording_measure)
    result = json.loads(bench(folder, "--json"))
    dense_types, sparse_types = layer_types
    assert "FusedLinearPart" in dense_types and "PackedLinear" not in dense_types
    assert "PackedLinear" in sparse_types
    assert result["rows"][1]["logit_error"] < 1e-5
    assert ("nonzeros" in result) == (kind == "relu")
    assert ("activation_sparsity" in result) == (kind == "thresholded")


def test_a_relu_shape_fires_as_asked():
    result = json.loads(bench("--nonzeros", 12, "--new-tokens", 60, "--json"))
    assert result["correct"] is True
    assert result["kernels"]["fired rows (torch)"] == 2
    assert result["nonzeros"] == pytest.approx(12, rel=0.25)


@pytest.mark.parametrize("pruning", [[], ["--sparsity", 0.6]])
def test_a_shape_with_thresholds_reaches_them_and_is_checked_under_them(pruning):
    result = json.loads(bench(*pruning, "--activation-sparsity", 0.6, "--new-tokens", 8, "--json"))
    assert result["correct"] is True
    assert result["batch"] == 1
    assert result["activation_sparsity"] == pytest.approx(0.6, abs=0.05)
    assert result["rows"][1]["logit_error"] < 1e-5 < 0.01 < result["logit_change"]


def test_a_training_run_prints_a_table():
    table = bench(STORED_RUN)
    for words in (str(STORED_RUN), "fired rows", "prefill slowdown", "nonzeros"):
        assert words in table


def test_wrong_logits_fail_the_command(monkeypatch):
    correct_forward = PackedLinear.forward
    monkeypatch.setattr(PackedLinear, "forward", lambda self, x: correct_forward(self, x) * 1.01)
    with pytest.raises(UserError, match="logits differ"):
        bench()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "14b"], "--shape 14b.*13b"),
        (["--sparsity", 50], "--sparsity.* not 50"),
        (["--nonzeros", 0], "--nonzeros.* not 0"),
        (["--sparsity", 0.5, "--nonzeros", 3], "--nonzeros.* not both"),
        (["--sparsity", 0.5, "--bits", 4], "--bits or --sparsity"),
        (["13b"], "--shape 13b"),
        ([STORED_RUN, "--sparsity", 0.5], "random weights.*MODEL"),
        ([STORED_RUN, "--new-tokens", 5], "--new-tokens.* 9.*context.* 8"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        bench(*arguments)


def test_a_model_that_is_not_pruned_is_refused(tmp_path):
    pruned_model(sparsity=0).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not pruned"):
        bench(tmp_path)
