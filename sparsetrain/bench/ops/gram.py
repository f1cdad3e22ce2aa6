"""XᵀX beside cuBLAS: what symmetry gives, what Strassen adds to it, and what TwELL gives."""

import statistics
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas.zones import choose
from sparsetrain.bench.harness import Report
from sparsetrain.bench.ops.layers import read_masks, synthetic_layer
from sparsetrain.bench.ops.probe import measure_if_it_fits
from sparsetrain.bench.ops.products import (
    DTYPES,
    Problem,
    gram_error,
    is_accurate,
    paths_of,
    speedups,
    stock_gram,
)
from sparsetrain.common.console import progress
from sparsetrain.formats import TwELL

_ON_GPU = [
    *(("tn", (features, 16384)) for features in (2048, 4096)),
    *(("tn", (features, 32768)) for features in (14336, 28672, 53248)),
    ("tn", (53248, 16384)),  # with the next, Shampoo's factors of a 16384 × 53248 gradient
    ("nt", (16384, 53248)),
]
_ON_CPU = [("tn", (1024, 1024)), ("nt", (1024, 1024))]
_COLUMNS = {
    "input": ("features × tokens", "{}"),
    "stock_ms": ("stock ms", "{:.3g}"),
    "triangle": ("triangle", "{:.3f}×"),
    "strassen": ("with Strassen", "{:.3f}×"),
    "strassen_adds": ("Strassen adds", "{:.3f}×"),
    "twell": ("from TwELL", "{:.2f}×"),
    "chosen": ("auto takes", "{}"),
    "stock_error": ("error: stock", "{:.1e}"),
    "triangle_error": ("triangle", "{:.1e}"),
    "strassen_error": ("Strassen", "{:.1e}"),
    "twell_error": ("TwELL", "{:.1e}"),
}


def _dense_row(problem: Problem, device: torch.device, seconds: float) -> dict[str, Any]:
    name = " × ".join(map(str, problem.shape)) + (", X Xᵀ" if problem.layout == "nt" else "")
    row: dict[str, Any] = {
        "input": name,
        "chosen": choose("gram", device, *problem[1:]),
        "accurate": True,
    }
    for record in measure_if_it_fits(problem, paths_of(problem)[1:], device, seconds):
        row |= {"stock_ms": record.stock_ms, "stock_error": record.stock_error}
        row |= {record.path: record.speedup, f"{record.path}_error": record.error}
        row["accurate"] &= record.accurate
    return row | ({"strassen_adds": row["strassen"] / row["triangle"]} if "strassen" in row else {})


def _sparse_row(name: str, fires: Tensor, dtype: torch.dtype, seconds: float) -> dict[str, Any]:
    hidden = (fires * torch.randn(fires.shape, device=fires.device)).to(dtype)
    calls, error = (
        [partial(stock_gram, hidden), partial(ops.gram, TwELL.from_dense(hidden))],
        gram_error(hidden),
    )
    (stock_error, ours), ((stock_ms, speedup, _),) = (
        (error(c()) for c in calls),
        speedups(calls, fires.device, seconds),
    )
    return {
        "input": f"{name}: {fires.shape[1]} × {len(fires)}, {fires.sum().item() / len(fires):.0f} non-zeros",
        "stock_ms": stock_ms,
        "twell": speedup,
        "stock_error": stock_error,
        "twell_error": ours,
        "accurate": is_accurate("gram", "twell", ours, stock_error),
    }


def bench_gram(
    problems: Sequence[Problem],
    masks: Path | None,
    dtype: str,
    device: torch.device,
    seconds: float,
) -> Report:
    """Without problems or masks, the usual sizes and synthetic firing."""
    firing: Iterable[tuple[str, Tensor]] = list(read_masks(masks, None, device)) if masks else []
    Problem("gram", dtype, "tn", ()).check(device)
    if not problems and not masks:
        gpu = device.type == "cuda"
        problems = [Problem("gram", dtype, *case) for case in (_ON_GPU if gpu else _ON_CPU)]
        layer = synthetic_layer(
            *((16384, 256, 5632, 30) if gpu else (512, 64, 512, 4)), False, device
        )
        firing = [("synthetic", layer.x @ layer.up.T > 0)]
    rows: list[dict[str, Any]] = []
    with progress("Measuring", len(problems)) as bar:
        for problem in problems:
            bar.update(len(rows), str(problem))
            rows.append(_dense_row(problem, device, seconds))
        rows += [_sparse_row(name, fires, DTYPES[dtype], seconds) for name, fires in firing]
    found = {
        key: [row[key] for row in rows if key in row]
        for key in ("triangle", "strassen_adds", "twell")
    }
    means = {key: statistics.geometric_mean(values) for key, values in found.items() if values}
    columns = {key: column for key, column in _COLUMNS.items() if any(key in row for row in rows)}
    wrong = [row["input"] for row in rows if not row["accurate"]]
    return Report(
        device,
        {"dtype": dtype},
        columns,
        rows,
        means,
        f"too large an error at {wrong}" if wrong else None,
    )
