"""Turn what the user named (a file, a folder, a glob, a dataset) into a source of documents."""

import glob
import hashlib
import logging
import os
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.run_files import belongs_to_a_run
from sparsetrain.data.documents import READABLE, Piece, file_kind, read_pieces
from sparsetrain.data.hub import HubDataset

STDLIB = "python-stdlib"
_STDLIB_PACKAGES = (
    "asyncio",
    "collections",
    "concurrent",
    "email",
    "http",
    "json",
    "logging",
    "urllib",
    "xml",
)
_REMEMBER_FROM_BYTES = 2**24  # smaller files are hashed every time

log = logging.getLogger(__name__)


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def fingerprint(self, cache: Cache) -> str:
        """A digest that changes when the text does."""

    def pieces(self, on_progress: Callable[[float], None] = ...) -> Iterator[Piece]:
        """Yield the documents, telling `on_progress` what share has been read where that is known."""


@dataclass(frozen=True)
class Files:
    name: str
    paths: list[Path]
    field: str

    def fingerprint(self, cache: Cache) -> str:
        contents = []
        with progress(f"Checking {self.name}", len(self.paths)) as bar:
            for path in self.paths:
                kind = file_kind(path) or "text"
                contents.append(
                    (_content_digest(path, cache), kind, None if kind == "text" else self.field)
                )
                bar.update(len(contents))
        return digest(contents)

    def pieces(self, on_progress: Callable[[float], None] = lambda share: None) -> Iterator[Piece]:
        sizes, done = [path.stat().st_size for path in self.paths], 0
        total = max(sum(sizes), 1)
        for path, size in zip(self.paths, sizes, strict=True):
            characters = 0
            for piece in read_pieces(path, self.field):
                characters += len(piece.text)
                on_progress((done + min(characters, size)) / total)
                yield piece
            done += size


def _content_digest(path: Path, cache: Cache) -> str:
    status = path.stat()
    large = status.st_size >= _REMEMBER_FROM_BYTES
    key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if large and (known := cache.recall(key)):
        return known
    with path.open("rb") as stream:
        found = hashlib.file_digest(stream, "sha256").hexdigest()
    if large:
        cache.remember(key, found)
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """Every file below `folder`, but for hidden ones."""
    seen = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(root)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(root, name) for name in files if not name.startswith("."))


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    packaged = [path for package in _STDLIB_PACKAGES for path in (root / package).rglob("*.py")]
    return sorted([*root.glob("[a-z]*.py"), *packaged])


def find_source(name: str, field: str) -> Source:
    """Resolve `name` without reading any text. What exists on disk wins over a dataset of that name."""
    path = user_path(name)
    if path.exists():
        matches = [path]
    elif name == STDLIB:
        return Files(name, _standard_library(), field)
    elif glob.has_magic(name):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        if not matches:
            raise UserError(f"No text found: nothing matches {name}.")
    elif dataset := HubDataset.named(name, field):
        return dataset
    else:
        raise UserError(f"No text found: {name} does not exist.")
    found = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    files = sorted(file for file in found if not belongs_to_a_run(file))
    readable = [file for file in files if file_kind(file)]
    if not readable:
        raise UserError(
            f"No text found in {name}{', going by its extension' * path.is_file()}. We read {READABLE}."
        )
    if skipped := [file for file in files if not file_kind(file)]:
        log.warning(
            "%s: skipping %d file(s) of other kinds, such as %s.", name, len(skipped), skipped[0]
        )
    return Files(name, readable, field)
