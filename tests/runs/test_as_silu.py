"""`export --as-silu`: stock SiLU models that compute a ReLU model's function, and their mark."""

import json
from pathlib import Path

import pytest
import torch
from compress_cases import TEXT, load_with_transformers, relative_distance, save_tiny_model
from training_cases import smoke
from typer.testing import CliRunner

from sparsetrain import UserError, compress, generate
from sparsetrain.cli.main import app
from sparsetrain.models import load_model
from sparsetrain.models.as_silu import MARK_KEY, read_scales, to_silu
from sparsetrain.models.thresholds import applicable_thresholds, threshold_hooks
from sparsetrain.runs.export import export_model
from sparsetrain.runs.opening import open_model

IDS = torch.arange(60).view(3, 20)
STORED = Path(__file__).parents[1] / "stored"


def export(folder, name="model", out="silu", dtype=None):
    return export_model(str(folder / name), folder / out, dtype, as_silu=True)


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())


@torch.no_grad()
def logits(model):
    with threshold_hooks(model, applicable_thresholds(model)):
        return model(IDS).logits.float()


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"mlp_bias": True}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"tie_word_embeddings": True}),
    ],
)
def test_transformers_sees_silu_and_we_get_the_relu_model_back(tmp_path, family, changes):
    original = save_tiny_model(tmp_path / "model", family, "relu", **changes)
    assert "scaled by 256," in export(tmp_path)
    stock = load_with_transformers(tmp_path / "silu")
    assert stock.config.hidden_act == "silu"
    assert 0 < relative_distance(logits(stock), logits(original)) < 1e-3

    ours = load_model(tmp_path / "silu")
    assert ours.config.hidden_act == "relu"
    assert not hasattr(ours.config, MARK_KEY)
    assert_same_weights(ours, original)


@pytest.mark.parametrize("changes", [{"tie_word_embeddings": True}, {"mlp_bias": True}])
def test_a_model_without_a_gate_becomes_a_llama(tmp_path, changes):
    original = save_tiny_model(tmp_path / "model", "arcee", "relu", **changes)
    export(tmp_path)
    stock = load_with_transformers(tmp_path / "silu")
    assert stock.config.architectures == ["LlamaForCausalLM"]
    assert stock.config.hidden_act == "silu"
    assert relative_distance(logits(stock), logits(original)) < 1e-3
    torch.testing.assert_close(logits(load_model(tmp_path / "silu")), logits(original))


@pytest.mark.parametrize(("family", "activation"), [("llama", "silu"), ("arcee", "relu2")])
def test_a_model_that_every_program_runs_is_written_as_it_is(tmp_path, family, activation):
    original = save_tiny_model(tmp_path / "model", family, activation)
    export(tmp_path)
    assert MARK_KEY not in stored_config(tmp_path / "silu")
    assert stored_config(tmp_path / "silu")["hidden_act"] == activation
    assert_same_weights(load_with_transformers(tmp_path / "silu"), original)


@pytest.mark.parametrize(
    ("family", "activation"),
    [("llama", "relu2"), ("llama", "gelu"), ("opt", "relu"), ("mixtral", "relu")],
)
def test_other_blocks_are_refused_by_name_before_the_weights_are_read(tmp_path, family, activation):
    save_tiny_model(tmp_path / "model", family, activation)
    for path in tmp_path.glob("model/*.safetensors"):
        path.unlink()
    with pytest.raises(UserError, match=rf"{family} model with the activation {activation}\."):
        export(tmp_path)
    assert not (tmp_path / "silu").exists()


