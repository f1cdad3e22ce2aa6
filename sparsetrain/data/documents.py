"""Read the documents in one file.

Each file type has a reader function and a line in `FILE_TYPES`, at the end of this module. A reader
takes a path and the name of the text field, and yields pieces. It can pass the chunks of one
document to `split_document`. A reader of records yields those, and goes through `_record_type`.
"""

import codecs
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sparsetrain.common.errors import UserError
from sparsetrain.common.text import (
    COMPRESSIONS,
    check_text,
    is_text,
    open_text,
    read_small_text,
    text_chunks,
)
from sparsetrain.data.records import (
    MAX_PIECE_CHARACTERS,
    Piece,
    TextPiece,
    needed_columns,
    record_pieces,
    split_document,
)

MAX_LINE_CHARACTERS = 2**26  # in a JSONL or CSV file
MAX_JSON_CHARACTERS = 2**28  # in a JSON array, which is read whole

_JSON = json.JSONDecoder(strict=False)  # allows raw tabs and the like inside strings
_TABLE_BATCH_ROWS = 256
_LINE_END_SEARCH_BYTES = 2**22
_SHARED_BYTES = 2**12  # Two shards of one plain text overlap by about this much.
# A span may start after a space or a line, but not at what would be dropped as a byte order mark.
_GAP = re.compile(rb"[ \n](?=[^\xef])")

Records = Iterator[tuple[Any, object]]
"""Each JSON value or table row of a file, with what prints as its place."""


# Plain text and JSON


class _Line(NamedTuple):
    """The line `offset`, counted from 1 at the byte `start` of a file."""

    path: Path
    start: int
    offset: int

    @property
    def number(self) -> int:
        """The line's number in the whole file. This reads the file, so only an error asks."""
        if not self.start:
            return self.offset
        with open_text(self.path, range(self.start)) as earlier:
            chunks = iter(partial(earlier.read, MAX_PIECE_CHARACTERS), "")
            return sum(chunk.count("\n") for chunk in chunks) + self.offset

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"


def _can_seek(path: Path) -> bool:
    """Return whether a text file can be read from its middle, as uncompressed UTF-8 can."""
    with path.open("rb") as stream:
        is_wide = stream.read(4).startswith((codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE))
    return not is_wide and path.suffix.lower() not in COMPRESSIONS


class _TextSpan(NamedTuple):
    """A shard's own bytes of a plain text, between those that it shares with its neighbours."""

    shared_before: range
    own: range
    shared_after: range


def _read_plain_text(path: Path, field: str, span: _TextSpan | None = None) -> Iterator[Piece]:
    """Read the whole file as one document, or a span of that. Plain text has no fields."""
    if span is None:
        yield from split_document(text_chunks(path))
        return
    if span.shared_before:
        text = "".join(_span_chunks(path, span.shared_before))
        yield TextPiece(text, ends_document=False, is_shared=True)
    # A cut is checked against the piece after it, so the short last chunk joins the one before.
    text = ""
    for chunk in _span_chunks(path, span.own):
        if text and len(chunk) == MAX_PIECE_CHARACTERS:
            yield TextPiece(text, ends_document=False)
            text = ""
        text += chunk
    yield TextPiece(text, ends_document=False)
    text = "".join(_span_chunks(path, span.shared_after))
    yield TextPiece(text, ends_document=True, is_shared=bool(span.shared_after))


def _span_chunks(path: Path, span: range) -> Iterator[str]:
    with open_text(path, span) as stream:
        offset = 1
        while chunk := stream.read(MAX_PIECE_CHARACTERS):
            if not is_text(chunk):
                check_text(chunk, path, _Line(path, span.start, offset).number)
            offset += chunk.count("\n")
            yield chunk


