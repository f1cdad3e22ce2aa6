"""Files, as people save them, and as they break."""

import gzip
import json
import lzma
import re

import pyarrow
import pyarrow.parquet
import pytest

from sparsetrain import UserError
from sparsetrain.data import documents
from sparsetrain.data.sources import find_source

TEXT = "Déjà vu\u2028in 東京,\n\nand one more line.\n"
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in (TEXT, "second"))
COMPRESS = {
    "": lambda data: data,
    ".gz": gzip.compress,
    ".XZ": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(path, field="text"):
    found = [""]
    for piece in find_source(str(path), field).pieces():
        found[-1] += piece.text
        found += [""] * piece.last
    return found[:-1]


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ordinary_files_read_like_clean_ones(tmp_path, compression, encoding, newline):
    cases = {
        "a b.TXT": (TEXT, [TEXT]),
        "a.md": (TEXT, [TEXT]),
        "a.JsonL": (f"\n{LINES}  \n", [TEXT, "second"]),
    }
    for name, (content, expected) in cases.items():
        path = tmp_path / f"{name}{compression}"
        path.write_bytes(COMPRESS[compression](content.replace("\n", newline).encode(encoding)))
        assert read(path) == expected


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"body": [TEXT, None, " ", "last"]}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet", "body") == [TEXT, "last"]
    with pytest.raises(UserError, match=r"a\.parquet: there is no field 'text'.*body"):
        read(tmp_path / "a.parquet")


def test_a_long_document_comes_in_bounded_pieces(tmp_path):
    text = "some words here " * 50_000 + "x" * 100_000
    (tmp_path / "a.txt").write_text(text)
    assert (
        max(len(piece.text) for piece in documents.read_pieces(tmp_path / "a.txt", "text")) <= 2**15
    )
    assert read(tmp_path / "a.txt") == [text]


def test_folders_and_globs(tmp_path, caplog):
    for name in [
        "b.txt",
        "sub/a.md",
        ".git/c.txt",
        "picture.png",
        "run/metrics.jsonl",
        "run/sparsetrain-run.json",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["b.txt", "sub/a.md"]
    assert "picture.png" in caplog.text
    (tmp_path / "sub/loop").unlink()
    assert read(tmp_path / "**/*.[jm]*") == ["sub/a.md"]
    (tmp_path / "run/mine.txt").write_text("mine")
    assert read(tmp_path / "run") == ["mine"]
    (tmp_path / "book [1].txt").write_text("brackets")
    assert read(tmp_path / "book [1].txt") == ["brackets"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0", "a.txt is a binary file"),
        (
            "a.txt",
            b"fine\n" * 100_000 + "café".encode("latin-1"),
            "a.txt, line 100001: not valid UTF-8",
        ),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: broken JSON"),
        ("a.jsonl", b"[" * 100_000, "a.jsonl, line 1: broken JSON"),
        (
            "a.jsonl",
            b'{"texts": "a"}\n',
            "line 1: there is no field 'text'. Set data.text_field. Did you mean texts?",
        ),
        ("a.jsonl", b'{"text": 5}\n', "line 1: the field 'text' is of type int"),
        ("a.jsonl", b'"a"\n', "line 1: expected an object"),
        ("a.txt.gz", gzip.compress(b"words " * 999)[:-12], "Cannot read"),
        ("a.txt.xz", b"not compressed", "Cannot read"),
        ("a.txt.zst", b"not compressed", "Cannot read"),
        ("a.parquet", b"not a table", "as Parquet"),
        ("a.txt", gzip.compress(b"words"), "a.txt holds .gz data"),
        (
            "a.txt",
            b"version https://git-lfs.github.com/spec/v1\nsize 9\n",
            "a.txt is a Git LFS pointer",
        ),
        ("a.jsonl", b'[\n {"text": "a"}\n]', "one whole object on each line"),
        ("a.docx", b"words", "No text found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        read(tmp_path / name)


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_LINE", 50)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a" * 99}))
    with pytest.raises(UserError, match="line 1: longer than the limit"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize("name", ["missing", "missing/a.txt", "*.nothing", "~nobody-here/a", "."])
def test_no_text(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="No text found"):
        read(name)
