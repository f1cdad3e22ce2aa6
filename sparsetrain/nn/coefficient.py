"""The L1 coefficient: fixed with a warm-up, or steered toward a number of non-zeros."""

import math

import torch
from torch import Tensor

from sparsetrain.nn.settings import SparsitySettings

_FIRST, _LOWEST, _HIGHEST = 2e-5, 1e-8, 1.0
_GAIN = 0.012
_LOOK_AHEAD = 100
_SMOOTHING = 0.1
_LARGEST_ERROR = 4.0


class Coefficient:
    """Lives on the device, so that steering needs no read-back.

    Each step multiplies it by (non-zeros / target) ^ _GAIN. Sparsity follows the coefficient late,
    so the count is first projected _LOOK_AHEAD steps along its trend; otherwise the coefficient
    overshoots, and neurons die for nothing.
    """

    def __init__(self, settings: SparsitySettings, device: torch.device) -> None:
        self._settings = settings
        self.steered = torch.full((), _FIRST, dtype=torch.float32, device=device)
        self.level = torch.full_like(
            self.steered, math.nan
        )  # the smoothed log of non-zeros / target

    def value(self, steps_done: int) -> Tensor:
        settings = self._settings
        if steps_done < settings._first_step:
            return torch.zeros_like(self.steered)
        if settings.coefficient is None:
            return self.steered
        ramp = min(1.0, (steps_done - settings._first_step + 1) / max(settings.warmup_steps, 1))
        return torch.full_like(self.steered, settings.coefficient * ramp)

    def steer(self, nonzeros: Tensor, steps_done: int) -> None:
        """Take in the non-zeros per token of the step that followed `steps_done` others."""
        if self._settings.coefficient is not None or steps_done < self._settings._first_step:
            return
        error = (nonzeros / self._settings.target).clamp(min=1e-3).log()
        trend = (_SMOOTHING * (error - self.level)).nan_to_num(0.0)
        self.level = torch.where(self.level.isnan(), error, self.level + trend)
        projected = (error + _LOOK_AHEAD * trend).clamp(-_LARGEST_ERROR, _LARGEST_ERROR)
        self.steered = (self.steered * (_GAIN * projected).exp()).clamp(_LOWEST, _HIGHEST)