def _split_plain_text(path: Path, count: int) -> list[_TextSpan]:
    """Return up to `count` spans of a plain text."""
    if not _can_seek(path):
        return []
    size = path.stat().st_size
    shared = [range(0)]
    with path.open("rb") as stream:
        for index in range(1, count):
            start = _next_gap(stream, size * index // count)
            stop = start and _next_gap(stream, start + _SHARED_BYTES)
            if start and stop and start > shared[-1].stop:
                shared.append(range(start, stop))
    shared.append(range(size, size))
    return [
        _TextSpan(before, range(before.stop, after.start), after)
        for before, after in itertools.pairwise(shared)
    ]


def _next_gap(stream: BinaryIO, position: int) -> int | None:
    """Return the start of the first word or line soon after `position`, if there is one."""
    stream.seek(position)
    gap = _GAP.search(stream.read(MAX_PIECE_CHARACTERS))
    return position + gap.end() if gap else None


def _checked_lines(path: Path, span: range | None = None) -> Iterator[tuple[str, _Line]]:
    """Yield each line of a file, or of a span of its bytes, with its place."""
    start = span.start if span else 0
    with open_text(path, span) as stream:
        for offset, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARACTERS + 1), "")):
            location = _Line(path, start, offset + 1)
            if start + offset == 0 or not is_text(line):
                check_text(line, path, location.number)
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{location}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
                )
            yield line, location


def _read_jsonl(path: Path, field: str, span: range | None = None) -> Records:
    """Read one record from each line, of the whole file or of a span of its bytes."""
    for line, location in _checked_lines(path, span):
        line = line.lstrip("\ufeff")  # files joined with cat keep their byte order marks
        if line.strip():
            yield _parse_json_line(line, location), location


def _parse_json_line(line: str, location: object) -> Any:
    try:
        return _JSON.decode(line)
    except json.JSONDecodeError as error:
        message = f"{location}: broken JSON at column {error.pos + 1}: {error.msg}."
        if line.strip() in ("[", "{"):  # the first line of an indented JSON file
            message += " JSONL has one whole object on each line."
        raise UserError(message) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: broken JSON: {error}.") from error


def _split_lines(path: Path, count: int) -> list[range]:
    """Return up to `count` spans of bytes, each of whole lines."""
    if not _can_seek(path):
        return []
    size = path.stat().st_size
    cuts = {0, size}
    with path.open("rb") as stream:
        for index in range(1, count):
            stream.seek(size * index // count)
            if stream.readline(_LINE_END_SEARCH_BYTES).endswith(b"\n"):
                cuts.add(stream.tell())
    return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))


def _has_json_lines(path: Path) -> bool:
    start = next(text_chunks(path), "").lstrip()
    return not start.startswith("[") and start.partition("\n")[0].strip() != "{"


def _split_json(path: Path, count: int) -> list[range]:
    return _split_lines(path, count) if _can_seek(path) and _has_json_lines(path) else []


def _read_json(path: Path, field: str, span: range | None = None) -> Records:
    """Read an array of records, one indented record, or lines, which C4 names `.json.gz`."""
    if _has_json_lines(path):
        yield from _read_jsonl(path, field, span)
        return
    text = read_small_text(path, MAX_JSON_CHARACTERS)
    try:
        content = _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: broken JSON: {error}.") from error
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield record, f"{path}, item {number}"


# Tables


def _read_csv(path: Path, field: str, delimiter: str) -> Records:
    """Read one record from each row below the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = (line for line, _ in _checked_lines(path))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    rows = filter(None, reader)  # A blank line is an empty row.
    try:
        header = next(rows, [])
        for row in rows:
            location = f"{path}, line {reader.line_num}"
            record = dict(zip(header, row, strict=False))
            if len(row) != len(header):
                needed_columns(field, header, location)  # Another delimiter is the likelier cause.
                raise UserError(f"{location}: {len(row)} values under {len(header)} headings.")
            yield record, location
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: broken CSV: {error}.") from error


@contextlib.contextmanager
def _open_table(path: Path, kind: str) -> Iterator[Any]:
    """Open a file for pyarrow, which takes no name that is not UTF-8, and explain its errors."""
    import pyarrow

    try:
        with path.open("rb") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise UserError(f"{path} holds text that is not valid UTF-8.") from error
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as {kind}: {error}") from error


def _batch_rows(batches: Iterable[Any], path: Path, first: int = 1) -> Records:
    """Read one record from each row of Arrow's record batches. The first has number `first`."""
    rows = (
        row
        for batch in batches
        for start in range(0, len(batch), _TABLE_BATCH_ROWS)
        for row in batch.slice(start, _TABLE_BATCH_ROWS).to_pylist()
    )
    for number, row in enumerate(rows, first):
        yield row, f"{path}, row {number}"


