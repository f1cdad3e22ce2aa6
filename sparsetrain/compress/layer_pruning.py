"""Prune the layers that share one Hessian, and say how it went."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sparsetrain.common.errors import UserError, suggest
from sparsetrain.compress import sparsegpt
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.layer_checks import (
    check_damping,
    check_finite,
    damped_factor,
    judged_rows,
    output_errors,
    remedy,
    why_zero,
)
from sparsetrain.compress.masks import Sparsity
from sparsetrain.compress.report import PrunedLayer
from sparsetrain.compress.scores import prune_by_score

METHODS = ("magnitude", "wanda", "ria", "sparsegpt")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Method:
    name: str
    sparsity: Sparsity
    damping: float = 0.01
    allow_magnitude: bool = False

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise UserError(f"There is no --method {self.name}. {suggest(self.name, METHODS)}")
        check_damping(self.damping)

    @property
    def calibrated(self) -> bool:
        return self.name != "magnitude"

    def permit_magnitude(self, name: str, reason: str) -> None:
        if self.calibrated and not self.allow_magnitude:
            raise UserError(
                f"--method {self.name} cannot prune {name}: {reason}. {remedy(name)}, "
                "or pass --allow-magnitude to prune it by magnitude."
            )

    def fall_back(self, name: str, reason: str) -> None:
        self.permit_magnitude(name, reason)
        log.warning("Warning: %s is pruned by magnitude, since %s.", name, reason)


class Pruned(NamedTuple):
    weight: Tensor
    report: PrunedLayer


def _prune(
    weights: Mapping[str, Tensor], hessian: Hessian | None, method: Method
) -> tuple[list[Tensor], str, float | None]:
    """Also returns the method and the damping that were used."""
    first, used, diagonal = next(iter(weights)), "magnitude", None
    if method.calibrated:
        assert hessian is not None
        diagonal = hessian.matrix.diagonal()
        if method.name == "sparsegpt":
            if factor := damped_factor(first, hessian, method.damping, False, method.fall_back):
                pruned = sparsegpt.solve(list(weights.values()), diagonal, factor, method.sparsity)
                return pruned, method.name, factor.damping
        elif reason := why_zero(hessian):
            method.fall_back(first, reason)
        else:
            used = method.name
    return (
        [prune_by_score(weight, used, diagonal, method.sparsity) for weight in weights.values()],
        used,
        None,
    )


def prune_group(
    weights: Mapping[str, Tensor], hessian: Hessian | None, method: Method
) -> dict[str, Pruned]:
    """`weights` are [outputs, inputs], and keep their type. Only magnitude does without a Hessian."""
    check_finite(weights, hessian)
    (results, used, damping), found = _prune(weights, hessian, method), {}
    for (name, weight), pruned in zip(weights.items(), results, strict=True):
        error, rows = None, judged_rows(weight)
        if hessian is not None and hessian.tokens:
            (error,) = output_errors(weight[rows].float(), hessian.matrix, [pruned[rows].float()])
        size, tokens = weight.numel(), 0 if hessian is None else hessian.tokens
        zeros = size - int(pruned.count_nonzero())
        found[name] = Pruned(
            pruned, PrunedLayer(name, used, size, zeros, zeros / size, error, damping, tokens)
        )
    return found
