"""Run the checks, and print their results.

Each GPU check runs in a process of its own, because a kernel that faults spoils its process's CUDA
context, and a kernel may hang. This module is also the program that such a process runs.
"""

import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from sparsetrain.common import devices
from sparsetrain.common.console import print_table, progress
from sparsetrain.common.errors import FallbackWarning, UserError, first_line
from sparsetrain.common.matmul_precision import use_matmul_precision
from sparsetrain.doctor.cases import CaseInputs, Comparison
from sparsetrain.doctor.checks import CHECKS, TORCH, TRITON, KernelCheck
from sparsetrain.kernels import cuda

OK = "ok"
CANNOT_RUN = "cannot run"
WRONG = "wrong"
FAILED = "failed"

_MAX_REASON_LENGTH = 2000  # long enough for a compiler's errors
_TIMEOUT_SECONDS = 300
_SUBPROCESS_COMMAND = (sys.executable, "-P", "-m", "sparsetrain.doctor.runner")
# This marks a subprocess's result on standard output, to which libraries print too.
_RESULT_MARKER = "check result: "
_COLUMNS = {
    "name": ("check", "{}"),
    "path": ("path", "{}"),
    "error": ("error", "{:.1e}"),
    "limit": ("limit", "{:.1e}"),
    "status": ("result", "{}"),
}


@dataclass
class CheckResult:
    """The result of one check. Its fields are the keys of a row in `doctor --json`.

    Attributes:
        name: The check's name.
        path: The check's backend.
        status: `OK`, `CANNOT_RUN`, `WRONG` or `FAILED`.
        reason: Why the status is not `OK`.
        error: The error of the result that came nearest to its limit, or went farthest past it.
            It is None if it is not finite.
        limit: The limit of that result.
        launched: The names of the kernels that were launched.
        seconds: How long the check took, including compilation.
    """

    name: str
    path: str
    status: str
    reason: str | None = None
    error: float | None = None
    limit: float | None = None
    launched: list[str] = field(default_factory=list)
    seconds: float | None = None


@contextlib.contextmanager
def _record_launches(launched: set[str]) -> Iterator[None]:
    """Add the name of every CUDA or Triton kernel that is launched meanwhile to `launched`."""
    from triton.runtime.jit import KernelInterface

    launch_cuda = cuda.launch
    bind_triton_grid = KernelInterface.__getitem__

    def record_cuda(name: str, *args: Any, **kwargs: Any) -> None:
        launched.add(name)
        launch_cuda(name, *args, **kwargs)

    def record_triton(kernel: Any, grid: Any) -> Any:
        launched.add(kernel.fn.__name__)
        return bind_triton_grid(kernel, grid)

    with (
        mock.patch.object(cuda, "launch", record_cuda),
        mock.patch.object(KernelInterface, "__getitem__", record_triton),
    ):
        yield


