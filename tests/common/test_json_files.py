"""Reading JSON files: encodings, limits and errors."""

import json

import pytest

from sparsetrain import UserError
from sparsetrain.common.json_files import read_json, reject_duplicate_keys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_encodings_crlf_and_blank_lines_make_no_difference(tmp_path, encoding):
    value = {"déjà": ["東京", 1]}
    text = json.dumps(value, indent=1, ensure_ascii=False)
    path = tmp_path / "my é.JSON"
    path.write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert read_json(path, 100) == value


def test_a_file_exactly_at_the_limits_is_read(tmp_path):
    text = "[" * 32 + "]" * 32
    (tmp_path / "a.json").write_text(text)
    assert read_json(tmp_path / "a.json", 64) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "empty"),
        ('{\n"a": 1,\n}', "not JSON.*line [23]"),
        ('{"a": 1, "a": 2}', r"\ba .*twice"),
        ("[" * 33 + "]" * 33, "32 levels"),
        ("[" * 100_000, "32 levels"),
        ("1" * 9000, "digits"),
        (" " * 100_001, "100,000 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        read_json(tmp_path / "a.json", 100_000, reject_duplicate_keys)
