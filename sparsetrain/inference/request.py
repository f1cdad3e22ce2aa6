"""What to generate and how to sample it. All of this is checked before any weight is loaded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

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

_DEFAULT_NEW_TOKENS = 128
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

    def left_padded(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the ids and the attention mask, both [batch, longest prompt]."""
        longest = max(map(len, self.prompts))
        rows = [[-1] * (longest - len(prompt)) + prompt for prompt in self.prompts]
        ids = torch.tensor(rows, device=device)
        return ids.clamp(min=0), (ids >= 0).long()


def _encode_prompt(text: str, label: str, tokenizer: Any, vocab_size: int | None) -> list[int]:
    """Return a prompt's token ids. `label` names the prompt in messages."""
    if not isinstance(text, str):
        raise UserError(f"{label} must be a string, not a {type(text).__name__}.")
    if not text:
        raise UserError(f"{label} is empty. Give the model some text to continue.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{label} is not valid UTF-8, at character {error.start + 1:,}.") from error
    ids = encode_prompt(tokenizer, text)
    if not ids:
        raise UserError(f"{label} holds nothing that the tokenizer has a token for.")
    if vocab_size and max(ids) >= vocab_size:
        raise UserError(
            f"{label} holds token {max(ids):,}, but the model has only {vocab_size:,}. "
            "Check the tokenizer."
        )
    return ids


def make_request(
    prompts: str | Sequence[str],
    max_new_tokens: int | None,
    tokenizer: Any,
    config: PreTrainedConfig,
) -> GenerationRequest:
    """Tokenize the prompts, and check that they and the new tokens fit the model's context.

    The default number of new tokens is cut to what fits. A number that the user gave is not.
    """
    _check_count("The number of new tokens", max_new_tokens)
    texts = [prompts] if isinstance(prompts, str) else prompts
    if not isinstance(texts, list | tuple) or not texts:
        raise UserError("Give a prompt, or a list of at least one.")
    if len(texts) == 1:
        labels = ["The prompt"]
    else:
        labels = [f"Prompt {number}" for number in range(1, len(texts) + 1)]
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    encoded = [
        _encode_prompt(text, label, tokenizer, vocab_size)
        for text, label in zip(texts, labels, strict=True)
    ]

    new_tokens = int(max_new_tokens or _DEFAULT_NEW_TOKENS)
    context = context_length(config)
    if context is None:
        return GenerationRequest(encoded, new_tokens)
    longest, label = max(zip(map(len, encoded), labels, strict=True))
    room = context - longest
    lengths = f"{label} has {longest:,} token(s), and the model's context length is {context:,}"
    if room <= 0:
        raise UserError(f"{lengths}. Shorten the prompt.")
    if max_new_tokens and new_tokens > room:
        raise UserError(
            f"{lengths}, which leaves room for {room:,} new tokens, not {new_tokens:,}."
        )
    return GenerationRequest(encoded, min(new_tokens, room))
