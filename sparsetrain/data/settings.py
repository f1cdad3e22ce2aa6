"""The `data` section of a config. Loading a config imports this, so it must not import torch."""

import math
from dataclasses import dataclass
from typing import Any

from sparsetrain.common.errors import UserError, one_of, require

MIN_VOCAB_SIZE = 257  # a token for every byte, and EOS

RULES = 2
"""The version of the reading rules, which choose a source's files and its tokens.

A run keeps the version that it began with. Version 1 read only text, JSONL and Parquet, took a
dataset's card for text, added no BOS, and tokenized a long document's pieces without context.
"""

_TOKEN_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "int64")


@dataclass(kw_only=True)
class DataSettings:
    """Which text a run trains on, and how it becomes sequences.

    Attributes:
        path: The name of one source, or a list of names.
        weights: Each source's share of the sequences. None means in proportion to their sizes.
        text_field: The field or column that holds a document.
        keep_special_tokens: Whether a special token that a text spells out becomes that token.
        token_dtype: The type of the ids in a file that does not state it. None tells it from them.
        tokenizer: A folder or a Hub name. None trains a byte-level BPE on the text.
        vocab_size: The size of a trained tokenizer's vocabulary.
        seq_len: The tokens in a sequence.
        mask_documents: Whether attention and positions stay within each document of a sequence.
        validation_fraction: The share of each source, at its end, that is held out.
        max_tokens: The most tokens to take from the start of each source.
        cache_dir: Where tokens are cached. None means the default of `common.cache.Cache`.
    """

    path: Any = None
    weights: list[float] | None = None
    text_field: str = "text"
    keep_special_tokens: bool = False
    token_dtype: str | None = None
    tokenizer: str | None = None
    vocab_size: int = 32768
    seq_len: int = 2048
    mask_documents: bool = False
    validation_fraction: float = 0.01
    max_tokens: int | None = None
    cache_dir: str | None = None

    @property
    def paths(self) -> list[str]:
        """The names of the sources, as a list even if `path` is one name or None."""
        if self.path is None:
            return []
        return self.path if isinstance(self.path, list) else [self.path]

    def check(self) -> None:
        """Raise a `UserError` for an invalid value. `path` may be unset, as in a dry run."""
        paths_are_names = all(isinstance(path, str) and path for path in self.paths)
        require(
            self,
            "data",
            path=(paths_are_names, "a name or a list of names"),
            weights=(all(0 < weight < math.inf for weight in self.weights or ()), "positive"),
            token_dtype=one_of(self.token_dtype or _TOKEN_DTYPES[0], _TOKEN_DTYPES),
            vocab_size=(self.vocab_size >= MIN_VOCAB_SIZE, f"at least {MIN_VOCAB_SIZE}"),
            seq_len=(self.seq_len > 0, "positive"),
            validation_fraction=(0 < self.validation_fraction < 1, "between 0 and 1"),
            max_tokens=(self.max_tokens is None or self.max_tokens > 0, "positive"),
        )
        if self.weights is not None and len(self.weights) != len(self.paths):
            raise UserError(
                f"data.weights has {len(self.weights)} entries, "
                f"but data.path has {len(self.paths)}."
            )
