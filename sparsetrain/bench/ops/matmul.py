"""`bench matmul` and `probe --matmul`: Strassen's GEMM beside cuBLAS."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas.records import AtlasRecord, OpProblem, format_shape
from sparsetrain.atlas.zones import STRASSEN_LEVELS, choose_path
from sparsetrain.bench.harness import BenchmarkReport, TableRow
from sparsetrain.bench.ops.common import (
    DTYPES,
    check_problem,
    make_matmul_error,
    measure_paths,
    random_left_operand,
    random_operand,
    skip_if_out_of_memory,
)
from sparsetrain.common.console import progress
from sparsetrain.common.timing import now

_BF16_SIZES = [
    ("tn", (16384, 16384, 16384)),
    ("nt", (32768, 32768, 32768)),
    ("nn", (32768, 32768, 32768)),
    ("tn", (32768, 32768, 32768)),
    ("tn", (32768, 32768, 49152)),
    ("nt", (65536, 65536, 65536)),
    ("tn", (16384, 53248, 131072)),
    ("tn", (53248, 16384, 131072)),
]
_COLUMNS = {
    "dtype": ("dtype", "{}"),
    "layout": ("layout", "{}"),
    "size": ("M × N × K", "{}"),
    "stock_ms": ("stock ms", "{:.3g}"),
    "strassen": ("one level", "{:.3f}×"),
    "strassen2": ("two levels", "{:.3f}×"),
    "chosen": ("auto path", "{}"),
    "auto": ("auto", "{:.3f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "strassen_error": ("one level", "{:.1e}"),
    "strassen2_error": ("two levels", "{:.1e}"),
}


def default_problems(device: torch.device, dtype: str | None) -> list[OpProblem]:
    """Return the problems that are measured without `--size`, in `dtype` if that is given.

    A GPU gets a square GEMM in every dtype, and the larger GEMMs of a Linear layer in bf16.
    """
    if device.type != "cuda":
        return [OpProblem("matmul", dtype or "fp32", "nt", (1024, 1024, 1024))]
    dtypes = [dtype] if dtype else list(DTYPES)
    problems = [OpProblem("matmul", name, "nt", (16384, 16384, 16384)) for name in dtypes]
    if "bf16" in dtypes:
        problems += [OpProblem("matmul", "bf16", layout, shape) for layout, shape in _BF16_SIZES]
    return problems


def _is_accurate(path: str, error: float, stock_error: float) -> bool:
    """Allow four times PyTorch's error for each Strassen level. `auto` may take two levels."""
    return error <= 4 ** STRASSEN_LEVELS.get(path, 2) * stock_error


@skip_if_out_of_memory
def _measure_matmul(
    problem: OpProblem, paths: Sequence[str], device: torch.device, seconds: float
) -> list[AtlasRecord]:
    """Check and time `paths` of `ops.matmul` on random operands."""
    m, n, k = problem.shape
    torch.manual_seed(0)
    a = random_left_operand(m, k, problem.layout[0], DTYPES[problem.dtype], device)
    b = random_operand(k, n, problem.layout[1], DTYPES[problem.dtype], device)
    return measure_paths(
        problem,
        device,
        seconds,
        stock=partial(ops.matmul, a, b, path="stock"),
        paths={path: partial(ops.matmul, a, b, path=path) for path in paths},
        error=make_matmul_error(a, b),
        is_accurate=_is_accurate,
    )


def probe_matmul(problem: OpProblem, device: torch.device, seconds: float) -> list[AtlasRecord]:
    """Measure both Strassen paths of `ops.matmul`."""
    return _measure_matmul(problem, list(STRASSEN_LEVELS), device, seconds)


def _dispatch_overhead_us(device: torch.device) -> float:
    """Return the host time that `ops.matmul` adds to `torch.matmul` outside every win zone."""
    a = torch.ones(16, 16, device=device)  # so small that the host never waits for the device
    best_seconds: dict[Callable[..., Tensor], float] = {torch.matmul: 1.0, ops.matmul: 1.0}
    for _ in range(50):
        for matmul in best_seconds:
            start = now(device)
            for _ in range(100):
                matmul(a, a)
            seconds = (time.perf_counter() - start) / 100
            best_seconds[matmul] = min(best_seconds[matmul], seconds)
    return (best_seconds[ops.matmul] - best_seconds[torch.matmul]) * 1e6


def bench_matmul(
    problems: Sequence[OpProblem], device: torch.device, seconds: float
) -> BenchmarkReport:
    """Time and check each of `problems` on both Strassen paths, and on the atlas's choice.

    Each path runs for `seconds` in each round.
    """
    for problem in problems:
        check_problem(problem, device)
    rows = []
    inaccurate = []
    with progress("Measuring", len(problems)) as bar:
        for done, problem in enumerate(problems):
            bar.update(done, str(problem))
            row: TableRow = {
                **problem._asdict(),
                "size": format_shape(problem.shape),
                "chosen": choose_path(
                    "matmul", device, problem.dtype, problem.layout, problem.shape
                ),
            }
            for record in _measure_matmul(problem, [*STRASSEN_LEVELS, "auto"], device, seconds):
                row["stock_ms"] = record.stock_ms
                row["stock_error"] = record.stock_error
                row[record.path] = record.speedup
                row[f"{record.path}_error"] = record.error
                if not record.accurate:
                    inaccurate.append(f"{problem} ({record.path})")
            rows.append(row)
    return BenchmarkReport(
        device=device,
        setup={},
        columns=_COLUMNS,
        rows=rows,
        summary={"fall_through_microseconds": _dispatch_overhead_us(device)},
        failure=f"too large an error at {', '.join(inaccurate)}" if inaccurate else None,
    )
