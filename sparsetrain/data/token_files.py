"""Files of token ids that other tools wrote. They are memory-mapped where they lie.

.npy         NumPy's header, and an integer array in C order
.bin, .idx   Megatron's bare ids, whose type and lengths are in the index
.bin         llm.c's and modded-nanogpt's 256 int32 (magic, version, count), and then the ids
.bin         nanoGPT's bare ids
.ds          datatrove's bare ids. `.ds.index` holds each document's end as a uint64, and
             `.ds.metadata` has the lines `tokenizer|bytes in an id` and `count`.
"""

import bisect
import functools
import hashlib
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.common.text import check_not_lfs_pointer, read_small_text
from sparsetrain.data.data_source import DataSource
from sparsetrain.data.file_states import FileScan, FileState, run_scans
from sparsetrain.data.token_cache import TokenArray
from sparsetrain.data.tokenizing import Shard
from sparsetrain.data.tokens import DocumentEncoder, outside_vocabulary_error

TOKEN_SUFFIXES = (".npy", ".bin", ".ds")
COMPANION_SUFFIXES = (".idx", ".ds.index", ".ds.metadata", ".ds.loss")
SET_TOKEN_DTYPE = "Set data.token_dtype, such as uint16 or uint32. "

_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic and version
# The magic, the version, the code of the dtype, and the numbers of sequences and documents.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_SAMPLE_BYTES = 2**18
_LARGEST_PLAUSIBLE_ID = 2**20
_CONTROL_BYTE = re.compile(rb"[\0-\x08]")  # Small ids are full of these, and text has none.
_SCAN_IDS = 2**21
_MAX_OPEN_FILES = 256  # Each memory map holds a file descriptor.


class TokenFile(NamedTuple):
    """Where a file's ids lie: `length` values of `dtype`, from the byte `offset` on."""

    state: FileState
    dtype: np.dtype[Any]
    offset: int
    length: int


# Layouts


def _fitting(state: FileState, dtype: Any, offset: int, length: int, claimant: object) -> TokenFile:
    """Return the layout, if the file has exactly the size that `claimant` implies."""
    file = TokenFile(state, np.dtype(dtype), offset, length)
    expected = offset + length * file.dtype.itemsize
    if state.size != expected:
        raise UserError(
            f"{state.path} has {state.size:,} bytes, but {claimant} calls for {length:,} ids in "
            f"{expected:,}. It is cut short or damaged."
        )
    return file


def _npy_layout(state: FileState) -> TokenFile:
    try:
        array = np.load(state.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"Cannot read {state.path} as an array: {first_line(error)}") from error
    if array.dtype.kind not in "iu":
        raise UserError(f"{state.path} holds {array.dtype}, but token ids are integers.")
    if array.ndim > 2 or not array.flags.c_contiguous:
        raise UserError(f"{state.path} must hold a flat array, or rows of ids in C order.")
    return _fitting(state, array.dtype, array.offset, array.size, "its header")


def _megatron_layout(state: FileState, index: Path) -> TokenFile:
    with index.open("rb") as stream:
        header = stream.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    # Each sequence has an int32 length and an int64 offset, and each document an int64.
    size = _MEGATRON_HEADER.size + 12 * sequences + 8 * documents
    if (magic, version) != (_MEGATRON_MAGIC, 1) or index.stat().st_size < size:
        raise UserError(f"{index} is not a whole index in Megatron's format MMIDIDX, version 1.")
    if code not in _MEGATRON_DTYPES:
        raise UserError(f"{index} gives the type code {code}, which is not that of an integer.")
    lengths = np.memmap(index, "<i4", "r", _MEGATRON_HEADER.size, (sequences,))
    return _fitting(state, _MEGATRON_DTYPES[code], 0, int(lengths.sum(dtype=np.int64)), index)


def _datatrove_layout(state: FileState) -> TokenFile | None:
    """Return the layout that a `.ds` file's companions give, or None if it has none."""
    index = Path(f"{state.path}.index")
    metadata = Path(f"{state.path}.metadata")
    if metadata.is_file():
        tokenizer, count, *_ = [*read_small_text(metadata, 2**16).splitlines(), "", ""]
        stated_width = {"2": 2, "4": 4}.get(tokenizer.rpartition("|")[2])
        if stated_width and count.isdecimal():
            return _fitting(state, f"<u{stated_width}", 0, int(count), metadata)
    if not index.is_file() or index.stat().st_size < 8:
        return None
    length = int(np.fromfile(index, "<u8", offset=index.stat().st_size - 8)[0])
    return _fitting(state, "<u4" if state.size > 2 * length else "<u2", 0, length, index)


