"""Presets, YAML files and overrides, merged onto the typed schema."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sparsetrain.common import run_files
from sparsetrain.common.dtype_names import short_dtype
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.common.files import user_path
from sparsetrain.common.text import read_small_text
from sparsetrain.config.plain_yaml import parse_yaml
from sparsetrain.config.schema import Config

_MAX_CHARACTERS, _MAX_FILES, _MAX_INTERPOLATIONS = 2**20, 32, 32
_LISTS = ("data.weights", "optim.betas", "wandb.tags")
_KEYS_OF_FLAGS = {
    "data": "data.path",
    "out": "run.dir",
    "device": "train.accelerator",
    "dtype": "train.precision",
}


def flatten(config: Config) -> dict[str, Any]:
    """Return {"section.key": value}."""
    sections = dataclasses.asdict(config)
    return {
        f"{section}.{key}": value
        for section, values in sections.items()
        for key, value in values.items()
    }


_KEYS = tuple(flatten(Config()))
_INTEGERS = {
    f"{section.name}.{key.name}"
    for section in dataclasses.fields(Config)
    for key in dataclasses.fields(section.type)  # type: ignore[arg-type]
    if key.type in (int, int | None)
}


def presets() -> dict[str, Path]:
    folder = Path(str(resources.files("sparsetrain.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _locate(name: str, beside: Path) -> Path:
    path = beside / user_path(name)
    if path.is_file():
        return path
    if name.lower() in presets():
        return presets()[name.lower()]
    if (path / run_files.MARKER).is_file():
        raise UserError(
            f"{name} is a run, not a config. Its config is {Path(name, run_files.CONFIG)}."
        )
    raise UserError(f"{name} is neither a file nor a preset. {suggest(name, presets())}")


def _leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and name not in _KEYS:
            yield from _leaves(value, f"{name}.")
        elif value is not None or not any(
            known.startswith(f"{name}.") for known in _KEYS
        ):  # else an empty section
            yield name, value


def _file_values(path: Path, children: tuple[Path, ...] = ()) -> Iterator[tuple[str, Any, str]]:
    """Yield (key, value, origin), those of the file that this one extends first."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself.")
    if len(children) == _MAX_FILES:
        raise UserError(
            f"{children[0]} starts a chain of extends longer than the limit of {_MAX_FILES} files."
        )
    tree = parse_yaml(read_small_text(path, _MAX_CHARACTERS), str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as 'train:', each with its keys.")
    if (parent := tree.pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise UserError(f"{path}: extends takes one preset or file.")
        yield from _file_values(_locate(parent, path.parent), (*children, path.resolve()))
    yield from ((key, value, f"{path}: ") for key, value in _leaves(tree))


def refuse_flags(arguments: Sequence[str]) -> None:
    """Answer what is written like another command's flag with the key that it stands for."""
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("-")):
        name = flag.lstrip("-").replace("-", "_")
        keys = [key for key in _KEYS if f".{key}".endswith(f".{_KEYS_OF_FLAGS.get(name, name)}")]
        hint = (
            " or ".join(f"{key}=VALUE" for key in keys)
            or "key=value, as in train.steps=100. See --help"
        )
        raise UserError(f"There is no option {flag} here. Write {hint}.")


def _override(text: str) -> tuple[str, Any, str]:
    """A value means what was typed, but for `null`, and brackets where a list may stand."""
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"An override is written key=value, as in train.steps=100, not {text!r}.")
    if key in (*_LISTS, "data.path") and value.startswith("[") and value.endswith("]"):
        return key, parse_yaml(value, key), ""
    return key, None if value == "null" else value, ""


def _apply(config: DictConfig, key: str, value: Any, origin: str) -> None:
    element = re.fullmatch(r"(.+)\.\d+", key)
    if key not in _KEYS and not (element and element[1] in (*_LISTS, "data.path")):
        elsewhere = [
            known
            for known in _KEYS
            if known.endswith("." + key.rpartition(".")[2]) or known.startswith(key + ".")
        ]
        hint = (
            f"Did you mean {' or '.join(elsewhere)}?"
            if elsewhere
            else suggest(key, (*_KEYS, "extends"))
        )
        raise UserError(f"{origin}There is no key {key}. {hint}")
    if any(
        str(item).count("${") > _MAX_INTERPOLATIONS
        for item in (value if isinstance(value, list) else [value])
    ):
        raise UserError(
            f"{origin}{key} has more than the limit of {_MAX_INTERPOLATIONS} interpolations in one value."
        )
    if key in _LISTS and isinstance(value, str) and "${" not in value:
        value = value.split(",")
    if (
        isinstance(value, str)
        and key in _INTEGERS
        and re.fullmatch(r"\d{1,9}(\.\d+)?e\+?\d{1,2}", value)
    ):
        value = int(number) if (number := float(value)).is_integer() else value  # 1e6 steps
    if key == "data.path":
        config.data.path = None  # it may change between one name and a list
    try:
        if element and not OmegaConf.is_list(OmegaConf.select(config, element[1])):
            raise UserError(f"{origin}Cannot set {key}: {element[1]} is not a list yet.")
        OmegaConf.update(config, key, value, merge=False)
    except (OmegaConfBaseException, IndexError) as error:
        raise UserError(
            f"{origin}Cannot set {key} to {value!r}: {str(error).splitlines()[0]}."
        ) from error


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`source` is a preset's name or a YAML file. Raises `UserError` for anything out of place."""
    config = OmegaConf.structured(Config)
    for key, value, origin in [
        *_file_values(_locate(str(source), Path())),
        *map(_override, overrides),
    ]:
        _apply(config, key, value, origin)
    try:
        loaded = OmegaConf.to_object(config)
    except OmegaConfBaseException as error:
        raise UserError(
            f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}."
        ) from error
    assert isinstance(loaded, Config)
    settings = loaded.train  # these two also take the words of --device and --dtype
    settings.accelerator = "gpu" if settings.accelerator == "cuda" else settings.accelerator
    settings.precision = short_dtype(settings.precision)
    loaded.check()
    return loaded


def to_yaml(config: Config) -> str:
    """The resolved config, as a file that `load_config` reads back to the same values."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escaped(item) for item in value]
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escaped(dataclasses.asdict(config)))
