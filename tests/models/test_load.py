"""Tests of loading stock folders, damaged folders and the TwELL authors' checkpoints."""

import json
import mmap
import re

import pytest
import torch
from models.tiny import TEXT, padded_batch, tiny_model, tiny_tokenizer
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from sparsetrain import UserError
from sparsetrain.models import load_model, patch
from sparsetrain.models.files import diagnose_weight_errors
from sparsetrain.models.load import (
    generation_config_json,
    load_architecture,
    load_model_tokenizer,
    open_stored_tensors,
)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama", "silu").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", ["llama", "opt", "gpt2"])
def test_a_stock_folder_loads_in_its_stored_or_a_chosen_dtype(family, tmp_path):
    stock = tiny_model(family).eval().bfloat16()
    ids = padded_batch()["input_ids"]
    stock.save_pretrained(tmp_path, max_shard_size="10KB")
    assert load_model(tmp_path).dtype == torch.bfloat16
    assert_close(
        load_model(str(tmp_path), dtype=torch.float32).state_dict(), stock.float().state_dict()
    )
    assert load_model(tmp_path)(ids).logits.isfinite().all()


def test_a_pruned_silu_model_is_not_taken_for_twell(folder):
    edit_json(folder / "config.json", sparsity_config={"format": "dense"})
    assert load_architecture(folder).hidden_act == "silu"


def test_a_source_that_is_not_a_model_is_refused(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "empty").mkdir()
    for source, message in [
        ("./missing", r"\./missing does not exist"),
        ("empty/missing", "empty/missing does not exist"),
        ("owner/missing", "owner/missing.*Hub"),
        ("empty", r"empty.*no config\.json"),
        ("model.safetensors", r"model\.safetensors is a file"),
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
        ({"model_type": "theirs"}, "'theirs'.*own code"),
        ({"model_type": "bert"}, "'bert'.*causal"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_size": "wide"}, r"config\.json.*hidden_size"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_unused_tensors_are_named(folder, caplog):
    edit_json(folder / "config.json", num_hidden_layers=1)
    load_model(folder)
    assert re.search(r"9 tensor.*model\.layers\.1\.", caplog.text)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("kept_share", [0.0, 0.9])
def test_a_truncated_file_is_named(folder, name, kept_share):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(len(data) * kept_share)])
    with pytest.raises(UserError, match=f"{name} is .*damaged"):
        load_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark_and_crlf(folder, encoding):
    tiny_tokenizer().save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[5, 7])
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        file = folder / name
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert load_model(folder).generation_config.eos_token_id == [5, 7]
    assert json.loads(generation_config_json(folder).decode())["eos_token_id"] == [5, 7]
    with pytest.raises(UserError, match=r"tokenizer_config\.json has a byte order mark"):
        load_model_tokenizer(folder)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_load_as_in_transformers(folder, file):
    edit_json(folder / file, do_sample=False, temperature=0.6, eos_token_id=5)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    stock = AutoModelForCausalLM.from_pretrained(folder)
    assert vars(load_model(folder).generation_config) == vars(stock.generation_config)


@pytest.mark.parametrize("read", [load_model, open_stored_tensors])
def test_a_git_lfs_pointer_is_named(folder, read):
    (folder / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\nsize 9\n"
    )
    with pytest.raises(UserError, match=r"model\.safetensors is a Git LFS pointer"):
        read(folder)


def test_a_missing_untied_head_is_an_error(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lm_head\.weight"):
        load_model(folder)


def test_a_models_own_code_is_not_run(folder):
    (folder / "theirs.py").write_text("raise SystemExit('ran')")
    tiny_tokenizer().save_pretrained(folder)
    edit_json(
        folder / "config.json",
        auto_map={"AutoModelForCausalLM": "theirs.Model", "AutoConfig": "theirs.Config"},
    )
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
        auto_map={"AutoTokenizer": ["theirs.T"] * 2},
    )
    assert type(load_model(folder)).__name__ == "LlamaForCausalLM"
    assert type(load_model_tokenizer(folder)).__name__ == "GPT2Tokenizer"


