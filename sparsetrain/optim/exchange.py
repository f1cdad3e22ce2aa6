"""Bring each block's gradient to the rank that owns the block, and its update to the weights.

`ReplicatedExchange` serves one process and DDP, `FlatExchange` serves ZeRO, and `DTensorExchange`
serves FSDP2. blocks.py explains blocks, batches and rounds.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.dtensors import local_tensor
from sparsetrain.optim.blocks import BlockRound, MatrixBlock, matrix_shape


class BlockExchange(Protocol):
    """The communication of a step. Every rank calls it for the same rounds in the same order."""

    def has_gradient(self, parameter: Tensor) -> bool:
        """Return whether `parameter` takes part in this step. All ranks give the same answer."""

    def collect_gradients(self, round_: BlockRound) -> Tensor | list[Tensor]:
        """Return the gradients of this rank's batch.

        They are a new tensor [blocks, rows, columns] in the state's dtype, or a list of views of
        the parameters' own gradients.
        """

    def apply_updates(self, round_: BlockRound, updates: Tensor, decay: Tensor) -> None:
        """Multiply the weights of all the round's blocks by `decay`, and add their updates.

        `updates` [blocks, rows, columns] holds those of this rank's batch.
        """


class ReplicatedExchange(NamedTuple):
    """The exchange for one process or DDP, where every rank has all weights and gradients."""

    rank: int
    process_group: Any
    """None if this process computes all updates itself."""

    def has_gradient(self, parameter: Tensor) -> bool:
        return parameter.grad is not None

    def collect_gradients(self, round_: BlockRound) -> list[Tensor]:
        gradients = []
        for block in round_.batches[self.rank]:
            if block.parameter.grad is None:
                gradients.append(round_.new_empty().zero_())
            else:
                gradients.append(block.select(block.parameter.grad))
        return gradients

    def apply_updates(self, round_: BlockRound, updates: Tensor, decay: Tensor) -> None:
        updates_by_rank = [updates]
        if self.process_group is not None:
            # All-gather needs equal sizes, so every batch is padded to the longest.
            longest = max(map(len, round_.batches))
            updates_by_rank = list(round_.new_empty(len(round_.batches), longest))
            updates_by_rank[self.rank][: len(updates)] = updates
            dist.all_gather(updates_by_rank, updates_by_rank[self.rank], self.process_group)
        for batch, padded_updates in zip(round_.batches, updates_by_rank, strict=True):
            for block, update in zip(batch, padded_updates.unbind(), strict=False):
                if self.has_gradient(block.parameter):
                    weights = block.select(block.parameter)
                    torch.addcmul(update, weights, decay, out=weights)


class ShardSpan(NamedTuple):
    """The elements `start:stop` of a flattened parameter, which one rank holds."""

    start: int
    stop: int
    flat_offset: int
    """Where these elements begin in that rank's flat partition."""


