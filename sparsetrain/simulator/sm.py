"""A discrete-event simulation of the SMs that run spmspv.cu.

Warps queue for their SM's schedulers, shared memory and decoders, and all of them queue for global
memory. A warp is a generator. It yields the cycle at which it next needs something, and is resumed
once no other warp is waiting for an earlier cycle.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsetrain.formats.rlc_csc import STRIP_ROWS
from sparsetrain.simulator.decoder import (
    DECODER_STAGES,
    LANES,
    NO_ROW,
    bank_cycles,
    port_cycles,
    rows_by_lane,
)
from sparsetrain.simulator.workload import UNIT_BYTES, SpmspvWorkload

# A round of the compiled kernel has 90 instructions, and 55 more for each unit that a lane takes.
# How they divide among the phases is our assumption. `_unit_costs` holds 48 of the 55.
_LOAD_INSTRUCTIONS = 20
_FETCH_INSTRUCTIONS = 58
_PREFIX_SUM_INSTRUCTIONS = 12
_SPLIT_INSTRUCTIONS_PER_UNIT = 7
_PREFIX_SUM_SHUFFLES = 6

_SCHEDULERS_PER_SM = 4
_SHARED_LATENCY = 25  # cycles, for shuffles too
_SHARED_BYTES_PER_CYCLE = 128


@dataclass(frozen=True)
class GpuSpec:
    """The simulated GPU, by default an H100. Its fields are keys of `simulate --json`.

    The last four are fitted to the kernel's times at 5120 × 13824, and to nothing else.

    Attributes:
        multiprocessors: The number of SMs.
        ghz: The clock of the SMs.
        tb_per_s: The peak memory bandwidth.
        fixed_us: The time of a call in which every input is zero.
        streaming: The fraction of the peak bandwidth at which packed strips arrive.
        latency: The latency of global memory, in cycles.
        issue: The cycles for which an instruction occupies its scheduler.
    """

    multiprocessors: int = 132
    ghz: float = 1.98
    tb_per_s: float = 3.0
    fixed_us: float = 3.5
    streaming: float = 0.85
    latency: float = 1000
    issue: float = 1.45


@dataclass(frozen=True)
class SimtCoreSpec:
    """A configuration of the Sparse SIMT Core.

    Attributes:
        register_share: The fraction of a strip's rows whose accumulators are in registers.
        stalls: The cycles that a decoder loses on each word of eight runs.
        decoders: The number of decoders in an SM.
        ports: The number of ports for accumulators in a scheduler's register file.
        steps_deleted: Whether decoding and accumulation are free, so that only the multiplications
            are left. This is the experiment of the paper.
    """

    register_share: float = 0.5
    stalls: float = 0.0
    decoders: int = 1
    ports: int = 2
    steps_deleted: bool = False


class SimulationResult(NamedTuple):
    """The result of simulating one call.

    Attributes:
        us: The call's time in microseconds.
        utilization: For each kind of resource, the fraction of cycles in which the busiest worked.
        mean_bank_cycles: The mean cycles of an access to the accumulators in shared memory, or None
            if there was no such access.
    """

    us: float
    utilization: dict[str, float]
    mean_bank_cycles: float | None


class _WarpRound(NamedTuple):
    """The part of a strip that a warp loads at once."""

    units: int
    costs: list[list[float]]  # [units per lane, 3], from `_unit_costs`


class _QueuedResource:
    """A piece of hardware that serves one request at a time, in the order of their arrival."""

    def __init__(self) -> None:
        self.free_at = 0.0
        self.busy_cycles = 0.0

    def use(self, now: float, cycles: float) -> float:
        """Queue a request for `cycles` at the cycle `now`, and return the cycle when it ends."""
        if not cycles:
            return now
        self.free_at = max(now, self.free_at) + cycles
        self.busy_cycles += cycles
        return self.free_at


def _unit_costs(
    workload: SpmspvWorkload, gpu: GpuSpec, core: SimtCoreSpec | None
) -> tuple[np.ndarray, float | None]:
    """Return the cycles that a warp needs to accumulate a unit in each lane, and their bank cycles.

    The first result is [strips, rounds, units per lane, 3]. It holds the scheduler's cycles before
    the accumulators are read from shared memory, its cycles after that, and the cycles of the read.
    The second result is `SimulationResult.mean_bank_cycles`.
    """
    rows = rows_by_lane(
        workload.rows, workload.block_shape.units_per_lane, interleaved=core is not None
    )
    # In a step, every lane handles one entry. From here on, each array has a value for each step.
    has_entry = (rows != NO_ROW).any(-1)
    if core is None:
        # Compute the row and its address, and load. Then convert, multiply-add and store. These
        # instructions are issued even if no lane has an entry.
        shared_cycles = bank_cycles(rows, interleaved=False)
        before_read = np.full(has_entry.shape, 3 * gpu.issue)
        after_read = before_read
    elif core.steps_deleted:
        # Only convert and multiply-add.
        shared_cycles = np.zeros(has_entry.shape)
        before_read = np.zeros(has_entry.shape)
        after_read = np.where(has_entry, 2 * gpu.issue, 0.0)
    else:
        # Take the row from the decoder, and convert. Rows in registers then take one addition.
        # Rows in shared memory take an address and a load, and then a multiply-add and a store.
        in_registers = rows < core.register_share * STRIP_ROWS
        shared_cycles = bank_cycles(np.where(in_registers, NO_ROW, rows), interleaved=True)
        ports = port_cycles(np.where(in_registers, rows, NO_ROW), core.ports)
        take_and_convert = np.where(has_entry, 2 * gpu.issue, 0.0)
        add_to_registers = np.where(ports > 0, np.maximum(ports, gpu.issue), 0.0)
        address_and_load = np.where(shared_cycles > 0, 2 * gpu.issue, 0.0)
        before_read = take_and_convert + add_to_registers + address_and_load
        after_read = address_and_load  # The multiply-add and the store are two instructions too.

    costs = np.stack([before_read, after_read, shared_cycles], -1).sum(-2)
    accesses = shared_cycles[shared_cycles > 0]
    return costs, float(accesses.mean()) if accesses.size else None


class _SimulatedSm:
    """One SM's resources, and the program that each of its warps runs."""

    def __init__(
        self,
        workload: SpmspvWorkload,
        costs: np.ndarray,
        gpu: GpuSpec,
        core: SimtCoreSpec | None,
        memory: _QueuedResource,
    ) -> None:
        self.workload = workload
        self.costs = costs
        self.gpu = gpu
        self.core = core
        self.memory = memory
        self.shared = _QueuedResource()
        self.schedulers = [_QueuedResource() for _ in range(_SCHEDULERS_PER_SM)]
        self.decoders = [_QueuedResource() for _ in range(core.decoders if core else 1)]
        # The sampled SMs get the same fraction of the bandwidth as they have of the bytes.
        bytes_per_ns = 1e3 * gpu.tb_per_s * gpu.streaming
        total_memory_cycles = workload.total_bytes * gpu.ghz / bytes_per_ns
        self.memory_cycles_per_unit = total_memory_cycles / max(int(workload.units.sum()), 1)

    def _split_into_rounds(self, strips: np.ndarray) -> Iterator[_WarpRound]:
        units_per_round = LANES * self.workload.block_shape.units_per_lane
        for strip, units in zip(strips, self.workload.units[strips].tolist(), strict=True):
            for index, done in enumerate(range(0, units, units_per_round)):
                costs = self.costs[strip, index].tolist()
                yield _WarpRound(min(units - done, units_per_round), costs)

    def _decode(self, decoder: _QueuedResource, units: int, now: float) -> list[float]:
        """Queue a round at the Core's decoder, and return when each of a lane's units is ready."""
        units_per_lane = self.workload.block_shape.units_per_lane
        if self.core is None or self.core.steps_deleted:
            return [now] * units_per_lane
        ready_times = []
        for unit in range(units_per_lane):
            words = min(max(units - LANES * unit, 0), LANES)
            last_word_enters = decoder.use(now, words * (1 + self.core.stalls))
            ready_times.append(last_word_enters + DECODER_STAGES - 1)
        return ready_times

    def run_warp(self, warp: int, strips: np.ndarray, now: float) -> Iterator[float]:
        """Simulate a warp that adds up `strips` from cycle `now`, like `accumulate_columns`."""
        gpu = self.gpu
        shape = self.workload.block_shape
        scheduler = self.schedulers[warp % _SCHEDULERS_PER_SM]
        decoder = self.decoders[warp % len(self.decoders)]
        rounds = self._split_into_rounds(strips)
        in_flight: deque[tuple[float, _WarpRound]] = deque()  # with the cycle of their arrival

        def fetch_next_round(now: float) -> Generator[float, None, float]:
            """Start the next round's cp.async. Its instructions run even if no round is left."""
            now = scheduler.use(now, _FETCH_INSTRUCTIONS * gpu.issue)
            yield now
            if fetched := next(rounds, None):
                sent = self.memory.use(now, fetched.units * self.memory_cycles_per_unit)
                in_flight.append((sent + gpu.latency, fetched))
                # Shared memory serves one read of the list of columns, and the copy's writes.
                write_cycles = math.ceil(fetched.units * UNIT_BYTES / _SHARED_BYTES_PER_CYCLE)
                self.shared.use(now, 1 + write_cycles)
            return now

        # Fill the pipeline's stages.
        if len(strips):
            for _ in range(shape.stages):
                now = yield from fetch_next_round(now)

        while in_flight:
            # Wait for the oldest round, and load it from shared memory. A lane's 16 bytes of values
            # take four cycles. Its runs lie UNITS words from the next lane's, which may conflict.
            arrival, current = in_flight.popleft()
            now = max(now, arrival)
            yield now
            now = scheduler.use(now, _LOAD_INSTRUCTIONS * gpu.issue)
            yield now
            load_cycles = shape.units_per_lane * (4 + math.gcd(shape.units_per_lane, LANES))
            now = self.shared.use(now, load_cycles) + _SHARED_LATENCY
            yield now

            # The Core decodes the rows while the warp refills the stage. Without the Core, the warp
            # decodes them itself afterwards, by a prefix sum over its lanes.
            ready_times = self._decode(decoder, current.units, now)
            now = yield from fetch_next_round(now)
            if self.core is None:
                instructions = (
                    _SPLIT_INSTRUCTIONS_PER_UNIT * shape.units_per_lane + _PREFIX_SUM_INSTRUCTIONS
                )
                now = scheduler.use(now, instructions * gpu.issue)
                yield now
                for _ in range(_PREFIX_SUM_SHUFFLES):  # Each needs the result of the one before.
                    now = self.shared.use(now, 1) + _SHARED_LATENCY
                    yield now

            # For each unit, read the accumulators, add to them, and write them back.
            for ready, costs in zip(ready_times, current.costs, strict=True):
                before_read, after_read, shared_cycles = costs
                now = max(now, ready)
                yield now
                now = scheduler.use(now, before_read)
                yield now
                if shared_cycles:
                    now = self.shared.use(now, shared_cycles) + _SHARED_LATENCY
                    yield now
                now = scheduler.use(now, after_read)
                yield now
                self.shared.use(now, shared_cycles)  # The warp does not wait for its writes.


