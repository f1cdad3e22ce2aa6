"""The on-disk cache of tokens, trained tokenizers and compiled kernels.

Each entry is a folder `ROOT/KIND/KEY`, whose key is a digest of everything that the entry was built
from. An entry is never changed once it exists.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from sparsetrain.common.files import atomic, remove_partial, user_path, write_text


def digest(*parts: object) -> str:
    """Return a hash of JSON-serializable values, as 32 hex digits.

    Cache keys and the token fingerprints of stored runs are such digests, so the hash must never
    change.
    """
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Cache:
    """A cache folder that several processes can share.

    Args:
        root: The folder. It defaults to `$SPARSETRAIN_CACHE`, or else to `sparsetrain` inside
            `$XDG_CACHE_HOME` or `~/.cache`.
    """

    def __init__(self, root: str | Path | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sparsetrain"
        self.root = user_path(root or os.environ.get("SPARSETRAIN_CACHE") or default)

    def folder(self, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """Return the folder of an entry, building the entry first if it is missing.

        If several processes ask for a missing entry, one builds it and the others wait.

        Args:
            kind: The subfolder that holds entries of this kind, such as "tokens".
            key: A digest of the entry's inputs.
            build: A function that writes the entry's files into the empty folder that it is given.
        """
        entry = self.root / kind / key
        if entry.is_dir():
            return entry
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f".{key}.lock")):
            # Another process may have built the entry while this one waited for the lock.
            if not entry.is_dir():
                remove_partial(entry.parent, key)
                with atomic(entry) as temporary:
                    temporary.mkdir()
                    build(temporary)
        return entry

    def read_note(self, key: str) -> str | None:
        """Return the string that `write_note` stored under `key`, or None if there is none."""
        note = self.root / "notes" / key
        return note.read_text(encoding="utf-8") if note.is_file() else None

    def write_note(self, key: str, value: str) -> None:
        """Store a short string under `key`. Unlike an entry, a note can be overwritten.

        A note only saves work, so a cache that is read-only or full goes without it.
        """
        if self.read_note(key) != value:
            with contextlib.suppress(OSError):
                write_text(self.root / "notes" / key, value)

    def remember(self, key: str, compute: Callable[[], str], wait: bool) -> str | None:
        """Return the note under `key`, computing and storing it first if it is missing.

        If another process is computing it, wait for that one, or without `wait` return None.
        """
        if note := self.read_note(key):
            return note
        with contextlib.ExitStack() as held:
            try:
                lock = FileLock(self.root / "notes" / f".{key}.lock")
                held.enter_context(lock.acquire(blocking=wait))
            except Timeout:
                return None
            except OSError:  # The cache is read-only.
                pass
            note = self.read_note(key) or compute()
            self.write_note(key, note)
        return note
