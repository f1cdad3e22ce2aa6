"""The patch that Muon's tests run in a `RankGroup`. See rank_cases.py."""

import torch

from sparsetrain.optim import muon


def iterate_in_bf16(monkeypatch, ranks, records):
    """Take a GPU's precision, which magnifies any change in the last bits of a gradient."""
    monkeypatch.setattr(muon, "_iteration_dtype", lambda _: torch.bfloat16)
