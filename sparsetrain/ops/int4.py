"""A linear layer's matmul with a 4-bit weight that is stored by column, on the CUDA kernels."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.formats import MAX_INT4_TOKENS
from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.ops import packed
from sparsetrain.ops.derivatives import transform_needs_plain_ops
from sparsetrain.ops.operators import custom_operator
from sparsetrain.ops.quantized import linear_in_chunks
from sparsetrain.ops.thresholds import add_input_counts, apply_threshold, threshold_bits


def int4_linear(
    x: Tensor, weight: Int4Columns, bias: Tensor | None = None, *, path: str = "auto"
) -> Tensor:
    """Return `F.linear(x, weight.to_dense(), bias)`. The arguments are as for `spmm`."""
    return thresholded_int4_linear(x, weight, None, bias, None, path)


def thresholded_int4_linear(
    x: Tensor,
    weight: Int4Columns,
    threshold: Tensor | None,
    bias: Tensor | None,
    counts: Tensor | None,
    path: str = "auto",
) -> Tensor:
    """Compute `int4_linear` with |x| <= threshold taken as zero. One token skips those columns.

    The arguments are as for `spmspv_with_counts`. A threshold of None is like one of 0, for an
    input that is not expected to have many zeros.
    """
    tokens, bias = packed.prepare_operands("int4_linear", x, weight, bias, path)
    outputs = weight.shape[0]
    if transform_needs_plain_ops("int4_linear"):
        y = F.linear(_mask(tokens, threshold, None), weight.to_dense(), bias)
    elif torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y = F.linear(_mask(tokens, threshold, None), INT4_COLUMNS.expand(weight), bias)
    else:
        y = _int4_op(tokens, list(weight._tensors()), bias, threshold, counts, outputs, path)
    return y.view(*x.shape[:-1], outputs)


def _mask(x: Tensor, threshold: Tensor | None, counts: Tensor | None) -> Tensor:
    if threshold is not None and threshold.item():
        x = apply_threshold(x, threshold.item())
    if counts is not None:
        add_input_counts(counts, x)
    return x


def _fake_int4(
    x: Tensor,
    tensors: list[Tensor],
    bias: Tensor | None,
    threshold: Tensor | None,
    counts: Tensor | None,
    outputs: int,
    path: str,
) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


@custom_operator("int4_linear", _fake_int4, "counts")
def _int4_op(
    x: Tensor,
    tensors: list[Tensor],
    bias: Tensor | None,
    threshold: Tensor | None,
    counts: Tensor | None,
    outputs: int,
    path: str,
) -> Tensor:
    """Multiply x [tokens, inputs] by the `Int4Columns` that is stored in `tensors`."""
    weight = Int4Columns._from_tensors(tensors, outputs, x.shape[1])
    path = INT4_COLUMNS.choose_path(weight, len(x), path)
    if path == "torch":
        if x.is_cpu:
            return linear_in_chunks(_mask(x, threshold, counts), weight, bias)
        reason = packed.kernel_unsupported_reason(x.device, x.dtype)
        message = f"Quantized weights are unpacked in PyTorch at each call: {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    with devices.device_guard(x.device):
        if path != "sparse" or not len(x):
            return F.linear(_mask(x, threshold, counts), INT4_COLUMNS.expand(weight), bias)
        if len(x) > 1:
            return _gemm_kernel(_mask(x, threshold, counts), weight, bias)
        from sparsetrain.kernels.decode import int4 as kernels

        bias = None if bias is None else bias.contiguous()
        bits = None if threshold is None else threshold_bits(threshold.item(), x.dtype)
        return kernels.gemv(x.contiguous(), weight, bias, bits, counts)


def _gemm_kernel(x: Tensor, weight: Int4Columns, bias: Tensor | None) -> Tensor:
    from sparsetrain.kernels.decode import int4 as kernels

    return kernels.gemm(x.contiguous(), weight, None if bias is None else bias.contiguous())


def _expand_kernel(weight: Int4Columns) -> Tensor:
    from sparsetrain.kernels.decode import int4 as kernels

    return kernels.expand(weight)


INT4_COLUMNS = packed.WeightFormat(
    name="4 bits by column",
    kernel_description="4-bit weights by column (CUDA)",
    pack=Int4Columns.from_dense,
    linear=int4_linear,
    thresholded_linear=thresholded_int4_linear,
    thresholds_one_token_only=True,
    max_sparse_tokens=lambda weight: MAX_INT4_TOKENS,
    gemm_kernel=_gemm_kernel,
    expand_kernel=_expand_kernel,
    estimate_us=lambda workload: math.inf,  # It never competes with another format.
    chosen_for=None,
    repack_on_cast=False,
)
