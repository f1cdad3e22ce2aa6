"""A dataset on the Hugging Face Hub. It is streamed, so only its tokens reach the disk."""

import importlib.util
import itertools
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.data.data_source import DataSource, ReadOptions, SourceRecord
from sparsetrain.data.documents import find_file_type
from sparsetrain.data.file_choice import is_token_file
from sparsetrain.data.records import Piece, record_pieces
from sparsetrain.data.tokenizing import Shard

# owner/dataset[@revision][:subset[:split]], or with the revision last
_HUB_NAME = re.compile(
    r"(?P<owner>\w[\w.-]*)/(?P<dataset>\w[\w.-]*)(@(?P<revision>[\w./-]+))?"
    r"(:(?P<subset>[\w.-]*)(:(?P<split>[\w.]+))?)?(?(revision)|(@(?P<last_revision>[\w./-]+))?)"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # five minutes in all

log = logging.getLogger(__name__)


@dataclass
class HubDataset(DataSource):
    """One split of a dataset, at the branch, tag or commit `revision`, or else at the newest.

    `fingerprint` sets `commit`, so that `shards` reads the very commit that the cache key names.
    """

    name: str
    repository: str
    revision: str | None
    subset: str | None
    split: str
    options: ReadOptions
    commit: str | None = None

    @property
    def _dataset(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    def fingerprint(self, cache: Cache) -> str:
        self.commit = self._find_commit(cache)
        return digest(self.repository, self.subset, self.split, self.options.field, self.commit)

    def record(self, rules: int) -> SourceRecord:
        return SourceRecord(rules, self._dataset, self.commit)

    def _find_commit(self, cache: Cache) -> str:
        """Return the run's own commit, or the Hub's. Offline, return the last one seen."""
        record = self.options.record
        if record.commit and record.dataset == self._dataset:
            return record.commit
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        # Runs under the first rules recorded no commit, but left this note. It is never rewritten.
        first_note = cache.read_note(digest("revision", self._dataset))
        if record.rules == 1 and first_note:
            return first_note

        note_key = digest("commit", self._dataset)
        try:
            info = huggingface_hub.dataset_info(self.repository, revision=self.revision, timeout=20)
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            last_seen = cache.read_note(note_key) or first_note
            if last_seen is None:
                raise UserError(
                    f"No text found: {self.name} is no local path, and the Hub gave no such "
                    f"dataset: {first_line(error)}"
                ) from error
            log.warning(
                "The Hub did not answer for %s. Using the revision last seen, %s.",
                self.name,
                last_seen,
            )
            return last_seen
        cache.write_note(note_key, str(info.sha))
        return str(info.sha)

    def shards(self) -> list[Shard]:
        if importlib.util.find_spec("datasets") is None:
            raise UserError(
                f"Reading {self.name} from the Hub needs another package: pip install datasets"
            )
        import datasets

        try:
            rows = datasets.load_dataset(
                self.repository, self.subset, split=self.split, revision=self.commit, streaming=True
            )
        except Exception as error:
            raise UserError(
                f"Cannot open {self.name} (written as owner/dataset@revision:subset:split): {error}"
            ) from error
        return [Shard(partial(self._read, rows, index)) for index in range(rows.num_shards)]

    def _read(self, dataset: Any, index: int) -> Iterator[Piece]:
        shard = f"{self.name}, shard {index + 1} of {dataset.num_shards}"
        rows = _patient_rows(dataset.shard(dataset.num_shards, index), shard)
        for number, row in enumerate(rows, 1):
            yield from record_pieces(row, self.options.field, f"{shard}, row {number}")


def _patient_rows(rows: Any, name: str) -> Iterator[Any]:
    """Yield each of a stream's rows once, and wait for the Hub whenever it stops answering."""
    done = 0
    delays = iter(_RETRY_SECONDS)
    while True:
        try:
            for row in itertools.islice(rows, done, None):
                yield row
                done += 1
                delays = iter(_RETRY_SECONDS)
            return
        except Exception as error:
            if not _may_pass(error):
                raise UserError(f"Cannot read {name}: {first_line(error)}") from error
            delay = next(delays, None)
            if delay is None:
                raise UserError(
                    f"The Hub stopped answering for {name}: {first_line(error)} Repeat the "
                    "command to continue from there."
                ) from error
            log.warning("The Hub did not answer for %s. Trying again in %d s.", name, delay)
            time.sleep(delay)


def _may_pass(error: Exception) -> bool:
    """Return whether `error` is the network's or a busy server's, and so not the data's."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is not None:
        return bool(status >= 500 or status in (408, 429))
    # Which HTTP library the client uses depends on its version.
    is_of_http = type(error).__module__.startswith(("http", "aiohttp"))
    return is_of_http or isinstance(error, OSError)


def find_hub_dataset(name: str, options: ReadOptions) -> HubDataset | None:
    match = _HUB_NAME.fullmatch(name)
    if not match:
        return None
    # `books/typo` beside a folder `books`, or `a/b.txt`, is more likely a mistyped local path.
    if Path(match["owner"]).exists() or find_file_type(Path(name)) or is_token_file(Path(name)):
        return None
    return HubDataset(
        name=name,
        repository=f"{match['owner']}/{match['dataset']}",
        revision=match["revision"] or match["last_revision"],
        subset=match["subset"] or None,
        split=match["split"] or "train",
        options=options,
    )
