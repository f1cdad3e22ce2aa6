"""A Linear layer's three GEMMs in FP8, for training.

Inputs and weights are rounded to E4M3, and gradients to E5M2. Each tensor has one scale, which is
found from current values, so there is no state to save or to share between ranks. The scale is a
power of two. So it changes only exponents, and how a value is rounded does not depend on the scale,
unless the value is too small to be a normal number. A loose bound on an input's magnitudes
therefore serves as well as their maximum, and saves the pass that would find it.

The scales and forward's casts are plain PyTorch, which `torch.compile` can fuse with the
neighbouring ops. Hopper's FP8 GEMM needs both operands contiguous along the axis that is summed, so
backward needs transposes too. On a GPU, a kernel of ours writes those.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsetrain.common import devices
from sparsetrain.compat import torch_internals
from sparsetrain.ops import cast_cache
from sparsetrain.ops.derivatives import refuse_second_derivative
from sparsetrain.ops.dtypes import compute_dtype
from sparsetrain.ops.operators import custom_operator

FP8_MULTIPLE = 16
"""cuBLAS needs a weight's sizes, and the length of every sum, to be multiples of this."""

_VALUES = torch.float8_e4m3fn
_GRADIENTS = torch.float8_e5m2
_MIN_SCALE = 2.0**-100  # A tensor of zeros gets this one.


def largest_magnitude(*matrices: Tensor) -> Tensor:
    """Return the largest magnitude in `matrices`. It is finite only if they are."""
    # The maximum of each row fits in the kernel that computes the row, such as a norm's. The
    # result is in fp32, because kernels that each derive the scale must read it unrounded.
    maxima = [matrix.detach().abs().amax(-1).float().amax() for matrix in matrices]
    return functools.reduce(torch.maximum, maxima)


def norm_output_bound(norm: nn.Module | None, x: Tensor) -> Tensor | None:
    """Return a bound on the magnitudes of x, the output of the RMSNorm `norm`, without reading x.

    Without a norm, the result is None.
    """
    if norm is None:
        return None
    # Before its gain is applied, a token has a length of at most √width. A token of ones gives the
    # gain, which is not the weight itself in every family.
    width = x.shape[-1]
    gain = norm.forward(x.new_ones(width, dtype=torch.float32))
    return largest_magnitude(gain) * math.sqrt(width)


