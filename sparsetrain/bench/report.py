"""A benchmark's result, as a table or as JSON."""

import json
import shutil
import sys
from dataclasses import dataclass
from typing import Any

import torch
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from sparsetrain.common.devices import device_name
from sparsetrain.common.errors import UserError


def print_table(columns: dict[str, tuple[str, str]], rows: list[dict[str, Any]]) -> None:
    """On a terminal, cells wrap between words to fit it. No word or number is ever cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    cells = [
        ["" if row.get(key) is None else style.format(row[key]) for key, (_, style) in columns.items()] for row in rows
    ]
    for (heading, _), *texts in zip(columns.values(), *cells, strict=True):
        longest = max(map(cell_len, " ".join([heading, *texts]).split()), default=0)
        table.add_column(heading, justify="right", min_width=longest)
    for texts in cells:
        table.add_row(*texts)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    Console(markup=False, highlight=False, emoji=False, width=width).print("", table, "", crop=False)


@dataclass
class Report:
    device: torch.device
    setup: dict[str, Any]
    columns: dict[str, tuple[str, str]]
    """A row's key → its heading and its format."""
    rows: list[dict[str, Any]]
    summary: dict[str, float]
    wrong: str | None
    """What failed its check, if anything did."""

    def show(self, as_json: bool) -> None:
        """Print everything, and then raise if a result was wrong."""
        setup = {"device": device_name(self.device), "torch": str(torch.__version__)} | self.setup
        if as_json:
            print(json.dumps(setup | {"rows": self.rows} | self.summary | {"correct": not self.wrong}, indent=2))
        else:
            print(", ".join(f"{key} {value}" for key, value in setup.items()))
            print_table(self.columns, self.rows)
            print(", ".join(f"{key.replace('_', ' ')} {value:.3f}" for key, value in self.summary.items()))
        if self.wrong:
            raise UserError(f"Wrong result: {self.wrong}.")
