"""Shampoo's count of its steps and its troubles, and which steps take new roots."""

import logging
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_LARGEST_NORM = 1e15  # its square, summed over many steps, still fits fp32

log = logging.getLogger(__name__)


def is_sound(norm: Tensor) -> Tensor:
    """Whether gradients of this total norm may be used. ZeRO reports a norm that is not finite as -1."""
    return (norm >= 0) & (norm < _LARGEST_NORM)


def takes_roots(step: int, every: int) -> bool:
    """Steps count from 1. The first factors change quickly, so the gaps start at 1 and double."""
    return step % every == 0 or (step < every and step.bit_count() == 1)


class Tally:
    """Only the device knows at once whether it skipped a step. The host asks when roots seem due, and so loses none."""

    def __init__(self, counts: Mapping[str, int] | None = None) -> None:
        self._counts = dict(
            counts or dict.fromkeys(("steps", "skipped_steps", "root_retries", "root_failures"), 0)
        )
        self._unread_skips: Tensor | None = None
        self.skipped_last: Tensor | bool = False

    def counts(self) -> dict[str, int]:
        """The host waits for the device."""
        skips, self._unread_skips = int(self._unread_skips or 0), None
        self._counts["steps"] -= skips
        self.count_skips(skips)
        return dict(self._counts)

    def count_skips(self, skips: int) -> None:
        if skips:
            log.warning(
                "Shampoo skipped %d step(s) whose gradients were not finite, or too large to square.",
                skips,
            )
        self._counts["skipped_steps"] += skips

    def count_step(self, sound: Tensor, intervals: Iterable[int]) -> set[int]:
        """Returns those of the `intervals` for which this step takes roots."""
        self._counts["steps"] += 1
        skipped = self.skipped_last = (~sound).to(torch.int64)
        self._unread_skips = (
            skipped if self._unread_skips is None else skipped + self._unread_skips.to(sound.device)
        )
        if not any(takes_roots(self._counts["steps"], every) for every in intervals):
            return set()
        step = self.counts()["steps"]
        return {every for every in intervals if takes_roots(step, every)} if sound else set()

    def count_roots(self, retries: int, failures: int) -> None:
        counts = self._counts
        if retries and not counts["root_retries"]:
            log.warning(
                "Shampoo retried %d root(s) in fp64 at step %d, and from now on only counts such retries. "
                "They are slow, and more damping avoids them.",
                *(retries, counts["steps"]),
            )
        if failures:
            log.warning(
                "Shampoo keeps %d old root(s) at step %d: fp64 failed too.",
                failures,
                counts["steps"],
            )
        counts["root_retries"] += retries
        counts["root_failures"] += failures
