"""Measure time, peak memory and energy, on a GPU or a CPU.

`now` is a clock for long stretches of work. `median_ms` compares calls one run at a time, and
`sustained_ms` compares them under a load that lasts long enough for a GPU to throttle. `SpanTimer`
times parts of a loop without holding it up.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_SUSTAINED_ROUNDS = 4
# Calls shorter than this cannot keep a GPU busy when they are launched back to back.
_MIN_SUSTAINED_MS = 3.0
_SHORT_CALL_REPEATS = 15
# One early call may load kernels or tune itself, and must not pass for the usual time.
_ESTIMATE_REPEATS = 3
# The side of the square GEMM that `median_ms` queues ahead of each timed call.
_FILLER_SIZE = 12288


# Time


def now(device: torch.device) -> float:
    """Wait for `device` to finish its queued work, and return the time in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class SpanTimer:
    """Times the work that a device is given between each `start` and `stop`, without waiting."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._starts: list[Any] = []
        self._stops: list[Any] = []

    def start(self) -> None:
        self._starts.append(self._mark())

    def stop(self) -> None:
        self._stops.append(self._mark())

    def _mark(self) -> torch.cuda.Event | float:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def mean_ms(self) -> float:
        """Wait for the device, and return the mean length of the spans."""
        spans = zip(self._starts, self._stops, strict=True)
        if self._device.type != "cuda":
            return statistics.fmean((stop - start) * 1e3 for start, stop in spans)
        torch.cuda.synchronize(self._device)
        return statistics.fmean(start.elapsed_time(stop) for start, stop in spans)


def median_ms(
    calls: Sequence[Callable[[], object]], device: torch.device, repeats: int
) -> list[float]:
    """Return the median time of each call in milliseconds, after one run to warm it up.

    The calls are interleaved, so that all of them see the same clock speed and temperature. On a
    GPU each is queued behind a large GEMM. As inside a model, the L2 cache is then cold and the
    launch overhead is hidden.

    Args:
        calls: The functions to compare.
        device: The device that they run on.
        repeats: How many times each call is timed.
    """
    for call in calls:
        call()
    if device.type == "cuda":
        filler = torch.randn(_FILLER_SIZE, _FILLER_SIZE, device=device, dtype=torch.bfloat16)
        events = [[_queue_timed_call(call, filler) for call in calls] for _ in range(repeats)]
        torch.cuda.synchronize(device)
        rounds = [[start.elapsed_time(end) for start, end in pairs] for pairs in events]
    else:
        rounds = [[_wall_ms(call) for call in calls] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _wall_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def _queue_timed_call(
    call: Callable[[], object], filler: torch.Tensor
) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    """Queue a GEMM of `filler` and then `call`, and return the events before and after `call`."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.mm(filler, filler)
    start.record()
    call()
    end.record()
    return start, end


def sustained_ms(
    calls: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> list[list[float]]:
    """Return the milliseconds of each call in each of four rounds, indexed [call][round].

    A GPU lowers its clock only after some time at its power limit. So each call is repeated without
    a pause, and only the second half of its runs is timed. Calls that are too short to keep a GPU
    busy are timed by `median_ms` instead.

    Args:
        calls: The functions to compare.
        device: The device that they run on.
        seconds: How long each call is repeated in each round.
    """
    estimates_ms = median_ms(calls, device, _ESTIMATE_REPEATS)
    if device.type == "cuda" and max(estimates_ms) < _MIN_SUSTAINED_MS:
        rounds = [median_ms(calls, device, _SHORT_CALL_REPEATS) for _ in range(_SUSTAINED_ROUNDS)]
        return [list(times) for times in zip(*rounds, strict=True)]

    half_ms = 500 * seconds
    times_ms: list[list[float]] = [[] for _ in calls]
    order = list(range(len(calls)))
    for _ in range(_SUSTAINED_ROUNDS):
        for index in order:
            count = max(round(half_ms / estimates_ms[index]), 1)
            times_ms[index].append(_mean_ms_after_warmup(calls[index], device, count))
        order.reverse()  # so that a drift in temperature favours no call
    return times_ms


def _mean_ms_after_warmup(call: Callable[[], object], device: torch.device, count: int) -> float:
    """Run `call` `count` times untimed, and return its mean time over `count` more runs."""
    for _ in range(count):
        call()
    start = now(device)
    for _ in range(count):
        call()
    return (now(device) - start) * 1e3 / count


# Memory and energy


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes of all tensors on a GPU, or the process's peak RSS on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # Linux reports KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def joules(device: torch.device) -> float | None:
    """Return the energy that the whole GPU board has used so far, or None if NVML cannot tell.

    The counter is updated only a few times a second.
    """
    if device.type != "cuda" or torch.version.hip:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(device).uuid
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3  # from millijoules
    except pynvml.NVMLError:
        return None
