"""From the `data` section of a config to a tokenizer and two streams of sequences."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import UserError
from sparsetrain.data.mixture import Mixture, count_sequences
from sparsetrain.data.settings import DataSettings
from sparsetrain.data.sources import find_source
from sparsetrain.data.tokenizer import load_tokenizer, train_tokenizer
from sparsetrain.data.tokens import Encoder, cached_tokens, open_tokens

_TOKENIZER_SAMPLE = 2**26  # characters


@dataclass(frozen=True)
class Corpus:
    tokenizer: PreTrainedTokenizerFast
    vocab_size: int
    train: Mixture
    validation: Mixture
    caches: list[Path]
    """One folder for each source."""
    tokens: list[int]
    """Each source's count."""
    fingerprint: str
    """Changes when any token does."""


def prepare_corpus(
    settings: DataSettings,
    seed: int,
    batch_size: int,
    tokenizer: PreTrainedTokenizerFast | None = None,
) -> Corpus:
    """Tokenize whatever is not cached yet, and hold out the end of each source. `tokenizer` replaces the settings'."""
    if not settings.paths:
        raise UserError(
            "No text given. Add data.path=FILE, a folder, a glob or a Hugging Face dataset's name."
        )
    cache, limit, seq_len = Cache(settings.cache_dir), settings.max_tokens, settings.seq_len
    sources = [find_source(name, settings.text_field) for name in settings.paths]
    if tokenizer is None and settings.tokenizer is not None:
        tokenizer = load_tokenizer(settings.tokenizer)
    contents = [source.fingerprint(cache) for source in sources]
    if tokenizer is None:
        sample = min(_TOKENIZER_SAMPLE, 4 * limit * len(sources)) if limit else _TOKENIZER_SAMPLE
        build = partial(train_tokenizer, sources, settings.vocab_size, sample)
        tokenizer = load_tokenizer(
            cache.folder("tokenizers", digest(contents, settings.vocab_size, sample), build)
        )
    encoder = Encoder(tokenizer)
    caches = [
        cached_tokens(cache, *found, encoder, limit)
        for found in zip(sources, contents, strict=True)
    ]
    arrays, fingerprints = zip(*map(open_tokens, caches), strict=True)
    train, held_out = _split(list(arrays), settings, batch_size)
    weights = settings.weights or [count_sequences(len(tokens), seq_len) for tokens in train]
    return Corpus(
        tokenizer=tokenizer,
        vocab_size=encoder.size,
        train=Mixture(train, weights, seq_len, seed),
        validation=Mixture(held_out, weights, seq_len, seed=0),
        caches=caches,
        tokens=[len(tokens) for tokens in arrays],
        fingerprint=digest(fingerprints),
    )


def _split(
    arrays: list[np.ndarray], settings: DataSettings, batch_size: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each source must give a sequence to train on and one to hold out, and all together one batch."""
    seq_len, fraction = settings.seq_len, settings.validation_fraction
    sizes = [int(count_sequences(len(tokens), seq_len) * (1 - fraction)) for tokens in arrays]
    sizes = [
        min(size, count_sequences(len(tokens), seq_len) - 1)
        for size, tokens in zip(sizes, arrays, strict=True)
    ]
    for name, tokens, size in zip(settings.paths, arrays, sizes, strict=True):
        others = sum(max(other, 0) for other in sizes) - max(size, 0)
        wanted = max(batch_size - others, 1)
        if size < wanted:
            needed = max(math.ceil(wanted / (1 - fraction)), wanted + 1) * seq_len + 1
            more = "Raise data.max_tokens" if len(tokens) == settings.max_tokens else "Add text"
            raise UserError(
                f"Too little text in {name}: found {len(tokens):,} tokens, need {needed:,} to fill a batch of "
                f"{batch_size} × {seq_len} and a held-out split. {more}, or lower data.seq_len or train.batch_size."
            )
    cuts = [size * seq_len for size in sizes]
    pairs = list(zip(arrays, cuts, strict=True))
    return [tokens[: cut + 1] for tokens, cut in pairs], [tokens[cut:] for tokens, cut in pairs]
