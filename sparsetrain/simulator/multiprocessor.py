"""Warps that take turns at their multiprocessor's schedulers, shared memory and decoders, and all at the memory.

A warp is a generator. It yields the cycle at which it next wants something, and goes on once no other warp is earlier.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsetrain.formats.rlc_csc import STRIP
from sparsetrain.simulator.decoder import LANES, NO_ROW, STAGES, bank_cycles, by_lane, port_cycles
from sparsetrain.simulator.work import UNIT_BYTES, Work

# Instructions, from the compiled kernel: a round has 90 + 55 for each unit. Their division is assumed.
_TAKE, _FETCH, _SCAN, _SPLIT = 20, 58, 12, 7
_SHUFFLES, _SCHEDULERS, _SHARED_LATENCY, _SHARED_WIDTH = 6, 4, 25, 128


@dataclass(frozen=True)
class Gpu:
    """An H100. The last four are fitted to the kernel's times at 5120 × 13824, and to nothing else."""

    multiprocessors: int = 132
    ghz: float = 1.98
    tb_per_s: float = 3.0
    fixed_us: float = 3.5
    """A call in which no column passes."""
    streaming: float = 0.85
    """The share of the bandwidth at which packed strips arrive."""
    latency: float = 1000
    """Of the memory, in cycles."""
    issue: float = 1.45
    """The cycles for which an instruction holds its scheduler."""


@dataclass(frozen=True)
class Core:
    """The extension."""

    register_share: float = 0.5
    stalls: float = 0.0
    """Cycles that a decoder loses for each word."""
    decoders: int = 1
    ports: int = 2
    deleted: bool = False
    """Decoding and accumulation cost nothing, and only the products are left."""


class Outcome(NamedTuple):
    us: float
    busy: dict[str, float]
    """The share of the cycles for which the busiest resource of each kind worked."""
    conflicts: float | None
    """The mean cycles of an access to the sums in shared memory."""


class _Resource:
    """Serves requests in the order in which they come."""

    free = busy = 0.0

    def use(self, now: float, cycles: float) -> float:
        if not cycles:
            return now
        self.free, self.busy = max(now, self.free) + cycles, self.busy + cycles
        return self.free


def _costs(work: Work, gpu: Gpu, core: Core | None) -> tuple[np.ndarray, float | None]:
    """[strips, rounds, units, 3]: a scheduler's cycles before and after the sums are read, and the read's own."""
    rows = by_lane(work.rows, work.shape.UNITS, core is not None)
    steps = (rows != NO_ROW).any(-1)
    if (
        core is None
    ):  # row, address, load; convert, multiply-add, store. Lanes without entries save nothing.
        banks = bank_cycles(rows, False)
        before = after = np.full(steps.shape, 3 * gpu.issue)
    elif core.deleted:  # convert, multiply-add
        banks, before, after = 0 * steps, 0 * steps, 2 * gpu.issue * steps
    else:  # take the row, convert; then add to registers, or address, load; multiply-add, store
        held = rows < core.register_share * STRIP
        banks = bank_cycles(np.where(held, NO_ROW, rows), True)
        ports = port_cycles(np.where(held, rows, NO_ROW), core.ports)
        after = 2 * gpu.issue * (banks > 0)
        before = 2 * gpu.issue * steps + np.maximum(ports, gpu.issue) * (ports > 0) + after
    return np.stack([before, after, banks], -1).sum(-2), float(
        banks[banks > 0].mean()
    ) if banks.any() else None


