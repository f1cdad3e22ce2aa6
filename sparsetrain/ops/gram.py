"""`gram`, which computes XᵀX in about half the work of a GEMM, since the result is symmetric.

A dense X takes one of three paths: PyTorch's whole GEMM (stock), only the tiles on and below the
diagonal (triangle), or that triangle with Strassen's method for its largest square. Activations in
TwELL have kernels of their own.

The private functions take x as [matrices, tokens, features] and `out` as a contiguous
[matrices, features, features]. They overwrite `out`, or add to it if `add` is set.
"""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsetrain.atlas.zones import choose_path, sparse_gram_wins
from sparsetrain.common import devices
from sparsetrain.common.arithmetic import round_up
from sparsetrain.common.errors import FallbackWarning, UserError, suggest
from sparsetrain.formats import TwELL
from sparsetrain.ops.dtypes import (
    accumulator_dtype,
    dtype_name,
    fp32_product_is_refused,
    is_plain_tensor,
)
from sparsetrain.ops.strassen.algorithm import GramBlock
from sparsetrain.ops.strassen.function import gram_levels, strassen
from sparsetrain.ops.symmetric_gemm import ELEMENTS_PER_COPY, split_tokens, symmetric_gemm

PATHS = ("auto", "stock", "triangle", "strassen")

_LOW_PRECISION = (torch.bfloat16, torch.float16)
# Without a kernel, the triangle is cut into about this many panels of rows.
_PANELS = 32
_MIN_PANEL_ROWS = 256
# Strassen takes this many tokens at a time, as its error grows with what an accumulator holds.
_STRASSEN_TOKENS = 2**16
# Strassen's block ends where the triangle's tiles do.
_SPLIT_ALIGNMENT = 256


def _has_kernels(x: Tensor) -> bool:
    """Return whether the kernels take x, and warn if only its GPU keeps them from it."""
    if x.dtype not in _LOW_PRECISION:
        return False
    reason = devices.triton_unsupported_reason(x.device)
    if reason and x.device.type != "cpu":
        warnings.warn(
            f"gram falls back to PyTorch's GEMMs: {reason}.", FallbackWarning, stacklevel=2
        )
    return not reason


