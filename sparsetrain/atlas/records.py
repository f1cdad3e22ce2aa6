"""What was measured, and the files that keep it: the atlas that ships, and the user's own."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import logging
import math
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path, write_text
from sparsetrain.common.json_files import BrokenJsonError, read_json
from sparsetrain.common.text import text_chunks
from sparsetrain.common.versions import MAX_CHARACTERS, NewerFormatError, read_stamped, stamp

_FORMAT, _VERSION = "atlas", 2
SHIPPED = Path(__file__).with_name("h100.json")
DIMENSIONS = {"matmul": 3, "gram": 2, "ffn": 3, "spmm": 3}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """One path at one size, against stock PyTorch."""

    op: str
    device: str
    dtype: str
    layout: str
    """Of a product's two operands: `n` for one held by rows, `t` for a transposed one."""
    shape: tuple[int, ...]
    """matmul: (rows, columns, depth). gram: (features, tokens). ffn: (tokens, hidden, neurons).
    spmm, from version 2 on: (tokens, outputs, inputs)."""
    density: float
    path: str
    stock_ms: float
    speedup: float
    noise: float
    """How far the speed-up varied between rounds, as a share of it."""
    error: float
    stock_error: float
    accurate: bool
    libraries: str
    expected_speedup: float = 1.0
    """For `ffn`: what the built-in cost model predicted."""

    @property
    def place(self) -> tuple[Any, ...]:
        return (
            self.op,
            self.device,
            self.dtype,
            self.layout,
            self.shape,
            round(self.density, 4),
            self.path,
        )


@functools.cache
def libraries() -> str:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "none"
    torch_version, triton = (
        ".".join(version.split(".")[:2]) for version in (torch.__version__, triton)
    )
    return f"torch {torch_version}, CUDA {torch.version.cuda or 'none'}, Triton {triton}"


def own_file() -> Path:
    default = (
        Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "sparsetrain" / "atlas.json"
    )
    return user_path(os.environ.get("SPARSETRAIN_ATLAS") or default)


def _record(stored: dict[str, Any]) -> Record:
    record = dataclasses.replace(Record(**stored), shape=tuple(stored["shape"]))
    texts = record.op, record.device, record.dtype, record.layout, record.path, record.libraries
    positive = *record.shape, record.stock_ms, record.speedup, record.expected_speedup
    others = record.density, record.noise, record.error, record.stock_error
    if not (
        all(isinstance(text, str) for text in texts)
        and len(record.shape) == DIMENSIONS[record.op]
        and all(0 < number < math.inf for number in positive)
        and all(0 <= number < math.inf for number in others)
        and isinstance(record.accurate, bool)
    ):
        raise ValueError("a value is out of range")
    return record


def read_file(path: Path) -> list[Record]:
    stored = read_stamped(path, _FORMAT, _VERSION, records=list)
    try:
        return list(map(_record, stored["records"]))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error!r}.") from error


def _lock(path: Path) -> BaseFileLock:
    return FileLock(path.with_name(f".{path.name}.lock"), is_singleton=True)


def _is_someone_elses(path: Path) -> bool:
    """As when SPARSETRAIN_ATLAS names the wrong file: JSON of another kind, or no JSON even at its start."""
    try:
        found = read_json(path, MAX_CHARACTERS)
    except BrokenJsonError:
        return next(text_chunks(path), "").lstrip()[:1] not in ("", "{", "[")
    except UserError:
        return True
    return isinstance(found, dict) and found.get("format") != stamp(_FORMAT, _VERSION)["format"]


def _own_records() -> list[Record]:
    """A damaged file is set aside. One from a newer release, or of another kind, raises and stays where it is."""
    path = own_file()
    with contextlib.suppress(UserError):
        return read_file(path) if path.exists() else []
    with _lock(path):  # a probe may have replaced it meanwhile
        try:
            return read_file(path) if path.exists() else []
        except UserError as error:
            if isinstance(error, NewerFormatError) or _is_someone_elses(path):
                raise
            aside = path.replace(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:8]}"))
            log.warning(
                "%s It was moved to %s. `sparsetrain probe` makes a new atlas.", error, aside
            )
            return []


@functools.cache
def records() -> list[Record]:
    """One for each place, measured with these libraries if any is. A product must not fail over its atlas."""
    try:
        own = _own_records()
    except (UserError, OSError) as error:
        log.warning("Your atlas is not used. %s", error)
        own = []
    ranked = sorted([*read_file(SHIPPED), *own], key=lambda record: record.libraries == libraries())
    return list({record.place: record for record in ranked}.values())


def store(new: Iterable[Record]) -> None:
    """Add to the user's atlas, beside any other process that does the same."""
    path, checked = own_file(), [_record(dataclasses.asdict(record)) for record in new]
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock(path):
        latest = {
            (record.place, record.libraries): record for record in [*_own_records(), *checked]
        }
        lines = ",\n".join(json.dumps(dataclasses.asdict(record)) for record in latest.values())
        write_text(
            path, f'{json.dumps(stamp(_FORMAT, _VERSION))[:-1]}, "records": [\n{lines}\n]}}\n'
        )
