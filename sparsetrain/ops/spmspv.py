"""A Linear layer's product that skips the columns whose input is small. Its weight is in RLC-CSC, or dense."""

import functools
import numbers
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.formats import RlcCsc
from sparsetrain.formats.packed import BITS
from sparsetrain.formats.rlc_csc import UNIT
from sparsetrain.ops import packed
from sparsetrain.ops.dtypes import is_plain
from sparsetrain.ops.operators import operator
from sparsetrain.ops.thresholds import count_into, rounded_down, thresholded

Weight = RlcCsc | Tensor


def lies_by_column(weight: Tensor) -> bool:
    """Whether the kernel can read a dense weight where it is."""
    return (
        weight.T.is_contiguous() and not len(weight) % UNIT and not weight.storage_offset() % UNIT
    )


@functools.lru_cache(maxsize=4096)
def _bits(threshold: float, dtype: torch.dtype) -> int:
    return int(
        torch.tensor(abs(rounded_down(threshold, dtype)), dtype=dtype, device="cpu").view(
            torch.int16
        )
    )


def _in_kernel(
    x: Tensor, weight: Weight, bias: Tensor | None, threshold: float, tally: Tensor | None
) -> Tensor:
    from sparsetrain.kernels.decode.spmspv import spmspv

    rows = weight.shape[0]
    if isinstance(weight, Tensor) and not lies_by_column(weight):
        advice = f"It reads one in place if its transpose is contiguous and its outputs are a multiple of {UNIT}"
        warnings.warn(
            f"spmspv copies its dense weight at each call. {advice}.", FallbackWarning, stacklevel=3
        )
        weight = F.pad(weight.T, (0, -rows % UNIT)).contiguous().T
    return spmspv(x, weight, bias, _bits(threshold, x.dtype), rows, tally)


def _in_torch(
    x: Tensor, weight: Weight, bias: Tensor | None, threshold: float, tally: Tensor | None
) -> Tensor:
    x = thresholded(x, threshold) if threshold else x
    if tally is not None:
        count_into(tally, x)
    return F.linear(x, weight if isinstance(weight, Tensor) else packed.expanded(weight), bias)


@operator(
    "spmspv",
    lambda x, tensors, bias, threshold, tally, outputs, path: x.new_empty(len(x), outputs),
    "tally",
)
def _product(
    x: Tensor,
    tensors: list[Tensor],
    bias: Tensor | None,
    threshold: Tensor,
    tally: Tensor | None,
    outputs: int,
    path: str,
) -> Tensor:
    weight = tensors[0] if len(tensors) == 1 else RlcCsc._of(tensors, outputs, x.shape[1])
    path = packed.chosen_path(weight, len(x), path)
    if path == "torch" and not x.is_cpu:
        why = packed.kernel_unsupported_reason(x.device, x.dtype)
        warnings.warn(
            f"spmspv reads its whole weight, in plain torch: {why}.", FallbackWarning, stacklevel=2
        )
    multiply = _in_kernel if path == "sparse" and x.numel() * outputs else _in_torch
    with devices.device_guard(x.device):
        return multiply(x, weight, bias, threshold.item(), tally)


def tallied_spmspv(
    x: Tensor,
    weight: Weight,
    threshold: Tensor,
    bias: Tensor | None,
    tally: Tensor | None,
    path: str = "auto",
) -> Tensor:
    """`spmspv`. The threshold is a tensor on the host, so that layers can share a compiled graph.

    `tally` is as for `count_into`.
    """
    rows, bias = packed.checked_operands("spmspv", x, weight, bias, path)
    tensors = [weight] if isinstance(weight, Tensor) else list(weight._tensors())
    if torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, bias, *tensors)
    ):
        with devices.device_guard(x.device):
            y = _in_torch(rows, weight, bias, threshold.item(), None)
    else:
        y = _product(rows, tensors, bias, threshold, tally, weight.shape[0], path)
    return y.view(*x.shape[:-1], weight.shape[0])


def host_threshold(threshold: float) -> Tensor:
    return torch.tensor([threshold], dtype=torch.float64, device="cpu")


def spmspv(
    x: Tensor,
    weight: Weight,
    threshold: float = 0.0,
    bias: Tensor | None = None,
    *,
    path: str = "auto",
) -> Tensor:
    """Return `F.linear(x, weight, bias)` with |x| <= threshold taken as zero, summed in at least fp32.

    Args:
        x: [..., inputs], with any strides. Under autocast it is cast to the weight's type, and so is the bias.
        weight: [outputs, inputs]: packed, or a dense matrix that lies by column, such as `w.T.contiguous().T`.
        threshold: It is compared as a real number. NaN in x always passes.
        bias: [outputs].
        path: `auto` goes by the number of tokens. `sparse` reads, for each token, only the columns that pass.
            `expand` hands the whole weight to cuBLAS, as a CPU does, and any call that needs a gradient.
    """
    matrix = (
        isinstance(weight, Tensor)
        and is_plain(weight)
        and weight.dim() == 2
        and weight.dtype in BITS
    )
    if not (
        (matrix or isinstance(weight, RlcCsc)) and is_plain(x) and (bias is None or is_plain(bias))
    ):
        raise UserError(
            "spmspv takes a plain tensor, an RlcCsc (from RlcCsc.from_dense) or a matrix, and a bias."
        )
    if not isinstance(threshold, int | float | numbers.Real) or not threshold >= 0:
        raise UserError(
            f"The threshold must be a number from 0 on, not {threshold!r}. For a tensor, pass its item()."
        )
    return tallied_spmspv(x, weight, host_threshold(float(threshold)), bias, None, path)
