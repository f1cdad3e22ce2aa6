"""Continuing from a pretrained model, and changing its SiLU to ReLU."""

import shutil

import pytest
import torch
from rank_cases import twisted, under
from training_cases import column, weights

from sparsetrain import UserError, compress
from sparsetrain.models.config import continued_config
from sparsetrain.models.settings import ModelSettings
from sparsetrain.models.thresholds import has_thresholds, store_thresholds
from sparsetrain.runs.export import export
from sparsetrain.runs.opening import open_architecture, open_model

CHANGE = [
    "sparsity.relu_steps=4",
    "sparsity.path=sparse",
    "run.save_every=2",
    "run.keep_checkpoints=9",
]


@pytest.fixture(scope="module")
def silu(tmp_path_factory):
    """A trained SiLU run, its last validation loss, and its export beside it."""
    folder = tmp_path_factory.mktemp("silu")
    table, _ = twisted(folder / "run", "model.ffn=silu", "train.steps=30")
    export(str(folder / "run"), folder / "model", None)
    return folder, table[-1]["val/loss"]


@pytest.mark.parametrize("source", ["model", "run"])
def test_the_run_starts_at_the_pretrained_loss(tmp_path, silu, source):
    usual = [
        f"model.pretrained={silu[0] / source}",
        "optim.lr=0",
        "train.steps=1",
        "data.vocab_size=300",
    ]
    kept, _ = twisted(tmp_path / "kept", *usual, "model.ffn=silu")
    gradual, _ = twisted(tmp_path / "gradual", *usual, "sparsity.relu_steps=1000000")
    abrupt, _ = twisted(tmp_path / "abrupt", *usual, "sparsity.relu_steps=0")
    assert kept[0]["val/loss"] == pytest.approx(silu[1], rel=1e-6)
    assert gradual[0]["train/loss"] == pytest.approx(kept[0]["train/loss"], rel=1e-6)
    assert abrupt[0]["train/loss"] != pytest.approx(kept[0]["train/loss"], rel=1e-5)


def test_a_pretrained_models_thresholds_are_dropped(silu):
    store_thresholds(
        config := open_architecture(silu[0] / "model"), {"model.layers.0.mlp.up_proj": 0.5}, 0.5
    )
    assert not has_thresholds(continued_config(ModelSettings(ffn="silu"), config, False, 8))
    assert has_thresholds(config)


def test_the_change_its_export_and_a_restart_in_its_middle(tmp_path, silu):
    source, run = shutil.copytree(silu[0] / "model", tmp_path / "source"), tmp_path / "run"
    table, _ = twisted(run, f"model.pretrained={source}", *CHANGE)
    assert column(table, "sparsity/silu_share") == [1, 0.75, 0.5, 0.25]
    assert column(table, "sparsity/sparse_layers") == [0, 0, 0, 0, 2, 2]
    assert [value > 0 for value in column(table, "sparsity/coefficient")] == [False] * 4 + [
        True
    ] * 2
    assert open_model(run).config.hidden_act == "relu"
    whole = {name: tensor.clone() for name, tensor in weights(run).items()}
    for step in (4, 6):
        (run / f"checkpoints/step-{step:08d}.ckpt").unlink()
    with pytest.raises(
        UserError, match=r"between SiLU and ReLU, at step 2 of sparsity\.relu_steps=4"
    ):
        export(str(run), tmp_path / "out", None)
    shutil.rmtree(source)
    twisted(run, f"model.pretrained={source}", *CHANGE)
    torch.testing.assert_close(weights(run), whole, rtol=0, atol=0)


def test_the_change_under_zero3(tmp_path, pair, silu):
    overrides = [f"model.pretrained={silu[0] / 'model'}", *CHANGE]
    expected, _ = twisted(tmp_path / "alone", *overrides)
    table, _ = pair(twisted, tmp_path / "zero", *overrides, *under("zero3", tmp_path))
    assert column(table, "train/loss") == pytest.approx(column(expected, "train/loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.pretrained={}"], "computes SiLU.*sparsity.relu_steps"),
        (["model.pretrained={}", "model.ffn=relu"], "computes SiLU"),
        (["model.pretrained={}", "model.config={}"], "model.config must be null"),
        (["model.pretrained={}/nowhere"], "does not exist"),
        (["sparsity.relu_steps=4"], "relu_steps must be null"),
    ],
)
def test_no_activation_is_swapped_silently(tmp_path, silu, overrides, message):
    with pytest.raises(UserError, match=message):
        twisted(tmp_path / "run", *[override.format(silu[0] / "model") for override in overrides])
    assert not (tmp_path / "run").exists()


def test_a_relu_model_goes_on_as_one(tmp_path):
    table, _ = twisted(tmp_path / "first")
    start = [f"model.pretrained={tmp_path}/first", "optim.lr=0", "train.steps=1"]
    assert twisted(tmp_path / "second", *start)[0][0]["val/loss"] == pytest.approx(
        table[-1]["val/loss"], rel=1e-6
    )
    with pytest.raises(UserError, match="computes ReLU already"):
        twisted(tmp_path / "third", *start, "model.ffn=silu")


def test_the_generation_config_survives_and_the_source_is_no_run_dir(tmp_path, silu):
    source = shutil.copytree(silu[0] / "model", tmp_path / "source")
    (source / "generation_config.json").write_text('{"eos_token_id": [0, 5]}')
    start = [f"model.pretrained={source}", "model.ffn=silu", "train.steps=1"]
    with pytest.raises(UserError, match=r"has config\.json, which no run wrote"):
        twisted(source, *start)
    twisted(tmp_path / "run", *start)
    export(str(tmp_path / "run"), tmp_path / "out", None)
    assert open_model(tmp_path / "out").generation_config.eos_token_id == [0, 5]


def test_that_training_undoes_pruning_is_pointed_out(tmp_path, silu, caplog):
    compress.prune(silu[0] / "model", None, tmp_path / "half", method="magnitude")
    for source, warns in ((silu[0] / "model", False), (tmp_path / "half", True)):
        twisted(
            tmp_path / str(warns), f"model.pretrained={source}", "model.ffn=silu", "train.steps=1"
        )
        assert ("fills its zeros in again" in caplog.text) == warns
