"""`bench train --torchao` adds torchao's FP8 as a dense baseline, and checks it like the others."""

import sys

import pytest

from sparsetrain import UserError
from sparsetrain.bench.models import train as benchmark

TINY = ["train.accelerator=cpu", "model.layers=1", "data.seq_len=4", "train.micro_batch_size=4"]


def test_torchao_multiplies_in_every_linear_layer_of_its_row(monkeypatch):
    float8 = pytest.importorskip("torchao.float8.float8_linear")
    monkeypatch.setattr(benchmark, "_WARMUP_STEPS", 1)
    called = set()
    forward = float8.Float8Linear.forward

    def recording_forward(layer, x):
        called.add(layer)
        return forward(layer, x)

    monkeypatch.setattr(float8.Float8Linear, "forward", recording_forward)
    report = benchmark.bench_train("smoke", TINY, steps=1, torchao=True)
    assert report.failure is None
    assert len(called) == 2 * 7  # Each of two rounds builds one layer.

    ms = {row["ffn"]: row["ms_per_step"] for row in report.rows}
    fastest_dense = min(ms[name] for name in ("relu", "relu_fp8", "relu_torchao"))
    assert report.summary["fp8_speedup"] == fastest_dense / ms["sparse_fp8"]


def test_a_missing_torchao_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(UserError, match="pip install torchao"):
        benchmark.bench_train("smoke", TINY, steps=1, torchao=True)
