"""Preparing a corpus: its tokenizer, the token cache and the held-out split."""

import json
import re
import shutil

import numpy as np
import pytest
import transformers
from data_cases import make_tokenizer, prepare, tokens_of, words

from sparsetrain import UserError
from sparsetrain.data import file_states
from sparsetrain.data.data_source import SourceRecord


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
        for builder in ("data_source.build_tokens", "corpus.train_tokenizer"):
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
            tmp_path,
            book,
            None,
            batch_size,
            seq_len=128,
            validation_fraction=fraction,
            max_tokens=count,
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


@pytest.mark.parametrize("note_from_bytes", [0, 2**24])
def test_a_flipped_bit_in_the_cache_is_found(tmp_path, book, monkeypatch, note_from_bytes):
    monkeypatch.setattr(file_states, "_NOTE_FROM_BYTES", note_from_bytes)
    file = prepare(tmp_path, book).cache_folders[0] / "tokens.bin"
    data = bytearray(file.read_bytes())
    data[100] ^= 1
    file.write_bytes(data)
    with pytest.raises(UserError, match=f"{file.parent.name} .*damaged.*checksum"):
        prepare(tmp_path, book)


def test_rereading_finds_damage_that_moved_no_timestamp(tmp_path, book, monkeypatch):
    monkeypatch.setattr(file_states, "_NOTE_FROM_BYTES", 0)
    monkeypatch.setattr(file_states.FileState, "note_key", lambda file: file.path.name)
    file = prepare(tmp_path, book).cache_folders[0] / "tokens.bin"
    file.write_bytes(file.read_bytes()[::-1])
    prepare(tmp_path, book)
    for reread in (True, False):
        with pytest.raises(UserError, match="checksum"):
            prepare(tmp_path, book, reread=reread)


def test_a_read_only_cache_serves_a_renamed_large_file(tmp_path, book, monkeypatch):
    monkeypatch.setattr(file_states, "_NOTE_FROM_BYTES", 0)
    first = prepare(tmp_path, book)
    # Permissions do not bind root, but nobody can write into a folder that is a file.
    shutil.rmtree(tmp_path / "cache/notes")
    (tmp_path / "cache/notes").touch()
    moved = book.rename(tmp_path / "moved.txt")
    assert prepare(tmp_path, moved, reread=True).fingerprint == first.fingerprint
    with pytest.raises(UserError, match=r"lacks the tokens of .*moved\.txt"):
        prepare(tmp_path, moved, make_tokenizer(), cache_dir=str(tmp_path / "cache/notes"))


@pytest.mark.parametrize(("adds", "rules"), [("$A", 1), ("<bos> $A", 2)])
def test_a_new_run_takes_the_first_rules_tokens_unless_they_lack_bos(tmp_path, book, adds, rules):
    tokenizer = make_tokenizer(adds)
    first = prepare(tmp_path, book, tokenizer, records=[SourceRecord(rules=1)])
    second = prepare(tmp_path, book, tokenizer)
    assert second.records == [SourceRecord(rules)]
    assert (second.cache_folders == first.cache_folders) == (rules == 1)


def test_a_full_disk_under_the_tokenizer_is_named(tmp_path, book, monkeypatch):
    def fail(*_):
        raise Exception("No space left on device (os error 28)")  # as `tokenizers` raises it

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", fail)
    with pytest.raises(UserError, match=r"tokenizer .*cache.*No space"):
        prepare(tmp_path, book)