class _Multiprocessor:
    def __init__(
        self, work: Work, costs: np.ndarray, gpu: Gpu, core: Core | None, memory: _Resource
    ) -> None:
        self.work, self.costs, self.gpu, self.core, self.memory = work, costs, gpu, core, memory
        self.schedulers, self.shared = [_Resource() for _ in range(_SCHEDULERS)], _Resource()
        self.decoders = [_Resource() for _ in range(core.decoders if core else 1)]
        # The sample has as much of the bandwidth as it has of the bytes.
        sampled = max(int(work.units.sum()), 1)
        self.unit_cycles = work.all_bytes * gpu.ghz / (1e3 * gpu.tb_per_s * gpu.streaming) / sampled

    def _rounds(self, strips: np.ndarray) -> Iterator[tuple[int, list[list[float]]]]:
        most = LANES * self.work.shape.UNITS
        for strip, units in zip(strips, self.work.units[strips].tolist(), strict=True):
            for at, done in enumerate(range(0, units, most)):
                yield min(units - done, most), self.costs[strip, at].tolist()

    def warp(self, number: int, strips: np.ndarray, now: float) -> Generator[float, None, None]:
        """`add_columns` of spmspv.cu."""
        gpu, core, shape, shared = self.gpu, self.core, self.work.shape, self.shared
        scheduler, decoder = (
            self.schedulers[number % _SCHEDULERS],
            self.decoders[number % len(self.decoders)],
        )
        rounds, ring = self._rounds(strips), deque[tuple[float, int, list[list[float]]]]()

        def fetch(now: float) -> Generator[float, None, float]:
            yield (now := scheduler.use(now, _FETCH * gpu.issue))
            for units, costs in itertools.islice(rounds, 1):
                ring.append(
                    (self.memory.use(now, units * self.unit_cycles) + gpu.latency, units, costs)
                )
                shared.use(
                    now, 1 + math.ceil(units * UNIT_BYTES / _SHARED_WIDTH)
                )  # the list, and the copy's writes
            return now

        for _ in range(shape.DEPTH if len(strips) else 0):
            now = yield from fetch(now)
        while ring:
            arrival, units, costs = ring.popleft()
            yield (now := max(now, arrival))
            yield (now := scheduler.use(now, _TAKE * gpu.issue))
            # A lane's 16 bytes of values take four cycles, and its runs lie UNITS words from the next lane's.
            yield (
                now := shared.use(now, shape.UNITS * (4 + math.gcd(shape.UNITS, LANES)))
                + _SHARED_LATENCY
            )
            decoded = [now] * shape.UNITS
            if core and not core.deleted:
                words = (min(max(units - LANES * unit, 0), LANES) for unit in range(shape.UNITS))
                decoded = [
                    decoder.use(now, count * (1 + core.stalls)) + STAGES - 1 for count in words
                ]
            now = yield from fetch(now)
            if not core:
                yield (now := scheduler.use(now, (_SPLIT * shape.UNITS + _SCAN) * gpu.issue))
                for _ in range(_SHUFFLES):  # each needs the last one's result
                    yield (now := shared.use(now, 1) + _SHARED_LATENCY)
            for ready, (before, after, banks) in zip(decoded, costs, strict=True):
                yield (now := max(now, ready))
                yield (now := scheduler.use(now, before))
                if banks:
                    yield (now := shared.use(now, banks) + _SHARED_LATENCY)
                yield (now := scheduler.use(now, after))
                shared.use(now, banks)


def simulate(work: Work, gpu: Gpu, core: Core | None) -> Outcome:
    """Without a core, the kernel as it is."""
    (costs, conflicts), memory = _costs(work, gpu, core), _Resource()
    machines, looks = (
        [_Multiprocessor(work, costs, gpu, core, memory) for _ in work.blocks],
        list(map(iter, work.blocks)),
    )
    waiting: list[tuple[float, int, int, Iterator[float]]] = []
    running, order, now = [0] * len(machines), itertools.count(), 0.0

    def look(block: int, now: float) -> None:
        for number, strips in enumerate(next(looks[block], ())):
            running[block] += 1
            heapq.heappush(
                waiting, (now, next(order), block, machines[block].warp(number, strips, now))
            )

    for block in range(len(machines)):
        look(block, 0.0)
    while waiting:
        now, _, block, warp = heapq.heappop(waiting)
        if (then := next(warp, None)) is not None:
            heapq.heappush(waiting, (then, next(order), block, warp))
        else:
            running[block] -= 1
            if not running[block]:  # the block's barrier. Its first look is part of the fixed cost.
                look(block, now + gpu.latency)
    kinds = {
        "memory": [memory],
        "schedulers": [scheduler for machine in machines for scheduler in machine.schedulers],
        "shared": [machine.shared for machine in machines],
        "decoder": [decoder for machine in machines for decoder in machine.decoders],
    }
    busy = {
        kind: max(one.busy for one in resources) / max(now, 1) for kind, resources in kinds.items()
    }
    return Outcome(gpu.fixed_us + now / gpu.ghz / 1e3, busy, conflicts)
