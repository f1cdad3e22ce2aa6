"""A tokenizer for models with random weights, whose text is the token ids in decimal."""

from collections.abc import Iterable

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def numbered_tokenizer(vocabulary_size: int) -> PreTrainedTokenizerFast:
    """Return a tokenizer that reads "7 12" as [7, 12]. It has no special tokens, so no EOS."""
    vocabulary = {str(id_): id_ for id_ in range(vocabulary_size)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def to_text(ids: Iterable[int]) -> str:
    """Return the text of these token ids."""
    return " ".join(map(str, ids))


def to_ids(text: str) -> list[int]:
    """Return the token ids of this text."""
    return [int(word) for word in text.split()]
