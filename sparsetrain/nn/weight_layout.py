"""How the layers of an FFN that `patch` took over store its gate, up and down matrices.

Pickles of patched models refer to `WeightLayout` and its fields by name.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class WeightLayout:
    """The default is an `nn.Linear` for each matrix.

    Attributes:
        transposed: Whether the weights are [inputs, outputs], as in GPT-2's `Conv1D`.
        gate_half: If one layer holds both gate and up, the half of its outputs that is the gate,
            0 or 1. That layer then stands for both projections.
        classes: Layer classes with a `forward` of their own that was found to be a plain GEMM.
    """

    transposed: bool = False
    gate_half: int | None = None
    classes: tuple[type[nn.Module], ...] = ()

    def arrange(self, weights: list[Any], biases: list[Any]) -> list[Any]:
        """Turn the three layers' weights and biases into views that `sparse_ffn` takes."""
        if self.transposed:
            weights = [None if weight is None else weight.T for weight in weights]
        return self._split(*weights) + self._split(*biases)

    def split_outputs(self, fused: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gate's and up's halves of a fused layer's output [..., 2 × neurons]."""
        first, second = fused.chunk(2, -1)
        return (second, first) if self.gate_half else (first, second)

    def _split(self, gate: Tensor | None, up: Tensor | None, down: Tensor | None) -> list[Any]:
        if self.gate_half is None or gate is None:
            return [gate, up, down]
        halves = gate.chunk(2)
        return [halves[self.gate_half], halves[1 - self.gate_half], down]

    def gate_outputs(self, neurons: Tensor) -> Tensor:
        """Turn a mask of neurons into a mask of the outputs of the layer that feeds the ReLU."""
        if self.gate_half is None:
            return neurons
        halves = [torch.zeros_like(neurons)] * 2
        halves[self.gate_half] = neurons
        return torch.cat(halves)
