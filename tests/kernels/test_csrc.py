"""The CUDA sources and their compiler, as far as they can be checked without a GPU."""

import re

import pytest
import torch

from sparsetrain import FallbackWarning
from sparsetrain.kernels import cuda, nvrtc

pytest.importorskip("cuda.bindings")


@pytest.mark.parametrize(
    ("source", "defines"),
    [
        ("twell_gate", {"BF16": 1}),
        ("twell_gate", {"BF16": 1, "FP8": 1}),
        ("union_sample", {"BF16": 0}),
        ("union_sample", {"BF16": 1, "FP8": 1}),
        (
            "union_products",
            {"BF16": 0, "BY_COLUMNS": 0, "MATRICES": 1, "FP32_OUT": 0, "ACCUMULATE": 0},
        ),
        (
            "union_products",
            {"BF16": 1, "BY_COLUMNS": 1, "MATRICES": 2, "FP32_OUT": 1, "ACCUMULATE": 1},
        ),
        ("orders", {"BF16": 1}),
        ("unions", {"BF16": 1}),
        ("ffn_entries", {"BF16": 0, "GATED": 1, "SQUARED": 0}),
        ("ffn_entries", {"BF16": 1, "GATED": 0, "SQUARED": 1}),
        (
            "gram_triangle",
            {"BF16": 1, "ROW_MAJOR": 1, "ACCUMULATE": 1, "ROUNDED": 0, "CARRY_STEPS": 64},
        ),
        (
            "gram_triangle",
            {"BF16": 1, "ROW_MAJOR": 0, "ACCUMULATE": 0, "ROUNDED": 1, "CARRY_STEPS": 64},
        ),
    ],
)
def test_hopper_sources_compile_without_serialized_wgmmas_or_large_spills(source, defines):
    cubin, log = nvrtc.compile_source(source, tuple(defines.items()))
    assert b"_hopper" in cubin
    assert "for 'sm_90a'" in log
    # ptxas reports a "Performance Loss" where it cannot keep wgmmas in flight.
    assert not re.search(r"warning|Performance Loss|\d{3} bytes spill", log), log


@pytest.mark.parametrize("target", ["sm_90a", "sm_86"])
@pytest.mark.parametrize(
    ("source", "defines"),
    [
        ("spmm", {"BF16": 1, "WARPS_M": 1, "WARPS_K": 8, "STAGES": 3, "TOKEN_OCTETS": 1}),
        ("spmm", {"BF16": 0, "WARPS_M": 4, "WARPS_K": 2, "STAGES": 3, "TOKEN_OCTETS": 8}),
        ("three_layer_expand", {"BF16": 1}),
        ("spmspv", {"BF16": 1, "PACKED": 1, "WARPS": 12, "UNITS_PER_LANE": 3, "STAGES": 2}),
        ("spmspv", {"BF16": 0, "PACKED": 0, "WARPS": 8, "UNITS_PER_LANE": 4, "STAGES": 4}),
        ("rlc_csc_expand", {"BF16": 0}),
        ("int4_gemv", {"BF16": 1, "GROUP": 128, "ZERO_POINTS": 1, "WARPS": 8, "STAGES": 4}),
        (
            "int4_gemm",
            {"BF16": 0, "GROUP": 32, "ZERO_POINTS": 1}
            | {"WARPS_K": 2, "STAGES": 5, "TOKEN_OCTETS": 8, "PREFETCH_STEPS": 2},
        ),
    ],
)
def test_packed_weight_sources_compile_from_ampere_on_without_spills(source, defines, target):
    _, log = nvrtc.compile_source(source, tuple(defines.items()), target)
    assert f"for '{target}'" in log
    assert not re.search(r"warning|[1-9]\d* bytes (spill|stack)", log), log


def test_each_cubin_is_compiled_once(tmp_path, monkeypatch):
    compilations = []

    def fake_compile(*args):
        compilations.append(args)
        return repr(args).encode(), ""

    monkeypatch.setattr(nvrtc, "compile_source", fake_compile)
    monkeypatch.setenv("SPARSETRAIN_CACHE", str(tmp_path))
    cubins = [nvrtc.cached_cubin("twell_gate", (("BF16", value),)) for value in (0, 1, 0)]
    assert cubins[0] == cubins[2] != cubins[1]
    assert len(compilations) == 2

    # A cache that cannot be written does not stop the compilation.
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPARSETRAIN_CACHE", str(tmp_path / "file"))
    assert nvrtc.cached_cubin("twell_gate", (("BF16", 0),)) == cubins[0]


def test_without_nvrtc_hopper_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(nvrtc, "_bindings", lambda: __import__("no_nvrtc"))
    with pytest.warns(FallbackWarning, match="no_nvrtc"):
        assert not cuda.is_hopper.__wrapped__(torch.device("cuda", 0))
