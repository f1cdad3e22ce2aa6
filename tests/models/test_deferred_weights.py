"""A model whose matrices are produced later has the weights of one that is built whole."""

import pytest
import torch
from models.tiny import tiny_config

from sparsetrain.models.build import build_model
from sparsetrain.models.deferred_weights import DeferredWeights
from sparsetrain.models.families import TRAINABLE_FAMILIES


def assert_deferring_changes_nothing(config, device):
    torch.manual_seed(3)
    whole = build_model(config, True, device)
    next_numbers = torch.rand(4, device=device)

    torch.manual_seed(3)
    deferred = DeferredWeights(device)
    model = build_model(config, True, device, deferred)
    parameters = list(model.parameters())
    assert {p.untyped_storage().nbytes() for p in parameters if p.dim() > 1} == {4}
    assert len(parameters) == len(list(whole.parameters()))  # Tied weights are still tied.
    for parameter in reversed(parameters):
        deferred.materialize(parameter, torch.float32)

    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.rand(4, device=device), next_numbers)


@pytest.mark.parametrize("family", TRAINABLE_FAMILIES)
def test_each_family_gets_the_same_weights_and_leaves_the_same_random_state(family):
    assert_deferring_changes_nothing(tiny_config(family, "relu"), torch.device("cpu"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tied", [True, False])
def test_a_padding_row_and_a_tied_head_are_kept(device, tied):
    config = tiny_config("llama", "relu", pad_token_id=5, tie_word_embeddings=tied)
    assert_deferring_changes_nothing(config, torch.device(device))
