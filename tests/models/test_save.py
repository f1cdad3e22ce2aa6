"""What `save_model` writes, as stock `transformers` reads it."""

import json
import resource
import signal

import pytest
from models.tiny import TEXT, padded, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparsetrain import UserError
from sparsetrain.models import patch
from sparsetrain.models.activation import name_activation
from sparsetrain.models.load import load_model_tokenizer
from sparsetrain.models.save import check_destination, save_model


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "arcee", "opt"])
def test_stock_transformers_gives_the_same_logits_and_ids(family, tmp_path, caplog):
    model, tokenizer, out = (
        tiny_model(family, tie_word_embeddings=True).eval(),
        tiny_tokenizer(),
        tmp_path / "a/b",
    )
    patch(model)
    save_model(model, tokenizer, out)
    ids = padded()["input_ids"]
    assert_close(AutoModelForCausalLM.from_pretrained(out)(ids).logits, model(ids).logits)
    for loaded in (AutoTokenizer.from_pretrained(out), load_model_tokenizer(out)):
        assert loaded(TEXT).input_ids == tokenizer(TEXT).input_ids
    assert json.loads((out / "config.json").read_text())["architectures"] == [type(model).__name__]
    assert (out / "generation_config.json").is_file()
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert bool(list(out.glob("*.py"))) == (family == "qwen2")
    assert not caplog.messages


def test_the_qwen2_remedy_is_not_passed_on(tmp_path):
    save_model(tiny_model("qwen2"), tiny_tokenizer(), tmp_path / "qwen2")
    save_model(tiny_model(), load_model_tokenizer(tmp_path / "qwen2"), tmp_path / "llama")
    assert "auto_map" not in (tmp_path / "llama/tokenizer_config.json").read_text()


def test_a_tokenizer_that_cannot_be_kept_is_warned_of(tmp_path, monkeypatch, caplog):
    from transformers import Qwen2Tokenizer

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", Qwen2Tokenizer.from_pretrained)
    save_model(tiny_model(), tiny_tokenizer(), tmp_path / "out")
    assert "PreTrainedTokenizerFast.from_pretrained" in caplog.text
    assert (
        load_model_tokenizer(tmp_path / "out")(TEXT).input_ids == tiny_tokenizer()(TEXT).input_ids
    )


def test_destinations(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "empty").mkdir()
    for out, message in [
        (tmp_path, "exists"),
        (tmp_path / "file", "exists"),
        (tmp_path / "file/x", "Cannot create"),
    ]:
        with pytest.raises(UserError, match=message):
            check_destination(out)
    with monkeypatch.context() as inside, pytest.raises(UserError, match="working folder"):
        inside.chdir(tmp_path / "empty")
        check_destination(tmp_path / "empty")
    save_model(tiny_model(), tiny_tokenizer(), tmp_path / "empty")
    assert (tmp_path / "empty/model.safetensors").is_file()


def test_a_model_between_activations_is_refused(tmp_path):
    model = tiny_model()
    name_activation(model.config, 0.5)
    with pytest.raises(UserError, match="between SiLU and ReLU"):
        save_model(model, tiny_tokenizer(), tmp_path / "out")


def test_a_full_disk_leaves_nothing(tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*File too large"):
            save_model(model, tokenizer, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())
