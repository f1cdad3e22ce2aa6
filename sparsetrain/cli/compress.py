"""`sparsetrain hessians`, `quantize`, `prune` and `thresholds`."""

import contextlib
import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from sparsetrain.cli.compress_jobs import open_source, print_quantized, print_sparse, rewrite
from sparsetrain.cli.options import (
    DATA_HELP,
    AsJson,
    Data,
    Device,
    Model,
    Precision,
    SeqLen,
    TextField,
    not_empty,
)
from sparsetrain.common.console import announce_loading
from sparsetrain.common.errors import UserError

Samples = Annotated[int, typer.Option(min=1, help="How many sequences to calibrate on.")]
BatchSize = Annotated[
    int | None, typer.Option(min=1, help="[default: 16384 tokens' worth on a GPU, 2048 on a CPU]")
]
NewFolder = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")]
Hessians = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Use these, and do not calibrate.")
]
Skip = Annotated[
    list[str] | None, typer.Option(help="Leave layers whose names end so. Takes *; repeatable.")
]
EvalData = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="[default: the rest of --data]", callback=not_empty),
]
EvalSamples = Annotated[int, typer.Option(min=0, help="How many held-out sequences to score.")]
Wandb = Annotated[bool, typer.Option("--wandb", help="Log the report to W&B.")]
WandbProject = Annotated[str, typer.Option(help="With --wandb.")]

_DAMPING_HELP = "Of a Hessian's mean diagonal. It rises where it must."
_GROUP_HELP = "Inputs that share a scale, or 0 for whole rows. [default: 128, or the next that fits every layer]"


def _blocks(text: str | None) -> Iterable[int] | None:
    if text is None:
        return None
    parts = [
        re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part, re.ASCII) for part in text.split(",")
    ]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(ranges) < len(parts) or not all(ranges):
        raise UserError(f"--layers takes block numbers from 0, as in 0-3,7, not {text!r}.")
    return itertools.chain(*ranges)


def hessians(
    source: Model,
    data: Data,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new folder, or one that this command began.")
    ],
    samples: Samples = 128,
    seq_len: SeqLen = None,
    layers: Annotated[
        str | None, typer.Option(help="Only these blocks, counted from 0, as in 0-3,7.")
    ] = None,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    device: Device = "auto",
    dtype: Precision = "auto",
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON in place of a sentence.")
    ] = False,
) -> None:
    """Store XᵀX of the input of every layer, one block at a time."""
    blocks = _blocks(layers)
    announce_loading()
    with contextlib.redirect_stdout(sys.stderr):  # some libraries print as they load
        from sparsetrain.compress import compute_hessians
        from sparsetrain.data.stream import Text

        text = Text(data, text_field)
        model, first = open_source(source)
        stored = compute_hessians(
            **model, data=text, out=out, samples=samples, seq_len=seq_len, layers=blocks, batch_size=batch_size,
            device=device, dtype=dtype,
        )  # fmt: skip
    if first and stored is not None:
        facts = {
            "folder": str(stored.folder),
            **dataclasses.asdict(stored.origin),
            "layers": list(stored),
        }
        print(json.dumps(facts, indent=2) if as_json else stored)


def quantize(
    context: typer.Context,
    source: Model,
    out: NewFolder,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help=DATA_HELP, callback=not_empty)
    ] = None,
    hessians: Hessians = None,
    bits: Annotated[int, typer.Option(help="4 or 8.")] = 4,
    group_size: Annotated[int | None, typer.Option(help=_GROUP_HELP)] = None,
    symmetric: Annotated[
        bool, typer.Option("--symmetric/--asymmetric", help="Without or with zero points.")
    ] = True,
    act_order: Annotated[
        bool, typer.Option(help="Round the inputs with the largest activations first.")
    ] = True,
    damping: Annotated[float, typer.Option(help=_DAMPING_HELP)] = 0.01,
    allow_rounding: Annotated[
        bool, typer.Option("--allow-rounding", help="Round plainly where GPTQ cannot.")
    ] = False,
    skip: Skip = None,
    samples: Samples = 128,
    seq_len: SeqLen = None,
    eval_data: EvalData = None,
    eval_samples: EvalSamples = 16,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    device: Device = "auto",
    dtype: Precision = "auto",
    wandb: Wandb = False,
    wandb_project: WandbProject = "sparsetrain",
    as_json: AsJson = False,
) -> None:
    """Quantize a model's weights with GPTQ, into a compressed-tensors checkpoint."""
    rewrite("quantize", dict(context.params), print_quantized)


def prune(
    context: typer.Context,
    source: Model,
    out: NewFolder,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help=f"{DATA_HELP} Magnitude only measures perplexity on it.",
            callback=not_empty,
        ),
    ] = None,
    hessians: Hessians = None,
    method: Annotated[str, typer.Option(help="magnitude, wanda, ria or sparsegpt.")] = "sparsegpt",
    sparsity: Annotated[
        str, typer.Option(help="The fraction of each layer's weights to zero, or 2:4.")
    ] = "0.5",
    activation_sparsity: Annotated[
        float | None,
        typer.Option(
            help="Also calibrate thresholds that zero this fraction of each layer's inputs."
        ),
    ] = None,
    damping: Annotated[float, typer.Option(help=f"Only for sparsegpt. {_DAMPING_HELP}")] = 0.01,
    allow_magnitude: Annotated[
        bool,
        typer.Option("--allow-magnitude", help="Prune by magnitude where the method cannot work."),
    ] = False,
    skip: Skip = None,
    samples: Samples = 128,
    seq_len: SeqLen = None,
    eval_data: EvalData = None,
    eval_samples: EvalSamples = 16,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    device: Device = "auto",
    dtype: Precision = "auto",
    wandb: Wandb = False,
    wandb_project: WandbProject = "sparsetrain",
    as_json: AsJson = False,
) -> None:
    """Set a share of a model's weights to zero, in an ordinary Hugging Face folder."""
    rewrite("prune", dict(context.params), print_sparse)


def thresholds(
    context: typer.Context,
    source: Model,
    data: Data,
    out: NewFolder,
    activation_sparsity: Annotated[
        float, typer.Option(help="The fraction of each layer's inputs to zero.")
    ] = 0.5,
    skip: Skip = None,
    samples: Samples = 128,
    seq_len: SeqLen = None,
    eval_data: EvalData = None,
    eval_samples: EvalSamples = 16,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    device: Device = "auto",
    dtype: Precision = "auto",
    wandb: Wandb = False,
    wandb_project: WandbProject = "sparsetrain",
    as_json: AsJson = False,
) -> None:
    """Calibrate thresholds under which a layer's inputs count as zero, and store them with the model."""
    rewrite("calibrate_thresholds", dict(context.params), print_sparse)