class _FlatRectangle(NamedTuple):
    """A rectangle of a matrix inside a flat partition, described as `as_strided` takes it."""

    parameter: Tensor
    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int

    @property
    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    def select(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


def _overlap(block: MatrixBlock, span: ShardSpan) -> range:
    """Return which elements of the flattened block lie in `span`.

    The block and the span are both in row-major order, so these elements are consecutive.
    """
    height, width = block.shape
    matrix_width = matrix_shape(block.parameter)[1]

    def count_before(matrix_index: int) -> int:
        """Return how many of the block's elements precede an element of the flattened matrix."""
        row, column = divmod(matrix_index, matrix_width)
        in_same_row = min(max(column - block.columns.start, 0), width)
        return min(max((row - block.rows.start) * width + in_same_row, 0), height * width)

    return range(count_before(span.start), count_before(span.stop))


def _overlap_rectangles(block: MatrixBlock, span: ShardSpan) -> Iterator[_FlatRectangle]:
    """Yield where the overlap of a block and a span lies in the flat partition.

    There are at most three rectangles: the end of a row, some whole rows, and the start of a row.
    """
    overlap = _overlap(block, span)
    width = block.shape[1]
    matrix_width = matrix_shape(block.parameter)[1]
    position = overlap.start
    while position < overlap.stop:
        remaining = overlap.stop - position
        row, column = divmod(position, width)
        if column == 0 and remaining >= width:
            shape = (remaining // width, width)
        else:
            shape = (1, min(width - column, remaining))
        matrix_index = (block.rows.start + row) * matrix_width + block.columns.start + column
        offset = span.flat_offset + matrix_index - span.start
        rectangle = _FlatRectangle(block.parameter, shape, strides=(matrix_width, 1), offset=offset)
        yield rectangle
        position += rectangle.numel


class _RoundRoute(NamedTuple):
    """What this rank sends and receives in a round.

    Gradients travel from `shard_parts` to the owners' `batch_parts`, and updates travel back.
    """

    shard_parts: list[_FlatRectangle]
    """The parts of this rank's flat partition that lie in the round's blocks, sorted by owner."""
    shard_counts: list[int]
    """How many elements of `shard_parts` belong to each rank's batch."""
    batch_parts: list[slice]
    """The parts of this rank's flattened batch, sorted by the rank whose partition holds them."""
    batch_counts: list[int]
    """How many elements of `batch_parts` lie in each rank's partition."""


class _ShardedExchange:
    """An exchange in which each rank has a span of each matrix's weights and gradients.

    A round takes two all-to-all collectives. Only that round's gradients are in flight, and each
    element goes only to the rank that needs it.

    Args:
        spans: For each matrix, its span on every rank.
        rank: This process's rank in `process_group`.
        process_group: The ranks that hold the partitions.
    """

    def __init__(
        self, spans: Mapping[Tensor, list[ShardSpan]], rank: int, process_group: Any
    ) -> None:
        self._spans = spans
        self._rank = rank
        self._process_group = process_group
        self._routes: dict[int, _RoundRoute] = {}

    def has_gradient(self, parameter: Tensor) -> bool:
        raise NotImplementedError

    def _flat_weights(self, parameter: Tensor) -> Tensor:
        """Return the contiguous partition that holds this rank's span of `parameter`."""
        raise NotImplementedError

    def _flat_gradients(self, parameter: Tensor) -> Tensor:
        """Return the gradients of `_flat_weights`, in the same layout."""
        raise NotImplementedError

    def collect_gradients(self, round_: BlockRound) -> Tensor:
        route = self._route(round_)
        gradients = round_.new_empty(len(round_.batches[self._rank]))
        outgoing = [part.select(self._flat_gradients(part.parameter)) for part in route.shard_parts]
        received = self._all_to_all(round_, outgoing, route.shard_counts, route.batch_counts)
        sizes = [part.stop - part.start for part in route.batch_parts]
        for part, values in zip(route.batch_parts, received.split(sizes), strict=True):
            gradients.view(-1)[part] = values
        return gradients

    def apply_updates(self, round_: BlockRound, updates: Tensor, decay: Tensor) -> None:
        route = self._route(round_)
        outgoing = [updates.view(-1)[part] for part in route.batch_parts]
        received = self._all_to_all(round_, outgoing, route.batch_counts, route.shard_counts)
        sizes = [rectangle.numel for rectangle in route.shard_parts]
        for rectangle, update in zip(route.shard_parts, received.split(sizes), strict=True):
            if self.has_gradient(rectangle.parameter):
                weights = rectangle.select(self._flat_weights(rectangle.parameter))
                torch.addcmul(update.view_as(weights), weights, decay, out=weights)

    def _route(self, round_: BlockRound) -> _RoundRoute:
        if id(round_) not in self._routes:
            self._routes[id(round_)] = self._plan_route(round_)
        return self._routes[id(round_)]

    def _plan_route(self, round_: BlockRound) -> _RoundRoute:
        route = _RoundRoute(shard_parts=[], shard_counts=[], batch_parts=[], batch_counts=[])
        block_numel = round_.shape[0] * round_.shape[1]
        for peer, peer_batch in enumerate(round_.batches):
            # Find what this rank's partition holds of the peer's blocks.
            rectangles: list[_FlatRectangle] = []
            for block in peer_batch:
                rectangles += _overlap_rectangles(block, self._spans[block.parameter][self._rank])
            route.shard_parts.extend(rectangles)
            route.shard_counts.append(sum(rectangle.numel for rectangle in rectangles))

            # Find what the peer's partition holds of this rank's blocks.
            count = 0
            for index, block in enumerate(round_.batches[self._rank]):
                if overlap := _overlap(block, self._spans[block.parameter][peer]):
                    start = index * block_numel + overlap.start
                    route.batch_parts.append(slice(start, start + len(overlap)))
                    count += len(overlap)
            route.batch_counts.append(count)
        return route

    def _all_to_all(
        self,
        round_: BlockRound,
        parts: list[Tensor],
        send_counts: list[int],
        receive_counts: list[int],
    ) -> Tensor:
        """Pack `parts` into one buffer, exchange it, and return the flat buffer received."""
        outgoing = torch.empty(sum(send_counts), dtype=round_.dtype, device=round_.device)
        incoming = outgoing.new_empty(sum(receive_counts))
        destinations = outgoing.split([part.numel() for part in parts])
        for part, destination in zip(parts, destinations, strict=True):
            destination.view_as(part).copy_(part)
        dist.all_to_all_single(incoming, outgoing, receive_counts, send_counts, self._process_group)
        return incoming


class FlatExchange(_ShardedExchange):
    """The exchange for ZeRO, where a rank keeps its spans of all the matrices in one partition.

    `flat` is that partition, in fp32. Its `.grad` holds the same part of the gradients.
    """

    def __init__(
        self, flat: Tensor, spans: Mapping[Tensor, list[ShardSpan]], rank: int, process_group: Any
    ) -> None:
        super().__init__(spans, rank, process_group)
        self._flat = flat

    def has_gradient(self, parameter: Tensor) -> bool:
        # ZeRO fills in zeros for a missing gradient.
        return True

    def _flat_weights(self, parameter: Tensor) -> Tensor:
        return self._flat

    def _flat_gradients(self, parameter: Tensor) -> Tensor:
        assert self._flat.grad is not None
        return self._flat.grad


class DTensorExchange(_ShardedExchange):
    """The exchange for FSDP2, where a matrix's local tensor is a partition of its own.

    The matrices are sharded along their first dimension, over the ranks of `process_group`.
    """

    def __init__(self, matrices: list[Tensor], process_group: Any) -> None:
        world_size = dist.get_world_size(process_group)
        spans = {matrix: _chunk_spans(matrix.shape, world_size) for matrix in matrices}
        super().__init__(spans, dist.get_rank(process_group), process_group)

    def has_gradient(self, parameter: Tensor) -> bool:
        return parameter.grad is not None

    def _flat_weights(self, parameter: Tensor) -> Tensor:
        return local_tensor(parameter)

    def _flat_gradients(self, parameter: Tensor) -> Tensor:
        if parameter.grad is None:
            return torch.zeros_like(local_tensor(parameter))
        return local_tensor(parameter.grad).contiguous()


def _chunk_spans(shape: torch.Size, world_size: int) -> list[ShardSpan]:
    """Return each rank's span when the first dimension is cut as `torch.chunk` cuts it."""
    chunk_numel = ceil_div(shape[0], world_size) * shape[1:].numel()
    bounds = [min(rank * chunk_numel, shape.numel()) for rank in range(world_size + 1)]
    return [ShardSpan(start, stop, flat_offset=0) for start, stop in itertools.pairwise(bounds)]
