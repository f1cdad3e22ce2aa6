"""Quantize the layers that share one Hessian, and say how it went."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.compress import gptq
from sparsetrain.compress.grid import Grid, Scheme, fit_grid
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.report import LayerReport

UNMET = "no calibration token reached it"
_JUDGED_ROWS = 512

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Method:
    scheme: Scheme
    act_order: bool = True
    damping: float = 0.01
    allow_rounding: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.damping <= 1:
            raise UserError(f"--damping must be between 0 and 1, not {self.damping!r}.")

    def permit_rounding(self, name: str, reason: str) -> None:
        if not self.allow_rounding:
            other = "Calibrate on more text" if "expert" in name else "Leave it out with --skip"
            raise UserError(
                f"GPTQ cannot quantize {name}: {reason}. {other}, or pass --allow-rounding to round it plainly."
            )


class Quantized(NamedTuple):
    codes: Tensor
    grid: Grid
    report: LayerReport


def output_errors(weight: Tensor, hessian: Tensor, others: list[Tensor]) -> list[float]:
    """For each of `others`, ‖X (weight − other)ᵀ‖ / ‖X weightᵀ‖."""
    rows = torch.stack([weight, *(weight - other for other in others)])
    whole, *wrong = (rows @ hessian).mul_(rows).sum((1, 2), dtype=torch.float64).clamp(min=0).tolist()
    return [(part / whole) ** 0.5 if whole else 0.0 for part in wrong]


def _factor(name: str, hessian: Hessian, method: Method) -> gptq.Factor | None:
    if not hessian.matrix.isfinite().all():
        raise UserError(f"The Hessian of {name} is not finite.")
    factor = gptq.factorize(hessian.matrix, method.damping, method.act_order)
    if factor is None:
        silent = "its input was always zero" if hessian.tokens else UNMET
        reason = "its Hessian has no Cholesky factor at any damping" if hessian.matrix.any() else silent
        method.permit_rounding(name, reason)
        log.warning("Warning: %s is rounded plainly, since %s.", name, reason)
    elif factor.damping > method.damping:
        log.warning("%s needed a damping of %g in place of %g.", name, factor.damping, method.damping)
    return factor


def quantize_group(weights: Mapping[str, Tensor], hessian: Hessian, method: Method) -> dict[str, Quantized]:
    """`weights` are [outputs, inputs], in their stored type. They go through the column loop as one matrix."""
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise UserError(f"The weights of {name} are not finite.")
    scheme, diagonal, factor = method.scheme, hessian.matrix.diagonal(), _factor(next(iter(weights)), hessian, method)
    stacked, heights = torch.cat(list(weights.values())), [len(weight) for weight in weights.values()]
    importance = torch.ones_like(diagonal) if factor is None else diagonal / diagonal.mean() + max(factor.damping, 0.01)
    grid = fit_grid(stacked, importance, scheme)
    codes = grid.nearest(stacked, scheme) if factor is None else gptq.solve(stacked, grid, factor, scheme)
    damping, silent, found = factor and factor.damping, int((diagonal == 0).sum()), {}
    del factor, stacked
    parts = zip(weights.items(), *(whole.split(heights) for whole in (codes, *grid)), strict=True)
    for (name, weight), its_codes, scales, zeros in parts:
        rows = slice(None, None, -(-len(weight) // _JUDGED_ROWS))
        judged, its_grid = weight[rows].float(), Grid(scales[rows], zeros[rows])
        others = [its_grid.decode(its_codes[rows]), its_grid.decode(its_grid.nearest(judged, scheme))]
        error, rounding_error = output_errors(judged, hessian.matrix, others)
        report = LayerReport(name, error, rounding_error, damping, silent, hessian.tokens)
        found[name] = Quantized(its_codes, Grid(scales, zeros), report)
    return found
