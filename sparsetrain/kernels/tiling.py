"""Tile sizes: those that the sparse FFN's layouts fix, and those tuned for each kind of GPU."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl

from sparsetrain.formats import twell

TILE = tl.constexpr(twell.TILE)
"""Tokens in a token tile, and neurons in a TwELL tile. Unions are padded to a multiple of it."""
GROUP = tl.constexpr(64)
"""Neurons that share a union of tokens in the weight gradients."""


class Tiles(NamedTuple):
    """How one matrix product is cut up."""

    width: int
    depth: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {
            "BN": self.width,
            "BK": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class Tuning(NamedTuple):
    gate: Tiles
    gate_programs_per_sm: int
    sample: Tiles
    sample_programs_per_tile: int
    rows: Tiles
    paired_columns: Tiles
    columns: Tiles
    gram: Tiles
    strassen: Tiles
    strassen_int8: Tiles


HOPPER = Tuning(
    gate=Tiles(128, 64, 4, 3),
    gate_programs_per_sm=2,
    sample=Tiles(128, 64, 8, 3),
    sample_programs_per_tile=16,
    rows=Tiles(256, 64, 8, 5),
    paired_columns=Tiles(256, 64, 8, 5),
    columns=Tiles(128, 64, 4, 7),
    gram=Tiles(256, 64, 8, 4),
    strassen=Tiles(256, 64, 8, 4),
    strassen_int8=Tiles(128, 64, 8, 4),
)
# Fits the 99 KiB of shared memory that every GPU from Ampere on gives a block.
PORTABLE = Tuning(
    gate=Tiles(128, 32, 4, 4),
    gate_programs_per_sm=2,
    sample=Tiles(128, 32, 4, 4),
    sample_programs_per_tile=16,
    rows=Tiles(128, 32, 4, 5),
    paired_columns=Tiles(128, 32, 4, 5),
    columns=Tiles(128, 32, 4, 5),
    gram=Tiles(128, 32, 8, 4),
    strassen=Tiles(128, 32, 8, 4),
    strassen_int8=Tiles(128, 32, 8, 4),
)


@functools.cache
def tuning(device: torch.device) -> Tuning:
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return HOPPER if hopper else PORTABLE


@functools.cache
def sm_count(device: torch.device) -> int:
    """Triton's interpreter, which runs on CPU tensors, counts as one."""
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 1
    )


@functools.cache
def supports_pdl(device: torch.device) -> bool:
    """From Hopper on, a kernel can start while the one before it still runs, and wait for it in `gdc_wait`."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


def tile_count(size: int) -> int:
    return (size + twell.TILE - 1) // twell.TILE
