"""The command `sparsetrain generate`."""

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
    prompt: Annotated[
        list[str], typer.Option(metavar="TEXT", help="The text to continue. Repeat it for a batch.")
    ],
    max_new_tokens: Annotated[
        int | None,
        typer.Option(help="Tokens per prompt. [default: 128, or what the context has room for]"),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Sample at this temperature. [default: greedy]")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample among this many of the likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Sample among the likeliest tokens whose probabilities add up to this."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Make sampling repeatable.")] = None,
    ignore_end: Annotated[
        bool, typer.Option("--ignore-end", help="Go on after an EOS token.")
    ] = False,
    pack: Annotated[
        bool | None,
        typer.Option(
            help="Pack every pruned layer, or run everything dense. "
            "[default: pack where it is faster]"
        ),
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
    """Continue a prompt, skipping whichever zeros the model has."""
    announce_loading()
    from sparsetrain.inference.generate import load_and_generate
    from sparsetrain.inference.packing.prepare import PackMode
    from sparsetrain.inference.request import Sampling

    stdout = sys.stdout

    def write(text: str) -> None:
        """Print to the real standard output, replacing what its encoding cannot show."""
        encoding = stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", file=stdout, flush=True)

    pack_modes: dict[bool | None, PackMode] = {True: "always", None: "if_faster", False: "never"}
    # The texts of a batch would interleave, so they are printed at the end.
    streaming = len(prompt) == 1 and not as_json
    # Some libraries print as they load, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        result = load_and_generate(
            source,
            prompt,
            Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed),
            max_new_tokens=max_new_tokens,
            ignore_eos=ignore_end,
            stream=(lambda _, text: write(text)) if streaming else None,
            compiled=compile,
            thresholds=thresholds,
            device=device,
            dtype=dtype,
            pack=pack_modes[pack],
        )

    if as_json:
        setup = {"model": source, "prompts": prompt}
        print(json.dumps(setup | dataclasses.asdict(result), indent=2))
        return
    if streaming:
        write("\n")
    else:
        for number, text in enumerate(result.texts, 1):
            console.print(f"Prompt {number}:")
            write(f"{text}\n")
    console.print(str(result))
