"""Write a folder that stock `transformers` loads without us."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic, require_writable, user_path
from sparsetrain.models.activation import refuse_changing
from sparsetrain.models.failures import explaining
from sparsetrain.models.tokenizer import GENERIC_TOKENIZERS

_PROBE = " It'S 12345.678,\r\n\n\tdon't  f(x)=[cafe\u0301]; ﬁ 日本語 🙂\n"

# Beside some configs, such as Qwen2's, AutoTokenizer imposes that family's way of splitting text unless the
# tokenizer has an `auto_map`. It then takes the class that the tokenizer names. Only a caller who passes
# trust_remote_code=True gets the mapped one, which therefore has to exist.
_ALIAS_MAP = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
_ALIAS_SOURCE = '''from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    """Follows tokenizer.json. Loading this folder does not need trust_remote_code, or this file."""
'''

log = logging.getLogger(__name__)


def check_destination(out: Path) -> None:
    """Refuse what `save_model` could not become. Call it before the long work."""
    path = user_path(out).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{out} already exists, and is not an empty folder. Name a new one.")
    if os.path.ismount(path) or path == Path.cwd():
        raise UserError(
            f"{out} is a mount point or the working folder, and cannot be replaced. Name one inside it."
        )
    require_writable(path.parent, out)


def _behaviour(tokenizer: Any) -> object:
    """Ids alone could agree by chance: a small vocabulary has few merges across the places where splits differ."""
    backend = tokenizer.backend_tokenizer
    text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
    words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else text
    return words, tokenizer(_PROBE)["input_ids"], len(tokenizer)


def _save_tokenizer(tokenizer: PreTrainedTokenizerFast, folder: Path) -> bool:
    """Make the least change after which stock `AutoTokenizer` gives the same ids. Returns whether it does."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    saved = {
        key: value for key, value in json.loads(file.read_bytes()).items() if key != "auto_map"
    }
    generic = saved | {"tokenizer_class": GENERIC_TOKENIZERS[0]}
    plain = (
        generic
        if saved.get("tokenizer_class") in (*GENERIC_TOKENIZERS, "PlainTokenizer")
        else saved
    )
    for values in (plain, generic, generic | {"auto_map": _ALIAS_MAP}):
        file.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
        if _behaviour(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)) == _behaviour(
            tokenizer
        ):
            if "auto_map" in values:
                (folder / "tokenization_plain.py").write_text(_ALIAS_SOURCE, encoding="utf-8")
            return True
    file.write_text(json.dumps(generic, indent=2) + "\n", encoding="utf-8")
    return False


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, folder: Path, out: Path) -> None:
    """Into a `folder` that holds the model's config, and is to become `out`."""
    if not _save_tokenizer(tokenizer, folder):
        log.warning(
            "Warning: beside this model, AutoTokenizer splits text otherwise than the model was trained on. "
            "Load the tokenizer with PreTrainedTokenizerFast.from_pretrained(%r).",
            str(out),
        )


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, out: Path) -> None:
    """Write weights, config, generation config and tokenizer: all of them, or nothing."""
    check_destination(out)
    refuse_changing(model.config.to_dict(), "The model")
    with explaining(f"Cannot write {out}"), atomic(user_path(out).resolve()) as folder:
        model.save_pretrained(folder)
        save_tokenizer(tokenizer, folder, out)
        for file in folder.glob("*.safetensors"):  # written for their owner alone
            shutil.copymode(folder / "config.json", file)
