"""Files that earlier releases stored. Never write them anew: a new version of a format gets a new folder.

Runs, Hessians and thresholds are opened by the tests of their own packages.
"""

import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from compress_cases import TEXT, distance
from models.tiny import END

import sparsetrain
from sparsetrain import UserError, compress
from sparsetrain.atlas import records
from sparsetrain.compress import quantize_run
from sparsetrain.data import tokens
from sparsetrain.data.corpus import prepare_corpus
from sparsetrain.data.settings import DataSettings
from sparsetrain.models import load_model

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored"
MODEL, IDS = STORED / "hessians-1" / "model", torch.arange(24).view(3, 8)


def current_versions():
    found, package = {}, Path(sparsetrain.__file__).parent
    for path in package.rglob("*.py"):
        if path.name != "versions.py" and re.search(r"\bstamp\(", path.read_text()):
            module = importlib.import_module(
                ".".join(path.relative_to(package.parent).with_suffix("").parts)
            )
            found |= getattr(module, "_VERSIONS", None) or {module._FORMAT: module._VERSION}
    return found


def stamps(tree):
    if isinstance(tree, dict) and str(tree.get("format")).startswith("sparsetrain/"):
        yield tree["format"].removeprefix("sparsetrain/"), tree["version"]
    for child in (
        tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    ):
        yield from stamps(child)


def test_every_version_of_every_format_is_stored_and_listed():
    files, current = [path for path in STORED.rglob("*") if path.is_file()], current_versions()
    trees = [json.loads(path.read_bytes()) for path in files if path.suffix == ".json"]
    trees += [
        torch.load(path, weights_only=True) for path in files if path.suffix in (".ckpt", ".pt")
    ]
    assert set(stamps(trees)) == {
        (name, old + 1) for name, version in current.items() for old in range(version)
    }
    listed = re.findall(r"`([a-z-]+)` (\d+) \|", (ROOT / "docs/formats.md").read_text())
    assert {name: int(version) for name, version in listed} == current


@pytest.mark.parametrize(
    ("version", "ops"), [(1, ["matmul", "gram"]), (2, ["matmul", "gram", "spmm"])]
)
def test_an_atlas_opens_and_keeps_its_records_when_it_is_written_again(own_atlas, version, ops):
    shutil.copytree(STORED / f"atlas-{version}", own_atlas.parent)
    found = records.records()
    assert [record.op for record in found] == ops
    assert (found[0].shape, found[0].path, found[0].speedup) == ((16384,) * 3, "strassen", 0.7998)
    records.store([])
    assert records.read_file(own_atlas) == found


def test_a_token_cache_opens_and_holds_its_text(tmp_path):
    (folder,) = (STORED / "token-cache-1" / "tokens").iterdir()
    stored, checksum = tokens.open_tokens(folder)
    tokenizer = str(STORED / "checkpoint-1" / "tokenizer")
    anew = prepare_corpus(
        DataSettings(path=str(TEXT), tokenizer=tokenizer, seq_len=8, cache_dir=str(tmp_path)), 0, 1
    )
    assert anew.tokenizer.decode(stored.tolist()) == TEXT.read_text() + END
    assert tokens.open_tokens(anew.caches[0])[1] == checksum


def test_an_unfinished_model_is_finished_without_redoing_its_block(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "unfinished-model-1", tmp_path / "job")
    monkeypatch.setattr(
        quantize_run, "quantize_block", lambda *_: pytest.fail("the stored block was not used")
    )
    assert (
        len(compress.quantize(MODEL, IDS, folder / "out", group_size=0, device="cpu").layers) == 7
    )
    assert distance(load_model(folder / "out")(IDS).logits, load_model(MODEL)(IDS).logits) < 0.2


def test_a_packed_model_opens_and_computes_nearly_what_its_source_does():
    assert (
        0
        < distance(load_model(STORED / "pack-quantized")(IDS).logits, load_model(MODEL)(IDS).logits)
        < 0.2
    )


@pytest.mark.parametrize(
    ("setting", "changed", "message"),
    [
        ('"symmetric": false', '"symmetric": true', "zero points"),
        ('"num_bits": 4', '"num_bits": 8', "has shape"),
    ],
)
def test_packed_weights_under_another_config_are_refused(tmp_path, setting, changed, message):
    compress.quantize(MODEL, IDS, tmp_path / "out", group_size=8, symmetric=False, device="cpu")
    config = tmp_path / "out" / "config.json"
    config.write_text(config.read_text().replace(setting, changed))
    with pytest.raises(UserError, match=f"does not fit its config.*{message}"):
        load_model(tmp_path / "out")
