"""The folder for tokens, trained tokenizers and compiled kernels, each kept under a digest of what it came from."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from sparsetrain.common.files import atomic, remove_partial, user_path, write_text


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: str | Path | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sparsetrain"
        self.root = user_path(root or os.environ.get("SPARSETRAIN_CACHE") or default)

    def folder(self, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """Return an entry, which `build` fills if it is missing. Of several processes, one builds and the rest wait."""
        entry = self.root / kind / key
        if not entry.is_dir():
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_name(f".{key}.lock")):
                if not entry.is_dir():
                    remove_partial(entry.parent, key)
                    with atomic(entry) as temporary:
                        temporary.mkdir()
                        build(temporary)
        return entry

    def recall(self, key: str) -> str | None:
        note = self.root / "notes" / key
        return note.read_text(encoding="utf-8") if note.is_file() else None

    def remember(self, key: str, value: str) -> None:
        if self.recall(key) != value:
            write_text(self.root / "notes" / key, value)
