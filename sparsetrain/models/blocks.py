"""Sparse blocks that take over the layers of a loaded model, and leave its padding uncounted."""

from typing import Any

from torch import Tensor, nn

from sparsetrain.models.padding import Padding
from sparsetrain.nn import SparseFFN

Layers = tuple[nn.Linear | None, nn.Linear, nn.Linear]


class PatchedFFN(SparseFFN):
    """Stands in for a Llama-style MLP. It starts dense: only a controller knows when skipping zeros pays."""

    def __init__(self, layers: Layers, padding: Padding) -> None:
        up = layers[1]
        super().__init__(up.in_features, up.out_features, path="dense", device="meta")
        self.gate_proj, self.up_proj, self.down_proj = layers
        self._padding = padding
        self._place_state()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().forward(x, self._padding.mask_for(x) if mask is None else mask)


class BypassedLinear(nn.Linear):
    """Holds weights that an `InlineFFN` applies. Calling it runs no hook, so ZeRO-3 gathers them only once."""

    def __call__(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return x


class InlineFFN(PatchedFFN):
    """Stands in for the activation in OPT's fc2(activation(fc1(x))), and does the work of all three.

    The two layers stay children of the decoder layer alone, which keeps their names.
    """

    _outside: Any = None

    def __init__(self, layers: Layers, padding: Padding) -> None:
        super().__init__(layers, padding)
        self._outside = layers
        del self.gate_proj, self.up_proj, self.down_proj
        for layer in layers[1:]:
            layer.__class__ = BypassedLinear

    def _layers(self) -> Layers:
        return self._outside or super()._layers()
