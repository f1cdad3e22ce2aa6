"""Count a matrix optimizer's steps, including the ones that it skips, without a host sync."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class StepCounters:
    """The counts of steps taken, of steps skipped, and of any events that an optimizer adds.

    Whether a step is skipped is decided on the device. So the host first counts every step as
    taken, and `read` corrects that.

    Args:
        optimizer_name: How a warning names the optimizer.
        counts: The counts to start from. They include `steps` and `skipped_steps`.
    """

    def __init__(self, optimizer_name: str, counts: Mapping[str, int]) -> None:
        self.counts = dict(counts)
        """The host's counts. `steps` includes any skipped steps since the last `read`."""
        self.last_step_skipped: Tensor | bool = False
        """After the first step, a scalar on the device that is 1 if the last step was skipped."""
        self._optimizer_name = optimizer_name
        self._unread_skips: Tensor | None = None

    def count_step(self, is_valid: Tensor) -> None:
        """Count a step, as skipped if the bool scalar `is_valid` on the device is false."""
        self.counts["steps"] += 1
        skipped = (~is_valid).to(torch.int64)
        self.last_step_skipped = skipped
        if self._unread_skips is None:
            self._unread_skips = skipped
        else:
            self._unread_skips = skipped + self._unread_skips.to(is_valid.device)

    def count_skips(self, skips: int) -> None:
        """Add skipped steps that the host knows of, and warn if there are any."""
        if skips:
            log.warning(
                "%s skipped %d step(s) whose gradients were not finite, or too large to square.",
                self._optimizer_name,
                skips,
            )
        self.counts["skipped_steps"] += skips

    def read(self) -> dict[str, int]:
        """Return the exact counts. This is a host sync."""
        skips = int(self._unread_skips or 0)
        self._unread_skips = None
        self.counts["steps"] -= skips
        self.count_skips(skips)
        return dict(self.counts)
