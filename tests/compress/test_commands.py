"""`hessians`, `quantize`, `prune` and the GPTQ benchmark on the command line."""

import json
import re

import pytest
from compress_cases import TEXT, save_tiny_model
from training_cases import smoke, wandb_records, wandb_values
from typer.testing import CliRunner

from sparsetrain import UserError, compress
from sparsetrain.cli.main import app

SMALL = ("--samples", 4, "--seq-len", 16, "--device", "cpu")


def run_command(*arguments):
    """Run a command, and return what it printed to stdout."""
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def test_a_run_is_calibrated_quantized_and_scored(tmp_path, caplog):
    run = tmp_path / "run"
    hessians = tmp_path / "hessians"
    int4 = tmp_path / "int4"
    data = ("--data", TEXT, *SMALL)
    smoke(run, "train.steps=2")

    output = run_command("hessians", run, *data, "--out", hessians, "--layers", 1)
    assert "4 Hessians for 7 layers in 1 block(s)" in output
    run_command("hessians", run, *data, "--out", hessians, "--layers", "0-1")
    assert compress.load_hessians(hessians).origin.model == str(run)

    output = run_command(
        "quantize", run, *data, "--out", int4, "--hessians", hessians, "--group-size", 16
    )
    assert "model.layers.1.mlp.down_proj" in output
    assert "Size: " in output
    assert "held-out tokens: " in output

    before = json.loads(run_command("eval", run, *data, "--json"))
    after = json.loads(run_command("eval", int4, *data, "--json"))
    assert after["perplexity"] == pytest.approx(before["perplexity"], rel=0.05)
    run_command("generate", int4, "--prompt", "The", "--max-new-tokens", 1, "--device", "cpu")
    assert re.search(r"quantized weights stay packed", caplog.text)

    # A folder inside a run is refused, and the message names the run itself.
    with pytest.raises(UserError, match=rf"run/model\b.*{re.escape(str(run))}(?!/)"):
        run_command("quantize", run / "model", *data, "--out", tmp_path / "refused")
    for layers in ("3-1", "one", ""):
        with pytest.raises(UserError, match=f"--layers .* not '{layers}'"):
            run_command("hessians", run, *data, "--out", hessians, "--layers", layers)


def test_the_report_goes_to_json_and_to_wandb(tmp_path):
    save_tiny_model(tmp_path / "model")
    options = ("--data", TEXT, "--samples", 4, "--group-size", 8, "--device", "cpu")
    output = run_command(
        "quantize", tmp_path / "model", "--out", tmp_path / "int4", *options, "--json", "--wandb"
    )
    report = json.loads(output)
    records = wandb_records(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    *layers, totals = (
        wandb_values(record.history.item) for record in records if record.HasField("history")
    )
    assert [row["layer/error"] for row in layers] == [layer["error"] for layer in report["layers"]]
    assert totals["perplexity_after"] == report["perplexity_after"]


def test_a_model_is_pruned_and_scored(tmp_path):
    save_tiny_model(tmp_path / "model")
    prune = ("prune", tmp_path / "model", *SMALL)

    wanda = tmp_path / "wanda"
    output = run_command(
        *prune, "--data", TEXT, "--out", wanda, "--method", "wanda", "--sparsity", "2:4"
    )
    assert re.search(r"model.layers.1.mlp.down_proj +wanda +320 +50.00% +\d+\.\d+%", output)
    assert "Zeros: 50.00%" in output
    assert "240 held-out tokens" in output
    evaluation = json.loads(run_command("eval", wanda, "--data", TEXT, "--samples", 2, "--json"))
    assert evaluation["perplexity"] > 1

    options = ("--method", "magnitude", "--sparsity", 0.75, "--skip", "mlp.*", "--json")
    report = json.loads(run_command(*prune, "--out", tmp_path / "magnitude", *options))
    assert report["sparsity"] == 0.75
    assert len(report["layers"]) == 8
    assert report["perplexity_after"] is None

    with pytest.raises(UserError, match=r"--sparsity .* not '-0\.5'"):
        run_command(*prune, "--data", TEXT, "--out", tmp_path / "refused", "--sparsity", -0.5)


def test_the_benchmark_checks_its_results(monkeypatch):
    command = ("bench", "gptq", "--shape", "small", "--samples", 2, "--seq-len", 64, "--json")
    monkeypatch.setattr("sparsetrain.bench.models.gptq._ROUNDS", 1)
    report = json.loads(run_command(*command))
    assert report["correct"]
    assert len(report["rows"]) == 4

    def round_to_nearest(weight, grid, factor, scheme, offsets):
        return grid.quantize(weight, scheme)

    monkeypatch.setattr("sparsetrain.compress.quantization.gptq.solve", round_to_nearest)
    with pytest.raises(UserError, match=r"error at \['small'\]"):
        run_command(*command)
