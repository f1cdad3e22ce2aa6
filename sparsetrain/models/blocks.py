"""The subclasses of `SparseFFN` that `patch` puts in place of a Hugging Face model's FFNs.

Pickles of patched models refer to these classes and their instance attributes by name, so they
must keep their names and stay in this module.
"""

from torch import Tensor, nn

from sparsetrain.models.padding import Padding
from sparsetrain.nn.sparse_ffn import Projections, SparseFFN


class PatchedFFN(SparseFFN):
    """Replaces a Llama-style MLP, and leaves padding tokens out of the L1 term and the statistics.

    It starts on the dense path, because only a controller knows when skipping zeros is faster.

    Args:
        projections: The MLP's own Linear layers, which the FFN takes over.
        padding: The source of the padding mask.
    """

    def __init__(self, projections: Projections, padding: Padding) -> None:
        _, up, _ = projections
        # The meta device avoids allocating projections that are replaced at once.
        super().__init__(up.in_features, up.out_features, path="dense", device="meta")
        self.gate_proj, self.up_proj, self.down_proj = projections
        self._padding = padding
        self._allocate_state()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            mask = self._padding.mask_for(x)
        return super().forward(x, mask)


class BypassedLinear(nn.Linear):
    """A Linear layer that returns its input, because an `InlineFFN` applies its weights.

    It overrides `__call__` and not `forward`, so that no hook runs and ZeRO-3 gathers the weights
    only once.
    """

    def __call__(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return x


class InlineFFN(PatchedFFN):
    """Replaces the activation in OPT's fc2(activation(fc1(x))), and does the work of all three.

    OPT has no MLP module to replace. fc1 and fc2 become `BypassedLinear`s and remain children of
    the decoder layer only, so that their parameters keep their names.
    """

    # The projections, in a tuple so that they are not registered as children. It is None while
    # the base class's constructor runs.
    _outside: Projections | None = None

    def __init__(self, projections: Projections, padding: Padding) -> None:
        super().__init__(projections, padding)
        self._outside = projections
        del self.gate_proj, self.up_proj, self.down_proj
        _, fc1, fc2 = projections
        fc1.__class__ = BypassedLinear
        fc2.__class__ = BypassedLinear

    def _projections(self) -> Projections:
        return self._outside or super()._projections()
