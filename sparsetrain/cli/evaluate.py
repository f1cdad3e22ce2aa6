"""`sparsetrain eval`."""

import contextlib
import dataclasses
import json
import sys
from typing import Annotated

import typer

from sparsetrain.cli.options import Data, Device, Model, Precision, SeqLen, TextField
from sparsetrain.common.console import announce_loading


def evaluate(
    source: Model,
    data: Data,
    seq_len: SeqLen = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Score only this many sequences, from the start.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="[default: up to 4096 tokens' worth]")
    ] = None,
    text_field: TextField = "text",
    device: Device = "auto",
    dtype: Precision = "auto",
    thresholds: Annotated[
        bool, typer.Option(help="Apply the model's activation thresholds, if it has any.")
    ] = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON in place of a sentence.")
    ] = False,
) -> None:
    """Measure a causal language model's perplexity on a text."""
    announce_loading()
    from sparsetrain.common.devices import choose_device, choose_dtype
    from sparsetrain.data.stream import Text
    from sparsetrain.inference import evaluate as evaluation
    from sparsetrain.runs.opening import open_model, open_tokenizer

    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    with contextlib.redirect_stdout(sys.stderr):  # some libraries print as they load
        text = Text(data, text_field)
        tokenizer, model = open_tokenizer(source), open_model(source, place, precision)
        result = evaluation.evaluate(
            model,
            tokenizer,
            text,
            seq_len=seq_len,
            samples=samples,
            batch_size=batch_size,
            thresholds=thresholds,
        )
    facts = {
        "model": source,
        "data": data,
        "device": str(place),
        "dtype": str(precision).removeprefix("torch."),
    }
    print(json.dumps(dataclasses.asdict(result) | facts, indent=2) if as_json else result)
