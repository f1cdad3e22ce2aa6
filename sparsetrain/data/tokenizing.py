"""Tokenize a source into the cache, in shards that survive a kill and that processes can share.

Until the entry `KEY` is complete, its work lies in the folder `.KEY.unfinished`:

    N.bin     the ids of shard N so far
    N.json    how many of them are safely on disk, their CRC-32, and how far the shard has been read
    N.lock    held by the process that works on shard N

Every process that needs the entry takes the next shard that is neither finished nor locked. So
processes need no ranks, and may come and go. One of them then joins the shards in order, which
gives the same ids however the work was divided.
"""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock

from sparsetrain.common.cache import Cache
from sparsetrain.common.console import ProgressBar, progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import write_json
from sparsetrain.common.versions import NewerFormatError, format_header, read_versioned_json
from sparsetrain.data.file_states import FileState
from sparsetrain.data.records import Piece
from sparsetrain.data.token_cache import BYTES_PER_ID, IDS_FILE, describe_tokens
from sparsetrain.data.tokens import DocumentEncoder
from sparsetrain.data.workers import EncoderPool, Segment

_FORMAT = "token-shard"
_VERSION = 1

_BATCH_CHARACTERS = 2**18  # tokenized in one call
# Each segment counts for this much more than its length, or a batch of short ones would be huge.
_SEGMENT_OVERHEAD_CHARACTERS = 64
_SAVE_EVERY_SECONDS = 2.0
_POLL_SECONDS = 0.2
_COPY_BYTES = 2**22

log = logging.getLogger(__name__)


class Shard(NamedTuple):
    """Consecutive whole documents of a source.

    Attributes:
        read: Yields the documents, the same ones every time.
        files: The files that they come from, which must not change meanwhile.
        size: About how many characters they have, or 0 if that is unknown.
    """

    read: Callable[[], Iterator[Piece]]
    files: Sequence[FileState] = ()
    size: int = 0


@dataclass
class _ShardProgress:
    """What `N.json` holds. `shards` is the number of all shards, which tells how they were cut."""

    shards: int
    segments: int = 0
    characters: int = 0
    tokens: int = 0
    crc32: int = 0
    finished: bool = False
    has_chats: bool = False
    spelt_out: str = ""


@dataclass
class _Batch:
    """Consecutive segments of the shard `index`."""

    index: int
    segments: list[Segment] = dataclasses.field(default_factory=list)
    characters: int = 0
    has_chats: bool = False
    is_last: bool = False


def build_tokens(
    name: str,
    shards: Sequence[Shard],
    encoder: DocumentEncoder,
    limit: int | None,
    cache: Cache,
    entry: Path,
) -> None:
    """Tokenize a source in constant memory, with any processes that do the same, into `entry`.

    Args:
        name: The source's name, for messages.
        shards: The source's documents.
        encoder: The tokenizer.
        limit: The number of tokens at which to stop, or None to take them all.
        cache: The cache.
        entry: The folder to create in it.
    """
    job = _TokenizingJob(name, shards, encoder, limit, entry)
    try:
        job.tokenize()
        with filelock.FileLock(entry.with_name(f".{entry.name}.lock")):
            if not entry.is_dir():
                checksum = job.join()
                cache.write_note(FileState.of(entry / IDS_FILE).note_key(), checksum)
    except (OSError, UserError) as error:
        if not entry.is_dir():  # Otherwise another process finished, and removed the shards.
            if isinstance(error, OSError) and error.filename is None:
                raise UserError(
                    f"Cannot write the tokens of {name} to {job.folder}: {error}. What is done is "
                    "kept, and the same command continues it."
                ) from error
            raise
    shutil.rmtree(job.folder, ignore_errors=True)


