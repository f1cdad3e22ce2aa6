"""`prune`: magnitude, Wanda, RIA and SparseGPT pruning as a method of the compression pipeline.

The calls go from `prune` through `pipeline.run_pipeline` to `PruningMethod.compress_block`, and on
through `prune_group` to `masks.prune_by_score` or `sparsegpt.solve`.
"""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError, suggest
from sparsetrain.compress import reconstruction
from sparsetrain.compress.calibration.activations import OnProgress, progress_within
from sparsetrain.compress.calibration.calibrator import HessianGroups
from sparsetrain.compress.calibration.data import CalibrationData, Data, DataOptions, open_text
from sparsetrain.compress.hessian import Hessian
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
from sparsetrain.compress.pruning import sparsegpt
from sparsetrain.compress.pruning.masks import TWO_OF_FOUR, SparsityTarget, prune_by_score
from sparsetrain.compress.reports import PrunedLayer, PruningReport
from sparsetrain.compress.thresholds import ThresholdFitter, parse_activation_sparsity
from sparsetrain.models.streamed import ModelSource

METHODS = ("magnitude", "wanda", "ria", "sparsegpt")

log = logging.getLogger(__name__)


@keywords_in_errors
def prune(
    model: ModelSource,
    data: Data | None,
    out: str | Path,
    *,
    method: str = "sparsegpt",
    sparsity: float | str = 0.5,
    activation_sparsity: float | None = None,
    hessians: str | Path | None = None,
    damping: float = 0.01,
    allow_magnitude: bool = False,
    match_original: bool | None = None,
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
) -> PruningReport:
    """Set some of a model's weights to zero, and write it as an ordinary Hugging Face folder.

    Under several ranks, all must make the call. See docs/guides/prune.md. The arguments from `skip`
    on are those of `quantize`.

    Args:
        model: A Hugging Face folder, a Hub name or a `transformers` model. It is not changed.
        data: The calibration text, or token ids, alone or in batches. With `hessians` or magnitude
            pruning, it is only held out, and may be None.
        out: A new or empty folder. Repeating an interrupted call continues it.
        method: "magnitude", "wanda", "ria" or "sparsegpt".
        sparsity: The fraction of each layer's weights to prune, or "2:4".
        activation_sparsity: Also calibrates thresholds that zero this fraction of each layer's
            inputs, and prunes for the inputs that pass them.
        hessians: A folder from `compute_hessians`, to use in place of calibration.
        damping: The fraction of a Hessian's mean diagonal that SparseGPT adds to it.
        allow_magnitude: Whether to prune a layer by magnitude, and not fail, where `method` cannot
            work.
        match_original: As for `quantize`. Only SparseGPT can, since it changes what it keeps.
    """
    options = PruningOptions(
        method=str(method).lower(),
        sparsity=SparsityTarget.parse(sparsity),
        damping=damping,
        allow_magnitude=allow_magnitude,
    )
    data_options = DataOptions(
        data=open_text(data, text_field, keep_special_tokens),
        hessians=hessians,
        samples=samples,
        seq_len=seq_len,
        eval_data=open_text(eval_data, text_field, keep_special_tokens),
        eval_samples=eval_samples,
        batch_size=batch_size,
        match_original=match_original,
    )
    if match_original and options.method != "sparsegpt":
        raise UserError(f"--match-original needs sparsegpt, and --method is {options.method}.")
    if activation_sparsity is not None:
        activation_sparsity = parse_activation_sparsity(activation_sparsity)
        if data is None or hessians is not None:
            raise UserError(
                "--activation-sparsity needs --data to calibrate on, and cannot use stored "
                "--hessians."
            )
    if options.needs_hessian and data is None and hessians is None:
        raise UserError(
            f"--method {options.method} needs --data to calibrate on, or stored --hessians. "
            "Only magnitude needs neither."
        )

    with open_job(
        model,
        out,
        tokenizer=tokenizer,
        needs_tokenizer=data_options.needs_tokenizer,
        device=device,
        dtype=dtype,
    ) as job:
        return run_pipeline(PruningMethod(job, skip, options, activation_sparsity), data_options)


