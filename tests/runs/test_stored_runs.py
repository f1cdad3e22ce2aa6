"""Runs that earlier releases stored, one for each format version. Never regenerate them.

Each logged four steps but has only the checkpoint of step 2, so resuming repeats steps 3 and 4.
"""

import shutil
from pathlib import Path

import pytest
from training_cases import column, rows

from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.run import train

STORED = Path(__file__).parents[1] / "stored"
METRICS = ("step", "tokens", "train/loss", "train/grad_norm", "sparsity/coefficient", "val/loss")


@pytest.mark.parametrize(
    "name", ["checkpoint-1", "checkpoint-shard-1", "checkpoint-shard-2-shampoo-1"]
)
def test_a_stored_run_opens_and_resumes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    assert open_model(name).config.hidden_act == "relu"
    overrides = ["train.devices=null", "train.strategy=auto", f"data.tokenizer={name}/tokenizer"]
    train(RunFolder(name).config(overrides))
    for metric in METRICS:
        expected = column(rows(STORED / name), metric)
        assert column(rows(name), metric) == pytest.approx(expected, rel=1e-5)
    assert Path(name, "metrics-dropped.jsonl").read_text().count("\n") == 2
