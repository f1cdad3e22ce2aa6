"""Incremental detokenization: one prompt's new tokens, and their text as it becomes known."""

from collections.abc import Callable
from typing import Any

from tokenizers.decoders import DecodeStream

# New tokens are decoded after this many earlier ones, because some tokenizers drop the space before
# the first word of a text.
_CONTEXT_TOKENS = 16


class Continuation:
    """Collects the tokens that follow one prompt, until an EOS token.

    Args:
        tokenizer: A fast tokenizer.
        prompt: The prompt's token ids.
        eos_ids: The tokens that end the continuation.
        stream: Receives each new piece of text. Pieces are whole characters, and add up to `text`.

    Attributes:
        tokens: The new token ids, including the EOS token.
        text: Their text so far, without special tokens.
        ended: Whether an EOS token has arrived.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        eos_ids: set[int],
        stream: Callable[[str], Any] | None,
    ) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.ended = False
        self._backend = tokenizer.backend_tokenizer
        self._prompt = prompt
        self._eos_ids = eos_ids
        self._stream = stream
        self._pending_tokens: list[int] = []  # These have not produced any text yet.
        self._restart_detokenizer()

    def add(self, token: int) -> None:
        """Append a token, and emit the text that it completes. Tokens after EOS are ignored."""
        if self.ended:
            return
        self.tokens.append(token)
        if token in self._eos_ids:
            self.ended = True
            self.flush()
            return
        self._pending_tokens.append(token)
        try:
            piece = self._detokenizer.step(self._backend, token)
        except Exception:
            # Stray bytes have made the tokenizer take back a character that it had already given.
            self.flush()
            return
        if piece:
            self._pending_tokens = []
            self._emit(piece)

    def flush(self) -> None:
        """Emit the pending tokens. Bytes that never became a character turn into U+FFFD."""
        self._emit(self._backend.decode(self._pending_tokens))
        self._restart_detokenizer()

    def _emit(self, piece: str | None) -> None:
        if piece:
            self.text += piece
            if self._stream is not None:
                self._stream(piece)

    def _restart_detokenizer(self) -> None:
        """Start anew, with the longest tail of the tokens that is whole characters as context."""
        sequence = self._prompt + self.tokens
        tails = (sequence[-size:] for size in range(_CONTEXT_TOKENS, 0, -1))
        context = next((tail for tail in tails if "\ufffd" not in self._backend.decode(tail)), [])
        self._detokenizer = DecodeStream(context, skip_special_tokens=True)
        self._pending_tokens = []
