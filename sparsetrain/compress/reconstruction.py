"""Layer-wise reconstruction with error feedback: the mathematics that GPTQ and SparseGPT share.

Both replace a layer's weights W by weights Ŵ whose outputs on the calibration inputs X stay close
to the original ones. With the Hessian H = XᵀX = L Lᵀ and the error E = W − Ŵ, the squared error of
the outputs is ‖E L‖². Column k of E L depends only on columns k and later of E. So the columns are
fixed from the last to the first, and each aims at a target that feeds back the errors so far:

    targetₖ = Wₖ + Σⱼ₍ⱼ>ₖ₎ Eⱼ Lⱼₖ / Lₖₖ

This gives the same weights as the papers' updates through H⁻¹ (Chee et al., arXiv 2307.13304), but
needs only one Cholesky factor and no inverse. A "column" is always the weights of one input.

To match the original model, the outputs aim at X Wᵀ + D instead, where the drift D is what the
compressed layers before this one have lost. The squared error is then ‖E L + (L⁻¹ XᵀD)ᵀ‖² plus a
constant, so each column's target only gains an offset that is known before any column is fixed.
This is the objective of GPTAQ (arXiv 2504.02692), solved exactly as by Qronos (arXiv 2505.11695).

Much of that correction only fits the noise of the calibration tokens, and applied in full it does
more harm than good. So XᵀD is summed over two halves of the tokens. Their difference is noise
alone, and each output's correction shrinks by the noise's share of its energy (James–Stein).
"""

import logging
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError
from sparsetrain.compress.hessian import Hessian

COLUMNS_PER_BLOCK = 128
NO_TOKENS_REASON = "no calibration token reached it"

# If a squared pivot is below this fraction of its diagonal entry, the factor is mostly rounding
# noise.
_MIN_RELATIVE_PIVOT = 1e-6
_MIN_RAISED_DAMPING = 1e-4
_MAX_DAMPING = 1.0
_MAX_ERROR_ROWS = 512

log = logging.getLogger(__name__)


class HessianFactor(NamedTuple):
    """The Cholesky factor L of a damped Hessian over its mean diagonal, as error feedback."""

    order: Tensor
    """The inputs' indices [inputs], from the one that is fixed last to the one fixed first."""
    feedback: Tensor
    """Upper triangular [inputs, inputs], in `order`: column k gets [k, j] × column j's error."""
    pivots: Tensor
    """Lₖₖ [inputs], in `order`: the output error that one unit of error in column k causes."""
    damping: float
    """The fraction of the mean diagonal that was added to the diagonal."""


@dataclass(eq=False)
class MatchedHessian(Hessian):
    """A Hessian with the second sum that its layers need to match the original model."""

    drifts: dict[str, Tensor] = field(default_factory=dict)
    """XᵀD [2, inputs, outputs] in fp32, for each half of the tokens, by the layer's name."""


class DriftCorrection(NamedTuple):
    """What makes the layers of a `MatchedHessian` undo their drift, with their outputs in a row."""

    offsets: Tensor
    """[inputs, outputs], in the factor's order: what each column's target gains."""
    shift: Tensor
    """[outputs, inputs]: the best change to the weights, if they could take any values."""


def correct_drift(
    layer_names: Iterable[str], hessian: Hessian, factor: HessianFactor
) -> DriftCorrection | None:
    """Return the correction for the named layers, or None if `hessian` is a plain one."""
    if not isinstance(hessian, MatchedHessian):
        return None
    halves = torch.cat([hessian.drifts[name] for name in layer_names], 2)[:, factor.order]
    halves /= hessian.matrix.diagonal().double().mean()  # The factor has this scale too.
    # With the feedback F and the pivots P, L = Fᵀ P. The offsets are P⁻¹ L⁻¹ XᵀD.
    feedback = factor.feedback
    first, second = (
        torch.linalg.solve_triangular(feedback.T, half, upper=False, unitriangular=True).div_(
            factor.pivots[:, None]
        )
        for half in halves
    )
    noise = (first - second).square_().sum(0)
    offsets = first.add_(second)
    del halves, second
    energy = offsets.square().sum(0)
    offsets *= torch.where(energy > noise, 1 - noise / energy, 0)
    offsets /= factor.pivots[:, None]
    shift = torch.linalg.solve_triangular(feedback, offsets, upper=True, unitriangular=True)
    return DriftCorrection(offsets, shift[factor.order.argsort()].T)


def check_damping(damping: float) -> None:
    if not isinstance(damping, numbers.Real) or not 0 <= damping <= 1:
        raise UserError(f"--damping must be between 0 and 1, not {damping!r}.")


def check_finite(weights: Mapping[str, Tensor], hessian: Hessian | None) -> None:
    """Refuse an infinity or a NaN in the named `weights`, or in the Hessian that they share."""
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise UserError(f"The weights of {name} are not finite.")
    if hessian is not None and not hessian.matrix.isfinite().all():
        raise UserError(f"The Hessian of {next(iter(weights))} is not finite.")


def zero_hessian_reason(hessian: Hessian) -> str | None:
    """Return why `hessian` is all zeros, or None if it is not."""
    if hessian.matrix.any():
        return None
    return "its input was always zero" if hessian.tokens else NO_TOKENS_REASON


