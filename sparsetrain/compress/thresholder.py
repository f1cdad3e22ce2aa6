"""Choose each block's activation thresholds, and keep what they reach."""

import logging
import numbers
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.compress.calibration import Calibration, OnBatch
from sparsetrain.compress.job import Job
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.report import ThresholdedLayer
from sparsetrain.models.thresholding import Tally, applying
from sparsetrain.models.thresholds import store_thresholds

log = logging.getLogger(__name__)


def checked_sparsity(asked: Any) -> float:
    if isinstance(asked, bool) or not isinstance(asked, numbers.Real) or not 0 <= float(asked) < 1:
        raise UserError(
            f"--activation-sparsity must be a fraction from 0 to below 1 such as 0.5, not {asked!r}."
        )
    return float(asked)


def _without_experts(name: str, blocks: Sequence[Sequence[Layer]]) -> set[Layer]:
    everything = [layer for layers in blocks for layer in layers]
    experts = [layer for layer in everything if layer.expert is not None or "expert" in layer.name]
    if len(experts) == len(everything):
        raise UserError(f"{name} has only experts left, and they take no thresholds.")
    if experts:
        log.info(
            "%d layer(s) such as %s get no threshold: they are experts.",
            len(experts),
            experts[0].name,
        )
    return set(everything) - set(experts)


class Thresholder:
    def __init__(self, job: Job, sparsity: float, blocks: Sequence[Sequence[Layer]]) -> None:
        self._job, self._sparsity, self._chosen = (
            job,
            sparsity,
            _without_experts(job.model.name, blocks),
        )
        self._found: dict[Layer, ThresholdedLayer] = {}
        self.held_out = Tally()

    def fit(self, calibration: Calibration, on_batch: OnBatch) -> dict[str, float]:
        """For the next block, with the weights that it has now. A later call for it replaces the result.

        Its inputs are taken in the order of their use, each under the thresholds of those before it.
        """
        groups = [group for group in calibration.groups() if self._chosen.issuperset(group.layers)]
        thresholds: dict[str, float] = {}
        for done, group in enumerate(groups):

            def show(share: float, done: int = done) -> None:
                on_batch((done + share) / len(groups))

            with applying(self._job.model.module, thresholds):
                histogram = calibration.histogram(group, show)
            if histogram.counts.any():
                threshold, reached = histogram.cut(self._sparsity)
                thresholds |= {layer.name: threshold for layer in group.layers}
                self._found |= {
                    layer: ThresholdedLayer(layer.name, threshold, reached)
                    for layer in group.layers
                }
        return thresholds

    @property
    def layers(self) -> list[ThresholdedLayer]:
        return list(self._found.values())

    def calibration_sparsity(self) -> float | None:
        sizes = {layer: layer.inputs * layer.outputs for layer in self._found}
        skipped = sum(size * self._found[layer].input_sparsity for layer, size in sizes.items())
        return skipped / sum(sizes.values()) if sizes else None

    def held_out_sparsity(self) -> float | None:
        """Every rank must call it."""
        counts = self._job.ranks.gather((self.held_out.skipped, self.held_out.weights))
        skipped, weights = map(sum, zip(*counts, strict=True))
        return skipped / weights if weights else None

    def store(self, config: PreTrainedConfig) -> None:
        if self._found:
            store_thresholds(
                config, {layer.name: layer.threshold for layer in self.layers}, self._sparsity
            )
        else:
            log.warning(
                "Warning: no layer got a threshold. Each shares its input with one that is left out."
            )
