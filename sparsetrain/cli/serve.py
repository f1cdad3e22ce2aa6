"""The command `sparsetrain serve`."""

from typing import Annotated

import typer

from sparsetrain.cli.options import Device, Model, Pack, Precision, not_empty, pack_mode
from sparsetrain.common.console import announce_loading


def serve(
    source: Model,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[
        str,
        typer.Option(help="The address to listen on. 0.0.0.0 is every one.", callback=not_empty),
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY", envvar="SPARSETRAIN_API_KEY", help="The key that clients must send."
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="The model's name in requests. [default: MODEL]", callback=not_empty),
    ] = None,
    batch: Annotated[
        int, typer.Option(min=1, max=1024, help="The most requests at once. Others wait.")
    ] = 16,
    cache_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The size of the KV cache, which all requests share. "
            "[default: twice --batch whole contexts, or what a GPU has room for; 16384 on a CPU]",
        ),
    ] = None,
    cuda_graphs: Annotated[
        bool | None,
        typer.Option(
            help="Replay decode steps from CUDA graphs. [default: on a GPU, if the model allows it]"
        ),
    ] = None,
    pack: Pack = None,
    device: Device = "auto",
    dtype: Precision = "auto",
) -> None:
    """Answer OpenAI's completion and chat requests with one model."""
    announce_loading()
    from sparsetrain.inference.serving.server import ServerOptions, open_server

    options = ServerOptions(
        host=host,
        port=port,
        api_key=api_key,
        name=name,
        batch=batch,
        cache_tokens=cache_tokens,
        cuda_graphs=cuda_graphs,
        pack=pack_mode(pack),
        device=device,
        dtype=dtype,
    )
    with open_server(source, options) as server:
        served = server.served
        print(
            f"Serving {served.name} at {server.url} with up to {served.context:,} tokens a "
            "request. Ctrl-C stops.",
            flush=True,
        )
        server.answer_requests()
