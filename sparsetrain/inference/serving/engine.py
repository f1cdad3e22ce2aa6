"""Run requests through `transformers`' continuous batching, and turn their tokens into text.

Its scheduler and its paged KV cache run in a thread of their own, and call the model's layers as
they are, packed or not. A second thread hands each step's tokens to the event loop.
"""

import asyncio
import contextlib
import functools
import itertools
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.data.special_tokens import stop_tokens
from sparsetrain.inference.continuation import Continuation
from sparsetrain.inference.decoder import without_cudnn_attention
from sparsetrain.inference.request import GenerationRequest, Sampling
from sparsetrain.inference.step_model import shallow_eval_copy

PAGE_TOKENS = 256
"""The KV cache is given to requests in pages of this many tokens."""

MAX_STEP_TOKENS = 1024
"""A longer prompt is read over several steps, so that other requests keep getting tokens."""

# A CUDA graph is captured for each multiple of this in the batch's total length.
_GRAPH_LENGTH_MULTIPLE = 1024
_POLL_SECONDS = 0.1


class EngineError(RuntimeError):
    """The model failed on a request, or no longer runs."""


class Reply:
    """The answer to one request. Iterating over it yields its text as that is generated.

    Attributes:
        prompt: The prompt's token ids.
        finish_reason: `stop` after an EOS token or a stop string, `length`, or None until then.
    """

    def __init__(
        self,
        request: GenerationRequest,
        stop_strings: Sequence[str],
        tokenizer: Any,
        eos_ids: set[int],
        release: Callable[[], object],
    ) -> None:
        self.prompt = request.prompts[0]
        self.finish_reason: str | None = None
        self.release = release
        self._stop_strings = stop_strings
        self._continuation = Continuation(tokenizer, request.preceding_tokens(0), eos_ids, None)
        self._sent = 0  # How many characters have been yielded.
        self._loop = asyncio.get_running_loop()
        self._outputs: asyncio.Queue[Any] = asyncio.Queue()

    @property
    def tokens(self) -> list[int]:
        """The new token ids so far, up to the one that ended the text."""
        return self._continuation.tokens

    def deliver(self, output: Any) -> None:
        """Take the scheduler's output for one step, or an `EngineError`, from any thread."""
        with contextlib.suppress(RuntimeError):  # The event loop has ended.
            self._loop.call_soon_threadsafe(self._outputs.put_nowait, output)

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            while self.finish_reason is None:
                output = await self._outputs.get()
                if isinstance(output, EngineError):
                    raise output
                if output.error is not None:
                    raise EngineError(f"The model failed: {output.error}")
                end = self._advance(output.generated_tokens, output.is_finished())
                if piece := self._continuation.text[self._sent : end]:
                    self._sent = end
                    yield piece
        finally:
            self.release()

    def _advance(self, all_tokens: list[int], is_last: bool) -> int:
        """Add the tokens that are new, and return how many characters are now certain."""
        continuation = self._continuation
        for token in all_tokens[len(self.tokens) :]:
            continuation.add(token)
        if is_last:
            continuation.flush()
            self.finish_reason = "stop" if continuation.ended else "length"

        text = continuation.text
        matches = [text.find(stop, self._sent) for stop in self._stop_strings]
        if matches := [position for position in matches if position >= 0]:
            self.finish_reason = "stop"
            return min(matches)
        if is_last:
            return len(text)
        # Hold back an ending that may grow into a stop string.
        for position in range(self._sent, len(text)):
            if any(stop.startswith(text[position:]) for stop in self._stop_strings):
                return position
        return len(text)


def _keep_cudnn_to_graphs(model: Any, cuda_graphs: bool) -> Any:
    """Return a shallow copy that leaves cuDNN's attention to captured steps, whose shapes recur."""
    model = shallow_eval_copy(model)
    stock_forward = model.forward

    @functools.wraps(stock_forward)
    def forward(**inputs: Any) -> Any:
        is_captured = cuda_graphs and inputs.get("max_length_q") == 1
        with contextlib.nullcontext() if is_captured else without_cudnn_attention():
            return stock_forward(**inputs)

    model.forward = forward
    return model


