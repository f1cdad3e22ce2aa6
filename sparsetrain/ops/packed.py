"""What the products with packed weights share: which path runs, their arguments, and writing a weight out."""

import functools

import torch
from torch import Tensor

from sparsetrain.atlas.formats import most_skipping_tokens
from sparsetrain.atlas.spmm import PATHS, most_sparse_tokens
from sparsetrain.common import devices
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.formats import RlcCsc, ThreeLayer


@functools.cache
def kernel_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    if why := devices.kernel_unsupported_reason(device, dtype):
        return why
    from sparsetrain.kernels.cuda import why_no_compiler

    return why_no_compiler()


def chosen_path(weight: ThreeLayer | RlcCsc | Tensor, tokens: int, path: str = "auto") -> str:
    """One of `PATHS`, or `torch` where no kernel runs."""
    if kernel_unsupported_reason(weight.device, weight.dtype):
        return "torch"
    if path != "auto":
        return path
    if isinstance(weight, ThreeLayer):
        most = most_sparse_tokens(weight.device, *weight.shape)
    else:
        most = most_skipping_tokens(isinstance(weight, RlcCsc))
    return "sparse" if tokens <= most else "expand"


def expanded(weight: ThreeLayer | RlcCsc) -> Tensor:
    """`weight.to_dense()`, by a kernel where there is one. It may not be contiguous."""
    if not weight.shape.numel() or kernel_unsupported_reason(weight.device, weight.dtype):
        return weight.to_dense()
    from sparsetrain.kernels.decode import spmm, spmspv

    with devices.device_guard(weight.device):
        return spmm.expand(weight) if isinstance(weight, ThreeLayer) else spmspv.expand(weight)


def checked_operands(
    op: str, x: Tensor, weight: ThreeLayer | RlcCsc | Tensor, bias: Tensor | None, path: str
) -> tuple[Tensor, Tensor | None]:
    """Return x as a matrix, and the bias. Under autocast both get the weight's type."""
    if x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x, bias = x.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
    if path != "auto" and path not in PATHS:
        raise UserError(f"{op} has no path {path!r}. {suggest(path, ('auto', *PATHS))}")
    if not x.dim() or x.shape[-1] != weight.shape[1]:
        raise UserError(
            f"The weight takes {weight.shape[1]} inputs, but x has shape {tuple(x.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UserError(
            f"The weight gives {weight.shape[0]} outputs, but the bias has shape {tuple(bias.shape)}."
        )
    for name, tensor in (("x", x), ("the bias", bias)):
        if tensor is not None and (tensor.dtype, tensor.device) != (weight.dtype, weight.device):
            raise UserError(
                f"The weight is {weight.dtype} on {weight.device}, but {name} is {tensor.dtype} on {tensor.device}."
            )
    return x.unsqueeze(0).flatten(0, -2), bias
