"""Strassen's products beside cuBLAS, forced and as the atlas chooses."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from sparsetrain import ops
from sparsetrain.atlas.zones import LEVELS, choose
from sparsetrain.bench.harness import Report
from sparsetrain.bench.ops.probe import measure_if_it_fits
from sparsetrain.bench.ops.products import DTYPES, Problem
from sparsetrain.common.console import progress
from sparsetrain.common.timing import now

_COLUMNS = {
    "dtype": ("type", "{}"),
    "layout": ("layout", "{}"),
    "size": ("rows × columns × depth", "{}"),
    "stock_ms": ("stock ms", "{:.3g}"),
    "strassen": ("one level", "{:.3f}×"),
    "strassen2": ("two levels", "{:.3f}×"),
    "chosen": ("auto takes", "{}"),
    "auto": ("auto", "{:.3f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "strassen_error": ("one level", "{:.1e}"),
    "strassen2_error": ("two levels", "{:.1e}"),
}


def usual_problems(device: torch.device, dtype: str | None) -> list[Problem]:
    """Squares in every precision, and a weight gradient over a long context."""
    if device.type != "cuda":
        return [Problem("matmul", dtype or "fp32", "nt", (1024,) * 3)]
    squares = [
        Problem("matmul", name, "nt", (16384,) * 3) for name in ([dtype] if dtype else DTYPES)
    ]
    return squares + [Problem("matmul", "bf16", "tn", (16384, 53248, 131072))] * (
        dtype in (None, "bf16")
    )


def _overhead_us(device: torch.device) -> float:
    """What falling through costs the host, on a product too small to keep it waiting."""
    a, best = torch.ones(16, 16, device=device), dict[Any, float]()
    for _ in range(50):
        for call in (torch.matmul, ops.matmul):
            start = now(device)
            for _ in range(100):
                call(a, a)
            best[call] = min(best.get(call, 1.0), (time.perf_counter() - start) / 100)
    return (best[ops.matmul] - best[torch.matmul]) * 1e6


def bench_matmul(problems: Sequence[Problem], device: torch.device, seconds: float) -> Report:
    for problem in problems:
        problem.check(device)
    rows, wrong = list[dict[str, Any]](), []
    with progress("Measuring", len(problems)) as bar:
        for problem in problems:
            bar.update(len(rows), str(problem))
            row: dict[str, Any] = problem._asdict() | {"size": " × ".join(map(str, problem.shape))}
            row["chosen"] = choose("matmul", device, *problem[1:])
            for record in measure_if_it_fits(problem, [*LEVELS, "auto"], device, seconds):
                row |= {"stock_ms": record.stock_ms, "stock_error": record.stock_error}
                row |= {record.path: record.speedup, f"{record.path}_error": record.error}
                wrong += [f"{problem} ({record.path})"] * (not record.accurate)
            rows.append(row)
    summary = {"fall_through_microseconds": _overhead_us(device)}
    return Report(
        device,
        {},
        _COLUMNS,
        rows,
        summary,
        f"too large an error at {', '.join(wrong)}" if wrong else None,
    )
