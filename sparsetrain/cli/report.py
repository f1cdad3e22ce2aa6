"""`sparsetrain report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A run's folder, or its metrics.jsonl.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")] = Path(
        "report.png"
    ),
) -> None:
    """Draw the loss, sparsity by layer and throughput of one run or several. Needs no W&B."""
    from sparsetrain.runs.report import write_report

    print(write_report(runs, out))
