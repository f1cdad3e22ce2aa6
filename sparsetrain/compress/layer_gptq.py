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
from sparsetrain.compress.layer_checks import (
    check_damping,
    check_finite,
    damped_factor,
    judged_rows,
    output_errors,
    remedy,
)
from sparsetrain.compress.report import LayerReport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Method:
    scheme: Scheme
    act_order: bool = True
    damping: float = 0.01
    allow_rounding: bool = False

    def __post_init__(self) -> None:
        check_damping(self.damping)

    def permit_rounding(self, name: str, reason: str) -> None:
        if not self.allow_rounding:
            raise UserError(
                f"GPTQ cannot quantize {name}: {reason}. {remedy(name)}, or pass --allow-rounding to round it plainly."
            )

    def fall_back(self, name: str, reason: str) -> None:
        self.permit_rounding(name, reason)
        log.warning("Warning: %s is rounded plainly, since %s.", name, reason)


class Quantized(NamedTuple):
    codes: Tensor
    grid: Grid
    report: LayerReport


def quantize_group(
    weights: Mapping[str, Tensor], hessian: Hessian, method: Method
) -> dict[str, Quantized]:
    """`weights` are [outputs, inputs], in their stored type. They go through the column loop as one matrix."""
    check_finite(weights, hessian)
    factor = damped_factor(
        next(iter(weights)), hessian, method.damping, method.act_order, method.fall_back
    )
    scheme, diagonal = method.scheme, hessian.matrix.diagonal()
    stacked, heights = (
        torch.cat(list(weights.values())),
        [len(weight) for weight in weights.values()],
    )
    importance = (
        torch.ones_like(diagonal)
        if factor is None
        else diagonal / diagonal.mean() + max(factor.damping, 0.01)
    )
    grid = fit_grid(stacked, importance, scheme)
    codes = (
        grid.nearest(stacked, scheme)
        if factor is None
        else gptq.solve(stacked, grid, factor, scheme)
    )
    damping, silent, found = factor and factor.damping, int((diagonal == 0).sum()), {}
    del factor, stacked
    parts = zip(weights.items(), *(whole.split(heights) for whole in (codes, *grid)), strict=True)
    for (name, weight), its_codes, scales, zeros in parts:
        rows = judged_rows(weight)
        judged, its_grid = weight[rows].float(), Grid(scales[rows], zeros[rows])
        others = [
            its_grid.decode(its_codes[rows]),
            its_grid.decode(its_grid.nearest(judged, scheme)),
        ]
        error, rounding_error = output_errors(judged, hessian.matrix, others)
        report = LayerReport(name, error, rounding_error, damping, silent, hessian.tokens)
        found[name] = Quantized(its_codes, Grid(scales, zeros), report)
    return found
