"""Cut weight matrices into blocks, assign the blocks to ranks, and hold their optimizer state.

A *block* is a rectangle of a matrix, or the whole of it. One rank *owns* each block: it alone keeps
the block's state and computes its update. A rank processes equal-shaped blocks together as a
*batch*. In a *round* every rank processes one batch, and the ranks then exchange their updates.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.nn.shards import full_shape
from sparsetrain.ops.dtypes import accumulator_dtype

# Blocks start at multiples of a GEMM kernel's tile where the block size allows it.
_GEMM_TILE = 128

# This bounds all ranks' batches together, since under DDP every rank receives all their updates.
_MAX_ROUND_NUMEL = 2**27

BlockStates = dict[str, dict[str, Tensor]]
"""The optimizer state of one matrix, as {block name: {state name: tensor}}."""


def matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """Return the (rows, columns) of the matrix that a parameter is treated as.

    More than two dimensions are folded into the most nearly square matrix. A vector is one row.
    """
    shape = full_shape(parameter)
    folds = [(shape[:dim].numel(), shape[dim:].numel()) for dim in range(1, len(shape))]
    return max(folds, key=min, default=(1, shape.numel()))


def is_matrix(parameter: Tensor) -> bool:
    """Return whether a parameter has more than one row and more than one column."""
    return min(matrix_shape(parameter)) > 1


class MatrixBlock(NamedTuple):
    """A rectangle of a weight matrix."""

    parameter: Tensor
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def name(self) -> str:
        """The block's key in a state dict, such as `0:1024,1024:2048`. It names no rank."""
        return f"{self.rows.start}:{self.rows.stop},{self.columns.start}:{self.columns.stop}"

    def select(self, tensor: Tensor) -> Tensor:
        """Return this block of a tensor that has the parameter's shape, such as its gradient."""
        matrix = tensor if tensor.dim() == 2 else tensor.reshape(matrix_shape(tensor))
        return matrix[self.rows, self.columns]


def _count_parts(length: int, block_size: int | None) -> int:
    return 1 if block_size is None else max(length // block_size, 1)


def split_dimension(length: int, block_size: int | None) -> list[slice]:
    """Split a dimension into as many nearly equal parts as can each be `block_size` or longer.

    If `block_size` is a multiple of the GEMM tile, each part starts at one. If it is None, the
    dimension stays whole.
    """
    part_count = _count_parts(length, block_size)
    alignment = math.gcd(block_size or 1, _GEMM_TILE)
    units_per_part, longer_parts = divmod(length // alignment, part_count)
    starts = [
        (index * units_per_part + min(index, longer_parts)) * alignment
        for index in range(part_count)
    ]
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, length])]


def split_matrix(parameter: Tensor, block_size: int | None) -> list[MatrixBlock]:
    """Return the blocks of a matrix in row-major order."""
    height, width = matrix_shape(parameter)
    grid = itertools.product(
        split_dimension(height, block_size), split_dimension(width, block_size)
    )
    return [MatrixBlock(parameter, rows, columns) for rows, columns in grid]


def count_blocks(parameter: Tensor, block_size: int | None) -> int:
    """Return how many blocks `split_matrix` would make, without making them."""
    return math.prod(_count_parts(length, block_size) for length in matrix_shape(parameter))


class BlockRound(NamedTuple):
    """Blocks of one shape, state dtype and device that the ranks process at the same time."""

    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    batches: list[list[MatrixBlock]]
    """The blocks that each rank owns, indexed by rank."""

    def new_empty(self, *leading: int) -> Tensor:
        """Return an uninitialized tensor [*leading, rows, columns] in the state's dtype."""
        return torch.empty(*leading, *self.shape, dtype=self.dtype, device=self.device)


