"""The two ways to get tokens from the names of sources. They share the token cache.

`prepare_corpus` gives a training run its tokenizer, and shuffled training and validation sequences.
`TextStream` gives calibration and evaluation the tokens of one source, in order.
"""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import NewerFormatError
from sparsetrain.data.data_source import DataSource, SourceRecord, token_entry
from sparsetrain.data.mixture import Mixture, count_sequences
from sparsetrain.data.settings import RULES, DataSettings
from sparsetrain.data.sources import find_source
from sparsetrain.data.special_tokens import DocumentStarts
from sparsetrain.data.token_cache import TokenArray
from sparsetrain.data.token_files import SET_TOKEN_DTYPE, TokenFiles
from sparsetrain.data.tokenizer import load_tokenizer, train_tokenizer
from sparsetrain.data.tokens import DocumentEncoder

# These bound the text that a tokenizer is trained on. That bound is a part of its cache key.
_TOKENIZER_SAMPLE_CHARACTERS = 2**26
_CHARACTERS_PER_TOKEN = 4
_TOKENS_SEARCHED_FOR_MARKS = 2**22

log = logging.getLogger(__name__)


# Training


@dataclass(frozen=True)
class Corpus:
    """The tokenized text of a training run.

    Attributes:
        tokenizer: The tokenizer, whether it was given, loaded or trained.
        vocab_size: One more than the tokenizer's largest id.
        bos_id: The token that every sequence begins with, or None.
        train: The sequences to train on.
        validation: The held-out sequences.
        cache_folders: The cache folder of each source's tokens.
        token_counts: The number of tokens in each source.
        fingerprint: A digest of all tokens. A run stores it, to notice other text when it resumes.
        records: How each source was read. A run stores these, to read it alike when it resumes.
    """

    tokenizer: PreTrainedTokenizerFast
    vocab_size: int
    bos_id: int | None
    train: Mixture
    validation: Mixture
    cache_folders: list[Path]
    token_counts: list[int]
    fingerprint: str
    records: list[SourceRecord]


def prepare_corpus(
    settings: DataSettings,
    seed: int,
    batch_size: int,
    tokenizer: PreTrainedTokenizerFast | None = None,
    records: Sequence[SourceRecord | None] | None = None,
    reread: bool = False,
) -> Corpus:
    """Tokenize whatever is not cached yet, and hold out the end of each source.

    Args:
        settings: The config's `data` section.
        seed: The seed for the order of the training sequences.
        batch_size: The sequences in an optimizer step. The text must fill at least one batch.
        tokenizer: A replacement for `settings.tokenizer`, such as a pretrained model's own.
        records: How an earlier start of the same run read each source, or None for a new one.
        reread: Whether to verify cached tokens even if nothing has written to them since.
    """
    if not settings.paths:
        raise UserError(
            "No text given. Add data.path=FILE, a folder, a glob or a Hugging Face dataset's name."
        )
    cache = Cache(settings.cache_dir)
    sources = find_sources(settings, records)
    # A named tokenizer is loaded first, so that a wrong name fails before the text is hashed.
    if tokenizer is None and settings.tokenizer is not None:
        tokenizer = load_tokenizer(settings.tokenizer)
    fingerprints = [source.fingerprint(cache) for source in sources]
    if tokenizer is None:
        tokenizer = _trained_tokenizer(sources, fingerprints, settings, cache)

    encoder_for = functools.cache(partial(DocumentEncoder, tokenizer, settings.keep_special_tokens))
    rules = [
        record.rules if record else _choose_rules(cache, text, encoder_for(RULES), settings)
        for text, record in itertools.zip_longest(fingerprints, records or [])
    ]
    arrays = []
    for source, fingerprint, version in zip(sources, fingerprints, rules, strict=True):
        array = source.tokens(cache, fingerprint, encoder_for(version), settings.max_tokens, reread)
        _warn_of_spelt_out(source.name, array, "data.keep_special_tokens=true")
        arrays.append(array)

    encoder = encoder_for(min(rules))
    train, held_out = _split_off_validation([array.ids for array in arrays], settings, batch_size)
    weights = settings.weights or [count_sequences(len(ids), settings.seq_len) for ids in train]
    starts = _document_starts(tokenizer, settings, arrays) if settings.mask_documents else None
    mixture = partial(
        Mixture, weights=weights, seq_len=settings.seq_len, bos_id=encoder.bos_id, starts=starts
    )
    return Corpus(
        tokenizer=tokenizer,
        vocab_size=encoder.vocab_size,
        bos_id=encoder.bos_id,
        train=mixture(train, seed=seed),
        validation=mixture(held_out, seed=0),
        cache_folders=[array.folder for array in arrays],
        token_counts=[len(array.ids) for array in arrays],
        fingerprint=digest([array.checksum for array in arrays]),
        records=[source.record(version) for source, version in zip(sources, rules, strict=True)],
    )


def find_sources(
    settings: DataSettings, records: Sequence[SourceRecord | None] | None
) -> list[DataSource]:
    """Return the sources that `settings` name, as a run with these `records` chose them."""
    return [
        find_source(name, settings.text_field, settings.token_dtype, record)
        for name, record in itertools.zip_longest(settings.paths, records or [])
    ]


def _choose_rules(cache: Cache, text: str, encoder: DocumentEncoder, settings: DataSettings) -> int:
    """Return the newest rules, unless the cache holds only the first rules' ids, and they do."""

    def is_cached(fingerprint: str | None) -> bool:
        return bool(
            fingerprint and token_entry(cache, text, fingerprint, settings.max_tokens).is_dir()
        )

    if not is_cached(encoder.fingerprint) and is_cached(encoder.first_rules_fingerprint()):
        return 1
    return RULES


