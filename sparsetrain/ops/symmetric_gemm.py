"""xᵀx by PyTorch's whole GEMM, exactly symmetric, at as near to that GEMM's cost as possible.

cuBLAS does not promise to add up the entries (i, j) and (j, i) in the same order, so the result is
made symmetric in a pass of its own. On a small input that pass is a large share of the time. But
the order depends only on the sizes, the layout and the dtype. So once a small case has come up a
few times, it is tried on random numbers, and if the pass changes no bit there, it is left out.

Here x is [matrices, tokens, features], and `out` is a contiguous [matrices, features, features].
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsetrain.atlas.zones import MAX_STOCK_GRAM_RESULT
from sparsetrain.ops.dtypes import bmm_into, dtype_name

# A case is tried at this call, so that sizes which never repeat do not pay for a trial.
_TRIAL_CALL = 3
# A trial allocates copies of x and of the result, so both are limited in size.
_MAX_TRIAL_INPUT = 2**26
# cuBLAS chooses its kernel by the alignment of each address, up to so many bytes.
_ALIGNMENT = 256

ELEMENTS_PER_COPY = 2**28
"""An input that has to be copied, upcast or unpacked is processed this many elements at a time."""


@dataclass
class _GemmCase:
    """What is known about the GEMM of one size, layout and dtype."""

    calls: int = 0
    is_symmetric: Tensor | None = None
    """A bool in the host's memory. It is false until the GPU has finished a successful trial."""


@functools.lru_cache(maxsize=1024)
def _case(*key: object) -> _GemmCase:
    return _GemmCase()


def split_tokens(x: Tensor) -> tuple[Tensor, ...]:
    """Split x along its tokens into chunks that are small enough to copy."""
    elements_per_token = x[:, 0].numel()
    return x.split(max(ELEMENTS_PER_COPY // elements_per_token, 1), dim=1)


def _gemm(x: Tensor, out: Tensor, add: bool) -> Tensor:
    """Write xᵀx to `out`, or add it, with no regard for symmetry."""
    if x.is_cuda or x.dtype == out.dtype:
        return bmm_into(x.mT, x, out, add)
    for index, chunk in enumerate(split_tokens(x)):
        _gemm(chunk.to(out.dtype), out, add or index > 0)
    return out


def _gemm_and_pass(x: Tensor, out: Tensor, add: bool) -> Tensor:
    """Write xᵀx to `out`, or add it, with the larger of (i, j) and (j, i) in both places."""
    product = _gemm(x, torch.empty_like(out), add=False)
    if add:
        return out.add_(torch.maximum(product, product.mT))
    return torch.maximum(product, product.mT, out=out)


def _run_trial(x: Tensor, out: Tensor, add: bool) -> Tensor:
    """Return a bool that turns true if the pass changes nothing. The host does not wait for it."""
    generator = torch.Generator(x.device).manual_seed(0)
    sample = torch.empty_like(x).normal_(generator=generator)
    before = torch.empty_like(out).normal_(generator=generator)
    without_pass = _gemm(sample, before.clone(), add)
    is_equal = (without_pass == _gemm_and_pass(sample, before, add)).all()
    result = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=x.is_cuda)
    return result.copy_(is_equal, non_blocking=True)


def _has_trials(x: Tensor) -> bool:
    """Return whether a trial can start now. A CPU's order of sums may vary with its threads."""
    return x.is_cuda and not torch.cuda.is_current_stream_capturing()


def _is_known_symmetric(x: Tensor, out: Tensor, add: bool) -> bool:
    """Return whether a trial has shown that this call needs no pass, and start one if it is due."""
    is_small = x.numel() <= _MAX_TRIAL_INPUT and out.numel() <= MAX_STOCK_GRAM_RESULT
    is_like_a_copy = (
        (x.is_contiguous() or x.mT.is_contiguous())
        and x.data_ptr() % _ALIGNMENT == 0
        and out.data_ptr() % _ALIGNMENT == 0
    )
    if not is_small or not is_like_a_copy:
        return False
    library = torch.backends.cuda.preferred_blas_library()
    case = _case(x.shape, x.stride(), dtype_name(x), x.device, library, add)
    case.calls += 1
    if case.is_symmetric is None and case.calls >= _TRIAL_CALL and _has_trials(x):
        case.is_symmetric = _run_trial(x, out, add)
    return bool(case.is_symmetric)


def symmetric_gemm(x: Tensor, out: Tensor, add: bool) -> None:
    """Write an exactly symmetric xᵀx to `out`, or add it."""
    if _is_known_symmetric(x, out, add):
        _gemm(x, out, add)
    else:
        _gemm_and_pass(x, out, add)
