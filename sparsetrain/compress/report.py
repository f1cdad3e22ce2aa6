"""What a quantization, a pruning or a calibration of thresholds did."""

from dataclasses import dataclass


def _perplexity_lines(before: float | None, after: float | None, tokens: int) -> list[str]:
    return (
        []
        if before is None
        else [f"Perplexity on {tokens:,} held-out tokens: {before:,.3f} → {after:,.3f}."]
    )


def _activation_lines(layers: int, calibration: float | None, held_out: float | None) -> list[str]:
    if calibration is None:
        return []
    rest = "" if held_out is None else f", {held_out:.2%} on the held-out text"
    return [
        f"Zeros in the inputs of {layers:,} layers: {calibration:.2%} on the calibration text{rest}."
    ]


@dataclass(frozen=True)
class LayerReport:
    name: str
    error: float
    """Of the layer's output on the calibration text, relative to its norm, over up to 512 evenly spaced outputs."""
    rounding_error: float
    """The same for plain rounding to the same grid."""
    damping: float | None
    """None if the layer was rounded plainly."""
    silent_inputs: int
    """How many of its inputs were always zero."""
    tokens: int


@dataclass(frozen=True)
class QuantizationReport:
    layers: list[LayerReport]
    bytes_before: int
    bytes_after: int
    perplexity_before: float | None
    """None if there was no text to hold out."""
    perplexity_after: float | None
    held_out_tokens: int

    def __str__(self) -> str:
        rounded = sum(layer.damping is None for layer in self.layers)
        lines = [
            f"Quantized {len(self.layers):,} layers"
            + (f", {rounded:,} of them by plain rounding." if rounded else "."),
            f"Size: {self.bytes_before / 1e6:,.2f} MB → {self.bytes_after / 1e6:,.2f} MB.",
        ]
        return "\n".join(
            lines
            + _perplexity_lines(self.perplexity_before, self.perplexity_after, self.held_out_tokens)
        )


@dataclass(frozen=True)
class ThresholdedLayer:
    name: str
    threshold: float
    input_sparsity: float
    """On the calibration text."""


@dataclass(frozen=True)
class ThresholdReport:
    layers: list[ThresholdedLayer]
    calibration_activation_sparsity: float | None
    """Of the inputs of `layers`, each counting for the weights that it skips."""
    activation_sparsity: float | None
    """The same on the held-out text. None if there was none, as are the perplexities."""
    perplexity_before: float | None
    perplexity_after: float | None
    held_out_tokens: int

    def __str__(self) -> str:
        lines = _activation_lines(
            len(self.layers), self.calibration_activation_sparsity, self.activation_sparsity
        )
        return "\n".join(
            lines
            + _perplexity_lines(self.perplexity_before, self.perplexity_after, self.held_out_tokens)
        )


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    method: str
    """`magnitude` where the one asked for could not work."""
    weights: int
    zeros: int
    """Counted in what was written."""
    sparsity: float
    error: float | None
    """As for quantization. None if no calibration token reached the layer."""
    damping: float | None
    """SparseGPT's."""
    tokens: int
    threshold: float | None = None
    input_sparsity: float | None = None


@dataclass(frozen=True)
class PruningReport:
    layers: list[PrunedLayer]
    method: str
    sparsity: float
    """Of `layers` together."""
    parameters: int
    """Of the whole model."""
    perplexity_before: float | None
    """None if there was no text to hold out."""
    perplexity_after: float | None
    held_out_tokens: int
    calibration_activation_sparsity: float | None = None
    """As for thresholds alone. None without any."""
    activation_sparsity: float | None = None

    def __str__(self) -> str:
        plain, zeros = (
            sum(layer.method != self.method for layer in self.layers),
            sum(x.zeros for x in self.layers),
        )
        lines = [
            f"Pruned {len(self.layers):,} layers by {self.method}"
            + (f", but {plain:,} of them by magnitude." if plain else "."),
            f"Zeros: {self.sparsity:.2%} of their weights, {zeros / self.parameters:.2%} of the whole model.",
        ]
        thresholded = sum(layer.threshold is not None for layer in self.layers)
        lines += _activation_lines(
            thresholded, self.calibration_activation_sparsity, self.activation_sparsity
        )
        return "\n".join(
            lines
            + _perplexity_lines(self.perplexity_before, self.perplexity_after, self.held_out_tokens)
        )