def _document_starts(
    tokenizer: PreTrainedTokenizerFast, settings: DataSettings, arrays: list[TokenArray]
) -> DocumentStarts:
    """Return the tokens that start documents, and warn of a source that seems to lack them."""
    has_chats = settings.keep_special_tokens or any(array.has_chats for array in arrays)
    starts = DocumentStarts.of(tokenizer, has_chats)
    marks = [token for token in starts if token is not None]
    for name, array in zip(settings.paths, arrays, strict=True):
        sample = np.asarray(array.ids[:_TOKENS_SEARCHED_FOR_MARKS])
        if not np.isin(sample, marks).any():
            log.warning(
                "Warning: data.mask_documents finds no end of a document in the first %s tokens "
                "of %s. Without EOS between them, documents are not masked.",
                f"{len(sample):,}",
                name,
            )
    return starts


def _warn_of_spelt_out(name: str, array: TokenArray, option: str) -> None:
    if array.spelt_out:
        log.warning(
            "Warning: %s spells out the special token %s, which stays plain text. If a chat "
            "template rendered this text, %s keeps its markers.",
            name,
            array.spelt_out,
            option,
        )


def _trained_tokenizer(
    sources: list[DataSource], fingerprints: list[str], settings: DataSettings, cache: Cache
) -> PreTrainedTokenizerFast:
    """Return a tokenizer that was trained on `sources`, training it only if the cache lacks it."""
    characters = _TOKENIZER_SAMPLE_CHARACTERS
    if settings.max_tokens:
        characters = min(characters, _CHARACTERS_PER_TOKEN * settings.max_tokens * len(sources))
    key = digest(fingerprints, settings.vocab_size, characters)
    build = partial(train_tokenizer, sources, settings.vocab_size, characters)
    return load_tokenizer(cache.folder("tokenizers", key, build))


def _split_off_validation(
    sources: list[np.ndarray], settings: DataSettings, batch_size: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the training ids and the held-out ids of each source.

    Each source must give at least one sequence to train on and one to hold out. Together, the
    sources must fill one training batch.
    """
    train_counts = []
    for ids in sources:
        total = count_sequences(len(ids), settings.seq_len)
        count = min(int(total * (1 - settings.validation_fraction)), total - 1)
        train_counts.append(max(count, 0))

    train = []
    held_out = []
    for name, ids, count in zip(settings.paths, sources, train_counts, strict=True):
        from_other_sources = sum(train_counts) - count
        required = max(batch_size - from_other_sources, 1)
        if count < required:
            raise _too_little_text_error(name, len(ids), required, settings, batch_size)
        # The token at the cut is the last training label, and also the first held-out input.
        cut = count * settings.seq_len
        train.append(ids[: cut + 1])
        held_out.append(ids[cut:])
    return train, held_out


def _too_little_text_error(
    name: str, token_count: int, train_sequences: int, settings: DataSettings, batch_size: int
) -> UserError:
    """Return the error for a source that is too short to give `train_sequences` for training."""
    with_held_out = math.ceil(train_sequences / (1 - settings.validation_fraction))
    needed = max(with_held_out, train_sequences + 1) * settings.seq_len + 1
    remedy = "Raise data.max_tokens" if token_count == settings.max_tokens else "Add text"
    return UserError(
        f"Too little text in {name}: found {token_count:,} tokens, need {needed:,} to fill a batch "
        f"of {batch_size} × {settings.seq_len} and a held-out split. "
        f"{remedy}, or lower data.seq_len or train.batch_size."
    )


# Calibration and evaluation


class TextStream:
    """The source that `--data` names, as one sequence of tokens with nothing held out.

    Creating it reads the first document, so that a wrong path or field stops a command early.

    Args:
        name: A file, a folder, a glob or a Hub dataset.
        field: The field or column that holds the text.
        keep_special_tokens: Whether a special token that the text spells out becomes that token.
        rules: The version of the reading rules.
    """

    def __init__(
        self, name: str, field: str = "text", keep_special_tokens: bool = False, rules: int = RULES
    ) -> None:
        self.name = name
        self._field = field
        self._keep_special_tokens = keep_special_tokens
        self.rules = rules
        self._cache = Cache()
        with _name_flag_in_errors():
            self._source = find_source(name, field, record=SourceRecord(rules))
            self._fingerprint = self._source.fingerprint(self._cache)
            has_ids = isinstance(self._source, TokenFiles)
            if not has_ids and next(self._source.pieces(), None) is None:
                raise UserError(f"No text found in {name}: its documents are empty.")

    def under_first_rules(self) -> "TextStream":
        """Return the same source as the first rules read it, which stored work may depend on."""
        return TextStream(self.name, self._field, self._keep_special_tokens, rules=1)

    def tokens(self, tokenizer: PreTrainedTokenizerFast, limit: int | None = None) -> np.ndarray:
        """Return the first `limit` token ids, or all of them, with EOS after each document."""
        encoder = DocumentEncoder(tokenizer, self._keep_special_tokens, self.rules)
        with _name_flag_in_errors():
            array = self._source.tokens(self._cache, self._fingerprint, encoder, limit)
        _warn_of_spelt_out(self.name, array, "--keep-special-tokens")
        return np.asarray(array.ids)


@contextlib.contextmanager
def _name_flag_in_errors() -> Iterator[None]:
    """Reword the readers' errors, which name a config key, for commands that take a flag."""
    try:
        yield
    except NewerFormatError:
        raise
    except UserError as error:
        message = str(error).replace("data.text_field", "--text-field")
        raise UserError(message.replace(SET_TOKEN_DTYPE, "")) from error
