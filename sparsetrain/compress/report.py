"""What a quantization did."""

from dataclasses import dataclass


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
        if self.perplexity_before is not None:
            change = f"{self.perplexity_before:,.3f} → {self.perplexity_after:,.3f}"
            lines.append(f"Perplexity on {self.held_out_tokens:,} held-out tokens: {change}.")
        return "\n".join(lines)
