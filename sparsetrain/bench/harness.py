"""A benchmark's result, as a table or as JSON."""

import json
from dataclasses import dataclass
from typing import Any

import torch

from sparsetrain.common.console import print_table
from sparsetrain.common.devices import device_name
from sparsetrain.common.errors import UserError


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
            print(
                json.dumps(
                    setup | {"rows": self.rows} | self.summary | {"correct": not self.wrong},
                    indent=2,
                )
            )
        else:
            print(", ".join(f"{key} {value}" for key, value in setup.items()))
            print_table(self.columns, self.rows)
            print(
                ", ".join(
                    f"{key.replace('_', ' ')} {value:.3f}" for key, value in self.summary.items()
                )
            )
        if self.wrong:
            raise UserError(f"Wrong result: {self.wrong}.")