class _TokenizingJob:
    """One process's part in building an entry."""

    def __init__(
        self,
        name: str,
        shards: Sequence[Shard],
        encoder: DocumentEncoder,
        limit: int | None,
        entry: Path,
    ) -> None:
        self._name = name
        self._shards = shards
        self._encoder = encoder
        self._limit = limit
        self._entry = entry
        self._id_bytes = BYTES_PER_ID[encoder.dtype]
        self.folder = entry.with_name(f".{entry.name}.unfinished")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._progress = [_ShardProgress(len(shards)) for _ in shards]
        # The lock and the open ids of each shard that this process works on.
        self._claimed: dict[int, tuple[filelock.BaseFileLock, BinaryIO]] = {}

    # The shards on disk

    def _file(self, index: int, suffix: str) -> Path:
        return self.folder / f"{index:05d}.{suffix}"

    def _load(self, index: int) -> _ShardProgress:
        """Return a shard's saved progress. If that is missing or unfit, the shard starts anew."""
        fields = {field.name: field.type for field in dataclasses.fields(_ShardProgress)}
        try:
            saved = read_versioned_json(self._file(index, "json"), _FORMAT, _VERSION, **fields)  # type: ignore[arg-type]
        except NewerFormatError:
            raise
        except UserError:
            saved = {}
        if saved.get("shards") != len(self._shards):
            return _ShardProgress(len(self._shards))
        return _ShardProgress(**{name: saved[name] for name in fields})

    def _refresh(self) -> None:
        """Learn what other processes have saved."""
        saved = {path.name for path in self.folder.iterdir()}
        for index, known in enumerate(self._progress):
            is_open = not known.finished and index not in self._claimed
            if is_open and self._file(index, "json").name in saved:
                self._progress[index] = self._load(index)

    def _claim(self, index: int) -> bool:
        """Take a shard, unless another process has it or has finished it."""
        lock = filelock.FileLock(self._file(index, "lock"))
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        known = self._progress[index] = self._load(index)
        if known.finished or self._entry.is_dir():
            lock.release()
            return False
        self._file(index, "bin").touch()
        ids = self._file(index, "bin").open("r+b")
        ids.seek(known.tokens * self._id_bytes)
        self._claimed[index] = (lock, ids)
        return True

    def _save(self, index: int) -> None:
        for file in self._shards[index].files:
            file.check_unchanged()
        _, ids = self._claimed[index]
        ids.flush()
        os.fsync(ids.fileno())
        content = format_header(_FORMAT, _VERSION) | dataclasses.asdict(self._progress[index])
        write_json(self._file(index, "json"), content)

    def _release(self, index: int) -> None:
        lock, ids = self._claimed.pop(index)
        try:
            ids.close()
        finally:
            lock.release()

    def _needed(self) -> list[_ShardProgress]:
        """Return the progress of the shards up to the first at which the limit has been reached."""
        if self._limit is not None:
            totals = itertools.accumulate(known.tokens for known in self._progress)
            for index, total in enumerate(totals):
                if total >= self._limit:
                    return self._progress[: index + 1]
        return self._progress

    def _has_enough(self, index: int) -> bool:
        """Return whether the shards up to `index` hold as many tokens as the limit."""
        if self._limit is None:
            return False
        return sum(known.tokens for known in self._progress[: index + 1]) >= self._limit

    def _is_complete(self) -> bool:
        needed = self._needed()
        if needed and self._has_enough(len(needed) - 1):
            needed = needed[:-1]
        return all(known.finished for known in needed)

    # Tokenizing

    def tokenize(self) -> None:
        """Work on free shards, and wait for the others, until all that are needed are saved."""
        self._refresh()
        if saved := sum(known.tokens for known in self._progress):
            log.info("%s: continuing from %s tokens that are done.", self._name, f"{saved:,}")
        pool = EncoderPool(self._encoder.backend, self._encoder.dtype)
        with contextlib.closing(pool), progress(f"Tokenizing {self._name}", 1.0) as bar:
            while not self._entry.is_dir() and not self._is_complete():
                try:
                    has_worked = self._work_on_free_shards(pool, bar)
                finally:
                    for index in list(self._claimed):
                        self._release(index)
                if not has_worked:
                    time.sleep(_POLL_SECONDS)
                self._refresh()
                self._show(bar)

    def _work_on_free_shards(self, pool: EncoderPool, bar: ProgressBar) -> bool:
        """Go through the shards once, and return whether there was anything to do."""
        has_worked = False
        last_save = time.monotonic()
        for batch, ids in self._encoded_batches(pool):
            has_worked = True
            self._append(batch, ids)
            is_due = time.monotonic() - last_save > _SAVE_EVERY_SECONDS
            is_enough = self._has_enough(batch.index)
            if is_due or is_enough or batch.is_last:
                self._save(batch.index)
            if batch.is_last:
                self._release(batch.index)
            if is_enough or (is_due and self._entry.is_dir()):
                break
            if is_due:
                last_save = time.monotonic()
                self._refresh()
                self._show(bar)
        return has_worked

    def _batches(self) -> Iterator[_Batch]:
        """Claim one free shard after the other, and yield what is left to do in each."""
        for index, shard in enumerate(self._shards):
            if self._has_enough(index):
                return
            if self._progress[index].finished or not self._claim(index):
                continue
            segments = self._encoder.segments(shard.read())
            batch = _Batch(index)
            for segment, is_chat in itertools.islice(
                segments, self._progress[index].segments, None
            ):
                batch.segments.append(segment)
                batch.characters += len(segment.text) + len(segment.before)
                batch.has_chats |= is_chat
                overhead = _SEGMENT_OVERHEAD_CHARACTERS * len(batch.segments)
                if batch.characters + overhead >= _BATCH_CHARACTERS:
                    yield batch
                    batch = _Batch(index)
            batch.is_last = True
            yield batch

    def _encoded_batches(self, pool: EncoderPool) -> Iterator[tuple[_Batch, bytes]]:
        """Yield each batch in order with its ids.

        An error in reading waits for the batches before it, since they may reach the limit.
        """
        pending: collections.deque[tuple[_Batch, Future[bytes]]] = collections.deque()
        batches = self._batches()
        failure = None
        while True:
            try:
                for batch in itertools.islice(batches, pool.depth - len(pending)):
                    pending.append((batch, pool.submit(batch.segments)))
            except (UserError, OSError) as error:
                failure = error
            if not pending:
                break
            batch, ids = pending.popleft()
            yield batch, ids.result()
        if failure is not None:
            for index in self._claimed:
                self._save(index)
            raise failure

    def _append(self, batch: _Batch, ids: bytes) -> None:
        self._claimed[batch.index][1].write(ids)
        known = self._progress[batch.index]
        known.segments += len(batch.segments)
        known.characters += batch.characters
        known.tokens += len(ids) // self._id_bytes
        known.crc32 = zlib.crc32(ids, known.crc32)
        known.finished = batch.is_last
        known.has_chats |= batch.has_chats
        if not known.spelt_out:
            known.spelt_out = next(filter(None, map(self._encoder.spelt_out, batch.segments)), "")

    def _show(self, bar: ProgressBar) -> None:
        done = 0.0
        for shard, known in zip(self._shards, self._progress, strict=True):
            if known.finished:
                done += 1
            elif shard.size:
                done += min(known.characters / shard.size, 1)
        tokens = sum(known.tokens for known in self._progress)
        of_limit = tokens / self._limit if self._limit else 0.0
        bar.update(max(done / len(self._shards), of_limit), f"{tokens:,} tokens")

    # Joining

    def join(self) -> str:
        """Join the shards into the entry, and return its checksum.

        A shard is deleted once it has been copied, so this takes little more space, and a process
        that follows a killed one copies only the rest.
        """
        needed = self._needed()
        tokens = sum(known.tokens for known in needed)
        if tokens == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise UserError(f"No text found in {self._name}: its documents are empty.")
        tokens = min(tokens, self._limit or tokens)
        size = tokens * self._id_bytes

        joined = self.folder / "joined"
        joined.mkdir(exist_ok=True)
        (joined / IDS_FILE).touch()
        checksum = hashlib.sha256()
        with (joined / IDS_FILE).open("r+b") as out, progress("Joining", len(needed)) as bar:
            for index, known in enumerate(needed):
                start = out.tell()
                crc32 = 0
                for chunk in self._copy(index, known.tokens * self._id_bytes, out):
                    crc32 = zlib.crc32(chunk, crc32)
                    checksum.update(chunk[: max(size - start, 0)])
                    start += len(chunk)
                if crc32 != known.crc32:
                    self._file(index, "json").unlink(missing_ok=True)
                    raise UserError(
                        f"{self._file(index, 'bin')} is damaged. Repeat the command, and only that "
                        "shard will be tokenized again."
                    )
                out.flush()
                os.fsync(out.fileno())
                if index < len(needed) - 1:  # The limit may cut the copy of the last one short.
                    self._file(index, "bin").unlink(missing_ok=True)
                bar.update(index + 1)
            out.truncate(size)
            os.fsync(out.fileno())

        has_chats = any(known.has_chats for known in needed)
        spelt_out = next((known.spelt_out for known in needed if known.spelt_out), None)
        sha256 = checksum.hexdigest()
        describe_tokens(joined, tokens, self._encoder.dtype, sha256, has_chats, spelt_out)
        joined.rename(self._entry)
        return sha256

    def _copy(self, index: int, size: int, out: BinaryIO) -> Iterator[bytes]:
        """Yield a shard's bytes as they are written to `out`, or read there if they were before."""
        file = self._file(index, "bin")
        with file.open("rb") if file.exists() else contextlib.nullcontext(out) as source:
            while chunk := source.read(min(size, _COPY_BYTES)):
                size -= len(chunk)
                if source is not out:
                    out.write(chunk)
                yield chunk
