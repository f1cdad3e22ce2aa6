"""A source's tokens on disk: one flat array, with the end token after every document."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import write_json
from sparsetrain.common.versions import NewerFormatError, read_stamped, stamp
from sparsetrain.data.documents import Piece
from sparsetrain.data.sources import Source

_FORMAT, _VERSION = "token-cache", 1
_BATCH_CHARACTERS = 2**21
_BYTES = {"<u2": 2, "<u4": 4}


class Encoder:
    """A tokenizer that neither pads nor truncates, and reads a special token's spelling as plain text."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True
        self.end = tokenizer.eos_token_id
        self.size = max(tokenizer.get_vocab().values()) + 1
        self.fingerprint = digest(
            hashlib.sha256(self.backend.to_str().encode()).hexdigest(), self.end
        )

    def encode(self, pieces: list[Piece]) -> list[int]:
        ids = []
        encodings = self.backend.encode_batch_fast(
            [piece.text for piece in pieces], add_special_tokens=False
        )
        for piece, encoding in zip(pieces, encodings, strict=True):
            ids += encoding.ids
            if piece.last:
                ids.append(self.end)
        return ids


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + 64  # short documents cost more than their length
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def write_tokens(source: Source, encoder: Encoder, limit: int | None, folder: Path) -> None:
    """Tokenize `source`, or its first `limit` tokens, in constant memory."""
    dtype, count = "<u2" if encoder.size <= 2**16 else "<u4", 0
    checksum = hashlib.sha256()
    with (
        progress(f"Tokenizing {source.name}", 1.0) as bar,
        (folder / "tokens.bin").open("wb") as out,
    ):

        def show(share: float) -> None:
            bar.update(max(share, count / limit if limit else 0.0), f"{count:,} tokens")

        for batch in _batches(source.pieces(show)):
            ids = encoder.encode(batch)[: None if limit is None else limit - count]
            data = np.array(ids, dtype).tobytes()
            out.write(data)
            checksum.update(data)
            count += len(ids)
            if count == limit:
                break
    if not count:
        raise UserError(f"No text found in {source.name}: its documents are empty.")
    facts = {"tokens": count, "dtype": dtype, "sha256": checksum.hexdigest()}
    write_json(folder / "tokens.json", stamp(_FORMAT, _VERSION) | facts)


def open_tokens(folder: Path) -> tuple[np.ndarray, str]:
    """Map the tokens into memory without reading them. Also returns their checksum."""
    file = folder / "tokens.bin"
    damaged = (
        f"The token cache {folder} is damaged. Delete that folder, and it will be built again."
    )
    try:
        facts = read_stamped(
            folder / "tokens.json", _FORMAT, _VERSION, tokens=int, dtype=str, sha256=str
        )
    except NewerFormatError:
        raise
    except UserError as error:
        raise UserError(f"{damaged} {error}") from error
    size = facts["tokens"] * _BYTES.get(facts["dtype"], 0)
    if not size or not file.is_file() or file.stat().st_size != size:
        raise UserError(damaged)
    return np.memmap(file, facts["dtype"], "r"), facts["sha256"]


def cached_tokens(
    cache: Cache, source: Source, content: str, encoder: Encoder, limit: int | None
) -> Path:
    """Return the folder for `open_tokens`, tokenizing only if it is new. `content` is the source's fingerprint."""
    key = digest(content, encoder.fingerprint, limit)
    return cache.folder("tokens", key, partial(write_tokens, source, encoder, limit))
