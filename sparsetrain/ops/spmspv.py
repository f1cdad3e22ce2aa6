"""SpMSpV: a linear layer's matmul that skips the weight columns whose input is small.

The weight is either pruned and in RLC-CSC, or dense and column-major.
"""

import numbers
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.formats import (
    MAX_COLUMN_MAJOR_TOKENS,
    MAX_RLC_CSC_TOKENS,
    estimate_column_major_us,
    estimate_rlc_csc_us,
)
from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.formats import RlcCsc
from sparsetrain.formats.packed import BITS_DTYPE
from sparsetrain.formats.rlc_csc import UNIT_ENTRIES
from sparsetrain.ops import packed
from sparsetrain.ops.derivatives import transform_needs_plain_ops
from sparsetrain.ops.dtypes import is_plain_tensor
from sparsetrain.ops.operators import custom_operator
from sparsetrain.ops.thresholds import (
    add_input_counts,
    apply_threshold,
    host_threshold,
    threshold_bits,
)

_ZERO_THRESHOLD = host_threshold(0.0)


def spmspv(
    x: Tensor,
    weight: RlcCsc | Tensor,
    threshold: float = 0.0,
    bias: Tensor | None = None,
    *,
    path: str = "auto",
) -> Tensor:
    """Return `F.linear(x, weight, bias)` with |x| <= threshold taken as zero.

    It accumulates in at least fp32. Under autocast, x and the bias are cast to the weight's dtype.

    Args:
        x: [..., inputs], with any strides.
        weight: [outputs, inputs], packed or else column-major, such as `w.T.contiguous().T`.
        threshold: It is compared with |x| as a real number. NaN in x always passes.
        bias: [outputs].
        path: `sparse` reads, for each token, only the columns whose input passes. `expand` hands
            the whole weight to cuBLAS. `auto` goes by the number of tokens. A CPU always reads the
            whole weight, and so does a call that needs a gradient.
    """
    is_valid_weight = isinstance(weight, RlcCsc) or _is_float_matrix(weight)
    if not (is_valid_weight and is_plain_tensor(x) and (bias is None or is_plain_tensor(bias))):
        raise UserError(
            "spmspv takes a plain tensor, an RlcCsc (from RlcCsc.from_dense) or a matrix, "
            "and a bias."
        )
    if not isinstance(threshold, int | float | numbers.Real) or not threshold >= 0:
        raise UserError(
            f"The threshold must be a number, 0 or more, not {threshold!r}. "
            "For a tensor, pass its item()."
        )
    return spmspv_with_counts(x, weight, host_threshold(float(threshold)), bias, None, path)


def _is_float_matrix(weight: object) -> bool:
    return (
        isinstance(weight, Tensor)
        and is_plain_tensor(weight)
        and weight.dim() == 2
        and weight.dtype in BITS_DTYPE
    )


def spmspv_with_counts(
    x: Tensor,
    weight: RlcCsc | Tensor,
    threshold: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    path: str = "auto",
) -> Tensor:
    """Compute `spmspv` as a layer calls it, and count the inputs that pass.

    Args:
        x, weight, bias, path: As for `spmspv`.
        threshold: A CPU tensor from `host_threshold`.
        counts: [2], int64. The number of inputs that pass, and of all inputs, are added to it.
            A call that needs a gradient counts nothing.
    """
    tokens, bias = packed.prepare_operands("spmspv", x, weight, bias, path)
    outputs = weight.shape[0]
    tensors = [weight] if isinstance(weight, Tensor) else list(weight._tensors())
    needs_grad = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, bias, *tensors)
    )
    if transform_needs_plain_ops("spmspv"):
        with devices.device_guard(x.device):
            dense = weight if isinstance(weight, Tensor) else weight.to_dense()
            y = _masked_linear(tokens, dense, bias, threshold.item(), None)
    elif needs_grad:
        with devices.device_guard(x.device):
            y = _masked_linear(tokens, weight, bias, threshold.item(), None)
    else:
        y = _spmspv_op(tokens, tensors, bias, threshold, counts, outputs, path)
    return y.view(*x.shape[:-1], outputs)


def _fake_spmspv(
    x: Tensor,
    tensors: list[Tensor],
    bias: Tensor | None,
    threshold: Tensor,
    counts: Tensor | None,
    outputs: int,
    path: str,
) -> Tensor:
    return x.new_empty(len(x), outputs)


