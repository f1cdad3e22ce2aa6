"""`matmul`, which runs Strassen's method in the atlas's win zones, and PyTorch's GEMM elsewhere.

A GEMM's *layout* has a letter for each operand, as in BLAS: "n" if it is row-major, and "t" if it
is transposed. Its *levels* are those of Strassen's recursion, with 0 for PyTorch's GEMM.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from sparsetrain.atlas.zones import (
    STRASSEN_LEVELS,
    choose_path,
    stock_matmul_cases,
    too_small_for_strassen,
)
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.compat import torch_internals
from sparsetrain.ops.derivatives import in_transform
from sparsetrain.ops.dtypes import DTYPE_NAMES, compute_dtype, dtype_name, is_plain_tensor
from sparsetrain.ops.strassen.function import strassen

PATHS = ("auto", "stock", *STRASSEN_LEVELS)

_MAX_CACHED_DECISIONS = 4096
# The dtype of the result for each 8-bit dtype, which `torch.matmul` does not serve.
_8BIT_RESULT_DTYPES = {torch.int8: torch.int32, torch.float8_e4m3fn: torch.bfloat16}

_Levels = tuple[int, int, int]
"""The levels of three GEMMs: a b itself, the gradient of a, and the gradient of b."""


def _stock_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a b from PyTorch's own GEMM for that dtype."""
    if a.dtype not in _8BIT_RESULT_DTYPES:
        return torch.matmul(a, b)
    if b.dim() != 2 or b.dtype != a.dtype:
        raise UserError(
            f"An 8-bit matmul takes a matrix b of a's dtype, {a.dtype}, "
            f"not {tuple(b.shape)} {b.dtype}."
        )
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if a.dtype == torch.int8:
        result = torch_internals.int8_matmul(rows, b)
    else:
        # The fp8 GEMM takes a row-major a, a column-major b, and a scale for each.
        one = torch.ones((), dtype=torch.float32, device=a.device)
        result = torch_internals.fp8_matmul(
            rows.contiguous(), b.T.contiguous().T, one, one, out_dtype=torch.bfloat16
        )
    return result.view(*a.shape[:-1], b.shape[1])


def _empty_result(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=_8BIT_RESULT_DTYPES.get(a.dtype, a.dtype))


