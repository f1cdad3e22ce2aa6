"""An endless, shuffled, weighted stream of packed sequences, with random access.

The sequence at a position depends only on the seed and on that position. So a batch can be split
among ranks and micro-batches in any way, and a resumed run finds its place from its step alone.
"""

import hashlib
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.data.special_tokens import DocumentStarts, cut_sequence

_FEISTEL_ROUNDS = 4


def permute_index(index: int, size: int, key: str) -> int:
    """Return where `index` goes in the pseudo-random permutation of `range(size)` for `key`.

    The permutation is never stored. A Feistel network permutes the integers below the next power of
    four, and is applied again until its result is below `size` (cycle walking). Unlike a library's
    generator, this cannot change between versions, which would reorder a stored run's data.
    """
    half_bits = max(ceil_div((size - 1).bit_length(), 2), 1)
    half_range = 1 << half_bits
    while True:
        left, right = divmod(index, half_range)
        for round_number in range(_FEISTEL_ROUNDS):
            message = f"{key}/{round_number}/{right}".encode()
            noise = int.from_bytes(hashlib.blake2b(message, digest_size=8).digest())
            left, right = right, left ^ (noise % half_range)
        index = left * half_range + right
        if index < size:
            return index


def count_sequences(tokens: int, seq_len: int) -> int:
    """Return how many sequences fit in `tokens` tokens. The last needs one more, for its label."""
    return max(tokens - 1, 0) // seq_len


def _shares_of_rest(weights: Sequence[float]) -> list[Fraction]:
    """Return each source's share of the positions that the sources before it leave."""
    # With exact fractions, no rounding error can skip or repeat a sequence.
    exact = [Fraction(weight) for weight in weights]
    return [weight / sum(exact[index:]) for index, weight in enumerate(exact)]


def count_taken(weights: Sequence[float], position: int) -> list[int]:
    """Return how many of the positions before `position` each source of a `Mixture` has taken."""
    counts = []
    for share in _shares_of_rest(weights):
        counts.append(int(position * share))
        position -= counts[-1]
    return counts


class Shift(NamedTuple):
    """Where a source stands in its own order. A branch sets it, to go on where its parent was."""

    shuffle: int
    """The number that seeds the source's order. It is normally the source's index."""
    offset: int
    """What is added to the number of sequences that the source has given."""


class Mixture:
    """The sequences of several sources, interleaved by weight and shuffled anew in every epoch.

    Args:
        sources: Each source's token ids, as a flat array.
        weights: Each source's relative share of the positions.
        seq_len: The tokens in a sequence.
        seed: The seed of the shuffle.
        bos_id: The token that every sequence begins with, in place of its first, or None.
        starts: Where documents start, if batches are to have `position_ids` that restart there.

    Attributes:
        sizes: The number of sequences in each source.
        shares: The weights, normalized so that they sum to 1.
        shifts: Each source's `Shift`.
    """

    def __init__(
        self,
        sources: Sequence[np.ndarray],
        weights: Sequence[float],
        seq_len: int,
        seed: int,
        bos_id: int | None = None,
        starts: DocumentStarts | None = None,
    ) -> None:
        self._bos_id = bos_id
        self._starts = starts
        self._sources = sources
        self._seq_len = seq_len
        self._seed = seed
        self.sizes = [count_sequences(len(tokens), seq_len) for tokens in sources]
        self.weights = list(weights)
        self.shares = [weight / sum(weights) for weight in weights]
        self.shifts = [Shift(index, 0) for index in range(len(sources))]
        self._shares_of_rest = _shares_of_rest(weights)

    def locate(self, position: int) -> tuple[int, int]:
        """Return the index of the source at `position`, and how many sequences it gave before.

        The first source takes its share of the positions, evenly spaced. The other positions are
        numbered anew, the second source takes its share of those, and so on.
        """
        for source, share in enumerate(self._shares_of_rest):
            taken_before = int(position * share)
            if int((position + 1) * share) > taken_before:
                return source, taken_before
            position -= taken_before
        raise AssertionError("the last source takes every position left")

    def sequence(self, position: int) -> np.ndarray:
        """Return the `seq_len + 1` token ids at `position`.

        Each epoch of a source visits all of its sequences once, in a new order.
        """
        source, taken_before = self.locate(position)
        size = self.sizes[source]
        shuffle, offset = self.shifts[source]
        epoch, index = divmod(taken_before + offset, size)
        start = permute_index(index, size, f"{self._seed}/{shuffle}/{epoch}") * self._seq_len
        return cut_sequence(self._sources[source], start, self._seq_len + 1, self._bos_id)

    def batch(self, positions: Iterable[int]) -> dict[str, torch.Tensor]:
        """Return `input_ids` and `labels`, each an int64 tensor of [len(positions), seq_len].

        The labels are already shifted: each is the token that follows its input.
        """
        sequences = np.stack([self.sequence(position) for position in positions])
        tokens = torch.from_numpy(sequences)
        batch = {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}
        if self._starts is not None:
            batch["position_ids"] = torch.from_numpy(self._starts.positions(sequences))
        return batch
