"""A language model's head fused with its loss, so that only a chunk of the logits ever exists."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.ops import cast_cache
from sparsetrain.ops.derivatives import refuse_second_derivative
from sparsetrain.ops.dtypes import accumulator_dtype, compute_dtype, mm_in_accumulator_dtype

LOGITS_PER_CHUNK = 2**28
"""About how many logits (tokens × vocabulary) are in memory at a time."""

_CrossEntropy = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""`_cross_entropy_with_gradient`, compiled or not, with its `softcap` given."""


def _cross_entropy_with_gradient(
    logits: Tensor, labels: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Return each token's loss [tokens], and the gradient of that loss [tokens, vocabulary].

    When this is compiled, no fp32 copy of the logits reaches memory.
    """
    upcast = logits.to(accumulator_dtype(logits.dtype))
    if softcap is not None:
        upcast = softcap * (upcast / softcap).tanh()
    logsumexp = upcast.logsumexp(1, keepdim=True)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (upcast - logsumexp).exp() - is_label.to(upcast.dtype)
    if softcap is not None:
        gradient = gradient * (1 - (upcast / softcap).square())
    losses = (logsumexp - upcast.gather(1, labels[:, None]))[:, 0]
    return losses, gradient.to(logits.dtype)


@functools.cache
def _compiled_cross_entropy() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_cross_entropy_with_gradient, dynamic=False, fullgraph=True)


def _chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    cross_entropy: _CrossEntropy,
    d_hidden: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the mean loss, computed over equal chunks of tokens, and the gradient of `weight`.

    That is None unless `d_hidden` is given, to which the gradient of `hidden` is then written. They
    are the gradients of the summed loss, which fp16 can hold without loss scaling.
    """
    tokens = len(hidden)
    chunks = ceil_div(tokens * len(weight), LOGITS_PER_CHUNK)
    chunk_tokens = round_up(ceil_div(tokens, chunks), 8)
    weight = cast_cache.cached_cast(weight, hidden.dtype)
    losses = []
    d_weight = None
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, tokens, chunk_tokens):
            chunk = slice(start, start + chunk_tokens)
            chunk_losses, d_logits = cross_entropy(hidden[chunk] @ weight.T, labels[chunk])
            losses.append(chunk_losses)
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[chunk])
                d_weight = mm_in_accumulator_dtype(d_logits.T, hidden[chunk], add_to=d_weight)
            del d_logits  # before the next chunk's logits are allocated
    return torch.cat(losses).mean(), d_weight


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in forward, while each chunk's logits exist. Backward scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, cross_entropy: _CrossEntropy
    ) -> Tensor:
        d_hidden = hidden.new_empty(hidden.shape)
        loss, d_weight = _chunked_loss(
            hidden.detach(), weight.detach(), labels, cross_entropy, d_hidden
        )
        ctx.save_for_backward(d_hidden, d_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None, None]:
        refuse_second_derivative("The fused head and loss")
        d_hidden, d_weight = ctx.saved_tensors
        # The scale has a dimension, so that type promotion multiplies `d_hidden` by it in fp32.
        scale = (d_loss / len(d_hidden)).reshape(1)
        scaled_d_hidden = torch.mul(d_hidden, scale, out=torch.empty_like(d_hidden))
        return scaled_d_hidden, d_weight * scale, None, None


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    softcap: float | None = None,
    compiled: bool = False,
) -> Tensor:
    """Return `F.cross_entropy(F.linear(hidden, weight), labels)`, the mean over all tokens.

    It is differentiable, and follows autocast.

    Args:
        hidden: [..., hidden size]: the final hidden states.
        weight: [vocabulary, hidden size]: the head's weight.
        labels: [...]: each token's target.
        softcap: If given, the logits become softcap · tanh(logits / softcap), as in Gemma 2.
        compiled: Whether to run the softmax through `torch.compile`.
    """
    hidden = hidden.flatten(0, -2).to(compute_dtype(hidden))
    labels = labels.flatten()
    function = _compiled_cross_entropy() if compiled else _cross_entropy_with_gradient
    cross_entropy = functools.partial(function, softcap=softcap)
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _LinearCrossEntropy.apply(hidden, weight, labels, cross_entropy)
    return _chunked_loss(hidden, weight, labels, cross_entropy, d_hidden=None)[0]
