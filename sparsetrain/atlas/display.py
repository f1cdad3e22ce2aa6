"""What `sparsetrain atlas` shows: a table of records, a plot, and the GPU-hours that wins save."""

import dataclasses
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsetrain.atlas.records import (
    AtlasRecord,
    OpProblem,
    format_shape,
    library_versions,
    load_records,
    same_major_versions,
)
from sparsetrain.atlas.zones import STRASSEN_LEVELS, best_path
from sparsetrain.common.console import print_table
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import check_plot_path, write_plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = {
    "op": ("op", "{}"),
    "device": ("device", "{}"),
    "dtype": ("dtype", "{}"),
    "layout": ("layout", "{}"),
    "size": ("size", "{}"),
    "path": ("path", "{}"),
    "stock_ms": ("stock ms", "{:.3g}"),
    "speedup": ("speed-up", "{:.3f}×"),
    "noise": ("noise", "±{:.1%}"),
    "error": ("error", "{:.1e}"),
    "stock_error": ("stock error", "{:.1e}"),
    "verdict": ("", "{}"),
}
# The ops whose savings are estimated for a model, and what the model uses each for.
_OP_USES = {"matmul": "training, in Linear layers", "gram": "a Gram matrix of each layer's input"}
_MARKERS = {"strassen": "^", "strassen2": "s", "expand": "v"}
_MS_PER_HOUR = 3.6e6


def _stock_flops(record: AtlasRecord) -> int:
    """Return stock PyTorch's floating-point operations for a record's problem."""
    # A gated FFN's training step has nine GEMMs.
    factors = {"matmul": 2, "spmm": 2, "gram": 2 * record.shape[0], "ffn": 18}
    if record.layout == "ungated":
        factors["ffn"] = 12
    return math.prod(record.shape) * factors[record.op]


def select_records(op: str | None, dtype: str | None, device: str | None) -> list[AtlasRecord]:
    """Return the records that match the filters, in the order in which the table shows them.

    A filter that is None matches everything. `device` may be any part of a device's name.
    """

    def table_order(record: AtlasRecord) -> tuple[Any, ...]:
        size = (_stock_flops(record), record.shape)
        variant = (record.layout, record.density, record.path)
        return record.device, record.op, record.dtype, size, variant

    matches = [
        record
        for record in load_records()
        if op in (None, record.op)
        and dtype in (None, record.dtype)
        and (device or "").lower() in record.device.lower()
    ]
    return sorted(matches, key=table_order)


def is_win(record: AtlasRecord) -> bool:
    """Return whether a record's path beats stock PyTorch and, with its libraries, is chosen."""
    if record.speedup <= 1 or record.is_outdated:
        return False
    if record.op in ("ffn", "spmm"):
        return True
    chosen = best_path(
        record.op, record.device, record.dtype, record.layout, record.shape, record.libraries
    )
    return chosen == record.path


def _verdict(record: AtlasRecord) -> str:
    if record.is_outdated:
        return "outdated: probe again"
    if not is_win(record):
        return "" if record.accurate else "inaccurate"
    is_in_force = same_major_versions(record.libraries, library_versions())
    if record.path in STRASSEN_LEVELS and not is_in_force:
        return "off: probe again"
    return "wins"


def _table_row(record: AtlasRecord) -> dict[str, Any]:
    size = format_shape(record.shape)
    if record.density < 1:
        size += f" at {record.density:.1%}"
    return dataclasses.asdict(record) | {"size": size, "verdict": _verdict(record)}


def print_records(records: Sequence[AtlasRecord], notes: list[str], as_json: bool) -> None:
    """Print `records` as a table with `notes` below it, or print both as JSON."""
    rows = [_table_row(record) for record in records]
    if as_json:
        print(json.dumps({"rows": rows, "notes": notes}, indent=2))
        return
    if rows:
        print_table(_COLUMNS, rows)
    print("\n".join(notes))


def describe_savings(
    records: Sequence[AtlasRecord], problems: Counter[OpProblem], passes: float
) -> list[str]:
    """Return a sentence for each device and op, on the GPU-hours that wins would save a model.

    Args:
        records: The measurements to go by.
        problems: How often one pass through the model runs each problem.
        passes: The number of passes to count the savings over.
    """
    sentences = []
    for device in sorted({record.device for record in records}):
        for op, use in _OP_USES.items():
            counts = {problem: count for problem, count in problems.items() if problem.op == op}
            stock_ms: dict[OpProblem, float] = {}  # in one pass
            saved_ms = 0.0
            for record in records:
                if record.device != device or record.problem not in counts:
                    continue
                stock_ms[record.problem] = record.stock_ms * counts[record.problem]
                if _verdict(record) == "wins":
                    saved_ms += stock_ms[record.problem] * (1 - 1 / record.speedup)
            if stock_ms:
                saved_hours = saved_ms * passes / _MS_PER_HOUR
                total_hours = sum(stock_ms.values()) * passes / _MS_PER_HOUR
                sentences.append(
                    f"{device}, {use}: wins save an estimated {saved_hours:,.1f} of "
                    f"{total_hours:,.1f} GPU-hours "
                    f"({len(stock_ms)} of {len(counts)} sizes measured)."
                )
    return sentences


def _plot_op(axes: "Axes", op: str, records: Sequence[AtlasRecord], name_devices: bool) -> None:
    """Draw the speed-up of one op's records against their size."""
    series = defaultdict(list)
    for record in records:
        variant = f"{record.density:.1%} dense" if op == "ffn" else record.path
        prefix = f"{record.device}, " if name_devices else ""
        series[f"{prefix}{record.dtype}, {variant}"].append(record)

    # Series that differ only in their path share a color, and differ in their marker.
    colors: dict[tuple[str, str, float], str] = {}
    for label, points in series.items():
        first = points[0]
        next_color = f"C{len(colors) % 10}"
        color = colors.setdefault((first.device, first.dtype, first.density), next_color)
        axes.scatter(
            [_stock_flops(point) for point in points],
            [point.speedup for point in points],
            marker=_MARKERS.get(first.path, "o"),
            facecolors=[color if is_win(point) else "none" for point in points],
            edgecolors=color,
            label=label.replace("$", r"\$"),  # matplotlib would read $...$ as mathematics
        )
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set(
        title=op,
        xscale="log",
        xlabel="size, in stock PyTorch's FLOPs",
        ylabel="speed-up (filled: wins)",
    )
    axes.legend(fontsize=7, ncols=2 if len(series) > 8 else 1)


def plot_records(records: Sequence[AtlasRecord], path: Path) -> None:
    """Write a plot of `records` to `path`, with a panel for each op and a filled mark for a win."""
    check_plot_path(path, "--plot")
    if not records:
        raise UserError("There is nothing to plot.")
    from matplotlib.figure import Figure

    ops = sorted({record.op for record in records})
    name_devices = len({record.device for record in records}) > 1
    figure = Figure(figsize=(5.2 * len(ops), 4.4), layout="constrained")
    (panels,) = figure.subplots(1, len(ops), squeeze=False)
    for op, axes in zip(ops, panels, strict=True):
        _plot_op(axes, op, [record for record in records if record.op == op], name_devices)
    write_plot(figure, path)
