"""The command `sparsetrain report`."""

from pathlib import Path
from typing import Annotated

import typer

_DEFAULT_OUT = Path("report.png")


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A run's folder, or its metrics.jsonl.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")] = _DEFAULT_OUT,
) -> None:
    """Plot the loss, sparsity and throughput of one or more runs.

    Only each run's metrics.jsonl is read, so W&B is not needed.
    """
    from sparsetrain.runs.report import write_report

    print(write_report(runs, out))
