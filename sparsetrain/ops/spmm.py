"""SpMM: a linear layer's matmul with a pruned weight in the three-layer format."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.formats import estimate_three_layer_us, max_spmm_tokens
from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.formats import ThreeLayer
from sparsetrain.ops import packed
from sparsetrain.ops.derivatives import backward_needs_plain_ops, transform_needs_plain_ops
from sparsetrain.ops.dtypes import is_plain_tensor
from sparsetrain.ops.operators import custom_operator


def spmm(
    x: Tensor, weight: ThreeLayer, bias: Tensor | None = None, *, path: str = "auto"
) -> Tensor:
    """Return `F.linear(x, weight.to_dense(), bias)`, accumulated in at least fp32.

    x and the bias get gradients. Under autocast, both are cast to the weight's dtype.

    Args:
        x: [..., inputs], with any strides.
        weight: [outputs, inputs].
        bias: [outputs].
        path: `sparse` multiplies the weight as it is stored, and `expand` writes it out for cuBLAS
            first. `auto` follows the atlas. A CPU always unpacks the weight.
    """
    if not (
        isinstance(weight, ThreeLayer)
        and is_plain_tensor(x)
        and (bias is None or is_plain_tensor(bias))
    ):
        raise UserError(
            "spmm takes a plain tensor, a ThreeLayer (from ThreeLayer.from_dense), "
            "and a plain bias."
        )
    tokens, bias = packed.prepare_operands("spmm", x, weight, bias, path)
    outputs = weight.shape[0]
    if transform_needs_plain_ops("spmm"):
        with devices.device_guard(x.device):
            y = F.linear(tokens, weight.to_dense(), bias)
    elif torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y = _SpmmFunction.apply(tokens, bias, weight, path)
    else:
        y = _spmm_op(tokens, list(weight._tensors()), bias, outputs, path)
    return y.view(*x.shape[:-1], outputs)


def _fake_spmm(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, outputs: int, path: str
) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


@custom_operator("spmm", _fake_spmm)
def _spmm_op(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, outputs: int, path: str
) -> Tensor:
    """Multiply x [tokens, inputs] by the `ThreeLayer` that is stored in `tensors`."""
    weight = ThreeLayer._from_tensors(tensors, outputs, x.shape[1])
    path = THREE_LAYER.choose_path(weight, len(x), path)
    if path == "torch" and not x.is_cpu:
        reason = packed.kernel_unsupported_reason(x.device, x.dtype)
        message = f"spmm unpacks its weight in PyTorch at each call: {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    with devices.device_guard(x.device):
        # The kernel takes no empty operand.
        if path != "sparse" or not x.numel() or not outputs:
            return F.linear(x, THREE_LAYER.expand(weight), bias)
        return _gemm_kernel(x, weight, bias)


def _fake_spmm_backward(dy: Tensor, tensors: list[Tensor], inputs: int) -> Tensor:
    return dy.new_empty(dy.shape[0], inputs)


@custom_operator("spmm_backward", _fake_spmm_backward)
def _spmm_backward_op(dy: Tensor, tensors: list[Tensor], inputs: int) -> Tensor:
    """Return the gradient of x, for which the weight is always expanded."""
    weight = ThreeLayer._from_tensors(tensors, dy.shape[1], inputs)
    with devices.device_guard(dy.device):
        return dy @ THREE_LAYER.expand(weight)


class _SpmmFunction(torch.autograd.Function):
    """Gives x and the bias their gradients. The packed weight is a constant."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: ThreeLayer, path: str) -> Tensor:
        ctx.weight = weight
        return _spmm_op(x, list(weight._tensors()), bias, weight.shape[0], path)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        needs_dx, needs_dbias = ctx.needs_input_grad[:2]
        dx = None
        if needs_dx and backward_needs_plain_ops("spmm"):
            with devices.device_guard(dy.device):
                dx = dy @ weight.to_dense()
        elif needs_dx:
            dx = _spmm_backward_op(dy, list(weight._tensors()), weight.shape[1])
        dbias = dy.sum(0) if needs_dbias else None
        return dx, dbias, None, None


def _max_sparse_tokens(weight: ThreeLayer) -> int:
    return max_spmm_tokens(weight.device, *weight.shape)


def _gemm_kernel(x: Tensor, weight: ThreeLayer, bias: Tensor | None) -> Tensor:
    from sparsetrain.kernels.decode import spmm as kernels

    return kernels.spmm(x, weight, bias)


def _expand_kernel(weight: ThreeLayer) -> Tensor:
    from sparsetrain.kernels.decode import spmm as kernels

    return kernels.expand(weight)


THREE_LAYER = packed.WeightFormat(
    name="three-layer",
    kernel_description="spmm on sparse tensor cores",
    pack=ThreeLayer.from_dense,
    linear=spmm,
    max_sparse_tokens=_max_sparse_tokens,
    gemm_kernel=_gemm_kernel,
    expand_kernel=_expand_kernel,
    estimate_us=estimate_three_layer_us,
    chosen_for="pruned",
)
