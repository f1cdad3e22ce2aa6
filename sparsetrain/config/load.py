"""Load a training config from a preset or a YAML file, and apply `key=value` overrides to it.

The files and the overrides are first turned into one list of assignments to dotted keys, such as
`optim.lr`: those of an extended file, then those of the file that extends it, then the overrides.
OmegaConf applies each to the schema's defaults, converts the value from text to the key's type, and
at the end resolves interpolations such as `${model.ffn}`.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sparsetrain.common import run_files
from sparsetrain.common.dtype_names import short_dtype
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.common.files import user_path
from sparsetrain.common.text import is_text, read_small_text
from sparsetrain.config.plain_yaml import parse_yaml
from sparsetrain.config.schema import Config

_MAX_CHARACTERS = 2**20  # in one file
_MAX_FILES = 32  # in one chain of `extends`
_MAX_INTERPOLATIONS = 32  # in one value
# The last name in an interpolation, such as `dir` in `${run.dir}` and `0` in `${wandb.tags[0]}`.
_INTERPOLATED_NAME = re.compile(r"\$\{[^${},]*?(\w+)[\]'\" ]*[},]")

# The keys that always hold a list. Their value may also be written as text, such as `3,1`.
_LIST_KEYS = ("data.weights", "optim.betas", "run.keep_steps", "wandb.tags")
# data.path holds one name or a list. A name may contain commas, so only brackets make it a list.
_KEYS_THAT_TAKE_LISTS = (*_LIST_KEYS, "data.path")
# The key that does the job of another command's flag, where their names differ.
_KEY_BY_FLAG = {
    "data": "data.path",
    "out": "run.dir",
    "device": "train.accelerator",
    "dtype": "train.precision",
}
_SCIENTIFIC_NOTATION = re.compile(r"\d{1,9}(\.\d+)?e\+?\d{1,2}")


def flatten(config: Config) -> dict[str, Any]:
    """Return a config's values by dotted key, as in `{"optim.lr": 0.001}`."""
    return {
        f"{section}.{key}": value
        for section, values in dataclasses.asdict(config).items()
        for key, value in values.items()
    }


_KEYS = tuple(flatten(Config()))
_INTEGER_KEYS = {
    f"{section.name}.{key.name}"
    for section in dataclasses.fields(Config)
    for key in dataclasses.fields(section.type)  # type: ignore[arg-type]
    if key.type in (int, int | None)
}


