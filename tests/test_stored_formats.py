"""Files that earlier releases stored must still open.

Never regenerate those in tests/stored: a new version of a format gets a new folder.
Runs, Hessians and thresholds are opened by the tests of their own packages.
"""

import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from compress_cases import TEXT, relative_distance
from models.tiny import EOS_TOKEN

import sparsetrain
from sparsetrain import UserError, compress
from sparsetrain.atlas import records
from sparsetrain.common.versions import format_header
from sparsetrain.compress.quantization import method
from sparsetrain.data import token_cache, workers
from sparsetrain.data.corpus import prepare_corpus
from sparsetrain.data.settings import DataSettings
from sparsetrain.models import load_model

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored"
MODEL = STORED / "hessians-1" / "model"
IDS = torch.arange(24).view(3, 8)


def current_versions():
    """Return the version of each format, from the constants of the modules that write a header."""
    package = Path(sparsetrain.__file__).parent
    versions = {}
    for path in package.rglob("*.py"):
        if "sparsetrain.common.versions" not in path.read_text():
            continue
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        module = importlib.import_module(name)
        if any(value is format_header for value in vars(module).values()):
            versions |= getattr(module, "_VERSIONS", None) or {module._FORMAT: module._VERSION}
    return versions


def format_headers(tree):
    """Yield the name and the version of every format header in nested dicts and lists."""
    if isinstance(tree, dict):
        if str(tree.get("format")).startswith("sparsetrain/"):
            yield tree["format"].removeprefix("sparsetrain/"), tree["version"]
        yield from format_headers(list(tree.values()))
    elif isinstance(tree, list):
        for child in tree:
            yield from format_headers(child)


def test_every_version_of_every_format_is_stored_and_listed():
    current = current_versions()
    files = [path for path in STORED.rglob("*") if path.is_file()]
    trees = [json.loads(path.read_bytes()) for path in files if path.suffix == ".json"]
    trees += [
        torch.load(path, weights_only=True) for path in files if path.suffix in (".ckpt", ".pt")
    ]
    all_versions = {
        (name, version) for name, newest in current.items() for version in range(1, newest + 1)
    }
    assert set(format_headers(trees)) == all_versions
    listed = re.findall(
        r"`([a-z-]+)` (\d+) \|", (ROOT / "docs/reference/file-formats.md").read_text()
    )
    assert {name: int(version) for name, version in listed} == current


@pytest.mark.parametrize(
    ("version", "ops"), [(1, ["matmul", "gram"]), (2, ["matmul", "gram", "spmm"])]
)
def test_an_atlas_opens_and_keeps_its_records_when_it_is_written_again(own_atlas, version, ops):
    shutil.copytree(STORED / f"atlas-{version}", own_atlas.parent)
    loaded = records.load_records()
    assert [record.op for record in loaded] == ops
    assert (loaded[0].shape, loaded[0].path, loaded[0].speedup) == (
        (16384,) * 3,
        "strassen",
        0.7998,
    )
    records.store_records([])
    assert records.read_atlas(own_atlas) == loaded


@pytest.mark.parametrize(("version", "outdated"), [(2, [True, True, False]), (3, [False] * 3)])
def test_an_atlas_knows_which_of_its_paths_have_been_rewritten(own_atlas, version, outdated):
    shutil.copytree(STORED / f"atlas-{version}", own_atlas.parent)
    records.store_records([])
    assert [record.is_outdated for record in records.read_atlas(own_atlas)] == outdated


def test_a_token_cache_opens_and_holds_its_text(tmp_path):
    (folder,) = (STORED / "token-cache-1" / "tokens").iterdir()
    stored = token_cache.open_tokens(folder)
    tokenizer = str(STORED / "checkpoint-1" / "tokenizer")
    settings = DataSettings(path=str(TEXT), tokenizer=tokenizer, seq_len=8, cache_dir=str(tmp_path))
    corpus = prepare_corpus(settings, seed=0, batch_size=1)
    assert corpus.tokenizer.decode(stored.ids.tolist()) == TEXT.read_text() + EOS_TOKEN
    assert token_cache.open_tokens(corpus.cache_folders[0]).checksum == stored.checksum


def test_unfinished_tokens_are_joined_without_tokenizing(tmp_path, monkeypatch):
    cache = str(shutil.copytree(STORED / "token-shard-1", tmp_path / "cache"))
    monkeypatch.setattr(
        workers, "encode_segments", lambda *_: pytest.fail("the shard was not used")
    )
    tokenizer = str(STORED / "checkpoint-1" / "tokenizer")
    settings = DataSettings(path=str(TEXT), tokenizer=tokenizer, seq_len=8, cache_dir=cache)
    corpus = prepare_corpus(settings, seed=0, batch_size=1)
    ids = token_cache.open_tokens(corpus.cache_folders[0]).ids
    assert corpus.tokenizer.decode(ids.tolist()) == TEXT.read_text() + EOS_TOKEN


def test_an_unfinished_model_is_finished_without_redoing_its_block(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "unfinished-model-1", tmp_path / "job")
    monkeypatch.setattr(
        method, "quantize_block", lambda *_: pytest.fail("the stored block was not used")
    )
    result = compress.quantize(MODEL, IDS, folder / "out", group_size=0, device="cpu")
    assert len(result.layers) == 7
    assert (
        relative_distance(load_model(folder / "out")(IDS).logits, load_model(MODEL)(IDS).logits)
        < 0.2
    )


def test_a_packed_model_opens_and_computes_nearly_what_its_source_does():
    logits = load_model(STORED / "pack-quantized")(IDS).logits
    assert 0 < relative_distance(logits, load_model(MODEL)(IDS).logits) < 0.2


@pytest.mark.parametrize(
    ("setting", "changed", "pattern"),
    [
        ('"symmetric": false', '"symmetric": true', "zero.point"),
        ('"num_bits": 4', '"num_bits": 8', "shape"),
    ],
)
def test_packed_weights_under_another_config_are_refused(tmp_path, setting, changed, pattern):
    compress.quantize(MODEL, IDS, tmp_path / "out", group_size=8, symmetric=False, device="cpu")
    config = tmp_path / "out" / "config.json"
    config.write_text(config.read_text().replace(setting, changed))
    with pytest.raises(UserError, match=f"its config.*{pattern}"):
        load_model(tmp_path / "out")
