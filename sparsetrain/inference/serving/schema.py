"""The bodies of OpenAI's completion and chat requests, as far as the server takes them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from sparsetrain.inference.request import Chat, Sampling

# OpenAI's fields that we lack, each with the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
}
# These change no answer.
_IGNORED_FIELDS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
)
_MAX_STOP_STRINGS = 16

TokenCount = Annotated[int, Field(ge=1)]


class _StrictModel(BaseModel):
    """Converts no types, and takes null for a field that was left out."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_StrictModel):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class GenerationBody(_StrictModel):
    """The fields that both routes have."""

    model: str | None = None
    max_tokens: TokenCount | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: TokenCount | None = None
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=_MAX_STOP_STRINGS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in fields.items()
            if name not in _IGNORED_FIELDS and value not in _NEUTRAL_VALUES.get(name, ())
        }

    @field_validator("stop", mode="before")
    @classmethod
    def _list_one_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self) -> Sampling:
        """Return how the tokens are chosen. A `top_p` of 0 leaves only the likeliest."""
        if self.top_p == 0:
            return Sampling()
        seed = None if self.seed is None else self.seed % 2**64
        return Sampling(self.temperature, self.top_k, self.top_p, seed)


class CompletionBody(GenerationBody):
    prompt: str

    @field_validator("prompt", mode="before")
    @classmethod
    def _unlist_one_prompt(cls, prompt: Any) -> Any:
        return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


class TextPart(_StrictModel):
    model_config = ConfigDict(extra="ignore")

    type: Literal["text"]
    text: str


class ChatMessage(_StrictModel):
    # Clients send an answer back with the fields that it came with, such as `refusal`.
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _list_one_text(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: TokenCount | None = None

    def chat(self) -> Chat:
        """Return the messages as chat templates take them."""
        return [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": "\n".join(part.text for part in message.content),
            }
            for message in self.messages
        ]
