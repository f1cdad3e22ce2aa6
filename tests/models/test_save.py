"""Tests that stock `transformers` can read what `save_model` writes."""

import json
import resource
import signal

import pytest
from models.tiny import TEXT, padded_batch, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from sparsetrain import UserError
from sparsetrain.models import patch
from sparsetrain.models.activation import name_activation
from sparsetrain.models.load import load_model_tokenizer
from sparsetrain.models.save import check_destination, save_model


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "arcee", "opt"])
def test_stock_transformers_gives_the_same_logits_and_ids(family, tmp_path, caplog):
    model = tiny_model(family, tie_word_embeddings=True).eval()
    tokenizer = tiny_tokenizer()
    out = tmp_path / "a/b"
    patch(model)
    save_model(model, tokenizer, out)
    ids = padded_batch()["input_ids"]
    assert_close(AutoModelForCausalLM.from_pretrained(out)(ids).logits, model(ids).logits)
    for loaded in (AutoTokenizer.from_pretrained(out), load_model_tokenizer(out)):
        assert loaded(TEXT).input_ids == tokenizer(TEXT).input_ids
    assert json.loads((out / "config.json").read_text())["architectures"] == [type(model).__name__]
    assert (out / "generation_config.json").is_file()
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    has_python_file = any(out.glob("*.py"))
    assert has_python_file == (family == "qwen2")
    assert not caplog.messages


def test_qwen2s_auto_map_is_not_saved_with_another_family(tmp_path):
    save_model(tiny_model("qwen2"), tiny_tokenizer(), tmp_path / "qwen2")
    save_model(tiny_model(), load_model_tokenizer(tmp_path / "qwen2"), tmp_path / "llama")
    assert "auto_map" not in (tmp_path / "llama/tokenizer_config.json").read_text()


def test_a_warning_if_auto_tokenizer_would_split_differently(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", Qwen2Tokenizer.from_pretrained)
    save_model(tiny_model(), tiny_tokenizer(), tmp_path / "out")
    assert "PreTrainedTokenizerFast.from_pretrained" in caplog.text
    reloaded = load_model_tokenizer(tmp_path / "out")
    assert reloaded(TEXT).input_ids == tiny_tokenizer()(TEXT).input_ids


def test_the_destination_must_be_new_or_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "empty").mkdir()
    for out, message in [
        (tmp_path, "exists"),
        (tmp_path / "file", "exists"),
        (tmp_path / "file/x", "create.*file/x"),
    ]:
        with pytest.raises(UserError, match=message):
            check_destination(out)
    with monkeypatch.context() as patch_cwd, pytest.raises(UserError, match="working folder"):
        patch_cwd.chdir(tmp_path / "empty")
        check_destination(tmp_path / "empty")
    save_model(tiny_model(), tiny_tokenizer(), tmp_path / "empty")
    assert (tmp_path / "empty/model.safetensors").is_file()


def test_a_model_between_activations_is_refused(tmp_path):
    model = tiny_model()
    name_activation(model.config, 0.5)
    with pytest.raises(UserError, match=r"SiLU.*ReLU.*relu_steps"):
        save_model(model, tiny_tokenizer(), tmp_path / "out")


def test_a_full_disk_leaves_nothing(tmp_path):
    model = tiny_model()
    tokenizer = tiny_tokenizer()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    # A limit on the size of files stands in for a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"/out.*File too large"):
            save_model(model, tokenizer, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())
