"""The loss of any causal language model, without all its logits in memory at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LOGITS_PER_CHUNK = 2**25


def plain_head(model: Any) -> torch.nn.Module | None:
    """Return the head if the logits are just its output. Many models scale or cap them afterwards.

    Found by trial: the head's output is replaced with large values, which must come back unchanged.
    """
    head, planted = model.get_output_embeddings(), []
    if head is None:
        return None

    def plant(module: torch.nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        values = torch.linspace(-1000, 1000, output.numel(), device=output.device).view(
            output.shape
        )
        planted.append(values.to(output.dtype))
        return planted[-1].clone()

    with head.register_forward_hook(plant):
        logits = model(
            input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False
        ).logits
    return head if len(planted) == 1 and torch.equal(logits.float(), planted[0].float()) else None


def summed_loss(model: Any, head: torch.nn.Module | None, inputs: Tensor, labels: Tensor) -> float:
    """Σ -log p(label). With `head` from `plain_head`, logits are computed a chunk of tokens at a time."""
    taken = []

    def take(module: torch.nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        taken.append(args[0])
        return args[0][..., -1:, :]

    if head is None:
        rows = logits = model(input_ids=inputs, use_cache=False).logits
    else:
        with head.register_forward_pre_hook(take):
            logits = model(input_ids=inputs, use_cache=False).logits
        rows = taken[0]
    size = max(LOGITS_PER_CHUNK // logits.shape[-1], 1)
    total = torch.zeros((), dtype=torch.float64, device=labels.device)
    for chunk, wanted in zip(
        rows.flatten(0, -2).split(size), labels.flatten().split(size), strict=True
    ):
        total += F.cross_entropy(
            (chunk if head is None else head(chunk)).float(), wanted, reduction="sum"
        )
    return total.item()
