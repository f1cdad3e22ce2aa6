"""An endless, shuffled, weighted stream of packed sequences, addressed by position.

Sequence `i` depends only on the seed and on `i`. So batches may be split in any way, and a run
finds its place again from its step alone.
"""

import hashlib
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np
import torch


def shuffled(index: int, size: int, key: str) -> int:
    """Where `index` goes in a permutation of range(size), which is never stored.

    A Feistel network permutes the next power of four; repeating it until the result is in range
    permutes the range. Unlike a library's generator, it cannot change under a stored run.
    """
    half = max((size - 1).bit_length() + 1, 2) // 2
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(4):
            noise = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) % (1 << half))
        index = (left << half) + right
        if index < size:
            return index


def count_sequences(tokens: int, seq_len: int) -> int:
    """A sequence needs one token more than its length, for its last label."""
    return max(tokens - 1, 0) // seq_len


class Mixture:
    def __init__(
        self, sources: Sequence[np.ndarray], weights: Sequence[float], seq_len: int, seed: int
    ) -> None:
        self._sources, self._seq_len, self._seed = sources, seq_len, seed
        self.sizes = [count_sequences(len(tokens), seq_len) for tokens in sources]
        exact = [Fraction(weight) for weight in weights]
        self.shares = [float(weight / sum(exact)) for weight in exact]
        self._takes = [weight / sum(exact[at:]) for at, weight in enumerate(exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """Return the source at `position`, and how many sequences it gave before.

        Each source takes its share, evenly spaced, of the positions that earlier sources left.
        """
        for source, take in enumerate(self._takes):
            taken = int(position * take)
            if int((position + 1) * take) > taken:
                return source, taken
            position -= taken
        raise AssertionError("the last source takes every position left")

    def sequence(self, position: int) -> np.ndarray:
        """Every pass over a source visits each of its sequences once, in a new order."""
        source, drawn = self.locate(position)
        epoch, index = divmod(drawn, self.sizes[source])
        start = (
            shuffled(index, self.sizes[source], f"{self._seed}/{source}/{epoch}") * self._seq_len
        )
        return self._sources[source][start : start + self._seq_len + 1]

    def batch(self, positions: Iterable[int]) -> dict[str, torch.Tensor]:
        """`labels` are already shifted: each is the token that follows its input."""
        tokens = torch.from_numpy(
            np.stack([self.sequence(position) for position in positions]).astype(np.int64)
        )
        return {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}
