"""A Linear layer's product, with its weight in the three-layer format."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.formats import ThreeLayer
from sparsetrain.ops import packed
from sparsetrain.ops.dtypes import is_plain
from sparsetrain.ops.operators import operator


def _fake(x: Tensor, tensors: list[Tensor], bias: Tensor | None, outputs: int, path: str) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


@operator("spmm", _fake)
def _product(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, outputs: int, path: str
) -> Tensor:
    weight = ThreeLayer._of(tensors, outputs, x.shape[1])
    path = packed.chosen_path(weight, len(x), path)
    if path == "torch" and not x.is_cpu:
        why = packed.kernel_unsupported_reason(x.device, x.dtype)
        warnings.warn(
            f"spmm unpacks its weight in plain torch at each call: {why}.",
            FallbackWarning,
            stacklevel=2,
        )
    with devices.device_guard(x.device):
        if path != "sparse" or not x.numel() * outputs:
            return F.linear(x, packed.expanded(weight), bias)
        from sparsetrain.kernels.decode.spmm import spmm

        return spmm(x, weight, bias)


def _fake_back(dy: Tensor, tensors: list[Tensor], inputs: int) -> Tensor:
    return dy.new_empty(dy.shape[0], inputs)


@operator("spmm_backward", _fake_back)
def _product_back(dy: Tensor, tensors: list[Tensor], inputs: int) -> Tensor:
    with devices.device_guard(dy.device):
        return dy @ packed.expanded(ThreeLayer._of(tensors, dy.shape[1], inputs))


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: ThreeLayer, path: str) -> Tensor:
        ctx.weight = weight
        return _product(x, list(weight._tensors()), bias, weight.shape[0], path)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        of_x, of_bias = ctx.needs_input_grad[:2]
        dx = _product_back(dy, list(ctx.weight._tensors()), ctx.weight.shape[1]) if of_x else None
        return dx, dy.sum(0) if of_bias else None, None, None


def spmm(
    x: Tensor, weight: ThreeLayer, bias: Tensor | None = None, *, path: str = "auto"
) -> Tensor:
    """Return `F.linear(x, weight.to_dense(), bias)`, summed in at least fp32. x and the bias get gradients.

    Args:
        x: [..., inputs], with any strides. Under autocast it is cast to the weight's type, and so is the bias.
        weight: [outputs, inputs].
        bias: [outputs].
        path: `auto` follows the atlas. `sparse` multiplies the weight as it is stored, and `expand` writes it out
            for cuBLAS first. A CPU always unpacks it.
    """
    if not (isinstance(weight, ThreeLayer) and is_plain(x) and (bias is None or is_plain(bias))):
        raise UserError(
            "spmm takes a plain tensor, a ThreeLayer (from ThreeLayer.from_dense), and a plain bias."
        )
    rows, bias = packed.checked_operands("spmm", x, weight, bias, path)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y = _Spmm.apply(rows, bias, weight, path)
    else:
        y = _product(rows, list(weight._tensors()), bias, weight.shape[0], path)
    return y.view(*x.shape[:-1], weight.shape[0])