@dataclass(frozen=True)
class PruningOptions:
    """The arguments of `prune` that decide how a layer is pruned."""

    method: str
    sparsity: SparsityTarget
    damping: float = 0.01
    allow_magnitude: bool = False

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UserError(f"There is no --method {self.method}. {suggest(self.method, METHODS)}")
        reconstruction.check_damping(self.damping)

    @property
    def needs_hessian(self) -> bool:
        return self.method != "magnitude"

    def check_fallback(self, layer_name: str, reason: str) -> None:
        """Raise unless magnitude pruning may replace the method, which `reason` rules out."""
        if self.needs_hessian and not self.allow_magnitude:
            advice = reconstruction.unusable_hessian_advice(layer_name)
            raise UserError(
                f"--method {self.method} cannot prune {layer_name}: {reason}. {advice}, "
                "or pass --allow-magnitude to prune it by magnitude."
            )

    def fall_back(self, layer_name: str, reason: str) -> None:
        """Warn that a layer is pruned by magnitude, or raise if that is not allowed."""
        self.check_fallback(layer_name, reason)
        log.warning("Warning: %s is pruned by magnitude, since %s.", layer_name, reason)


class PruningMethod(CompressionMethod[PruningReport]):
    """Prunes each block's layers into ordinary tensors with zeros, and may add thresholds."""

    verb = "prune"
    progress_label = "Pruning"

    def __init__(
        self,
        job: CompressionJob,
        skip: Sequence[str],
        options: PruningOptions,
        activation_sparsity: float | None,
    ) -> None:
        super().__init__(job, skip)
        options.sparsity.check_widths(
            {layer.name: layer.in_features for layers in self.blocks for layer in layers}
        )
        self._options = options
        self._activation_sparsity = activation_sparsity
        self.can_match_original = options.method == "sparsegpt"
        self.needs_calibration = options.needs_hessian or activation_sparsity is not None
        if activation_sparsity is not None:
            self.threshold_fitter = ThresholdFitter(job, self.blocks, activation_sparsity)

    def settings(self) -> dict[str, Any]:
        sparsity = self._options.sparsity
        return {
            "method": self._options.method,
            "sparsity": TWO_OF_FOUR if sparsity.two_of_four else sparsity.fraction,
            "activation_sparsity": self._activation_sparsity,
            "damping": self._options.damping,
        }

    def check_fallback(self, layer_name: str, reason: str) -> None:
        self._options.check_fallback(layer_name, reason)

    def collect_statistics(
        self, data: CalibrationData, layers: Sequence[LinearLayer], on_progress: OnProgress
    ) -> HessianGroups | None:
        if self.threshold_fitter is None:
            return super().collect_statistics(data, layers, on_progress)
        # The block is pruned for the inputs that pass its thresholds. The pipeline fits the
        # thresholds a second time on the pruned weights, and stores that second set.
        thresholds = self.threshold_fitter.fit_block(data, progress_within(on_progress, 0.0, 0.5))
        return data.hessian_groups(
            layers, self.job.model.device, progress_within(on_progress, 0.5, 1.0), thresholds
        )

    def compress_block(
        self,
        layers: Sequence[LinearLayer],
        tensors: Mapping[str, Tensor],
        hessians: HessianGroups | None,
    ) -> CompressedBlock:
        groups: Iterable[tuple[list[LinearLayer], Hessian | None]]
        groups = [([layer], None) for layer in layers] if hessians is None else hessians

        parameter_names = {layer.parameter for layer in layers}
        pruned = {name: torch.empty_like(tensors[name]) for name in parameter_names}
        reports = {}
        for group_layers, hessian in groups:
            weights = {layer.name: layer.weight(tensors[layer.parameter]) for layer in group_layers}
            results = prune_group(weights, hessian, self._options)
            for layer in group_layers:
                layer.weight(pruned[layer.parameter]).copy_(results[layer.name].weight)
                reports[layer] = results[layer.name].report
                if isinstance(hessian, reconstruction.MatchedHessian):
                    self.replace_weight(layer, results[layer.name].weight)
        return CompressedBlock(
            tensors=self.job.model.to_checkpoint({**tensors, **pruned}),
            layer_reports=[dataclasses.asdict(reports[layer]) for layer in layers],
        )

    def build_report(self, result: PipelineResult) -> PruningReport:
        layers = [PrunedLayer(**fields) for fields in result.layer_reports]
        report = PruningReport(
            layers=layers,
            method=self._options.method,
            sparsity=sum(layer.zeros for layer in layers) / sum(layer.weights for layer in layers),
            parameters=sum(parameter.numel() for parameter in self.job.model.module.parameters()),
            perplexity_before=result.perplexity_before,
            perplexity_after=result.perplexity_after,
            held_out_tokens=result.held_out_tokens,
        )
        if self.threshold_fitter is None:
            return report
        return _add_thresholds(report, self.threshold_fitter)


