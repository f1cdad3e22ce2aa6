"""Loading stock folders, damaged ones, and the TwELL authors' layouts."""

import json

import pytest
import torch
from models.tiny import TEXT, padded, tiny_model, tiny_tokenizer
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from sparsetrain import UserError
from sparsetrain.models import load_model, patch
from sparsetrain.models.load import load_architecture, load_model_tokenizer
from sparsetrain.models.stored import generation_settings, open_stored


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama", "silu").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", ["llama", "opt", "gpt2"])
def test_a_stock_folder(family, tmp_path):
    stock, ids = tiny_model(family).eval().bfloat16(), padded()["input_ids"]
    stock.save_pretrained(tmp_path, max_shard_size="10KB")
    assert load_model(tmp_path).dtype == torch.bfloat16
    assert_close(
        load_model(str(tmp_path), dtype=torch.float32).state_dict(), stock.float().state_dict()
    )
    assert load_model(tmp_path)(ids).logits.isfinite().all()


def test_a_pruned_silu_model_is_not_taken_for_twell(folder):
    edit(folder / "config.json", sparsity_config={"format": "dense"})
    assert load_architecture(folder).hidden_act == "silu"


def test_what_is_no_model(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "empty").mkdir()
    for source, message in [
        ("./missing", "does not exist"),
        ("empty/missing", "does not exist"),
        ("owner/missing", "no local folder, and the Hub"),
        ("empty", "no config.json"),
        ("model.safetensors", "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            load_model(source)
    with pytest.raises(UserError, match="tokenizer"):
        load_model_tokenizer(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 48}, r"down_proj.weight has shape \(16, 40\), not \(16, 48\)"),
        ({"num_hidden_layers": 3}, "lacks 9 tensor"),
        ({"model_type": "theirs"}, "never run"),
        ({"model_type": "bert"}, "no causal language model"),
        ({"model_type": None}, "names no model_type"),
        ({"hidden_size": "wide"}, "makes no model"),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_unused_tensors_are_named(folder, caplog):
    edit(folder / "config.json", num_hidden_layers=1)
    load_model(folder)
    assert "9 tensor(s) that its config has no use for" in caplog.text


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0.0, 0.9])
def test_a_truncated_file(folder, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(UserError, match=f"{name} is .*damaged"):
        load_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved(folder, encoding):
    tiny_tokenizer().save_pretrained(folder)
    edit(folder / "generation_config.json", eos_token_id=[5, 7])
    for file in (
        folder / name for name in ("config.json", "generation_config.json", "tokenizer_config.json")
    ):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert load_model(folder).generation_config.eos_token_id == [5, 7]
    assert json.loads(generation_settings(folder).decode())["eos_token_id"] == [5, 7]
    with pytest.raises(UserError, match=r"tokenizer_config\.json has a byte order mark"):
        load_model_tokenizer(folder)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_load_as_in_transformers(folder, file):
    edit(folder / file, do_sample=False, temperature=0.6, eos_token_id=5)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    stock = AutoModelForCausalLM.from_pretrained(folder)
    assert vars(load_model(folder).generation_config) == vars(stock.generation_config)


@pytest.mark.parametrize("read", [load_model, open_stored])
def test_a_clone_without_git_lfs(folder, read):
    (folder / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\nsize 9\n"
    )
    with pytest.raises(UserError, match=r"model\.safetensors is a Git LFS pointer"):
        read(folder)


def test_an_untied_head_is_never_made_up(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {key: value for key, value in tensors.items() if key != "lm_head.weight"},
        folder / "model.safetensors",
    )
    with pytest.raises(UserError, match=r"lm_head\.weight"):
        load_model(folder)


def test_a_models_own_code_is_not_run(folder):
    (folder / "theirs.py").write_text("raise SystemExit('ran')")
    tiny_tokenizer().save_pretrained(folder)
    edit(
        folder / "config.json",
        auto_map={"AutoModelForCausalLM": "theirs.Model", "AutoConfig": "theirs.Config"},
    )
    edit(
        folder / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
        auto_map={"AutoTokenizer": ["theirs.T"] * 2},
    )
    assert type(load_model(folder)).__name__ == "LlamaForCausalLM"
    assert type(load_model_tokenizer(folder)).__name__ == "GPT2Tokenizer"


class TheirBlock(nn.Module):
    """The formula, over weights with one row for each neuron."""

    def __init__(self, neurons, gated):
        super().__init__()
        self.gate, self.up, self.down = torch.randn(3, neurons, 16) * 0.3
        self.gated = gated

    def forward(self, x):
        up = x @ self.up.T
        return ((x @ self.gate.T).relu() * up if self.gated else up.relu()) @ self.down

    def stored(self, layout):
        gate, up, down = self.gate, self.up, self.down
        tensors = {
            "linear": {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down.T},
            "hybrid": {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down},
            "bare": {
                "gate_weight": gate.T,
                "up_weight": up if self.gated else up.T,
                "down_weight": down,
            },
            "capitals": {"GATE": gate, "UP": up, "DOWN": down},
        }[layout]
        return {
            name: value
            for name, value in tensors.items()
            if self.gated or "gate" not in name.lower()
        }


def write_theirs(folder, layout="linear", gated=True, neurons=24, model_type="llama_sparse_relu"):
    """Return a model that computes what the checkpoint means."""
    model = tiny_model(model_type.partition("_")[0], "silu", tie_word_embeddings=True).eval()
    tensors = {"tracker.counts": torch.ones(3), "model.metrics_accumulator.l0": torch.ones(1)}
    for index, layer in enumerate(model.model.layers):
        layer.mlp = TheirBlock(neurons, gated)
        tensors |= {
            f"model.layers.{index}.mlp.{name}": value
            for name, value in layer.mlp.stored(layout).items()
        }
    tensors |= {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}
    save_file(
        {key: value.contiguous().clone() for key, value in tensors.items()},
        folder / "model.safetensors",
    )
    config = {
        key: value for key, value in model.config.to_dict().items() if key != "rope_parameters"
    } | {
        "model_type": model_type,
        "rope_theta": model.config.rope_parameters["rope_theta"],
        "architectures": ["SparseLlamaForCausalLM"],
        "auto_map": {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"},
        "sparsity_gated_mlp": gated,
        "sparsity_new_intermediate_size": neurons,
        "sparsity_use_hybrid_kernel": layout == "hybrid",
        "sparsity_l1_coeff": 2e-5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("layout", ["linear", "hybrid", "bare", "capitals"])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("neurons", [24, 16])
@pytest.mark.parametrize("model_type", ["llama_sparse_relu", "qwen2_sparse_relu", "llama"])
def test_twell_layouts(layout, gated, neurons, model_type, tmp_path, caplog):
    reference, ids = (
        write_theirs(tmp_path, layout, gated, neurons, model_type),
        padded()["input_ids"],
    )
    model = load_model(tmp_path)
    assert_close(model(ids).logits, reference(ids).logits)
    assert model.config.model_type == (model_type.partition("_")[0] if gated else "arcee")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (
        [message for message in caplog.messages if "computes ReLU" in message]
        == caplog.messages
        != []
    )


@pytest.mark.parametrize("model_type", ["llama_sparse_relu", "qwen2_sparse_relu"])
def test_a_twell_checkpoint_becomes_a_stock_one(model_type, tmp_path):
    reference, ids = write_theirs(tmp_path, "bare", model_type=model_type), padded()["input_ids"]
    tiny_tokenizer().save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert load_model_tokenizer(tmp_path)(TEXT).input_ids == tiny_tokenizer()(TEXT).input_ids
    model = load_model(tmp_path)
    assert len(patch(model).swapped) == 2
    model.save_pretrained(tmp_path / "stock")
    assert (
        not {"auto_map", "sparsity_l1_coeff"}
        & json.loads((tmp_path / "stock/config.json").read_text()).keys()
    )
    assert_close(load_model(tmp_path / "stock")(ids).logits, reference(ids).logits)
    (tmp_path / "model.safetensors").unlink()
    config = load_architecture(tmp_path)
    assert (config.hidden_act, config.intermediate_size) == ("relu", 24)


def test_a_twell_checkpoint_is_checked_too(tmp_path):
    write_theirs(tmp_path, "capitals", gated=False)
    edit(tmp_path / "config.json", sparsity_gated_mlp=True)
    with pytest.raises(UserError, match=r"lacks 2 tensor.*gate_proj"):
        load_model(tmp_path)
    edit(tmp_path / "config.json", sparsity_new_intermediate_size=None)
    with pytest.raises(UserError, match="does not fit its config"):
        load_model(tmp_path)
