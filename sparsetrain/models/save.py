"""Save a model and its tokenizer as a folder that stock `transformers` can load."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic, require_writable, sole_writer, user_path
from sparsetrain.models.activation import check_activation_not_blended
from sparsetrain.models.files import as_user_error
from sparsetrain.models.load import GENERIC_TOKENIZERS
from sparsetrain.models.side_files import SideFiles

# Tokenizers that normalize or split text differently give different results on this text.
_SAMPLE_TEXT = " It'S 12345.678,\r\n\n\tdon't  f(x)=[cafe\u0301]; ﬁ 日本語 🙂\n"

# Beside some configs, such as Qwen2's, AutoTokenizer imposes that family's way of splitting text
# unless the tokenizer has an `auto_map`. With one, it uses the class that `tokenizer_class` names.
# Only a caller who passes trust_remote_code=True gets the mapped class, which therefore must exist.
_PLAIN_TOKENIZER_MAP = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
_PLAIN_TOKENIZER_SOURCE = '''from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    """Follows tokenizer.json. Loading this folder does not need trust_remote_code, or this file."""
'''

log = logging.getLogger(__name__)


def check_destination(out: Path) -> None:
    """Raise `UserError` if a model cannot be saved as the folder `out`.

    Call it before any long computation whose result goes there.
    """
    path = user_path(out).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{out} already exists, and is not an empty folder. Name a new one.")
    # The model is written to a temporary folder, which is then renamed to `out`.
    if os.path.ismount(path) or path == Path.cwd():
        raise UserError(
            f"{out} is a mount point or the working folder, and cannot be replaced. "
            "Name a folder inside it."
        )
    require_writable(path.parent, out)


def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    out: Path,
    *,
    side_files: SideFiles | None = None,
    save_pretrained: Callable[[Path], None] | None = None,
) -> None:
    """Write the weights, config, generation config and tokenizer to `out`, atomically.

    `side_files` are copied too. `save_pretrained` takes the place of the model's own method.
    """
    check_destination(out)
    check_activation_not_blended(model.config.to_dict(), "The model")
    path = user_path(out).resolve()
    with as_user_error(f"Cannot write {out}"), sole_writer(path), atomic(path) as folder:
        (save_pretrained or model.save_pretrained)(folder)
        save_tokenizer_and_side_files(tokenizer, side_files or {}, folder, out)
        # safetensors makes its files readable by their owner only.
        for file in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", file)


def save_tokenizer_and_side_files(
    tokenizer: PreTrainedTokenizerFast | None, side_files: SideFiles, folder: Path, out: Path
) -> None:
    """Copy `side_files` into `folder`, and then `save_tokenizer` unless they hold it already."""
    for name, path in side_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    if tokenizer is None:
        return
    if "tokenizer.json" in side_files:
        with contextlib.suppress(UserError), as_user_error("Cannot load the copied tokenizer"):
            copied = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if _tokenize_sample(copied) == _tokenize_sample(tokenizer):
                return
    save_tokenizer(tokenizer, folder, out)


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, folder: Path, out: Path) -> None:
    """Save a tokenizer so that stock `AutoTokenizer` gives the same ids, or warn that it will not.

    Args:
        tokenizer: The tokenizer that the model was trained with.
        folder: The folder to write to. It must already hold the model's config, which affects the
            class that `AutoTokenizer` chooses.
        out: The name that the folder will have in the end, for the warning.
    """
    tokenizer.save_pretrained(folder)
    config_path = folder / "tokenizer_config.json"
    saved_config = json.loads(config_path.read_bytes())
    # The tokenizer may come from a folder that needed the `auto_map`, while this one may not.
    saved_config.pop("auto_map", None)
    generic_config = saved_config | {"tokenizer_class": GENERIC_TOKENIZERS[0]}
    if saved_config.get("tokenizer_class") in (*GENERIC_TOKENIZERS, "PlainTokenizer"):
        saved_config = generic_config
    mapped_config = generic_config | {"auto_map": _PLAIN_TOKENIZER_MAP}

    # Try the smallest change first.
    for config in (saved_config, generic_config, mapped_config):
        _write_tokenizer_config(config_path, config)
        reloaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if _tokenize_sample(reloaded) == _tokenize_sample(tokenizer):
            if config is mapped_config:
                source_path = folder / "tokenization_plain.py"
                source_path.write_text(_PLAIN_TOKENIZER_SOURCE, encoding="utf-8")
            return

    _write_tokenizer_config(config_path, generic_config)
    log.warning(
        "Warning: for this model, AutoTokenizer splits text differently from the tokenizer that it "
        "was trained with. Load the tokenizer with PreTrainedTokenizerFast.from_pretrained(%r).",
        str(out),
    )


def _write_tokenizer_config(path: Path, config: dict[str, Any]) -> None:
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _tokenize_sample(tokenizer: Any) -> object:
    """Return the sample text's words and ids, and the vocabulary size, to compare tokenizers by.

    The ids alone could agree by chance, because a small vocabulary has few merges across the places
    where two tokenizers split words differently.
    """
    backend = tokenizer.backend_tokenizer
    text = backend.normalizer.normalize_str(_SAMPLE_TEXT) if backend.normalizer else _SAMPLE_TEXT
    words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else text
    return words, tokenizer(_SAMPLE_TEXT)["input_ids"], len(tokenizer)
