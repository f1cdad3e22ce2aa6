"""The atlas's measurements, and their two files: the one that ships, and the user's own."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import logging
import math
import os
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import BaseFileLock, FileLock

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path, write_text
from sparsetrain.common.json_files import BrokenJsonError, read_json
from sparsetrain.common.text import text_chunks
from sparsetrain.common.versions import (
    MAX_CHARACTERS,
    NewerFormatError,
    format_header,
    read_versioned_json,
)

_FORMAT = "atlas"
_VERSION = 3
# Raise this when a path is rewritten, and name that path in `AtlasRecord.is_outdated`.
_REVISION = 2

SHIPPED_ATLAS = Path(__file__).with_name("h100.json")
"""The atlas file that ships with the package."""
SHAPE_LENGTHS = {"matmul": 3, "gram": 2, "ffn": 3, "spmm": 3}
"""The ops that the atlas covers, and how many dimensions the shape of each has."""

log = logging.getLogger(__name__)


class OpProblem(NamedTuple):
    """An op at one dtype, memory layout and size.

    Attributes:
        op: `matmul`, `gram`, `ffn` or `spmm`.
        dtype: The dtype's short name, such as `bf16` or `tf32`.
        layout: A letter for each operand of the GEMM: `n` if it is row-major, `t` if transposed.
        shape: (M, N, K) for `matmul`, (features, tokens) for `gram`, (tokens, hidden, neurons) for
            `ffn`, and (tokens, outputs, inputs) for `spmm`.
    """

    op: str
    dtype: str
    layout: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.op} {self.dtype} {self.layout} {format_shape(self.shape)}"


def format_shape(shape: Iterable[int]) -> str:
    """Return a shape as tables and messages show it, such as `4096 × 11008`."""
    return " × ".join(map(str, shape))


@dataclass(frozen=True)
class AtlasRecord:
    """A measurement of one path of an op against stock PyTorch. Its fields are the file's keys.

    Attributes:
        op, dtype, layout, shape: As in `OpProblem`. Version 1 of the file has no `spmm`. An FFN
            that a controller timed has the layout `gated` or `ungated`.
        device: The name of the device.
        density: The fraction of non-zeros in the sparse operand, or 1 if there is none.
        path: The path that was measured.
        stock_ms: Stock PyTorch's time.
        speedup: Stock PyTorch's time over the path's.
        noise: How far the speed-up varied between rounds, as a fraction of it.
        error: The path's error against fp64.
        stock_error: Stock PyTorch's error against fp64.
        accurate: Whether the error was within the path's limit.
        libraries: The `library_versions` that it was measured with.
        expected_speedup: For `ffn`, the speed-up that the built-in cost model predicted.
        revision: The revision of our code that was measured. It is 1 in files before version 3.
    """

    op: str
    device: str
    dtype: str
    layout: str
    shape: tuple[int, ...]
    density: float
    path: str
    stock_ms: float
    speedup: float
    noise: float
    error: float
    stock_error: float
    accurate: bool
    libraries: str
    expected_speedup: float = 1.0
    revision: int = _REVISION

    @property
    def problem(self) -> OpProblem:
        """The problem that was measured."""
        return OpProblem(self.op, self.dtype, self.layout, self.shape)

    @property
    def key(self) -> tuple[Any, ...]:
        """A value that is equal for two measurements of the same thing."""
        return self.problem, self.device, round(self.density, 4), self.path

    @property
    def is_outdated(self) -> bool:
        """Whether the path has been rewritten since, so that the record says nothing about it."""
        if self.revision >= _REVISION:
            return False
        if self.path.startswith("strassen"):
            return self.dtype not in ("fp32", "tf32", "fp64")
        return (self.op, self.path) == ("gram", "stock")


@functools.cache
def library_versions() -> str:
    """Return the major and minor versions of the libraries that a timing depends on."""

    def major_minor(version: str) -> str:
        return ".".join(version.split(".")[:2])

    try:
        triton = major_minor(importlib.metadata.version("triton"))
    except importlib.metadata.PackageNotFoundError:
        triton = "none"
    cuda = torch.version.cuda or "none"
    return f"torch {major_minor(torch.__version__)}, CUDA {cuda}, Triton {triton}"


def same_major_versions(first: str, second: str) -> bool:
    """Return whether two results of `library_versions` differ at most in their minor versions."""
    return re.sub(r"\.\d+", "", first) == re.sub(r"\.\d+", "", second)


def user_atlas_path() -> Path:
    """Return the path of the user's atlas, which need not exist."""
    data_home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    default = data_home / "sparsetrain" / "atlas.json"
    return user_path(os.environ.get("SPARSETRAIN_ATLAS") or default)


