"""What every source of documents provides, and what a run records of how it read one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.files import require_writable
from sparsetrain.data.records import DEFAULT_FIELD, Piece
from sparsetrain.data.settings import RULES
from sparsetrain.data.token_cache import TokenArray, open_tokens, verify_tokens
from sparsetrain.data.tokenizing import Shard, build_tokens
from sparsetrain.data.tokens import DocumentEncoder


@dataclass(frozen=True)
class SourceRecord:
    """The choices with which a run read a source. It resumes with them, to get the same tokens.

    Attributes:
        rules: The version of the reading rules.
        dataset: A Hub dataset's repository, with `@` and any revision that the user named.
        commit: The commit that this stood for.
    """

    rules: int = RULES
    dataset: str | None = None
    commit: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source.

    Attributes:
        field: The field or column that holds the text, where documents have fields.
        token_dtype: The type of the ids in a file that does not state it, or None to tell it.
        record: What an earlier start of the same run chose.
    """

    field: str = DEFAULT_FIELD
    token_dtype: str | None = None
    record: SourceRecord = SourceRecord()


class DataSource(ABC):
    """A sequence of documents.

    A source of text implements `fingerprint` and `shards`. A source that already holds token ids
    also overrides `tokens`, which is the only way in which the rest of the package gets ids.

    Attributes:
        name: The source as the user named it, for messages.
    """

    name: str

    @abstractmethod
    def fingerprint(self, cache: Cache) -> str:
        """Return a digest that changes whenever the text does. Call this before reading.

        It goes into cache keys, so the same text must have the same digest in every release.
        """

    @abstractmethod
    def shards(self) -> list[Shard]:
        """Divide the documents, in order, into parts that can be read independently."""

    def pieces(self) -> Iterator[Piece]:
        """Yield the documents in order."""
        for shard in self.shards():
            yield from shard.read()

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise a `UserError` if what has been read may not be what `fingerprint` stands for."""

    def record(self, rules: int) -> SourceRecord:
        """Return what a run must keep to read the same text again. Call `fingerprint` first."""
        return SourceRecord(rules)

    def tokens(
        self,
        cache: Cache,
        fingerprint: str,
        encoder: DocumentEncoder,
        limit: int | None,
        reread: bool = False,
    ) -> TokenArray:
        """Return the source's verified token ids, tokenizing its text only if the cache lacks them.

        Args:
            cache: The cache that holds the ids.
            fingerprint: The result of `self.fingerprint`, which is too slow to compute twice.
            encoder: The tokenizer.
            limit: The most tokens to take from the start of the source, or None for all.
            reread: Whether to verify cached ids even if nothing has written to them since.
        """
        entry = token_entry(cache, fingerprint, encoder.fingerprint, limit)
        was_cached = entry.is_dir()
        if not was_cached:
            require_writable(
                entry, f"the cache {cache.root}, which lacks the tokens of {self.name}"
            )
            build_tokens(self.name, self.shards(), encoder, limit, cache, entry)
        array = open_tokens(entry)
        verify_tokens(self.name, array, cache, reread and was_cached)
        return array


def token_entry(cache: Cache, text: str, encoder: str, limit: int | None) -> Path:
    """Return the folder for a source's ids, given the fingerprints of its text and its encoder."""
    return cache.root / "tokens" / digest(text, encoder, limit)
