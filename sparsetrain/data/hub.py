"""A dataset on the Hugging Face Hub, streamed, so that only its tokens reach the disk."""

import importlib.util
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.data.documents import Piece, file_kind, record_pieces

_NAME = re.compile(
    r"(?P<owner>\w[\w.-]*)/(?P<dataset>\w[\w.-]*)(:(?P<subset>[\w.-]*)(:(?P<split>[\w.]+))?)?"
)

log = logging.getLogger(__name__)


@dataclass
class HubDataset:
    name: str
    repository: str
    subset: str | None
    split: str
    field: str
    revision: str | None = None

    @classmethod
    def named(cls, name: str, field: str) -> "HubDataset | None":
        """Read `owner/dataset[:subset[:split]]`. Return None for what looks like a mistyped local path."""
        found = _NAME.fullmatch(name)
        if not found or Path(found["owner"]).exists() or file_kind(Path(name)):
            return None
        repository = f"{found['owner']}/{found['dataset']}"
        return cls(name, repository, found["subset"] or None, found["split"] or "train", field)

    def fingerprint(self, cache: Cache) -> str:
        """The last revision seen stands in when the Hub is out of reach, as on many clusters."""
        note = digest("revision", self.repository)
        try:
            self.revision = str(huggingface_hub.dataset_info(self.repository, timeout=20).sha)
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            self.revision = cache.recall(note)
            if self.revision is None:
                reason = first_line(error)
                raise UserError(
                    f"No text found: {self.name} is no local path, and the Hub gave no such dataset: {reason}"
                ) from error
            log.warning(
                "The Hub did not answer for %s. Using the revision last seen, %s.",
                self.name,
                self.revision,
            )
        cache.remember(note, self.revision)
        return digest(self.repository, self.subset, self.split, self.field, self.revision)

    def pieces(self, on_progress: Callable[[float], None] = lambda share: None) -> Iterator[Piece]:
        if importlib.util.find_spec("datasets") is None:
            raise UserError(
                f"Reading {self.name} from the Hub needs another package: pip install datasets"
            )
        import datasets

        try:
            rows = datasets.load_dataset(
                self.repository,
                self.subset,
                split=self.split,
                revision=self.revision,
                streaming=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot open {self.name} (written as owner/dataset:subset:split): {error}"
            ) from error
        for number, row in enumerate(rows, 1):
            on_progress(0.0)  # a stream's length is unknown
            yield from record_pieces(row, self.field, f"{self.name}, row {number}")
