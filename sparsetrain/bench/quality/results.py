"""The file that a study keeps for each finished run, and how a run's metrics become that file."""

import dataclasses
import itertools
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import write_json
from sparsetrain.common.versions import format_header, read_versioned_json

_FORMAT = "quality-run"
_VERSION = 1

# A row's speed is the median of this many rows around it.
_MEDIAN_ROWS = 5
# These keys choose the tokens of the validation split that a run is scored on.
_VALIDATION_KEYS = ("data.seq_len", "train.validation_sequences")


@dataclass(kw_only=True)
class RunIdentity:
    """What decides a run's result.

    Attributes:
        arm: The arm's name.
        tokens: The budget, before it is rounded to whole steps.
        lr: The peak learning rate.
        seed: The seed of the weights and of the order of the text.
        settings: The arm's other config keys that can change its result and are not at their
            default.
        texts: A digest of the tokens of `training`, and of each text that the run is judged on.
    """

    arm: str
    tokens: pydantic.PositiveInt
    lr: float
    seed: int
    settings: dict[str, Any]
    texts: dict[str, str]

    @property
    def name(self) -> str:
        """The name of the run's folder, and the stem of its result's file."""
        return f"{self.arm}-{format_tokens(self.tokens)}-lr{self.lr:.12g}-seed{self.seed}"


@dataclass(kw_only=True)
class RunResult(RunIdentity):
    """A run that has finished or diverged.

    Attributes:
        device: The name of the device that it ran on.
        losses: The last loss on each text. The first one is judged. A diverged run has none.
        seconds: The training time without compiling, validating and saving, or None if the run
            shared its device.
        curve: The tokens, the seconds and the validation loss at each validation.
        nonzeros: Each layer's non-zeros per token at the last step. A dense run has none.
        dead: The share of neurons that were dead at the last step.
    """

    device: str
    losses: dict[str, pydantic.PositiveFloat] = dataclasses.field(default_factory=dict)
    seconds: pydantic.PositiveFloat | None = None
    curve: list[tuple[int, float | None, float]] = dataclasses.field(default_factory=list)
    nonzeros: list[float] = dataclasses.field(default_factory=list)
    dead: float | None = None

    @property
    def loss(self) -> float:
        """The loss by which the run is judged, which is infinite if it diverged."""
        return next(iter(self.losses.values()), math.inf)

    def record_metrics(self, rows: list[dict[str, Any]], timed: bool) -> None:
        """Fill in the time, the curve and the sparsity from the rows of the run's metrics.jsonl."""
        elapsed = elapsed_seconds(rows) if timed else [None] * len(rows)
        self.seconds = elapsed[-1]
        self.curve = [
            (row["tokens"], seconds, row["val/loss"])
            for row, seconds in zip(rows, elapsed, strict=True)
            if row.get("val/loss") is not None
        ]
        last = rows[-1]
        self.nonzeros = [value for key, value in last.items() if key.startswith("nonzeros/layer_")]
        self.dead = last.get("sparsity/dead")

    def write(self, folder: Path) -> None:
        content = format_header(_FORMAT, _VERSION) | dataclasses.asdict(self)
        write_json(folder / f"{self.name}.json", content)


def format_tokens(tokens: int) -> str:
    """Return a number of tokens in the shortest exact form, such as 125M."""
    for suffix, unit in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if tokens % unit == 0:
            return f"{tokens // unit}{suffix}"
    return str(tokens)


def elapsed_seconds(rows: list[dict[str, Any]]) -> list[float]:
    """Return the training time up to each row, without the pauses for compiling.

    A run compiles at its first step, and again when a layer first takes the sparse path. A running
    median of the speeds removes such single slow rows, and keeps every lasting change of speed.
    """
    speeds = [row["throughput/tokens_per_s"] for row in rows]
    durations = []
    previous_tokens = 0
    for index, row in enumerate(rows):
        start = max(min(index - _MEDIAN_ROWS // 2, len(rows) - _MEDIAN_ROWS), 0)
        speed = statistics.median(speeds[start : start + _MEDIAN_ROWS])
        durations.append((row["tokens"] - previous_tokens) / speed)
        previous_tokens = row["tokens"]
    return list(itertools.accumulate(durations))


def read_results(folder: Path) -> list[RunResult]:
    """Return the results in a study's folder. JSON files with other names are not read."""
    results = []
    paths_by_run: dict[str, Path] = {}
    for path in sorted(folder.glob("*-lr*-seed*.json")):
        stored = read_versioned_json(path, _FORMAT, _VERSION)
        try:
            result = pydantic.TypeAdapter(RunResult).validate_python(stored)
        except pydantic.ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise UserError(f"{path} is damaged: it has no proper {field}.") from error
        # A second copy would count as one more seed.
        if (first := paths_by_run.setdefault(result.name, path)) != path:
            raise UserError(f"{first} and {path} hold the same run. Remove one of them.")
        results.append(result)
    return results


def check_comparable(runs: list[RunIdentity]) -> None:
    """Raise unless all runs share their texts, and the runs of each arm share their settings."""
    first_of_arm: dict[str, RunIdentity] = {}
    for run in runs:
        if list(run.texts.items()) != list(runs[0].texts.items()):
            names = _differing_keys(runs[0].texts, run.texts) or ["their order"]
            raise UserError(
                f"{run.name} and {runs[0].name} differ in their texts ({', '.join(names)}), so "
                "their losses cannot be compared. Choose another --out."
            )
        first = first_of_arm.setdefault(run.arm, run)
        if keys := _differing_keys(first.settings, run.settings):
            raise UserError(
                f"The arm {run.arm} has other values of {', '.join(keys)} than in {first.name}. "
                "Give it another name, or choose another --out."
            )
        keys = [k for k in _differing_keys(runs[0].settings, run.settings) if k in _VALIDATION_KEYS]
        if keys and list(run.texts) == ["training"]:
            raise UserError(
                f"{run.name} and {runs[0].name} differ in {', '.join(keys)}, so they would be "
                "validated on other tokens. Judge the study on --eval-data."
            )


def _differing_keys(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]
