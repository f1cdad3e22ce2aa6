"""What to generate and how to choose each token, checked before any weight is read."""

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
from sparsetrain.inference.evaluate import context_length

_NEW_TOKENS = 128
_COLDEST = 1e-6  # below it, sampling is greedy but for ties, and fp32 overflows


def _check(name: str, value: Any, kind: type, holds: Callable[[Any], bool], rule: str) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, kind) or not holds(value)
    ):
        raise UserError(f"{name} must be {rule}, not {value!r}.")


@dataclass(frozen=True)
class Sampling:
    """Greedy unless one of the first three is set."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        _check(
            "The temperature",
            self.temperature,
            Real,
            lambda value: 0 <= value < math.inf,
            "0 or more",
        )
        _check("Top-k", self.top_k, Integral, lambda value: value >= 1, "a whole number, 1 or more")
        _check("Top-p", self.top_p, Real, lambda value: 0 < value <= 1, "above 0 and at most 1")
        _check(
            "The seed",
            self.seed,
            Integral,
            lambda value: 0 <= value < 2**64,
            "a whole number from 0 to 2^64 − 1",
        )

    @property
    def greedy(self) -> bool:
        return (
            (self.top_k, self.top_p) == (None, None)
            if self.temperature is None
            else self.temperature < _COLDEST
        )

    def chooser(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """With a seed it draws from a generator of its own."""
        if self.greedy:
            return lambda logits: logits.argmax(-1)
        temperature = 1.0 if self.temperature is None else float(self.temperature)
        warpers: list[Any] = [TemperatureLogitsWarper(temperature)]
        warpers += [TopKLogitsWarper(int(self.top_k))] if self.top_k else []
        warpers += [TopPLogitsWarper(float(self.top_p))] if self.top_p else []
        generator = (
            None if self.seed is None else torch.Generator(device).manual_seed(int(self.seed))
        )

        def sample(logits: Tensor) -> Tensor:
            scores = logits.float()
            for warper in warpers:
                scores = warper(None, scores)
            return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0]

        return sample


class Request(NamedTuple):
    prompts: list[list[int]]
    new_tokens: int

    def padded(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Ids and attention mask. Padding is on the left."""
        longest = max(map(len, self.prompts))
        ids = torch.tensor(
            [[-1] * (longest - len(prompt)) + prompt for prompt in self.prompts], device=device
        )
        return ids.clamp(min=0), (ids >= 0).long()


def _encode(text: str, what: str, tokenizer: Any, vocabulary: int | None) -> list[int]:
    if not isinstance(text, str):
        raise UserError(f"{what} must be a string, not a {type(text).__name__}.")
    if not text:
        raise UserError(f"{what} is empty. Give the model some text to continue.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{what} is not valid UTF-8, at character {error.start + 1:,}.") from error
    if not (ids := tokenizer(text, verbose=False)["input_ids"]):
        raise UserError(f"{what} holds nothing that the tokenizer has a token for.")
    if vocabulary and max(ids) >= vocabulary:
        raise UserError(
            f"{what} holds token {max(ids):,}, but the model has only {vocabulary:,}. Check the tokenizer."
        )
    return ids


def make_request(
    prompts: str | Sequence[str],
    max_new_tokens: int | None,
    tokenizer: Any,
    config: PreTrainedConfig,
) -> Request:
    _check(
        "The number of new tokens",
        max_new_tokens,
        Integral,
        lambda value: value >= 1,
        "a whole number, 1 or more",
    )
    texts = [prompts] if isinstance(prompts, str) else prompts
    if not isinstance(texts, list | tuple) or not texts:
        raise UserError("Give a prompt, or a list of at least one.")
    names = ["The prompt"] if len(texts) == 1 else [f"Prompt {at + 1}" for at in range(len(texts))]
    vocabulary, context = (
        getattr(config.get_text_config(), "vocab_size", None),
        context_length(config),
    )
    encoded = [
        _encode(text, name, tokenizer, vocabulary) for text, name in zip(texts, names, strict=True)
    ]
    longest, name = max(zip(map(len, encoded), names, strict=True))
    wanted = int(max_new_tokens or _NEW_TOKENS)
    if context is None:
        return Request(encoded, wanted)
    facts = f"{name} has {longest:,} token(s), and the model's context length is {context:,}"
    if longest >= context:
        raise UserError(f"{facts}. Shorten the prompt.")
    if max_new_tokens and longest + wanted > context:
        raise UserError(
            f"{facts}, which leaves room for {context - longest:,} new tokens, not {wanted:,}."
        )
    return Request(encoded, min(wanted, context - longest))
