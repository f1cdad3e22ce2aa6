"""Clocks and memory gauges that know about a GPU's queue."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch

_SHORT_MS = 3.0


def now(device: torch.device) -> float:
    """Seconds, once the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that tensors have taken on a GPU, or the process's peak on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def median_ms(
    calls: Sequence[Callable[[], object]], device: torch.device, repeats: int
) -> list[float]:
    """Time each call, taking them in turns so that all meet the same clocks and heat.

    On a GPU each is queued behind a large product, as inside a model: L2 is cold, and launches are hidden.
    """
    for call in calls:
        call()
    if device.type != "cuda":
        rounds = [[_wall_ms(call) for call in calls] for _ in range(repeats)]
    else:
        busy = torch.randn(12288, 12288, device=device, dtype=torch.bfloat16)
        spans = [[_queue_timed(call, busy) for call in calls] for _ in range(repeats)]
        torch.cuda.synchronize(device)
        rounds = [[start.elapsed_time(end) for start, end in turn] for turn in spans]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _wall_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def _queue_timed(
    call: Callable[[], object], busy: torch.Tensor
) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.mm(busy, busy)
    start.record()
    call()
    end.record()
    return start, end


def sustained_ms(
    calls: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> list[list[float]]:
    """Return each call's time in each of four rounds, which take the calls in turns, forward and backward.

    A GPU lowers its clock only after some time at its power limit. So a call runs for `seconds` on end,
    and only the second half counts. Calls too short to keep a GPU busy are timed by `median_ms`.
    """
    longest = max(guesses := median_ms(calls, device, 1))
    if device.type == "cuda" and longest < _SHORT_MS:
        return [
            list(times)
            for times in zip(*(median_ms(calls, device, 15) for _ in range(4)), strict=True)
        ]
    found: list[list[float]] = [[] for _ in calls]
    for turn in range(4):
        for index in range(len(calls))[:: -1 if turn % 2 else 1]:
            count = max(round(500 * seconds / guesses[index]), 1)
            for _ in range(count):
                calls[index]()
            start = now(device)
            for _ in range(count):
                calls[index]()
            found[index].append((now(device) - start) * 1e3 / count)
    return found


def joules(device: torch.device) -> float | None:
    """What the whole board has used so far, or None if NVML cannot say. It moves only a few times a second."""
    if device.type != "cuda" or torch.version.hip:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        board = pynvml.nvmlDeviceGetHandleByUUID(
            f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        )
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(board) / 1e3
    except pynvml.NVMLError:
        return None
