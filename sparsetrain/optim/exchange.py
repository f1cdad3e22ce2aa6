"""How a block's gradient reaches the rank that owns it, and how its update reaches the weights."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.optim.blocks import Block, Round, matrix_shape


class Exchange(Protocol):
    """Every rank calls each method, for the same rounds in the same order."""

    def has_gradient(self, parameter: Tensor) -> bool: ...

    def gradients(self, round_: Round) -> Tensor:
        """A new stack, for this rank's batch."""

    def apply(self, round_: Round, updates: Tensor, decay: Tensor) -> None:
        """Multiply the round's weights by `decay`, and add every rank's `updates`."""


class Replicas(NamedTuple):
    """Every rank has all weights and the same gradients: one process, or DDP."""

    rank: int
    ranks: Any
    """The process group, or None."""

    def has_gradient(self, parameter: Tensor) -> bool:
        return parameter.grad is not None

    def gradients(self, round_: Round) -> Tensor:
        blocks = round_.batches[self.rank]
        parts = [
            round_.empty().zero_() if (g := b.parameter.grad) is None else b.of(g) for b in blocks
        ]
        return torch.stack(parts).to(round_.dtype) if parts else round_.empty(0)

    def apply(self, round_: Round, updates: Tensor, decay: Tensor) -> None:
        stacks = [updates]
        if self.ranks is not None:
            stacks = list(round_.empty(len(round_.batches), max(map(len, round_.batches))))
            stacks[self.rank][: len(updates)] = updates
            dist.all_gather(stacks, stacks[self.rank], self.ranks)
        for blocks, stack in zip(round_.batches, stacks, strict=True):
            for block, update in zip(blocks, stack.unbind(), strict=False):
                if self.has_gradient(block.parameter):
                    weights = block.of(block.parameter)
                    torch.addcmul(update, weights, decay, out=weights)


class Span(NamedTuple):
    """The entries of a flattened parameter that one rank holds."""

    start: int
    stop: int
    offset: int
    """Where they begin in that rank's flat tensor."""


class _Patch(NamedTuple):
    """A rectangle in a flat tensor, as `as_strided` takes it."""

    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


def _overlap(block: Block, span: Span) -> range:
    """Which of a block's entries, counted row by row, lie in `span`. They follow each other."""

    def before(entry: int) -> int:
        row, column = divmod(entry, matrix_shape(block.parameter)[1])
        in_row = min(max(column - block.columns.start, 0), width)
        return min(max((row - block.rows.start) * width + in_row, 0), height * width)

    height, width = block.shape
    return range(before(span.start), before(span.stop))


def _patches(block: Block, span: Span) -> Iterator[_Patch]:
    """The overlap: at most the end of a row, whole rows, and the start of a row."""
    entries, width, stride = _overlap(block, span), block.shape[1], matrix_shape(block.parameter)[1]
    at = entries.start
    while left := entries.stop - at:
        row, column = divmod(at, width)
        shape = (1, min(width - column, left)) if column or left < width else (left // width, width)
        first = (block.rows.start + row) * stride + block.columns.start + column
        yield _Patch(shape, (stride, 1), span.offset + first - span.start)
        at += shape[0] * shape[1]


class _Route(NamedTuple):
    """One rank's part in a round's two messages."""

    patches: list[_Patch]
    """What it holds of the blocks, owner by owner."""
    held: list[int]
    """How many numbers that is for each owner."""
    runs: list[slice]
    """Its own flattened batch, holder by holder."""
    owned: list[int]
    """How many numbers that is for each holder."""


class Partitions:
    """Each rank has a flat tensor with its part of the weights, and that part's gradient: ZeRO.

    Only one round's gradients travel at a time, each number to the one rank that needs it.
    """

    def __init__(
        self, flat: Tensor, spans: Mapping[Tensor, list[Span]], rank: int, ranks: Any
    ) -> None:
        """`spans` has each parameter's span on every rank."""
        self._flat, self._spans, self._rank, self._ranks = flat, spans, rank, ranks
        self._routes: dict[int, _Route] = {}

    def _route(self, round_: Round) -> _Route:
        if id(round_) not in self._routes:
            route = self._routes[id(round_)] = _Route([], [], [], [])
            size, mine = round_.shape[0] * round_.shape[1], round_.batches[self._rank]
            for other, blocks in enumerate(round_.batches):
                patches = [
                    patch
                    for b in blocks
                    for patch in _patches(b, self._spans[b.parameter][self._rank])
                ]
                route.patches.extend(patches)
                route.held.append(sum(patch.shape[0] * patch.shape[1] for patch in patches))
                runs = [_overlap(block, self._spans[block.parameter][other]) for block in mine]
                route.runs.extend(
                    slice(i * size + run.start, i * size + run.stop)
                    for i, run in enumerate(runs)
                    if run
                )
                route.owned.append(sum(map(len, runs)))
        return self._routes[id(round_)]

    def _send(self, parts: list[Tensor], sent: list[int], received: list[int]) -> Tensor:
        message, answer = self._flat.new_empty(sum(sent)), self._flat.new_empty(sum(received))
        for part, place in zip(parts, message.split([part.numel() for part in parts]), strict=True):
            place.view_as(part).copy_(part)
        dist.all_to_all_single(answer, message, received, sent, self._ranks)
        return answer

    def has_gradient(self, parameter: Tensor) -> bool:
        return True  # ZeRO fills in zeros

    def gradients(self, round_: Round) -> Tensor:
        route, stack, gradient = (
            self._route(round_),
            round_.empty(len(round_.batches[self._rank])),
            self._flat.grad,
        )
        assert gradient is not None
        answer = self._send(
            [patch.of(gradient) for patch in route.patches], route.held, route.owned
        )
        for run, part in zip(
            route.runs, answer.split([run.stop - run.start for run in route.runs]), strict=True
        ):
            stack.view(-1)[run] = part
        return stack

    def apply(self, round_: Round, updates: Tensor, decay: Tensor) -> None:
        route = self._route(round_)
        answer = self._send([updates.view(-1)[run] for run in route.runs], route.owned, route.held)
        parts = [patch.of(self._flat) for patch in route.patches]
        for weights, update in zip(
            parts, answer.split([part.numel() for part in parts]), strict=True
        ):
            torch.addcmul(update.view_as(weights), weights, decay, out=weights)
