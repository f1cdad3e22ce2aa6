"""Preparing a corpus: its tokenizer, the token cache and the held-out split."""

import json
import random
import re
import types

import huggingface_hub
import numpy as np
import pytest
import transformers

from sparsetrain import UserError
from sparsetrain.data.corpus import prepare_corpus
from sparsetrain.data.settings import DataSettings
from sparsetrain.data.tokens import open_tokens


def words(count, seed=0):
    vocabulary = ["the", "cat", "sat", "on", "a", "mat,", "naïve", "and\n\n"]
    return " ".join(random.Random(seed).choices(vocabulary, k=count))


def prepare(tmp_path, path, batch_size=2, **settings):
    defaults = {"vocab_size": 300, "seq_len": 16, "cache_dir": str(tmp_path / "cache")}
    names = [str(item) for item in path] if isinstance(path, list) else str(path)
    data = DataSettings(path=names, **(defaults | settings))
    return prepare_corpus(data, seed=0, batch_size=batch_size)


def tokens_of(corpus):
    return open_tokens(corpus.cache_folders[0]).ids


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(words(3000))
    return tmp_path / "book.txt"


def test_eos_follows_each_document_but_its_spelling_stays_text(tmp_path):
    texts = [words(100), "spelt out: <|endoftext|>", words(30_000, 1)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    corpus = prepare(tmp_path, tmp_path / "a.jsonl")
    tokens = tokens_of(corpus)
    tokenizer = corpus.tokenizer
    assert isinstance(tokens, np.memmap)
    document_ends = np.flatnonzero(tokens == tokenizer.eos_token_id) + 1
    documents = [ids[:-1].tolist() for ids in np.split(tokens, document_ends)[:-1]]
    assert [tokenizer.decode(ids) for ids in documents] == texts
    # The last document was long enough to be cut into pieces, which must not change its tokens.
    assert documents[2] == tokenizer.encode(texts[2])


def test_the_cache_is_keyed_by_content_and_tokenizer(tmp_path, book, monkeypatch):
    first = prepare(tmp_path, book)
    with monkeypatch.context() as patch:
        for builder in ("sources.write_tokens", "corpus.train_tokenizer"):
            patch.setattr(
                f"sparsetrain.data.{builder}", lambda *_: pytest.fail("the cache was not used")
            )
        moved = book.rename(tmp_path / "moved.txt")
        assert prepare(tmp_path, moved, seq_len=32).cache_folders == first.cache_folders
    assert prepare(tmp_path, moved, vocab_size=260).fingerprint != first.fingerprint
    moved.write_text(moved.read_text().replace("cat", "dog"))
    edited = prepare(tmp_path, moved)
    assert "dog" in edited.tokenizer.decode(tokens_of(edited).tolist())


def test_a_named_tokenizer(tmp_path, book):
    first = prepare(tmp_path, book, vocab_size=270)
    first.tokenizer.save_pretrained(tmp_path / "tokenizer")
    second = prepare(tmp_path, book, tokenizer=str(tmp_path / "tokenizer"))
    assert second.fingerprint == first.fingerprint
    with pytest.raises(UserError, match=r"tokenizer .*missing"):
        prepare(tmp_path, book, tokenizer=str(tmp_path / "missing"))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_model_folder_as_the_tokenizer(tmp_path, book, family):
    first = prepare(tmp_path, book, vocab_size=270)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="no tokenizer"):
        prepare(tmp_path, book, tokenizer=str(tmp_path / "model"))
    first.tokenizer.save_pretrained(tmp_path / "model")
    second = prepare(tmp_path, book, tokenizer=str(tmp_path / "model"))
    assert second.fingerprint == first.fingerprint


def test_held_out_labels_are_never_trained_on(tmp_path, book):
    corpus = prepare(tmp_path, book, validation_fraction=0.1)
    (train,) = corpus.train._sources
    (held_out,) = corpus.validation._sources
    assert np.array_equal(np.concatenate([train, held_out[1:]]), tokens_of(corpus))
    assert len(held_out) == pytest.approx(0.1 * corpus.token_counts[0], abs=32)


