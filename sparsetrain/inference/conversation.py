"""A conversation with a chat model, which forgets its oldest turns when the context runs short."""

import dataclasses
import logging
from collections.abc import Callable

from sparsetrain.inference.evaluate import context_length
from sparsetrain.inference.generate import Generation, TextGenerator
from sparsetrain.inference.packing.prepare import (
    PackMode,
    load_for_generate,
    resolve_device_and_dtype,
)
from sparsetrain.inference.request import (
    Chat,
    GenerationRequest,
    PromptTooLongError,
    Sampling,
    make_request,
    start_chat,
)
from sparsetrain.runs.opening import open_architecture, open_tokenizer

log = logging.getLogger(__name__)

# Old turns are forgotten until the answer has this share of the context, or all that it may use.
_ANSWER_SHARE = 0.25


class Conversation:
    """Loads a model, and answers one message after another.

    The arguments are those of `load_and_generate`.
    """

    def __init__(
        self,
        source: str,
        sampling: Sampling,
        *,
        system: str | None,
        max_new_tokens: int | None,
        ignore_eos: bool,
        compiled: bool | None,
        thresholds: bool,
        device: str,
        dtype: str,
        pack: PackMode,
    ) -> None:
        placement = resolve_device_and_dtype(device, dtype)
        self._config = open_architecture(source)
        self._tokenizer = open_tokenizer(source)
        self._sampling = sampling
        self._max_new_tokens = max_new_tokens
        self._ignore_eos = ignore_eos
        self._system = start_chat(system)
        self._turns: Chat = []  # Messages and answers alternate.

        # What not even the shortest message gets past is refused before the weights are loaded.
        longest_answer = self._request("?", turns=[]).new_tokens
        context = context_length(self._config) or 0
        self._min_answer_tokens = min(longest_answer, int(context * _ANSWER_SHARE))
        sampling.warn_of_unused_seed()

        model = load_for_generate(source, *placement, pack=pack, batch=1, thresholds=thresholds)
        self._generator = TextGenerator(
            model, self._tokenizer, compiled=compiled, thresholds=thresholds
        )

    def answer(self, message: str, stream: Callable[[str], object]) -> Generation:
        """Answer a message. After a `UserError`, the conversation is as it was before."""
        turns, request = self._fit(message)
        if len(turns) < len(self._turns):
            forgotten = (len(self._turns) - len(turns)) // 2
            log.warning("The context is full, so the oldest %d turn(s) are forgotten.", forgotten)
        result = self._generator.run(
            request,
            self._sampling,
            ignore_eos=self._ignore_eos,
            stream=lambda _, text: stream(text),
        )
        self._turns = [
            *turns,
            {"role": "user", "content": message},
            {"role": "assistant", "content": result.texts[0]},
        ]
        if self._sampling.seed is not None:  # Each answer draws other numbers.
            next_seed = (self._sampling.seed + 1) % 2**64
            self._sampling = dataclasses.replace(self._sampling, seed=next_seed)
        return result

    def _fit(self, message: str) -> tuple[Chat, GenerationRequest]:
        """Return the latest turns that leave room for an answer, and the request with them."""
        for start in range(0, len(self._turns), 2):
            turns = self._turns[start:]
            try:
                request = self._request(message, turns)
            except PromptTooLongError:
                continue
            if request.new_tokens >= self._min_answer_tokens:
                return turns, request
        return [], self._request(message, turns=[])

    def _request(self, message: str, turns: Chat) -> GenerationRequest:
        chat = self._system + turns
        return make_request(message, self._max_new_tokens, self._tokenizer, self._config, chat=chat)