def _add_thresholds(report: PruningReport, fitter: ThresholdFitter) -> PruningReport:
    """Return `report` with its fields about activation thresholds filled in."""
    fields = {layer.name: dataclasses.asdict(layer) for layer in fitter.layer_reports}
    layers = [dataclasses.replace(layer, **fields.get(layer.name, {})) for layer in report.layers]
    return dataclasses.replace(
        report,
        layers=layers,
        calibration_activation_sparsity=fitter.calibration_sparsity(),
        activation_sparsity=fitter.held_out_sparsity(),
    )


class PrunedWeight(NamedTuple):
    """The result of pruning one layer."""

    weight: Tensor
    """[outputs, inputs], in the original weight's dtype."""
    report: PrunedLayer


def prune_group(
    weights: Mapping[str, Tensor], hessian: Hessian | None, options: PruningOptions
) -> dict[str, PrunedWeight]:
    """Prune the named `weights` [outputs, inputs] that share one Hessian.

    Only magnitude pruning can do without `hessian`.
    """
    reconstruction.check_finite(weights, hessian)
    pruned_weights, wanted_weights, used_method, damping = _apply_method(weights, hessian, options)

    results = {}
    for name, weight, pruned in zip(weights, wanted_weights, pruned_weights, strict=True):
        error = None
        if hessian is not None and hessian.tokens:
            rows = reconstruction.error_sample_rows(weight)
            (error,) = reconstruction.relative_output_errors(
                weight[rows].float(), hessian.matrix, [pruned[rows].float()]
            )
        zeros = weight.numel() - int(pruned.count_nonzero())
        report = PrunedLayer(
            name=name,
            method=used_method,
            weights=weight.numel(),
            zeros=zeros,
            sparsity=zeros / weight.numel(),
            error=error,
            damping=damping,
            tokens=0 if hessian is None else hessian.tokens,
        )
        results[name] = PrunedWeight(pruned, report)
    return results


class _MethodResult(NamedTuple):
    """The pruned weights of the layers that share a Hessian, and how they came about."""

    pruned: list[Tensor]
    wanted: list[Tensor]
    """The weights that the layers would get without pruning, which errors are measured from."""
    method: str
    damping: float | None


def _apply_sparsegpt(
    weights: Mapping[str, Tensor],
    hessian: Hessian,
    factor: reconstruction.HessianFactor,
    sparsity: SparsityTarget,
) -> _MethodResult:
    originals = list(weights.values())
    wanted = originals
    offsets = None
    if correction := reconstruction.correct_drift(weights, hessian, factor):
        offsets = correction.offsets
        shifts = correction.shift.split([len(weight) for weight in originals])
        wanted = [shift.add_(weight) for shift, weight in zip(shifts, originals, strict=True)]
    pruned = sparsegpt.solve(originals, hessian.matrix.diagonal(), factor, sparsity, offsets)
    return _MethodResult(pruned, wanted, "sparsegpt", factor.damping)


def _apply_method(
    weights: Mapping[str, Tensor], hessian: Hessian | None, options: PruningOptions
) -> _MethodResult:
    """Prune by the chosen method, or by magnitude where that fails and the user agrees."""
    first_name = next(iter(weights))
    method = options.method
    diagonal = None
    if options.needs_hessian:
        assert hessian is not None
        diagonal = hessian.matrix.diagonal()
        if method == "sparsegpt":
            factor = reconstruction.factorize_or_fall_back(
                first_name,
                hessian,
                damping=options.damping,
                act_order=False,
                fall_back=options.fall_back,
            )
            if factor is not None:
                return _apply_sparsegpt(weights, hessian, factor, options.sparsity)
            method = "magnitude"
        elif reason := reconstruction.zero_hessian_reason(hessian):
            options.fall_back(first_name, reason)
            method = "magnitude"

    pruned = [
        prune_by_score(weight, method, diagonal, options.sparsity) for weight in weights.values()
    ]
    return _MethodResult(pruned, list(weights.values()), method, None)
