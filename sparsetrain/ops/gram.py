"""XᵀX for half the work of a product."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from sparsetrain.atlas.zones import choose, sparse_gram_wins
from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning, UserError, suggest
from sparsetrain.formats import TwELL
from sparsetrain.ops.dtypes import accumulator_dtype, dtype_name, is_plain
from sparsetrain.ops.strassen.function import strassen

PATHS = ("auto", "stock", "triangle", "strassen")
_NARROW = (torch.bfloat16, torch.float16)
_COPIED_AT_ONCE = 2**28  # numbers
_PANELS, _NARROWEST_PANEL = 32, 256
_STRASSEN_TOKENS = 2**16  # at a time: its error grows with what a tensor core's accumulator holds


def _slabs(x: Tensor) -> Iterator[Tensor]:
    """Runs of tokens that are small enough to copy."""
    return iter(x.split(max(_COPIED_AT_ONCE // x[:, 0].numel(), 1), 1))


def _by_panels(x: Tensor, out: Tensor, add: bool, triangle: bool) -> None:
    """With PyTorch's own products, each of a band of rows up to the diagonal."""
    size = x.shape[2]
    width = max(size // _PANELS // 128 * 128, _NARROWEST_PANEL) if triangle else size
    widens = x.dtype in _NARROW and x.is_cuda  # cuBLAS can return fp32 by itself
    if not add:
        out.zero_()
    for slab in (
        [x] if widens or x.dtype == out.dtype else (slab.to(out.dtype) for slab in _slabs(x))
    ):
        for start in range(0, size, width):
            end = start + width
            operands = slab[:, :, start:end].mT, slab[:, :, :end]
            panel = torch.bmm(*operands, out_dtype=out.dtype) if widens else torch.bmm(*operands)
            corner = panel[:, :, start:].tril()
            panel[:, :, start:] = corner + corner.tril(-1).mT
            out[:, start:end, :end] += panel
            out[:, :start, start:end] += panel[:, :, :start].mT


def _has_kernels(x: Tensor) -> bool:
    obstacle = devices.triton_unsupported_reason(x.device)
    if obstacle and x.dtype in _NARROW and x.device.type != "cpu":
        warnings.warn(
            f"gram runs on PyTorch's own products: {obstacle}.", FallbackWarning, stacklevel=2
        )
    return not obstacle and x.dtype in _NARROW


def _triangle(x: Tensor, out: Tensor, add: bool) -> None:
    if not _has_kernels(x):
        return _by_panels(x, out, add, triangle=True)
    from sparsetrain.kernels.gram.gram_triangle import gram_triangle, readable

    if readable(x):
        return gram_triangle(x, out, add)
    for index, slab in enumerate(_slabs(x)):
        aligned = slab.new_empty(*slab.shape[:2], x.shape[2] + -x.shape[2] % 8)[:, :, : x.shape[2]]
        gram_triangle(aligned.copy_(slab), out, add or index > 0)


def _dense(x: Tensor, out: Tensor, add: bool, path: str) -> None:
    if path == "auto":
        path = choose(
            "gram",
            x.device,
            dtype_name(x),
            "tn" if x.stride(2) == 1 else "nt",
            (x.shape[2], x.shape[1]),
        )
    if path == "stock":
        _by_panels(x, out, add, triangle=False)
    elif path == "triangle":
        _triangle(x, out, add)
    else:
        for matrix, result in zip(x, out, strict=True):
            for index, slab in enumerate(matrix.split(_STRASSEN_TOKENS)):
                scales = strassen(slab.T, None, result, 1, add or index > 0)
                rest = slab if scales is None else slab[scales.left_out]
                if len(rest):
                    _triangle(rest[None], result[None], add or index > 0 or scales is not None)


def packed(x: Tensor) -> TwELL:
    """`TwELL.from_dense`, by a kernel where there is one."""
    if not x.numel() or not _has_kernels(x):
        return TwELL.from_dense(x)
    from sparsetrain.kernels.ffn.twell_pack import twell_pack

    with devices.device_guard(x.device):
        return twell_pack(x.contiguous())


def _by_entries(h: TwELL, out: Tensor, add: bool) -> None:
    """On a CPU: each non-zero adds a multiple of its token's row."""
    dense = h.to_dense().to(out.dtype)
    lower = torch.sparse.mm(dense.T.to_sparse(), dense).tril_()
    lower += lower.tril(-1).T
    out.add_(lower) if add else out.copy_(lower)


def _sparse(h: TwELL, out: Tensor, add: bool, path: str) -> None:
    kernels = (
        path == "auto"
        and not torch.are_deterministic_algorithms_enabled()
        and _has_kernels(h.values)
    )
    tokens = max(_COPIED_AT_ONCE // h.width, 1)
    for start in range(0, len(h.counts), tokens):
        values, columns, counts = (
            t[start : start + tokens].contiguous() for t in (h.values, h.columns, h.counts)
        )
        part = TwELL(values, columns, counts, h.width)
        if kernels:
            from sparsetrain.kernels.gram.gram_twell import gram_twell

            gram_twell(part, out[0], add or start > 0)
        elif (
            path == "auto"
            and counts.is_cpu
            and sparse_gram_wins(int(counts.sum()) / (len(counts) * h.width))
        ):
            _by_entries(part, out[0], add or start > 0)
        else:
            _dense(part.to_dense()[None], out, add or start > 0, path)


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _check(values: Tensor, shape: tuple[int, ...], out: Tensor | None, path: str) -> None:
    if path not in PATHS:
        raise UserError(f"gram has no path {path!r}. {suggest(path, PATHS)}")
    if values.dtype not in (*_NARROW, torch.float32, torch.float64):
        raise UserError(f"x is {values.dtype}; it must be float16, bfloat16, float32 or float64.")
    if path == "strassen" and values.dtype not in _NARROW:
        raise UserError(f"gram's Strassen path takes float16 or bfloat16, not {values.dtype}.")
    if out is None:
        return
    wanted = shape, accumulator_dtype(values.dtype), values.device
    if (out.shape, out.dtype, out.device) != wanted:
        raise UserError(
            "out must be {} {} on {}, not {} {} on {}.".format(
                *wanted, tuple(out.shape), out.dtype, out.device
            )
        )
    (first, end), (its_first, its_end) = _span(out), _span(values)
    if out.numel() and values.numel() and not out.is_meta and first < its_end and its_first < end:
        raise UserError("out shares its memory with x.")


@torch.compiler.disable
@torch.no_grad()
def gram(x: Tensor | TwELL, out: Tensor | None = None, *, path: str = "auto") -> Tensor:
    """Return xᵀx, exactly symmetric, in fp32 (fp64 for fp64). For x xᵀ, pass `x.mT`. Not differentiable.

    Args:
        x: [..., tokens, features] with any strides, or activations in TwELL.
        out: [..., features, features]. If given, the result is added to it.
        path: `auto` follows the atlas. `stock`, `triangle` and `strassen` force one.
    """
    if not (isinstance(x, TwELL) or (is_plain(x) and x.dim() >= 2)) or not (
        out is None or is_plain(out)
    ):
        raise UserError(
            "gram takes a tensor [..., tokens, features] or a TwELL, and a tensor as out. Both are plain."
        )
    values = x.values if isinstance(x, TwELL) else x
    shape = (
        (x.width, x.width) if isinstance(x, TwELL) else (*x.shape[:-2], x.shape[-1], x.shape[-1])
    )
    _check(values, shape, out, path)
    if not values.numel():
        return (
            values.new_zeros(shape, dtype=accumulator_dtype(values.dtype)) if out is None else out
        )
    in_place = out is not None and out.is_contiguous()
    result = (
        out
        if out is not None and in_place
        else values.new_empty(shape, dtype=accumulator_dtype(values.dtype))
    )
    with devices.device_guard(values.device):
        if isinstance(x, TwELL):
            _sparse(x, result[None], in_place, path)
        else:
            _dense(x.reshape(-1, *x.shape[-2:]), result.view(-1, *shape[-2:]), in_place, path)
    if out is None:
        return result
    torch.autograd.graph.increment_version(out)
    return out if in_place else out.add_(result)