def _run_warps(sms: list[_SimulatedSm], workload: SpmspvWorkload, gpu: GpuSpec) -> float:
    """Run each SM's thread block to its end, and return the cycle at which the last warp ends."""
    remaining_scans = [iter(schedule) for schedule in workload.schedules]
    running_warps = [0] * len(sms)
    # An event is (cycle, sequence number, SM, warp). The number breaks ties by order of arrival.
    events: list[tuple[float, int, int, Iterator[float]]] = []
    sequence = itertools.count()

    def start_next_scan(sm: int, now: float) -> None:
        for warp, strips in enumerate(next(remaining_scans[sm], ())):
            running_warps[sm] += 1
            heapq.heappush(events, (now, next(sequence), sm, sms[sm].run_warp(warp, strips, now)))

    # The loads of a block's first scan are part of `GpuSpec.fixed_us`.
    now = 0.0
    for sm in range(len(sms)):
        start_next_scan(sm, now)
    while events:
        now, _, sm, warp = heapq.heappop(events)
        resume_at = next(warp, None)
        if resume_at is not None:
            heapq.heappush(events, (resume_at, next(sequence), sm, warp))
            continue
        # The warp has reached the block's barrier. The last to do so starts the next scan.
        running_warps[sm] -= 1
        if running_warps[sm] == 0:
            start_next_scan(sm, now + gpu.latency)
    return now


def simulate(workload: SpmspvWorkload, gpu: GpuSpec, core: SimtCoreSpec | None) -> SimulationResult:
    """Simulate one call with the Sparse SIMT Core or, if `core` is None, the kernel as it is."""
    costs, mean_bank_cycles = _unit_costs(workload, gpu, core)
    memory = _QueuedResource()
    sms = [_SimulatedSm(workload, costs, gpu, core, memory) for _ in workload.schedules]
    cycles = _run_warps(sms, workload, gpu)

    resources_by_kind = {
        "memory": [memory],
        "schedulers": [scheduler for sm in sms for scheduler in sm.schedulers],
        "shared": [sm.shared for sm in sms],
        "decoder": [decoder for sm in sms for decoder in sm.decoders],
    }
    utilization = {
        kind: max(resource.busy_cycles for resource in resources) / max(cycles, 1)
        for kind, resources in resources_by_kind.items()
    }
    return SimulationResult(gpu.fixed_us + cycles / gpu.ghz / 1e3, utilization, mean_bank_cycles)