def _read_parquet(path: Path, field: str, span: range | None = None) -> Records:
    """Read one record from each row, of the whole file or of a span of its row groups."""
    import pyarrow.parquet

    with _open_table(path, "Parquet") as stream:
        # With these settings pyarrow streams a row group, and does not load the whole of it.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        columns = needed_columns(field, table.schema_arrow.names, path)
        earlier_groups = range(span.start if span else 0)
        earlier_rows = sum(table.metadata.row_group(group).num_rows for group in earlier_groups)
        batches = table.iter_batches(_TABLE_BATCH_ROWS, span, columns, use_threads=False)
        yield from _batch_rows(batches, path, earlier_rows + 1)


def _split_row_groups(path: Path, count: int) -> list[range]:
    """Return up to `count` spans of a Parquet file's row groups."""
    import pyarrow.parquet

    with _open_table(path, "Parquet") as stream:
        groups = pyarrow.parquet.read_metadata(stream).num_row_groups
    cuts = sorted({groups * index // count for index in range(count + 1)})
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


def _read_arrow(path: Path, field: str) -> Records:
    """Read one record from each row of an Arrow stream, as `save_to_disk` writes, or file."""
    import pyarrow.ipc

    with _open_table(path, "Arrow") as stream:
        if stream.peek().startswith(b"ARROW1"):
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = pyarrow.ipc.open_stream(stream)
        columns = needed_columns(field, table.schema.names, path)
        yield from _batch_rows((batch.select(columns) for batch in batches), path)


# The table of file types


@dataclass(frozen=True)
class FileType:
    """How to read one type of file.

    Attributes:
        name: The type's name. It is a part of the token cache's keys, so it must never change.
        read: The reader, which takes a path and the name of the text field.
        has_fields: Whether the text field matters. If so, it too is a part of the cache's keys.
        compressible: Whether the file may be compressed as a whole, as in `a.jsonl.gz`. The reader
            must then open it through `common.text`.
        split: A function that divides a file into up to so many spans, or into none if it cannot.
            The reader must then take such a span as its third argument.
        since: The first version of the reading rules that takes such files.
        read_records: The reader of the records behind `read`, if the file consists of records.
    """

    name: str
    read: Callable[..., Iterator[Piece]]
    has_fields: bool = True
    compressible: bool = True
    split: Callable[[Path, int], list[Any]] | None = None
    since: int = 2
    read_records: Callable[..., Records] | None = None


def _record_type(name: str, read_records: Callable[..., Records], **options: Any) -> FileType:
    """Return a type of file in which each record holds one document."""
    read = partial(_read_record_pieces, read_records)
    return FileType(name, read, read_records=read_records, **options)


def _read_record_pieces(
    read_records: Callable[..., Records], path: Path, field: str, *span: Any
) -> Iterator[Piece]:
    for record, location in read_records(path, field, *span):
        yield from record_pieces(record, field, location)


PLAIN_TEXT = FileType("text", _read_plain_text, has_fields=False, split=_split_plain_text, since=1)

FILE_TYPES = {
    ".txt": PLAIN_TEXT,
    ".md": PLAIN_TEXT,
    ".jsonl": _record_type("jsonl", _read_jsonl, split=_split_lines, since=1),
    ".json": _record_type("json", _read_json, split=_split_json),
    ".csv": _record_type("csv", partial(_read_csv, delimiter=",")),
    ".tsv": _record_type("tsv", partial(_read_csv, delimiter="\t")),
    ".parquet": _record_type(
        "parquet", _read_parquet, compressible=False, split=_split_row_groups, since=1
    ),
    ".arrow": _record_type("arrow", _read_arrow, compressible=False),
}


def find_file_type(path: Path) -> FileType | None:
    """Return the type that a file's name implies, or None if we do not read such files."""
    suffix = path.suffix.lower()
    if suffix not in COMPRESSIONS:
        return FILE_TYPES.get(suffix)
    inner_type = FILE_TYPES.get(Path(path.stem).suffix.lower())
    return inner_type if inner_type and inner_type.compressible else None


def describe_file_types() -> str:
    """Return a list of the suffixes that we read, for an error message."""
    compressible = [suffix for suffix, file_type in FILE_TYPES.items() if file_type.compressible]
    others = [suffix for suffix in FILE_TYPES if suffix not in compressible]
    return (
        f"{', '.join(compressible)} (each also as {' or '.join(COMPRESSIONS)}), {', '.join(others)}"
    )
