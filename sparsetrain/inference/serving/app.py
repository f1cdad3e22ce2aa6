"""The server's ASGI application: who may ask, what is refused, and OpenAI's error bodies."""

import asyncio
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.compat.transformers_server import build_openai_app, describe_model
from sparsetrain.inference.request import (
    GenerationRequest,
    PromptTooLongError,
    make_chat_request,
    make_request,
)
from sparsetrain.inference.serving.engine import BatchingEngine, EngineError, Reply
from sparsetrain.inference.serving.schema import ChatBody, CompletionBody

# A body may have this many bytes for each token of the context, and some more for other fields.
_BYTES_PER_TOKEN = 64
_SPARE_BYTES = 2**16


class UnknownModelError(UserError):
    """A request names another model than the one that is served."""


@dataclass(frozen=True)
class ServedModel:
    """A running model, the name by which clients ask for it, and the most tokens in a request."""

    name: str
    engine: BatchingEngine
    tokenizer: Any
    config: PreTrainedConfig
    context: int

    def check_name(self, name: str | None) -> None:
        """Raise `UnknownModelError` if a request names another model."""
        if name not in (None, self.name):
            raise UnknownModelError(f"This server has only {self.name!r}, and not {name!r}.")

    def tokenize(self, body: ChatBody | CompletionBody) -> GenerationRequest:
        """Return the request's tokens, or raise `UserError` if this model cannot answer it."""
        self.check_name(body.model)
        if isinstance(body, CompletionBody):
            return make_request(
                body.prompt, body.max_tokens, self.tokenizer, self.config, context=self.context
            )
        new_tokens = body.max_completion_tokens or body.max_tokens
        return make_chat_request(
            body.chat(), new_tokens, self.tokenizer, self.config, context=self.context
        )


def build_app(served: ServedModel, api_key: str | None) -> FastAPI:
    """Return the application. With an `api_key`, every route but /health needs that key."""
    tokenizer_thread = ThreadPoolExecutor(max_workers=1)

    async def start_reply(fields: dict[str, Any], is_chat: bool) -> Reply:
        body = ChatBody.model_validate(fields) if is_chat else CompletionBody.model_validate(fields)
        request = await asyncio.wrap_future(tokenizer_thread.submit(served.tokenize, body))
        reply = served.engine.submit(request, body.sampling(), body.stop)
        # Each HTTP request has a task of its own, which is cancelled if its client hangs up.
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: reply.release())
        return reply

    async def retrieve_model(name: str) -> dict[str, Any]:
        served.check_name(name)
        return describe_model(name)

    app = build_openai_app(served.name, start_reply, lambda: served.engine.is_running)
    app.add_api_route("/v1/models/{name:path}", retrieve_model)  # A name may hold slashes.
    handled = (UserError, ValidationError, RequestValidationError, HTTPException, EngineError)
    app.exception_handlers = dict.fromkeys((*handled, Exception), _answer_with_error)

    max_bytes = _SPARE_BYTES + _BYTES_PER_TOKEN * served.context
    app.add_middleware(HeaderGuard, api_key=api_key, max_bytes=max_bytes)
    # This counts a body that does not announce its length. It must be the innermost middleware.
    app.user_middleware.append(Middleware(RequestBodyLimitMiddleware, max_bytes))
    return app


class HeaderGuard:
    """A middleware that refuses a wrong API key or an oversized body, before the body is read."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_bytes: int) -> None:
        self._app = app
        self._api_key = api_key
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._api_key is not None and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode(), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
                return _error_response(401, message, code="invalid_api_key")
        size = int(headers.get("content-length", 0))
        if size > self._max_bytes:
            message = f"The request has {size:,} bytes, and the limit is {self._max_bytes:,}."
            return _error_response(413, message)
        return None


def _error_response(
    status: int, message: str, *, param: str | None = None, code: str | None = None
) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": param, "code": code}
    return Response(json.dumps({"error": error}), status, media_type="application/json")


async def _answer_with_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            return _error_response(400, f"This server does not support {param}.", param=param)
        return _error_response(400, f"{param}: {first['msg']}.", param=param)
    if isinstance(error, RequestValidationError):
        return _error_response(400, "The body must be a JSON object, sent as application/json.")
    if isinstance(error, UnknownModelError):
        return _error_response(404, str(error), param="model", code="model_not_found")
    if isinstance(error, PromptTooLongError):
        return _error_response(400, str(error), code="context_length_exceeded")
    if isinstance(error, UserError):
        return _error_response(400, str(error))
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}."
        return _error_response(error.status_code, message)
    if isinstance(error, EngineError):
        return _error_response(503, str(error))
    return _error_response(500, "The server failed. Its log has the cause.")
