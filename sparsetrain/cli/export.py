"""The command `sparsetrain export`."""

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
            help="A run, one of its checkpoints, a quantized model or one of the TwELL authors'.",
            callback=not_empty,
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[
        str, typer.Option(help="auto (as stored: fp32 for a run), fp32, bf16 or fp16.")
    ] = "auto",
) -> None:
    """Write a run's model as a stock Hugging Face folder.

    The folder includes the tokenizer. No GPU is needed.
    """
    announce_loading()
    import torch

    from sparsetrain.common.devices import choose_dtype
    from sparsetrain.runs.export import export_model

    weight_dtype = None if dtype == "auto" else choose_dtype(dtype, torch.device("cpu"))
    print(export_model(source, out, weight_dtype))