def _scale(bound: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the least scale that fits magnitudes of up to `bound` in `dtype`."""
    ratio = bound / torch.finfo(dtype).max
    return ratio.clamp(min=_MIN_SCALE).log2().ceil().exp2()


def _cast(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (matrix.float() * scale.reciprocal()).clamp(-limit, limit).to(dtype)


def _quantize(matrix: Tensor, dtype: torch.dtype, bound: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `matrix / scale` in `dtype`, and the scale. `bound` is that of `fp8_linear`."""
    scale = _scale(largest_magnitude(matrix) if bound is None else bound, dtype)
    return _cast(matrix, scale, dtype), scale


def _fake_casts(matrix: Tensor, scale: Tensor, dtype: torch.dtype, transpose: bool) -> list[Tensor]:
    shapes = [matrix.shape, matrix.T.shape] if transpose else [matrix.shape]
    return [matrix.new_empty(shape, dtype=dtype) for shape in shapes]


@custom_operator("fp8_casts", _fake_casts)
def _casts(matrix: Tensor, scale: Tensor, dtype: torch.dtype, transpose: bool) -> list[Tensor]:
    """Return the result of `_cast`, followed by its transpose if that is wanted, in one pass."""
    if devices.triton_unsupported_reason(matrix.device):
        cast = _cast(matrix, scale, dtype).contiguous()
        return [cast, cast.T.contiguous()] if transpose else [cast]
    from sparsetrain.kernels.layer.fp8_cast import fp8_cast

    with devices.device_guard(matrix.device):
        return fp8_cast(matrix, scale, dtype, transpose)


@custom_operator("fp8_transpose", lambda cast: cast.new_empty(cast.T.shape))
def _transpose(cast: Tensor) -> Tensor:
    if devices.triton_unsupported_reason(cast.device):
        return cast.T.clone(memory_format=torch.contiguous_format)
    from sparsetrain.kernels.layer.fp8_cast import fp8_transpose

    with devices.device_guard(cast.device):
        return fp8_transpose(cast)


def _cached_weights(weights: list[Tensor], transpose: bool) -> list[Tensor]:
    """Return the scale and `_casts` of `torch.cat(weights)`. `torch.compile` must not see this."""

    def quantize() -> list[Tensor]:
        stack = torch.cat(weights) if len(weights) > 1 else weights[0]
        bound = torch.linalg.vector_norm(stack.detach(), torch.inf).float()
        scale = _scale(bound, _VALUES)
        return [scale, *_casts(stack.detach(), scale, _VALUES, transpose)]

    return cast_cache.cached(weights[0], ("fp8", transpose), quantize)


def _quantize_weights(weights: list[Tensor], transposed: bool = False) -> tuple[Tensor, Tensor]:
    """Quantize `torch.cat(weights)`, or its transpose."""
    scale = _scale(largest_magnitude(*weights), _VALUES)
    # If backward transposed forward's stack, the compiler would save that, unsharded under ZeRO-3.
    parts = [weight.T for weight in weights] if transposed else weights
    stack = torch.cat(parts, int(transposed)) if len(parts) > 1 else parts[0]
    return _cast(stack, scale, _VALUES), scale


def quantize_input(x: Tensor, bound: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the matrix x in E4M3, and its scale. `bound` is that of `fp8_linear`."""
    return _quantize(x, _VALUES, bound)


def quantize_weight(weight: Tensor, is_forward: bool) -> tuple[Tensor, Tensor]:
    """Return a weight in E4M3, and its scale, by ops that `torch.compile` can fuse."""
    scale = _scale(largest_magnitude(weight), _VALUES)
    # If both passes cast it alike, the compiler would save forward's cast, unsharded under ZeRO-3.
    source = weight if is_forward else weight.flatten()
    return _cast(source, scale, _VALUES).view(weight.shape), scale


def cached_fp8_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `quantize_weight`'s results from the cache, which `torch.compile` must not see."""
    scale, cast = _cached_weights([weight], transpose=False)
    return cast, scale


def _gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, is_forward: bool
) -> Tensor:
    """Return a bᵀ. As in torchao, only forward sums in the tensor cores' lower precision."""
    return torch_internals.fp8_matmul(
        a.contiguous(), b.contiguous().T, a_scale, b_scale, dtype, fast_accumulation=is_forward
    )


def _fake_cached_gemm(
    a: Tensor, a_scale: Tensor, weights: list[Tensor], dtype: torch.dtype, is_forward: bool
) -> Tensor:
    columns = sum(weight.shape[0] for weight in weights) if is_forward else weights[0].shape[1]
    return a.new_empty(a.shape[0], columns, dtype=dtype)


@custom_operator("fp8_cached_gemm", _fake_cached_gemm)
def _cached_gemm(
    a: Tensor, a_scale: Tensor, weights: list[Tensor], dtype: torch.dtype, is_forward: bool
) -> Tensor:
    """Compute `_weight_gemm` from casts in the cache, which `torch.compile` must not see."""
    scale, cast, transposed = _cached_weights(weights, transpose=True)
    return _gemm(a, a_scale, cast if is_forward else transposed, scale, dtype, is_forward)


def _weight_gemm(
    a: Tensor, a_scale: Tensor, weights: list[Tensor], dtype: torch.dtype, is_forward: bool
) -> Tensor:
    """Return a cat(weights)ᵀ in forward, and a cat(weights) in backward."""
    if cast_cache.is_caching():
        return _cached_gemm(a, a_scale, weights, dtype, is_forward)
    cast, scale = _quantize_weights(weights, transposed=not is_forward)
    return _gemm(a, a_scale, cast, scale, dtype, is_forward)


class _Fp8LinearFunction(torch.autograd.Function):
    """y = x cat(weights)ᵀ. It saves x in FP8, and the weights themselves, which ZeRO-3 can free."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bound: Tensor | None, is_probed: bool, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        x_cast, x_scale = _quantize(x, _VALUES, bound)
        ctx.is_probed = is_probed
        ctx.save_for_backward(x_cast, x_scale, *weights)
        y = _weight_gemm(x_cast, x_scale, list(weights), x.dtype, is_forward=True)
        return y, torch.empty_like(x_scale)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_probe: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("An FP8 Linear layer")
        x_cast, x_scale, *weights = ctx.saved_tensors
        dy_scale = _scale(d_probe if ctx.is_probed else largest_magnitude(dy), _GRADIENTS)
        dy_cast, dy_transposed = _casts(dy, dy_scale, _GRADIENTS, True)
        dx = _weight_gemm(dy_cast, dy_scale, weights, dy.dtype, is_forward=False)
        d_stack = _gemm(
            dy_transposed, dy_scale, _transpose(x_cast), x_scale, weights[0].dtype, is_forward=False
        )
        return dx, None, None, *d_stack.split([len(weight) for weight in weights])


def _linear(
    x: Tensor, weights: list[Tensor], bias: Tensor | None, bound: Tensor | None, is_probed: bool
) -> tuple[Tensor, Tensor]:
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))
    tokens = len(rows)
    if padding := -tokens % FP8_MULTIPLE:  # The weights' gradient is a sum over the tokens.
        rows = F.pad(rows, (0, 0, 0, padding))
    y, probe = _Fp8LinearFunction.apply(rows, bound, is_probed, *weights)
    y = (y[:tokens] if padding else y).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype), probe


def fp8_linear(
    x: Tensor, weights: list[Tensor], bias: Tensor | None = None, bound: Tensor | None = None
) -> Tensor:
    """Compute `F.linear(x, torch.cat(weights), bias)` and its gradients with FP8 GEMMs.

    The result has the dtype that `F.linear` would give it, and each gradient that of its tensor.
    `bound` is an fp32 scalar that no magnitude in x exceeds. Without it, a pass over x finds one.
    """
    return _linear(x, weights, bias, bound, is_probed=False)[0]


def fp8_linear_with_probe(
    x: Tensor, weights: list[Tensor], bias: Tensor | None, bound: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `fp8_linear`'s result, and a probe, which saves backward a pass over its gradient.

    The probe is a scalar whose value means nothing. The op that reads the result must take the
    probe too, and return as the probe's gradient the largest magnitude in the result's gradient.
    """
    return _linear(x, weights, bias, bound, is_probed=True)
