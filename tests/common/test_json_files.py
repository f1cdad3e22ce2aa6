"""JSON as people save it, and as it breaks."""

import json

import pytest

from sparsetrain import UserError
from sparsetrain.common.json_files import read_json, without_repeats


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_ordinary_files_read_like_clean_ones(tmp_path, encoding):
    value, path = {"déjà": ["東京", 1]}, tmp_path / "my é.JSON"
    path.write_text(
        f"\n{json.dumps(value, indent=1, ensure_ascii=False)}\n\n", encoding, newline="\r\n"
    )
    assert read_json(path, 100) == value


def test_the_limits_themselves_pass(tmp_path):
    (tmp_path / "a.json").write_text(text := "[" * 32 + "]" * 32)
    assert read_json(tmp_path / "a.json", 64) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "it is empty"),
        ('{\n"a": 1,\n}', "not JSON.*line [23]"),
        ('{"a": 1, "a": 2}', "a is given twice"),
        ("[" * 33 + "]" * 33, "limit of 32 levels"),
        ("[" * 100_000, "limit of 32 levels"),
        ("1" * 9000, "digits"),
        (" " * 100_001, "limit of 100,000 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        read_json(tmp_path / "a.json", 100_000, without_repeats)
