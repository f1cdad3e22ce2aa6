"""Decide which token ids a document gets: BOS and EOS, a chat's template, a long text's cuts."""

import hashlib
import re
from collections.abc import Iterable, Iterator

import jinja2
import tokenizers
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.cache import digest
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.data.records import (
    Chat,
    Piece,
    TextPiece,
    TokenRow,
    replace_surrogates,
    split_document,
)
from sparsetrain.data.settings import RULES
from sparsetrain.data.special_tokens import added_bos
from sparsetrain.data.workers import Segment, tokenize

_CONTEXT_CHARACTERS = 64  # on each side of a cut
_MAX_UNCUT_CHARACTERS = 2**20
# Some templates print today's date. A chat must get the same tokens on every day, so this macro
# hides the function that they call.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%d', '01') | replace('%m', '01')"
    " | replace('%b', 'Jan') | replace('%B', 'January') | replace('%Y', '2025') }}{% endmacro %}"
)


def outside_vocabulary_error(location: object, token: int, vocab_size: int) -> UserError:
    return UserError(
        f"{location} holds the token id {token}, but the tokenizer's vocabulary has only "
        f"{vocab_size:,}. Name the tokenizer that made these ids."
    )


class DocumentEncoder:
    """A copy of a tokenizer that is set up for documents. It neither pads nor truncates.

    Args:
        tokenizer: The tokenizer, which is not changed.
        keep_special: Whether a special token that a text spells out, such as `<|endoftext|>`,
            becomes that token. Otherwise it is encoded as plain text.
        rules: The version of the reading rules.

    Attributes:
        backend: The copy.
        bos_id: The id that the tokenizer puts before a text, or None.
        eos_id: The id of EOS.
        vocab_size: One more than the largest id.
        dtype: The narrowest of the cache's types that holds every id.
        fingerprint: A digest of everything that decides the ids, for cache keys.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, keep_special: bool = False, rules: int = RULES
    ) -> None:
        self._tokenizer = tokenizer
        self._keep_special = keep_special
        self._rules = rules
        self.backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.bos_id = None if rules == 1 else added_bos(tokenizer)
        self.eos_id = tokenizer.eos_token_id
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1
        self.dtype = "<u2" if self.vocab_size <= 2**16 else "<u4"

        backend_hash = hashlib.sha256(self.backend.to_str().encode()).hexdigest()
        self.fingerprint = self._first_fingerprint = digest(backend_hash, self.eos_id)
        if rules > 1:
            options = (rules, self.bos_id, keep_special, tokenizer.chat_template)
            self.fingerprint = digest(backend_hash, self.eos_id, *options)

        # Where one token is both, the EOS of a document is the BOS of the next.
        self._bos = [] if self.bos_id in (None, self.eos_id) else [self.bos_id]
        added = tokenizer.added_tokens_decoder.values()
        markers = {token.content for token in added if token.special} - {tokenizer.unk_token, ""}
        self._marker_starts = {marker[0] for marker in markers}  # found far faster than a pattern
        self._marker = re.compile("|".join(map(re.escape, sorted(markers))))

    def first_rules_fingerprint(self) -> str | None:
        """Return the `fingerprint` under the first rules, if the ids that they gave will do.

        They added no BOS, and tokenized a long document's pieces without context. That changes at
        most a word at each cut, unless the tokenizer marks the start of a text.
        """
        texts = ["one.", " two", "one. two", "one.two", "two"]
        start, spaced, whole, joined, end = (e.ids for e in tokenize(self.backend, texts, False))
        marks_start = start + spaced != whole or start + end != joined
        is_alike = self.bos_id is None and not self._keep_special and not marks_start
        return self._first_fingerprint if is_alike else None

    def spelt_out(self, segment: Segment) -> str | None:
        """Return a special token that `segment` spells out and will not get, if there is one."""
        if segment.keeps_special or not any(start in segment.text for start in self._marker_starts):
            return None
        match = self._marker.search(segment.text)
        return match[0] if match else None

    def segments(self, pieces: Iterable[Piece]) -> Iterator[tuple[Segment, bool]]:
        """Yield the work for `workers.encode_segments`, and whether each segment is of a chat."""
        remaining = iter(pieces)
        for piece in remaining:
            if isinstance(piece, TokenRow):
                yield self._row_segment(piece), False
            elif isinstance(piece, Chat):
                rendered = split_document([self._render(piece)])
                for first in rendered:
                    for segment in self._document_segments(first, rendered, [], keep_special=True):
                        yield segment, True
            else:
                before = self._bos
                if self._keep_special and before and piece.text.startswith(self._spelling(before)):
                    before = []
                for segment in self._document_segments(
                    piece, remaining, before, self._keep_special
                ):
                    yield segment, False

    def _spelling(self, ids: list[int]) -> str:
        return str(self.backend.id_to_token(ids[0]))

    def _row_segment(self, row: TokenRow) -> Segment:
        """Frame a row as one document, unless its own EOS shows that it has been framed."""
        ids = row.ids.tolist()
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise outside_vocabulary_error(row.location, extreme, self.vocab_size)
        if ids and self.eos_id not in ids:
            before = [] if ids[0] == self.bos_id else self._bos
            ids = [*before, *ids, self.eos_id]
        return Segment(ids, "", 0, self._keep_special, [])

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(f"{chat.location} is a chat, but the tokenizer has no chat template.")
        try:
            template = self._tokenizer.get_chat_template()
            if "strftime_now" in template:
                template = _FIXED_DATE + template
            rendered = self._tokenizer.apply_chat_template(
                chat.messages, chat_template=template, tokenize=False
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise UserError(
                f"{chat.location}: the chat template refuses this chat: {first_line(error)}"
            ) from error
        return replace_surrogates(str(rendered))

    def _document_segments(
        self, piece: TextPiece, later: Iterator[Piece], before: list[int], keep_special: bool
    ) -> Iterator[Segment]:
        """Yield the segments of the document that starts with `piece` and goes on in `later`.

        A segment begins with the end of the one before it. So the tokenizer does not take it for
        the start of a text, and the segments get the ids that the whole document would.
        """
        text = piece.text
        context_tokens = 0
        if piece.is_shared:
            context_start, _, context_tokens = self._halve(piece, keep_special)
            text = text[context_start:]
            before = []
        while not piece.ends_document:
            following = next(later)
            assert isinstance(following, TextPiece)
            piece = following
            end = len(text)
            text += piece.text
            cut = (end, end, 0) if self._rules == 1 else self._find_cut(text, end, keep_special)
            if cut is not None:
                context_start, end, next_context_tokens = cut
                yield Segment(before, text[:end], context_tokens, keep_special, [])
                before = []
                text = text[context_start:]
                context_tokens = next_context_tokens
        after = [self.eos_id]
        if piece.is_shared:
            _, end, _ = self._halve(piece, keep_special)
            text = text[: end - len(piece.text)]
            after = []
        elif keep_special and text.rstrip().endswith(self._spelling(after)):
            after = []
        yield Segment(before, text, context_tokens, keep_special, after)

    def _halve(self, shared: TextPiece, keep_special: bool) -> tuple[int, int, int]:
        """Return the cut in a piece that two shards share. Both find the same one."""
        middle = len(shared.text) // 2
        return self._find_cut(shared.text, middle, keep_special) or (middle, middle, 0)

    def _find_cut(self, text: str, near: int, keep_special: bool) -> tuple[int, int, int] | None:
        """Find the last place up to `near` where what follows leaves the tokens before it alone.

        Returns:
            The start of the context before that place, the place, and the number of the context's
            tokens. None if there is no such place nearby.
        """
        if near < 4 * _CONTEXT_CHARACTERS:
            return None
        for end in range(near, near - _CONTEXT_CHARACTERS, -1):
            start = end - _CONTEXT_CHARACTERS
            texts = [text[start:end], text[start : end + _CONTEXT_CHARACTERS]]
            alone, followed = (e.ids for e in tokenize(self.backend, texts, keep_special))
            if followed[: len(alone)] == alone:
                return start, end, len(alone)
        return (near, near, 0) if near > _MAX_UNCUT_CHARACTERS else None
