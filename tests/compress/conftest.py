"""Fixtures of the compression tests."""

from types import SimpleNamespace

import pytest
from compress_cases import save_tiny_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A tiny Llama with three blocks: `model` is in memory, and `folder` is where it is saved."""
    folder = tmp_path_factory.mktemp("llama")
    return SimpleNamespace(folder=folder, model=save_tiny_model(folder, num_hidden_layers=3))
