"""`sparsetrain generate`."""

import contextlib
import dataclasses
import json
import sys
from typing import Annotated

import typer

from sparsetrain.cli.options import Compile, Device, Model, Precision
from sparsetrain.common.console import announce_loading, console


def generate(
    source: Model,
    prompt: Annotated[list[str], typer.Option(metavar="TEXT", help="Repeat it for a batch.")],
    max_new_tokens: Annotated[
        int | None, typer.Option(help="[default: 128, or what the context has room for]")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Sample at this temperature. [default: greedy]")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample among this many likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample among the likeliest tokens that add up to this.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    ignore_end: Annotated[
        bool, typer.Option("--ignore-end", help="Go on after an end token.")
    ] = False,
    pack: Annotated[
        bool | None, typer.Option(help="--no-pack runs dense. [default: where it is faster]")
    ] = None,
    thresholds: Annotated[
        bool, typer.Option(help="Apply the model's activation thresholds to the new tokens.")
    ] = True,
    compile: Compile = None,
    device: Device = "auto",
    dtype: Precision = "auto",
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON in place of the text and the report.")
    ] = False,
) -> None:
    """Continue a prompt, with pruned layers packed and ReLU blocks sparse."""
    announce_loading()
    from sparsetrain.inference.api import generate_with
    from sparsetrain.inference.request import Sampling

    out, sampling = sys.stdout, Sampling(temperature, top_k, top_p, seed)

    def write(text: str) -> None:
        """A terminal that is not UTF-8 gets what it can show."""
        encoding = out.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", file=out, flush=True)

    live = len(prompt) == 1 and not as_json
    options = {
        "ignore_end": ignore_end,
        "compiled": compile,
        "stream": (lambda _, text: write(text)) if live else None,
    }
    options["thresholds"] = thresholds
    with contextlib.redirect_stdout(sys.stderr):  # some libraries print as they load
        result = generate_with(
            source,
            prompt,
            max_new_tokens,
            sampling,
            None,
            device=device,
            dtype=dtype,
            packed=pack,
            **options,
        )
    if as_json:
        print(
            json.dumps({"model": source, "prompts": prompt} | dataclasses.asdict(result), indent=2)
        )
        return
    for number, text in enumerate(result.texts, 1):
        if not live:
            console.print(f"Prompt {number}:")
        write("\n" if live else f"{text}\n")
    console.print(str(result))
