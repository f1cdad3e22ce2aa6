"""Launch the CUDA kernels for weights in the three-layer format, on any GPU from Ampere on.

csrc/spmm.cu multiplies such a weight with a few tokens, and csrc/three_layer_expand.cu unpacks it.
Their headers describe the kernels.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.formats.three_layer import ThreeLayer
from sparsetrain.formats.two_of_four import TILE_SIZE, tile_count
from sparsetrain.kernels import cuda
from sparsetrain.kernels.tiling import sm_count

MAX_TOKENS = 64
"""The most tokens that one pass over the weight multiplies."""
_TOKENS_PER_LAUNCH = 64 * MAX_TOKENS  # This bounds the fp32 scratch of the partial sums.

# These must agree with the CUDA sources.
_TILE_BYTES = 5632  # TILE_BYTES of three_layer.cuh
_SURPLUS_BYTES = 4096  # MATRIX_BYTES of three_layer.cuh
_EXPAND_WARPS = 4  # WARPS of three_layer_expand.cu
_OUTPUTS_PER_ADD_BLOCK = 256 * 4  # ADD_THREADS of spmm.cu, with four outputs each

# The (warps_m, warps_k, stages) to try, with the fastest on an H100 first. Fewer warps along M
# leave fewer partial sums to add up, but share each tile of x less, and so need more shared memory.
_CANDIDATE_SHAPES = ((1, 8, 3), (2, 4, 3), (4, 2, 3), (4, 2, 2), (4, 1, 3), (4, 1, 2))


class SpmmBlockShape(NamedTuple):
    """The shape of a thread block of spmm.cu, which is fixed when the kernel is compiled."""

    warps_m: int
    """The warps along the weight's rows."""
    warps_k: int
    """The warps along the weight's columns."""
    stages: int
    """The pipeline stages in shared memory."""
    token_octets: int
    """The tokens / 8, rounded up to a power of two."""

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory that a block needs."""
        warps = self.warps_m * self.warps_k
        x_tile_bytes = 8 * self.token_octets * TILE_SIZE * 2
        stage_bytes = warps * _TILE_BYTES + self.warps_k * x_tile_bytes
        return self.stages * stage_bytes + warps * _SURPLUS_BYTES

    def defines(self) -> dict[str, int]:
        """Return the macros with which spmm.cu is compiled for this shape."""
        return {
            "WARPS_M": self.warps_m,
            "WARPS_K": self.warps_k,
            "STAGES": self.stages,
            "TOKEN_OCTETS": self.token_octets,
        }


@functools.cache
def choose_block_shape(tokens: int, shared_limit: int) -> SpmmBlockShape:
    """Return the fastest shape for so many tokens that fits in `shared_limit` bytes."""
    token_octets = 1 << (ceil_div(tokens, 8) - 1).bit_length()
    shapes = (SpmmBlockShape(*candidate, token_octets) for candidate in _CANDIDATE_SHAPES)
    return next(shape for shape in shapes if shape.shared_bytes <= shared_limit)


def _weight_arguments(weight: ThreeLayer) -> dict[str, Tensor]:
    """Return the weight's tensors, by the names of the kernels' parameters."""
    values, positions, distances, residual, starts = weight._tensors()
    return {
        "values": values,
        "positions": positions,
        "distances": distances,
        "residual": residual,
        "starts": starts,
    }


def spmm(x: Tensor, weight: ThreeLayer, bias: Tensor | None) -> Tensor:
    """Return x weightᵀ + bias as [tokens, rows]. All are bf16 or all fp16, and none is empty.

    Args:
        x: [tokens, columns], with any strides.
        weight: [rows, columns].
        bias: [rows], or None.
    """
    if len(x) > _TOKENS_PER_LAUNCH:
        return torch.cat([spmm(part, weight, bias) for part in x.split(_TOKENS_PER_LAUNCH)])
    rows, columns = weight.shape
    # The kernel copies x 16 bytes at a time. Padding always makes a new, aligned tensor, even if it
    # adds no column.
    if columns % 8 or not x.is_contiguous() or x.data_ptr() % 16:
        x = F.pad(x, (0, -columns % 8)).contiguous()
    if bias is not None:
        bias = bias.contiguous()
    tokens, columns = x.shape
    passes = ceil_div(tokens, MAX_TOKENS)
    shape = choose_block_shape(min(tokens, MAX_TOKENS), cuda.shared_limit(x.device))
    defines = shape.defines()
    strips = ceil_div(tile_count(rows), shape.warps_m)
    steps = strips * ceil_div(tile_count(columns), shape.warps_k)
    blocks = min(max(sm_count(x.device) // passes, 1), steps)  # of one pass

    # A block writes its partial sums for a strip into the slot block + strip.
    slots = blocks + strips - 1
    partial_sums = x.new_empty(slots, tokens, shape.warps_m * TILE_SIZE, dtype=torch.float32)
    y = x.new_empty(tokens, round_up(rows, 4))  # The kernel writes four outputs at a time.
    shared_arguments = {
        "partial_sums": partial_sums,
        "tokens": tokens,
        "rows": rows,
        "columns": columns,
        "blocks": blocks,
    }
    cuda.launch(
        "spmm",
        x,
        grid=passes * blocks,
        shared_bytes=shape.shared_bytes,
        defines=defines,
        pdl=True,
        arguments={"x": x, **_weight_arguments(weight), **shared_arguments},
    )
    cuda.launch(
        "spmm.add_slots",
        x,
        grid=ceil_div(y.numel(), _OUTPUTS_PER_ADD_BLOCK),
        defines=defines,
        pdl=True,
        arguments={"bias": bias, "y": y, **shared_arguments},
    )
    return y if rows % 4 == 0 else y[:, :rows].contiguous()


def expand(weight: ThreeLayer) -> Tensor:
    """Return `weight.to_dense()`, as a slice of a matrix that is padded to whole tiles."""
    rows, columns = weight.shape
    weight_arguments = _weight_arguments(weight)
    values = weight_arguments["values"]
    tiles = len(values)
    dense = values.new_empty(round_up(rows, TILE_SIZE), round_up(columns, TILE_SIZE))
    cuda.launch(
        "three_layer_expand",
        dense,
        grid=ceil_div(tiles, _EXPAND_WARPS),
        shared_bytes=_EXPAND_WARPS * (_TILE_BYTES + _SURPLUS_BYTES),
        arguments={
            **weight_arguments,
            "dense": dense,
            "tiles": tiles,
            "k_tiles": tile_count(columns),
        },
    )
    return dense.as_strided((rows, columns), dense.stride())