def test_the_worst_input_does_not_overflow_fp16(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama", "relu")
    layer = model.model.layers[0]
    with torch.no_grad():
        layer.mlp.gate_proj.weight[0] = 40.0
        layer.mlp.up_proj.weight[0] = 1.0
    x = torch.ones(1, 16)  # The first neuron's gate is 640, and its output 10,240.
    expected = layer.mlp(x)
    to_silu(model.half())
    assert read_scales(model.config) == [(64, 4), (256, 16)]
    assert relative_distance(layer.mlp(x.half()).float(), expected) < 2e-3


def test_a_model_that_silu_cannot_follow_is_refused(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama", "relu")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.gate_proj.weight /= 2**12
            layer.mlp.up_proj.weight *= 2**12
    model.save_pretrained(tmp_path / "model", max_shard_size="20KB")
    with pytest.raises(UserError, match=r"limit is 0\.005"):
        export(tmp_path)
    assert not (tmp_path / "silu").exists()


@pytest.mark.parametrize("family", ["llama", "arcee"])
def test_the_mark_survives_quantize(tmp_path, family):
    save_tiny_model(tmp_path / "model", family, "relu")
    export(tmp_path)
    options = {"samples": 8, "seq_len": 32, "group_size": 8, "device": "cpu"}
    for name in ("model", "silu"):
        compress.quantize(tmp_path / name, TEXT, tmp_path / f"{name}-int4", **options)
    expected = logits(load_model(tmp_path / "model-int4"))
    assert stored_config(tmp_path / "silu-int4")["hidden_act"] == "silu"
    assert (
        relative_distance(logits(load_with_transformers(tmp_path / "silu-int4")), expected) < 1e-3
    )

    ours = load_model(tmp_path / "silu-int4")
    assert ours.config.hidden_act == "relu"
    torch.testing.assert_close(logits(ours), expected)
    export_model(str(tmp_path / "silu-int4"), tmp_path / "plain", None)
    assert MARK_KEY not in stored_config(tmp_path / "plain")
    torch.testing.assert_close(logits(load_with_transformers(tmp_path / "plain")), expected)


@pytest.mark.parametrize("family", ["llama", "arcee"])
def test_thresholds_follow_the_rescaling_both_ways(tmp_path, family):
    save_tiny_model(tmp_path / "model", family, "relu")
    export(tmp_path)
    for name in ("model", "silu"):
        compress.calibrate_thresholds(
            tmp_path / name,
            TEXT,
            tmp_path / f"{name}-t",
            activation_sparsity=0.7,
            samples=4,
            seq_len=16,
        )
    export(tmp_path, "model-t", "model-t-silu")
    expected = load_model(tmp_path / "model-t")
    assert applicable_thresholds(expected)["model.layers.0.mlp.down_proj"] > 0
    for name in ("silu-t", "model-t-silu"):
        torch.testing.assert_close(logits(load_model(tmp_path / name)), logits(expected))


def test_an_exported_run_decodes_sparsely_and_trains_on(tmp_path):
    smoke(tmp_path / "run", "train.steps=2")
    arguments = ["export", str(tmp_path / "run"), "--as-silu", "--out", str(tmp_path / "silu")]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0
    assert "Warning" not in result.stdout
    generated = generate(tmp_path / "silu", "import", max_new_tokens=3)
    assert "model.layers.0.mlp" in generated.kernels
    assert generated.tokens == generate(tmp_path / "run", "import", max_new_tokens=3).tokens

    smoke(tmp_path / "more", f"model.pretrained={tmp_path}/silu", "train.steps=1", "optim.lr=1e-9")
    assert MARK_KEY not in stored_config(tmp_path / "more/model")
    torch.testing.assert_close(
        open_model(tmp_path / "more").state_dict(), open_model(tmp_path / "run").state_dict()
    )
    smoke(tmp_path / "fresh", f"model.config={tmp_path}/silu", "model.ffn=silu", "train.steps=1")
    assert MARK_KEY not in stored_config(tmp_path / "fresh/model")


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"gate": [256]}, "gate .* 2 layers"),
        ({"hidden": [16, 0]}, "hidden .* power of two"),
        ({"version": 2}, "version 2"),
    ],
)
def test_a_damaged_mark_is_refused(tmp_path, change, pattern):
    config = stored_config(STORED / "as-silu-mark-1")
    config[MARK_KEY] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=pattern):
        load_model(tmp_path)


def test_a_stored_mark_opens():
    ours = load_model(STORED / "as-silu-mark-1")
    assert ours.config.hidden_act == "relu"
    assert ours.model.layers[0].mlp.gate_proj.weight.std().item() == pytest.approx(0.2, rel=0.2)
    stock = load_with_transformers(STORED / "as-silu-mark-1")
    assert relative_distance(logits(ours), logits(stock)) < 1e-3
