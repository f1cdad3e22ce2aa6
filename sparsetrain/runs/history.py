"""A run's metrics as curves over its steps."""

import json
import logging
import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.text import open_text

LOSS, VALIDATION, NONZEROS, THROUGHPUT = (
    "train/loss",
    "val/loss",
    "sparsity/nonzeros",
    "throughput/tokens_per_s",
)

_LAYER = re.compile(r"nonzeros/layer_([0-9]{1,4})")
_LONGEST_LINE = 2**20
_LARGEST = 1e100  # beyond it, an axis's own arithmetic may overflow

log = logging.getLogger(__name__)

Curve = tuple[list[int], list[float]]
"""Steps and values. A value that was logged but is not a finite number is NaN."""


@dataclass
class History:
    file: Path
    curves: dict[str, Curve]
    """By metric. None is empty."""

    @property
    def layers(self) -> dict[int, Curve]:
        """Each layer's non-zeros. A dense run has none."""
        found = {
            int(match[1]): curve
            for key, curve in self.curves.items()
            if (match := _LAYER.fullmatch(key))
        }
        return dict(sorted(found.items()))

    @property
    def span(self) -> tuple[int, int]:
        """The first and the last step."""
        return min(steps[0] for steps, _ in self.curves.values()), max(
            steps[-1] for steps, _ in self.curves.values()
        )


def metrics_file(run: str) -> Path:
    path = user_path(run)
    if not path.exists():
        raise UserError(f"There is no run at {run}.")
    file = path / run_files.METRICS if path.is_dir() else path
    if file.is_file():
        return file
    if (path / run_files.MARKER).is_file():
        raise UserError(f"{run} has logged no step yet.")
    inside = min(path.glob(f"*/{run_files.METRICS}"), default=None)
    advice = f" Did you mean {inside.parent}?" if inside else ""
    raise UserError(f"{run} is not a run: it has no {run_files.METRICS}.{advice}")


def _number(value: Any) -> float:
    return float(value) if type(value) in (int, float) and abs(value) < _LARGEST else math.nan


def _row(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and _number(row.get("step")) >= 0 else None


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    """A last line without its end is still being written, or was cut by a kill, so that one goes unmentioned."""
    damaged, found = [], False
    with open_text(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(_LONGEST_LINE + 1), ""), 1):
            if len(line) > _LONGEST_LINE:
                raise UserError(
                    f"{file}, line {number}: longer than the limit of {_LONGEST_LINE:,} characters."
                )
            if row := _row(line):
                found = True
                yield row
            elif line.strip() and line.endswith("\n"):
                damaged.append(number)
    if damaged and found:
        log.warning(
            "%s: skipped %d line(s) that hold no step, from line %d on.",
            file,
            len(damaged),
            damaged[0],
        )


def read_history(file: Path) -> History:
    """Where the steps go back, the run was resumed, and what it had logged from that step on is void."""
    curves: dict[str, Curve] = {}
    last = -1
    for row in _rows(file):
        if (step := int(row["step"])) <= last:
            for steps, values in curves.values():
                kept = bisect_left(steps, step)
                del steps[kept:], values[kept:]
        last = step
        for key, value in row.items():
            if key in (LOSS, VALIDATION, NONZEROS, THROUGHPUT) or _LAYER.fullmatch(key):
                steps, values = curves.setdefault(key, ([], []))
                steps.append(step)
                values.append(_number(value))
    if not (curves := {key: curve for key, curve in curves.items() if curve[0]}):
        raise UserError(
            f"{file} holds no logged step: no line of JSON with `step` and a metric such as `{LOSS}`."
        )
    return History(file, curves)
