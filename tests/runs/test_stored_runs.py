"""Runs that earlier releases stored, one for each format version. Never write them anew.

Each logged four steps, and has only the checkpoint of its second.
"""

import shutil
from pathlib import Path

import pytest
from training_cases import column, rows

from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.run import train

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    "name", ["checkpoint-1", "checkpoint-shard-1", "checkpoint-shard-2-shampoo-1"]
)
def test_a_stored_run_opens_and_continues(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    assert open_model(name).config.hidden_act == "relu"
    train(
        RunFolder(name).config(
            ["train.devices=null", "train.strategy=auto", f"data.tokenizer={name}/tokenizer"]
        )
    )
    for metric in (
        "step",
        "tokens",
        "train/loss",
        "train/grad_norm",
        "sparsity/coefficient",
        "val/loss",
    ):
        assert column(rows(name), metric) == pytest.approx(
            column(rows(STORED / name), metric), rel=1e-5
        )
    assert Path(name, "metrics-dropped.jsonl").read_text().count("\n") == 2
