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
            help="A run, one of its checkpoints, a quantized model or a TwELL paper's model.",
            callback=not_empty,
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="PATH", help="A new or empty folder, or with --gguf, a NAME.gguf."),
    ],
    dtype: Annotated[
        str, typer.Option(help="auto (as stored: fp32 for a run), fp32, bf16 or fp16.")
    ] = "auto",
    as_silu: Annotated[
        bool,
        typer.Option(
            "--as-silu",
            help="Write a ReLU model as a SiLU model that computes the same, for vLLM and others.",
        ),
    ] = False,
    gguf: Annotated[
        bool, typer.Option("--gguf", help="Write that model as GGUF, for llama.cpp and Ollama.")
    ] = False,
) -> None:
    """Write a run's model as a stock Hugging Face folder, or as a GGUF file.

    Either includes the tokenizer. No GPU is needed.
    """
    announce_loading()
    import torch

    from sparsetrain.common.devices import choose_dtype
    from sparsetrain.runs.export import export_model

    weight_dtype = None if dtype == "auto" else choose_dtype(dtype, torch.device("cpu"))
    print(export_model(source, out, weight_dtype, as_silu=as_silu, gguf=gguf))
