"""Reading documents from files, folders and globs, and the errors for bad ones."""

import gzip
import json
import lzma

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
    """Return the documents of a source, each joined from its pieces."""
    texts = []
    current = ""
    for piece in find_source(str(path), field).pieces():
        current += piece.text
        if piece.ends_document:
            texts.append(current)
            current = ""
    return texts


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_compression_encoding_and_line_endings_make_no_difference(
    tmp_path, compression, encoding, newline
):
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
    with pytest.raises(UserError, match=r"a\.parquet: .*'text'.*body"):
        read(tmp_path / "a.parquet")


def test_a_long_document_comes_in_bounded_pieces(tmp_path):
    text = "some words here " * 50_000 + "x" * 100_000
    (tmp_path / "a.txt").write_text(text)
    pieces = find_source(str(tmp_path / "a.txt"), "text").pieces()
    assert max(len(piece.text) for piece in pieces) <= 2**15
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
    ("name", "content", "pattern"),
    [
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0", "binary file"),
        ("a.txt", b"fine\n" * 100_000 + "café".encode("latin-1"), "line 100001: .*UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3: .*JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1: .*JSON"),
        ("a.jsonl", b'{"texts": "a"}\n', r"line 1: .*'text'.*data\.text_field.* texts\?"),
        ("a.jsonl", b'{"text": 5}\n', r"line 1: .*'text'.*\bint\b"),
        ("a.jsonl", b'"a"\n', r"line 1: .*object.*\bstr\b"),
        ("a.txt.gz", gzip.compress(b"words " * 999)[:-12], "Cannot read"),
        ("a.txt.xz", b"not compressed", "Cannot read"),
        ("a.txt.zst", b"not compressed", "Cannot read"),
        ("a.parquet", b"not a table", "as Parquet"),
        ("a.txt", gzip.compress(b"words"), r"\.gz data"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS"),
        ("a.jsonl", b'[\n {"text": "a"}\n]', "line 1: .*JSONL"),
        ("a.docx", b"words", r"extension.*\.jsonl.*\.parquet"),
        ("a.parquet.gz", gzip.compress(b"table"), "extension"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, name, content, pattern):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=pattern) as error:
        read(tmp_path / name)
    assert name in str(error.value)


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_LINE_CHARACTERS", 50)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a" * 99}))
    with pytest.raises(UserError, match=r"line 1: .*50 characters"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize("name", ["missing", "missing/a.txt", "*.nothing", "~nobody-here/a", "."])
def test_no_text(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="No text found"):
        read(name)
