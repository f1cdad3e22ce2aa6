"""How the kernels' work is tiled: the fixed tile sizes, the tuned ones, and the GPU's properties.

`TILE` and `GROUP` are part of the sparse FFN's data layouts, and are the same on every GPU. The
block sizes of the Triton GEMMs are tuned, and `tuning` chooses a set of them for a device.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.formats import twell

TILE = tl.constexpr(twell.TILE)
"""The number of tokens in a token tile, and of neurons in a TwELL tile.

It is also the BLOCK_M of the Triton GEMMs, and unions are padded to a multiple of it.
"""
GROUP = tl.constexpr(64)
"""The number of neurons that share one union of tokens in the weight gradients."""


def tile_count(size: int) -> int:
    """Return how many tiles of `TILE` cover `size` tokens or neurons."""
    return ceil_div(size, twell.TILE)


class GemmConfig(NamedTuple):
    """The launch configuration of one Triton GEMM."""

    block_n: int
    """The width of the output tile that a program computes."""
    block_k: int
    """How much of the reduction dimension K one step of the main loop covers."""
    num_warps: int
    num_stages: int


class GpuTuning(NamedTuple):
    """The configurations of the Triton GEMMs for one kind of GPU."""

    tma: bool
    """Whether dense operands are loaded by TMA, and not by `cp.async`. See block_loads.py."""
    gate: GemmConfig
    """For `twell_gate`."""
    gate_programs_per_sm: int | None
    """How many persistent programs `twell_gate` launches for each SM, or None for one per tile."""
    sample: GemmConfig
    """For `union_sample`."""
    sample_programs_per_tile: int
    """How many programs of `union_sample` share one token tile's union, at most."""
    rows: GemmConfig
    """For `union_rows`."""
    paired_columns: GemmConfig
    """For `union_columns`, where one launch computes the gradients of both gate and up."""
    columns: GemmConfig
    """For `union_columns`, where a launch computes one gradient."""
    gram: GemmConfig
    """For `gram_triangle`."""


HOPPER = GpuTuning(
    tma=True,
    gate=GemmConfig(block_n=128, block_k=64, num_warps=4, num_stages=3),
    gate_programs_per_sm=2,
    sample=GemmConfig(block_n=128, block_k=64, num_warps=8, num_stages=3),
    sample_programs_per_tile=16,
    rows=GemmConfig(block_n=256, block_k=64, num_warps=8, num_stages=5),
    paired_columns=GemmConfig(block_n=256, block_k=64, num_warps=8, num_stages=5),
    columns=GemmConfig(block_n=128, block_k=64, num_warps=4, num_stages=7),
    gram=GemmConfig(block_n=256, block_k=64, num_warps=8, num_stages=4),
)
# These fit in the 99 KiB of shared memory that every GPU from Ampere on gives a thread block.
PORTABLE = GpuTuning(
    tma=False,
    gate=GemmConfig(block_n=128, block_k=32, num_warps=4, num_stages=3),
    # The GPU then hands each tile to a free SM, so SMs that NCCL holds delay no tile.
    gate_programs_per_sm=None,
    sample=GemmConfig(block_n=128, block_k=32, num_warps=4, num_stages=3),
    sample_programs_per_tile=16,
    rows=GemmConfig(block_n=128, block_k=32, num_warps=4, num_stages=7),
    paired_columns=GemmConfig(block_n=128, block_k=32, num_warps=4, num_stages=5),
    columns=GemmConfig(block_n=128, block_k=64, num_warps=4, num_stages=5),
    gram=GemmConfig(block_n=256, block_k=64, num_warps=8, num_stages=3),
)


def tuning_for_capability(major: int) -> GpuTuning:
    """Return the GEMM configurations for a compute capability: Hopper's, or the portable ones."""
    return HOPPER if major == 9 else PORTABLE._replace(tma=major > 9)


@functools.cache
def tuning(device: torch.device) -> GpuTuning:
    """Return the GEMM configurations for `device`. Triton's interpreter gets the portable ones."""
    if device.type != "cuda":
        return PORTABLE
    return tuning_for_capability(torch.cuda.get_device_capability(device)[0])


@functools.cache
def sm_count(device: torch.device) -> int:
    """Return the GPU's number of SMs. Triton's interpreter, which runs on a CPU, counts as one."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def supports_pdl(device: torch.device) -> bool:
    """Return whether the GPU has programmatic dependent launch (PDL), as all from Hopper on do.

    With PDL a kernel can start while the one before it still runs. It must then call `gdc_wait`
    before it reads anything that the earlier kernel writes.
    """
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
