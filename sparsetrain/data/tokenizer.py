"""Load a named tokenizer, or train a byte-level BPE on the user's text."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.data.sources import Source
from sparsetrain.models.tokenizer import read_tokenizer

END_TOKEN = "<|endoftext|>"


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerFast:
    """`name` is a folder or a Hub name."""
    tokenizer = read_tokenizer(
        user_path(name), f"Cannot load the tokenizer {name} from a folder or the Hub"
    )
    if tokenizer.eos_token_id is None:
        raise UserError(
            f"The tokenizer {name} has no end token, and documents are separated by it."
        )
    return tokenizer


def train_tokenizer(
    sources: Sequence[Source], vocab_size: int, characters: int, folder: Path
) -> None:
    """Train on at most `characters` of text, taken equally from the start of each source, and save."""

    def sample() -> Iterator[str]:
        with progress("Training a tokenizer") as bar:
            for source in sources:
                taken = 0
                for piece in source.pieces():
                    yield piece.text
                    taken += len(piece.text)
                    bar.update(0, f"{source.name}: {taken:,} characters")
                    if taken * len(sources) >= characters:
                        break
                if not taken:
                    raise UserError(f"No text found in {source.name}: its documents are empty.")

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_TOKEN],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(list(sample()), trainer)
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=END_TOKEN, eos_token=END_TOKEN
    )
    wrapped.save_pretrained(folder)
