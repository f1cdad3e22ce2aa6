"""The atlas as a table, as a picture, and as hours saved."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparsetrain.atlas import records as stored
from sparsetrain.atlas.records import Record
from sparsetrain.atlas.zones import LEVELS, best_path
from sparsetrain.bench.ops.products import Problem
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import check_picture_path, write_picture

COLUMNS = {
    "op": ("op", "{}"),
    "device": ("device", "{}"),
    "dtype": ("type", "{}"),
    "layout": ("layout", "{}"),
    "size": ("size", "{}"),
    "path": ("path", "{}"),
    "stock_ms": ("stock ms", "{:.3g}"),
    "speedup": ("speed-up", "{:.3f}×"),
    "noise": ("noise", "±{:.1%}"),
    "error": ("error", "{:.1e}"),
    "stock_error": ("stock's", "{:.1e}"),
    "verdict": ("", "{}"),
}


def wins(record: Record) -> bool:
    """Whether it beats stock PyTorch and is chosen, with the libraries that it was measured with."""
    if record.op in ("ffn", "spmm") or record.speedup <= 1:
        return record.speedup > 1
    return (
        best_path(
            record.op, record.device, record.dtype, record.layout, record.shape, record.libraries
        )
        == record.path
    )


def row(record: Record) -> dict[str, Any]:
    verdict = "wins" if wins(record) else "" if record.accurate else "inaccurate"
    if verdict == "wins" and record.path in LEVELS and record.libraries != stored.libraries():
        verdict = "off: probe again"
    size = " × ".join(map(str, record.shape)) + (
        f" at {record.density:.1%}" if record.density < 1 else ""
    )
    return dataclasses.asdict(record) | {"size": size, "verdict": verdict}


def select(op: str | None, dtype: str | None, device: str | None) -> list[Record]:
    """`device` is any part of a device's name."""
    found = [
        record
        for record in stored.records()
        if op in (None, record.op)
        and dtype in (None, record.dtype)
        and (device or "").lower() in record.device.lower()
    ]
    return sorted(
        found,
        key=lambda r: (r.device, r.op, r.dtype, _work(r), r.shape, r.layout, r.density, r.path),
    )


def _work(record: Record) -> float:
    """Stock PyTorch's floating-point operations."""
    return (
        math.prod(record.shape)
        * {"matmul": 2, "spmm": 2, "gram": 2 * record.shape[0], "ffn": 18}[record.op]
    )


def savings(records: Sequence[Record], problems: Counter[Problem], passes: float) -> list[str]:
    """What the wins among `records` save in so many passes over a model's `problems`, by device."""
    sentences = []
    for device in sorted({record.device for record in records}):
        for op, work in (
            ("matmul", "training, in Linear layers"),
            ("gram", "a Gram matrix of each layer's input"),
        ):
            wanted = {problem: count for problem, count in problems.items() if problem.op == op}
            stock_ms, saved_ms = {}, 0.0
            for record in records:
                if record.device == device and (problem := problem_of(record)) in wanted:
                    stock_ms[problem] = record.stock_ms * wanted[problem]
                    saved_ms += (
                        stock_ms[problem]
                        * (1 - 1 / record.speedup)
                        * (row(record)["verdict"] == "wins")
                    )
            if stock_ms:
                saved, total = (ms * passes / 3.6e6 for ms in (saved_ms, sum(stock_ms.values())))
                sentences.append(
                    f"{device}, {work}: wins save an estimated {saved:,.1f} of {total:,.1f} GPU-hours "
                    f"({len(stock_ms)} of {len(wanted)} sizes measured)."
                )
    return sentences


def problem_of(record: Record) -> Problem:
    return Problem(record.op, record.dtype, record.layout, record.shape)


def plot(records: Sequence[Record], path: Path) -> None:
    """One panel for each op. Hollow marks did not win."""
    check_picture_path(path, "--plot")
    if not records:
        raise UserError("There is nothing to plot.")
    from matplotlib.figure import Figure

    ops = sorted({record.op for record in records})
    several = len({record.device for record in records}) > 1
    figure = Figure(figsize=(5.2 * len(ops), 4.4), layout="constrained")
    for op, axes in zip(ops, figure.subplots(1, len(ops), squeeze=False)[0], strict=True):
        series = defaultdict(list)
        for record in records:
            if record.op == op:
                kind = f"{record.density:.1%} dense" if op == "ffn" else record.path
                series[
                    (f"{record.device}, " if several else "") + f"{record.dtype}, {kind}"
                ].append(record)
        colors: dict[tuple[str, str, float], str] = {}
        for label, points in series.items():
            color = colors.setdefault(
                (points[0].device, points[0].dtype, points[0].density), f"C{len(colors) % 10}"
            )
            marker = {"strassen": "^", "strassen2": "s", "expand": "v"}.get(points[0].path, "o")
            faces = [color if wins(point) else "none" for point in points]
            place = [_work(point) for point in points], [point.speedup for point in points]
            axes.scatter(
                *place,
                marker=marker,
                facecolors=faces,
                edgecolors=color,
                label=label.replace("$", r"\$"),
            )
        axes.axhline(1, color="gray", linewidth=0.8)
        axes.set(
            title=op,
            xscale="log",
            xlabel="size, in stock PyTorch's FLOPs",
            ylabel="speed-up (filled: wins)",
        )
        axes.legend(fontsize=7, ncols=1 + (len(series) > 8))
    write_picture(figure, path)
