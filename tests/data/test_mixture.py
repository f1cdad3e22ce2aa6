"""The order in which a mixture yields its sources' sequences."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain.data.mixture import Mixture, permute_index


@given(st.integers(1, 300), st.text(max_size=4))
def test_shuffling_is_a_permutation(size, key):
    assert sorted(permute_index(index, size, key) for index in range(size)) == list(range(size))


def test_each_epoch_visits_every_sequence_in_a_new_order():
    def starts(seed, positions):
        batch = Mixture([np.arange(401)], [1], seq_len=4, seed=seed).batch(positions)
        assert torch.equal(batch["labels"], batch["input_ids"] + 1)
        return batch["input_ids"][:, 0].tolist()

    first = starts(0, range(100))
    second = starts(0, range(100, 200))
    other_seed = starts(1, range(100))
    assert sorted(first) == sorted(second) == list(range(0, 400, 4))
    assert len({tuple(order) for order in (first, second, sorted(first), other_seed)}) == 4
    assert starts(0, range(37, 41)) == first[37:41]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5))
def test_sources_keep_their_shares_and_skip_nothing(weights):
    mixture = Mixture([np.arange(9)] * len(weights), weights, seq_len=4, seed=0)
    located = [mixture.locate(position) for position in range(500)]
    for source, weight in enumerate(weights):
        drawn = [index for which, index in located if which == source]
        assert drawn == list(range(len(drawn)))
        assert abs(len(drawn) - 500 * weight / sum(weights)) <= len(weights)
