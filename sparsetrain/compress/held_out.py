"""Perplexity before and after a change to the weights, measured while the blocks stream past."""

from collections.abc import Sequence

from torch import Tensor

from sparsetrain.compress.activations import Activations
from sparsetrain.compress.job import Job
from sparsetrain.compress.samples import batched
from sparsetrain.inference.evaluate import perplexity_of

_TOKENS_PER_BATCH = 2048  # whose logits are in memory at once


class HeldOut:
    """Each token but a sequence's first is scored. The ranks share the sequences."""

    def __init__(self, job: Job, sequences: Sequence[Tensor]) -> None:
        usable, self._ranks = [ids for ids in sequences if len(ids) > 1], job.ranks
        batches = batched(usable[job.ranks.rank :: job.ranks.size], _TOKENS_PER_BATCH)
        self.tokens, self._labels = (
            sum(len(ids) - 1 for ids in usable),
            [batch[:, 1:] for batch in batches],
        )
        self.before, self.after = (
            Activations(job.model, [batch[:, :-1] for batch in batches]) for _ in range(2)
        )

    def perplexity(self, activations: Activations) -> float | None:
        """After the last block."""
        if not self.tokens:
            return None
        return perplexity_of(
            sum(self._ranks.gather(activations.summed_loss(self._labels))) / self.tokens
        )
