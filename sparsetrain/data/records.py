"""What a source yields: pieces of text, chats and rows of token ids, and how a record becomes one.

A record is a JSON object or a row of a table. The type of its field's value says what it holds.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparsetrain.common.errors import UserError, suggest

DEFAULT_FIELD = "text"

# A record without the default field is read from the first of these that it has.
_OTHER_USUAL_FIELDS = ("input_ids", "messages")
_PADDING_FIELD = "attention_mask"
MAX_PIECE_CHARACTERS = 2**15
# Matches up to the last place where a word is followed by a space and another word.
_UP_TO_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextPiece(NamedTuple):
    """A document, or a part of a long one. Pieces bound memory, and are tokenized in parallel.

    Where a document is divided among shards, the same piece ends one and begins the next. It
    `is_shared`, and each of them takes about half of its tokens.
    """

    text: str
    ends_document: bool
    is_shared: bool = False


class Chat(NamedTuple):
    """A conversation for the tokenizer's chat template, and its place for messages."""

    messages: list[dict[str, Any]]
    location: object


class TokenRow(NamedTuple):
    """A record's token ids, and its place for messages."""

    ids: np.ndarray
    location: object


Piece = TextPiece | Chat | TokenRow


class NoSuchFieldError(UserError):
    """A record lacks the field. So its file may hold something else than documents."""


def split_document(chunks: Iterable[str]) -> Iterator[TextPiece]:
    """Yield the pieces of one document, given as consecutive chunks. A blank one yields none.

    Where possible, a cut falls before a space between two words. The cuts must never change:
    tokenizers are trained on these pieces, and a stored run needs its tokenizer to come out again.
    """
    pending = ""
    was_cut = False
    for chunk in chunks:
        pending += chunk
        start = 0
        while len(pending) - start > MAX_PIECE_CHARACTERS:
            limit = start + MAX_PIECE_CHARACTERS
            words = _UP_TO_LAST_WORD_GAP.match(pending, start, limit)
            end = words.end() if words else limit
            yield TextPiece(pending[start:end], ends_document=False)
            start = end
            was_cut = True
        pending = pending[start:]
    if was_cut or pending.strip():
        yield TextPiece(pending, ends_document=True)


def replace_surrogates(text: str) -> str:
    """Replace each half of an escaped emoji, which scraped text holds and tokenizers refuse."""
    try:
        text.encode()  # many times faster than the search
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def needed_columns(field: str, columns: list[str], location: object) -> list[str]:
    """Return those of a table's `columns` that `record_pieces` reads."""
    top = _find_keys(field, columns, location)[0]
    return [top, _PADDING_FIELD] if top != _PADDING_FIELD and _PADDING_FIELD in columns else [top]


def record_pieces(record: Any, field: str, location: object) -> Iterable[Piece]:
    """Return the pieces of the document in one JSON object or table row.

    Args:
        record: The object or row.
        field: The field that holds the document, which may be nested, as `meta.body` is. A null
            there counts as an empty document.
        location: What prints as the record's place, such as "a.jsonl, line 3".
    """
    value = field_value(record, field, location)
    if isinstance(value, str):
        return split_document([replace_surrogates(value)])
    if value is None or value == []:
        return ()
    if isinstance(value, list) and isinstance(value[0], dict):
        return [_chat(value, location)]
    if isinstance(value, list) and type(value[0]) is int:
        return [_token_row(value, record.get(_PADDING_FIELD), location)]
    raise UserError(
        f"{location}: the field {field!r} is of type {type(value).__name__}, and not text, "
        "a list of messages or a list of token ids."
    )


def field_value(record: Any, field: str, location: object) -> Any:
    """Return what a record holds in `field`. The arguments are those of `record_pieces`."""
    if not isinstance(record, dict):
        raise NoSuchFieldError(
            f'{location}: expected an object such as {{"{field}": "..."}}, '
            f"not a {type(record).__name__}."
        )
    return record[field] if field in record else _nested_value(record, field, location)


def _find_keys(field: str, names: Iterable[str], location: object) -> list[str]:
    """Return the keys that lead to `field`, in a record with the top-level `names`."""
    candidates = [[field], field.split(".")]
    if field == DEFAULT_FIELD:
        candidates += [[usual] for usual in _OTHER_USUAL_FIELDS]
    for keys in candidates:
        if keys[0] in names:
            return keys
    raise _no_such_field_error(field, names, location)


def _nested_value(record: dict[str, Any], field: str, location: object) -> Any:
    value: Any = record
    keys = _find_keys(field, record, location)
    for depth, key in enumerate(keys):
        if value is None:
            break
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            parent = ".".join(keys[:depth])
            names = [f"{parent}.{name}" for name in value] if isinstance(value, dict) else [parent]
            raise _no_such_field_error(field, names, location)
    return value


def _no_such_field_error(field: str, names: Iterable[str], location: object) -> UserError:
    return NoSuchFieldError(
        f"{location}: there is no field {field!r}. Set data.text_field. {suggest(field, names)}"
    )


def _chat(turns: list[Any], location: object) -> Chat:
    messages = []
    for number, turn in enumerate(turns, 1):
        keys = set(turn) if isinstance(turn, dict) else set()
        if "role" not in keys or keys.isdisjoint(("content", "tool_calls")):
            raise UserError(f"{location}: message {number} needs a 'role' and a 'content'.")
        # A table gives every message all keys that any has, and templates test for their presence.
        present = {key: value for key, value in turn.items() if value is not None}
        messages.append({"content": ""} | present)
    return Chat(messages, location)


def _token_row(values: list[Any], attention_mask: Any, location: object) -> TokenRow:
    if set(map(type, values)) != {int}:
        raise UserError(f"{location}: its token ids are not all whole numbers.")
    ids = np.array(values)
    if isinstance(attention_mask, list) and len(attention_mask) == len(values):
        ids = ids[[bool(attended) for attended in attention_mask]]
    return TokenRow(ids, location)
