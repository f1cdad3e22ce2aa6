"""Compare a study's results: the table of last losses, the time to a loss, and the plot."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple, TypeVar

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sparsetrain.bench.harness import TableColumns, TableRow, used_columns
from sparsetrain.bench.quality.results import RunResult, format_tokens
from sparsetrain.common.files import write_plot

# The arms whose last losses the other arms race to. The first is also the baseline of the losses.
_REFERENCES = ("dense", "narrow", "adamw")

_Key = TypeVar("_Key", bound=Hashable)


class ArmAtBudget(NamedTuple):
    """The runs of one arm at one budget and one learning rate, which differ only in their seed."""

    runs: list[RunResult]

    @property
    def first(self) -> RunResult:
        return self.runs[0]

    @property
    def loss(self) -> float:
        return statistics.fmean(run.loss for run in self.runs)

    @property
    def timed_runs(self) -> list[RunResult]:
        """The runs that had their device to themselves, and the same device as the first such."""
        timed = [run for run in self.runs if run.seconds]
        return [run for run in timed if run.device == timed[0].device]

    @property
    def seconds(self) -> float | None:
        times = [run.seconds for run in self.timed_runs if run.seconds]
        return statistics.fmean(times) if times else None


def _group(results: list[RunResult], key: Callable[[RunResult], _Key]) -> list[ArmAtBudget]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return [ArmAtBudget(runs) for runs in groups.values()]


class ArmComparison:
    """The results of a study. At each budget, an arm is represented by its best learning rate."""

    def __init__(self, results: list[RunResult]) -> None:
        results = sorted(results, key=lambda run: (run.tokens, run.arm, run.lr, run.seed))
        self._points = _group(results, lambda run: (run.arm, run.tokens, run.lr))
        # Each arm's best point at each budget, by rising budget.
        self._best: dict[str, dict[int, ArmAtBudget]] = defaultdict(dict)
        for point in self._points:
            by_budget = self._best[point.first.arm]
            rival = by_budget.get(point.first.tokens)
            if point.loss < (math.inf if rival is None else rival.loss):
                by_budget[point.first.tokens] = point

    def table(self) -> tuple[TableColumns, list[TableRow]]:
        """Return the columns, and a row for each arm, budget and learning rate."""
        rows = [self._row(point) for point in self._points]
        columns = {
            "arm": ("Arm", "{}"),
            "tokens": ("Tokens", "{:,}"),
            "lr": ("Rate", "{:g}"),
            "seeds": ("Seeds", "{}"),
            "diverged": ("Diverged", "{}"),
            "loss": ("Loss", "{:.4f}"),
            "spread": ("Spread of seeds", "{:.2%}"),
            "against_dense": ("Against dense", "{:+.2%}"),
        }
        for name in next((list(row["losses"]) for row in rows if "losses" in row), [])[1:]:
            columns[f"against_dense_on_{name}"] = (f"On {name}", "{:+.2%}")
        columns |= {
            "seconds": ("Seconds", "{:.1f}"),
            "device": ("Timed on", "{}"),
            "fewest_nonzeros": ("Fewest non-zeros", "{:.1f}"),
            "most_nonzeros": ("Most non-zeros", "{:.1f}"),
            "dead": ("Dead", "{:.2%}"),
        }
        if len({row["device"] for row in rows if "device" in row}) < 2:
            del columns["device"]
        return used_columns(columns, rows), rows

    def _row(self, point: ArmAtBudget) -> TableRow:
        first = point.first
        row: TableRow = {
            "arm": first.arm,
            "tokens": first.tokens,
            "lr": first.lr,
            "seeds": len(point.runs),
        }
        if diverged := sum(not run.losses for run in point.runs):
            return row | {"diverged": diverged}

        row["loss"] = point.loss
        row["losses"] = losses = _mean_losses(point)
        if len(point.runs) > 1:
            by_seed = [run.loss for run in point.runs]
            row["spread"] = (max(by_seed) - min(by_seed)) / point.loss
        if dense := self._best.get(_REFERENCES[0], {}).get(first.tokens):
            row["against_dense"] = point.loss / dense.loss - 1
            for name, dense_loss in list(_mean_losses(dense).items())[1:]:
                row[f"against_dense_on_{name}"] = losses[name] / dense_loss - 1
        if point.seconds:
            row["seconds"] = point.seconds
            row["device"] = point.timed_runs[0].device
        if nonzeros := [value for run in point.runs for value in run.nonzeros]:
            row["fewest_nonzeros"] = min(nonzeros)
            row["most_nonzeros"] = max(nonzeros)
            row["dead"] = max(run.dead or 0.0 for run in point.runs)
        return row

    def speedups(self) -> dict[str, float]:
        """Return how many times sooner each arm reaches each last loss of a reference arm."""
        speedups = {}
        for reference, arm in itertools.product(_REFERENCES, self._best):
            for tokens, goal in self._best.get(reference, {}).items():
                if arm == reference or not goal.seconds:
                    continue
                if seconds := self._seconds_to_loss(arm, goal.loss, goal.timed_runs[0].device):
                    key = f"{arm}_speedup_to_{reference}_at_{format_tokens(tokens)}"
                    speedups[key] = goal.seconds / seconds
        return speedups

    def _seconds_to_loss(self, arm: str, loss: float, device: str) -> float | None:
        """Return the time of a whole schedule that ends at `loss`, or None if no two bracket it.

        A loss in the middle of a run says little, since most of its fall comes as the rate decays.
        So only last losses are used. They are interpolated in log tokens, and so is the log time.
        """
        timed = [
            (point.loss, point.seconds)
            for point in self._best[arm].values()
            if point.seconds and point.timed_runs[0].device == device
        ]
        for (short_loss, short_time), (long_loss, long_time) in itertools.pairwise(timed):
            if long_loss <= loss <= short_loss and long_loss < short_loss:
                fraction = (short_loss - loss) / (short_loss - long_loss)
                return float(short_time * (long_time / short_time) ** fraction)
        return None

    def plot(self, path: Path) -> None:
        """Draw the last losses, and below them each arm's longest run, against tokens and time."""
        figure = Figure(figsize=(10, 7.5), layout="constrained")
        axes = figure.subplots(2, 2)
        for index, (arm, by_budget) in enumerate(self._best.items()):
            if not by_budget:
                continue
            points = list(by_budget.values())
            last_losses = [(point.first.tokens, point.seconds, point.loss) for point in points]
            longest = (points[-1].timed_runs or points[-1].runs)[0]
            # The first fifth of a curve is so steep that it would flatten the rest.
            curve = [entry for entry in longest.curve if entry[0] >= longest.tokens / 5]
            for (by_tokens, by_time), entries, marker in zip(
                axes, (last_losses, curve), ("o", "."), strict=True
            ):
                style = {"color": f"C{index}", "marker": marker, "label": arm}
                by_tokens.plot([e[0] for e in entries], [e[2] for e in entries], **style)
                timed = [entry for entry in entries if entry[1]]
                by_time.plot([e[1] for e in timed], [e[2] for e in timed], **style)

        for (by_tokens, by_time), label in zip(
            axes, ("Last loss of whole runs", "Validation loss in the longest run"), strict=True
        ):
            by_tokens.set(xlabel="Tokens", ylabel=label)
            by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
            by_time.set(xlabel="Seconds")
            by_time.sharey(by_tokens)
            by_tokens.grid(alpha=0.25)
            by_time.grid(alpha=0.25)
        if not any(len(line.get_xydata()) for line in axes[0, 1].lines):
            for by_time in axes[:, 1]:
                by_time.set_axis_off()
                by_time.text(
                    0.5, 0.5, "No run was timed.", ha="center", transform=by_time.transAxes
                )
        if axes[0, 0].lines:
            axes[0, 0].legend(frameon=False)
        write_plot(figure, path)


def _mean_losses(point: ArmAtBudget) -> dict[str, float]:
    names = point.first.losses
    return {name: statistics.fmean(run.losses[name] for run in point.runs) for name in names}
