"""`hessians`, `quantize`, `prune` and the GPTQ benchmark on the command line."""

import json
import re

import pytest
from compress_cases import TEXT, saved
from training_cases import smoke, wandb_records, wandb_values
from typer.testing import CliRunner

from sparsetrain import UserError, compress
from sparsetrain.cli.main import app


def call(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def test_a_run_is_calibrated_quantized_and_scored(tmp_path, caplog):
    smoke(tmp_path / "run", "train.steps=2")
    common = tmp_path / "run", "--data", TEXT, "--samples", 4, "--seq-len", 16, "--device", "cpu"
    assert "4 Hessians for 7 layers in 1 block(s)" in call(
        "hessians", *common, "--out", tmp_path / "h", "--layers", 1
    )
    call("hessians", *common, "--out", tmp_path / "h", "--layers", "0-1")
    assert compress.load_hessians(tmp_path / "h").origin.model == str(tmp_path / "run")
    told = call(
        "quantize",
        *common,
        "--out",
        tmp_path / "q",
        "--hessians",
        tmp_path / "h",
        "--group-size",
        16,
    )
    assert all(
        part in told for part in ("model.layers.1.mlp.down_proj", "Size: ", "held-out tokens: ")
    )
    before, after = (
        json.loads(call("eval", tmp_path / name, *common[1:], "--json")) for name in ("run", "q")
    )
    assert after["perplexity"] == pytest.approx(before["perplexity"], rel=0.05)
    call("generate", tmp_path / "q", "--prompt", "The", "--max-new-tokens", 1, "--device", "cpu")
    assert "is quantized, and the sparse kernels take no such layers" in caplog.text
    with pytest.raises(UserError, match="only a part of a run"):
        call("quantize", tmp_path / "run/model", *common[1:], "--out", tmp_path / "no")
    for wrong in ("3-1", "one", ""):
        with pytest.raises(UserError, match="block numbers from 0"):
            call("hessians", *common, "--out", tmp_path / "h", "--layers", wrong)


def test_the_report_goes_to_json_and_to_wandb(tmp_path):
    saved(tmp_path / "model")
    options = (
        "--data",
        TEXT,
        "--samples",
        4,
        "--group-size",
        8,
        "--device",
        "cpu",
        "--json",
        "--wandb",
    )
    report = json.loads(call("quantize", tmp_path / "model", "--out", tmp_path / "q", *options))
    records = wandb_records(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    *layers, totals = (
        wandb_values(record.history.item) for record in records if record.HasField("history")
    )
    assert [row["layer/error"] for row in layers] == [layer["error"] for layer in report["layers"]]
    assert totals["perplexity_after"] == report["perplexity_after"]


def test_a_model_is_pruned_and_scored(tmp_path):
    saved(tmp_path / "model")
    common = "prune", tmp_path / "model", "--samples", 4, "--seq-len", 16, "--device", "cpu"
    told = call(
        *common, "--data", TEXT, "--out", tmp_path / "p", "--method", "wanda", "--sparsity", "2:4"
    )
    assert re.search(r"model.layers.1.mlp.down_proj +wanda +320 +50.00% +\d+\.\d+%", told)
    assert all(
        part in told for part in ("Zeros: 50.00% of their weights", "on 240 held-out tokens: ")
    )
    assert (
        json.loads(call("eval", tmp_path / "p", "--data", TEXT, "--samples", 2, "--json"))[
            "perplexity"
        ]
        > 1
    )
    options = "--method", "magnitude", "--sparsity", 0.75, "--skip", "mlp.*", "--json"
    report = json.loads(call(*common, "--out", tmp_path / "m", *options))
    assert (report["sparsity"], len(report["layers"]), report["perplexity_after"]) == (
        0.75,
        8,
        None,
    )
    with pytest.raises(UserError, match=r"--sparsity must be .* not '-0\.5'"):
        call(*common, "--data", TEXT, "--out", tmp_path / "no", "--sparsity", -0.5)


def test_the_benchmark_checks_its_results(monkeypatch):
    options = "bench", "gptq", "--shape", "small", "--samples", 2, "--seq-len", 64, "--json"
    monkeypatch.setattr("sparsetrain.bench.models.gptq._ROUNDS", 1)
    found = json.loads(call(*options))
    assert found["correct"]
    assert len(found["rows"]) == 4
    monkeypatch.setattr(
        "sparsetrain.compress.gptq.solve",
        lambda weight, grid, _, scheme: grid.nearest(weight, scheme),
    )
    with pytest.raises(UserError, match="Wrong result"):
        call(*options)