def _run_case(check: KernelCheck, inputs: CaseInputs, launched: set[str]) -> Comparison:
    """Run a check's case on its backend, and return its worst comparison."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="error", category=FallbackWarning))
        if check.backend != TORCH:
            stack.enter_context(_record_launches(launched))
        if check.backend == TRITON:
            # A Hopper GPU would take its own kernels, so make it pass for another GPU.
            stack.enter_context(mock.patch.object(cuda, "is_hopper", lambda _: False))
        stack.enter_context(devices.device_guard(inputs.device))
        stack.enter_context(use_matmul_precision("ieee"))
        return max(check.case(inputs), key=lambda comparison: comparison.error_over_limit)


def run_check(check: KernelCheck, device: torch.device, dtype: torch.dtype) -> CheckResult:
    """Run `check` in this process. Any exception that it raises becomes a `FAILED` result."""
    result = CheckResult(check.name, check.backend, OK)
    launched: set[str] = set()
    start = time.perf_counter()
    try:
        worst = _run_case(check, CaseInputs(device, check.dtype or dtype), launched)
    except Exception as error:  # It may come from a compiler, the driver, torch or our own code.
        result.status = FAILED
        result.reason = f"{type(error).__name__}: {str(error).strip()[:_MAX_REASON_LENGTH]}"
    else:
        result.error = worst.error if math.isfinite(worst.error) else None
        result.limit = worst.limit
        if missing := [kernel for kernel in check.kernels if kernel not in launched]:
            result.status = FAILED
            result.reason = f"another path ran in place of {', '.join(missing)}"
        elif worst.error_over_limit > 1:
            result.status = WRONG
            result.reason = (
                f"the error in {worst.name} is {worst.error:.1e}, "
                f"and the limit is {worst.limit:.1e}"
            )
    result.launched = sorted(launched)
    result.seconds = round(time.perf_counter() - start, 2)
    return result


def _failure(check: KernelCheck, reason: str) -> CheckResult:
    return CheckResult(check.name, check.backend, FAILED, reason)


def run_check_in_subprocess(
    check: KernelCheck, device: torch.device, dtype: torch.dtype
) -> CheckResult:
    """Run `check` in a new process. If that dies or hangs, the result is `FAILED`."""
    arguments = [str(CHECKS.index(check)), str(device), str(dtype).removeprefix("torch.")]
    # The subprocess must import the very modules that this process did. It gets one thread, since
    # several checks run at once.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    try:
        process = subprocess.run(
            [*_SUBPROCESS_COMMAND, *arguments],
            env=environment,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return _failure(check, f"it did not end within {_TIMEOUT_SECONDS} s")
    except OSError as error:
        return _failure(check, f"its process did not start: {error}")

    _, marker, after_marker = process.stdout.partition(_RESULT_MARKER)
    if marker:
        return CheckResult(**json.loads(after_marker.partition("\n")[0]))
    exit_code = process.returncode
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"status {exit_code}"
    last_error_line = process.stderr.strip().rpartition("\n")[2]
    return _failure(check, f"its process died ({cause}). {last_error_line}".strip())


def _subprocess_main(index: str, device: str, dtype: str) -> None:
    """Run the check that `run_check_in_subprocess` asked for, and print its result."""
    result = run_check(CHECKS[int(index)], torch.device(device), getattr(torch, dtype))
    print(_RESULT_MARKER + json.dumps(dataclasses.asdict(result)), flush=True)


def _result_if_unsupported(check: KernelCheck, device: torch.device) -> CheckResult | None:
    """Return the result of a check that cannot run on `device`, or None if it can run."""
    try:
        reason = check.unsupported_reason(device)
    except Exception as error:  # A broken library can raise anything.
        return _failure(check, f"{type(error).__name__}: {first_line(error)}")
    return CheckResult(check.name, check.backend, CANNOT_RUN, reason) if reason else None


def run_all_checks(device: torch.device, dtype: torch.dtype, jobs: int) -> list[CheckResult]:
    """Return a result for each of `CHECKS`, in their order.

    Kernels run on `device`, in up to `jobs` processes at a time. Meanwhile the PyTorch reference
    backends run in this process, on the CPU.
    """
    results = {}
    cpu_checks = []
    gpu_checks = []
    for check in CHECKS:
        if result := _result_if_unsupported(check, device):
            results[check] = result
        elif check.backend == TORCH:
            cpu_checks.append(check)
        else:
            gpu_checks.append(check)

    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {
            check: pool.submit(run_check_in_subprocess, check, device, dtype)
            for check in gpu_checks
        }
        with progress("Checking", len(cpu_checks) + len(gpu_checks)) as bar:
            for done, check in enumerate(cpu_checks + gpu_checks):
                bar.update(done, check.name)
                if check in futures:
                    results[check] = futures[check].result()
                else:
                    results[check] = run_check(check, torch.device("cpu"), dtype)
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, start no further checks.
    return [results[check] for check in CHECKS]


def _print_summary(results: list[CheckResult]) -> None:
    """Print the reason for each result that is not `OK`, and the count of each status."""
    skipped = [result for result in results if result.status == CANNOT_RUN]
    for reason in dict.fromkeys(result.reason for result in skipped):
        names = [f"{result.name} ({result.path})" for result in skipped if result.reason == reason]
        # A reason that all skipped checks share needs no list of them.
        listed = "" if len(names) == len(skipped) else f" {', '.join(names)}"
        print(f"Cannot run{listed}: {reason}")
    for result in results:
        if result.status in (WRONG, FAILED):
            print(f"{result.name} ({result.path}), {result.status}: {result.reason}")
    counts = Counter(result.status for result in results)
    statuses = [status for status in (OK, CANNOT_RUN, WRONG, FAILED) if counts[status]]
    print(", ".join(f"{counts[status]} {status}" for status in statuses))


def show_results(machine: dict[str, str], results: list[CheckResult], as_json: bool) -> None:
    """Print the machine's description and `results`, and then raise if a check did not pass."""
    rows = [dataclasses.asdict(result) for result in results]
    failures = sum(result.status in (WRONG, FAILED) for result in results)
    if as_json:
        print(json.dumps({"machine": machine, "rows": rows, "correct": not failures}, indent=2))
    else:
        print("\n".join(f"{name:<14}{description}" for name, description in machine.items()))
        print_table(_COLUMNS, rows)
        _print_summary(results)
    if failures:
        raise UserError(f"{failures} of {len(results)} checks did not pass.")


if __name__ == "__main__":
    _subprocess_main(*sys.argv[1:])
