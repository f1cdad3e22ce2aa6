"""Find a model's side files: its tokenizer, processor, chat templates, licence and model card.

A command that rewrites a model copies these. They are all the files beside config.json, except for
weights, which would be stale, and for the files that describe those.
"""

import fnmatch
import logging
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub

from sparsetrain.common.errors import first_line
from sparsetrain.models.files import find_model_file, resolve_source

SideFiles = Mapping[str, Path]
"""Where each file lies, by its name within a model's folder."""

_TEMPLATE_FOLDER = "additional_chat_templates"
_WEIGHT_SUFFIXES = "safetensors bin pt pth ckpt gguf ggml onnx onnx_data h5 msgpack ot tflite nemo"
_NOT_COPIED = (
    ".*",
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "params.json",  # It would make vLLM look for weights in Mistral's own format.
    "*.index.json",
    *(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()),
)
_TOKENIZER_FILES = (
    "token*",
    "*.model",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
)
_MAX_BYTES = 2**28

log = logging.getLogger(__name__)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def find_side_files(source: str | Path, *, with_tokenizer: bool = True) -> SideFiles:
    """Return the side files of a folder or a Hub model. Those on the Hub are downloaded first."""
    folder = _local_folder(resolve_source(source))
    left_out = _NOT_COPIED if with_tokenizer else _NOT_COPIED + _TOKENIZER_FILES
    files = {}
    for path in sorted([*folder.iterdir(), *folder.glob(f"{_TEMPLATE_FOLDER}/*")]):
        if not path.is_file() or _matches(path.name, left_out):
            continue
        if path.stat().st_size > _MAX_BYTES:
            log.warning("Warning: %s is not copied, since it is over 256 MiB.", path)
            continue
        path.open("rb").close()  # An unreadable file must stop a job at its start.
        files[path.relative_to(folder).as_posix()] = path
    return files


def _local_folder(name: str) -> Path:
    """Return the model's folder, which for a Hub model lies in the cache."""
    if Path(name).is_dir():
        return Path(name)
    try:
        for entry in huggingface_hub.model_info(name, files_metadata=True).siblings or []:
            folder, _, file_name = entry.rfilename.rpartition("/")
            is_wanted = folder in ("", _TEMPLATE_FOLDER) and not _matches(file_name, _NOT_COPIED)
            if is_wanted and (entry.size or 0) <= _MAX_BYTES:
                huggingface_hub.hf_hub_download(name, entry.rfilename)
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        log.warning(
            "Warning: only those files of %s that are in the cache are copied. The Hub gave: %s",
            name,
            first_line(error),
        )
    return Path(find_model_file(name, "config.json") or name).parent