def _parse_record(fields: dict[str, Any]) -> AtlasRecord:
    """Build a record from its JSON object, or raise KeyError, TypeError or ValueError."""
    record = AtlasRecord(**{"revision": 1, **fields, "shape": tuple(fields["shape"])})
    strings = (record.op, record.device, record.dtype, record.layout, record.path, record.libraries)
    positive = (*record.shape, record.stock_ms, record.speedup, record.expected_speedup)
    non_negative = (record.density, record.noise, record.error, record.stock_error)
    if not (
        all(isinstance(string, str) for string in strings)
        and len(record.shape) == SHAPE_LENGTHS[record.op]
        and all(0 < number < math.inf for number in positive)
        and all(0 <= number < math.inf for number in non_negative)
        and isinstance(record.accurate, bool)
        and isinstance(record.revision, int)
    ):
        raise ValueError("a value is out of range")
    return record


def read_atlas(path: Path) -> list[AtlasRecord]:
    """Return the records of the atlas file at `path`, or raise a `UserError` if it is invalid."""
    content = read_versioned_json(path, _FORMAT, _VERSION, records=list)
    try:
        return [_parse_record(fields) for fields in content["records"]]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error!r}.") from error


def _atlas_lock(path: Path) -> BaseFileLock:
    """Return the lock of an atlas file. It is a singleton so that a holder can take it again."""
    return FileLock(path.with_name(f".{path.name}.lock"), is_singleton=True)


def _is_unrelated_file(path: Path) -> bool:
    """Return whether an unreadable file never was an atlas, as when SPARSETRAIN_ATLAS is wrong.

    Such a file holds JSON of another format, or does not even start like JSON.
    """
    try:
        content = read_json(path, MAX_CHARACTERS)
    except BrokenJsonError:
        first_character = next(text_chunks(path), "").lstrip()[:1]
        return first_character not in ("", "{", "[")
    except UserError:
        return True
    atlas_format = format_header(_FORMAT, _VERSION)["format"]
    return isinstance(content, dict) and content.get("format") != atlas_format


def _read_user_atlas() -> list[AtlasRecord]:
    """Return the user's records, and move the file aside if it is damaged.

    An atlas from a newer release, or an unrelated file, raises an error and stays where it is.
    """
    path = user_atlas_path()
    with contextlib.suppress(UserError):
        return read_atlas(path) if path.exists() else []
    # Read the file again under the lock, since a probe may have replaced it in the meantime.
    with _atlas_lock(path):
        try:
            return read_atlas(path) if path.exists() else []
        except UserError as error:
            if isinstance(error, NewerFormatError) or _is_unrelated_file(path):
                raise
            backup = path.replace(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:8]}"))
            log.warning(
                "%s It was moved to %s. `sparsetrain probe` makes a new atlas.", error, backup
            )
            return []


@functools.cache
def load_records() -> list[AtlasRecord]:
    """Return the shipped records and the user's, with one record for each key.

    It prefers a record of today's code, then the one whose libraries are closest to the installed
    ones, and then the user's. An unusable user atlas only causes a warning, because an op must not
    fail over its atlas.
    """
    try:
        user_records = _read_user_atlas()
    except (UserError, OSError) as error:
        log.warning("Your atlas is not used. %s", error)
        user_records = []
    # The sort is stable, and the last record of each key is the one that remains.
    records = [*read_atlas(SHIPPED_ATLAS), *user_records]
    records.sort(
        key=lambda record: (
            not record.is_outdated,
            same_major_versions(record.libraries, library_versions()),
            record.libraries == library_versions(),
        )
    )
    return list({record.key: record for record in records}.values())


def shipped_devices() -> set[str]:
    """Return the names of the devices whose measurements ship with the package."""
    return {record.device for record in read_atlas(SHIPPED_ATLAS)}


def store_records(records: Iterable[AtlasRecord]) -> None:
    """Add `records` to the user's atlas. Several processes may do so at once.

    A new record replaces an old one that has the same key and the same library versions.
    """
    path = user_atlas_path()
    validated = [_parse_record(dataclasses.asdict(record)) for record in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    with _atlas_lock(path):
        latest = {
            (record.key, record.libraries): record for record in [*_read_user_atlas(), *validated]
        }
        # The file is one JSON object, with each record on a line of its own.
        header = json.dumps(format_header(_FORMAT, _VERSION)).removesuffix("}")
        lines = ",\n".join(json.dumps(dataclasses.asdict(record)) for record in latest.values())
        write_text(path, f'{header}, "records": [\n{lines}\n]}}\n')
