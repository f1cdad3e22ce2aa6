"""Run one check in this process, and judge its results and its launches."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.doctor.checks import TORCH, TRITON, Check
from sparsetrain.doctor.trial import Trial
from sparsetrain.kernels import cuda
from sparsetrain.optim.roots import multiplying_in

OK, CANNOT_RUN, WRONG, FAILED = "ok", "cannot run", "wrong", "failed"

_LONGEST_REASON = 2000  # a compiler's errors come in it


@dataclass
class Verdict:
    name: str
    path: str
    status: str
    reason: str | None = None
    error: float | None = None
    """Of the result that came nearest to its limit, or went farthest past it. None if it is not finite."""
    limit: float | None = None
    launched: list[str] = field(default_factory=list)
    seconds: float | None = None


@contextlib.contextmanager
def _noting_launches(launched: list[str], path: str) -> Iterator[None]:
    """For Triton's path, Hopper passes for another GPU, since it would take its own kernels."""
    from triton.runtime.jit import KernelInterface

    launch, bind = cuda.launch, KernelInterface.__getitem__

    def noting_cuda(name: str, *arguments: Any, **switches: Any) -> None:
        launched.append(name)
        launch(name, *arguments, **switches)

    def noting_triton(kernel: Any, grid: Any) -> Any:
        launched.append(kernel.fn.__name__)
        return bind(kernel, grid)

    with (
        mock.patch.object(cuda, "launch", noting_cuda),
        mock.patch.object(KernelInterface, "__getitem__", noting_triton),
        mock.patch.object(cuda, "is_hopper", lambda _: False)
        if path == TRITON
        else contextlib.nullcontext(),
    ):
        yield


def _judge(check: Check, trial: Trial, verdict: Verdict) -> None:
    with (
        warnings.catch_warnings(action="error", category=FallbackWarning),
        contextlib.nullcontext()
        if check.path == TORCH
        else _noting_launches(verdict.launched, check.path),
        devices.device_guard(trial.device),
        multiplying_in("ieee"),
    ):
        worst = max(check.case(trial), key=lambda comparison: comparison.excess)
    verdict.error, verdict.limit = worst.error if math.isfinite(worst.error) else None, worst.limit
    if missing := [kernel for kernel in check.kernels.split() if kernel not in verdict.launched]:
        verdict.status, verdict.reason = (
            FAILED,
            f"another path ran in place of {', '.join(missing)}",
        )
    elif worst.excess > 1:
        verdict.status = WRONG
        verdict.reason = (
            f"the error in {worst.what} is {worst.error:.1e}, and the limit is {worst.limit:.1e}"
        )


def judge(check: Check, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Whatever the check raises becomes its verdict."""
    verdict, started = Verdict(check.name, check.path, OK), time.perf_counter()
    try:
        _judge(check, Trial(device, check.dtype or dtype), verdict)
    except Exception as error:  # of a compiler, the driver, torch or ours
        verdict.status, verdict.reason = (
            FAILED,
            f"{type(error).__name__}: {str(error).strip()[:_LONGEST_REASON]}",
        )
    verdict.launched, verdict.seconds = (
        sorted(set(verdict.launched)),
        round(time.perf_counter() - started, 2),
    )
    return verdict
