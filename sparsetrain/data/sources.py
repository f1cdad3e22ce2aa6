"""Resolve a name from `data.path` or `--data` to a source: local files, or a dataset on the Hub.

Each kind of source is a `DataSource` subclass, with a finder that recognizes its names. The finders
are listed in `SOURCE_FINDERS`, at the end of this module.
"""

import glob
import hashlib
import importlib.util
import logging
import os
import re
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.common.files import user_path
from sparsetrain.common.run_files import belongs_to_a_run
from sparsetrain.data.documents import (
    PLAIN_TEXT,
    FileType,
    TextPiece,
    describe_file_types,
    find_file_type,
    record_pieces,
)
from sparsetrain.data.tokens import (
    DocumentEncoder,
    ProgressCallback,
    TokenArray,
    open_tokens,
    write_tokens,
)

STDLIB = "python-stdlib"
"""The name of the built-in source: the code of Python's standard library."""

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
# The hash of a file of at least this size is cached. Smaller files are hashed every time.
_CACHE_HASH_FROM_BYTES = 2**24
# owner/dataset[:subset[:split]]
_HUB_NAME = re.compile(
    r"(?P<owner>\w[\w.-]*)/(?P<dataset>\w[\w.-]*)(:(?P<subset>[\w.-]*)(:(?P<split>[\w.]+))?)?"
)

log = logging.getLogger(__name__)


def _ignore_progress(fraction: float) -> None:
    pass


class DataSource(ABC):
    """A sequence of documents.

    A source of text implements `fingerprint` and `pieces`. A source that already holds token ids
    also overrides `tokens`, which is the only way in which the rest of the package gets ids.

    Attributes:
        name: The source as the user named it, for messages.
    """

    name: str

    @abstractmethod
    def fingerprint(self, cache: Cache) -> str:
        """Return a digest that changes whenever the text does. Call this before reading.

        It goes into cache keys, so the same text must have the same digest in every release.
        """

    @abstractmethod
    def pieces(self, on_progress: ProgressCallback = _ignore_progress) -> Iterator[TextPiece]:
        """Yield the documents in order, and call `on_progress` with the fraction read so far."""

    def tokens(
        self, cache: Cache, fingerprint: str, encoder: DocumentEncoder, limit: int | None
    ) -> TokenArray:
        """Return the source's token ids, tokenizing its text only if the cache lacks them.

        Args:
            cache: The cache that holds the ids.
            fingerprint: The result of `self.fingerprint`, which is too slow to compute twice.
            encoder: The tokenizer.
            limit: The most tokens to take from the start of the source, or None for all.
        """

        def build(folder: Path) -> None:
            write_tokens(self.name, self.pieces, encoder, limit, folder)

        key = digest(fingerprint, encoder.fingerprint, limit)
        return open_tokens(cache.folder("tokens", key, build))


# Local files


@dataclass(frozen=True)
class LocalFiles(DataSource):
    """The files at `paths`, in that order. `field` is the field or column that holds the text."""

    name: str
    paths: list[Path]
    field: str

    def fingerprint(self, cache: Cache) -> str:
        # The paths are left out, so that text which is moved keeps its cached tokens.
        entries = []
        with progress(f"Checking {self.name}", len(self.paths)) as bar:
            for path in self.paths:
                file_type = _file_type_or_text(path)
                field = self.field if file_type.has_fields else None
                entries.append((_hash_file(path, cache), file_type.name, field))
                bar.update(len(entries))
        return digest(entries)

    def pieces(self, on_progress: ProgressCallback = _ignore_progress) -> Iterator[TextPiece]:
        sizes = [path.stat().st_size for path in self.paths]
        total_bytes = max(sum(sizes), 1)
        done_bytes = 0
        for path, size in zip(self.paths, sizes, strict=True):
            characters = 0
            for piece in _file_type_or_text(path).read(path, self.field):
                # Within a file, the characters so far stand in for the bytes that have been read.
                characters += len(piece.text)
                on_progress((done_bytes + min(characters, size)) / total_bytes)
                yield piece
            done_bytes += size


def _file_type_or_text(path: Path) -> FileType:
    """Return a file's type. The standard library's .py files have none, and are read as text."""
    return find_file_type(path) or PLAIN_TEXT


def _hash_file(path: Path, cache: Cache) -> str:
    """Return a file's SHA-256. A large file is hashed again only if its size or times change."""
    status = path.stat()
    is_large = status.st_size >= _CACHE_HASH_FROM_BYTES
    note_key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if is_large and (cached := cache.read_note(note_key)):
        return cached
    with path.open("rb") as stream:
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    if is_large:
        cache.write_note(note_key, sha256)
    return sha256


