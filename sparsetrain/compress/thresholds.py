"""`calibrate_thresholds`: activation thresholds as a method of the compression pipeline.

An input of a layer counts as zero if |x| is at most the layer's threshold. Each threshold is read
from a histogram of |x| over the calibration samples. The weights are copied unchanged, and the
thresholds go into the model's config. `prune` uses the same `ThresholdFitter`.
"""

import logging
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.compress.calibration.activations import OnProgress, progress_within
from sparsetrain.compress.calibration.calibrator import (
    Calibrator,
    HessianGroups,
    InputGroup,
    non_finite_input_error,
)
from sparsetrain.compress.calibration.data import CalibrationData, Data, DataOptions, open_text
from sparsetrain.compress.keywords import keywords_in_errors
from sparsetrain.compress.layers import LinearLayer
from sparsetrain.compress.pipeline import (
    CompressedBlock,
    CompressionJob,
    CompressionMethod,
    PipelineResult,
    open_job,
    run_pipeline,
)
from sparsetrain.compress.reports import ThresholdedLayer, ThresholdReport
from sparsetrain.models.streamed import ModelSource
from sparsetrain.models.thresholds import SkippedWeightCounter, store_thresholds, threshold_hooks

# A histogram ignores this many low bits of an fp32 number. Ten mantissa bits stay, as in fp16.
_DROPPED_BITS = 13
_INFINITY_BITS = 0x7F800000
_BIN_COUNT = (_INFINITY_BITS >> _DROPPED_BITS) + 1
_VALUES_PER_CHUNK = 2**22  # This bounds the temporary memory of `MagnitudeHistogram.add`.

log = logging.getLogger(__name__)


@keywords_in_errors
def calibrate_thresholds(
    model: ModelSource,
    data: Data,
    out: str | Path,
    *,
    activation_sparsity: float = 0.5,
    skip: Sequence[str] = (),
    samples: int = 128,
    seq_len: int | None = None,
    eval_data: Data | None = None,
    eval_samples: int = 16,
    batch_size: int | None = None,
    text_field: str = "text",
    keep_special_tokens: bool = False,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
) -> ThresholdReport:
    """Write a copy of a model with thresholds, under which its layers' inputs count as zero.

    Under several ranks, all must make the call. See docs/guides/thresholds.md. The arguments from
    `skip` on are those of `quantize`.

    Args:
        model: A Hugging Face folder, a Hub name or a `transformers` model. It is not changed.
            It may be a folder that `quantize` wrote.
        data: The calibration text, or token ids, alone or in batches.
        out: A new or empty folder. Repeating an interrupted call continues it.
        activation_sparsity: The fraction of each layer's inputs that is to count as zero.
    """
    activation_sparsity = parse_activation_sparsity(activation_sparsity)
    data_options = DataOptions(
        data=open_text(data, text_field, keep_special_tokens),
        hessians=None,
        samples=samples,
        seq_len=seq_len,
        eval_data=open_text(eval_data, text_field, keep_special_tokens),
        eval_samples=eval_samples,
        batch_size=batch_size,
    )
    if data is None:
        raise UserError("Thresholds need --data to calibrate on.")

    with open_job(
        model,
        out,
        tokenizer=tokenizer,
        needs_tokenizer=data_options.needs_tokenizer,
        device=device,
        dtype=dtype,
        allow_quantized=True,
    ) as job:
        return run_pipeline(ThresholdMethod(job, skip, activation_sparsity), data_options)


