"""Read the documents in one file, as pieces of text of bounded length.

Each file type has a reader function and a line in `FILE_TYPES`, at the end of this module. A reader
takes a path and the name of the text field, and yields pieces. It can pass each of its records to
`record_pieces`, or the chunks of one document to `split_document`.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sparsetrain.common.errors import UserError, suggest
from sparsetrain.common.text import COMPRESSIONS, check_text, open_text, text_chunks

MAX_LINE_CHARACTERS = 2**26  # in a JSONL file

_MAX_PIECE_CHARACTERS = 2**15
_PARQUET_BATCH_ROWS = 256
# Matches up to the last place where a word is followed by a space and another word.
_UP_TO_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextPiece(NamedTuple):
    """A document, or a part of a long one. Pieces bound memory, and are tokenized in parallel."""

    text: str
    ends_document: bool


# Cutting documents into pieces


def split_document(chunks: Iterable[str]) -> Iterator[TextPiece]:
    """Yield the pieces of one document, given as consecutive chunks. A blank one yields none.

    Where possible, a cut falls before a space between two words. Tokenizers split there too, so the
    pieces give the same tokens as the whole document would.
    """
    pending = ""
    was_cut = False
    for chunk in chunks:
        pending += chunk
        start = 0
        while len(pending) - start > _MAX_PIECE_CHARACTERS:
            limit = start + _MAX_PIECE_CHARACTERS
            words = _UP_TO_LAST_WORD_GAP.match(pending, start, limit)
            end = words.end() if words else limit
            yield TextPiece(pending[start:end], ends_document=False)
            start = end
            was_cut = True
        pending = pending[start:]
    if was_cut or pending.strip():
        yield TextPiece(pending, ends_document=True)


def record_pieces(record: Any, field: str, location: str) -> Iterator[TextPiece]:
    """Return the pieces of the document in one JSON object or table row.

    Args:
        record: The object or row.
        field: The field that holds the text. A null there counts as an empty document.
        location: Where the record is, such as "a.jsonl, line 3", for error messages.
    """
    if not isinstance(record, dict):
        raise UserError(
            f'{location}: expected an object such as {{"{field}": "..."}}, '
            f"not a {type(record).__name__}."
        )
    if field not in record:
        raise _missing_field_error(field, record, location)
    text = record[field]
    if text is not None and not isinstance(text, str):
        raise UserError(
            f"{location}: the field {field!r} is of type {type(text).__name__}, not text."
        )
    # Scraped text often holds half of an escaped emoji, a lone surrogate that tokenizers refuse.
    return split_document([_SURROGATE.sub("\ufffd", text or "")])


def _missing_field_error(field: str, fields: Iterable[str], location: str) -> UserError:
    return UserError(
        f"{location}: there is no field {field!r}. Set data.text_field. {suggest(field, fields)}"
    )


# Readers


def _read_plain_text(path: Path, field: str) -> Iterator[TextPiece]:
    """Read the whole file as one document. Plain text has no fields."""
    return split_document(text_chunks(path))


def _read_jsonl(path: Path, field: str) -> Iterator[TextPiece]:
    """Read one document from each line."""
    with open_text(path) as stream:
        number = 0
        while line := stream.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            location = f"{path}, line {number}"
            check_text(line, path, number)
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{location}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
                )
            line = line.lstrip("\ufeff")  # files joined with cat keep their byte order marks
            if line.strip():
                yield from record_pieces(_parse_json_line(line, location), field, location)


def _parse_json_line(line: str, location: str) -> Any:
    try:
        return json.loads(line, strict=False)  # allows raw tabs and the like inside strings
    except json.JSONDecodeError as error:
        message = f"{location}: broken JSON at column {error.pos + 1}: {error.msg}."
        if line.strip() in ("[", "{"):  # the first line of an indented JSON file
            message += " JSONL has one whole object on each line."
        raise UserError(message) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: broken JSON: {error}.") from error


def _read_parquet(path: Path, field: str) -> Iterator[TextPiece]:
    """Read one document from each row."""
    import pyarrow
    import pyarrow.parquet

    try:
        # With these settings pyarrow streams a row group, and does not load the whole of it.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            if field not in table.schema_arrow.names:
                raise _missing_field_error(field, table.schema_arrow.names, str(path))
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=[field])
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield from record_pieces(row, field, f"{path}, row {number}")
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error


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
    """

    name: str
    read: Callable[[Path, str], Iterator[TextPiece]]
    has_fields: bool
    compressible: bool


PLAIN_TEXT = FileType("text", _read_plain_text, has_fields=False, compressible=True)

FILE_TYPES = {
    ".txt": PLAIN_TEXT,
    ".md": PLAIN_TEXT,
    ".jsonl": FileType("jsonl", _read_jsonl, has_fields=True, compressible=True),
    ".parquet": FileType("parquet", _read_parquet, has_fields=True, compressible=False),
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
        f"{', '.join(compressible)} (each also as {' or '.join(COMPRESSIONS)}), "
        f"and {', '.join(others)}"
    )