def _walk(folder: Path) -> Iterator[Path]:
    """Yield every file below `folder` that is not hidden, following symbolic links."""
    visited = set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:  # reached again through a link, which may be a loop
            subfolders.clear()
            continue
        visited.add(real_parent)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _collect_files(name: str, matches: list[Path], field: str) -> LocalFiles:
    """Return a source of the readable files that are in `matches`, or below its folders."""
    candidates: set[Path] = set()
    for match in matches:
        candidates.update(_walk(match) if match.is_dir() else [match])
    files = sorted(file for file in candidates if not belongs_to_a_run(file))

    readable = [file for file in files if find_file_type(file)]
    if not readable:
        reason = ", going by its extension" if user_path(name).is_file() else ""
        raise UserError(f"No text found in {name}{reason}. We read {describe_file_types()}.")
    if skipped := [file for file in files if not find_file_type(file)]:
        log.warning(
            "%s: skipping %d file(s) of other types, such as %s.", name, len(skipped), skipped[0]
        )
    return LocalFiles(name, readable, field)


def _find_file_or_folder(name: str, field: str) -> LocalFiles | None:
    path = user_path(name)
    return _collect_files(name, [path], field) if path.exists() else None


def _find_glob(name: str, field: str) -> LocalFiles | None:
    if not glob.has_magic(name):
        return None
    matches = glob.glob(str(user_path(name)), recursive=True)  # noqa: PTH207
    if not matches:
        raise UserError(f"No text found: nothing matches {name}.")
    return _collect_files(name, [Path(match) for match in matches], field)


def _find_standard_library(name: str, field: str) -> LocalFiles | None:
    if name != STDLIB:
        return None
    root = Path(sysconfig.get_path("stdlib"))
    paths = list(root.glob("[a-z]*.py"))
    for package in _STDLIB_PACKAGES:
        paths += (root / package).rglob("*.py")
    return LocalFiles(name, sorted(paths), field)


# The Hugging Face Hub


@dataclass
class HubDataset(DataSource):
    """A dataset on the Hugging Face Hub. It is streamed, so only its tokens reach the disk.

    `fingerprint` sets `revision`, so that `pieces` reads the very commit that the cache key names.
    """

    name: str
    repository: str
    subset: str | None
    split: str
    field: str
    revision: str | None = None

    def fingerprint(self, cache: Cache) -> str:
        self.revision = self._find_revision(cache)
        return digest(self.repository, self.subset, self.split, self.field, self.revision)

    def _find_revision(self, cache: Cache) -> str:
        """Return the newest commit. Offline, as on many clusters, return the last one seen."""
        note_key = digest("revision", self.repository)
        try:
            revision = str(huggingface_hub.dataset_info(self.repository, timeout=20).sha)
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            last_seen = cache.read_note(note_key)
            if last_seen is None:
                raise UserError(
                    f"No text found: {self.name} is no local path, and the Hub gave no such "
                    f"dataset: {first_line(error)}"
                ) from error
            log.warning(
                "The Hub did not answer for %s. Using the revision last seen, %s.",
                self.name,
                last_seen,
            )
            return last_seen
        cache.write_note(note_key, revision)
        return revision

    def pieces(self, on_progress: ProgressCallback = _ignore_progress) -> Iterator[TextPiece]:
        if importlib.util.find_spec("datasets") is None:
            raise UserError(
                f"Reading {self.name} from the Hub needs another package: pip install datasets"
            )
        import datasets

        try:
            rows = datasets.load_dataset(
                self.repository,
                self.subset,
                split=self.split,
                revision=self.revision,
                streaming=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot open {self.name} (written as owner/dataset:subset:split): {error}"
            ) from error
        for number, row in enumerate(rows, 1):
            on_progress(0.0)  # a stream's length is unknown, but the call refreshes the display
            yield from record_pieces(row, self.field, f"{self.name}, row {number}")


def _find_hub_dataset(name: str, field: str) -> HubDataset | None:
    match = _HUB_NAME.fullmatch(name)
    if not match:
        return None
    # `books/typo` beside a folder `books`, or `a/b.txt`, is more likely a mistyped local path.
    if Path(match["owner"]).exists() or find_file_type(Path(name)):
        return None
    return HubDataset(
        name=name,
        repository=f"{match['owner']}/{match['dataset']}",
        subset=match["subset"] or None,
        split=match["split"] or "train",
        field=field,
    )


# The table of sources

# A finder takes the user's name and the text field. It returns a source, or None if the name is not
# of its kind. The first source wins, so what exists on disk hides a dataset of the same name.
SOURCE_FINDERS: tuple[Callable[[str, str], DataSource | None], ...] = (
    _find_file_or_folder,
    _find_standard_library,
    _find_glob,
    _find_hub_dataset,
)


def find_source(name: str, field: str) -> DataSource:
    """Return the source that `name` stands for, without reading any text.

    Args:
        name: A file, a folder, a glob, `python-stdlib` or a Hub dataset.
        field: The field or column that holds the text, where documents have fields.
    """
    for finder in SOURCE_FINDERS:
        source = finder(name, field)
        if source is not None:
            return source
    raise UserError(f"No text found: {name} does not exist.")
