"""Start the server: check the options, open the port, load the model, and answer until stopped."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.inference.decoder import static_cache_unsupported_reason
from sparsetrain.inference.evaluate import context_length
from sparsetrain.inference.generate import describe_kernels
from sparsetrain.inference.packing.prepare import (
    PackMode,
    describe_layers,
    load_for_generate,
    resolve_device_and_dtype,
)
from sparsetrain.inference.request import GenerationRequest, Sampling
from sparsetrain.inference.serving.engine import BatchingEngine, EngineError
from sparsetrain.inference.serving.gpu_settings import choose_cuda_graphs, default_cache_tokens
from sparsetrain.models.skeleton import build_skeleton
from sparsetrain.models.thresholds import read_thresholds
from sparsetrain.runs.opening import open_architecture, open_tokenizer

try:
    import uvicorn

    from sparsetrain.compat.transformers_server import max_request_tokens
    from sparsetrain.inference.serving.app import ServedModel, build_app
except ImportError as error:
    raise UserError(
        "serve needs further packages, and its own version of transformers. "
        f"Install them with: pip install 'sparsetrain[serve]' ({error})"
    ) from error

log = logging.getLogger(__name__)

# On a CPU, `transformers` would take most of the machine's memory for the KV cache.
_CPU_CACHE_TOKENS = 16384
# After Ctrl-C, clients get this long to read that their requests have ended.
_SHUTDOWN_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The options of `sparsetrain serve`."""

    host: str = "127.0.0.1"
    port: int = 0
    api_key: str | None = None
    name: str | None = None
    batch: int = 16
    cache_tokens: int | None = None
    cuda_graphs: bool | None = None
    pack: PackMode = "if_faster"
    device: str = "auto"
    dtype: str = "auto"


class ModelServer(uvicorn.Server):
    """A server whose model is loaded and whose port is open.

    Attributes:
        url: The base URL for OpenAI's clients.
    """

    def __init__(self, served: ServedModel, listener: socket.socket, api_key: str | None) -> None:
        config = uvicorn.Config(
            build_app(served, api_key),
            log_level="warning",
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self.served = served
        self._listener = listener
        self._has_failed = False
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"

    async def on_tick(self, counter: int) -> bool:
        """Return whether to stop, which a failed model is one more reason for."""
        self._has_failed = not self.served.engine.is_running
        return await super().on_tick(counter) or self._has_failed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop the model first, so that each open request ends with an error and not in silence."""
        await asyncio.to_thread(self.served.engine.close)
        await super().shutdown(sockets)

    def answer_requests(self) -> None:
        """Answer until a signal arrives or `should_exit` is set. Raise if the model fails."""
        with contextlib.suppress(KeyboardInterrupt):
            self.run(sockets=[self._listener])
        if self._has_failed:
            raise UserError("The model failed with the error above, so the server has stopped.")


@contextlib.contextmanager
def open_server(source: str, options: ServerOptions) -> Iterator[ModelServer]:
    """Yield a server for a run, a folder or a Hub name. Mistakes are found before it loads."""
    device, dtype = resolve_device_and_dtype(options.device, options.dtype)
    _check_options(options, device)
    config = open_architecture(source)
    tokenizer = open_tokenizer(source)
    if reason := static_cache_unsupported_reason(build_skeleton(config, dtype)):
        raise UserError(f"{source} cannot be served in batches: {reason}. Use generate.")
    if read_thresholds(config):
        log.warning(
            "The activation thresholds of %s do not apply, since a step mixes prompts with new "
            "tokens.",
            source,
        )

    with listen(options) as listener:
        model = load_for_generate(
            source, device, dtype, pack=options.pack, batch=options.batch, thresholds=False
        )
        with start_server(model, tokenizer, source, listener, options) as server:
            log.info("%s", "\n".join(describe_kernels(describe_layers(model, options.batch))))
            yield server


@contextlib.contextmanager
def start_server(
    model: Any, tokenizer: Any, source: str, listener: socket.socket, options: ServerOptions
) -> Iterator[ModelServer]:
    """Yield a server for a model that is ready to decode, and that messages call `source`."""
    with contextlib.closing(_start_engine(model, tokenizer, options)) as engine:
        asyncio.run(_try_engine(engine, source))
        context = _request_limit(model.config, engine)
        served = ServedModel(options.name or source, engine, tokenizer, model.config, context)
        yield ModelServer(served, listener, options.api_key)


def _check_options(options: ServerOptions, device: torch.device) -> None:
    key = options.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise UserError("The API key must be one or more ASCII characters, without spaces.")
    if options.cuda_graphs and device.type != "cuda":
        raise UserError(f"--cuda-graphs needs a GPU, and the device is {device}.")


def listen(options: ServerOptions) -> socket.socket:
    """Open the port. Clients that connect while the model loads wait until it is ready."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {options.port} of {options.host}: {error}"
        ) from error
    # Connections inherit this, without which a streamed token could wait for the next one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if options.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning(
            "Warning: anyone who reaches %s can use the model. Set --api-key.", options.host
        )
    return listener


@explain_out_of_memory("Give a smaller --cache-tokens or --batch.")
def _start_engine(model: Any, tokenizer: Any, options: ServerOptions) -> BatchingEngine:
    batch = options.batch
    cuda_graphs = False
    cache_tokens: int | None = _CPU_CACHE_TOKENS
    try:
        if model.device.type == "cuda":
            cuda_graphs = choose_cuda_graphs(model, batch, options.cuda_graphs)
            torch.cuda.empty_cache()  # What packing left there would not count as free.
            free_bytes, _ = torch.cuda.mem_get_info(model.device)
            cache_tokens = default_cache_tokens(model, batch, free_bytes)
        return BatchingEngine(
            model,
            tokenizer,
            batch=batch,
            cache_tokens=options.cache_tokens or cache_tokens,
            cuda_graphs=cuda_graphs,
        )
    except MemoryError as error:
        raise UserError(f"The KV cache does not fit. Try --cache-tokens. ({error})") from error
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise UserError(
            f"transformers' continuous batching cannot run {type(model).__name__}: {error}. "
            "Use generate."
        ) from error


async def _try_engine(engine: BatchingEngine, source: str) -> None:
    """Run one short request, so that a model that fails does so before any client waits for it."""
    try:
        async for _ in engine.submit(GenerationRequest([[0, 1]], new_tokens=2), Sampling()):
            pass
    except EngineError as error:
        raise UserError(f"{source} cannot be served. {error}") from error


def _request_limit(config: PreTrainedConfig, engine: BatchingEngine) -> int:
    """Return the most tokens that a prompt and its answer may have together."""
    cache_limit = max_request_tokens(engine.manager)
    return min(context_length(config) or cache_limit, cache_limit)