@pytest.mark.parametrize(("batch_size", "fraction"), [(1, 0.01), (8, 0.01), (9, 0.1), (7, 0.3)])
def test_too_little_text_says_exactly_what_is_needed(tmp_path, book, batch_size, fraction):
    def with_tokens(count):
        return prepare(
            tmp_path, book, batch_size, seq_len=128, validation_fraction=fraction, max_tokens=count
        )

    with pytest.raises(UserError, match=r" 100 tokens.*data\.max_tokens") as error:
        with_tokens(100)
    needed = int(re.search(r"need ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert with_tokens(needed).train.sizes == [batch_size]
    with pytest.raises(UserError, match=f" {needed - 1:,} tokens.* {needed:,} "):
        with_tokens(needed - 1)


def test_empty_text_and_no_text(tmp_path):
    (tmp_path / "a.txt").write_text(" \n")
    with pytest.raises(UserError, match=r"a\.txt: .*empty"):
        prepare(tmp_path, tmp_path / "a.txt")
    with pytest.raises(UserError, match=r"data\.path="):
        prepare(tmp_path, [])


def test_a_failure_leaves_no_cache_entry(tmp_path, book):
    prepare(tmp_path, book).tokenizer.save_pretrained(tmp_path / "tokenizer")
    before = sorted((tmp_path / "cache").rglob("tokens.*"))
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\nbroken\n')
    with pytest.raises(UserError, match="line 2"):
        prepare(tmp_path, tmp_path / "a.jsonl", tokenizer=str(tmp_path / "tokenizer"))
    assert sorted((tmp_path / "cache").rglob("tokens.*")) == before


def test_a_damaged_or_newer_cache_is_refused(tmp_path, book):
    folder = prepare(tmp_path, book).cache_folders[0]
    (folder / "tokens.bin").write_bytes(b"cut short")
    with pytest.raises(UserError, match="damaged"):
        prepare(tmp_path, book)
    header = {"format": "sparsetrain/token-cache", "version": 1}
    for metadata in (
        "{",
        json.dumps(header),
        json.dumps(header | {"tokens": 9, "dtype": "u1", "sha256": ""}),
    ):
        (folder / "tokens.json").write_text(metadata)
        with pytest.raises(UserError, match=f"{folder.name} .*damaged"):
            prepare(tmp_path, book)
    (folder / "tokens.json").write_text(json.dumps(header | {"version": 2}))
    with pytest.raises(UserError, match="version 2"):
        prepare(tmp_path, book)


def test_sources_mix_by_weight_or_by_size(tmp_path, book):
    (tmp_path / "short.txt").write_text(words(1000, 1))
    paths = [book, tmp_path / "short.txt"]
    assert prepare(tmp_path, paths).train.shares == pytest.approx([0.75, 0.25], abs=0.02)
    assert prepare(tmp_path, paths, weights=[1, 4]).train.shares == [0.2, 0.8]


def test_a_hub_dataset_streams_once_and_then_works_offline(tmp_path, monkeypatch):
    """This uses the real `datasets` library, pointed at a local folder in place of the Hub."""
    datasets = pytest.importorskip("datasets")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/test.jsonl").write_text(json.dumps({"text": words(500)}))
    name = "owner/books:small:test"
    load = datasets.load_dataset
    requests = []

    def load_locally(repository, subset, *, split, revision, streaming):
        requests.append((repository, subset, revision))
        return load(
            str(tmp_path / "repo"), split=split, streaming=streaming, cache_dir=str(tmp_path / "hf")
        )

    with pytest.raises(UserError, match=f"{name} .*local path.*Hub"):
        prepare(tmp_path, name)
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "load_dataset", load_locally)
        patch.setattr(
            huggingface_hub, "dataset_info", lambda *_, **__: types.SimpleNamespace(sha="abc")
        )
        online = prepare(tmp_path, name)
    assert set(requests) == {("owner/books", "small", "abc")}
    assert online.tokenizer.decode(tokens_of(online)[:-1].tolist()) == words(500)
    assert prepare(tmp_path, name).cache_folders == online.cache_folders
