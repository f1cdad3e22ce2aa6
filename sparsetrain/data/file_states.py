"""Notice that a file has changed, and read a large file only once for as long as it has not."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError

# What is learnt of a file of at least this size is noted. Smaller files are read every time.
_NOTE_FROM_BYTES = 2**24
_READING_THREADS = 8


class FileState(NamedTuple):
    """A file's size and times. Every write moves its ctime, which no program can set back."""

    path: Path
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileState":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def check_unchanged(self) -> None:
        if FileState.of(self.path) != self:
            raise UserError(
                f"{self.path} changed while it was being read. Repeat the command once nothing "
                "writes to it."
            )

    def note_key(self, *question: object) -> str:
        """Return the key of the cache's note that answers `question`, or else holds the SHA-256."""
        return digest(str(self.path.resolve()), self.size, self.mtime_ns, self.ctime_ns, *question)


class FileScan(NamedTuple):
    """A pass over a file.

    Attributes:
        file: The file.
        run: Reads the file, and returns the result as a short string.
        question: Whatever decides that result besides the file's content.
    """

    file: FileState
    run: Callable[[], str]
    question: tuple[object, ...] = ()


def sha256_scan(file: FileState) -> FileScan:
    def run() -> str:
        with file.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return FileScan(file, run)


def run_scans(
    name: str, scans: Sequence[FileScan], cache: Cache, reread: bool = False
) -> list[str]:
    """Return the result of each scan. Processes that share the cache divide the large files.

    Args:
        name: What the files are, for the progress bar.
        scans: The scans.
        cache: The cache that keeps the results for large files.
        reread: Whether to run the scans even if their results are known.
    """

    def result(scan: FileScan, wait: bool) -> str | None:
        def run() -> str:
            value = scan.run()
            scan.file.check_unchanged()
            return value

        if scan.file.size < _NOTE_FROM_BYTES:
            return run()
        key = scan.file.note_key(*scan.question)
        if reread and cache.read_note(key):
            cache.write_note(key, value := run())
            return value
        return cache.remember(key, run, wait)

    results = []
    with progress(f"Checking {name}", len(scans)) as bar, contextlib.ExitStack() as stack:
        each: Any = map
        if sum(scan.file.size >= _NOTE_FROM_BYTES for scan in scans) > 1:
            # Unlike an executor's, these threads do not hold up the exit after Ctrl-C.
            each = stack.enter_context(ThreadPool(_READING_THREADS)).imap
        for value in each(partial(result, wait=False), scans):
            results.append(value)
            bar.update(len(results))
    return [str(value or result(scan, True)) for scan, value in zip(scans, results, strict=True)]
