"""Resolve a name from `data.path` or `--data` to a source, and read local files of documents.

Each kind of source is a `DataSource` subclass, with a finder that recognizes its names. The finders
are listed in `SOURCE_FINDERS`, at the end of this module.
"""

import glob
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.data.data_source import DataSource, ReadOptions, SourceRecord
from sparsetrain.data.documents import PLAIN_TEXT, FileType, find_file_type
from sparsetrain.data.file_choice import choose_files, is_token_file, match_glob
from sparsetrain.data.file_states import FileState, run_scans, sha256_scan
from sparsetrain.data.hub import find_hub_dataset
from sparsetrain.data.records import Piece
from sparsetrain.data.token_files import TokenFiles, find_layout
from sparsetrain.data.tokenizing import Shard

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
# Files are grouped or split into about this many shards, within these sizes.
_SHARD_COUNT = 64
_MIN_SHARD_BYTES = 2**22
_MAX_SHARD_BYTES = 2**28


class LocalFiles(DataSource):
    """The files at `paths`, in that order."""

    def __init__(self, name: str, paths: list[Path], options: ReadOptions) -> None:
        self.name = name
        self.paths = paths
        self._field = options.field
        self._rules = options.record.rules
        self._files = [FileState.of(path) for path in paths]

    def fingerprint(self, cache: Cache) -> str:
        # The paths are left out, so that text which is moved keeps its cached tokens.
        hashes = run_scans(self.name, [sha256_scan(file) for file in self._files], cache)
        entries = [
            (sha256, file_type.name, self._field if file_type.has_fields else None)
            for sha256, file_type in zip(hashes, map(_file_type_or_text, self.paths), strict=True)
        ]
        return digest(entries)

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def pieces(self) -> Iterator[Piece]:
        return self._read(self._files)

    def _read(self, files: list[FileState]) -> Iterator[Piece]:
        for file in files:
            yield from _file_type_or_text(file.path).read(file.path, self._field)

    def shards(self) -> list[Shard]:
        total = sum(file.size for file in self._files)
        target = min(max(total // _SHARD_COUNT, _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
        shards = []
        group: list[FileState] = []
        group_size = 0
        for file in self._files:
            parts = self._split(file, ceil_div(file.size, target))
            if not parts:
                group.append(file)
                group_size += file.size
            if group and (parts or group_size >= target or file is self._files[-1]):
                shards.append(Shard(partial(self._read, group), group, group_size))
                group = []
                group_size = 0
            shards += parts
        return shards

    def _split(self, file: FileState, count: int) -> list[Shard]:
        """Return up to `count` shards of a large file, or none if it must be read as a whole."""
        file_type = _file_type_or_text(file.path)
        if file_type is PLAIN_TEXT and self._rules == 1:
            return []  # Those rules' tokens depend on every cut before them.
        spans = file_type.split(file.path, count) if file_type.split and count > 1 else []
        read = partial(file_type.read, file.path, self._field)
        return [Shard(partial(read, span), [file], file.size // len(spans)) for span in spans]


def _file_type_or_text(path: Path) -> FileType:
    """Return a file's type. The standard library's .py files have none, and are read as text."""
    return find_file_type(path) or PLAIN_TEXT


def _local_source(name: str, matches: list[Path], options: ReadOptions) -> DataSource:
    files = choose_files(name, matches, options)
    if is_token_file(files[0]):
        return TokenFiles(name, [find_layout(file, options.token_dtype) for file in files])
    return LocalFiles(name, files, options)


def _find_file_or_folder(name: str, options: ReadOptions) -> DataSource | None:
    path = user_path(name)
    return _local_source(name, [path], options) if path.exists() and path.suffix != ".idx" else None


def _find_megatron_prefix(name: str, options: ReadOptions) -> DataSource | None:
    """Megatron names a pair of files by what their names share."""
    prefix = user_path(name.removesuffix(".idx"))
    ids = Path(f"{prefix}.bin")
    return _local_source(name, [ids], options) if Path(f"{prefix}.idx").is_file() else None


def _find_glob(name: str, options: ReadOptions) -> DataSource | None:
    if not glob.has_magic(name):
        return None
    matches = match_glob(name, options)
    if not matches:
        raise UserError(f"No text found: nothing matches {name}.")
    return _local_source(name, matches, options)


def _find_standard_library(name: str, options: ReadOptions) -> LocalFiles | None:
    if name != STDLIB:
        return None
    root = Path(sysconfig.get_path("stdlib"))
    paths = list(root.glob("[a-z]*.py"))
    for package in _STDLIB_PACKAGES:
        paths += (root / package).rglob("*.py")
    return LocalFiles(name, sorted(paths), options)


# A finder takes the user's name and the options. It returns a source, or None if the name is not of
# its kind. The first source wins, so what exists on disk hides a dataset of the same name.
SOURCE_FINDERS: tuple[Callable[[str, ReadOptions], DataSource | None], ...] = (
    _find_file_or_folder,
    _find_megatron_prefix,
    _find_standard_library,
    _find_glob,
    find_hub_dataset,
)


def find_source(
    name: str, field: str, token_dtype: str | None = None, record: SourceRecord | None = None
) -> DataSource:
    """Return the source that `name` stands for, having read at most the start of its files.

    Args:
        name: A file, a folder, a glob, `python-stdlib` or a Hub dataset.
        field: The field or column that holds the text, where documents have fields.
        token_dtype: The type of the ids in a file that does not state it, or None to tell it.
        record: What an earlier start of the same run chose.
    """
    options = ReadOptions(field, token_dtype, record or SourceRecord())
    for finder in SOURCE_FINDERS:
        source = finder(name, options)
        if source is not None:
            return source
    raise UserError(f"No text found: {name} does not exist.")
