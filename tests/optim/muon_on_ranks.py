"""The patch that Muon's tests run in a `RankGroup`. See rank_cases.py."""

import torch

from sparsetrain.optim import muon


def iterate_in_fp32(monkeypatch, ranks, records):
    """Keep bf16 from magnifying the last bits of a gradient, so that runs can be compared."""
    monkeypatch.setattr(muon, "_ITERATION_DTYPE", torch.float32)
