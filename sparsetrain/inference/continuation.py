"""One prompt's new tokens, and their text as it becomes known."""

from collections.abc import Callable
from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT = 16  # tokens of the prompt: some tokenizers drop the space before a text's first word


class Continuation:
    """The pieces that `stream` is given are whole characters, and add up to `text`."""

    def __init__(
        self, tokenizer: Any, prompt: list[int], ends: set[int], stream: Callable[[str], Any] | None
    ) -> None:
        self.tokens: list[int] = []
        self.text, self.ended = "", False
        self._backend, self._ends, self._stream = tokenizer.backend_tokenizer, ends, stream
        self._prompt = prompt
        self._restart()

    def _restart(self) -> None:
        """After the longest tail that is whole characters."""
        tails = ((self._prompt + self.tokens)[-size:] for size in range(_CONTEXT, 0, -1))
        whole = next((tail for tail in tails if "\ufffd" not in self._backend.decode(tail)), [])
        self._pieces, self._waiting = DecodeStream(whole, skip_special_tokens=True), list[int]()

    def _emit(self, piece: str | None) -> None:
        if piece:
            self.text += piece
            if self._stream is not None:
                self._stream(piece)

    def add(self, token: int) -> None:
        if self.ended:
            return
        self.tokens.append(token)
        self.ended = token in self._ends
        if self.ended:
            self.finish()
            return
        self._waiting.append(token)
        try:
            piece = self._pieces.step(self._backend, token)
        except (
            Exception
        ):  # stray bytes have made the tokenizer take back a character that it had given
            self.finish()
            return
        if piece:
            self._waiting = []
            self._emit(piece)

    def finish(self) -> None:
        """Bytes that never became a character end as U+FFFD."""
        self._emit(self._backend.decode(self._waiting))
        self._restart()
