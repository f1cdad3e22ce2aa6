"""A linear layer's matmul with a weight of 4 or 8 bits, which stays packed."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.formats import MAX_QUANTIZED_TOKENS
from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.formats.quantized import CodedWeight, QuantizedMatrix
from sparsetrain.ops import packed
from sparsetrain.ops.derivatives import transform_needs_plain_ops
from sparsetrain.ops.operators import custom_operator

# A CPU unpacks this many weights at a time, and multiplies them while they are in its cache.
_CPU_CHUNK_WEIGHTS = 2**20


def quantized_linear(
    x: Tensor, weight: QuantizedMatrix, bias: Tensor | None = None, *, path: str = "auto"
) -> Tensor:
    """Return `F.linear(x, weight.to_dense(), bias)`. The arguments are as for `spmm`."""
    tokens, bias = packed.prepare_operands("quantized_linear", x, weight, bias, path)
    if transform_needs_plain_ops("quantized_linear"):
        y = F.linear(tokens, weight.to_dense(), bias)
    elif torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y = F.linear(tokens, QUANTIZED.expand(weight), bias)
    else:
        y = _quantized_op(tokens, list(weight._tensors()), bias, path)
    return y.view(*x.shape[:-1], weight.shape[0])


def _fake_quantized(x: Tensor, tensors: list[Tensor], bias: Tensor | None, path: str) -> Tensor:
    return x.new_empty(x.shape[0], tensors[0].shape[0])


@custom_operator("quantized_linear", _fake_quantized)
def _quantized_op(x: Tensor, tensors: list[Tensor], bias: Tensor | None, path: str) -> Tensor:
    """Multiply x [tokens, inputs] by the `QuantizedMatrix` that is stored in `tensors`."""
    weight = QuantizedMatrix._from_tensors(tensors, len(tensors[0]), x.shape[1])
    path = QUANTIZED.choose_path(weight, len(x), path)
    if path == "torch":
        if x.is_cpu:
            return linear_in_chunks(x, weight, bias)
        reason = devices.kernel_unsupported_reason(x.device, x.dtype)
        message = f"Quantized weights are unpacked in PyTorch at each call: {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    with devices.device_guard(x.device):
        if path != "sparse" or not len(x):
            return F.linear(x, QUANTIZED.expand(weight), bias)
        return _gemm_kernel(x, weight, bias)


def linear_in_chunks(x: Tensor, weight: CodedWeight, bias: Tensor | None) -> Tensor:
    """Return `F.linear` for x [tokens, inputs] as a CPU computes it, a few rows at a time."""
    parts = [
        F.linear(x, weight.dense_rows(rows), None if bias is None else bias[rows])
        for rows in weight.row_chunks(_CPU_CHUNK_WEIGHTS)
    ]
    return torch.cat(parts, 1)


def _gemm_kernel(x: Tensor, weight: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    from sparsetrain.kernels.decode import quantized as kernels

    contiguous_bias = None if bias is None else bias.contiguous()
    return kernels.quantized_linear(x.contiguous(), weight, contiguous_bias)


def _expand_kernel(weight: QuantizedMatrix) -> Tensor:
    from sparsetrain.kernels.decode import quantized as kernels

    return kernels.expand(weight)


QUANTIZED = packed.WeightFormat(
    name="quantized",
    kernel_description="quantized weights, read packed (Triton)",
    pack=QuantizedMatrix.from_dense,
    linear=quantized_linear,
    max_sparse_tokens=lambda weight: MAX_QUANTIZED_TOKENS,
    gemm_kernel=_gemm_kernel,
    expand_kernel=_expand_kernel,
    estimate_us=lambda workload: math.inf,  # It never competes with another format.
    chosen_for=None,
    repack_on_cast=False,
    needs_nvrtc=False,
)