class _Assignment(NamedTuple):
    """A value for one dotted key, with the file that holds it, or None for an override."""

    key: str
    value: Any
    file: Path | None = None

    def error(self, message: str) -> UserError:
        return UserError(message if self.file is None else f"{self.file}: {message}")


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Return a resolved and validated config, or raise a `UserError` that names what is wrong.

    Args:
        source: The name of a preset, or the path of a YAML file.
        overrides: Assignments written as `key=value`, which are applied last.
    """
    assignments = list(_read_assignments(_find_config(str(source), Path())))
    assignments += [_parse_override(override) for override in overrides]
    merged = OmegaConf.structured(Config)
    for assignment in assignments:
        _apply(merged, assignment)
    _check_expansion(merged)
    try:
        config = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"Cannot resolve {error.full_key}: {reason}.") from error
    assert isinstance(config, Config)

    # These two keys also accept the spellings of other commands' --device and --dtype.
    if config.train.accelerator == "cuda":
        config.train.accelerator = "gpu"
    config.train.precision = short_dtype(config.train.precision)
    for key, value in flatten(config).items():
        if not all(is_text(str(item)) for item in (value if isinstance(value, list) else [value])):
            raise UserError(
                f"{key} is {value!r}, which is not UTF-8 and so cannot be saved with the run. "
                "Rename that file, or name it by a glob."
            )
    config.check()
    return config


def _check_expansion(config: DictConfig) -> None:
    """Refuse interpolations that would multiply into a huge value, before OmegaConf builds it."""
    texts_by_name = collections.defaultdict(list)
    tree: Any = OmegaConf.to_container(config)
    for key, value in _dotted_items(tree):
        texts_by_name[key.rpartition(".")[2]].append((key, str(value)))
        for index, item in enumerate(value if isinstance(value, list) else []):
            texts_by_name[str(index)].append((key, str(item)))
    lengths: dict[str, int] = {}

    def length(name: str) -> int:
        """Return the most characters that a value of this name can expand to."""
        if name not in lengths:
            lengths[name] = 0  # This ends a cycle, which OmegaConf reports.
            for key, text in texts_by_name.get(name, []):
                total = len(text) + sum(map(length, _INTERPOLATED_NAME.findall(text)))
                if total > _MAX_CHARACTERS and "${" in text:
                    raise UserError(
                        f"The interpolations in {key} expand beyond the limit of "
                        f"{_MAX_CHARACTERS:,} characters."
                    )
                lengths[name] = max(lengths[name], total)
        return lengths[name]

    try:
        for name in texts_by_name:
            length(name)
    except RecursionError as error:
        raise UserError("The config's interpolations form too long a chain.") from error


def to_yaml(config: Config) -> str:
    """Return a resolved config as YAML that `load_config` reads back to the same values."""
    return OmegaConf.to_yaml(_escape_interpolations(dataclasses.asdict(config)))


def _escape_interpolations(value: Any) -> Any:
    """Escape each `${` in the strings of `value`, and double any backslashes in front of it."""
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


# Presets and files


def presets() -> dict[str, Path]:
    """Return the file of each preset, by name."""
    folder = Path(str(resources.files("sparsetrain.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find_config(name: str, base: Path) -> Path:
    """Return the file `name`, relative to the folder `base`, or else the preset of that name."""
    path = base / user_path(name)
    if path.is_file():
        return path
    if name.lower() in presets():
        return presets()[name.lower()]
    if (path / run_files.MARKER).is_file():
        raise UserError(
            f"{name} is a run, not a config. Its config is {Path(name, run_files.CONFIG)}."
        )
    raise UserError(f"{name} is neither a file nor a preset. {suggest(name, presets())}")


def _read_assignments(path: Path, extended_by: tuple[Path, ...] = ()) -> Iterator[_Assignment]:
    """Yield the assignments of a YAML file, after those of the file that it extends.

    Args:
        path: The file.
        extended_by: The files whose `extends` led to this one, starting with the user's.
    """
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself.")
    if len(extended_by) == _MAX_FILES:
        raise UserError(
            f"{extended_by[0]} starts a chain of extends longer than the limit of "
            f"{_MAX_FILES} files."
        )
    tree = parse_yaml(read_small_text(path, _MAX_CHARACTERS), str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as 'train:', each with its keys.")

    parent = tree.pop("extends", None)
    if parent is not None:
        if not isinstance(parent, str):
            raise UserError(f"{path}: extends takes one preset or file.")
        parent_path = _find_config(parent, path.parent)
        yield from _read_assignments(parent_path, (*extended_by, path.resolve()))
    for key, value in _dotted_items(tree):
        yield _Assignment(key, value, path)
    # A run's own config names the folder where the run was. If the run has been copied or moved
    # since, or the working directory has changed, that is another folder.
    if path.name == run_files.CONFIG and path.with_name(run_files.MARKER).is_file():
        yield _Assignment("run.dir", _escape_interpolations(str(path.parent)), path)


def _dotted_items(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested mappings with their dotted keys, and skip empty sections."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _KEYS:
            yield from _dotted_items(value, f"{key}.")
            continue
        is_empty_section = value is None and any(known.startswith(f"{key}.") for known in _KEYS)
        if not is_empty_section:
            yield key, value


# Overrides


def refuse_flags(arguments: Sequence[str]) -> None:
    """Refuse an argument that is written as a flag, and name the config key to use instead."""
    for argument in arguments:
        if not argument.startswith("-"):
            continue
        flag = argument.partition("=")[0]
        name = flag.lstrip("-").replace("-", "_")
        name = _KEY_BY_FLAG.get(name, name)
        if keys := [key for key in _KEYS if key == name or key.endswith(f".{name}")]:
            hint = " or ".join(f"{key}=VALUE" for key in keys)
        else:
            hint = "key=value, as in train.steps=100. See --help"
        raise UserError(f"There is no option {flag} here. Write {hint}.")


def _parse_override(text: str) -> _Assignment:
    """Parse `key=value`. The value stays text, except for `null` and for a list in brackets."""
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"An override is written key=value, as in train.steps=100, not {text!r}.")
    if key in _KEYS_THAT_TAKE_LISTS and value.startswith("[") and value.endswith("]"):
        return _Assignment(key, parse_yaml(value, key))
    return _Assignment(key, None if value == "null" else value)


# Applying an assignment


def _apply(config: DictConfig, assignment: _Assignment) -> None:
    """Set one key of `config`, or one element of a list, such as `optim.betas.1`."""
    key = assignment.key
    element = re.fullmatch(r"(?P<list_key>.+)\.\d+", key)
    list_key = element["list_key"] if element else None
    if key not in _KEYS and list_key not in _KEYS_THAT_TAKE_LISTS:
        raise assignment.error(f"There is no key {key}. {_suggest_key(key)}")

    items = assignment.value if isinstance(assignment.value, list) else [assignment.value]
    if any(str(item).count("${") > _MAX_INTERPOLATIONS for item in items):
        raise assignment.error(
            f"{key} has more than the limit of {_MAX_INTERPOLATIONS} interpolations in one value."
        )

    value = _expand_shorthand(key, assignment.value)
    if key == "data.path":
        config.data.path = None  # so that a list can replace a name, and a name a list
    try:
        if list_key and not OmegaConf.is_list(OmegaConf.select(config, list_key)):
            raise assignment.error(f"Cannot set {key}: {list_key} is not a list yet.")
        OmegaConf.update(config, key, value, merge=False)
    except (OmegaConfBaseException, IndexError) as error:
        reason = str(error).splitlines()[0]
        raise assignment.error(f"Cannot set {key} to {value!r}: {reason}.") from error


def _expand_shorthand(key: str, value: Any) -> Any:
    """Convert the spellings that OmegaConf does not take: `3,1` for a list and `1e6` for an int."""
    if not isinstance(value, str):
        return value
    if key in _LIST_KEYS and "${" not in value:
        return value.split(",")
    if key in _INTEGER_KEYS and _SCIENTIFIC_NOTATION.fullmatch(value) and float(value).is_integer():
        return int(float(value))
    return value


def _suggest_key(unknown: str) -> str:
    """Return a sentence that names the keys which the user may have meant."""
    last_part = unknown.rpartition(".")[2]
    # First look for the same name in another section, or for the keys of a section of that name.
    keys = [key for key in _KEYS if key.endswith(f".{last_part}") or key.startswith(f"{unknown}.")]
    if keys:
        return f"Did you mean {' or '.join(keys)}?"
    return suggest(unknown, (*_KEYS, "extends"))
