"""The learning rate of each step, also after a run's length or schedule has changed."""

import logging
import math
from typing import Any, NamedTuple

from sparsetrain.optim.settings import OptimSettings

_JUNCTION_KEY = "lr_junction"
# A change of the rate by more than this share is announced.
_JUMP_TOLERANCE = 0.1

log = logging.getLogger(__name__)


def lr_factor(settings: OptimSettings, total_steps: int, finished_steps: int) -> float:
    """Return the fraction of the peak learning rate for the step after `finished_steps`.

    After a linear warm-up, `cosine` decays at once. `wsd` stays at the peak and decays linearly
    over the last `decay_fraction` of the steps. Both end at `final_lr_fraction`.
    """
    step = finished_steps + 1
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps

    is_wsd = settings.schedule == "wsd"
    decay_start = settings.warmup_steps
    if is_wsd:
        decay_start = max(decay_start, total_steps - round(total_steps * settings.decay_fraction))
    progress = (step - decay_start) / max(total_steps - decay_start, 1)
    progress = min(max(progress, 0.0), 1.0)
    remaining = 1 - progress if is_wsd else (1 + math.cos(math.pi * progress)) / 2
    return settings.final_lr_fraction + (1 - settings.final_lr_fraction) * remaining


class _Junction(NamedTuple):
    """The last step of an earlier schedule, and the rate that it had."""

    step: int
    rate: float


class Schedule:
    """The learning rate as a function of the step.

    A checkpoint whose rate is not this schedule's was saved under another one. It becomes the
    *junction*, from which a cool-down or a new warm-up starts. That is the schedule's only state.
    """

    def __init__(self, settings: OptimSettings, total_steps: int) -> None:
        self._settings = settings
        self._total_steps = total_steps
        self._junction: _Junction | None = None

    def rate(self, step: int) -> float:
        """Return the learning rate of optimizer step `step`, counted from 1."""
        settings = self._settings
        junction = self._junction
        if junction is not None and settings.schedule == "cooldown":
            target = min(settings.lr * settings.final_lr_fraction, junction.rate)
            transition_steps = self._total_steps - junction.step
        else:
            target = settings.lr * lr_factor(settings, self._total_steps, step - 1)
            transition_steps = settings.rewarmup_steps
        if junction is None or step >= junction.step + transition_steps:
            return target
        return junction.rate + (target - junction.rate) * (step - junction.step) / transition_steps

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._junction is not None:
            checkpoint[_JUNCTION_KEY] = list(self._junction)

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Continue from `checkpoint`, and warn if that makes the rate jump."""
        step = checkpoint["global_step"]
        saved_rate = checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]
        if _JUNCTION_KEY in checkpoint:
            self._junction = _Junction(*checkpoint[_JUNCTION_KEY])
        lacks_junction = self._junction is None and self._settings.schedule == "cooldown"
        if lacks_junction or not math.isclose(self.rate(step), saved_rate):
            self._junction = _Junction(step, saved_rate)
        if not math.isclose(self.rate(step), saved_rate, rel_tol=_JUMP_TOLERANCE):
            log.warning(
                "Warning: the learning rate jumps from %.3g to %.3g at step %d. Add "
                "optim.rewarmup_steps=N to such a command to spread that over N steps.",
                saved_rate,
                self.rate(step + 1),
                step + 1,
            )
