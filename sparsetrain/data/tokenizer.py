"""Load a named tokenizer, or train a byte-level BPE on the user's text."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.data.data_source import DataSource
from sparsetrain.data.records import Chat, TextPiece
from sparsetrain.data.token_files import needs_tokenizer_error
from sparsetrain.models.files import as_user_error
from sparsetrain.models.load import read_tokenizer

EOS_TOKEN = "<|endoftext|>"
"""The only special token of a tokenizer that we train. It also serves as BOS."""


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerFast:
    """Load a tokenizer from a folder or the Hub, and refuse one that has no EOS token."""
    tokenizer = read_tokenizer(
        user_path(name), f"Cannot load the tokenizer {name} from a folder or the Hub"
    )
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer {name} has no EOS token, which must separate documents.")
    return tokenizer


def train_tokenizer(
    sources: Sequence[DataSource], vocab_size: int, characters: int, folder: Path
) -> None:
    """Train a byte-level BPE tokenizer, and save it.

    Args:
        sources: The text to train on.
        vocab_size: The most tokens that the vocabulary may have, counting EOS.
        characters: About how much text to use. It is taken equally from the start of each source.
        folder: Where to save the tokenizer.
    """
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[EOS_TOKEN],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_sample_text(sources, characters), trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=EOS_TOKEN, eos_token=EOS_TOKEN
    )
    with as_user_error(f"Cannot save the tokenizer in {folder.parent}"):
        tokenizer.save_pretrained(folder)


def _sample_text(sources: Sequence[DataSource], characters: int) -> list[str]:
    """Return the first pieces of each source, until it has given its share of `characters`."""
    texts = []
    with progress("Training a tokenizer") as bar:
        for source in sources:
            taken = 0
            for piece in source.pieces():
                if not isinstance(piece, TextPiece):
                    content = "a chat" if isinstance(piece, Chat) else "token ids"
                    raise needs_tokenizer_error(piece.location, content)
                texts.append(piece.text)
                taken += len(piece.text)
                bar.update(0, f"{source.name}: {taken:,} characters")
                if taken * len(sources) >= characters:
                    break
            source.check_unchanged()
            if taken == 0:
                raise UserError(f"No text found in {source.name}: its documents are empty.")
    return texts
