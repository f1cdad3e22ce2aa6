"""Inverse fourth roots of Shampoo's factors, by a batched Newton iteration with a retry in fp64.

Throughout, `factors` is a stack [blocks, n, n] of symmetric positive semidefinite matrices, and the
root of a factor F is (F / ‖F‖ + damping I)^(−1/4), with the Frobenius norm.
"""

import functools

import torch
from torch import Tensor

from sparsetrain.common.matmul_precision import use_matmul_precision

# No Newton step maps the largest eigenvalues much below this value, where rounding would blur them.
_EIGENVALUE_FLOOR = 0.03
# A root has converged if no element of root⁴ × factor is further than this from the identity.
_TOLERANCE = 1e-3


def refresh_roots(factors: Tensor, roots: Tensor, damping: float) -> tuple[int, int]:
    """Overwrite `roots` with the roots of `factors`. This is a host sync.

    A factor that has seen only zero gradients has no root. It keeps its last one, uncounted.

    Returns:
        How many roots were retried in fp64, and how many of those failed again and stay unchanged.
    """
    limits = torch.finfo(factors.dtype)
    is_zero = factors.diagonal(dim1=1, dim2=2).amax(1) < limits.tiny / limits.eps
    new_roots, converged = newton_roots(factors, damping)
    torch.where((converged & ~is_zero)[:, None, None], new_roots, roots, out=roots)

    to_retry = (~converged & ~is_zero).nonzero().flatten().tolist()
    failures = 0
    for index in to_retry:
        try:
            root = eigh_roots(factors[index, None].double(), damping)[0].to(roots.dtype)
        except torch.linalg.LinAlgError:
            root = None
        if root is not None and root.isfinite().all():
            roots[index] = root
        else:
            failures += 1
    return len(to_retry), failures


def newton_roots(factors: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Return the roots [blocks, n, n] from a coupled Newton iteration, and whether each converged.

    The number of steps depends on `damping` alone, so a root does not depend on the other factors
    in its batch.
    """
    # The residual always equals root⁴ times the damped factor, and the iteration drives it to the
    # identity. Its eigenvalues start between damping / (1 + damping) and 1.
    residual = _normalize(factors)
    residual.diagonal(dim1=1, dim2=2).add_(damping)
    residual /= 1 + damping

    # Half the damping is left for the negative eigenvalues that rounding gives a singular factor.
    lowest_eigenvalue = damping / (1 + damping) / 2
    roots = None
    with use_matmul_precision("ieee"):
        for a, b in _newton_coefficients(lowest_eigenvalue, torch.finfo(factors.dtype).eps):
            # With step = a I − b residual: root ← root step, and residual ← step⁴ residual.
            step = residual * -b
            step.diagonal(dim1=1, dim2=2).add_(a)
            roots = step * (1 + damping) ** -0.25 if roots is None else roots @ step
            step = step @ step
            residual = step @ step @ residual
    assert roots is not None

    residual.diagonal(dim1=1, dim2=2).sub_(1)
    return roots, residual.abs_().amax((1, 2)) < _TOLERANCE


def eigh_roots(factors: Tensor, damping: float) -> Tensor:
    """Return the roots from eigendecompositions, with negative eigenvalues taken as zero."""
    values, vectors = torch.linalg.eigh(_normalize(factors))
    return (vectors * (values.clamp(min=0) + damping)[:, None] ** -0.25) @ vectors.mT


@functools.cache
def _newton_coefficients(lowest: float, accuracy: float) -> list[tuple[float, float]]:
    """Return the (a, b) of the steps x ← x (a − b x)⁴ that take every x in [lowest, 1] to 1.

    Newton's own coefficients (5/4, 1/4) multiply a small x by 2.4 in a step. These multiply it by
    7: they map both ends of the interval to the same value, with a peak of 1 between them. One
    plain Newton step at the end squares the remaining error, which brings it down to `accuracy`.
    """
    coefficients = []
    while 1 - lowest > accuracy**0.5:
        low_end = max(lowest, _EIGENVALUE_FLOOR)
        # The map vanishes at x = a / b, and peaks at a fifth of that.
        a_over_b = (1 - low_end**1.25) / (1 - low_end**0.25)
        b = (a_over_b / 5 * (0.8 * a_over_b) ** 4) ** -0.25
        coefficients.append((b * a_over_b, b))
        lowest *= (b * (a_over_b - lowest)) ** 4
    return [*coefficients, (1.25, 0.25)]


def _normalize(factors: Tensor) -> Tensor:
    """Return a copy in which each factor has a Frobenius norm of 1."""
    # Dividing by the largest element first keeps the squares in the norm from overflowing.
    factors = factors / factors.diagonal(dim1=1, dim2=2).amax(1)[:, None, None]
    return factors.div_(torch.linalg.vector_norm(factors, dim=(1, 2), keepdim=True))