@custom_operator("spmspv", _fake_spmspv, "counts")
def _spmspv_op(
    x: Tensor,
    tensors: list[Tensor],
    bias: Tensor | None,
    threshold: Tensor,
    counts: Tensor | None,
    outputs: int,
    path: str,
) -> Tensor:
    """Multiply x [tokens, inputs] by the dense matrix or the `RlcCsc` that is in `tensors`."""
    weight: RlcCsc | Tensor
    if len(tensors) == 1:
        weight = tensors[0]
        path = COLUMN_MAJOR.choose_path(weight, len(x), path)
    else:
        weight = RlcCsc._from_tensors(tensors, outputs, x.shape[1])
        path = RLC_CSC.choose_path(weight, len(x), path)
    if path == "torch" and not x.is_cpu:
        reason = packed.kernel_unsupported_reason(x.device, x.dtype)
        message = f"spmspv reads its whole weight, in PyTorch: {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    with devices.device_guard(x.device):
        # The kernel takes no empty operand.
        if path != "sparse" or not x.numel() or not outputs:
            return _masked_linear(x, weight, bias, threshold.item(), counts)
        return _launch_kernel(x, weight, bias, threshold.item(), counts)


def _masked_linear(
    x: Tensor, weight: RlcCsc | Tensor, bias: Tensor | None, threshold: float, counts: Tensor | None
) -> Tensor:
    """Zero the small inputs, and multiply by the whole weight. This is the PyTorch reference."""
    if threshold:
        x = apply_threshold(x, threshold)
    if counts is not None:
        add_input_counts(counts, x)
    dense = weight if isinstance(weight, Tensor) else RLC_CSC.expand(weight)
    return F.linear(x, dense, bias)


def _launch_kernel(
    x: Tensor, weight: RlcCsc | Tensor, bias: Tensor | None, threshold: float, counts: Tensor | None
) -> Tensor:
    from sparsetrain.kernels.decode import spmspv as kernels

    outputs = weight.shape[0]
    if isinstance(weight, Tensor) and not _has_aligned_columns(weight):
        message = (
            "spmspv copies its dense weight at each call. It reads one in place if its transpose "
            f"is contiguous and its outputs are a multiple of {UNIT_ENTRIES}."
        )
        warnings.warn(message, FallbackWarning, stacklevel=3)
        weight = F.pad(weight.T, (0, -outputs % UNIT_ENTRIES)).contiguous().T
    return kernels.spmspv(x, weight, bias, threshold_bits(threshold, x.dtype), outputs, counts)


def _has_aligned_columns(weight: Tensor) -> bool:
    """Return whether each column is contiguous and starts on a unit, as the kernel needs."""
    return (
        weight.T.is_contiguous()
        and len(weight) % UNIT_ENTRIES == 0
        and weight.storage_offset() % UNIT_ENTRIES == 0
    )


def _rlc_csc_linear(x: Tensor, weight: RlcCsc, bias: Tensor | None) -> Tensor:
    return spmspv_with_counts(x, weight, _ZERO_THRESHOLD, bias, None)


def _expand_kernel(weight: RlcCsc) -> Tensor:
    from sparsetrain.kernels.decode import spmspv as kernels

    return kernels.expand(weight)


RLC_CSC = packed.WeightFormat(
    name="RLC-CSC",
    kernel_description="spmspv on RLC-CSC",
    pack=RlcCsc.from_dense,
    linear=_rlc_csc_linear,
    thresholded_linear=spmspv_with_counts,
    max_sparse_tokens=lambda weight: MAX_RLC_CSC_TOKENS,
    expand_kernel=_expand_kernel,
    estimate_us=estimate_rlc_csc_us,
    chosen_for="pruned",
)

COLUMN_MAJOR = packed.WeightFormat(
    name="by column",
    kernel_description="spmspv on dense columns",
    pack=lambda dense: dense.T.contiguous().T,
    linear=F.linear,
    thresholded_linear=spmspv_with_counts,
    max_sparse_tokens=lambda weight: MAX_COLUMN_MAJOR_TOKENS,
    estimate_us=estimate_column_major_us,
    chosen_for="thresholded",
    output_multiple=UNIT_ENTRIES,
)
