"""Read the documents in one file, a bounded amount at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sparsetrain.common.errors import UserError, suggest
from sparsetrain.common.text import COMPRESSIONS, check_text, open_text, text_chunks

READABLE = ".txt, .md and .jsonl (each also as .gz, .xz or .zst), and .parquet"
MAX_LINE = 2**26  # characters in one JSONL line

_PIECE = 2**15
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    """Part of a document, small enough to tokenize in parallel."""

    text: str
    last: bool


def file_kind(path: Path) -> str | None:
    """Return `text`, `jsonl` or `parquet`; or None for a name that we do not read."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return "parquet"
    if suffix in COMPRESSIONS:
        suffix = Path(path.stem).suffix.lower()
    return {".txt": "text", ".md": "text", ".jsonl": "jsonl"}.get(suffix)


def _pieces(chunks: Iterable[str]) -> Iterator[Piece]:
    """Cut one document before a space between two words, where tokenizers cut too. A blank one gives nothing."""
    rest, started = "", False
    for chunk in chunks:
        rest += chunk
        start = 0
        while len(rest) - start > _PIECE:
            gap = _LAST_WORD_GAP.match(rest, start, start + _PIECE)
            end = gap.end() if gap else start + _PIECE
            yield Piece(rest[start:end], False)
            start, started = end, True
        rest = rest[start:]
    if started or rest.strip():
        yield Piece(rest, True)


def record_pieces(record: Any, field: str, where: str) -> Iterator[Piece]:
    """Yield the document in one JSON object or table row. A null counts as an empty document."""
    if not isinstance(record, dict):
        raise UserError(
            f'{where}: expected an object such as {{"{field}": "..."}}, not a {type(record).__name__}.'
        )
    if field not in record:
        raise _missing_field(field, record, where)
    text = record[field]
    if text is not None and not isinstance(text, str):
        raise UserError(f"{where}: the field {field!r} is of type {type(text).__name__}, not text.")
    # Scraped text holds halves of escaped emoji, which no tokenizer takes.
    return _pieces([_SURROGATE.sub("\ufffd", text or "")])


def _missing_field(field: str, fields: Iterable[str], where: str) -> UserError:
    return UserError(
        f"{where}: there is no field {field!r}. Set data.text_field. {suggest(field, fields)}"
    )


def _jsonl_pieces(path: Path, field: str) -> Iterator[Piece]:
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
            where = f"{path}, line {number}"
            check_text(line, path, number)
            if len(line) > MAX_LINE:
                raise UserError(f"{where}: longer than the limit of {MAX_LINE:,} characters.")
            line = line.lstrip("\ufeff")  # files joined with cat keep their byte order marks
            if not line.strip():
                continue
            try:
                record = json.loads(line, strict=False)
            except json.JSONDecodeError as error:
                advice = (
                    " JSONL has one whole object on each line."
                    if line.strip() in ("[", "{")
                    else ""
                )
                raise UserError(
                    f"{where}: broken JSON at column {error.pos + 1}: {error.msg}.{advice}"
                ) from error
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where}: broken JSON: {error}.") from error
            yield from record_pieces(record, field, where)


def _parquet_pieces(path: Path, field: str) -> Iterator[Piece]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            if field not in table.schema_arrow.names:
                raise _missing_field(field, table.schema_arrow.names, str(path))
            rows = (
                row
                for batch in table.iter_batches(256, columns=[field])
                for row in batch.to_pylist()
            )
            for number, row in enumerate(rows, 1):
                yield from record_pieces(row, field, f"{path}, row {number}")
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error


def read_pieces(path: Path, field: str) -> Iterator[Piece]:
    """A line of JSONL or a row of Parquet is one document, and so is the whole of any other file."""
    kind = file_kind(path)
    if kind == "jsonl":
        return _jsonl_pieces(path, field)
    return _parquet_pieces(path, field) if kind == "parquet" else _pieces(text_chunks(path))
