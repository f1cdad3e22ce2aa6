"""Continuing from a pretrained model, and changing its SiLU to ReLU."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from rank_cases import strategy_overrides, train_patched
from training_cases import column, saved_weights

from sparsetrain import UserError, compress
from sparsetrain.models.build import config_from_pretrained
from sparsetrain.models.settings import ModelSettings
from sparsetrain.models.thresholds import has_thresholds, store_thresholds
from sparsetrain.runs.export import export_model
from sparsetrain.runs.opening import open_architecture, open_model

TO_RELU = [
    "sparsity.relu_steps=4",
    "sparsity.path=sparse",
    "run.save_every=2",
    "run.keep_checkpoints=9",
]


@pytest.fixture(scope="module")
def silu(tmp_path_factory):
    """A folder that holds a SiLU model as `run` and exported as `model`, and its final loss."""
    folder = tmp_path_factory.mktemp("silu")
    metrics, _ = train_patched(folder / "run", "model.ffn=silu", "train.steps=30")
    export_model(str(folder / "run"), folder / "model", None)
    return SimpleNamespace(folder=folder, validation_loss=metrics[-1]["val/loss"])


@pytest.mark.parametrize("source", ["model", "run"])
def test_the_run_starts_at_the_pretrained_loss(tmp_path, silu, source):
    overrides = [
        f"model.pretrained={silu.folder / source}",
        "optim.lr=0",
        "train.steps=1",
        "data.vocab_size=300",
    ]
    unchanged, _ = train_patched(tmp_path / "kept", *overrides, "model.ffn=silu")
    gradual, _ = train_patched(tmp_path / "gradual", *overrides, "sparsity.relu_steps=1000000")
    abrupt, _ = train_patched(tmp_path / "abrupt", *overrides, "sparsity.relu_steps=0")
    assert unchanged[0]["val/loss"] == pytest.approx(silu.validation_loss, rel=1e-6)
    assert gradual[0]["train/loss"] == pytest.approx(unchanged[0]["train/loss"], rel=1e-6)
    assert abrupt[0]["train/loss"] != pytest.approx(unchanged[0]["train/loss"], rel=1e-5)


def test_a_pretrained_models_thresholds_are_dropped(silu):
    config = open_architecture(silu.folder / "model")
    store_thresholds(config, {"model.layers.0.mlp.up_proj": 0.5}, 0.5)
    assert not has_thresholds(config_from_pretrained(ModelSettings(ffn="silu"), config, False, 8))
    assert has_thresholds(config)


def test_the_change_to_relu_is_gradual_and_resumes_but_does_not_export_midway(tmp_path, silu):
    source = shutil.copytree(silu.folder / "model", tmp_path / "source")
    run = tmp_path / "run"
    metrics, _ = train_patched(run, f"model.pretrained={source}", *TO_RELU)
    assert column(metrics, "sparsity/silu_share") == [1, 0.75, 0.5, 0.25]
    assert column(metrics, "sparsity/sparse_layers") == [0, 0, 0, 0, 2, 2]
    is_penalized = [value > 0 for value in column(metrics, "sparsity/coefficient")]
    assert is_penalized == [False] * 4 + [True] * 2
    assert open_model(run).config.hidden_act == "relu"
    uninterrupted = {name: tensor.clone() for name, tensor in saved_weights(run).items()}
    for step in (4, 6):
        (run / f"checkpoints/step-{step:08d}.ckpt").unlink()
    with pytest.raises(UserError, match=r"step 2 .*sparsity\.relu_steps=4"):
        export_model(str(run), tmp_path / "out", None)
    shutil.rmtree(source)
    train_patched(run, f"model.pretrained={source}", *TO_RELU)
    torch.testing.assert_close(saved_weights(run), uninterrupted, rtol=0, atol=0)


def test_the_change_to_relu_is_the_same_under_zero3(tmp_path, pair, silu):
    overrides = [f"model.pretrained={silu.folder / 'model'}", *TO_RELU]
    expected, _ = train_patched(tmp_path / "alone", *overrides)
    metrics, _ = pair(
        train_patched, tmp_path / "zero", *overrides, *strategy_overrides("zero3", tmp_path)
    )
    assert column(metrics, "train/loss") == pytest.approx(column(expected, "train/loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.pretrained={}"], "SiLU.*sparsity.relu_steps"),
        (["model.pretrained={}", "model.ffn=relu"], "SiLU.*model.ffn=silu"),
        (["model.pretrained={}", "model.config={}"], "model.config must be null"),
        (["model.pretrained={}", "model.activation=relu2", *TO_RELU], "SiLU.*activation=relu2"),
        (["model.ffn=silu", "model.activation=relu2"], "model.ffn .*relu2.*'silu'"),
        (["model.pretrained={}/nowhere"], "nowhere.*not exist"),
        (["sparsity.relu_steps=4"], "relu_steps must be null"),
    ],
)
def test_no_activation_is_swapped_silently(tmp_path, silu, overrides, message):
    with pytest.raises(UserError, match=message):
        train_patched(
            tmp_path / "run", *[override.format(silu.folder / "model") for override in overrides]
        )
    assert not (tmp_path / "run").exists()


def test_a_pretrained_relu_model_stays_relu(tmp_path):
    metrics, _ = train_patched(tmp_path / "first")
    start = [f"model.pretrained={tmp_path}/first", "optim.lr=0", "train.steps=1"]
    continued, _ = train_patched(tmp_path / "second", *start)
    assert continued[0]["val/loss"] == pytest.approx(metrics[-1]["val/loss"], rel=1e-6)
    with pytest.raises(UserError, match=r"ReLU.*relu_steps=null"):
        train_patched(tmp_path / "third", *start, "model.ffn=silu")
    with pytest.raises(UserError, match=r"ReLU.*model.activation=relu2"):
        train_patched(tmp_path / "third", *start, "model.activation=relu2")


def test_a_pretrained_model_keeps_its_squared_relu(tmp_path):
    metrics, _ = train_patched(tmp_path / "first", "model.activation=relu2", "model.ffn=relu")
    start = [f"model.pretrained={tmp_path}/first", "optim.lr=0", "train.steps=1"]
    continued, _ = train_patched(tmp_path / "second", *start, "sparsity.path=sparse")
    assert continued[0]["val/loss"] == pytest.approx(metrics[-1]["val/loss"], rel=1e-6)
    assert open_architecture(tmp_path / "second").hidden_act == "relu2"
    with pytest.raises(UserError, match=r"squared ReLU.*relu_steps=null"):
        train_patched(tmp_path / "third", *start, "sparsity.relu_steps=4")


def test_the_generation_config_is_exported_and_the_source_cannot_be_run_dir(tmp_path, silu):
    source = shutil.copytree(silu.folder / "model", tmp_path / "source")
    (source / "generation_config.json").write_text('{"eos_token_id": [0, 5]}')
    start = [f"model.pretrained={source}", "model.ffn=silu", "train.steps=1"]
    with pytest.raises(UserError, match=r"source .*config\.json.*run\.dir"):
        train_patched(source, *start)
    train_patched(tmp_path / "run", *start)
    export_model(str(tmp_path / "run"), tmp_path / "out", None)
    assert open_model(tmp_path / "out").generation_config.eos_token_id == [0, 5]


def test_training_a_pruned_model_warns(tmp_path, silu, caplog):
    compress.prune(silu.folder / "model", None, tmp_path / "half", method="magnitude")
    for source, warns in ((silu.folder / "model", False), (tmp_path / "half", True)):
        train_patched(
            tmp_path / str(warns), f"model.pretrained={source}", "model.ffn=silu", "train.steps=1"
        )
        assert (f"{source} is pruned" in caplog.text) == warns