class TwellFFN(nn.Module):
    """A reference for the TwELL authors' FFN. Each weight has one row for each neuron."""

    def __init__(self, neurons, gated):
        super().__init__()
        self.gate, self.up, self.down = torch.randn(3, neurons, 16) * 0.3
        self.gated = gated

    def forward(self, x):
        up = x @ self.up.T
        hidden = (x @ self.gate.T).relu() * up if self.gated else up.relu()
        return hidden @ self.down

    def stored_tensors(self, layout):
        """Return the weights by key, as a checkpoint in this layout holds them."""
        gate = self.gate
        up = self.up
        down = self.down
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


def write_twell_checkpoint(
    folder, layout="linear", gated=True, neurons=24, model_type="llama_sparse_relu"
):
    """Write a checkpoint in the TwELL authors' format, and return a reference model for it."""
    model = tiny_model(model_type.partition("_")[0], "silu", tie_word_embeddings=True).eval()
    tensors = {"tracker.counts": torch.ones(3), "model.metrics_accumulator.l0": torch.ones(1)}
    for index, layer in enumerate(model.model.layers):
        layer.mlp = TwellFFN(neurons, gated)
        tensors |= {
            f"model.layers.{index}.mlp.{name}": value
            for name, value in layer.mlp.stored_tensors(layout).items()
        }
    tensors |= {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}
    save_file(
        {key: value.contiguous().clone() for key, value in tensors.items()},
        folder / "model.safetensors",
    )
    config = model.config.to_dict()
    del config["rope_parameters"]
    config |= {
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
def test_each_twell_layout_loads_as_the_model_that_it_describes(
    layout, gated, neurons, model_type, tmp_path, caplog
):
    reference = write_twell_checkpoint(tmp_path, layout, gated, neurons, model_type)
    ids = padded_batch()["input_ids"]
    model = load_model(tmp_path)
    assert_close(model(ids).logits, reference(ids).logits)
    assert model.config.model_type == (model_type.partition("_")[0] if gated else "arcee")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert caplog.messages
    assert all("TwELL" in message and "ReLU" in message for message in caplog.messages)


@pytest.mark.parametrize("model_type", ["llama_sparse_relu", "qwen2_sparse_relu"])
def test_a_twell_checkpoint_becomes_a_stock_one(model_type, tmp_path):
    reference = write_twell_checkpoint(tmp_path, "bare", model_type=model_type)
    ids = padded_batch()["input_ids"]
    tiny_tokenizer().save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert load_model_tokenizer(tmp_path)(TEXT).input_ids == tiny_tokenizer()(TEXT).input_ids
    model = load_model(tmp_path)
    assert len(patch(model).swapped) == 2
    model.save_pretrained(tmp_path / "stock")
    saved_config = json.loads((tmp_path / "stock/config.json").read_text())
    assert not {"auto_map", "sparsity_l1_coeff"} & saved_config.keys()
    assert_close(load_model(tmp_path / "stock")(ids).logits, reference(ids).logits)
    (tmp_path / "model.safetensors").unlink()
    config = load_architecture(tmp_path)
    assert (config.hidden_act, config.intermediate_size) == ("relu", 24)


def test_a_twell_checkpoint_that_does_not_fit_its_config_is_refused(tmp_path):
    write_twell_checkpoint(tmp_path, "capitals", gated=False)
    edit_json(tmp_path / "config.json", sparsity_gated_mlp=True)
    with pytest.raises(UserError, match=r"lacks 2 tensor.*gate_proj"):
        load_model(tmp_path)
    edit_json(tmp_path / "config.json", sparsity_new_intermediate_size=None)
    with pytest.raises(UserError, match=r"has shape \(16, 24\), not \(16, 40\)"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytes(2**60),
        lambda: mmap.mmap(-1, 2**60),
    ],
    ids=["torch", "python", "mmap"],
)
def test_running_out_of_memory_is_not_blamed_on_the_files(exhaust, tmp_path):
    with pytest.raises(UserError, match=r"^Out of memory"), diagnose_weight_errors(tmp_path):
        exhaust()
