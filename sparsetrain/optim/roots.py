"""Inverse fourth roots of Shampoo's factors: a batched Newton iteration, and a retry in fp64."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

_CUSHION = (
    0.03  # no step sends the largest eigenvalues much below this, where rounding would blur them
)
_TOLERANCE = 1e-3  # on the entries of what the iteration drives to the identity


@contextlib.contextmanager
def multiplying_in(precision: str) -> Iterator[None]:
    """Have a GPU multiply fp32 matrices in `ieee` or in `tf32`, whatever the process has chosen."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if (before == "tf32") == (precision == "tf32"):
        yield
        return
    matmul.fp32_precision = precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


@functools.cache
def _schedule(lowest: float, accuracy: float) -> list[tuple[float, float]]:
    """The (a, b) for which steps x ← x (a − b x)⁴ take all of [lowest, 1] to 1.

    Newton's own (5/4, 1/4) lifts small values 2.4 times a step. Sending both ends of the interval to the
    same value, with a peak of 1 between them, lifts them 7 times.
    """
    steps = []
    while 1 - lowest > accuracy**0.5:
        end = max(lowest, _CUSHION)
        zero = (1 - end**1.25) / (1 - end**0.25)
        b = (zero / 5 * (0.8 * zero) ** 4) ** -0.25
        steps.append((b * zero, b))
        lowest *= (b * (zero - lowest)) ** 4
    return [*steps, (1.25, 0.25)]


def _normalized(factors: Tensor) -> Tensor:
    """With a Frobenius norm of 1. The first division keeps the squares in range."""
    factors = factors / factors.diagonal(dim1=1, dim2=2).amax(1)[:, None, None]
    return factors.div_(torch.linalg.vector_norm(factors, dim=(1, 2), keepdim=True))


def newton_roots(factors: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Return (F / ‖F‖ + damping I)^(−1/4) for each F of a batch, and whether each converged.

    The number of steps follows from `damping` alone, so a root does not depend on the rest of its batch.
    """
    rest = _normalized(factors)  # stays root⁴ times the damped factor
    rest.diagonal(dim1=1, dim2=2).add_(damping)
    rest /= 1 + damping
    roots = None
    with multiplying_in("ieee"):
        # Half the damping is left for the negative eigenvalues that rounding gives a singular factor.
        for a, b in _schedule(damping / (1 + damping) / 2, torch.finfo(factors.dtype).eps):
            step = rest * -b
            step.diagonal(dim1=1, dim2=2).add_(a)
            roots = step * (1 + damping) ** -0.25 if roots is None else roots @ step
            step = step @ step
            rest = step @ step @ rest
    assert roots is not None
    rest.diagonal(dim1=1, dim2=2).sub_(1)
    return roots, rest.abs_().amax((1, 2)) < _TOLERANCE


def eigh_roots(factors: Tensor, damping: float) -> Tensor:
    """The same roots from eigendecompositions, with negative eigenvalues taken as zero."""
    values, vectors = torch.linalg.eigh(_normalized(factors))
    return (vectors * (values.clamp(min=0) + damping)[:, None] ** -0.25) @ vectors.mT


def refresh_roots(factors: Tensor, roots: Tensor, damping: float) -> tuple[int, int]:
    """Overwrite `roots`. Returns how many needed fp64, and how many failed there too, and so stay as they were.

    A factor that has seen only zeros has no root. It keeps the last one, and does not count.
    """
    kind = torch.finfo(factors.dtype)
    empty = factors.diagonal(dim1=1, dim2=2).amax(1) < kind.tiny / kind.eps
    fresh, converged = newton_roots(factors, damping)
    torch.where((converged & ~empty)[:, None, None], fresh, roots, out=roots)
    retried, failures = (~converged & ~empty).nonzero().flatten().tolist(), 0
    for index in retried:
        try:
            root = eigh_roots(factors[index, None].double(), damping)[0].to(roots.dtype)
        except torch.linalg.LinAlgError:
            root = None
        if root is not None and root.isfinite().all():
            roots[index] = root
        else:
            failures += 1
    return len(retried), failures