def _panel_gram(x: Tensor, out: Tensor, add: bool) -> None:
    """Compute xᵀx with PyTorch's GEMMs, each for one panel of rows as far as the diagonal."""
    features = x.shape[2]
    panel_rows = max(features // _PANELS // 128 * 128, _MIN_PANEL_ROWS)

    # cuBLAS returns fp32 from low-precision operands. Elsewhere they are upcast, chunk by chunk.
    gemm_upcasts = x.dtype in _LOW_PRECISION and x.is_cuda
    chunks: Iterable[Tensor] = [x]
    if not gemm_upcasts and x.dtype != out.dtype:
        chunks = (chunk.to(out.dtype) for chunk in split_tokens(x))

    if not add:
        out.zero_()
    for chunk in chunks:
        for start in range(0, features, panel_rows):
            end = start + panel_rows
            left = chunk[:, :, start:end].mT
            right = chunk[:, :, :end]
            if gemm_upcasts:
                panel = torch.bmm(left, right, out_dtype=out.dtype)
            else:
                panel = torch.bmm(left, right)
            # Mirror the square on the diagonal too, so that the result is exactly symmetric.
            lower = panel[:, :, start:].tril()
            panel[:, :, start:] = lower + lower.tril(-1).mT
            out[:, start:end, :end] += panel
            out[:, :start, start:end] += panel[:, :, :start].mT


def _triangle_gram(x: Tensor, out: Tensor, add: bool, split: int = 0, below: bool = False) -> None:
    """Compute xᵀx from its lower triangle, with the kernel if there is one.

    With `split`, only the two blocks on the diagonal are computed, which meet at that feature.
    With `below` too, which needs the kernel, only the other two are.
    """
    if not _has_kernels(x):
        assert not below
        for block in [slice(split), slice(split, None)] if split else [slice(None)]:
            _panel_gram(x[:, :, block], out[:, block, block], add)
        return
    from sparsetrain.kernels.gram.gram_triangle import gram_triangle, is_tma_readable

    if is_tma_readable(x):
        gram_triangle(x, out, add, split=split, below=below)
        return
    # TMA needs rows that start on 16 bytes, so copy x into such rows.
    for index, chunk in enumerate(split_tokens(x)):
        matrices, tokens, features = chunk.shape
        aligned = chunk.new_empty(matrices, tokens, round_up(features, 8))[:, :, :features]
        gram_triangle(aligned.copy_(chunk), out, add or index > 0, split=split, below=below)


def rounded_gram(x: Tensor, beta: float = 0.0) -> Tensor:
    """Return the triangle's xᵀx + beta x in x's own dtype, for x [matrices, tokens, features].

    Unless `beta` is zero, x must be symmetric and contiguous. The kernel rounds as it stores, which
    saves writing the result in fp32 and reading it again.
    """
    if x.numel() and _has_kernels(x):
        from sparsetrain.kernels.gram.gram_triangle import gram_triangle, is_tma_readable

        if is_tma_readable(x):
            out = x.new_empty(len(x), x.shape[2], x.shape[2])
            with devices.device_guard(x.device):
                gram_triangle(x, out, add=False, beta=beta)
            return out
    product = gram(x, path="triangle")
    return (product.add_(x, alpha=beta) if beta else product).to(x.dtype)


def _diagonal_blocks(x: Tensor, out: Tensor, add: bool, split: int) -> Tensor:
    """Compute one matrix's two blocks on the diagonal, and return the norms of x's features."""
    diagonal = out[0].diagonal()
    before = diagonal.clone() if add else 0
    diagonal.zero_()
    try:
        _triangle_gram(x, out, add, split)
        return diagonal.double().sqrt()
    finally:
        diagonal += before


def _strassen_gram(x: Tensor, out: Tensor, add: bool) -> None:
    """Compute two triangles, and the block below them by Strassen's method."""
    features = x.shape[2]
    # One tile has no block below its diagonal, and a GPU without kernels has no Strassen backend.
    if features <= _SPLIT_ALIGNMENT or not (x.is_cpu or _has_kernels(x)):
        _triangle_gram(x, out, add)
        return
    split = round_up(features // 2, _SPLIT_ALIGNMENT)
    for matrix, result in zip(x, out, strict=True):
        for index, chunk in enumerate(matrix.split(_STRASSEN_TOKENS)):
            add_chunk = add or index > 0
            norms = _diagonal_blocks(chunk[None], result[None], add_chunk, split)
            block = GramBlock(result[:split, split:], add_chunk, (norms[split:], norms[:split]))
            a, b = chunk.T[split:], chunk.T[:split]
            if not strassen(a, b, result[split:, :split], gram_levels(a, b), block):
                _triangle_gram(chunk[None], result[None], add_chunk, split, below=True)


def _dense_gram(x: Tensor, out: Tensor, add: bool, path: str) -> None:
    """Compute xᵀx on the given path, or for "auto" on the one that the atlas chooses."""
    if path == "auto":
        matrices, tokens, features = x.shape
        layout = "tn" if x.stride(2) == 1 else "nt"
        path = choose_path("gram", x.device, dtype_name(x), layout, (features, tokens), matrices)
        if path == "stock" and fp32_product_is_refused(x.dtype):
            path = "triangle"
    if path == "stock":
        symmetric_gemm(x, out, add)
    elif path == "triangle":
        _triangle_gram(x, out, add)
    else:
        _strassen_gram(x, out, add)


def pack_twell(x: Tensor) -> TwELL:
    """Return `TwELL.from_dense(x)`, computed by a kernel if there is one."""
    if not x.numel() or not _has_kernels(x):
        return TwELL.from_dense(x)
    from sparsetrain.kernels.gram.gram_twell import twell_pack

    with devices.device_guard(x.device):
        return twell_pack(x.contiguous())


def _cpu_sparse_gram(h: TwELL, out: Tensor, add: bool) -> None:
    """Compute hᵀh into the matrix `out` on a CPU, with a sparse-dense matmul."""
    dense = h.to_dense().to(out.dtype)
    result = torch.sparse.mm(dense.T.to_sparse(), dense).tril_()
    result += result.tril(-1).T
    if add:
        out.add_(result)
    else:
        out.copy_(result)


def _twell_gram(h: TwELL, out: Tensor, add: bool, path: str) -> None:
    """Compute hᵀh from TwELL, by a sparse method where one applies and otherwise by unpacking."""
    # The kernels add atomically, so their last bits vary from call to call.
    use_kernels = (
        path == "auto"
        and not torch.are_deterministic_algorithms_enabled()
        and _has_kernels(h.values)
    )
    chunk_tokens = max(ELEMENTS_PER_COPY // h.width, 1)
    for start in range(0, len(h.counts), chunk_tokens):
        rows = slice(start, start + chunk_tokens)
        chunk = TwELL(
            values=h.values[rows].contiguous(),
            columns=h.columns[rows].contiguous(),
            counts=h.counts[rows].contiguous(),
            width=h.width,
        )
        add_chunk = add or start > 0
        if use_kernels:
            from sparsetrain.kernels.gram.gram_twell import gram_twell

            gram_twell(chunk, out[0], add_chunk)
        elif path == "auto" and chunk.counts.is_cpu and sparse_gram_wins(_density(chunk)):
            _cpu_sparse_gram(chunk, out[0], add_chunk)
        else:
            _dense_gram(chunk.to_dense()[None], out, add_chunk, path)


def _density(h: TwELL) -> float:
    """Return the share of non-zeros in h. On a GPU this would be a host sync."""
    return int(h.counts.sum()) / (len(h.counts) * h.width)


def _address_range(x: Tensor) -> tuple[int, int]:
    """Return the address of x's first byte, and the address that follows its last byte."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _may_overlap(x: Tensor, y: Tensor) -> bool:
    """Return whether the address ranges of two tensors on one device overlap."""
    if not x.numel() or not y.numel() or x.is_meta:
        return False
    x_start, x_end = _address_range(x)
    y_start, y_end = _address_range(y)
    return x_start < y_end and y_start < x_end


def _check_arguments(values: Tensor, shape: tuple[int, ...], out: Tensor | None, path: str) -> None:
    """Raise a `UserError` unless `path` and `out` suit an input and its result's `shape`."""
    if path not in PATHS:
        raise UserError(f"gram has no path {path!r}. {suggest(path, PATHS)}")
    if values.dtype not in (*_LOW_PRECISION, torch.float32, torch.float64):
        raise UserError(f"x is {values.dtype}; it must be float16, bfloat16, float32 or float64.")
    if path == "strassen" and values.dtype not in _LOW_PRECISION:
        raise UserError(f"gram's Strassen path takes float16 or bfloat16, not {values.dtype}.")
    if out is None:
        return
    dtype = accumulator_dtype(values.dtype)
    if out.shape != shape or out.dtype != dtype or out.device != values.device:
        raise UserError(
            f"out must be {shape} {dtype} on {values.device}, "
            f"not {tuple(out.shape)} {out.dtype} on {out.device}."
        )
    if _may_overlap(out, values):
        raise UserError("out shares its memory with x.")


@torch.compiler.disable
@torch.no_grad()
def gram(x: Tensor | TwELL, out: Tensor | None = None, *, path: str = "auto") -> Tensor:
    """Return xᵀx, exactly symmetric, in fp32 (fp64 for fp64). It is not differentiable.

    For x xᵀ, pass `x.mT`.

    Args:
        x: [..., tokens, features] with any strides, or activations in TwELL.
        out: [..., features, features]. If given, the result is added to it.
        path: `auto` follows the atlas. `stock`, `triangle` and `strassen` each force that path.
    """
    is_valid_x = isinstance(x, TwELL) or (is_plain_tensor(x) and x.dim() >= 2)
    if not is_valid_x or (out is not None and not is_plain_tensor(out)):
        raise UserError(
            "gram takes a tensor [..., tokens, features] or a TwELL, and a tensor as out. "
            "Neither tensor may be sparse, nested or a subclass."
        )
    if isinstance(x, TwELL):
        values = x.values
        shape: tuple[int, ...] = (x.width, x.width)
    else:
        values = x
        shape = (*x.shape[:-2], x.shape[-1], x.shape[-1])
    _check_arguments(values, shape, out, path)
    dtype = accumulator_dtype(values.dtype)
    if not values.numel():
        return values.new_zeros(shape, dtype=dtype) if out is None else out

    # A contiguous `out` is added to directly. Any other gets the finished result added at the end.
    if out is not None and out.is_contiguous():
        result = out
    else:
        result = values.new_empty(shape, dtype=dtype)
    in_place = result is out
    with devices.device_guard(values.device):
        if isinstance(x, TwELL):
            _twell_gram(x, result[None], add=in_place, path=path)
        else:
            matrices = x.reshape(-1, *x.shape[-2:])
            _dense_gram(matrices, result.view(-1, *shape[-2:]), add=in_place, path=path)
    if out is None:
        return result
    torch.autograd.graph.increment_version(out)  # autograd does not see a kernel's writes
    return out if in_place else out.add_(result)
