"""Pruning masks, and the three methods that score each weight once and prune the lowest scores.

    method      score of Wᵢⱼ                                  compared within
    magnitude   |Wᵢⱼ|                                         the layer
    Wanda       |Wᵢⱼ| ‖Xⱼ‖                                    each row
    RIA         (|Wᵢⱼ| / Σₖ|Wₖⱼ| + |Wᵢⱼ| / Σₖ|Wᵢₖ|) √‖Xⱼ‖     the layer

‖Xⱼ‖² is the Hessian's diagonal. These methods leave the weights that they keep unchanged. Wanda is
from Sun et al., arXiv 2306.11695, and RIA from Zhang et al., ICLR 2024.

A mask is True where a weight is pruned. It has an exact count of those, even where scores tie.
Nothing here causes a host sync.
"""

import contextlib
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError

TWO_OF_FOUR = "2:4"

MIN_SQUARED_NORM = 1e-30
"""Stands in for ‖Xⱼ‖² of an input that was always zero, so that its weights go smallest first."""


@dataclass(frozen=True)
class SparsityTarget:
    """The fraction of each layer's weights to prune, and whether in the 2:4 pattern."""

    fraction: float
    two_of_four: bool = False

    @classmethod
    def parse(cls, sparsity: float | str) -> "SparsityTarget":
        """Check the user's `sparsity`, which is a fraction, a fraction as a string, or "2:4"."""
        if isinstance(sparsity, str) and sparsity.strip() == TWO_OF_FOUR:
            return cls(0.5, two_of_four=True)
        fraction = math.nan
        if isinstance(sparsity, str | numbers.Real) and not isinstance(sparsity, bool):
            with contextlib.suppress(ValueError):
                fraction = float(sparsity)
        if not 0 <= fraction < 1:
            raise UserError(
                f"--sparsity must be {TWO_OF_FOUR}, or a fraction from 0 to below 1 such as 0.5, "
                f"not {sparsity!r}."
            )
        return cls(fraction)

    def zero_count(self, weight_count: int) -> int:
        """Return how many of `weight_count` weights are to be zero."""
        return round(self.fraction * weight_count)

    def check_widths(self, widths: Mapping[str, int]) -> None:
        """Refuse layers that the pattern does not fit. `widths` has each one's input count."""
        for name, width in widths.items():
            if self.two_of_four and width % 4:
                raise UserError(
                    f"{name} has {width} inputs, but {TWO_OF_FOUR} needs a multiple of 4. "
                    "Leave it out with --skip, or prune with --sparsity 0.5."
                )


def _mask_from_indices(scores: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Return a mask shaped like `scores` that is True at `indices` along `dim`."""
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(dim, indices, True)


def mask_lowest(scores: Tensor, count: int) -> Tensor:
    """Mask the `count` lowest scores of the whole tensor."""
    flat = scores.flatten()
    indices = flat.topk(count, largest=False, sorted=False).indices
    return _mask_from_indices(flat, indices, 0).view(scores.shape)


def mask_lowest_per_row(scores: Tensor, count: int) -> Tensor:
    """Mask `count` of `scores` [rows, columns]: the lowest of each row, equally many in each.

    If the rows do not divide `count`, the remainder goes to the rows where it costs least.
    """
    rows = len(scores)
    per_row = ceil_div(count, rows)
    lowest, indices = scores.topk(per_row, largest=False, sorted=False)
    mask = _mask_from_indices(scores, indices, 1)

    surplus = per_row * rows - count
    if surplus:
        # That masked too many. Of the rows' highest masked scores, unmask the `surplus` highest.
        row_highest, positions = lowest.max(1, keepdim=True)
        stays_masked = mask_lowest(row_highest, rows - surplus)
        mask.scatter_(1, indices.gather(1, positions), stays_masked)
    return mask


def mask_two_of_four(scores: Tensor) -> Tensor:
    """Mask the two lowest of every four neighbours in each row of `scores` [rows, columns]."""
    fours = scores.unflatten(1, (-1, 4))
    return _mask_from_indices(fours, fours.argsort(stable=True)[..., :2], 2).flatten(1)


def _compute_scores(weight: Tensor, method: str, hessian_diagonal: Tensor | None) -> Tensor:
    magnitudes = weight.abs().float().contiguous()
    if method == "magnitude":
        return magnitudes
    assert hessian_diagonal is not None
    input_norms = hessian_diagonal.clamp(min=MIN_SQUARED_NORM).sqrt()
    if method == "wanda":
        return magnitudes.mul_(input_norms)
    relative_importance = magnitudes / magnitudes.sum(0)
    relative_importance.addcdiv_(magnitudes, magnitudes.sum(1, keepdim=True))
    return relative_importance.mul_(input_norms.sqrt())


def prune_by_score(
    weight: Tensor, method: str, hessian_diagonal: Tensor | None, sparsity: SparsityTarget
) -> Tensor:
    """Return a pruned copy of `weight` [outputs, inputs].

    `method` is "magnitude", "wanda" or "ria". The last two need `hessian_diagonal` [inputs].
    """
    scores = _compute_scores(weight, method, hessian_diagonal)
    scores.masked_fill_(weight == 0, -1)  # Zeros that are there already count first.
    if sparsity.two_of_four:
        mask = mask_two_of_four(scores)
    elif method == "wanda":
        mask = mask_lowest_per_row(scores, sparsity.zero_count(weight.numel()))
    else:
        mask = mask_lowest(scores, sparsity.zero_count(weight.numel()))
    return weight.masked_fill(mask, 0)
