"""`sparsetrain bench decode`."""

import json
from pathlib import Path

import pytest
from generation_cases import pruned_model
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.nn.packed_linear import PackedLinear

RUN = Path(__file__).parents[1] / "stored/checkpoint-1"
SHORT = ["--device", "cpu", "--prompt-tokens", "4", "--new-tokens", "4", "--rounds", "1"]


def bench(*arguments):
    return (
        CliRunner()
        .invoke(app, ["bench", "decode", *SHORT, *map(str, arguments)], catch_exceptions=False)
        .stdout
    )


def test_a_pruned_shape():
    found = json.loads(bench("--sparsity", 0.7, "--json"))
    dense, sparse = found["rows"]
    assert (found["weights"], found["correct"], found["kernels"]["unpacked in plain torch"]) == (
        "random",
        True,
        14,
    )
    assert dense["loop"] == sparse["loop"] == "static cache"
    assert max(dense["logit_error"], sparse["logit_error"]) < 1e-5
    assert found["speedup"] == dense["ms_per_step"] / sparse["ms_per_step"]
    assert found["prefill_slowdown"] == sparse["prefill_ms"] / dense["prefill_ms"]


def test_a_relu_shape_fires_as_asked():
    found = json.loads(bench("--nonzeros", 12, "--new-tokens", 60, "--json"))
    assert (found["correct"], found["kernels"]["fired rows (torch)"]) == (True, 2)
    assert found["nonzeros"] == pytest.approx(12, rel=0.25)


@pytest.mark.parametrize("pruning", [[], ["--sparsity", 0.6]])
def test_a_shape_with_thresholds_reaches_them_and_is_checked_under_them(pruning):
    found = json.loads(bench(*pruning, "--activation-sparsity", 0.6, "--new-tokens", 8, "--json"))
    assert (found["correct"], found["batch"]) == (True, 1)
    assert found["activation_sparsity"] == pytest.approx(0.6, abs=0.05)
    assert found["rows"][1]["logit_error"] < 1e-5 < 0.01 < found["logit_change"]


def test_a_run():
    table = bench(RUN)
    assert all(
        words in table for words in (f"weights {RUN}", "fired rows", "prefill slowdown", "nonzeros")
    )


def test_wrong_logits_fail_it(monkeypatch):
    monkeypatch.setattr(
        PackedLinear, "forward", lambda self, x, right=PackedLinear.forward: right(self, x) * 1.01
    )
    with pytest.raises(UserError, match="the logits differ"):
        bench()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "14b"], "Did you mean 13b"),
        (["--sparsity", 50], "share of zeros"),
        (["--nonzeros", 0], "at least 1"),
        (["--sparsity", 0.5, "--nonzeros", 3], "not both"),
        (["13b"], "pass --shape 13b"),
        ([RUN, "--sparsity", 0.5], "describe random weights"),
        ([RUN, "--new-tokens", 5], "the context is 8"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(UserError, match=message):
        bench(*arguments)


def test_a_model_that_is_not_pruned_is_refused(tmp_path):
    pruned_model(sparsity=0).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is not pruned"):
        bench(tmp_path)
