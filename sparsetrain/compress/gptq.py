"""GPTQ, in the form that needs one Cholesky factor and no inverse.

With H = L Lᵀ and E = W − Ŵ, the layer's error is ‖E L‖². Column k of E L holds only columns k and later of E. So,
going from the last column to the first, each is rounded after the errors of those before it are fed back:

    Ŵₖ = round(Wₖ + Σⱼ₍ⱼ>ₖ₎ Eⱼ Lⱼₖ / Lₖₖ)

These are the same weights that GPTQ's updates through H⁻¹ give (Chee et al., arXiv 2307.13304).
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.compress.grid import Grid, Scheme

BLOCK = 128
_SMALLEST_PIVOT = 1e-6  # of its diagonal entry. Below it, a factor is mostly rounding noise
_FIRST_RAISED, _MOST_DAMPING = 1e-4, 1.0


class Factor(NamedTuple):
    order: Tensor
    """The inputs, from the one rounded last to the one rounded first."""
    feedback: Tensor
    """[inputs, inputs] in that order: at [k, j], how much of column j's error goes to column k. Upper triangular."""
    pivots: Tensor
    """In that order: Lₖₖ, of the damped Hessian over its mean diagonal. What a unit of error in column k costs."""
    damping: float


class Columns(NamedTuple):
    """Weights in the factor's order, with one input to a row."""

    weights: Tensor
    targets: Tensor
    """The weights plus the feedback so far. Once a column is rounded, its error."""
    codes: Tensor
    scales: Tensor
    """[groups, outputs], fp32, as `zeros` is."""
    zeros: Tensor
    groups: Tensor
    """[inputs]: each one's group."""
    feedback: Tensor


def _dampings(first: float) -> Iterator[float]:
    yield first
    while first < _MOST_DAMPING:
        yield (first := min(max(10 * first, _FIRST_RAISED), _MOST_DAMPING))


def factorize(hessian: Tensor, damping: float, act_order: bool) -> Factor | None:
    """Raise the damping tenfold until it works. Returns None if none does.

    An input that was always zero is tied to no other, so its weights are simply rounded.
    """
    diagonal = hessian.diagonal()
    order = (
        diagonal.argsort(descending=True, stable=True) if act_order else torch.arange(len(hessian))
    )
    order = order.flip(0).to(hessian.device)
    ordered, mean = hessian.index_select(0, order).index_select(1, order), diagonal.double().mean()
    if not 0 < mean < torch.inf:
        return None
    ordered /= mean
    plain = torch.where(ordered.diagonal() == 0, 1.0, ordered.diagonal())
    for tried in _dampings(damping):
        ordered.diagonal().copy_(plain + tried)
        lower, failed = torch.linalg.cholesky_ex(ordered)
        pivots = lower.diagonal().clone()
        if not failed and (pivots.square() > _SMALLEST_PIVOT * ordered.diagonal()).all():
            return Factor(order, lower.T.contiguous().div_(pivots[:, None]), pivots, tried)
        del lower
    return None


def _round_in_torch(columns: Columns, first: int, end: int, low: int, high: int) -> None:
    weights, targets, codes, scales, zeros, groups, feedback = columns
    for k, group in reversed(list(enumerate(groups[first:end].tolist(), first))):
        target = torch.addmv(targets[k], targets[k + 1 : end].T, feedback[k, k + 1 : end])
        code = target.div_(scales[group]).round_().add_(zeros[group]).clamp_(low, high)
        codes[k] = code
        torch.addcmul(weights[k], code.sub_(zeros[group]), scales[group], value=-1, out=targets[k])


def sweep(
    targets: Tensor, feedback: Tensor, edges: Sequence[int], settle: Callable[[int, int], None]
) -> None:
    """Call `settle(first, end)` on each block between `edges`, from the last. It must leave its errors in `targets`.

    By halving, nearly all the feedback goes through a few large products.
    """
    if len(edges) == 2:
        return settle(*edges)
    first, middle, end = edges[0], edges[half := len(edges) // 2], edges[-1]
    sweep(targets, feedback, edges[half:], settle)
    targets[first:middle].addmm_(feedback[first:middle, middle:end], targets[middle:end])
    sweep(targets, feedback, edges[: half + 1], settle)


def solve(weight: Tensor, grid: Grid, factor: Factor, scheme: Scheme) -> Tensor:
    """Return the int8 codes of `weight` [outputs, inputs]."""
    round_columns = _round_in_torch
    if not (obstacle := devices.triton_unsupported_reason(weight.device)):
        from sparsetrain.kernels.gptq_columns import gptq_columns as round_columns  # type: ignore[assignment]
    elif weight.device.type != "cpu":
        warnings.warn(
            f"GPTQ rounds its columns in plain torch, slowly: {obstacle}.",
            FallbackWarning,
            stacklevel=2,
        )
    weights = weight.T.contiguous()[factor.order].float()
    scales, zeros = (part.T.float().contiguous() for part in grid)
    groups = factor.order // (len(weights) // len(scales))
    codes = torch.empty_like(weights, dtype=torch.int8)
    columns = Columns(weights, weights.clone(), codes, scales, zeros, groups, factor.feedback)
    edges = [*range(0, len(weights), BLOCK), len(weights)]
    with devices.device_guard(weight.device):
        sweep(
            columns.targets,
            factor.feedback,
            edges,
            lambda at, end: round_columns(columns, at, end, *scheme.codes),
        )
    return codes[factor.order.argsort()].T.contiguous()
