"""`quantize`: GPTQ as a method of the compression pipeline.

The calls go from `quantize` through `pipeline.run_pipeline` to `GptqMethod.compress_block`, and on
through `quantize_block` and `quantize_group` to the solver, `gptq.solve`.
"""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.compress import reconstruction
from sparsetrain.compress.calibration.calibrator import HessianGroups
from sparsetrain.compress.calibration.data import Data, DataOptions, open_text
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
from sparsetrain.compress.quantization import gptq, packing
from sparsetrain.compress.quantization.grid import (
    DEFAULT_GROUP_SIZE,
    QuantizationGrid,
    QuantizationScheme,
    fit_grid,
    largest_group_size,
)
from sparsetrain.compress.reports import QuantizationReport, QuantizedLayer
from sparsetrain.models.quantized import QUANTIZED_KEY, UnpackedTensors, quantized_mark
from sparsetrain.models.streamed import ModelSource

_MAX_BYTES_PER_GROUP = 5  # A group has a scale of up to 4 bytes, and a zero point of up to 1.
_MIN_IMPORTANCE = 0.01  # Even an input that was always zero has this much say in its group's range.

log = logging.getLogger(__name__)


@keywords_in_errors
def quantize(
    model: ModelSource,
    data: Data | None,
    out: str | Path,
    *,
    hessians: str | Path | None = None,
    bits: int = 4,
    group_size: int | None = None,
    symmetric: bool = True,
    act_order: bool = True,
    damping: float = 0.01,
    allow_rounding: bool = False,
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
) -> QuantizationReport:
    """Quantize a model's weights with GPTQ, and write them as a compressed-tensors checkpoint.

    Under several ranks, all must make the call. See docs/guides/quantize.md.

    Args:
        model: A Hugging Face folder, a Hub name or a `transformers` model. It is not changed.
        data: The calibration text, or token ids, alone or in batches. With `hessians`, it is only
            held out, and may be None.
        out: A new or empty folder. Repeating an interrupted call continues it.
        hessians: A folder from `compute_hessians`, to use in place of calibration.
        bits: 3, 4 or 8.
        group_size: How many inputs share a scale, or 0 for whole rows. The default is 128, or the
            next smaller size that fits every layer.
        symmetric: Whether to do without zero points.
        act_order: Whether to round the inputs with the largest activations first.
        damping: The fraction of a Hessian's mean diagonal to add to it. It rises where it must.
        allow_rounding: Whether to round a layer to nearest, and not fail, where GPTQ cannot work.
        match_original: Whether each layer aims at the original model's outputs, and so corrects the
            errors of those before it. The default is True, except with `hessians`.
        skip: Leaves out the layers whose names end in one of these patterns, which may hold `*`.
        samples: How many sequences to draw from a text. Token ids are all used.
        seq_len: The tokens in each sequence. The default is 2048, or the model's positions.
        eval_data: What to measure perplexity on. The default is the rest of `data`.
        eval_samples: How many held-out sequences to score.
        batch_size: How many sequences pass through a block at once.
        text_field: The field or column that holds the text.
        keep_special_tokens: Whether a special token that the text spells out becomes that token.
        tokenizer: The tokenizer for text. The default is the one in the model's folder.
        device: The device to compute on, or "auto".
        dtype: The dtype that the blocks compute in. "auto" is bf16 on a GPU and fp32 on a CPU.
    """
    options = GptqOptions(
        QuantizationScheme(bits, 0 if group_size is None else group_size, symmetric),
        act_order=act_order,
        damping=damping,
        allow_rounding=allow_rounding,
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
    if data is None and hessians is None:
        raise UserError("GPTQ needs --data to calibrate on, or stored --hessians.")

    with open_job(
        model,
        out,
        tokenizer=tokenizer,
        needs_tokenizer=data_options.needs_tokenizer,
        device=device,
        dtype=dtype,
    ) as job:
        method = GptqMethod(job, skip, options, choose_group_size=group_size is None)
        return run_pipeline(method, data_options)


@dataclass(frozen=True)
class GptqOptions:
    """The arguments of `quantize` that decide how a layer is quantized."""

    scheme: QuantizationScheme
    act_order: bool = True
    damping: float = 0.01
    allow_rounding: bool = False

    def __post_init__(self) -> None:
        reconstruction.check_damping(self.damping)

    def check_fallback(self, layer_name: str, reason: str) -> None:
        """Raise unless rounding to nearest may replace GPTQ, which `reason` rules out."""
        if not self.allow_rounding:
            advice = reconstruction.unusable_hessian_advice(layer_name)
            raise UserError(
                f"GPTQ cannot quantize {layer_name}: {reason}. {advice}, "
                "or pass --allow-rounding to round it to nearest."
            )

    def fall_back(self, layer_name: str, reason: str) -> None:
        """Warn that a layer is rounded to nearest, or raise if that is not allowed."""
        self.check_fallback(layer_name, reason)
        log.warning("Warning: %s is rounded to nearest, since %s.", layer_name, reason)


class QuantizedWeight(NamedTuple):
    """The result of quantizing one layer."""

    codes: Tensor
    """[outputs, inputs], in int8."""
    grid: QuantizationGrid
    report: QuantizedLayer

    def dequantize(self) -> Tensor:
        """Return the quantized values [outputs, inputs], in fp32."""
        return self.grid.dequantize(self.codes)


class GptqMethod(CompressionMethod[QuantizationReport]):
    """Quantizes each block's layers with GPTQ, and packs those that can be loaded packed."""

    verb = "quantize"
    progress_label = "Quantizing"
    can_match_original = True

    def __init__(
        self,
        job: CompressionJob,
        skip: Sequence[str],
        options: GptqOptions,
        *,
        choose_group_size: bool,
    ) -> None:
        """With `choose_group_size`, a size that fits the model replaces the one in `options`."""
        super().__init__(job, skip)
        layers = [layer for block_layers in self.blocks for layer in block_layers]
        scheme = options.scheme
        if choose_group_size:
            scheme = dataclasses.replace(scheme, group_size=_default_group_size(layers))
        scheme.check_widths({layer.name: layer.in_features for layer in layers})
        self._scheme = scheme
        self._options = dataclasses.replace(options, scheme=scheme)
        self._packed_layers = packing.choose_packed_layers(job.model, layers, scheme)
        # This is made now, so that a failure in it costs no work.
        self._config_updates = self._describe_quantization()
        if self._packed_layers:
            packing.warn_of_loaders(job.model, self._packed_layers, scheme)

    def settings(self) -> dict[str, Any]:
        return {
            "bits": self._scheme.bits,
            "group_size": self._scheme.group_size,
            "symmetric": self._scheme.symmetric,
            "act_order": self._options.act_order,
            "damping": self._options.damping,
        }

    def check_fallback(self, layer_name: str, reason: str) -> None:
        self._options.check_fallback(layer_name, reason)

    def output_bytes(self) -> int:
        layers = self._packed_layers
        weights = sum(layer.in_features * layer.out_features for layer in layers)
        if self._scheme.group_size:
            groups = weights // self._scheme.group_size
        else:
            groups = sum(layer.out_features for layer in layers)
        other_bytes = self.job.model.stored_bytes(without={layer.parameter for layer in layers})
        return other_bytes + weights * self._scheme.bits // 8 + _MAX_BYTES_PER_GROUP * groups

    def compress_block(
        self,
        layers: Sequence[LinearLayer],
        tensors: Mapping[str, Tensor],
        hessians: HessianGroups | None,
    ) -> CompressedBlock:
        assert hessians is not None
        quantized = quantize_block(tensors, hessians, self._options, self.replace_weight)
        layer_reports = [dataclasses.asdict(quantized[layer].report) for layer in layers]
        return CompressedBlock(self._to_checkpoint(tensors, quantized), layer_reports)

    def decompress_block(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(UnpackedTensors(tensors, self._scheme.bits))

    def config_updates(self) -> dict[str, Any]:
        return self._config_updates

    def _describe_quantization(self) -> dict[str, Any]:
        if not self._packed_layers:
            return {QUANTIZED_KEY: quantized_mark(**dataclasses.asdict(self._scheme))}
        config = packing.quantization_config(self.job.model, self._packed_layers, self._scheme)
        return {"quantization_config": config}

    def build_report(self, result: PipelineResult) -> QuantizationReport:
        return QuantizationReport(
            layers=[QuantizedLayer(**fields) for fields in result.layer_reports],
            bytes_before=self.job.model.stored_bytes(),
            bytes_after=result.written_bytes,
            perplexity_before=result.perplexity_before,
            perplexity_after=result.perplexity_after,
            held_out_tokens=result.held_out_tokens,
        )

    def _to_checkpoint(
        self, tensors: Mapping[str, Tensor], quantized: Mapping[LinearLayer, QuantizedWeight]
    ) -> dict[str, Tensor]:
        """Return a block's `tensors` as a checkpoint holds them, with the `quantized` weights."""
        layers_by_parameter = defaultdict(list)
        for layer in sorted(quantized, key=lambda layer: layer.expert or 0):
            layers_by_parameter[layer.parameter].append(layer)

        full_size = dict(tensors)
        codes = {}
        scales = {}
        zero_points = {}
        for name, layers in layers_by_parameter.items():
            results = [quantized[layer] for layer in layers]
            if layers[0] in self._packed_layers:
                del full_size[name]
                codes[name] = _stack_experts(layers, [x.codes for x in results])
                scales[name] = _stack_experts(layers, [x.grid.scales for x in results])
                zero_points[name] = _stack_experts(layers, [x.grid.zero_points for x in results])
            else:
                full_size[name] = torch.empty_like(tensors[name])
                for layer, result in zip(layers, results, strict=True):
                    layer.weight(full_size[name]).copy_(result.dequantize())

        # A checkpoint may rename a parameter, and split it by expert and by projection. The codes,
        # scales and zero points each go through that conversion as if they were the weight.
        model = self.job.model
        codes = model.to_checkpoint(codes)
        scales = model.to_checkpoint(scales)
        zero_points = model.to_checkpoint(zero_points)
        checkpoint = model.to_checkpoint(full_size)
        for key in codes:
            # When transformers 5.17 splits experts, it drops the dimension of a row's only group.
            shape = (len(codes[key]), -1)
            grid = QuantizationGrid(scales[key].reshape(shape), zero_points[key].reshape(shape))
            checkpoint |= packing.pack_layer(key, codes[key], grid, self._scheme)
        return checkpoint


def _default_group_size(layers: Sequence[LinearLayer]) -> int:
    """Return the group size for a user who named none, and say so if it is not the usual one."""
    size = largest_group_size({layer.in_features for layer in layers}) or DEFAULT_GROUP_SIZE
    if size != DEFAULT_GROUP_SIZE:
        log.info(
            "Groups have %d inputs, since %d does not divide every layer's.",
            size,
            DEFAULT_GROUP_SIZE,
        )
    return size


def _stack_experts(layers: Sequence[LinearLayer], matrices: list[Tensor]) -> Tensor:
    """Combine a matrix for each of one parameter's `layers`, in the way that parameter does."""
    return matrices[0] if layers[0].expert is None else torch.stack(matrices)


def quantize_block(
    tensors: Mapping[str, Tensor],
    hessians: HessianGroups,
    options: GptqOptions,
    on_quantized: Callable[[LinearLayer, Tensor], None] | None = None,
) -> dict[LinearLayer, QuantizedWeight]:
    """Quantize every layer that `hessians` covers. `tensors` holds the block's parameters.

    `on_quantized(layer, weight)` gets the new values of each layer with a `MatchedHessian`, before
    the next Hessian is taken.
    """
    quantized: dict[LinearLayer, QuantizedWeight] = {}
    for layers, hessian in hessians:
        weights = {layer.name: layer.weight(tensors[layer.parameter]) for layer in layers}
        results = quantize_group(weights, hessian, options)
        for layer in layers:
            quantized[layer] = results[layer.name]
            if on_quantized is not None and isinstance(hessian, reconstruction.MatchedHessian):
                on_quantized(layer, quantized[layer].dequantize())
    return quantized


def quantize_group(
    weights: Mapping[str, Tensor], hessian: Hessian, options: GptqOptions
) -> dict[str, QuantizedWeight]:
    """Quantize the named `weights` that share one Hessian.

    Each is [outputs, inputs], in its stored dtype. GPTQ treats every output on its own, so they go
    through the solver as one stacked matrix.
    """
    reconstruction.check_finite(weights, hessian)
    factor = reconstruction.factorize_or_fall_back(
        next(iter(weights)),
        hessian,
        damping=options.damping,
        act_order=options.act_order,
        fall_back=options.fall_back,
    )
    scheme = options.scheme
    diagonal = hessian.matrix.diagonal()
    stacked = torch.cat(list(weights.values()))
    wanted = stacked  # The weights that the layers would get if they needed no rounding.
    if factor is None:
        damping = None
        grid = fit_grid(stacked, torch.ones_like(diagonal), scheme)
        codes = grid.quantize(stacked, scheme)
    else:
        damping = factor.damping
        importance = diagonal / diagonal.mean() + max(damping, _MIN_IMPORTANCE)
        offsets = None
        if correction := reconstruction.correct_drift(weights, hessian, factor):
            offsets = correction.offsets
            wanted = (stacked + correction.shift).masked_fill_(stacked == 0, 0).to(stacked.dtype)
            del correction
        grid = fit_grid(wanted, importance, scheme)
        codes = gptq.solve(stacked, grid, factor, scheme, offsets)
        del offsets
    del factor, stacked  # They are large, and measuring the errors needs memory too.

    silent_inputs = int((diagonal == 0).sum())
    results = {}
    start = 0
    for name, weight in weights.items():
        rows = slice(start, start + len(weight))
        start = rows.stop
        layer_grid = grid.select_rows(rows)
        error, rounding_error = _measure_errors(
            wanted[rows], codes[rows], layer_grid, hessian, scheme
        )
        report = QuantizedLayer(
            name=name,
            error=error,
            rounding_error=rounding_error,
            damping=damping,
            silent_inputs=silent_inputs,
            tokens=hessian.tokens,
        )
        results[name] = QuantizedWeight(codes[rows], layer_grid, report)
    return results


def _measure_errors(
    weight: Tensor,
    codes: Tensor,
    grid: QuantizationGrid,
    hessian: Hessian,
    scheme: QuantizationScheme,
) -> list[float]:
    """Return a layer's relative output error with `codes`, and that of rounding to nearest."""
    rows = reconstruction.error_sample_rows(weight)
    original = weight[rows].float()
    grid = grid.select_rows(rows)
    quantized = grid.dequantize(codes[rows])
    rounded = grid.dequantize(grid.quantize(original, scheme))
    return reconstruction.relative_output_errors(original, hessian.matrix, [quantized, rounded])
