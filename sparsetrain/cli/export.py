"""`sparsetrain export`."""

from pathlib import Path
from typing import Annotated

import typer

from sparsetrain.cli.options import not_empty
from sparsetrain.common.console import announce_loading


def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="RUN",
            help="A run, one of its checkpoints, or a model of the TwELL authors.",
            callback=not_empty,
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[
        str, typer.Option(help="auto (as stored: fp32 for a run), fp32, bf16 or fp16.")
    ] = "auto",
) -> None:
    """Write a stock Hugging Face folder, tokenizer included. Needs no GPU."""
    announce_loading()
    import torch

    from sparsetrain.common.devices import choose_dtype
    from sparsetrain.runs import export as exporting

    precision = None if dtype == "auto" else choose_dtype(dtype, torch.device("cpu"))
    print(exporting.export(source, out, precision))
