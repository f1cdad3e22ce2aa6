"""A linear cost model of a sparse FFN's training step, relative to the dense FFN's.

The sparsity controller uses it to choose each layer's path. "Work" here always means tokens ×
hidden size × neurons. docs/internals/sparse-ffn.md says how the coefficients were fitted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.formats.twell import TILE

MIN_UNION_WORK = 10**11
"""The estimated work above which an H100's dense inference outlasts the union kernels' launches."""


class FfnCostModel(NamedTuple):
    """The coefficients of one backend's sparse time, as a fraction of the dense time.

    Attributes:
        path: The `path` of the atlas records that were measured against this model, and so can
            correct it.
        gate: The cost of the gate GEMM, which stays dense, and of all else that scales like it.
        fixed: The costs that do not grow with the problem. It is divided by the work.
        union: The cost per fraction of neurons that fire anywhere in a token tile.
        density: The cost per fraction of activations that are non-zero.
        entries: The cost of handling single non-zeros. It is multiplied by the density and divided
            by the hidden size.
        launches: The work that the dense path does in the time that the host needs to issue the
            sparse path's extra launches.
    """

    path: str
    gate: float
    fixed: float
    union: float
    density: float
    entries: float
    launches: float


_HOPPER = FfnCostModel(
    path="hopper", gate=0.13, fixed=5.8e9, union=0.68, density=6.1, entries=0.0, launches=4e10
)
_TRITON = FfnCostModel(
    path="sparse",
    gate=0.206,
    fixed=6.4e9,
    union=0.495,
    density=12.9,
    entries=2500.0,
    launches=5.7e10,
)
_CPU = FfnCostModel(
    path="sparse", gate=0.25, fixed=3e7, union=0.0, density=10.0, entries=900.0, launches=0.0
)


def cost_model(device: torch.device, hopper: bool) -> FfnCostModel:
    """Return the cost model for `device`. `hopper` says whether the Hopper backend runs on it."""
    if hopper:
        return _HOPPER
    return _TRITON if device.type == "cuda" else _CPU


def sparse_cost(
    rates: Tensor,
    neurons: Tensor,
    hidden: Tensor,
    tokens: Tensor,
    gated: Tensor,
    model: FfnCostModel,
) -> Tensor:
    """Predict each layer's sparse device time over its dense device time, without a host sync.

    Args:
        rates: [layers, most neurons], the fraction of tokens on which each neuron fired. Narrower
            layers are padded with zeros.
        neurons: [layers], the number of neurons.
        hidden: [layers], the hidden size.
        tokens: [layers], the tokens in one forward call.
        gated: [layers], whether the FFN has a gate.
        model: The coefficients of the backend that runs.
    """
    # A neuron is in a tile's union unless it is silent on every token of the tile.
    union = (1 - (1 - rates) ** TILE).sum(1) / neurons
    density = rates.sum(1) / neurons
    sparse_terms = model.union * union + (model.density + model.entries / hidden) * density
    dense_terms = model.gate + model.fixed / (tokens * hidden * neurons)
    return _gating_factor(gated) * dense_terms + sparse_terms


def launch_cost(
    neurons: Tensor, hidden: Tensor, tokens: Tensor, gated: Tensor, model: FfnCostModel
) -> Tensor:
    """Return the lower bound that the host's launch overhead puts on each layer's relative cost.

    The arguments are those of `sparse_cost`. A probe hides launches behind other GPU work, so its
    measurements cannot correct this bound.
    """
    return _gating_factor(gated) * model.launches / (tokens * hidden * neurons)


def _gating_factor(gated: Tensor) -> Tensor:
    """Scale costs up for an ungated FFN, whose dense step has six GEMMs in place of nine."""
    return torch.where(gated, 1.0, 1.5)
