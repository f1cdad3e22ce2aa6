"""Tokenize documents, and write and open the token cache's entries.

An entry is a folder of two files:

    tokens.bin    one flat array of little-endian 16- or 32-bit ids, with EOS after every document
    tokens.json   the format header, and the array's length, dtype and SHA-256
"""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.cache import digest
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import write_json
from sparsetrain.common.versions import NewerFormatError, format_header, read_versioned_json
from sparsetrain.data.documents import TextPiece

_FORMAT = "token-cache"
_VERSION = 1
_BYTES_PER_ID = {"<u2": 2, "<u4": 4}

_BATCH_CHARACTERS = 2**21  # tokenized in one call
# Each piece counts for this much more than its length, or a batch of short ones would be huge.
_PIECE_OVERHEAD_CHARACTERS = 64

ProgressCallback = Callable[[float], None]
"""A function that is told what fraction of a source has been read."""


class TokenArray(NamedTuple):
    """One source's token ids, their SHA-256, and the cache folder that holds them."""

    ids: np.ndarray
    checksum: str
    folder: Path


class DocumentEncoder:
    """A copy of a tokenizer that is set up for documents, and adds EOS after each but no BOS.

    It neither pads nor truncates. A special token that is spelled out in a document, such as
    `<|endoftext|>`, is encoded as plain text.

    Attributes:
        eos_id: The id of EOS.
        vocab_size: One more than the largest id.
        fingerprint: A digest of everything that decides the ids, for cache keys.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        self.eos_id = tokenizer.eos_token_id
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1
        backend_hash = hashlib.sha256(self._backend.to_str().encode()).hexdigest()
        self.fingerprint = digest(backend_hash, self.eos_id)

    def encode(self, pieces: list[TextPiece]) -> list[int]:
        """Return the ids of all pieces in one list, with EOS where a document ends."""
        texts = [piece.text for piece in pieces]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = []
        for piece, encoding in zip(pieces, encodings, strict=True):
            ids += encoding.ids
            if piece.ends_document:
                ids.append(self.eos_id)
        return ids


def _batch_pieces(pieces: Iterator[TextPiece]) -> Iterator[list[TextPiece]]:
    batch = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + _PIECE_OVERHEAD_CHARACTERS
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


def write_tokens(
    name: str,
    read_pieces: Callable[[ProgressCallback], Iterator[TextPiece]],
    encoder: DocumentEncoder,
    limit: int | None,
    folder: Path,
) -> None:
    """Tokenize a source in constant memory, and write it as a cache entry.

    Args:
        name: The source's name, for messages.
        read_pieces: The source's `pieces` method.
        encoder: The tokenizer.
        limit: The number of tokens at which to stop, or None to take them all.
        folder: The entry's folder, which must exist.
    """
    dtype = "<u2" if encoder.vocab_size <= 2**16 else "<u4"
    count = 0
    checksum = hashlib.sha256()
    with progress(f"Tokenizing {name}", 1.0) as bar, (folder / "tokens.bin").open("wb") as out:

        def show_progress(fraction_read: float) -> None:
            fraction_of_limit = count / limit if limit else 0.0
            bar.update(max(fraction_read, fraction_of_limit), f"{count:,} tokens")

        for batch in _batch_pieces(read_pieces(show_progress)):
            ids = encoder.encode(batch)
            if limit is not None:
                ids = ids[: limit - count]
            data = np.array(ids, dtype).tobytes()
            out.write(data)
            checksum.update(data)
            count += len(ids)
            if count == limit:
                break
    if count == 0:
        raise UserError(f"No text found in {name}: its documents are empty.")
    metadata = {"tokens": count, "dtype": dtype, "sha256": checksum.hexdigest()}
    write_json(folder / "tokens.json", format_header(_FORMAT, _VERSION) | metadata)


def open_tokens(folder: Path) -> TokenArray:
    """Memory-map a cache entry without reading it. Its length is verified, but not its checksum."""
    damaged = (
        f"The token cache {folder} is damaged. Delete that folder, and it will be built again."
    )
    try:
        metadata = read_versioned_json(
            folder / "tokens.json", _FORMAT, _VERSION, tokens=int, dtype=str, sha256=str
        )
    except NewerFormatError:
        raise
    except UserError as error:
        raise UserError(f"{damaged} {error}") from error

    file = folder / "tokens.bin"
    expected_bytes = metadata["tokens"] * _BYTES_PER_ID.get(metadata["dtype"], 0)
    if expected_bytes == 0 or not file.is_file() or file.stat().st_size != expected_bytes:
        raise UserError(damaged)
    ids = np.memmap(file, metadata["dtype"], mode="r")
    return TokenArray(ids=ids, checksum=metadata["sha256"], folder=folder)
