"""The command `sparsetrain eval`."""

import contextlib
import dataclasses
import functools
import json
import sys
from typing import Annotated, Literal

import typer

from sparsetrain.cli.options import (
    Data,
    Device,
    KeepSpecialTokens,
    Model,
    Precision,
    SeqLen,
    TextField,
)
from sparsetrain.common.console import announce_loading


def evaluate(
    source: Model,
    data: Data,
    protocol: Annotated[
        Literal["documents", "wikitext"],
        typer.Option(help="Score every token of every document, or as papers do on WikiText-2."),
    ] = "documents",
    seq_len: SeqLen = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Score only this many sequences, from the start.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Sequences per forward pass. [default: up to 4096 tokens' worth]"),
    ] = None,
    text_field: TextField = "text",
    keep_special_tokens: KeepSpecialTokens = False,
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
    from sparsetrain.data.corpus import TextStream
    from sparsetrain.inference.evaluate import evaluate as evaluate_documents
    from sparsetrain.inference.evaluate import evaluate_as_wikitext
    from sparsetrain.runs.opening import open_model, open_tokenizer

    torch_device = choose_device(device)
    torch_dtype = choose_dtype(dtype, torch_device)
    # Some libraries print as they load, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        text = TextStream(data, text_field, keep_special_tokens)
        if protocol == "wikitext":
            from sparsetrain.data.rows import read_rows

            score = functools.partial(evaluate_as_wikitext, rows=read_rows(data, text_field))
        else:
            score = functools.partial(evaluate_documents, text=text)
        tokenizer = open_tokenizer(source)
        model = open_model(source, torch_device, torch_dtype)
        result = score(
            model,
            tokenizer,
            seq_len=seq_len,
            samples=samples,
            batch_size=batch_size,
            thresholds=thresholds,
        )
    if not as_json:
        print(result)
        return
    setup = {
        "model": source,
        "data": data,
        "protocol": protocol,
        "device": str(torch_device),
        "dtype": str(torch_dtype).removeprefix("torch."),
    }
    print(json.dumps(dataclasses.asdict(result) | setup, indent=2))
