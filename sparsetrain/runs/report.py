"""Plot the metrics of one or more runs, for `sparsetrain report`.

The figure is a grid of panels. The first ones compare all runs, each in its own colour: the loss,
the throughput and, if any run is sparse, the mean non-zeros. Then each sparse run has a panel of
its own, with one line for each layer.
"""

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
from sparsetrain.common.files import check_plot_path, user_path, write_plot
from sparsetrain.runs.history import (
    LOSS,
    MEAN_NONZEROS,
    THROUGHPUT,
    VALIDATION_LOSS,
    MetricCurve,
    RunHistory,
    find_metrics_file,
    read_history,
)

_MAX_RUNS = 20  # the number of colours in the palette
_NAME_WIDTH = 44  # a longer name wraps
_LOG_SCALE_RATIO = 10  # an axis is logarithmic if its largest value over its smallest exceeds this

log = logging.getLogger(__name__)


def write_report(runs: Sequence[str], out: Path) -> str:
    """Plot runs into a file, and return a message for the user.

    Args:
        runs: The runs' folders or metrics files. A run that is named twice is plotted once.
        out: The file, whose suffix gives its format.
    """
    out = user_path(out)
    check_plot_path(out, "--out")
    named_files = [find_metrics_file(run) for run in runs]
    files = list(dict.fromkeys(file.parent.resolve() / file.name for file in named_files))
    if len(files) > _MAX_RUNS:
        raise UserError(f"A report takes up to {_MAX_RUNS} runs, not {len(files)}.")
    histories = [read_history(file) for file in files]
    names = run_names(files)

    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        write_plot(draw(histories, names), out)
    _log_warnings(caught)

    lines = []
    for name, history in zip(names, histories, strict=True):
        first, last = history.step_range
        remark = "" if history.layers else ", no sparsity logged"
        lines.append(f"{name}: steps {first:,} to {last:,}{remark}")
    return "\n".join([*lines, f"Wrote {out}."])


def _log_warnings(caught: list[warnings.WarningMessage]) -> None:
    """Log each of matplotlib's warnings once. It gives one for every letter that its font lacks."""
    messages = []
    for warning in caught:
        message = str(warning.message)
        if "Glyph" in message:
            message = "The font lacks letters of a run's name."
        if message not in messages:
            messages.append(message)
            log.warning("%s", message)


def run_names(files: Sequence[Path]) -> list[str]:
    """Name each metrics file by the shortest tail of its run's path that no other run shares."""
    paths = [(file.parent if file.name == run_files.METRICS else file).parts for file in files]
    names = []
    for index, parts in enumerate(paths):
        others = paths[:index] + paths[index + 1 :]
        length = 1
        while length < len(parts) and any(parts[-length:] == other[-length:] for other in others):
            length += 1
        name = str(Path(*parts[-length:]))
        names.append("".join(char if char.isprintable() else "?" for char in name))
    return names


# The figure


def draw(runs: Sequence[RunHistory], names: Sequence[str]) -> Figure:
    """Return the report's figure for `runs`, which are labelled with `names`."""
    sparse_runs = [(name, run) for name, run in zip(names, runs, strict=True) if run.layers]
    has_mean_nonzeros = any(MEAN_NONZEROS in run.curves for run in runs)
    shared_count = 3 if has_mean_nonzeros else 2
    panel_count = shared_count + len(sparse_runs)
    columns = 2 if panel_count in (2, 4) else 3
    rows = math.ceil(panel_count / columns)
    legend_rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(5.2 * columns, 3.6 * rows + 0.3 * legend_rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(panel_count)]
    colors = [_run_color(index) for index in range(len(runs))]

    _draw_loss(panels[0], runs, colors)
    _draw_throughput(panels[1], runs, colors)
    if has_mean_nonzeros:
        _draw_mean_nonzeros(panels[2], runs, colors)
    first_step = min(run.step_range[0] for run in runs)
    last_step = max(run.step_range[1] for run in runs)
    for axes in panels[:shared_count]:
        _set_step_axis(axes, first_step, last_step)

    # Each sparse run's panel spans its own steps, but all of them share one y axis.
    layer_panels = panels[shared_count:]
    for axes, (name, run) in zip(layer_panels, sparse_runs, strict=True):
        _draw_layers(axes, run.layers, name)
        _set_step_axis(axes, *run.step_range)
        axes.sharey(layer_panels[0])
    if layer_panels:
        layer_curves = [curve for _, run in sparse_runs for curve in run.layers.values()]
        _choose_y_scale(layer_panels[0], layer_curves)

    _add_run_legend(figure, names, colors, columns)
    return figure


def _run_color(index: int) -> Any:
    """Return a run's colour. tab20 alternates strong and pale ones, and the strong come first."""
    shade, hue = divmod(index, 10)
    return colormaps["tab20"](2 * hue + shade)


