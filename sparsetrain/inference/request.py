"""What to generate and how to sample it. All of this is checked before any weight is loaded."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import jinja2
import torch
from torch import Tensor
from transformers import (
    PreTrainedConfig,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from sparsetrain.common.errors import UserError
from sparsetrain.data.special_tokens import encode_prompt
from sparsetrain.inference.evaluate import context_length

log = logging.getLogger(__name__)

Chat = list[dict[str, str]]
"""The messages of a conversation, each with its `role` and `content`."""

_DEFAULT_NEW_TOKENS = 128
_DEFAULT_ANSWER_TOKENS = 1024  # An answer usually ends by itself, and a continuation does not.
# Below this temperature, sampling is greedy except for ties, and the logits overflow fp32.
_MIN_TEMPERATURE = 1e-6


def _check_number(
    name: str, value: Any, number_type: type, is_valid: Callable[[Any], bool], rule: str
) -> None:
    """Raise unless `value` is None, or a valid number of `number_type`. A bool is no number."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, number_type) or not is_valid(value):
        raise UserError(f"{name} must be {rule}, not {value!r}.")


def _check_count(name: str, value: Any) -> None:
    _check_number(name, value, Integral, lambda count: count >= 1, "a whole number, 1 or more")


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. It is greedy unless `temperature`, `top_k` or `top_p` is set."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        _check_number(
            "The temperature", self.temperature, Real, lambda t: 0 <= t < math.inf, "0 or more"
        )
        _check_count("Top-k", self.top_k)
        _check_number("Top-p", self.top_p, Real, lambda p: 0 < p <= 1, "above 0 and at most 1")
        seed_rule = "a whole number from 0 to 2^64 − 1"
        _check_number("The seed", self.seed, Integral, lambda seed: 0 <= seed < 2**64, seed_rule)

    @property
    def greedy(self) -> bool:
        """Whether the likeliest token is always taken."""
        if self.temperature is None:
            return self.top_k is None and self.top_p is None
        return self.temperature < _MIN_TEMPERATURE

    def warn_of_unused_seed(self) -> None:
        """Warn if there is a seed, but nothing to sample."""
        if self.greedy and self.seed is not None:
            log.warning(
                "The seed changes nothing, since decoding is greedy. "
                "Give a temperature above 0 to sample."
            )

    def make_sampler(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Return a function from logits [batch, vocabulary] to tokens [batch].

        With a seed it draws from a generator of its own, and leaves the global one alone.
        """
        if self.greedy:
            return lambda logits: logits.argmax(-1)
        temperature = 1.0 if self.temperature is None else float(self.temperature)
        warpers: list[Any] = [TemperatureLogitsWarper(temperature)]
        if self.top_k:
            warpers.append(TopKLogitsWarper(int(self.top_k)))
        if self.top_p:
            warpers.append(TopPLogitsWarper(float(self.top_p)))
        generator = None
        if self.seed is not None:
            generator = torch.Generator(device).manual_seed(int(self.seed))

        def sample(logits: Tensor) -> Tensor:
            scores = logits.float()
            for warper in warpers:
                scores = warper(None, scores)
            return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0]

        return sample


class GenerationRequest(NamedTuple):
    """The prompts as token ids, and the most new tokens that each may get."""

    prompts: list[list[int]]
    new_tokens: int
    is_chat: bool = False

    def preceding_tokens(self, index: int) -> list[int]:
        """Return the tokens whose text the new text of one prompt continues."""
        return [] if self.is_chat else self.prompts[index]

    def left_padded(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the ids and the attention mask, both [batch, longest prompt]."""
        longest = max(map(len, self.prompts))
        rows = [[-1] * (longest - len(prompt)) + prompt for prompt in self.prompts]
        ids = torch.tensor(rows, device=device)
        return ids.clamp(min=0), (ids >= 0).long()


class PromptTooLongError(UserError):
    """A prompt and its new tokens do not fit the model's context."""


def require_chat_template(tokenizer: Any) -> None:
    """Raise `UserError` unless the tokenizer has a chat template."""
    if not tokenizer.chat_template:
        raise UserError(
            "The model's tokenizer has no chat template, so the model can only continue text."
        )


def start_chat(system: str | None) -> Chat:
    """Return a chat that holds only the system message, if there is one."""
    return [] if system is None else [{"role": "system", "content": system}]


def _render_chat(chat: Chat, tokenizer: Any) -> str:
    require_chat_template(tokenizer)
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        raise UserError(f"The model's chat template refuses the messages: {error}") from error


def _check_text(text: str, label: str) -> None:
    if not isinstance(text, str):
        raise UserError(f"{label} must be a string, not a {type(text).__name__}.")
    if not text:
        raise UserError(f"{label} is empty. Give the model some text to continue.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{label} is not valid UTF-8, at character {error.start + 1:,}.") from error


def _encode(
    text: str, label: str, tokenizer: Any, config: PreTrainedConfig, is_chat: bool
) -> list[int]:
    """Return the token ids of a prompt or of a rendered chat. `label` names it in messages."""
    _check_text(text, label)
    ids = encode_prompt(tokenizer, text, is_chat)
    if not ids:
        raise UserError(f"{label} holds nothing that the tokenizer has a token for.")
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    if vocab_size and max(ids) >= vocab_size:
        raise UserError(
            f"{label} holds token {max(ids):,}, but the model has only {vocab_size:,}. "
            "Check the tokenizer."
        )
    return ids


def _fit_new_tokens(
    label: str, length: int, requested: int | None, context: int | None, is_chat: bool
) -> int:
    """Return the number of new tokens after a prompt of this length.

    The default number is cut to what fits the context. A number that the user gave is not.
    """
    _check_count("The number of new tokens", requested)
    new_tokens = int(requested or (_DEFAULT_ANSWER_TOKENS if is_chat else _DEFAULT_NEW_TOKENS))
    if context is None:
        return new_tokens
    room = context - length
    lengths = f"{label} has {length:,} token(s), and the model's context length is {context:,}"
    if room <= 0:
        raise PromptTooLongError(f"{lengths}. Shorten the prompt.")
    if requested and new_tokens > room:
        raise PromptTooLongError(
            f"{lengths}, which leaves room for {room:,} new tokens, not {new_tokens:,}."
        )
    return min(new_tokens, room)


def make_request(
    prompts: str | Sequence[str],
    max_new_tokens: int | None,
    tokenizer: Any,
    config: PreTrainedConfig,
    *,
    chat: Chat | None = None,
    context: int | None = None,
) -> GenerationRequest:
    """Tokenize the prompts, and check that they and the new tokens fit the model's context.

    Args:
        prompts: One text or several.
        max_new_tokens: What the user asked for, or None for the default.
        tokenizer: The model's tokenizer.
        config: The model's config.
        chat: If given, each prompt is the user's next message after these, which may be none.
        context: A limit that replaces the model's context length.
    """
    texts = [prompts] if isinstance(prompts, str) else prompts
    if not isinstance(texts, list | tuple) or not texts:
        raise UserError("Give a prompt, or a list of at least one.")
    if len(texts) == 1:
        labels = ["The prompt"]
    else:
        labels = [f"Prompt {number}" for number in range(1, len(texts) + 1)]

    is_chat = chat is not None
    encoded = []
    for text, label in zip(texts, labels, strict=True):
        if chat is not None:
            _check_text(text, label)
            text = _render_chat([*chat, {"role": "user", "content": text}], tokenizer)
        encoded.append(_encode(text, label, tokenizer, config, is_chat))
    longest, label = max(zip(map(len, encoded), labels, strict=True))
    context = context or context_length(config)
    new_tokens = _fit_new_tokens(label, longest, max_new_tokens, context, is_chat)
    return GenerationRequest(encoded, new_tokens, is_chat)


def make_chat_request(
    chat: Chat,
    max_new_tokens: int | None,
    tokenizer: Any,
    config: PreTrainedConfig,
    *,
    context: int | None = None,
) -> GenerationRequest:
    """Return the request for the next answer in a chat. The arguments are as in `make_request`."""
    label = "The chat"
    ids = _encode(_render_chat(chat, tokenizer), label, tokenizer, config, is_chat=True)
    context = context or context_length(config)
    new_tokens = _fit_new_tokens(label, len(ids), max_new_tokens, context, is_chat=True)
    return GenerationRequest([ids], new_tokens, is_chat=True)
