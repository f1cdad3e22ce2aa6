"""Launch spmm.cu and three_layer_expand.cu, on any NVIDIA GPU from Ampere on."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.formats.three_layer import ThreeLayer
from sparsetrain.formats.two_of_four import SIDE, tile_count
from sparsetrain.kernels import cuda
from sparsetrain.kernels.tiling import sm_count

MOST_TOKENS = 64
"""In one pass over the weights."""
_TILE_BYTES, _SURPLUS_BYTES, _EXPANDING_WARPS = 5632, 4096, 4  # as in the sources
_ADDED_BY_A_BLOCK = 256 * 4


class Shape(NamedTuple):
    """Of a block of spmm.cu."""

    BANDS: int
    DEPTHS: int
    STAGES: int
    OCTETS: int

    @property
    def shared(self) -> int:
        warps = self.BANDS * self.DEPTHS
        return (
            self.STAGES * (warps * _TILE_BYTES + self.DEPTHS * self.OCTETS * 16 * SIDE)
            + warps * _SURPLUS_BYTES
        )


@functools.cache
def block_shape(tokens: int, room: int) -> Shape:
    """The fastest on an H100 that fits in `room` bytes. Fewer bands leave fewer sums to add, but share x less."""
    octets = 1 << ((tokens - 1) // 8).bit_length()
    choices = (1, 8, 3), (2, 4, 3), (4, 2, 3), (4, 2, 2), (4, 1, 3), (4, 1, 2)
    return next(shape for choice in choices if (shape := Shape(*choice, octets)).shared <= room)


def _weight_arguments(weight: ThreeLayer) -> dict[str, Tensor]:
    return dict(
        zip(
            ("values", "positions", "distances", "residual", "starts"),
            weight._tensors(),
            strict=True,
        )
    )


def _one_pass(x: Tensor, weight: ThreeLayer, bias: Tensor | None, y: Tensor) -> None:
    (tokens, columns), rows = x.shape, weight.shape[0]
    shape = block_shape(tokens, cuda.shared_limit(x.device))
    strips = -(-tile_count(rows) // shape.BANDS)
    blocks = min(sm_count(x.device), strips * -(-tile_count(columns) // shape.DEPTHS))
    slots = x.new_empty(blocks + strips - 1, tokens, shape.BANDS * SIDE, dtype=torch.float32)
    cuda.launch(
        "spmm",
        x,
        grid=blocks,
        shared_bytes=shape.shared,
        defines=shape._asdict(),
        pdl=True,
        arguments={
            "x": x,
            **_weight_arguments(weight),
            "slots": slots,
            "tokens": tokens,
            "rows": rows,
            "columns": columns,
        },
    )
    cuda.launch(
        "spmm.add_slots",
        x,
        grid=-(-y.numel() // _ADDED_BY_A_BLOCK),
        defines=shape._asdict(),
        pdl=True,
        arguments={
            "slots": slots,
            "bias": bias,
            "y": y,
            "tokens": tokens,
            "rows": rows,
            "columns": columns,
            "blocks": blocks,
        },
    )


def spmm(x: Tensor, weight: ThreeLayer, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs] may have any strides. All three are of one 16-bit type, and none is empty."""
    rows, columns = weight.shape
    if columns % 8 or not x.is_contiguous() or x.data_ptr() % 16:
        x = F.pad(x, (0, -columns % 8)).contiguous()  # always a new tensor
    y = x.new_empty(len(x), rows + -rows % 4)
    for first in range(0, len(x), MOST_TOKENS):
        part = slice(first, first + MOST_TOKENS)
        _one_pass(x[part], weight, None if bias is None else bias.contiguous(), y[part])
    return y[:, :rows].contiguous()


def expand(weight: ThreeLayer) -> Tensor:
    """`weight.to_dense()`, as a slice of a matrix of whole tiles."""
    (rows, columns), tensors = weight.shape, weight._tensors()
    dense, tiles = (
        tensors[0].new_empty(tile_count(rows) * SIDE, tile_count(columns) * SIDE),
        len(tensors[0]),
    )
    blocks, shared = (
        -(-tiles // _EXPANDING_WARPS),
        _EXPANDING_WARPS * (_TILE_BYTES + _SURPLUS_BYTES),
    )
    cuda.launch(
        "three_layer_expand",
        dense,
        grid=blocks,
        shared_bytes=shared,
        arguments={
            **_weight_arguments(weight),
            "dense": dense,
            "tiles": tiles,
            "depths": tile_count(columns),
        },
    )
    return dense[:rows, :columns]
