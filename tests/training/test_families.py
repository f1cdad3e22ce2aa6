"""Training the families of `transformers` other than Llama."""

import shutil
from pathlib import Path

import pytest
import torch
from models.tiny import VOCAB_SIZE, tiny_config, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from training_cases import column, saved_weights, smoke
from transformers import AutoModelForCausalLM

from sparsetrain import UserError
from sparsetrain.config.load import load_config
from sparsetrain.models.activation import config_activation
from sparsetrain.models.build import config_from_settings, ffn_shape
from sparsetrain.models.families import TRAINABLE_FAMILIES
from sparsetrain.nn.sparse_ffn import find_sparse_ffns
from sparsetrain.runs.export import export_model
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.wandb_reporter import built_config

# Values under which a transform of the logits, or a window, matters in a tiny model.
CHANGES = {
    "gemma2": {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.1, "sliding_window": 4},
    "gemma3_text": {"final_logit_softcapping": 0.5, "sliding_window": 4},
    "nanochat": {"final_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 4.0},
    "gpt_bigcode": {"n_inner": 40},
    "opt": {"word_embed_proj_dim": 8},
}


@pytest.mark.parametrize("family", TRAINABLE_FAMILIES)
def test_a_run_computes_the_stock_models_loss_and_gradients(family, tmp_path):
    tiny_config(family, "gelu", **CHANGES.get(family, {})).save_pretrained(tmp_path)
    config = load_config("smoke", [f"model.config={tmp_path}", "train.accelerator=cpu"])
    architecture = config_from_settings(config.model, VOCAB_SIZE, eos_token_id=0, seq_len=40)
    assert (config_activation(architecture), architecture.max_position_embeddings) == ("relu", 40)
    neurons, gated = ffn_shape(architecture)
    assert neurons == built_config(config, architecture)["model"]["intermediate_size"] == 40
    manual = Path(__file__).parents[2].joinpath("docs/guides/train.md").read_text()
    row = manual.partition("| Gated | " if gated else "| Not gated | ")[2].partition(" |")[0]
    assert family in row.split(", ")

    module = LanguageModel(config, architecture, None, choose_hardware(config.train)).eval()
    assert len(find_sparse_ffns(module)) == 2
    for ffn in find_sparse_ffns(module):
        ffn.path = "sparse"
    stock = AutoModelForCausalLM.from_config(architecture, attn_implementation="eager").eval()
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    module.model.load_state_dict(stock.state_dict())

    ids = torch.randint(VOCAB_SIZE, (2, 13))
    loss = module({"input_ids": ids[:, :-1], "labels": ids[:, 1:]})
    expected = stock(input_ids=ids, labels=ids).loss
    assert_close(loss, expected)
    assert_close(
        torch.autograd.grad(loss, [*module.parameters()]),
        torch.autograd.grad(expected, [*stock.parameters()]),
    )


def save_pretrained(folder, family, activation):
    model = tiny_model(family, activation)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return [f"model.pretrained={folder}", "data.seq_len=32", "sparsity.target=8"]


@pytest.mark.parametrize(
    ("family", "activation"), [("gpt2", "gelu_new"), ("gemma3_text", "gelu_pytorch_tanh")]
)
def test_a_gelu_model_changes_to_relu_resumes_and_exports(family, activation, tmp_path):
    start = save_pretrained(tmp_path / "source", family, activation)
    with pytest.raises(UserError, match=r"GELU.*relu_steps"):
        smoke(tmp_path / "run", *start)
    kept = smoke(tmp_path / "kept", *start, "model.ffn=silu", "train.steps=1")
    assert activation in export_model(str(tmp_path / "kept"), tmp_path / "kept-out", None)

    start += ["sparsity.relu_steps=3", "sparsity.path=sparse", "train.steps=4", "run.save_every=2"]
    metrics = smoke(tmp_path / "run", *start)
    assert metrics[0]["train/loss"] == pytest.approx(kept[0]["train/loss"], rel=1e-6)
    assert column(metrics, "sparsity/sparse_layers") == [0, 0, 0, 2]

    # Only the run's own folder can now tell that the change began at GELU.
    uninterrupted = {name: value.clone() for name, value in saved_weights(tmp_path / "run").items()}
    shutil.rmtree(tmp_path / "source")
    (tmp_path / "run/checkpoints/step-00000004.ckpt").unlink()
    smoke(tmp_path / "run", *start)
    assert_close(saved_weights(tmp_path / "run"), uninterrupted, rtol=0, atol=0)

    assert "as GELU" in export_model(str(tmp_path / "run"), tmp_path / "out", None)
    assert "sparsetrain" not in (tmp_path / "out/config.json").read_text()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert config_activation(model.config) == "relu"
    assert_close({f"model.{k}": v for k, v in model.state_dict().items()}, uninterrupted)


def test_settings_that_do_not_fit_the_family_are_refused(tmp_path):
    start = save_pretrained(tmp_path / "gpt2", "gpt2", "relu")
    with pytest.raises(UserError, match=r"32 positions.*seq_len is 64"):
        smoke(tmp_path / "run", *start, "data.seq_len=64")
    with pytest.raises(UserError, match=r"target.*40"):
        smoke(tmp_path / "run", *start, "sparsity.target=41")
    tiny_config("olmo2").save_pretrained(tmp_path / "olmo2")
    with pytest.raises(UserError, match=r"gated=false.*olmo2"):
        smoke(tmp_path / "run", f"model.config={tmp_path}/olmo2", "model.gated=false")
    assert not (tmp_path / "run").exists()
