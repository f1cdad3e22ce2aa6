"""How matrices are cut into blocks, and how blocks are batched and dealt to the ranks."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.nn.shards import whole_shape
from sparsetrain.ops.dtypes import accumulator_dtype

_TILE = 128
_MOST_BLOCKS = 2**20
_NUMBERS_IN_A_BATCH, _NUMBERS_IN_A_ROUND = 2**25, 2**27  # they bound the scratch memory


def matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """More than two dimensions are folded into the squarest matrix. A vector is one row."""
    shape = whole_shape(parameter)
    folds = [(shape[:at].numel(), shape[at:].numel()) for at in range(1, len(shape))]
    return max(folds, key=min, default=(1, shape.numel()))


def is_matrix(parameter: Tensor) -> bool:
    return min(matrix_shape(parameter)) > 1


def cut(length: int, size: int) -> list[slice]:
    """As many parts as can each have `size` or more. They are near equal, and in whole tiles if `size` is."""
    unit, count = math.gcd(size, _TILE), max(length // size, 1)
    units, extra = divmod(length // unit, count)
    starts = [(part * units + min(part, extra)) * unit for part in range(count)]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, length])))


class Block(NamedTuple):
    parameter: Tensor
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def name(self) -> str:
        """Among its parameter's blocks, whichever rank holds it."""
        return f"{self.rows.start}:{self.rows.stop},{self.columns.start}:{self.columns.stop}"

    def of(self, whole: Tensor) -> Tensor:
        """This block of a tensor that has the parameter's shape."""
        return (whole if whole.dim() == 2 else whole.reshape(matrix_shape(whole)))[
            self.rows, self.columns
        ]


def blocks_of(parameter: Tensor, size: int) -> list[Block]:
    rows, columns = (cut(length, size) for length in matrix_shape(parameter))
    return [Block(parameter, *place) for place in itertools.product(rows, columns)]


def check_count(matrices: list[Tensor], size: int) -> None:
    count = sum(
        math.prod(max(length // size, 1) for length in matrix_shape(matrix)) for matrix in matrices
    )
    if count > _MOST_BLOCKS:
        raise UserError(
            f"Shampoo's block_size={size} gives {count:,} blocks, over {_MOST_BLOCKS:,}. Raise it."
        )


class Round(NamedTuple):
    """Blocks of one kind that the ranks work on at the same time, each on a batch of its own."""

    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    batches: list[list[Block]]
    """By rank."""

    def empty(self, *count: int) -> Tensor:
        return torch.empty(*count, *self.shape, dtype=self.dtype, device=self.device)


def deal(matrices: list[Tensor], size: int, ranks: int) -> list[Round]:
    """The ranks take the blocks in turns, kind by kind, so each gets its share of every kind."""
    check_count(matrices, size)
    kinds = defaultdict(list)
    for parameter in matrices:
        for block in blocks_of(parameter, size):
            kinds[block.shape, accumulator_dtype(parameter.dtype), parameter.device].append(block)
    rounds, dealt = [], 0
    for (shape, dtype, device), blocks in kinds.items():
        most = ranks * max(
            min(_NUMBERS_IN_A_BATCH, _NUMBERS_IN_A_ROUND // ranks) // max(shape) ** 2, 1
        )
        for start in range(0, len(blocks), most):
            batches = [
                blocks[start + (rank - dealt) % ranks : start + most : ranks]
                for rank in range(ranks)
            ]
            rounds.append(Round(shape, dtype, device, batches))
        dealt += len(blocks)
    return rounds
