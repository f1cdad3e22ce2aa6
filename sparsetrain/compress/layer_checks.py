"""What GPTQ and pruning both ask of a layer: sound input, a Hessian that can be used, and the error that is left."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.compress import gptq
from sparsetrain.compress.hessian import Hessian

UNMET = "no calibration token reached it"
_JUDGED_ROWS = 512

OnUseless = Callable[[str, str], None]
"""Is given a layer's name, and why its Hessian cannot be used. It raises unless the user allows a plainer method."""

log = logging.getLogger(__name__)


def check_damping(damping: float) -> None:
    if not 0 <= damping <= 1:
        raise UserError(f"--damping must be between 0 and 1, not {damping!r}.")


def check_finite(weights: Mapping[str, Tensor], hessian: Hessian | None) -> None:
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise UserError(f"The weights of {name} are not finite.")
    if hessian is not None and not hessian.matrix.isfinite().all():
        raise UserError(f"The Hessian of {next(iter(weights))} is not finite.")


def remedy(name: str) -> str:
    """For a layer whose Hessian cannot be used."""
    return "Calibrate on more text" if "expert" in name else "Leave it out with --skip"


def why_zero(hessian: Hessian) -> str | None:
    if hessian.matrix.any():
        return None
    return "its input was always zero" if hessian.tokens else UNMET


def damped_factor(
    name: str, hessian: Hessian, damping: float, act_order: bool, on_useless: OnUseless
) -> gptq.Factor | None:
    factor = gptq.factorize(hessian.matrix, damping, act_order)
    if factor is None:
        on_useless(name, why_zero(hessian) or "its Hessian has no Cholesky factor at any damping")
    elif factor.damping > damping:
        log.warning("%s needed a damping of %g in place of %g.", name, factor.damping, damping)
    return factor


def judged_rows(weight: Tensor) -> slice:
    """The evenly spaced outputs over which an error is reported."""
    return slice(None, None, -(-len(weight) // _JUDGED_ROWS))


def output_errors(weight: Tensor, hessian: Tensor, others: list[Tensor]) -> list[float]:
    """For each of `others`, ‖X (weight − other)ᵀ‖ / ‖X weightᵀ‖."""
    rows = torch.stack([weight, *(weight - other for other in others)])
    whole, *wrong = (
        (rows @ hessian).mul_(rows).sum((1, 2), dtype=torch.float64).clamp(min=0).tolist()
    )
    return [(part / whole) ** 0.5 if whole else 0.0 for part in wrong]
