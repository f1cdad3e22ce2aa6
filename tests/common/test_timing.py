"""How `sustained_ms` chooses its method, on a clock that the test sets."""

import torch

from sparsetrain.common import timing


def test_one_slow_early_call_does_not_shorten_the_sustained_load(monkeypatch):
    durations_ms = iter([500.0, 1.0, 1.0])
    monkeypatch.setattr(timing, "_wall_ms", lambda _: next(durations_ms))
    monkeypatch.setattr(timing, "_mean_ms_after_warmup", lambda _, __, count: count)
    counts = timing.sustained_ms([lambda: None], torch.device("cpu"), seconds=0.1)
    assert counts == [[50] * 4]
