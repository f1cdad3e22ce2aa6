"""The values that a quantized weight can take: scale × (code − zero), with a scale for each group of inputs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError

_SHRINKS = {4: (1.0, 0.95, 0.9, 0.85, 0.8, 0.75), 8: (1.0,)}
_FITTED_AT_ONCE = 2**26  # weights
_USUAL_GROUPS = (128, 64, 32, 16, 8)


def fitting_group(widths: Collection[int]) -> int | None:
    """The largest usual group size that divides them all."""
    return next((size for size in _USUAL_GROUPS if not any(width % size for width in widths)), None)


@dataclass(frozen=True)
class Scheme:
    bits: int = 4
    group_size: int = 128
    """0 makes each row one group."""
    symmetric: bool = True

    def __post_init__(self) -> None:
        if self.bits not in _SHRINKS:
            raise UserError(f"--bits must be 4 or 8, not {self.bits!r}.")
        if not isinstance(self.group_size, int) or self.group_size < 0:
            raise UserError(
                f"--group-size must be positive, or 0 for whole rows, not {self.group_size!r}."
            )

    @property
    def codes(self) -> tuple[int, int]:
        """The lowest and the highest."""
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    def check_widths(self, widths: dict[str, int]) -> None:
        for name, width in widths.items():
            if self.group_size and width % self.group_size:
                fitting = fitting_group(widths.values())
                advice = (
                    f"{fitting}, which fits every layer"
                    if fitting
                    else "0, for one group in each row"
                )
                raise UserError(
                    f"{name} has {width} inputs, which --group-size {self.group_size} does not divide. Try {advice}."
                )


class Grid(NamedTuple):
    scales: Tensor
    """[outputs, groups], in the type in which they are stored."""
    zeros: Tensor
    """[outputs, groups], int8."""

    def decode(self, codes: Tensor) -> Tensor:
        """Return the weights [outputs, inputs], in fp32."""
        grouped = codes.unflatten(1, (self.scales.shape[1], -1)).float()
        return grouped.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)

    def nearest(self, weight: Tensor, scheme: Scheme) -> Tensor:
        """Return the codes of plain rounding, as int8."""
        steps = weight.unflatten(1, (self.scales.shape[1], -1)) / self.scales[..., None].float()
        return (
            steps.round_()
            .add_(self.zeros[..., None])
            .clamp_(*scheme.codes)
            .flatten(1)
            .to(torch.int8)
        )


def _spanning(least: Tensor, most: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grid:
    low, high = scheme.codes
    span = 2 * torch.maximum(-least, most) if scheme.symmetric else most - least
    scales = (span / (high - low)).to(dtype)
    scales = torch.where(scales > 0, scales, 1)
    zeros = (
        torch.zeros_like(span)
        if scheme.symmetric
        else (low - least / scales).round().clamp(low, high)
    )
    return Grid(scales, zeros.to(torch.int8))


def _extremes(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Zero always lies between them."""
    least, most = weight.unflatten(1, (-1, scheme.group_size or weight.shape[1])).aminmax(dim=2)
    return least.float().clamp(max=0), most.float().clamp(min=0)


def spanning_grid(weight: Tensor, scheme: Scheme) -> Grid:
    """The grid that just covers each group."""
    return _spanning(*_extremes(weight, scheme), scheme, weight.dtype)


def _fit_rows(weight: Tensor, importance: Tensor, scheme: Scheme) -> Grid:
    size = scheme.group_size or weight.shape[1]
    grouped = weight.float().unflatten(1, (-1, size))
    least, most = _extremes(weight, scheme)
    grids = [
        _spanning(shrink * least, shrink * most, scheme, weight.dtype)
        for shrink in _SHRINKS[scheme.bits]
    ]
    if len(grids) == 1:
        return grids[0]
    (low, high), costs = scheme.codes, []
    for grid in grids:
        scales, zeros = (part[..., None].float() for part in grid)
        wrong = (
            (grouped / scales).round_().clamp_(low - zeros, high - zeros).mul_(scales).sub_(grouped)
        )
        costs.append(wrong.square_().mul_(importance.view(-1, size)).sum(2))
    best = torch.stack(costs).argmin(0, keepdim=True)
    return Grid(*(torch.stack(parts).gather(0, best)[0] for parts in zip(*grids, strict=True)))


def fit_grid(weight: Tensor, importance: Tensor, scheme: Scheme) -> Grid:
    """Of a few ranges for each group, take the one with the least squared error, weighted by `importance` [inputs]."""
    parts = [
        _fit_rows(rows, importance, scheme)
        for rows in weight.split(max(_FITTED_AT_ONCE // weight.shape[1], 1))
    ]
    return Grid(*map(torch.cat, zip(*parts, strict=True)))