def parse_activation_sparsity(value: Any) -> float:
    """Check the user's `activation_sparsity`, and return it as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise UserError(
            "--activation-sparsity must be a fraction from 0 to below 1 such as 0.5, "
            f"not {value!r}."
        )
    return float(value)


class MagnitudeHistogram:
    """A histogram of |x| that takes 2 MB, however many values it counts.

    Non-negative floats sort as their bit patterns do. A bin ends at, and includes, the fp32 number
    whose leading bits are the bin's index. So zero has a bin of its own, and the counts up to a bin
    are exactly those of |x| <= the bin's end. The last bin takes infinities and NaNs.
    """

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(_BIN_COUNT, dtype=torch.int64, device=device)

    def add(self, x: Tensor) -> None:
        """Count the values of `x`, which may have any shape."""
        for chunk in x.flatten().split(_VALUES_PER_CHUNK):
            bits = chunk.abs().float().view(torch.int32).clamp_(0, _INFINITY_BITS)
            # Round the bit pattern up to the end of its bin.
            bins = bits.add_((1 << _DROPPED_BITS) - 1).bitwise_right_shift_(_DROPPED_BITS)
            self.counts += torch.bincount(bins, minlength=_BIN_COUNT)

    @property
    def is_finite(self) -> bool:
        """Whether all counted values were finite."""
        return not self.counts[-1]

    def find_threshold(self, sparsity: float) -> tuple[float, float]:
        """Return the lowest threshold that comes nearest to `sparsity`, and what it reaches."""
        cumulative = self.counts.cumsum(0)
        total = int(cumulative[-1])
        best_bin = int((cumulative - round(sparsity * total)).abs().argmin())
        bin_end = torch.tensor(best_bin << _DROPPED_BITS, dtype=torch.int32).view(torch.float32)
        return float(bin_end), int(cumulative[best_bin]) / total


def _exclude_experts(model_name: str, blocks: Sequence[Sequence[LinearLayer]]) -> set[LinearLayer]:
    """Return the layers of `blocks` that belong to no expert, shared or routed."""
    layers = [layer for block_layers in blocks for layer in block_layers]
    experts = [layer for layer in layers if layer.expert is not None or "expert" in layer.name]
    if len(experts) == len(layers):
        raise UserError(f"{model_name} has only experts left, and they take no thresholds.")
    if experts:
        log.info(
            "%d layer(s) such as %s get no threshold: they are experts.",
            len(experts),
            experts[0].name,
        )
    return set(layers) - set(experts)


class ThresholdFitter:
    """Fits the activation thresholds of one block after another, and records the sparsity reached.

    Layers that share an input get one threshold, or none if any of them is not in `blocks`.
    """

    def __init__(
        self, job: CompressionJob, blocks: Sequence[Sequence[LinearLayer]], sparsity: float
    ) -> None:
        self._job = job
        self._layers = _exclude_experts(job.model.name, blocks)
        self._reports: dict[LinearLayer, ThresholdedLayer] = {}
        self.sparsity = sparsity
        # The pipeline counts here the weights that the held-out tokens use and skip.
        self.held_out_counts = SkippedWeightCounter()

    def fit_block(self, data: CalibrationData, on_progress: OnProgress) -> dict[str, float]:
        """Return the thresholds of the next block by layer name, for the weights that it has now.

        The block's inputs are taken in the order of their use, each under the thresholds of those
        before it. A later call for the same block replaces the recorded result.
        """
        calibrator = data.calibrator
        assert calibrator is not None
        groups = [
            group
            for group in calibrator.find_input_groups()
            if self._layers.issuperset(group.layers)
        ]
        thresholds: dict[str, float] = {}
        for index, group in enumerate(groups):
            on_group_progress = progress_within(
                on_progress, index / len(groups), (index + 1) / len(groups)
            )
            with threshold_hooks(self._job.model.module, thresholds):
                histogram = self._collect_histogram(calibrator, group, on_group_progress)
            if not histogram.counts.any():
                continue  # No token reached these layers.
            threshold, input_sparsity = histogram.find_threshold(self.sparsity)
            for layer in group.layers:
                thresholds[layer.name] = threshold
                self._reports[layer] = ThresholdedLayer(layer.name, threshold, input_sparsity)
        return thresholds

    @property
    def layer_reports(self) -> list[ThresholdedLayer]:
        return list(self._reports.values())

    def calibration_sparsity(self) -> float | None:
        """Return the fraction of the thresholded weights that a calibration token skips."""
        if not self._reports:
            return None
        sizes = {layer: layer.in_features * layer.out_features for layer in self._reports}
        skipped = sum(size * self._reports[layer].input_sparsity for layer, size in sizes.items())
        return skipped / sum(sizes.values())

    def held_out_sparsity(self) -> float | None:
        """Return the fraction that a held-out token skips. Every rank must call it."""
        counts = self.held_out_counts
        counts_by_rank = self._job.ranks.gather((counts.skipped, counts.weights))
        skipped = sum(rank_skipped for rank_skipped, _ in counts_by_rank)
        weights = sum(rank_weights for _, rank_weights in counts_by_rank)
        return skipped / weights if weights else None

    def store_in(self, config: PreTrainedConfig) -> None:
        """Put the thresholds of all blocks into `config`."""
        if self._reports:
            thresholds = {report.name: report.threshold for report in self.layer_reports}
            store_thresholds(config, thresholds, self.sparsity)
        else:
            log.warning(
                "Warning: no layer got a threshold. "
                "Each shares its input with one that is left out."
            )

    def _collect_histogram(
        self, calibrator: Calibrator, group: InputGroup, on_progress: OnProgress
    ) -> MagnitudeHistogram:
        """Return the histogram of the input of `group`, over all ranks' samples."""
        histogram = MagnitudeHistogram(self._job.model.device)
        calibrator.observe_input(group, histogram.add, on_progress)
        if self._job.ranks.size > 1:
            dist.all_reduce(histogram.counts)
        if not histogram.is_finite:
            raise non_finite_input_error(self._job.model, group.name)
        return histogram


class ThresholdMethod(CompressionMethod[ThresholdReport]):
    """Copies each block's weights unchanged, and has the pipeline fit thresholds on them."""

    verb = "threshold"
    progress_label = "Thresholds"
    threshold_fitter: ThresholdFitter

    def __init__(
        self, job: CompressionJob, skip: Sequence[str], activation_sparsity: float
    ) -> None:
        super().__init__(job, skip)
        self.threshold_fitter = ThresholdFitter(job, self.blocks, activation_sparsity)

    def settings(self) -> dict[str, Any]:
        return {"method": "thresholds", "activation_sparsity": self.threshold_fitter.sparsity}

    def check_fallback(self, layer_name: str, reason: str) -> None:
        """Accept every layer, since thresholds use no Hessian."""

    def collect_statistics(
        self, data: CalibrationData, layers: Sequence[LinearLayer], on_progress: OnProgress
    ) -> None:
        """Collect no Hessians. The histograms are taken when the thresholds are fitted."""

    def compress_block(
        self,
        layers: Sequence[LinearLayer],
        tensors: Mapping[str, Tensor],
        hessians: HessianGroups | None,
    ) -> CompressedBlock:
        return CompressedBlock(self.job.model.unchanged_checkpoint(tensors), layer_reports=[])

    def build_report(self, result: PipelineResult) -> ThresholdReport:
        return ThresholdReport(
            layers=self.threshold_fitter.layer_reports,
            calibration_activation_sparsity=self.threshold_fitter.calibration_sparsity(),
            activation_sparsity=self.threshold_fitter.held_out_sparsity(),
            perplexity_before=result.perplexity_before,
            perplexity_after=result.perplexity_after,
            held_out_tokens=result.held_out_tokens,
        )
