"""The single files of a model: where they lie, and what its JSON holds."""

import re
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.json_files import Pairs, read_json
from sparsetrain.common.run_files import MARKER, is_run_or_checkpoint

_HUB_NAME = re.compile(r"((?P<owner>\w[\w.-]*)/)?\w[\w.-]*")
_MAX_CHARACTERS = 2**28


def _with_special_floats(pairs: Pairs) -> Any:
    """As `transformers` writes infinity."""
    return float(pairs[0][1]) if len(pairs) == 1 and pairs[0][0] == "__float__" else dict(pairs)


def read_object(path: str | Path) -> dict[str, Any]:
    if not isinstance(values := read_json(Path(path), _MAX_CHARACTERS, _with_special_floats), dict):
        raise UserError(f"{path} is damaged: it holds no JSON object.")
    return values


def locate(source: str | Path) -> str:
    """What exists on disk wins over a model of that name, and a mistyped path never goes to the Hub."""
    path = user_path(source)
    if is_run_or_checkpoint(path) and not (path / "config.json").is_file():
        raise UserError(
            f"{source} is a training run's. Make a model's folder of it with `sparsetrain export`."
        )
    if path.is_file():
        raise UserError(f"{source} is a file. Name the model's folder, which holds config.json.")
    if path.is_dir():
        if not (path / "config.json").is_file():
            inside = min(
                (
                    file.parent
                    for name in ("config.json", MARKER)
                    for file in path.glob(f"[!.]*/{name}")
                ),
                default=None,
            )
            advice = f" Did you mean {inside}?" if inside else ""
            raise UserError(f"{source} is no model folder: it has no config.json.{advice}")
        return str(path)
    found = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not found or (found["owner"] and Path(found["owner"]).exists()):
        raise UserError(f"No model found: {source} does not exist.")
    return found[0]


def model_file(source: str | Path, file: str) -> str | None:
    """Where one of a model's files lies on this machine, fetched if need be. None if there is none to be had."""
    return cached_file(
        locate(source),
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def weight_files(source: str | Path) -> list[str]:
    """Where a model's safetensors files lie on this machine, fetched if need be. Empty if it has none."""
    if not (index := model_file(source, "model.safetensors.index.json")):
        return [single] if (single := model_file(source, "model.safetensors")) else []
    paths = []
    for file in sorted(set(read_object(index)["weight_map"].values())):
        if not (path := model_file(source, file)):
            raise FileNotFoundError(f"{file} is missing")
        paths.append(path)
    return paths
