"""What the benchmarks of whole models share: the measuring of a stretch of steps, and the report."""

from collections.abc import Callable
from typing import Any

import torch

from sparsetrain.bench.harness import Report
from sparsetrain.common.console import progress
from sparsetrain.common.timing import joules, now, peak_memory

Figures = dict[str, float]

_LOSS_TOLERANCE = 2e-3
_COLUMNS = {
    "ffn": ("FFN", "{}"),
    "ms_per_step": ("ms a step", "{:.1f}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
    "millijoules_per_token": ("mJ a token", "{:.2f}"),
    "loss": ("loss", "{:.4f}"),
}


class Stretch:
    """Starts measuring when it is made. `left_over` is memory that belongs to something else."""

    def __init__(self, device: torch.device, left_over: int) -> None:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        now(device)
        self._device, self._left_over, self._energy, self._start = (
            device,
            left_over,
            joules(device),
            now(device),
        )

    def end(self, steps: int, tokens: int) -> Figures:
        """`tokens` counts one step's."""
        figures = {"ms_per_step": (now(self._device) - self._start) * 1e3 / steps}
        if self._energy is not None and (energy := joules(self._device)) is not None:
            figures["millijoules_per_token"] = (energy - self._energy) * 1e3 / steps / tokens
        if self._device.type == "cuda":  # a process has only one peak
            figures["peak_memory_gib"] = (peak_memory(self._device) - self._left_over) / 2**30
        return figures


def compare(
    measure: Callable[[str], Figures], device: torch.device, setup: dict[str, Any]
) -> Report:
    """`measure` takes `relu` or `sparse`, and gives a stretch's figures and its loss. Any others go to the summary."""
    order = ["relu", "sparse", "sparse", "relu"]  # so that drifting clocks favour neither
    rounds: dict[str, list[Figures]] = {"relu": [], "sparse": []}
    with progress("Measuring", len(order)) as bar:
        for done, ffn in enumerate(order):
            bar.update(done, ffn)
            rounds[ffn].append(measure(ffn))
    rows = []
    for ffn, (first, second) in rounds.items():
        row: dict[str, Any] = {
            key: (first[key] + second[key]) / 2
            for key in _COLUMNS
            if key in first and key in second
        }
        rows.append(
            {"ffn": ffn, "tokens_per_s": setup["tokens_per_step"] / row["ms_per_step"] * 1e3} | row
        )
    dense, sparse = rows
    summary = {"speedup": dense["ms_per_step"] / sparse["ms_per_step"]}
    summary |= {key: value for key, value in rounds["sparse"][0].items() if key not in _COLUMNS}
    for name, key in (
        ("memory_ratio", "peak_memory_gib"),
        ("energy_ratio", "millijoules_per_token"),
    ):
        if dense.get(key) and sparse.get(key):
            summary[name] = sparse[key] / dense[key]
    columns = {key: column for key, column in _COLUMNS.items() if key in dense}
    agree = abs(sparse["loss"] - dense["loss"]) <= _LOSS_TOLERANCE * abs(dense["loss"])
    return Report(
        device, setup, columns, rows, summary, None if agree else "the two models' losses differ"
    )