class BatchingEngine:
    """Decodes up to `batch` requests at once. Others wait, and join as places become free.

    Args:
        model: A causal language model, which nothing else may call while the engine runs.
        tokenizer: Its tokenizer.
        batch: The most requests in one step.
        cache_tokens: The size of the KV cache, or None for most of the device's free memory.
        cuda_graphs: Whether to replay the steps that read no prompt from CUDA graphs.
    """

    def __init__(
        self, model: Any, tokenizer: Any, *, batch: int, cache_tokens: int | None, cuda_graphs: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = stop_tokens(tokenizer, model.generation_config)
        self._replies: dict[str, Reply] = {}
        self._request_numbers = itertools.count()

        # A request can set only those of the three options that are in use here. It sets all.
        sampling = GenerationConfig(
            do_sample=True, temperature=0.5, top_k=2, top_p=0.5, eos_token_id=self._eos_ids or -1
        )
        pages = cache_tokens and ceil_div(cache_tokens, PAGE_TOKENS)
        batching = ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=pages,
            max_requests_per_batch=batch,
            max_batch_tokens=max(batch, MAX_STEP_TOKENS),
            per_request_processors=True,
            use_cuda_graph=(False, cuda_graphs),
            kv_padding_interval_size=_GRAPH_LENGTH_MULTIPLE,
            auto_switch_to_flash=False,  # It would fetch a kernel from the Hub, and run it.
        )
        model = _keep_cudnn_to_graphs(model, cuda_graphs)
        self.manager: Any = model.init_continuous_batching(sampling, batching)
        self.manager.warmup()
        self.manager.start()
        self._reader = threading.Thread(target=self._read_outputs, daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        """Whether the engine takes requests. An error in a step stops it for good."""
        manager = self.manager
        return manager is not None and bool(manager.is_running())

    def submit(
        self, request: GenerationRequest, sampling: Sampling, stop_strings: Sequence[str] = ()
    ) -> Reply:
        """Queue a request with one prompt. Its place is free once `Reply.release` is called."""
        request_id = str(next(self._request_numbers))

        def release() -> None:
            if self._replies.pop(request_id, None) and (manager := self.manager):
                manager.cancel_request(request_id)

        reply = Reply(request, stop_strings, self._tokenizer, set(self._eos_ids), release)
        self._replies[request_id] = reply
        if sampling.seed is not None and not sampling.greedy:
            torch.manual_seed(sampling.seed)  # The whole batch draws from the global generator.
        manager = self.manager  # `close` may drop it from another thread.
        is_queued = self.is_running and manager.add_request(
            reply.prompt,
            request_id=request_id,
            max_new_tokens=request.new_tokens,
            streaming=True,
            temperature=1.0 if sampling.greedy else float(sampling.temperature or 1),
            top_k=1 if sampling.greedy else min(sampling.top_k or 2**31, 2**31 - 1),
            # Top-k keeps tokens that tie, as they often do in 16 bits. This top-p keeps just one.
            top_p=0.0 if sampling.greedy else float(sampling.top_p or 1),
        )
        if not is_queued:
            release()
            raise EngineError("The model no longer runs.")
        return reply

    def _read_outputs(self) -> None:
        while True:
            was_running = self.is_running
            output = self.manager.get_result(timeout=_POLL_SECONDS)
            if output is None and not was_running:
                break
            if output is not None and (reply := self._replies.get(output.request_id)):
                reply.deliver(output)
        for reply in list(self._replies.values()):
            reply.deliver(EngineError("The model no longer runs."))

    def close(self) -> None:
        """Stop both threads, and let go of the model. Requests that are still open fail."""
        for reply in list(self._replies.values()):
            reply.deliver(EngineError("The server is stopping."))
        if self.is_running:
            self.manager.stop(block=True, hard_stop=True)
        self._reader.join()
        self.manager = None  # FastAPI's caches keep the routes, and so this engine, for good.
