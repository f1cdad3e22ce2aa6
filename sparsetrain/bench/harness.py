"""The report that every benchmark returns, which prints itself as a table or as JSON."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sparsetrain.common.console import print_table
from sparsetrain.common.devices import device_name
from sparsetrain.common.errors import UserError

TableRow = dict[str, Any]
TableColumns = dict[str, tuple[str, str]]
"""Maps a key of the rows to its column's heading and format string."""


@dataclass
class BenchmarkReport:
    """The result of a benchmark. The keys of `setup`, `rows` and `summary` are those of `--json`.

    Attributes:
        device: The device that was measured, or None for a report of stored results. The report
            then names neither this machine's device nor its version of torch.
        setup: The settings that the figures depend on, which are printed above the table.
        columns: The table's columns. The JSON also has the keys of a row that are not among them.
        rows: The measurements.
        summary: The overall figures, which are printed below the table.
        failure: A description of what failed its accuracy check, or None if everything passed.
    """

    device: torch.device | None
    setup: dict[str, Any]
    columns: TableColumns
    rows: list[TableRow]
    summary: dict[str, float]
    failure: str | None

    def show(self, as_json: bool) -> None:
        """Print the whole report, and then raise a `UserError` if a result was wrong."""
        setup = self.setup
        if self.device is not None:
            setup = {"device": device_name(self.device), "torch": str(torch.__version__)} | setup
        if as_json:
            content = setup | {"rows": self.rows} | self.summary | {"correct": not self.failure}
            print(json.dumps(content, indent=2))
        else:
            print(", ".join(f"{key} {value}" for key, value in setup.items()))
            print_table(self.columns, self.rows)
            summary = [
                f"{key.replace('_', ' ')} {value:.3f}" for key, value in self.summary.items()
            ]
            print(", ".join(summary))
        if self.failure:
            raise UserError(f"Wrong result: {self.failure}.")


def used_columns(columns: TableColumns, rows: Sequence[TableRow]) -> TableColumns:
    """Return the `columns` for which at least one of the `rows` has a value."""
    return {key: column for key, column in columns.items() if any(key in row for row in rows)}


def geometric_means(rows: Sequence[TableRow], keys: Iterable[str]) -> dict[str, float]:
    """Return each key's geometric mean over the rows that have it, skipping keys that none has."""
    means = {}
    for key in keys:
        if values := [row[key] for row in rows if key in row]:
            means[key] = statistics.geometric_mean(values)
    return means
