"""The indices that let tensor cores skip zeros, built without telling the host any size.

An *owner* is a tile of tokens or a group of neurons. Its *union* lists the neurons that any of
its tokens fired, or the tokens on which any of its neurons fired.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.tiling import TILE


class Unions(NamedTuple):
    members: Tensor
    """[owners, capacity], int32: ascending, then zeros up to a multiple of TILE."""
    positions: Tensor
    """[owners, capacity], int32: how many members come before each index."""
    lengths: Tensor
    """[owners], int32."""


@triton.jit
def clear(
    start: tl.tensor, size: tl.tensor, first: tl.tensor, step: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Zero every `step`-th chunk of `size` elements, from chunk `first` on."""
    for offset in range(first * CHUNK, size, step * CHUNK):
        at = tl.multiple_of(offset, CHUNK) + tl.arange(0, CHUNK)
        tl.store(start + at, 0, at < size)


@triton.jit
def build_unions_kernel(
    flags: tl.tensor,
    members: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    capacity: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * capacity
    length = 0
    for start in range(0, capacity, CHUNK):
        index = start + tl.arange(0, CHUNK)
        flag = (tl.load(flags + row + index, index < capacity, 0) != 0).to(tl.int32)
        position = length + tl.cumsum(flag, 0) - flag
        tl.store(positions + row + index, position, index < capacity)
        tl.store(members + row + position, index, flag != 0)
        length += tl.sum(flag)
    padding = length + tl.arange(0, TILE)
    tl.store(members + row + padding, 0, padding < tl.cdiv(length, TILE) * TILE)
    tl.store(lengths + tl.program_id(0), length)


def empty_unions(like: Tensor, owners: int, capacity: int) -> Unions:
    shapes = (owners, capacity), (owners, capacity), (owners,)
    return Unions(*(like.new_empty(shape, dtype=torch.int32) for shape in shapes))


def build_unions(flags: Tensor, unions: Unions | None = None) -> Unions:
    """List the non-zero columns in each row of `flags`, whose width is a multiple of TILE."""
    owners, capacity = flags.shape
    unions = unions or empty_unions(flags, owners, capacity)
    build_unions_kernel[(owners,)](flags, *unions, capacity, 8192, num_warps=16)
    return unions


@triton.jit
def rank_neurons_kernel(
    firing: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    NEURONS: tl.constexpr,
    BN: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    neuron = tl.program_id(0) * BN + tl.arange(0, BN)
    own = tl.load(firing + neuron, neuron < NEURONS, 0)
    ahead = tl.zeros((BN, CHUNK), tl.int32)
    for start in range(0, NEURONS, CHUNK):
        other = start + tl.arange(0, CHUNK)
        count = tl.load(firing + other, other < NEURONS, -1)
        ahead += (
            count[None, :] + (other[None, :] < neuron[:, None]).to(tl.int32) > own[:, None]
        ).to(tl.int32)
    rank = tl.sum(ahead, 1)
    tl.store(ranks + neuron, rank, neuron < NEURONS)
    tl.store(order + rank, neuron, neuron < NEURONS)


def rank_neurons(firing: Tensor, ranks: Tensor, order: Tensor) -> None:
    """Sort neurons by falling count, ties by index. Comparing all pairs takes one short launch."""
    per_program = 4
    rank_neurons_kernel[(triton.cdiv(len(firing), per_program),)](
        firing, ranks, order, len(firing), per_program, 2048
    )
