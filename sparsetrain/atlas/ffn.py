"""What a sparse FFN's training step costs beside a dense one's, from a line fitted to measurements."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.formats.twell import TILE

LEAST_UNION_WORK = 10**11
"""Tokens × hidden × neurons: an estimate of where an H100's dense inference outlasts the union kernels' launches."""


class CostModel(NamedTuple):
    """The terms of sparse time over dense time. docs/kernels.md says how they were measured."""

    path: str
    """Of the atlas's records that were measured against this line, and so can correct it."""
    gate: float
    """The product that stays dense, and everything else that grows as it does."""
    fixed: float
    """Over the work, tokens × hidden × neurons: costs that do not grow with the problem."""
    union: float
    """Times the share of neurons that fire somewhere in a tile of tokens."""
    density: float
    """Times the share of activations that are not zero."""
    entries: float
    """Times that share over the hidden size: work on single non-zeros."""
    launches: float
    """The work that the dense path does while the host issues the sparse path's extra launches."""


_HOPPER = CostModel(
    "hopper", gate=0.13, fixed=5.8e9, union=0.68, density=6.1, entries=0.0, launches=4e10
)
_TRITON = CostModel(
    "sparse", gate=0.206, fixed=6.4e9, union=0.495, density=12.9, entries=2500.0, launches=5.7e10
)
_CPU = CostModel(
    "sparse", gate=0.25, fixed=3e7, union=0.0, density=10.0, entries=900.0, launches=0.0
)


def cost_model(device: torch.device, hopper: bool) -> CostModel:
    """`hopper` says whether Hopper's own kernels run."""
    return _HOPPER if hopper else _TRITON if device.type == "cuda" else _CPU


def sparse_cost(
    rates: Tensor, neurons: Tensor, hidden: Tensor, tokens: Tensor, gated: Tensor, model: CostModel
) -> Tensor:
    """Predict each layer's sparse time over its dense time on the device, without leaving it.

    `rates` [layers, width] is the share of tokens on which each neuron fired, padded with zeros.
    The other arguments are [layers]; `tokens` counts one call's.
    """
    union, density = (1 - (1 - rates) ** TILE).sum(1) / neurons, rates.sum(1) / neurons
    skipping = model.union * union + (model.density + model.entries / hidden) * density
    return _weight(gated) * (model.gate + model.fixed / (tokens * hidden * neurons)) + skipping


def launch_cost(
    neurons: Tensor, hidden: Tensor, tokens: Tensor, gated: Tensor, model: CostModel
) -> Tensor:
    """The least that the host allows. A probe hides launches, so it cannot correct this."""
    return _weight(gated) * model.launches / (tokens * hidden * neurons)


def _weight(gated: Tensor) -> Tensor:
    """Without a gate, the same costs stand against six products, not nine."""
    return torch.where(gated, 1.0, 1.5)
