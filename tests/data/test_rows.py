"""A dataset's rows, empty ones included, come from every file of records that training reads."""

import gzip
import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from sparsetrain import UserError
from sparsetrain.data.rows import read_rows

ROWS = ["", " = Title = \n", None, "Text.\n"]


def write_records(path, records):
    table = pyarrow.Table.from_pylist(records)
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if path.suffix == ".arrow":
        open_writer = pyarrow.ipc.new_file if path.stem == "file" else pyarrow.ipc.new_stream
        with open_writer(path, table.schema) as writer:
            writer.write(table)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(lines.encode()))
    else:
        path.write_text(json.dumps(records, indent=1) if path.suffix == ".json" else lines)


@pytest.mark.parametrize(
    "name", ["file.arrow", "stream.arrow", "a.parquet", "a.jsonl", "array.json", "lines.json.gz"]
)
@pytest.mark.parametrize("field", ["text", "meta.body"])
def test_every_row_is_kept(tmp_path, name, field):
    records = [{"text": row} if field == "text" else {"meta": {"body": row}} for row in ROWS]
    write_records(tmp_path / name, records)
    assert read_rows(str(tmp_path / name), field) == [row or "" for row in ROWS]


def test_a_field_that_is_missing_or_holds_no_text_is_named(tmp_path):
    write_records(tmp_path / "a.jsonl", [{"score": 1}])
    for field in ("score", "body"):
        with pytest.raises(UserError, match=field):
            read_rows(str(tmp_path / "a.jsonl"), field)
