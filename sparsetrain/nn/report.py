"""What a patch swapped, and what it left alone."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

log = logging.getLogger(__name__)


def _listed(names: list[str], before: str = "") -> str:
    shown = names if len(names) <= 3 else [*names[:2], f"and {len(names) - 2} more"]
    return before + ", ".join(shown) if names else ""


def explain(skipped: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in skipped.items():
        names[reason].append(name)
    return [f"Skipped {_listed(group)}: {reason}." for reason, group in names.items()]


@dataclass(frozen=True)
class PatchReport:
    swapped: list[str]
    """The modules' names."""
    skipped: dict[str, str]
    """The reason for each module that was left alone."""
    _what: str
    _note: str

    def __str__(self) -> str:
        total = len(self.swapped) + len(self.skipped)
        first = f"Swapped {len(self.swapped)} of {total} {self._what}{_listed(self.swapped, ': ')}."
        return "\n".join(filter(None, [first, self._note, *explain(self.skipped)]))

    def logged(self) -> Self:
        log.log(logging.WARNING if self.skipped else logging.INFO, "%s", self)
        return self
