"""`transformers`' OpenAI-compatible server, on a model that we load and run.

Its routes, its response bodies, its event streams and its noticing of clients that leave are used
as they are. Its model manager is replaced, since that loads any model that a request names, and
has no stop strings in a batch. These modules change between minor versions, so the `serve` extra
pins one.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.server import build_server

# Earlier versions lack the first of these, which then fails here and not in a request.
from transformers.cli.serving.utils import CancelOnDisconnect, _StreamError  # noqa: F401

StartReply = Callable[[dict[str, Any], bool], Awaitable[Any]]
"""Takes a request's body and whether it is a chat, and returns the `Reply` of our engine."""

_ROUTES = ("/v1/models", "/v1/completions", "/v1/chat/completions", "/health")


def max_request_tokens(manager: Any) -> int:
    """Return how many tokens of one request a continuous batching manager's KV cache can hold."""
    return int(manager.batch_processor.cache.max_single_request_tokens)


def describe_model(name: str) -> dict[str, Any]:
    """Return OpenAI's object for a model."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "local"}


class _ReplyAsEngine:
    """One reply, behind the interface that the handlers expect of an engine and of its streamer."""

    # With these, the handlers find no template for reasoning or tool calls, and pass text on as is.
    processor = None
    model_config = SimpleNamespace(model_type=None)

    def __init__(self, model_name: str, reply: Any) -> None:
        self.model_id = model_name
        self._reply = reply

    @property
    def total_tokens(self) -> int:
        return len(self._reply.tokens)

    async def generate_non_streaming(self, *_: Any) -> tuple[str, int, list[int]]:
        text = "".join([piece async for piece in self._reply])
        return text, len(self._reply.prompt), self._reply.tokens

    def generate_streaming(self, *_: Any, **__: Any) -> tuple[asyncio.Queue[Any], "_ReplyAsEngine"]:
        queue: asyncio.Queue[Any] = asyncio.Queue()

        async def fill_queue() -> None:
            try:
                async for piece in self._reply:
                    queue.put_nowait(piece)
            except Exception as error:
                details: Any = {"message": str(error), "type": "server_error"}
                queue.put_nowait(_StreamError(details))
            queue.put_nowait(None)

        self._filling = asyncio.create_task(fill_queue())
        return queue, self

    def cancel(self) -> None:
        self._filling.cancel()


async def _end_with_done(events: AsyncIterator[str]) -> AsyncIterator[str]:
    async for event in events:
        yield event
    yield "data: [DONE]\n\n"


class _ReplyHandler:
    """A mixin for both handlers, with which they format our replies."""

    _non_streaming: Any
    _streaming: Any

    def __init__(self, model_name: str, start_reply: StartReply) -> None:
        self._model_name = model_name
        self._start_reply = start_reply

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        is_chat = isinstance(self, ChatCompletionHandler)
        reply = await self._start_reply(body, is_chat)
        arguments = (
            f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            _ReplyAsEngine(self._model_name, reply),
            {"input_ids": reply.prompt},
            {"reply": reply},  # The handlers pass these options on to `_get_finish_reason`.
        )
        if not body.get("stream"):
            return await self._non_streaming(*arguments)
        response = self._streaming(*arguments, stream_options=body.get("stream_options"))
        response.body_iterator = _end_with_done(response.body_iterator)
        return response

    @staticmethod
    def _get_finish_reason(
        generation_kwargs: dict[str, Any], completion_tokens: int, tool_calls: bool = False
    ) -> str:
        return str(generation_kwargs["reply"].finish_reason)


class _ChatHandler(_ReplyHandler, ChatCompletionHandler):
    pass


class _CompletionHandler(_ReplyHandler, CompletionHandler):
    pass


class _SingleModelManager:
    """What the routes /v1/models and /health ask of a model manager."""

    def __init__(self, model_name: str, is_running: Callable[[], bool]) -> None:
        self._model_name = model_name
        self._is_running = is_running

    @property
    def is_dead(self) -> bool:
        return not self._is_running()

    def list_models(self) -> list[dict[str, Any]]:
        return [describe_model(self._model_name)]

    def shutdown(self) -> None:
        """Leave the engine running, since its owner closes it."""


def build_openai_app(
    model_name: str, start_reply: StartReply, is_running: Callable[[], bool]
) -> FastAPI:
    """Return `transformers`' application, without its routes that load, reset or transcribe."""
    parts: dict[str, Any] = {
        "model_manager": _SingleModelManager(model_name, is_running),
        "chat_handler": _ChatHandler(model_name, start_reply),
        "completion_handler": _CompletionHandler(model_name, start_reply),
        "response_handler": None,
        "transcription_handler": None,
        "systemone_handler": None,
    }
    app = build_server(**parts)
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", "") in _ROUTES]
    return app
