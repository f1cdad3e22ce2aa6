"""Read a run's metrics.jsonl as curves over its steps, for `sparsetrain report` to plot.

The file may belong to a run that is still training, was killed or was resumed, so unfinished lines
and repeated steps are expected.
"""

import json
import logging
import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.text import open_text

# The metrics that are read. All others are ignored.
LOSS = "train/loss"
VALIDATION_LOSS = "val/loss"
MEAN_NONZEROS = "sparsity/nonzeros"
THROUGHPUT = "throughput/tokens_per_s"
_LAYER_NONZEROS = re.compile(r"nonzeros/layer_([0-9]{1,4})")

_MAX_LINE_CHARACTERS = 2**20
_MAX_MAGNITUDE = 1e100  # beyond this, matplotlib's arithmetic on an axis may overflow

log = logging.getLogger(__name__)


class MetricCurve(NamedTuple):
    """One metric's values at increasing steps. A value that is not a finite number is NaN."""

    steps: list[int]
    values: list[float]


@dataclass
class RunHistory:
    """The curves of one run, by the name of their metric. No curve is empty."""

    curves: dict[str, MetricCurve]

    @property
    def layers(self) -> dict[int, MetricCurve]:
        """The non-zeros of each layer, in the order of the layers. A dense run has none."""
        by_layer = {}
        for metric, curve in self.curves.items():
            if match := _LAYER_NONZEROS.fullmatch(metric):
                by_layer[int(match[1])] = curve
        return dict(sorted(by_layer.items()))

    @property
    def step_range(self) -> tuple[int, int]:
        """The first and the last step that were logged."""
        first = min(curve.steps[0] for curve in self.curves.values())
        last = max(curve.steps[-1] for curve in self.curves.values())
        return first, last


def find_metrics_file(run: str) -> Path:
    """Return the metrics file that `run` names: the one in a run's folder, or the file itself."""
    path = user_path(run)
    if not path.exists():
        raise UserError(f"There is no run at {run}.")
    file = path / run_files.METRICS if path.is_dir() else path
    if file.is_file():
        return file
    if (path / run_files.MARKER).is_file():
        raise UserError(f"{run} has logged no step yet.")
    nested = min(path.glob(f"*/{run_files.METRICS}"), default=None)
    advice = f" Did you mean {nested.parent}?" if nested else ""
    raise UserError(f"{run} is not a run: it has no {run_files.METRICS}.{advice}")


def read_history(file: Path) -> RunHistory:
    """Read a metrics file. If a step was logged more than once, its last row counts."""
    curves: dict[str, MetricCurve] = {}
    previous_step = -1
    for row in _read_rows(file):
        step = int(row["step"])
        if step <= previous_step:
            # The run was resumed here. Discard everything that it had logged from this step on.
            for curve in curves.values():
                kept = bisect_left(curve.steps, step)
                del curve.steps[kept:]
                del curve.values[kept:]
        previous_step = step
        for metric, value in row.items():
            if _is_plotted(metric):
                curve = curves.setdefault(metric, MetricCurve([], []))
                curve.steps.append(step)
                curve.values.append(_number_or_nan(value))

    curves = {metric: curve for metric, curve in curves.items() if curve.steps}
    if not curves:
        raise UserError(
            f"{file} holds no logged step: no line of JSON with `step` and a metric such as "
            f"`{LOSS}`."
        )
    return RunHistory(curves)


def _is_plotted(metric: str) -> bool:
    if metric in (LOSS, VALIDATION_LOSS, MEAN_NONZEROS, THROUGHPUT):
        return True
    return _LAYER_NONZEROS.fullmatch(metric) is not None


def _read_rows(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows that have a step, and warn about the lines that are skipped."""
    damaged_lines = []
    has_rows = False
    with open_text(file) as stream:
        number = 0
        while line := stream.readline(_MAX_LINE_CHARACTERS + 1):
            number += 1
            if len(line) > _MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{file}, line {number}: longer than the limit of "
                    f"{_MAX_LINE_CHARACTERS:,} characters."
                )
            if row := _parse_row(line):
                has_rows = True
                yield row
            # A last line without a newline is still being written, or was cut short by a kill.
            elif line.strip() and line.endswith("\n"):
                damaged_lines.append(number)
    # A file with no rows at all gets an error from the caller instead.
    if damaged_lines and has_rows:
        log.warning(
            "%s: skipped %d line(s) that hold no step, from line %d on.",
            file,
            len(damaged_lines),
            damaged_lines[0],
        )


def _parse_row(line: str) -> dict[str, Any] | None:
    """Return the JSON object on a line, or None unless it is one with a step of at least 0."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and _number_or_nan(row.get("step")) >= 0 else None


def _number_or_nan(value: Any) -> float:
    is_number = type(value) in (int, float)  # isinstance would also let a bool through
    return float(value) if is_number and abs(value) < _MAX_MAGNITUDE else math.nan