def unusable_hessian_advice(layer_name: str) -> str:
    """Return what the user can do about a layer whose Hessian cannot be used."""
    return "Calibrate on more text" if "expert" in layer_name else "Leave it out with --skip"


def _damping_schedule(damping: float) -> Iterator[float]:
    """Yield `damping`, and then ten times as much again and again, up to the maximum."""
    yield damping
    while damping < _MAX_DAMPING:
        damping = min(max(10 * damping, _MIN_RAISED_DAMPING), _MAX_DAMPING)
        yield damping


def factorize(hessian: Tensor, damping: float, act_order: bool) -> HessianFactor | None:
    """Factorize `hessian` [inputs, inputs], or return None if no damping makes that possible.

    The damping starts at `damping`, and rises tenfold after each failure. With `act_order`, the
    inputs with the largest activations are fixed first, and otherwise they go from left to right.
    """
    diagonal = hessian.diagonal()
    if act_order:
        order = diagonal.argsort(descending=True, stable=True)
    else:
        order = torch.arange(len(hessian))
    order = order.flip(0).to(hessian.device)

    ordered = hessian.index_select(0, order).index_select(1, order)
    mean_diagonal = diagonal.double().mean()
    if not 0 < mean_diagonal < torch.inf:
        return None
    ordered /= mean_diagonal

    # An input that was always zero is correlated with no other, so its column gets no feedback and
    # gives none. A 1 on its diagonal keeps the matrix positive definite.
    undamped_diagonal = torch.where(ordered.diagonal() == 0, 1.0, ordered.diagonal())
    for tried_damping in _damping_schedule(damping):
        ordered.diagonal().copy_(undamped_diagonal + tried_damping)
        lower, failed = torch.linalg.cholesky_ex(ordered)
        pivots = lower.diagonal().clone()
        if not failed and (pivots.square() > _MIN_RELATIVE_PIVOT * ordered.diagonal()).all():
            feedback = lower.T.contiguous().div_(pivots[:, None])
            return HessianFactor(order, feedback, pivots, tried_damping)
        del lower  # It must be freed before the next attempt allocates another.
    return None


def factorize_or_fall_back(
    layer_name: str,
    hessian: Hessian,
    *,
    damping: float,
    act_order: bool,
    fall_back: Callable[[str, str], None],
) -> HessianFactor | None:
    """Factorize a layer's Hessian, with a warning if the damping had to rise.

    If there is no factor, this calls `fall_back(layer_name, reason)` and returns None. The callback
    raises unless the user allows a simpler method.
    """
    factor = factorize(hessian.matrix, damping, act_order)
    if factor is None:
        reason = zero_hessian_reason(hessian) or "its Hessian has no Cholesky factor at any damping"
        fall_back(layer_name, reason)
    elif factor.damping > damping:
        log.warning(
            "%s needed a damping of %g in place of %g.", layer_name, factor.damping, damping
        )
    return factor


def sweep_column_blocks(
    errors: Tensor,
    feedback: Tensor,
    boundaries: Sequence[int],
    solve_block: Callable[[int, int], None],
) -> None:
    """Solve blocks of columns from the last to the first, and feed each block's errors back.

    The range is halved recursively, so that nearly all feedback goes through a few large matmuls.

    Args:
        errors: [inputs, outputs], with one column of the weights in each row. Before a block is
            solved, the feedback from all later blocks is added to its rows.
        feedback: The `feedback` of a `HessianFactor`.
        boundaries: The first column of each block, and then the end of the last.
        solve_block: `solve_block(start, end)` fixes those columns, and must overwrite their rows
            of `errors` with W − Ŵ.
    """
    if len(boundaries) == 2:
        solve_block(*boundaries)
        return
    half = len(boundaries) // 2
    left = slice(boundaries[0], boundaries[half])
    right = slice(boundaries[half], boundaries[-1])
    sweep_column_blocks(errors, feedback, boundaries[half:], solve_block)
    errors[left].addmm_(feedback[left, right], errors[right])
    sweep_column_blocks(errors, feedback, boundaries[: half + 1], solve_block)


def error_sample_rows(weight: Tensor) -> slice:
    """Return the evenly spaced rows of `weight` over which a layer's error is reported."""
    return slice(None, None, ceil_div(len(weight), _MAX_ERROR_ROWS))


def relative_output_errors(
    weight: Tensor, hessian: Tensor, approximations: Sequence[Tensor]
) -> list[float]:
    """Return ‖X (W − Ŵ)ᵀ‖ / ‖X Wᵀ‖ for each Ŵ of `approximations`, given the Hessian XᵀX."""
    matrices = torch.stack([weight, *(weight - approximation for approximation in approximations)])
    # ‖X Mᵀ‖² is the sum of the entries of (M H) ∘ M, which rounding can take just below zero.
    squared_norms = (matrices @ hessian).mul_(matrices).sum((1, 2), dtype=torch.float64)
    squared_output, *squared_errors = squared_norms.clamp(min=0).tolist()
    if not squared_output:
        return [0.0] * len(squared_errors)
    return [(squared_error / squared_output) ** 0.5 for squared_error in squared_errors]
