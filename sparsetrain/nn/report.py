"""The report of which modules a patch swapped and which it skipped."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PatchReport:
    """The result of `patch`, `patch_linears` or `pack`. Print it for a summary.

    Attributes:
        swapped: The names of the modules that were replaced.
        skipped: For each module that was left as it was, by name, the reason.
    """

    swapped: list[str]
    skipped: dict[str, str]
    _noun: str  # The summary's plural noun for the modules, such as "Linear layers".
    _note: str  # An extra line for the summary. It may be empty.

    def __str__(self) -> str:
        total = len(self.swapped) + len(self.skipped)
        names = f": {_abbreviate(self.swapped)}" if self.swapped else ""
        lines = [f"Swapped {len(self.swapped)} of {total} {self._noun}{names}."]
        if self._note:
            lines.append(self._note)
        return "\n".join(lines + describe_skipped(self.skipped))

    def log(self) -> Self:
        """Log the summary, as a warning if any module was skipped, and return the report."""
        log.log(logging.WARNING if self.skipped else logging.INFO, "%s", self)
        return self


def describe_skipped(skipped: dict[str, str]) -> list[str]:
    """Return a sentence for each distinct reason, naming the modules that were skipped for it."""
    names_by_reason = defaultdict(list)
    for name, reason in skipped.items():
        names_by_reason[reason].append(name)
    return [f"Skipped {_abbreviate(names)}: {reason}." for reason, names in names_by_reason.items()]


def _abbreviate(names: list[str]) -> str:
    """Join the names with commas. Of more than three, show the first two and count the others."""
    if len(names) > 3:
        names = [*names[:2], f"and {len(names) - 2} more"]
    return ", ".join(names)
