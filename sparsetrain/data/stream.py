"""One source as one run of tokens, with nothing held out, for a model whose tokenizer is given."""

import contextlib
from collections.abc import Iterator

import numpy as np

from sparsetrain.common.cache import Cache
from sparsetrain.common.errors import UserError
from sparsetrain.data.sources import find_source
from sparsetrain.data.tokens import Encoder, cached_tokens, open_tokens


@contextlib.contextmanager
def _naming_the_option() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("data.text_field", "--text-field")) from error


class Text:
    """What `--data` names. Opening it reads one document, so that a wrong path or field stops a command early."""

    def __init__(self, name: str, field: str = "text") -> None:
        self.name, self._source, self._cache = name, find_source(name, field), Cache()
        self._content = self._source.fingerprint(self._cache)
        with _naming_the_option():
            if next(self._source.pieces(), None) is None:
                raise UserError(f"No text found in {name}: its documents are empty.")

    def tokens(self, encoder: Encoder, limit: int | None = None) -> np.ndarray:
        """The first `limit` tokens, with the end token after each document. Training shares the cache entry."""
        with _naming_the_option():
            folder = cached_tokens(self._cache, self._source, self._content, encoder, limit)
        return open_tokens(folder)[0]