def _tell_dtype(path: Path, sample: bytes) -> str:
    """Return the type of bare ids, from the start of their file.

    Read at twice their width, ids pair up into numbers far beyond any vocabulary. Read at half of
    it, they look valid. So the widest type in which they are plausible is theirs.
    """
    unknown = UserError(
        f"Cannot tell the type of the ids in {path}, which has no header and no index. "
        f"{SET_TOKEN_DTYPE}A file from numpy.save states its type."
    )
    if path.suffix.lower() == ".npy" or sample.startswith(b"PK\3\4"):
        raise unknown
    if not _CONTROL_BYTE.search(sample):
        raise UserError(f"{path} holds text, and not token ids.")
    for width in (8, 4):
        values = np.frombuffer(sample, f"<u{width}", len(sample) // width)
        values = values[values != 0]
        plausible = np.count_nonzero(values < _LARGEST_PLAUSIBLE_ID) / max(len(values), 1)
        if plausible > 0.9:
            return f"<i{width}"
        if plausible > 0.5 or not len(values):
            raise unknown
    return "<u2"


def find_layout(path: Path, token_dtype: str | None) -> TokenFile:
    """Return where a file's ids lie. `token_dtype` applies only if nothing states their type."""
    state = FileState.of(path)
    if state.size == 0:
        return TokenFile(state, np.dtype("<u2"), 0, 0)
    with path.open("rb") as stream:
        sample = stream.read(_SAMPLE_BYTES)
    check_not_lfs_pointer(sample[:100].decode(errors="replace"), path)
    if sample.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_layout(state)
    if path.with_suffix(".idx").is_file():
        return _megatron_layout(state, path.with_suffix(".idx"))
    if path.suffix.lower() == ".ds" and (layout := _datatrove_layout(state)):
        return layout

    magic, version, count = struct.unpack_from("<3i", sample.ljust(12, b"\0"))
    if magic in {known for known, _ in _LLM_C_DTYPES}:
        if (magic, version) not in _LLM_C_DTYPES:
            raise UserError(f"{path} has llm.c's header, but in the unknown version {version}.")
        dtype = _LLM_C_DTYPES[magic, version]
        return _fitting(state, dtype, _LLM_C_HEADER_BYTES, count, "its header")
    bare = np.dtype(token_dtype or _tell_dtype(path, sample)).newbyteorder("<")
    return _fitting(state, bare, 0, state.size // bare.itemsize, f"the type {bare.name}")


# Reading


@functools.lru_cache(_MAX_OPEN_FILES)
def _memory_map(file: TokenFile) -> np.ndarray:
    return np.memmap(file.state.path, file.dtype, "r", file.offset, (file.length,))


class JoinedIds:
    """The ids of several files as one flat array. Slicing it reads nothing, and converting does."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self._files = files
        self._starts = [0, *itertools.accumulate(file.length for file in files)]
        self._span = range(self._starts[-1])

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, part: slice) -> "JoinedIds":
        view = object.__new__(JoinedIds)
        vars(view).update(vars(self), _span=self._span[part])
        return view

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        parts = []
        position = self._span.start
        while position < self._span.stop:
            index = bisect.bisect_right(self._starts, position) - 1
            start = self._starts[index]
            parts.append(
                _memory_map(self._files[index])[position - start : self._span.stop - start]
            )
            position += len(parts[-1])
        if len(parts) == 1:
            return np.array(parts[0], dtype, copy=copy)
        return np.concatenate(parts or [np.empty(0)], dtype=dtype or np.int64, casting="unsafe")


def _chunks(file: TokenFile) -> Iterator[np.ndarray]:
    """Yield a file's ids in chunks. Unlike a memory map's pages, these do not stay resident."""
    for start in range(0, file.length, _SCAN_IDS):
        offset = file.offset + start * file.dtype.itemsize
        yield np.fromfile(
            file.state.path, file.dtype, min(_SCAN_IDS, file.length - start), "", offset
        )


def _checksum_of_valid_ids(file: TokenFile, vocab_size: int) -> str:
    checksum = hashlib.sha256()
    for number, ids in enumerate(_chunks(file)):
        if ids.min() < 0 or ids.max() >= vocab_size:
            index = int(np.argmax((ids < 0) | (ids >= vocab_size)))
            position = number * _SCAN_IDS + index
            location = f"{file.state.path}, at position {position:,} of its {file.dtype.name} ids,"
            raise outside_vocabulary_error(location, int(ids[index]), vocab_size)
        checksum.update(ids.data)
    return checksum.hexdigest()


@dataclass(frozen=True)
class TokenFiles(DataSource):
    """The ids in `files`, one file after the other, with nothing added."""

    name: str
    files: list[TokenFile]

    def fingerprint(self, cache: Cache) -> str:
        return ""  # Nothing is built from these files, so no key holds this.

    def shards(self) -> list[Shard]:
        raise needs_tokenizer_error(self.name, "token ids")

    def tokens(
        self,
        cache: Cache,
        fingerprint: str,
        encoder: DocumentEncoder,
        limit: int | None,
        reread: bool = False,
    ) -> TokenArray:
        files = []
        room = limit or sum(file.length for file in self.files)
        for file in self.files:
            if length := min(file.length, room):
                files.append(file._replace(length=length))
                room -= length
        if not files:
            raise UserError(f"No token ids found in {self.name}: it is empty.")
        scans = [
            FileScan(
                file.state,
                functools.partial(_checksum_of_valid_ids, file, encoder.vocab_size),
                (file.dtype.str, file.offset, file.length, encoder.vocab_size),
            )
            for file in files
        ]
        checksums = run_scans(self.name, scans, cache)
        checksum = digest(checksums, [file.length for file in files])
        return TokenArray(JoinedIds(files), checksum, files[0].state.path.parent)


def needs_tokenizer_error(name: object, content: str) -> UserError:
    return UserError(
        f"{name} holds {content}, on which no tokenizer can be trained. Set data.tokenizer."
    )
