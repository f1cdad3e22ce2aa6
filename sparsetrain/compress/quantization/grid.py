"""Quantization grids: the values that a quantized weight can take, and how to choose them.

A weight is stored as an integer code, and stands for scale × (code − zero point). Each row of a
matrix has one scale and one zero point for each group of neighbouring inputs.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError

DEFAULT_GROUP_SIZE = 128
_USUAL_GROUP_SIZES = (DEFAULT_GROUP_SIZE, 64, 32, 16, 8)

# For each supported number of bits, the fractions of a group's min-max range that `fit_grid` tries.
_CLIP_RATIOS = {
    3: (1.0, 0.9, 0.8, 0.7, 0.6, 0.5),
    4: (1.0, 0.95, 0.9, 0.85, 0.8, 0.75),
    8: (1.0,),
}
_WEIGHTS_PER_CHUNK = 2**26  # This bounds the temporary memory of `fit_grid`.


def largest_group_size(widths: Collection[int]) -> int | None:
    """Return the largest usual group size that divides all `widths`, or None if none does."""
    for size in _USUAL_GROUP_SIZES:
        if all(width % size == 0 for width in widths):
            return size
    return None


@dataclass(frozen=True)
class QuantizationScheme:
    """The integer format that weights are quantized to."""

    bits: int = 4
    group_size: int = DEFAULT_GROUP_SIZE
    """How many inputs share a scale. 0 makes each row one group."""
    symmetric: bool = True
    """Whether all zero points are 0."""

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or self.bits not in _CLIP_RATIOS:
            raise UserError(f"--bits must be 3, 4 or 8, not {self.bits!r}.")
        if not isinstance(self.group_size, int) or self.group_size < 0:
            raise UserError(
                f"--group-size must be positive, or 0 for whole rows, not {self.group_size!r}."
            )

    @property
    def code_range(self) -> tuple[int, int]:
        """The lowest and the highest code, such as -8 and 7."""
        half = 1 << (self.bits - 1)
        return -half, half - 1

    def check_widths(self, widths: Mapping[str, int]) -> None:
        """Refuse layers that cannot be cut into groups. `widths` has each one's input count."""
        for name, width in widths.items():
            if self.group_size and width % self.group_size:
                size = largest_group_size(widths.values())
                advice = "0, for one group in each row"
                if size:
                    advice = f"{size}, which fits every layer"
                raise UserError(
                    f"{name} has {width} inputs, which --group-size {self.group_size} does not "
                    f"divide. Try {advice}."
                )


class QuantizationGrid(NamedTuple):
    """The scales and zero points of one weight matrix."""

    scales: Tensor
    """[outputs, groups], in the dtype in which the weights are stored."""
    zero_points: Tensor
    """[outputs, groups], in int8."""

    def quantize(self, weight: Tensor, scheme: QuantizationScheme) -> Tensor:
        """Round `weight` [outputs, inputs] to the nearest grid values, and return int8 codes."""
        steps = self._split_groups(weight) / self.scales[..., None].float()
        codes = steps.round_().add_(self.zero_points[..., None]).clamp_(*scheme.code_range)
        return codes.flatten(1).to(torch.int8)

    def dequantize(self, codes: Tensor) -> Tensor:
        """Return the fp32 weights that `codes` [outputs, inputs] stand for."""
        steps = self._split_groups(codes).float().sub_(self.zero_points[..., None])
        return steps.mul_(self.scales[..., None]).flatten(1)

    def select_rows(self, rows: slice) -> "QuantizationGrid":
        """Return the grid of some of the matrix's outputs."""
        return QuantizationGrid(self.scales[rows], self.zero_points[rows])

    def _split_groups(self, matrix: Tensor) -> Tensor:
        """View `matrix` [outputs, inputs] as [outputs, groups, group_size]."""
        return matrix.unflatten(1, (self.scales.shape[1], -1))


def _group_ranges(weight: Tensor, scheme: QuantizationScheme) -> tuple[Tensor, Tensor]:
    """Return each group's minimum and maximum [outputs, groups], widened to include zero."""
    group_size = scheme.group_size or weight.shape[1]
    minimum, maximum = weight.unflatten(1, (-1, group_size)).aminmax(dim=2)
    return minimum.float().clamp(max=0), maximum.float().clamp(min=0)


def _grid_for_ranges(
    minimum: Tensor, maximum: Tensor, scheme: QuantizationScheme, dtype: torch.dtype
) -> QuantizationGrid:
    """Return the grid that covers each group's range, with scales in `dtype`."""
    min_code, max_code = scheme.code_range
    span = 2 * torch.maximum(-minimum, maximum) if scheme.symmetric else maximum - minimum
    scales = (span / (max_code - min_code)).to(dtype)
    scales = torch.where(scales > 0, scales, 1)  # A group of zeros must not divide by zero.
    if scheme.symmetric:
        zero_points = torch.zeros_like(span)
    else:
        zero_points = (min_code - minimum / scales).round().clamp(min_code, max_code)
    return QuantizationGrid(scales, zero_points.to(torch.int8))


def min_max_grid(weight: Tensor, scheme: QuantizationScheme) -> QuantizationGrid:
    """Return the grid that just covers each group of `weight` [outputs, inputs]."""
    minimum, maximum = _group_ranges(weight, scheme)
    return _grid_for_ranges(minimum, maximum, scheme, weight.dtype)


def _fit_chunk(weight: Tensor, importance: Tensor, scheme: QuantizationScheme) -> QuantizationGrid:
    """Do the work of `fit_grid` for as many rows as fit in memory at once."""
    minimum, maximum = _group_ranges(weight, scheme)
    candidates = [
        _grid_for_ranges(ratio * minimum, ratio * maximum, scheme, weight.dtype)
        for ratio in _CLIP_RATIOS[scheme.bits]
    ]
    if len(candidates) == 1:
        return candidates[0]

    min_code, max_code = scheme.code_range
    group_size = scheme.group_size or weight.shape[1]
    grouped = weight.float().unflatten(1, (-1, group_size))  # [outputs, groups, group_size]
    costs = []
    for grid in candidates:
        scales = grid.scales[..., None].float()
        zero_points = grid.zero_points[..., None].float()
        # `errors` holds the rounded steps first, so that each candidate needs one temporary.
        errors = (grouped / scales).round_().clamp_(min_code - zero_points, max_code - zero_points)
        errors.mul_(scales).sub_(grouped)
        costs.append(errors.square_().mul_(importance.view(-1, group_size)).sum(2))

    best = torch.stack(costs).argmin(0, keepdim=True)  # [1, outputs, groups]
    return QuantizationGrid(
        torch.stack([grid.scales for grid in candidates]).gather(0, best)[0],
        torch.stack([grid.zero_points for grid in candidates]).gather(0, best)[0],
    )


def fit_grid(weight: Tensor, importance: Tensor, scheme: QuantizationScheme) -> QuantizationGrid:
    """Return a grid for `weight` [outputs, inputs] that may clip each group's largest values.

    Of a few clipped ranges, each group takes the one with the least squared rounding error,
    weighted by `importance` [inputs].
    """
    rows_per_chunk = max(_WEIGHTS_PER_CHUNK // weight.shape[1], 1)
    grids = [_fit_chunk(chunk, importance, scheme) for chunk in weight.split(rows_per_chunk)]
    return QuantizationGrid(
        torch.cat([grid.scales for grid in grids]),
        torch.cat([grid.zero_points for grid in grids]),
    )
