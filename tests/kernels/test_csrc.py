"""The CUDA sources and their loader, as far as they can be checked without a GPU."""

import re

import pytest
import torch

from sparsetrain import FallbackWarning
from sparsetrain.kernels import cuda

pytest.importorskip("cuda.bindings")


@pytest.mark.parametrize(
    ("name", "switches"),
    [
        ("twell_gate", {"BF16": 1}),
        ("union_sample", {"BF16": 0}),
        ("union_products", {"BF16": 0, "COLUMNS": 0, "PAIR": 1, "WIDE": 0, "ADD": 0}),
        ("union_products", {"BF16": 1, "COLUMNS": 1, "PAIR": 2, "WIDE": 1, "ADD": 1}),
        ("orders", {"BF16": 1}),
        ("unions", {"BF16": 1}),
        ("ffn_entries", {"BF16": 0, "GATED": 1}),
        ("gram_triangle", {"BF16": 1, "BY_ROW": 1, "ADD": 1, "CARRY": 64}),
    ],
)
def test_a_source_compiles_with_its_products_pipelined(name, switches):
    code, report = cuda.compile_source(name, tuple(switches.items()))
    assert b"_hopper" in code
    assert not re.search(r"warning|Performance Loss|\d{3} bytes spill", report), report


@pytest.mark.parametrize("target", ["sm_90a", "sm_86"])
@pytest.mark.parametrize(
    ("name", "switches"),
    [
        ("spmm", {"BF16": 1, "BANDS": 1, "DEPTHS": 8, "STAGES": 3, "OCTETS": 1}),
        ("spmm", {"BF16": 0, "BANDS": 4, "DEPTHS": 2, "STAGES": 3, "OCTETS": 8}),
        ("three_layer_expand", {"BF16": 1}),
        ("spmspv", {"BF16": 1, "PACKED": 1, "WARPS": 12, "UNITS": 3, "DEPTH": 2}),
        ("spmspv", {"BF16": 0, "PACKED": 0, "WARPS": 8, "UNITS": 4, "DEPTH": 4}),
        ("rlc_csc_expand", {"BF16": 0}),
    ],
)
def test_the_pruned_weights_sources_compile_from_ampere_on(name, switches, target):
    report = cuda.compile_source(name, tuple(switches.items()), target)[1]
    assert f"for '{target}'" in report
    assert not re.search(r"warning|[1-9]\d* bytes (spill|stack)", report), report


def test_machine_code_is_compiled_once(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        cuda, "compile_source", lambda *job: compiled.append(job) or (repr(job).encode(), "")
    )
    monkeypatch.setenv("SPARSETRAIN_CACHE", str(tmp_path))
    found = [cuda._machine_code("twell_gate", (("BF16", value),)) for value in (0, 1, 0)]
    assert found[0] == found[2] != found[1]
    assert len(compiled) == 2
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPARSETRAIN_CACHE", str(tmp_path / "file"))
    assert cuda._machine_code("twell_gate", (("BF16", 0),)) == found[0]


def test_without_a_compiler_hopper_falls_back_aloud(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(cuda, "_library", lambda name: __import__(f"no_{name}"))
    with pytest.warns(FallbackWarning, match="no_nvrtc"):
        assert not cuda.is_hopper.__wrapped__(torch.device("cuda", 0))