@torch.library.custom_op(
    "sparsetrain::strassen", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _strassen_matmul(a: Tensor, b: Tensor, levels: int) -> Tensor:
    """Return a b for two matrices by Strassen's method, or by PyTorch's GEMM if that cannot run."""
    out = _empty_result(a, b)
    is_empty = not out.numel() or not len(b)
    if not is_empty and strassen(a, b.T, out, levels):
        return out
    del out  # Strassen may have failed for lack of memory
    return _stock_matmul(a, b).contiguous()


@_strassen_matmul.register_fake
def _(a: Tensor, b: Tensor, levels: int) -> Tensor:
    return _empty_result(a, b)


class _MatmulFunction(torch.autograd.Function):
    """a b + bias, with its own `_Levels` for each GEMM of the forward and backward pass."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, levels: _Levels) -> Tensor:
        # Each operand is needed only for the other one's gradient.
        ctx.save_for_backward(
            a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None
        )
        ctx.levels = levels
        ctx.b_is_row_major = b.stride(1) == 1
        if levels[0] == 0:
            return _stock_matmul(a, b) if bias is None else torch.addmm(bias, a, b)
        result = _strassen_matmul(a, b, levels[0])
        return result if bias is None else result + bias

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        _, da_levels, db_levels = ctx.levels
        da = db = d_bias = None
        if ctx.needs_input_grad[0]:
            da = _MatmulFunction.apply(dy, b.T, None, (da_levels, 0, 0))
        if ctx.needs_input_grad[1]:
            # db is laid out as b is, so that a Linear's weight gets a contiguous gradient.
            if ctx.b_is_row_major:
                db = _MatmulFunction.apply(a.T, dy, None, (db_levels, 0, 0))
            else:
                db = _MatmulFunction.apply(dy.T, a, None, (db_levels, 0, 0)).T
        if ctx.needs_input_grad[2]:
            d_bias = dy.sum(0)
        return da, db, d_bias, None


def _layout(a: Tensor, b: Tensor) -> str:
    return ("n" if a.stride(-1) == 1 else "t") + ("n" if b.stride(-1) == 1 else "t")


def _needs_grad(a: Tensor, b: Tensor) -> bool:
    return (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()


@torch.compiler.assume_constant_result
def _levels_from_atlas(
    device: torch.device, dtype: str, layout: str, m: int, n: int, k: int, needs_grad: bool
) -> _Levels:
    """Return the levels that the atlas chooses for [m, k] × [k, n], and for its gradients."""

    def choose_levels(layout: str, shape: tuple[int, int, int]) -> int:
        return STRASSEN_LEVELS.get(choose_path("matmul", device, dtype, layout, shape), 0)

    forward_levels = choose_levels(layout, (m, n, k))
    if not needs_grad:
        return forward_levels, 0, 0
    # These are the GEMMs of `_MatmulFunction.backward`, for a row-major dy.
    a_layout = layout[0]
    b_layout = layout[1]
    if b_layout == "n":
        da_levels = choose_levels("nt", (m, k, n))
        db_levels = choose_levels("tn" if a_layout == "n" else "nn", (k, n, m))
    else:
        da_levels = choose_levels("nn", (m, k, n))
        db_levels = choose_levels("t" + a_layout, (n, k, m))
    return forward_levels, da_levels, db_levels


def _decision_key(a: Tensor, b: Tensor) -> tuple[Any, ...]:
    """Return everything that the `auto` path depends on, in a form that is quick to compute."""
    fp32_precision = torch_internals.fp32_matmul_precision() if a.dtype == torch.float32 else None
    autocast_dtype = compute_dtype(a) if torch_internals.is_any_autocast_enabled() else None
    return (
        a.shape,
        b.shape,
        a.stride(-1),
        b.stride(-1),
        a.dtype,
        a.device,
        fp32_precision,
        autocast_dtype,
        _needs_grad(a, b),
    )


def _are_plain_matrices(a: Tensor, b: Tensor) -> bool:
    """Return whether a is a plain tensor [..., M, K], and b a plain matrix."""
    return is_plain_tensor(a) and is_plain_tensor(b) and b.dim() == 2 and a.dim() >= 2


def _gemm_dtype(a: Tensor) -> torch.dtype:
    """Return the dtype in which a is multiplied. Autocast does not apply to 8-bit dtypes."""
    return a.dtype if a.dtype in _8BIT_RESULT_DTYPES else compute_dtype(a)


def _operands_match(a: Tensor, b: Tensor) -> bool:
    """Return whether two plain matrices share K, a device, and a dtype that Strassen takes."""
    if a.shape[-1] != b.shape[0] or a.device != b.device:
        return False
    dtype = _gemm_dtype(a)
    return dtype in DTYPE_NAMES and (a.dtype == b.dtype or dtype == compute_dtype(b))


def _auto_levels(a: Tensor, b: Tensor) -> _Levels | None:
    """Return the atlas's levels for a b, or None if all its GEMMs are PyTorch's."""
    if not _are_plain_matrices(a, b):
        return None
    # In eager mode, calls outside every win zone are remembered, to save host time.
    is_compiling = torch.compiler.is_compiling()
    key = None if is_compiling else _decision_key(a, b)
    if key is not None and key in stock_matmul_cases:
        return None
    if not _operands_match(a, b) or in_transform():
        return None
    m = math.prod(a.shape[:-1])
    k, n = b.shape
    if is_compiling and not all(has_static_value(size) for size in (m, n, k)):
        return None

    precision = dtype_name(a, _gemm_dtype(a))
    levels = _levels_from_atlas(a.device, precision, _layout(a, b), m, n, k, _needs_grad(a, b))
    if any(levels):
        return levels
    if key is not None and len(stock_matmul_cases) < _MAX_CACHED_DECISIONS:
        stock_matmul_cases.add(key)
    return None


def _choose_levels(a: Tensor, b: Tensor, path: str) -> _Levels | None:
    """Return the levels for a b on `path`, or None if all its GEMMs are PyTorch's."""
    if path == "auto":
        return _auto_levels(a, b)
    if path == "stock":
        return None
    if path not in STRASSEN_LEVELS:
        raise UserError(f"matmul has no path {path!r}. {suggest(path, PATHS)}")
    if not (_are_plain_matrices(a, b) and _operands_match(a, b)):
        raise UserError(
            "Strassen's path takes a [..., M, K] and b [K, N], dense, of one dtype and on one "
            f"device, not {tuple(a.shape)} {a.dtype} on {a.device} "
            f"and {tuple(b.shape)} {b.dtype} on {b.device}."
        )
    return (STRASSEN_LEVELS[path],) * 3


def _matmul_with_levels(a: Tensor, b: Tensor, bias: Tensor | None, levels: _Levels) -> Tensor:
    """Return a b + bias through `_MatmulFunction`, with the casts that autocast would make."""
    dtype = _gemm_dtype(a)
    result = _MatmulFunction.apply(
        a.flatten(0, -2).to(dtype), b.to(dtype), None if bias is None else bias.to(dtype), levels
    )
    return result.unflatten(0, a.shape[:-1])


def matmul(a: Tensor, b: Tensor, *, path: str = "auto") -> Tensor:
    """Return `a @ b`, by Strassen's method where the atlas says that it wins.

    Everywhere else the result is PyTorch's own, bit for bit. It is differentiable, and follows
    autocast. int8 gives int32, and float8_e4m3fn gives bfloat16.

    Args:
        a: The left operand. Strassen's path takes [..., M, K].
        b: The right operand. Strassen's path takes [K, N].
        path: `auto` follows the atlas. `stock`, `strassen` and `strassen2`, which has two levels,
            each force that path.
    """
    if path == "auto" and too_small_for_strassen(a, b):
        return _stock_matmul(a, b)
    levels = _choose_levels(a, b, path)
    if levels is None:
        return _stock_matmul(a, b)
    return _matmul_with_levels(a, b, None, levels)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, path: str) -> Tensor:
    """Compute `F.linear`, choosing each of its three GEMMs as `matmul` would on `path`."""
    if path == "auto" and (
        not is_plain_tensor(x) or not is_plain_tensor(weight) or too_small_for_strassen(x, weight)
    ):
        return F.linear(x, weight, bias)
    transposed = weight.T
    levels = _choose_levels(x, transposed, path)
    if levels is None:
        return F.linear(x, weight, bias)
    return _matmul_with_levels(x, transposed, bias, levels)
