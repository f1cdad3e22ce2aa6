"""Which of an FFN's neurons the L1 term covers, and what it measures of each.

The kernels know one term: Σ|hidden| over all the neurons that they are given. Both choices here are
therefore made by handing them other weights, which compute the same output.

- A dense core is a second, narrow FFN that always takes the dense path, and whose term is dropped.
- The length of a neuron's output is |hidden| times the norm of its column of `down`. Moving that
  norm from the column into the neuron's row of `up` makes |hidden| equal to that length.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.ops.dtypes import accumulator_dtype, compute_dtype
from sparsetrain.ops.ffn.interface import FfnOutput

# A shorter column of `down` counts as this long. Otherwise a column that starts at zero would make
# its row of `up` underflow in fp16.
_MIN_NORM = 1e-2

Parameters = list[Any]
"""The weights of gate, up and down, and then their biases. Absent ones are None."""


class PenaltyScope(NamedTuple):
    """The default covers |hidden| of every neuron. Pickles of models refer to this class by name.

    Attributes:
        dense_neurons: The number of first neurons that form the dense core.
        by_output: Whether the term measures the length of each neuron's output.
    """

    dense_neurons: int = 0
    by_output: bool = False

    @classmethod
    def from_settings(cls, settings: SparsitySettings) -> "PenaltyScope":
        return cls(settings.dense_neurons, by_output=settings.penalty == "output")

    def run(
        self,
        x: Tensor,
        parameters: Parameters,
        run_core: Callable[[Parameters], FfnOutput],
        run_rest: Callable[[Parameters], FfnOutput],
        degree: int | None,
    ) -> FfnOutput:
        """Compute an FFN's results, with an `l1` that has this scope.

        Args:
            x: The FFN's input.
            parameters: The FFN's parameters.
            run_core: Applies an FFN with the given parameters to `x`, on the dense path.
            run_rest: The same, on the FFN's current path.
            degree: The power of `up`'s scale by which `hidden` grows, or None if there is none.
        """
        dtype = compute_dtype(x)
        rest = _select_neurons(parameters, slice(self.dense_neurons, None))
        if self.by_output and degree is not None:
            rest = _move_norms_into_up(rest, degree)
        output = run_rest(_copies(rest, dtype))
        if not self.dense_neurons:
            return output

        *core, _ = _select_neurons(parameters, slice(self.dense_neurons))
        core_output = run_core(_copies([*core, None], dtype))  # The rest has added down's bias.
        # `torch.cat` would return uninitialised memory under torch 2.11's compiler on a GPU. It
        # fuses the counts with the sums for `l1`, and then does not write them into the result.
        firing = output.firing.new_zeros(len(parameters[1]))
        firing[: self.dense_neurons] = core_output.firing
        firing[self.dense_neurons :] = output.firing
        return FfnOutput(output.y + core_output.y, output.l1, firing)


def _select_neurons(parameters: Parameters, neurons: slice) -> Parameters:
    gate, up, down, gate_bias, up_bias, down_bias = parameters
    gate, up, gate_bias, up_bias = (
        None if tensor is None else tensor[neurons] for tensor in (gate, up, gate_bias, up_bias)
    )
    return [gate, up, down[:, neurons], gate_bias, up_bias, down_bias]


def _move_norms_into_up(parameters: Parameters, degree: int) -> Parameters:
    """Give `down` columns of unit length, and scale `up` so that the FFN's output stays."""
    gate, up, down, gate_bias, up_bias, down_bias = parameters
    norms = torch.linalg.vector_norm(down, dim=0, dtype=accumulator_dtype(down.dtype))
    norms = norms.clamp(min=_MIN_NORM)
    scales = norms ** (1 / degree)
    up_bias = None if up_bias is None else up_bias * scales
    return [gate, up * scales[:, None], down / norms, gate_bias, up_bias, down_bias]


def _copies(parameters: Parameters, dtype: torch.dtype) -> Parameters:
    """Return contiguous copies in `dtype`.

    A view would not do, because the cast cache knows a weight by its address, and would take the
    first rows of a matrix for the whole.
    """
    options = {"copy": True, "memory_format": torch.contiguous_format}
    return [None if tensor is None else tensor.to(dtype, **options) for tensor in parameters]
