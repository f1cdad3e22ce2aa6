"""A language model's head and loss in one, holding the logits of only a few tokens at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetrain.ops.cast_cache import wide_product
from sparsetrain.ops.dtypes import accumulator_dtype, compute_dtype

LOGITS_PER_CHUNK = 2**28

_Softmax = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and that loss's gradient. Compiled, no wide copy reaches memory."""
    wide = logits.to(accumulator_dtype(logits.dtype))
    normaliser = wide.logsumexp(1, keepdim=True)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (wide - normaliser).exp() - is_label.to(wide.dtype)
    return (normaliser - wide.gather(1, labels[:, None]))[:, 0], gradient.to(logits.dtype)


@functools.cache
def _compiled() -> _Softmax:
    return torch.compile(_loss_and_gradient, dynamic=False, fullgraph=True)


def _by_chunks(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    softmax: _Softmax,
    gradients: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Return the mean loss. `gradients` get those of the summed loss, which fp16 can hold unscaled."""
    chunks = -(-len(hidden) * len(weight) // LOGITS_PER_CHUNK)
    size = -(-len(hidden) // (chunks * 8)) * 8
    narrow, losses = weight.to(hidden.dtype), []
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            loss, d_logits = softmax(hidden[rows] @ narrow.T, labels[rows])
            losses.append(loss)
            if gradients is not None:
                torch.mm(d_logits, narrow, out=gradients[0][rows])
                wide_product(d_logits.T, hidden[rows], gradients[1])
            del d_logits
    return torch.cat(losses).mean()


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients in forward, while each chunk's logits exist, and only scales them in backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, softmax: _Softmax
    ) -> Tensor:
        gradients = (
            hidden.new_empty(hidden.shape),
            weight.new_zeros(weight.shape, dtype=accumulator_dtype(hidden.dtype)),
        )
        loss = _by_chunks(hidden.detach(), weight.detach(), labels, softmax, gradients)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None, None]:
        d_hidden, d_weight = ctx.saved_tensors
        scale = (d_loss / len(d_hidden)).reshape(
            1
        )  # with a dimension, so that the product is taken in fp32
        return (
            torch.mul(d_hidden, scale, out=torch.empty_like(d_hidden)),
            d_weight * scale,
            None,
            None,
        )


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, compiled: bool = False
) -> Tensor:
    """Equal `F.cross_entropy(F.linear(hidden, weight), labels)` over all leading dimensions. Follows autocast."""
    hidden, labels = hidden.flatten(0, -2).to(compute_dtype(hidden)), labels.flatten()
    softmax = _compiled() if compiled else _loss_and_gradient
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _LinearCrossEntropy.apply(hidden, weight, labels, softmax)
    return _by_chunks(hidden, weight, labels, softmax, None)
