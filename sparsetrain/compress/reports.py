"""The reports that `quantize`, `prune` and `calibrate_thresholds` return.

Their fields are the keys of `--json`, and shards store those of `QuantizedLayer` and `PrunedLayer`.
In every report, the perplexities are None if there was no text to hold out.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantizedLayer:
    """How well one layer was quantized."""

    name: str
    error: float
    """The relative output error on the calibration text, over up to 512 evenly spaced outputs."""
    rounding_error: float
    """The error that rounding to the nearest value of the same grid would have had."""
    damping: float | None
    """The damping that GPTQ used, or None if the layer was rounded to nearest."""
    silent_inputs: int
    """How many of the layer's inputs were always zero."""
    tokens: int
    """How many calibration tokens reached the layer."""


@dataclass(frozen=True)
class QuantizationReport:
    """What `quantize` did."""

    layers: list[QuantizedLayer]
    bytes_before: int
    bytes_after: int
    perplexity_before: float | None
    perplexity_after: float | None
    held_out_tokens: int

    def __str__(self) -> str:
        rounded = sum(layer.damping is None for layer in self.layers)
        fallbacks = f", {rounded:,} of them by plain rounding" if rounded else ""
        lines = [
            f"Quantized {len(self.layers):,} layers{fallbacks}.",
            f"Size: {self.bytes_before / 1e6:,.2f} MB → {self.bytes_after / 1e6:,.2f} MB.",
            *_describe_perplexity(self),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class ThresholdedLayer:
    """The activation threshold of one layer."""

    name: str
    threshold: float
    input_sparsity: float
    """The fraction of the layer's inputs that count as zero on the calibration text."""


@dataclass(frozen=True)
class ThresholdReport:
    """What `calibrate_thresholds` did."""

    layers: list[ThresholdedLayer]
    calibration_activation_sparsity: float | None
    """The fraction of the weights of `layers` that a token of the calibration text skips."""
    activation_sparsity: float | None
    """That fraction on the held-out text, or None if there was none."""
    perplexity_before: float | None
    perplexity_after: float | None
    held_out_tokens: int

    def __str__(self) -> str:
        return "\n".join([*_describe_activation_sparsity(self), *_describe_perplexity(self)])


@dataclass(frozen=True)
class PrunedLayer:
    """How one layer was pruned."""

    name: str
    method: str
    """The method that was used. It is `magnitude` where the requested one could not work."""
    weights: int
    zeros: int
    """How many of the written weights are zero."""
    sparsity: float
    error: float | None
    """The error as in `QuantizedLayer`, or None if no calibration token reached the layer."""
    damping: float | None
    """The damping that SparseGPT used, or None for the other methods."""
    tokens: int
    """How many calibration tokens reached the layer."""
    threshold: float | None = None
    """This and `input_sparsity` are as in `ThresholdedLayer`, or None without a threshold."""
    input_sparsity: float | None = None


@dataclass(frozen=True)
class PruningReport:
    """What `prune` did."""

    layers: list[PrunedLayer]
    method: str
    sparsity: float
    """The fraction of zeros in all of `layers` together."""
    parameters: int
    """The number of parameters in the whole model."""
    perplexity_before: float | None
    perplexity_after: float | None
    held_out_tokens: int
    calibration_activation_sparsity: float | None = None
    """This and `activation_sparsity` are as in `ThresholdReport`, or None without thresholds."""
    activation_sparsity: float | None = None

    def __str__(self) -> str:
        by_magnitude = sum(layer.method != self.method for layer in self.layers)
        fallbacks = f", but {by_magnitude:,} of them by magnitude" if by_magnitude else ""
        model_sparsity = sum(layer.zeros for layer in self.layers) / self.parameters
        lines = [
            f"Pruned {len(self.layers):,} layers by {self.method}{fallbacks}.",
            f"Zeros: {self.sparsity:.2%} of their weights, "
            f"{model_sparsity:.2%} of the whole model.",
            *_describe_activation_sparsity(self),
            *_describe_perplexity(self),
        ]
        return "\n".join(lines)


def _describe_perplexity(report: QuantizationReport | ThresholdReport | PruningReport) -> list[str]:
    """Return a report's line about perplexity, or no line if it was not measured."""
    if report.perplexity_before is None:
        return []
    return [
        f"Perplexity on {report.held_out_tokens:,} held-out tokens: "
        f"{report.perplexity_before:,.3f} → {report.perplexity_after:,.3f}."
    ]


def _describe_activation_sparsity(report: ThresholdReport | PruningReport) -> list[str]:
    """Return a report's line about thresholds, or no line if no layer has one."""
    if report.calibration_activation_sparsity is None:
        return []
    layer_count = sum(layer.threshold is not None for layer in report.layers)
    line = (
        f"Zeros in the inputs of {layer_count:,} layers: "
        f"{report.calibration_activation_sparsity:.2%} on the calibration text"
    )
    if report.activation_sparsity is not None:
        line += f", {report.activation_sparsity:.2%} on the held-out text"
    return [f"{line}."]
