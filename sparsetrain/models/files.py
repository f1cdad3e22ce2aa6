"""Find and read the files of a model, and turn failures into messages that name the faulty file.

A model's `source` is a local folder or the name of a model on the Hugging Face Hub.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open

from sparsetrain.common.console import console
from sparsetrain.common.devices import is_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.json_files import Pairs, read_json
from sparsetrain.common.run_files import MARKER, is_run_or_checkpoint
from sparsetrain.common.text import check_not_lfs_pointer
from sparsetrain.compat import transformers_internals

_HUB_NAME = re.compile(r"((?P<owner>\w[\w.-]*)/)?\w[\w.-]*")
_MAX_JSON_CHARACTERS = 2**28
_WEIGHT_INDEX = "model.safetensors.index.json"


def resolve_source(source: str | Path) -> str:
    """Return the model's folder or Hub name, in the form that `from_pretrained` takes.

    A folder on disk takes precedence over a Hub model of the same name, and a mistyped path is
    never sent to the Hub.
    """
    path = user_path(source)
    has_config = (path / "config.json").is_file()
    if is_run_or_checkpoint(path) and not has_config:
        raise UserError(
            f"{source} belongs to a training run. "
            "Make a model folder from it with `sparsetrain export`."
        )
    if path.is_file():
        raise UserError(f"{source} is a file. Name the model's folder, which holds config.json.")
    if path.is_dir():
        if not has_config:
            subfolder = _find_model_subfolder(path)
            advice = f" Did you mean {subfolder}?" if subfolder else ""
            raise UserError(f"{source} is not a model folder: it has no config.json.{advice}")
        return str(path)

    # "models/typo" has the form of a Hub name, but it is a path if the folder "models" exists.
    hub_name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not hub_name or (hub_name["owner"] and Path(hub_name["owner"]).exists()):
        raise UserError(f"No model found: {source} does not exist.")
    return hub_name[0]


def _find_model_subfolder(folder: Path) -> Path | None:
    """Return the first visible subfolder of `folder` that holds a model or a run."""
    files = [*folder.glob("[!.]*/config.json"), *folder.glob(f"[!.]*/{MARKER}")]
    return min((file.parent for file in files), default=None)


def find_model_file(source: str | Path, file_name: str) -> str | None:
    """Return the local path of one of a model's files, and download it first if necessary.

    The result is None if the model has no such file, or if the Hub cannot be reached.
    """
    return transformers_internals.optional_cached_file(resolve_source(source), file_name)


def find_weight_files(source: str | Path) -> list[str]:
    """Return the local paths of a model's safetensors files, and download them if necessary.

    The list is empty if the model has none.
    """
    index_path = find_model_file(source, _WEIGHT_INDEX)
    if not index_path:
        single_path = find_model_file(source, "model.safetensors")
        return [single_path] if single_path else []
    paths = []
    for shard_name in sorted(set(read_json_object(index_path)["weight_map"].values())):
        path = find_model_file(source, shard_name)
        if not path:
            raise FileNotFoundError(f"{shard_name} is missing")
        paths.append(path)
    return paths


def read_json_object(path: str | Path) -> dict[str, Any]:
    """Return the JSON object in one of a model's files, such as config.json."""
    contents = read_json(Path(path), _MAX_JSON_CHARACTERS, _decode_object)
    if not isinstance(contents, dict):
        raise UserError(f"{path} is damaged: it holds no JSON object.")
    return contents


def _decode_object(pairs: Pairs) -> Any:
    """Return a JSON object as a dict, or as a float if it is `transformers`' code for one.

    `transformers` writes infinity as {"__float__": "Infinity"}.
    """
    if len(pairs) == 1:
        key, value = pairs[0]
        if key == "__float__":
            return float(value)
    return dict(pairs)


@contextlib.contextmanager
def as_user_error(failure: str) -> Iterator[None]:
    """Turn any exception in the `with` block into a one-line `UserError`.

    Inside the block, `transformers` logs only errors, so that its own report of the problem does
    not precede the message. It draws progress bars only on a terminal.

    Args:
        failure: The start of the message. The first paragraph of the exception's text follows it.
    """
    verbosity = transformers.logging.get_verbosity()
    hide_progress = transformers.logging.is_progress_bar_enabled() and not console.is_terminal
    transformers.logging.set_verbosity_error()
    if hide_progress:
        transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        # The Hub client, the config classes, the JSON reader and the Rust libraries share no
        # narrower base class.
        first_paragraph = str(error).partition("\n\n")[0]
        reason = " ".join(first_paragraph.split()).rstrip(".") or type(error).__name__
        if is_out_of_memory(error):  # `failure` may blame a file.
            raise UserError(f"Out of memory: {reason}.") from error
        raise UserError(f"{failure}: {reason}.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if hide_progress:
            transformers.logging.enable_progress_bar()


@contextlib.contextmanager
def diagnose_files(folder: str | Path, patterns: tuple[str, ...]) -> Iterator[None]:
    """If the `with` block raises `UserError`, look for a damaged file and report that instead.

    Libraries rarely say which file they failed to parse. If no file is damaged, the original error
    is raised.

    Args:
        folder: The folder that the block reads.
        patterns: Glob patterns for the JSON and safetensors files to check, in order.
    """
    try:
        yield
    except UserError:
        for pattern in patterns:
            for path in sorted(Path(folder).glob(pattern)):
                if path.is_file():
                    _check_file(path)
        raise


@contextlib.contextmanager
def diagnose_weight_errors(source: str | Path) -> Iterator[None]:
    """Turn a failure to read a model's weights into a `UserError` that names any damaged file."""
    with (
        diagnose_files(user_path(source), (_WEIGHT_INDEX, "model*.safetensors")),
        as_user_error(f"Cannot load the weights of {source}, which may be missing or damaged"),
    ):
        yield


def _check_file(path: Path) -> None:
    """Raise `UserError` if `transformers` could not read this JSON or safetensors file."""
    with path.open("rb") as stream:
        first_bytes = stream.read(64)
    if path.suffix == ".json":
        read_json_object(path)
        # The file is valid for our reader, which also accepts a byte order mark.
        if not first_bytes.lstrip().startswith(b"{"):
            raise UserError(
                f"{path} has a byte order mark, which transformers cannot read. "
                "Save it as plain UTF-8."
            )
        return
    check_not_lfs_pointer(first_bytes.decode("latin-1"), path)
    try:
        with safe_open(path, "pt"):
            pass
    except SafetensorError as error:
        raise UserError(
            f"{path} is damaged, truncated or not a safetensors file ({error})."
        ) from error
