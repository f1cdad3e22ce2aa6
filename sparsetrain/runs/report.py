"""A picture of one run or several: loss, throughput, and non-zeros overall and by layer."""

import logging
import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import check_picture_path, user_path, write_picture
from sparsetrain.runs.history import (
    LOSS,
    NONZEROS,
    THROUGHPUT,
    VALIDATION,
    Curve,
    History,
    metrics_file,
    read_history,
)

_MOST_RUNS = 20  # as many as have a colour of their own
_NAME_WIDTH = 44
_LOGARITHMIC_FROM = 10  # the largest value over the smallest

log = logging.getLogger(__name__)


def run_names(files: Sequence[Path]) -> list[str]:
    """The shortest end of each run's path that no other run's has."""
    paths = [(file.parent if file.name == run_files.METRICS else file).parts for file in files]
    names = []
    for at, path in enumerate(paths):
        others = paths[:at] + paths[at + 1 :]
        length = next(
            (n for n in range(1, len(path)) if all(path[-n:] != other[-n:] for other in others)),
            len(path),
        )
        names.append(
            "".join(char if char.isprintable() else "?" for char in str(Path(*path[-length:])))
        )
    return names


def _set_name(text: Text, name: str) -> None:
    """As it is written: `$` starts no formula, and a leading `_` hides no label."""
    text.set(text=textwrap.fill(name, _NAME_WIDTH), parse_math=False, usetex=False)


def _line(axes: Axes, curve: Curve, color: Any) -> None:
    """NaN leaves a gap. A value between two gaps, or a run's only one, needs a mark to be seen."""
    finite = np.pad(np.isfinite(curve[1]), 1)
    alone = finite[1:-1] & ~finite[:-2] & ~finite[2:]
    axes.plot(
        *curve, color=color, linewidth=1.1, marker="." if alone.any() else "", markevery=alone
    )


def _scale(axes: Axes, curves: Sequence[Curve]) -> None:
    """Logarithmic if the values differ widely. A zero then lies below the axis."""
    values = [value for _, its_values in curves for value in its_values if value > 0]
    if values and (ratio := max(values) / min(values)) > _LOGARITHMIC_FROM:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 1000 else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _compare(
    axes: Axes, runs: Sequence[History], colors: Sequence[Any], key: str, title: str
) -> None:
    for run, color in zip(runs, colors, strict=True):
        if key in run.curves:
            _line(axes, run.curves[key], color)
    axes.set_title(title)
    if not axes.lines:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not logged", ha="center", color="gray", transform=axes.transAxes)
    if key != THROUGHPUT:  # whose first step, which compiles, would set the scale
        _scale(axes, [run.curves[key] for run in runs if key in run.curves])


def _losses(axes: Axes, runs: Sequence[History], colors: Sequence[Any]) -> None:
    _compare(axes, runs, colors, LOSS, "loss")
    keys = {}
    for run, color in zip(runs, colors, strict=True):
        if VALIDATION in run.curves:
            axes.plot(
                *run.curves[VALIDATION],
                "o",
                color=color,
                markerfacecolor="white",
                markersize=5,
                zorder=3,
            )
            keys["validation"] = Line2D(
                [], [], color="gray", marker="o", markerfacecolor="white", linestyle=""
            )
        if lost := [
            step
            for step, value in zip(*run.curves.get(LOSS, ([], [])), strict=True)
            if math.isnan(value)
        ]:
            axes.plot(
                lost, [0.97] * len(lost), "x", color=color, transform=axes.get_xaxis_transform()
            )
            keys["not finite"] = Line2D([], [], color="gray", marker="x", linestyle="")
    if keys:
        axes.legend(
            keys.values(), keys.keys(), loc="upper right", bbox_to_anchor=(1, 0.94), fontsize=8
        )


def _layers(axes: Axes, layers: dict[int, Curve], name: str) -> None:
    colors = colormaps["viridis"](
        np.linspace(0, 0.85, max(layers) - min(layers) + 1)
    )  # its yellow end is too faint
    shades = ScalarMappable(Normalize(min(layers) - 0.5, max(layers) + 0.5), ListedColormap(colors))
    for layer, curve in layers.items():
        _line(axes, curve, colors[layer - min(layers)])
    _set_name(axes.title, f"non-zeros by layer: {name}")
    ticks = MaxNLocator(integer=True, min_n_ticks=1)
    axes.figure.colorbar(shades, axes.inset_axes((1.02, 0, 0.03, 1)), label="layer", ticks=ticks)


def draw(runs: Sequence[History], names: Sequence[str]) -> Figure:
    sparse = [(name, run) for name, run in zip(names, runs, strict=True) if run.layers]
    has_means = any(NONZEROS in run.curves for run in runs)
    count = 2 + has_means + len(sparse)
    columns = 2 if count in (2, 4) else 3
    rows, legend_rows = math.ceil(count / columns), math.ceil(len(runs) / columns)
    figure = Figure(figsize=(5.2 * columns, 3.6 * rows + 0.3 * legend_rows), layout="constrained")
    loss, throughput, *rest = panels = [
        figure.add_subplot(rows, columns, at + 1) for at in range(count)
    ]
    shades = colormaps["tab20"]  # ten strong colours, each followed by a pale one
    colors = [shades(2 * (at % 10) + at // 10) for at in range(len(runs))]

    _losses(loss, runs, colors)
    _compare(throughput, runs, colors, THROUGHPUT, "tokens per second")
    throughput.yaxis.set_major_formatter(EngFormatter())
    throughput.set_ylim(0, 1.05 * throughput.get_ylim()[1])
    if has_means:
        _compare(rest.pop(0), runs, colors, NONZEROS, "non-zeros per token, mean of the layers")
    for axes, (name, run) in zip(rest, sparse, strict=True):
        _layers(axes, run.layers, name)
        axes.sharey(rest[0])
    if rest:
        _scale(rest[0], [curve for _, run in sparse for curve in run.layers.values()])

    whole = min(run.span[0] for run in runs), max(run.span[1] for run in runs)
    for axes, (first, last) in zip(
        panels, [whole] * (2 + has_means) + [run.span for _, run in sparse], strict=True
    ):
        margin = 0.03 * (last - first) or 1
        axes.set(xlabel="step", xlim=(first - margin, last + margin))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25)
    lines = [Line2D([], [], color=color, linewidth=2.5) for color in colors]
    legend = figure.legend(
        lines, ["run"] * len(runs), loc="outside upper center", ncols=columns, frameon=False
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        _set_name(text, name)
    return figure


def write_report(given: Sequence[str], out: Path) -> str:
    """Return what to tell the user. A run that is named twice is drawn once."""
    check_picture_path(out := user_path(out), "--out")
    files = list(
        dict.fromkeys(file.parent.resolve() / file.name for file in map(metrics_file, given))
    )
    if len(files) > _MOST_RUNS:
        raise UserError(f"A report takes up to {_MOST_RUNS} runs, not {len(files)}.")
    runs, names = [read_history(file) for file in files], run_names(files)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        write_picture(draw(runs, names), out)
    notes = [str(warning.message) for warning in caught]
    for note in dict.fromkeys(
        "The font lacks letters of a run's name." if "Glyph" in note else note for note in notes
    ):
        log.warning("%s", note)
    lines = [
        "{}: steps {:,} to {:,}".format(name, *run.span)
        + ("" if run.layers else ", no sparsity logged")
        for name, run in zip(names, runs, strict=True)
    ]
    return "\n".join([*lines, f"Wrote {out}."])
