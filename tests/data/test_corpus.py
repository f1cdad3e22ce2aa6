"""Tokens, their cache, and the held-out split."""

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
    return " ".join(
        random.Random(seed).choices(
            ["the", "cat", "sat", "on", "a", "mat,", "naïve", "and\n\n"], k=count
        )
    )


def prepare(tmp_path, path, batch_size=2, **settings):
    usual = {"vocab_size": 300, "seq_len": 16, "cache_dir": str(tmp_path / "cache")}
    paths = [str(one) for one in path] if isinstance(path, list) else str(path)
    return prepare_corpus(DataSettings(path=paths, **usual | settings), 0, batch_size)


def tokens_of(corpus):
    return open_tokens(corpus.caches[0])[0]


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(words(3000))
    return tmp_path / "book.txt"


def test_documents_end_with_the_end_token_and_text_stays_text(tmp_path):
    texts = [words(100), "spelt out: <|endoftext|>", words(30_000, 1)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    corpus = prepare(tmp_path, tmp_path / "a.jsonl")
    tokens, tokenizer = tokens_of(corpus), corpus.tokenizer
    assert isinstance(tokens, np.memmap)
    parts = np.split(tokens, np.flatnonzero(tokens == tokenizer.eos_token_id) + 1)[:-1]
    assert [tokenizer.decode(part[:-1].tolist()) for part in parts] == texts
    assert parts[2][:-1].tolist() == tokenizer.encode(texts[2]), (
        "cutting into pieces changed the tokens"
    )


def test_the_cache_follows_content_and_tokenizer(tmp_path, book, monkeypatch):
    first = prepare(tmp_path, book)
    with monkeypatch.context() as patch:
        for builder in ("tokens.write_tokens", "corpus.train_tokenizer"):
            patch.setattr(
                f"sparsetrain.data.{builder}", lambda *_: pytest.fail("the cache was not used")
            )
        moved = book.rename(tmp_path / "moved.txt")
        assert prepare(tmp_path, moved, seq_len=32).caches == first.caches
    assert prepare(tmp_path, moved, vocab_size=260).fingerprint != first.fingerprint
    moved.write_text(moved.read_text().replace("cat", "dog"))
    edited = prepare(tmp_path, moved)
    assert "dog" in edited.tokenizer.decode(tokens_of(edited).tolist())


def test_a_named_tokenizer(tmp_path, book):
    first = prepare(tmp_path, book, vocab_size=270)
    first.tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert (
        prepare(tmp_path, book, tokenizer=str(tmp_path / "tokenizer")).fingerprint
        == first.fingerprint
    )
    with pytest.raises(UserError, match="Cannot load the tokenizer"):
        prepare(tmp_path, book, tokenizer=str(tmp_path / "missing"))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_model_folder_as_the_tokenizer(tmp_path, book, family):
    first = prepare(tmp_path, book, vocab_size=270)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="has no tokenizer"):
        prepare(tmp_path, book, tokenizer=str(tmp_path / "model"))
    first.tokenizer.save_pretrained(tmp_path / "model")
    assert (
        prepare(tmp_path, book, tokenizer=str(tmp_path / "model")).fingerprint == first.fingerprint
    )


def test_held_out_labels_are_never_trained_on(tmp_path, book):
    corpus = prepare(tmp_path, book, validation_fraction=0.1)
    (train,), (held_out,) = corpus.train._sources, corpus.validation._sources
    assert np.array_equal(np.concatenate([train, held_out[1:]]), tokens_of(corpus))
    assert len(held_out) == pytest.approx(0.1 * corpus.tokens[0], abs=32)


@pytest.mark.parametrize(("batch_size", "fraction"), [(1, 0.01), (8, 0.01), (9, 0.1), (7, 0.3)])
def test_too_little_text_says_exactly_what_is_needed(tmp_path, book, batch_size, fraction):
    def with_tokens(count):
        return prepare(
            tmp_path, book, batch_size, seq_len=128, validation_fraction=fraction, max_tokens=count
        )

    with pytest.raises(UserError, match=r"found 100 tokens.*Raise data\.max_tokens") as error:
        with_tokens(100)
    needed = int(re.search(r"need ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert with_tokens(needed).train.sizes == [batch_size]
    with pytest.raises(UserError, match="Too little text"):
        with_tokens(needed - 1)


def test_empty_text_and_no_text(tmp_path):
    (tmp_path / "a.txt").write_text(" \n")
    with pytest.raises(UserError, match="documents are empty"):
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
    folder = prepare(tmp_path, book).caches[0]
    (folder / "tokens.bin").write_bytes(b"cut short")
    with pytest.raises(UserError, match="damaged"):
        prepare(tmp_path, book)
    stamp = {"format": "sparsetrain/token-cache", "version": 1}
    for facts in (
        "{",
        json.dumps(stamp),
        json.dumps(stamp | {"tokens": 9, "dtype": "u1", "sha256": ""}),
    ):
        (folder / "tokens.json").write_text(facts)
        with pytest.raises(UserError, match=r"damaged\. Delete that folder"):
            prepare(tmp_path, book)
    (folder / "tokens.json").write_text(json.dumps(stamp | {"version": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        prepare(tmp_path, book)


def test_sources_mix_by_weight_or_by_size(tmp_path, book):
    (tmp_path / "short.txt").write_text(words(1000, 1))
    paths = [book, tmp_path / "short.txt"]
    assert prepare(tmp_path, paths).train.shares == pytest.approx([0.75, 0.25], abs=0.02)
    assert prepare(tmp_path, paths, weights=[1, 4]).train.shares == [0.2, 0.8]


def test_a_hub_dataset_streams_once_and_then_works_offline(tmp_path, monkeypatch):
    """The real `datasets` library, pointed at a local folder in place of the Hub."""
    datasets = pytest.importorskip("datasets")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/test.jsonl").write_text(json.dumps({"text": words(500)}))
    load, asked, name = datasets.load_dataset, [], "owner/books:small:test"

    def load_locally(repository, subset, *, split, revision, streaming):
        asked.append((repository, subset, revision))
        return load(
            str(tmp_path / "repo"), split=split, streaming=streaming, cache_dir=str(tmp_path / "hf")
        )

    with pytest.raises(UserError, match="no local path, and the Hub gave no such dataset"):
        prepare(tmp_path, name)
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "load_dataset", load_locally)
        patch.setattr(
            huggingface_hub, "dataset_info", lambda *_, **__: types.SimpleNamespace(sha="abc")
        )
        online = prepare(tmp_path, name)
    assert set(asked) == {("owner/books", "small", "abc")}
    assert online.tokenizer.decode(tokens_of(online)[:-1].tolist()) == words(500)
    assert prepare(tmp_path, name).caches == online.caches
