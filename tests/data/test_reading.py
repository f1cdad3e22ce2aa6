"""Reading documents from files, folders and globs, and the errors for bad ones."""

import gzip
import json
import lzma
import os

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from sparsetrain import UserError
from sparsetrain.data import documents
from sparsetrain.data.data_source import SourceRecord
from sparsetrain.data.sources import find_source

TEXT = "Déjà vu\u2028in 東京,\n\nand one more line.\n"
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in (TEXT, "second"))
COMPRESS = {
    "": lambda data: data,
    ".gz": gzip.compress,
    ".XZ": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(path, field="text", rules=2):
    """Return the documents of a source, each joined from its pieces."""
    texts = []
    current = ""
    for piece in find_source(str(path), field, record=SourceRecord(rules)).pieces():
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
        "lines.json": (LINES, [TEXT, "second"]),
        "array.json": (json.dumps([{"text": TEXT}, {"text": "2"}], indent=1), [TEXT, "2"]),
        "one.json": (json.dumps({"text": TEXT}, indent=1), [TEXT]),
        "a.csv": (f'id,text\n1,"{TEXT}"\n\n2,\n3,"a ""b"""\n', [TEXT, 'a "b"']),
        "a.tsv": ("text\tid\n007\t1\n", ["007"]),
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
        ("a.json", b'[{"text": "a"},\n {"text": }]', "JSON.*line 2"),
        ("a.json", b'[{"text": "a"}, 3]', r"item 2: .*object"),
        ("a.jsonl", b'{"messages": [{"from": "a"}]}', "line 1: message 1 .*'role'"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "line 1: .*whole numbers"),
        ("a.csv", b"id,text\n1,a\n2,a, b\n", "line 3: 3 values under 2"),
        ("a.csv", b'id,text\n1,"never closed\n', "line 2: .*CSV"),
        ("a.csv", b"id;text\n1;a, b\n", "no field 'text'.*id;text"),
        ("a.arrow", b"not a table", "as Arrow"),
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


def test_arrow_from_save_to_disk_gives_its_training_split_once(tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    splits = {"train": {"text": [TEXT, "b", "c"]}, "test": {"text": ["held out"]}}
    splits = datasets.DatasetDict({k: datasets.Dataset.from_dict(v) for k, v in splits.items()})
    splits.save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "set").map(dict)  # This leaves a copy beside the rows.
    assert list((tmp_path / "set/train").glob("cache-*.arrow"))
    assert read(tmp_path / "set") == [TEXT, "b", "c"]
    assert read(tmp_path / "set/test") == ["held out"]
    assert "skipping" not in caplog.text
    pyarrow.feather.write_feather(pyarrow.table({"text": [TEXT]}), tmp_path / "a.arrow")
    assert read(tmp_path / "a.arrow") == [TEXT]


def test_a_nested_field(tmp_path):
    records = [{"meta": {"parts": ["a", TEXT]}}, {"meta": None}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for name in ("a.json", "a.parquet"):
        assert read(tmp_path / name, "meta.parts.1") == [TEXT]
        with pytest.raises(UserError, match=r"'meta\.part'.* meta\.parts\?"):
            read(tmp_path / name, "meta.part")


def test_parquet_with_bad_utf8_and_a_name_in_latin_1(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": [TEXT]}), tmp_path / "a.parquet")
    (tmp_path / "a.parquet").rename(tmp_path / os.fsdecode(b"caf\xe9.parquet"))
    assert read(tmp_path) == [TEXT]
    column = pyarrow.array([b"caf\xe9"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet .*UTF-8"):
        read(tmp_path)


CARD = "---\npretty_name: A\nconfigs: []\n---\nA card."


@pytest.mark.parametrize(
    ("files", "expected", "under_first_rules"),
    [
        ({"README.md": "card", "en/a.json": '{"text": "a"}'}, ["a"], ["card"]),
        ({"README.md": "card", "LICENSE.txt": "l", "a.jsonl": LINES}, [TEXT, "second"], None),
        ({"README_zh.md": "r", "TERMS_OF_USE.md": "t", "a.json": '{"text": "a"}'}, ["a"], None),
        ({"README.md": CARD, "a.txt": "a"}, ["a"], [CARD, "a"]),
        ({"README.md": "prose", "a.md": "a", "b.png": ""}, ["prose", "a"], ["prose", "a"]),
        ({"a.txt": "a", "b.json": "{", "c.csv": "id\n1", "d.bin": ""}, ["a"], ["a"]),
        ({"a.json": '{"text": "a"}', "manifest.json": '["a.json"]'}, ["a"], None),
    ],
)
def test_a_folder_gives_its_data_and_not_what_describes_it(
    tmp_path, files, expected, under_first_rules
):
    (tmp_path / "en").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert read(tmp_path) == expected
    assert under_first_rules is None or read(tmp_path, rules=1) == under_first_rules


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [("a.tar", "", "No text found"), ("a.json", '{"body": "a"}', "body"), ("a.json", "[", "JSON")],
)
def test_a_card_does_not_stand_in_for_unreadable_data(tmp_path, name, content, pattern):
    (tmp_path / "README.md").write_text("card")
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=pattern):
        read(tmp_path)


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "*/a.txt"])
def test_an_unreadable_subfolder_is_named(tmp_path, monkeypatch, pattern):
    for name in ("open", "shut"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    scandir = os.scandir

    def refuse_shut(path):  # Real permissions would not bind root.
        if str(path).rstrip("/.").endswith("shut"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_shut)
    with pytest.raises(UserError, match=r"shut/?: Permission denied"):
        read(tmp_path / pattern)
    assert read(tmp_path, rules=1) == ["open"]


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "*/a.txt"])
def test_a_link_to_a_folder_that_is_gone_is_named(tmp_path, pattern):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/a.txt").write_text("here")
    (tmp_path / "away").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=r"away .*unmounted"):
        read(tmp_path / pattern)
    assert read(tmp_path / "h*/a.txt") == read(tmp_path, rules=1) == ["here"]


def test_a_damaged_shard_is_not_taken_for_metadata(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(LINES.encode()))
    (tmp_path / "c.json.gz").write_bytes(gzip.compress(LINES.encode())[:30])
    with pytest.raises(UserError, match=r"c\.json\.gz"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "warns"),
    [
        (["c4-train.0.txt", "c4-validation.0.txt"], True),
        (["train.txt", "test.txt"], True),
        (["train.txt", "latest_values.txt"], False),
        (["val-0.txt", "val-1.txt"], False),
    ],
)
def test_held_out_files_among_the_training_files_get_a_warning(tmp_path, caplog, names, warns):
    (tmp_path / "train").mkdir()
    for name in names:
        (tmp_path / "train" / name).write_text(name)
    assert read(tmp_path) == sorted(names)
    assert (names[1] in caplog.text) == warns


def test_a_message_that_calls_a_tool_needs_no_content(tmp_path):
    message = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [message]}))
    (chat,) = find_source(str(tmp_path / "a.jsonl"), "text").pieces()
    assert chat.messages == [message | {"content": ""}]