def schedule_rounds(
    matrices: list[Tensor],
    block_size: int | None,
    world_size: int,
    scratch_numel: Callable[[int, int], int],
    max_batch_numel: int,
) -> list[BlockRound]:
    """Cut matrices into blocks, and assign the blocks to ranks and rounds.

    Blocks of each shape are assigned round-robin, so every rank gets its share of every shape.

    Args:
        matrices: The parameters to cut.
        block_size: The shortest side that a cut may leave, or None to keep the matrices whole.
        world_size: The number of ranks.
        scratch_numel: Returns the elements in the largest temporary tensor that a block of (rows,
            columns) needs.
        max_batch_numel: The most that `scratch_numel` may add up to in a batch of several blocks.
    """
    batchable = defaultdict(list)
    for parameter in matrices:
        for block in split_matrix(parameter, block_size):
            key = block.shape, accumulator_dtype(parameter.dtype), parameter.device
            batchable[key].append(block)

    batch_numel = min(max_batch_numel, _MAX_ROUND_NUMEL // world_size)
    rounds = []
    # Each shape starts on the rank after the one where the last shape ended.
    first_rank = 0
    for (shape, dtype, device), blocks in batchable.items():
        blocks_per_round = world_size * max(batch_numel // scratch_numel(*shape), 1)
        for start in range(0, len(blocks), blocks_per_round):
            chunk = blocks[start : start + blocks_per_round]
            batches = [
                chunk[(rank - first_rank) % world_size :: world_size] for rank in range(world_size)
            ]
            rounds.append(BlockRound(shape, dtype, device, batches))
        first_rank = (first_rank + len(blocks)) % world_size
    return rounds


class _BlockLocation(NamedTuple):
    block: MatrixBlock
    round_index: int
    owner_rank: int
    index_in_batch: int


class BlockAssignment:
    """The rounds of a set of matrices, with the optimizer state of the blocks that this rank owns.

    A batch keeps each kind of state in one stacked tensor, which is allocated when any of its
    blocks first needs it. The state of a single block is a view into these stacks.

    Args:
        matrices: The parameters that `rounds` covers.
        block_size: The block size with which `rounds` was scheduled.
        rounds: The result of `schedule_rounds`.
        state_shapes: Returns the shape of each state tensor for a block of (rows, columns).
        process_group: The ranks that divide the blocks, or None in a single process.
    """

    exchange: Any = None
    """The optimizer may keep the `BlockExchange` of these rounds here."""

    def __init__(
        self,
        matrices: list[Tensor],
        block_size: int | None,
        rounds: list[BlockRound],
        state_shapes: Callable[[int, int], dict[str, tuple[int, ...]]],
        process_group: Any,
    ) -> None:
        self.block_size = block_size
        self.rounds = rounds
        self.rank = 0 if process_group is None else dist.get_rank(process_group)
        self._state_shapes = state_shapes
        self._process_group = process_group
        self._batch_states: dict[int, dict[str, Tensor]] = {}
        self._locations: dict[Tensor, list[_BlockLocation]] = {matrix: [] for matrix in matrices}
        for round_index, round_ in enumerate(rounds):
            for owner_rank, batch in enumerate(round_.batches):
                for index_in_batch, block in enumerate(batch):
                    location = _BlockLocation(block, round_index, owner_rank, index_in_batch)
                    self._locations[block.parameter].append(location)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._locations

    @property
    def matrices(self) -> list[Tensor]:
        return list(self._locations)

    def owned_blocks(self, matrix: Tensor) -> list[MatrixBlock]:
        """Return the blocks of `matrix` that this rank owns."""
        return [location.block for location in self._owned_locations(matrix)]

    def batch_state(self, round_index: int) -> dict[str, Tensor]:
        """Return the state of this rank's batch in a round, as tensors [blocks, ...]."""
        if round_index not in self._batch_states:
            round_ = self.rounds[round_index]
            block_count = len(round_.batches[self.rank])
            self._batch_states[round_index] = self._new_state(round_, block_count)
        return self._batch_states[round_index]

    def block_states(self, matrix: Tensor) -> BlockStates:
        """Return views of the state of the blocks of `matrix` that this rank owns."""
        return {
            location.block.name: self._block_state(location)
            for location in self._owned_locations(matrix)
        }

    def reset_block_states(self, matrix: Tensor) -> BlockStates:
        """Zero the state of the blocks of `matrix` that this rank owns, and return views of it."""
        states = self.block_states(matrix)
        if states:
            torch._foreach_zero_([tensor for state in states.values() for tensor in state.values()])
        return states

    def gather_block_states(self, matrix: Tensor) -> BlockStates:
        """Send the state of the other ranks' blocks of `matrix` to the host memory of rank 0.

        Every rank must call it. Rank 0 returns what it received, and the others an empty dict.
        """
        received: BlockStates = {}
        for location in self._locations[matrix]:
            if location.owner_rank == 0:
                continue
            if self.rank == location.owner_rank:
                for tensor in self._block_state(location).values():
                    dist.send(tensor, group=self._process_group, group_dst=0)
            elif self.rank == 0:
                state = self._new_state(self.rounds[location.round_index])
                for tensor in state.values():
                    dist.recv(tensor, group=self._process_group, group_src=location.owner_rank)
                received[location.block.name] = {name: t.cpu() for name, t in state.items()}
        return received

    def _owned_locations(self, matrix: Tensor) -> list[_BlockLocation]:
        locations = self._locations[matrix]
        return [location for location in locations if location.owner_rank == self.rank]

    def _block_state(self, location: _BlockLocation) -> dict[str, Tensor]:
        stacks = self.batch_state(location.round_index)
        return {name: stack[location.index_in_batch] for name, stack in stacks.items()}

    def _new_state(self, round_: BlockRound, *leading: int) -> dict[str, Tensor]:
        return {
            name: torch.zeros((*leading, *shape), dtype=round_.dtype, device=round_.device)
            for name, shape in self._state_shapes(*round_.shape).items()
        }
