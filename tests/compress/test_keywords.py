"""The Python functions take the commands' options about text, and name their own keywords."""

import json

import pytest
from compress_cases import TEXT
from models.tiny import tiny_model, tiny_tokenizer

from sparsetrain import UserError, compress


@pytest.mark.parametrize("name", ["quantize", "prune", "calibrate_thresholds", "compute_hessians"])
def test_text_field_chooses_the_column(tmp_path, name):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"title": "a", "body": TEXT.read_text()}))
    model = tiny_model("llama")
    function = getattr(compress, name)
    options = {"samples": 2, "seq_len": 8, "device": "cpu", "keep_special_tokens": True}
    options["tokenizer"] = tiny_tokenizer()
    with pytest.raises(UserError, match="`text_field`") as error:
        function(model, rows, tmp_path / "out", **options)
    assert " --" not in str(error.value)
    function(model, rows, tmp_path / "out", text_field="body", **options)
    assert any((tmp_path / "out").glob("*.safetensors"))
