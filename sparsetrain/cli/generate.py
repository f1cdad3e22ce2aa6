"""The command `sparsetrain generate`."""

import contextlib
import dataclasses
import io
import json
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparsetrain.cli.options import Compile, Device, Model, Pack, Precision, pack_mode
from sparsetrain.common.console import announce_loading, console
from sparsetrain.common.errors import UserError

if TYPE_CHECKING:
    from sparsetrain.inference.conversation import Conversation


def generate(
    source: Model,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="The text to continue. Repeat it for a batch."),
    ] = None,
    chat: Annotated[
        bool,
        typer.Option(
            "--chat",
            help="Answer the prompt through the model's chat template. "
            "With no prompt, hold a conversation.",
        ),
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="With --chat, the system message.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            help="Tokens per prompt. [default: 128, or 1024 with --chat, or what the context has "
            "room for]"
        ),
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
    pack: Pack = None,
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
    """Continue a prompt or hold a chat, skipping whichever zeros the model has."""
    if not prompt and not chat:
        raise typer.BadParameter("Give one, or --chat for a conversation.", param_hint="--prompt")
    if not prompt and as_json:
        raise typer.BadParameter(
            "A conversation has no JSON. Give a --prompt.", param_hint="--json"
        )
    announce_loading()
    from sparsetrain.inference.conversation import Conversation
    from sparsetrain.inference.generate import load_and_generate
    from sparsetrain.inference.request import Sampling

    stdout = sys.stdout

    def write(text: str) -> None:
        """Print to the real standard output, replacing what its encoding cannot show."""
        encoding = stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", file=stdout, flush=True)

    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    options: dict[str, Any] = {
        "system": system,
        "max_new_tokens": max_new_tokens,
        "ignore_eos": ignore_end,
        "compiled": compile,
        "thresholds": thresholds,
        "device": device,
        "dtype": dtype,
        "pack": pack_mode(pack),
    }
    if not prompt:
        with contextlib.redirect_stdout(sys.stderr):
            conversation = Conversation(source, sampling, **options)
        _converse(conversation, write)
        return

    # The texts of a batch would interleave, so they are printed at the end.
    streaming = len(prompt) == 1 and not as_json
    # Some libraries print as they load, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        stream = (lambda _, text: write(text)) if streaming else None
        result = load_and_generate(source, prompt, sampling, stream=stream, chat=chat, **options)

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


def _read_messages() -> Iterator[str]:
    """Yield each line of standard input that is not blank."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # The request's own check then names a bad byte.
        sys.stdin.reconfigure(errors="surrogateescape")
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and a history)
        console.print("Type a message and press Enter. Ctrl-D ends the conversation.")
    with contextlib.suppress(EOFError):
        while True:
            if message := input("> " if is_typed else "").removeprefix("\ufeff").strip():
                yield message


def _converse(conversation: "Conversation", write: Callable[[str], None]) -> None:
    """Answer each line of standard input, and then report on the last answer."""
    result = None
    for message in _read_messages():
        try:
            result = conversation.answer(message, write)
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            console.print(f"Error: {error}")  # Someone who types can try again.
            continue
        write("\n")
        if not result.ended[0]:
            console.print(f"The answer was cut off after {len(result.tokens[0]):,} tokens.")
    if result is not None:
        console.print(str(result))
