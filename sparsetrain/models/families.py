"""The families of `transformers` models that a run can train, and where their parts lie.

A run calls a model's decoder and computes the logits itself, in chunks. So a family is listed only
if `logit_transform` says all that its `forward` does after the decoder. A test compares each
family's loss with the stock model's.
"""

from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError

TRAINABLE_FAMILIES = (
    "arcee",
    "cohere",
    "cohere2",
    "ernie4_5",
    "exaone4",
    "gemma",
    "gemma2",
    "gemma3_text",
    "glm",
    "glm4",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "granite",
    "helium",
    "llama",
    "ministral",
    "mistral",
    "nanochat",
    "nemotron",
    "olmo",
    "olmo2",
    "olmo3",
    "opt",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
    "stablelm",
    "starcoder2",
)
"""The values of `model_type` that `model.config` and `model.pretrained` take."""

LLAMA_LIKE_FAMILIES = (
    "arcee",
    "gemma",
    "granite",
    "llama",
    "ministral",
    "mistral",
    "qwen2",
    "qwen3",
)
"""The families with Llama's attention, biases and QK-norm aside, and its two RMSNorms."""

LEARNED_POSITION_FAMILIES = ("gpt2", "gpt_bigcode", "opt")
"""The families with an embedding for each position, whose context is fixed by their weights."""

_SOFTCAP_FAMILIES = ("gemma2", "gemma3_text", "nanochat")


class LogitTransform(NamedTuple):
    """The head's outputs are multiplied by `scale`, and then become softcap · tanh(· / softcap)."""

    scale: float = 1.0
    softcap: float | None = None


def check_family(family: object, subject: str) -> None:
    """Raise `UserError`, with a message that starts with `subject`, for an untrainable family."""
    if family not in TRAINABLE_FAMILIES:
        raise UserError(
            f"{subject} has model_type {family!r}. We train {', '.join(TRAINABLE_FAMILIES)}. "
            "For another model, use sparsetrain.models.patch in your own training loop."
        )


def logit_transform(config: PreTrainedConfig) -> LogitTransform:
    """Return what a trainable model does to its head's outputs."""
    if config.model_type in _SOFTCAP_FAMILIES:
        return LogitTransform(softcap=config.final_logit_softcapping)
    if config.model_type in ("cohere", "cohere2"):
        return LogitTransform(scale=config.logit_scale)
    if config.model_type == "granite":
        return LogitTransform(scale=1 / config.logits_scaling)
    return LogitTransform()


def decoder_of(model: Any) -> Any:
    """Return the module of a trainable model that turns token ids into the head's input."""
    return getattr(model.base_model, "decoder", model.base_model)


def decoder_layers(model: Any) -> nn.ModuleList:
    """Return the transformer blocks of a trainable model."""
    return next(child for child in decoder_of(model).children() if isinstance(child, nn.ModuleList))


def outer_norms(model: Any) -> list[nn.Module]:
    """Return the norms of a trainable model that lie outside its transformer blocks."""
    return [child for child in decoder_of(model).children() if "Norm" in type(child).__name__]
