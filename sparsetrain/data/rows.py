"""Read a source of text as the rows of a dataset, with the empty ones that training leaves out."""

import io
from pathlib import Path
from typing import Any

from sparsetrain.common.errors import UserError, first_line
from sparsetrain.common.text import text_chunks
from sparsetrain.data.documents import PLAIN_TEXT, find_file_type
from sparsetrain.data.hub import HubDataset
from sparsetrain.data.records import field_value, replace_surrogates
from sparsetrain.data.sources import LocalFiles, find_source


def read_rows(name: str, field: str) -> list[str]:
    """Return all rows of the source that `--data` names.

    In plain text, each line is a row with its newline, and a blank line is an empty row. That is
    how WikiText's files became the rows of its dataset.
    """
    source = find_source(name, field)
    try:
        if isinstance(source, LocalFiles):
            rows = [row for path in source.paths for row in _read_file(path, field)]
        elif isinstance(source, HubDataset):
            import datasets

            dataset = datasets.load_dataset(
                source.repository,
                source.subset,
                split=source.split,
                revision=source.revision,
                streaming=True,
            )
            rows = [field_value(row, field, name) for row in dataset]
        else:
            raise UserError(f"{name} has no rows of text.")
    except UserError:
        raise
    except (KeyError, OSError, ValueError) as error:
        raise UserError(f"Cannot read the rows of {name}: {first_line(error)}") from error
    if not all(isinstance(row, str | None) for row in rows):
        raise UserError(f"The field {field!r} of {name} holds something other than text.")
    return [replace_surrogates(row or "") for row in rows]


def _read_file(path: Path, field: str) -> list[Any]:
    file_type = find_file_type(path) or PLAIN_TEXT
    if not file_type.has_fields:
        lines = io.StringIO("".join(text_chunks(path)))
        return [line if line.strip() else "" for line in lines]
    if file_type.read_records is None or file_type.name in ("csv", "tsv"):
        raise UserError(f"{path} cannot keep empty rows apart. Use text, JSONL, Parquet or Arrow.")
    records = file_type.read_records(path, field)
    return [field_value(record, field, location) for record, location in records]
