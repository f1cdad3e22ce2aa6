"""Hub datasets, through the real `datasets` library, with local folders in place of the Hub."""

import types

import huggingface_hub
import pytest
from data_cases import framed, make_tokenizer, prepare, tokens_of, words, write_jsonl
from training_cases import smoke

from sparsetrain import UserError
from sparsetrain.common.cache import Cache, digest
from sparsetrain.data import hub, tokenizing
from sparsetrain.data.data_source import SourceRecord

datasets = pytest.importorskip("datasets")

TOKENIZER = make_tokenizer()
OLD, NEW = "a" * 40, "b" * 40
TEXTS = {OLD: [words(90, seed) for seed in range(36)], NEW: [words(90)] * 36}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The stand-in. `branches` is None while it is down, and `loads` are the datasets asked for."""
    state = types.SimpleNamespace(branches={None: OLD, "v1": OLD}, loads=[])
    for commit, texts in TEXTS.items():
        for shard in range(3):
            write_jsonl(tmp_path / commit / f"train-{shard}.jsonl", texts[12 * shard :][:12])
    load = datasets.load_dataset

    def dataset_info(repository, revision, timeout):
        if state.branches is None:
            raise ConnectionError("down")
        return types.SimpleNamespace(sha=state.branches[revision])

    def load_dataset(repository, subset, *, split, revision, streaming):
        state.loads.append((repository, subset, split, revision))
        folder = str(tmp_path / revision)
        return load(folder, split="train", streaming=streaming, cache_dir=str(tmp_path / "hf"))

    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return state


def test_a_dataset_streams_once_and_then_works_offline(tmp_path, server):
    name = "owner/books:small:test"
    online = prepare(tmp_path, name, TOKENIZER)
    assert tokens_of(online).tolist() == framed(TOKENIZER, TEXTS[OLD])
    server.branches = None
    assert prepare(tmp_path, name, TOKENIZER).cache_folders == online.cache_folders
    assert server.loads == [("owner/books", "small", "test", OLD)]
    with pytest.raises(UserError, match=r"owner/other .*local path.*Hub"):
        prepare(tmp_path, "owner/other", TOKENIZER)


@pytest.mark.parametrize("name", ["o/d@v1:sub:test", "o/d:sub:test@v1", f"o/d@{OLD}:sub:test"])
def test_a_revision_pins_a_dataset(tmp_path, server, name):
    server.branches[None] = NEW
    prepare(tmp_path, name, TOKENIZER)
    assert server.loads == [("o/d", "sub", "test", OLD)]


def test_a_run_keeps_its_tokenizer_whatever_its_name_comes_to_mean(tmp_path, monkeypatch):
    published = {"lab/tokenizer": make_tokenizer(), "lab/other": make_tokenizer("$A")}
    monkeypatch.setattr("sparsetrain.data.corpus.load_tokenizer", published.get)
    smoke(tmp_path, "data.tokenizer=lab/tokenizer", "train.steps=1")
    published["lab/tokenizer"] = published["lab/other"]
    assert len(smoke(tmp_path, "data.tokenizer=lab/tokenizer", "train.steps=2")) == 2
    with pytest.raises(UserError, match="another tokenizer"):
        smoke(tmp_path, "data.tokenizer=lab/other", "train.steps=3")


def test_a_run_keeps_its_commit_even_without_its_cache(tmp_path, server):
    keys = ("data.path=o/d", "data.seq_len=16", "data.vocab_size=300")
    smoke(tmp_path / "run", *keys, f"data.cache_dir={tmp_path}/one", "train.steps=1")
    server.branches[None] = NEW
    metrics = smoke(tmp_path / "run", *keys, f"data.cache_dir={tmp_path}/two", "train.steps=2")
    assert metrics[-1]["step"] == 2
    assert {load[-1] for load in server.loads} == {OLD}


def test_a_run_under_the_first_rules_keeps_the_commit_that_its_cache_noted(tmp_path, server):
    Cache(tmp_path / "cache").write_note(digest("revision", "o/d"), OLD)
    server.branches[None] = NEW
    assert prepare(tmp_path, "o/d", TOKENIZER).records[0].commit == NEW
    assert prepare(tmp_path, "o/d", TOKENIZER, records=[SourceRecord(1)]).records[0].commit == OLD


@pytest.mark.parametrize("failures", [2, 3], ids=["short", "long"])
def test_an_outage_loses_no_row_and_repeats_none(tmp_path, server, monkeypatch, failures):
    monkeypatch.setattr(hub, "_RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 1)
    outages = [ConnectionError("Server Disconnected")] * failures
    served = []
    iterate = datasets.IterableDataset.__iter__

    def serve(dataset):
        for row in iterate(dataset):
            if row["text"] == TEXTS[OLD][18] and outages:
                raise outages.pop()
            served.append(row["text"])
            yield row

    monkeypatch.setattr(datasets.IterableDataset, "__iter__", serve)
    if failures == 3:
        with pytest.raises(UserError, match="shard 2 of 3: Server Disconnected"):
            prepare(tmp_path, "o/d", TOKENIZER)
    assert tokens_of(prepare(tmp_path, "o/d", TOKENIZER)).tolist() == framed(TOKENIZER, TEXTS[OLD])
    assert served.count(TEXTS[OLD][0]) == 1
