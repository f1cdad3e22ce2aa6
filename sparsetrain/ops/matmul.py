"""A product that takes Strassen's path inside a win zone, and is PyTorch's own everywhere else."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from sparsetrain.atlas.zones import LEVELS, choose, fell_through, too_small
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.compat import torch_internals
from sparsetrain.ops.dtypes import NAMES, compute_dtype, dtype_name, is_plain
from sparsetrain.ops.strassen.function import strassen

PATHS = ("auto", "stock", *LEVELS)
_MOST_REMEMBERED = 4096
_WIDENED = {torch.int8: torch.int32, torch.float8_e4m3fn: torch.bfloat16}


def _stock(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in _WIDENED:
        return torch.matmul(a, b)
    if b.dim() != 2 or b.dtype != a.dtype:
        raise UserError(
            f"An 8-bit product takes a matrix b of a's type, {a.dtype}, not {tuple(b.shape)} {b.dtype}."
        )
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if a.dtype == torch.int8:
        return torch_internals.int8_matmul(rows, b).view(*a.shape[:-1], b.shape[1])
    one = torch.ones((), dtype=torch.float32, device=a.device)
    product = torch_internals.fp8_matmul(
        rows.contiguous(), b.T.contiguous().T, one, one, out_dtype=torch.bfloat16
    )
    return product.view(*a.shape[:-1], b.shape[1])


def layout(a: Tensor, b: Tensor) -> str:
    return ("n" if a.stride(-1) == 1 else "t") + ("n" if b.stride(-1) == 1 else "t")


@torch.library.custom_op(
    "sparsetrain::strassen", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _strassen(a: Tensor, b: Tensor, levels: int) -> Tensor:
    out = a.new_empty(len(a), b.shape[1], dtype=_WIDENED.get(a.dtype, a.dtype))
    if out.numel() and len(b) and strassen(a, b.T, out, levels):
        return out
    del out  # memory may be what was lacking
    return _stock(a, b).contiguous()


@_strassen.register_fake
def _(a: Tensor, b: Tensor, levels: int) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=_WIDENED.get(a.dtype, a.dtype))


class _Product(torch.autograd.Function):
    """a b + bias. `levels` are those of the product and of a's and b's gradients, with 0 for PyTorch's own."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, levels: tuple[int, int, int]
    ) -> Tensor:
        ctx.save_for_backward(
            a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None
        )
        ctx.levels, ctx.b_by_rows = levels, b.stride(1) == 1
        if not levels[0]:
            return _stock(a, b) if bias is None else torch.addmm(bias, a, b)
        product = _strassen(a, b, levels[0])
        return product if bias is None else product + bias

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (_, of_a, of_b), needs = ctx.saved_tensors, ctx.levels, ctx.needs_input_grad
        da = _Product.apply(dy, b.T, None, (of_a, 0, 0)) if needs[0] else None
        db = None
        if needs[1]:  # laid out as b is, so that a Linear's weight gets a contiguous gradient
            operands = (a.T, dy) if ctx.b_by_rows else (dy.T, a)
            db = _Product.apply(*operands, None, (of_b, 0, 0))
            db = db if ctx.b_by_rows else db.T
        return da, db, dy.sum(0) if needs[2] else None, None


@torch.compiler.assume_constant_result
def _levels(
    device: torch.device, dtype: str, held: str, m: int, n: int, k: int, backward: bool
) -> tuple[int, int, int]:
    products = [(held, (m, n, k))]
    if backward and held[1] == "n":
        products += [("nt", (m, k, n)), ("tn" if held[0] == "n" else "nn", (k, n, m))]
    elif backward:
        products += [("nn", (m, k, n)), ("t" + held[0], (n, k, m))]
    found = [LEVELS.get(choose("matmul", device, dtype, *product), 0) for product in products]
    return found[0], found[1] if backward else 0, found[2] if backward else 0


def _situation(a: Tensor, b: Tensor) -> tuple[Any, ...]:
    """All that `auto` goes by, in a form that is quick to get."""
    wide = a.dtype == torch.float32 and torch_internals.fp32_matmul_precision()
    cast = torch_internals.is_any_autocast_enabled() and compute_dtype(a)
    backward = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
    return a.shape, b.shape, a.stride(-1), b.stride(-1), a.dtype, a.device, wide, cast, backward


def _fast(a: Tensor, b: Tensor, bias: Tensor | None, path: str) -> Tensor | None:
    """Return None if PyTorch's own product is to run."""
    if path == "stock":
        return None
    fits = is_plain(a) and is_plain(b) and b.dim() == 2 and a.dim() >= 2
    remembers = fits and path == "auto" and not torch.compiler.is_compiling()
    if remembers and (situation := _situation(a, b)) in fell_through:
        return None
    fits = fits and a.shape[-1] == b.shape[0] and a.device == b.device
    dtype = a.dtype if a.dtype in _WIDENED else compute_dtype(a)
    fits = fits and dtype in NAMES and (a.dtype == b.dtype or dtype == compute_dtype(b))
    if path == "auto":
        if not fits or torch_internals.in_functorch_transform():
            return None
        m, (k, n) = math.prod(a.shape[:-1]), b.shape
        if torch.compiler.is_compiling() and not all(has_static_value(size) for size in (m, n, k)):
            return None
        backward = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
        levels = _levels(a.device, dtype_name(a, dtype), layout(a, b), m, n, k, backward)
        if levels == (0, 0, 0):
            if remembers and len(fell_through) < _MOST_REMEMBERED:
                fell_through.add(situation)
            return None
    elif path not in LEVELS:
        raise UserError(f"matmul has no path {path!r}. {suggest(path, PATHS)}")
    elif not fits:
        raise UserError(
            "Strassen's path takes a [..., rows, depth] and b [depth, columns], dense, of one type and on one device, "
            f"not {tuple(a.shape)} {a.dtype} on {a.device} and {tuple(b.shape)} {b.dtype} on {b.device}."
        )
    else:
        levels = (LEVELS[path],) * 3
    product = _Product.apply(
        a.flatten(0, -2).to(dtype), b.to(dtype), None if bias is None else bias.to(dtype), levels
    )
    return product.unflatten(0, a.shape[:-1])


def matmul(a: Tensor, b: Tensor, *, path: str = "auto") -> Tensor:
    """Return `a @ b`: by Strassen's method where the atlas says that it wins, and else PyTorch's own, bit for bit.

    Differentiable, and follows autocast. int8 gives int32, and float8_e4m3fn gives bfloat16.
    `path` forces `stock`, `strassen` or `strassen2`, which has two levels.
    """
    if path == "auto" and too_small(a, b):
        return _stock(a, b)
    product = _fast(a, b, None, path)
    return _stock(a, b) if product is None else product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, path: str) -> Tensor:
    """`F.linear`, each of whose three products is chosen as `matmul` would."""
    if path == "auto" and (not is_plain(x) or not is_plain(weight) or too_small(x, weight)):
        return F.linear(x, weight, bias)
    product = _fast(x, weight.T, bias, path)
    return F.linear(x, weight, bias) if product is None else product