def _add_run_legend(
    figure: Figure, names: Sequence[str], colors: Sequence[Any], columns: int
) -> None:
    handles = [Line2D([], [], color=color, linewidth=2.5) for color in colors]
    # The names are filled in afterwards, because a legend drops a label that starts with `_`.
    placeholders = ["run"] * len(names)
    legend = figure.legend(
        handles, placeholders, loc="outside upper center", ncols=columns, frameon=False
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        _set_literal_text(text, name)


# The panels


def _draw_loss(axes: Axes, runs: Sequence[RunHistory], colors: Sequence[Any]) -> None:
    """Draw the training loss as lines, and the validation loss as circles."""
    curves = _draw_metric(axes, runs, colors, LOSS, "loss")
    _choose_y_scale(axes, curves)

    legend = {}
    for run, color in zip(runs, colors, strict=True):
        if VALIDATION_LOSS in run.curves:
            steps, values = run.curves[VALIDATION_LOSS]
            axes.plot(
                steps, values, "o", color=color, markerfacecolor="white", markersize=5, zorder=3
            )
            legend["validation"] = Line2D(
                [], [], color="gray", marker="o", markerfacecolor="white", linestyle=""
            )
        # A cross near the top of the panel marks each step whose loss was not finite.
        steps, values = run.curves.get(LOSS, MetricCurve([], []))
        nan_steps = [step for step, value in zip(steps, values, strict=True) if math.isnan(value)]
        if nan_steps:
            heights = [0.97] * len(nan_steps)
            axes.plot(nan_steps, heights, "x", color=color, transform=axes.get_xaxis_transform())
            legend["not finite"] = Line2D([], [], color="gray", marker="x", linestyle="")
    if legend:
        axes.legend(
            legend.values(), legend.keys(), loc="upper right", bbox_to_anchor=(1, 0.94), fontsize=8
        )


def _draw_throughput(axes: Axes, runs: Sequence[RunHistory], colors: Sequence[Any]) -> None:
    # The axis stays linear, or the slow first step, which compiles, would set its scale.
    _draw_metric(axes, runs, colors, THROUGHPUT, "tokens per second")
    axes.yaxis.set_major_formatter(EngFormatter())
    _, top = axes.get_ylim()
    axes.set_ylim(0, 1.05 * top)


def _draw_mean_nonzeros(axes: Axes, runs: Sequence[RunHistory], colors: Sequence[Any]) -> None:
    title = "non-zeros per token, mean of the layers"
    curves = _draw_metric(axes, runs, colors, MEAN_NONZEROS, title)
    _choose_y_scale(axes, curves)


def _draw_layers(axes: Axes, layers: dict[int, MetricCurve], name: str) -> None:
    """Draw one run's non-zeros with a line for each layer, and a colour bar of the layers."""
    first = min(layers)
    last = max(layers)
    # The yellow end of viridis is left out, because it is too faint on white.
    colors = colormaps["viridis"](np.linspace(0, 0.85, last - first + 1))
    for layer, curve in layers.items():
        _draw_curve(axes, curve, colors[layer - first])
    _set_literal_text(axes.title, f"non-zeros by layer: {name}")

    color_scale = ScalarMappable(Normalize(first - 0.5, last + 0.5), ListedColormap(colors))
    bar_axes = axes.inset_axes((1.02, 0, 0.03, 1))
    ticks = MaxNLocator(integer=True, min_n_ticks=1)
    axes.figure.colorbar(color_scale, bar_axes, label="layer", ticks=ticks)


# Lines and axes


def _draw_metric(
    axes: Axes, runs: Sequence[RunHistory], colors: Sequence[Any], metric: str, title: str
) -> list[MetricCurve]:
    """Draw a line for each run that logged `metric`, and return the curves that were drawn."""
    curves = []
    for run, color in zip(runs, colors, strict=True):
        if metric in run.curves:
            _draw_curve(axes, run.curves[metric], color)
            curves.append(run.curves[metric])
    axes.set_title(title)
    if not curves:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not logged", ha="center", color="gray", transform=axes.transAxes)
    return curves


def _draw_curve(axes: Axes, curve: MetricCurve, color: Any) -> None:
    """Draw a line with a gap at each NaN. A value with no finite neighbour is shown as a dot."""
    finite = np.pad(np.isfinite(curve.values), 1)
    isolated = finite[1:-1] & ~finite[:-2] & ~finite[2:]
    marker = "." if isolated.any() else ""
    axes.plot(*curve, color=color, linewidth=1.1, marker=marker, markevery=isolated)


def _choose_y_scale(axes: Axes, curves: Sequence[MetricCurve]) -> None:
    """Make the y axis logarithmic if the values differ widely. Zeros then fall below the panel."""
    positive = [value for curve in curves for value in curve.values if value > 0]
    if not positive:
        return
    ratio = max(positive) / min(positive)
    if ratio > _LOG_SCALE_RATIO:
        axes.set_yscale("log")
        ticks_per_decade = (1, 2, 5) if ratio < 1000 else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=ticks_per_decade))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _set_step_axis(axes: Axes, first: int, last: int) -> None:
    margin = 0.03 * (last - first) if last > first else 1
    axes.set(xlabel="step", xlim=(first - margin, last + margin))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)


def _set_literal_text(text: Text, content: str) -> None:
    """Set a label that holds a run's name, in which `$` must not start a formula."""
    text.set(text=textwrap.fill(content, _NAME_WIDTH), parse_math=False, usetex=False)
