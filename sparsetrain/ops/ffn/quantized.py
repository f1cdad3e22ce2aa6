"""The first half of a gated ReLU FFN for one token, on quantized weights that stay packed.

All of the gate is read, but only those rows of up whose neurons fire.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.ops import packed
from sparsetrain.ops.operators import custom_operator
from sparsetrain.ops.quantized import QUANTIZED, linear_in_chunks


def can_skip_rows(gate_and_up: QuantizedMatrix) -> bool:
    """Return whether `quantized_hidden` runs on this weight's device and dtype."""
    return gate_and_up.device.type == "cpu" or _has_kernels(gate_and_up.device, gate_and_up.dtype)


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return devices.kernel_unsupported_reason(device, dtype) is None


def quantized_hidden(
    x: Tensor, gate_and_up: QuantizedMatrix, bias: Tensor | None, squared: bool
) -> Tensor:
    """Return relu(x gateᵀ) ⊙ x upᵀ, without a gradient.

    Args:
        x: [..., hidden], which holds one token.
        gate_and_up: [2 × neurons, hidden], with the gate's rows first.
        bias: [2 × neurons], or None.
        squared: Whether the ReLU is squared.
    """
    token, bias = packed.prepare_operands("quantized_hidden", x, gate_and_up, bias, "auto")
    h = _quantized_hidden_op(
        token.reshape(1, x.shape[-1]), [*gate_and_up._tensors()], bias, squared
    )
    return h.view(*x.shape[:-1], -1)


def _fake_hidden(x: Tensor, tensors: list[Tensor], bias: Tensor | None, squared: bool) -> Tensor:
    return x.new_empty(1, len(tensors[0]) // 2)


@custom_operator("quantized_hidden", _fake_hidden)
def _quantized_hidden_op(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, squared: bool
) -> Tensor:
    weight = QuantizedMatrix._from_tensors(tensors, len(tensors[0]), x.shape[1])
    if not QUANTIZED.has_kernels(weight):
        return _reference_hidden(x, weight, bias, squared)
    from sparsetrain.kernels.decode import quantized as kernels

    bias = None if bias is None else bias.contiguous()
    with devices.device_guard(x.device):
        return kernels.quantized_hidden(x.contiguous(), weight, bias, squared)


def _reference_hidden(
    x: Tensor, weight: QuantizedMatrix, bias: Tensor | None, squared: bool
) -> Tensor:
    """Gather the fired rows in PyTorch, which is what a CPU runs."""

    def project(rows: slice | Tensor) -> Tensor:
        return linear_in_chunks(x, weight.take_rows(rows), None if bias is None else bias[rows])

    neurons = weight.shape[0] // 2
    g = F.relu(project(slice(neurons)))
    h = g * g if squared else g
    fired = g[0].nonzero()[:, 0]
    if len(fired):
        h[:, fired] *= project(neurons + fired)
    return h
