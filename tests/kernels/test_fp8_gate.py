"""The FFN with an FP8 gate, on every backend of the sparse path, and on the dense path."""

import functools

import pytest
import torch
from ffn_cases import (
    PATTERNS,
    assert_matches_reference,
    make_fp8_case,
    outputs_and_gradients,
    reference_ffn,
)
from torch.profiler import ProfilerActivity, profile

from sparsetrain import UserError
from sparsetrain.ops import cast_cache
from sparsetrain.ops import fp8 as fp8_ops
from sparsetrain.ops.ffn import fp8_gate
from sparsetrain.ops.ffn.backends import reference
from sparsetrain.ops.ffn.interface import FfnWeights

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.ops.ffn.backends import hopper, triton

BACKENDS = {"reference": reference, "triton": triton, "hopper": hopper}


def sparse_path(x, mask, fp8, activation="relu", slices=1, **parameters):
    arguments = [parameters.get(name) for name in FfnWeights._fields]
    return fp8_gate.sparse_path(x, arguments, mask, activation, bound=None, slices=slices)


def dense_path(x, mask, fp8, activation="relu", **parameters):
    arguments = [parameters.get(name) for name in FfnWeights._fields]
    return fp8_gate.dense_path(x, arguments, mask, activation, None, "silu", None)


@pytest.fixture
def where(backend, request, monkeypatch):
    """The dtype and the device with which the sparse path can take only `backend`."""
    if backend == "reference":
        return torch.bfloat16, "cpu"
    device = request.getfixturevalue("kernel_device")
    if device == "cuda":
        capability = torch.cuda.get_device_capability()
        if capability < (8, 9) or (backend == "hopper" and capability != (9, 0)):
            pytest.skip("needs another GPU")
    if backend == "hopper":
        request.getfixturevalue("csrc_device")
    monkeypatch.setattr(cuda, "is_hopper", lambda _: backend == "hopper")
    other = triton if backend == "hopper" else hopper
    monkeypatch.setattr(other, "forward", lambda *_: pytest.fail("another backend ran"))
    # The interpreter multiplies bf16 wrongly.
    return torch.float16 if (backend, device) == ("triton", "cpu") else torch.bfloat16, device


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("pattern", "gated"), [("sparse", False), ("late burst", True)])
def test_exact_with_biases_and_a_mask(where, pattern, gated):
    options = {"gated": gated, "bias": True, "masked": True, "squared": not gated}
    assert_matches_reference(sparse_path, make_fp8_case(260, 80, 136, pattern, *where, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_exact_in_slices_of_the_tokens(where):
    case = make_fp8_case(260, 32, 40, "late burst", *where, masked=True)
    assert_matches_reference(functools.partial(sparse_path, slices=2), case)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "hopper"])
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("shape", [(9001, 2048, 5632), (700, 1040, 9000), (1, 16, 1)])
def test_exact_at_any_density_and_shape(where, shape, pattern):
    assert_matches_reference(sparse_path, make_fp8_case(*shape, pattern, *where))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "shape", [(130, 144, 40), pytest.param((1000, 2048, 1100), marks=pytest.mark.gpu)]
)
def test_recomputed_tiles_equal_saved_ones(backend, where, shape, monkeypatch):
    case = make_fp8_case(*shape, "half", *where, bias=True)
    for name in ("x", "gate"):
        case[name].data.normal_(std=0.3)  # The sums must round, which those of the case do not.
    dy = torch.randn_like(case["x"])
    runs = []
    for capacity in (0, shape[0] * shape[2]):
        monkeypatch.setattr(BACKENDS[backend], "saved_capacity", lambda *_, size=capacity: size)
        runs.append(outputs_and_gradients(sparse_path, case, dy))
    for name, value in runs[0].items():
        assert torch.equal(runs[1][name], value), name

    # Hopper's FP8 tensor cores keep about 14 bits of a sum, which this leaves room for.
    expected = reference_ffn(**case)[0].float()
    assert (runs[0]["y"] - expected).norm() < 0.015 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_the_kernel_multiplies_and_a_graph_can_capture_it(backend, where):
    case = make_fp8_case(1024, 2048, 5632, "late burst", *where)
    dy = torch.randn_like(case["x"])
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        expected = outputs_and_gradients(sparse_path, case, dy)
        torch.cuda.synchronize()
    names = {event.name for event in trace.events()}
    assert ("twell_gate_hopper" if backend == "hopper" else "twell_gate_kernel") in names
    assert not names & {"aten::mm", "aten::addmm", "aten::_scaled_mm"}

    # A live autograd graph ties its leaves to the default stream, which a capture may not touch.
    expected = {name: value.detach() for name, value in expected.items()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = outputs_and_gradients(sparse_path, case, dy)
    graph.replay()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("neurons", [32, 41])
def test_the_dense_path_computes_the_same_function(neurons, gated):
    case = make_fp8_case(
        50, 48, neurons, "half", torch.float32, gated=gated, bias=True, masked=True
    )
    dy = torch.randn_like(case["x"])
    expected = outputs_and_gradients(sparse_path, case, dy)
    for name, value in outputs_and_gradients(dense_path, case, dy).items():
        # These two gradients come from E5M2, whose rounding changes a value by 5.3% on average.
        tolerance = 0.08 if name in ("x", "gate" if gated else "up") else 1e-5
        difference = (value - expected[name]).double().norm()
        assert difference <= tolerance * expected[name].double().norm(), name


@pytest.mark.parametrize("path", [sparse_path, dense_path])
def test_a_cached_weight_is_cast_once(monkeypatch, path):
    case = make_fp8_case(32, 16, 16, "half", torch.float32)
    dtypes = []
    casts = fp8_ops._casts
    monkeypatch.setattr(fp8_ops, "_casts", lambda *given: dtypes.append(given[2]) or casts(*given))
    cast_cache.start_caching([case["gate"]])
    try:
        for _ in range(2):
            outputs_and_gradients(path, case, torch.ones(32, 16))
    finally:
        cast_cache.stop_caching()
    assert dtypes.count(torch.float8_e4m3fn) == 1  # Gradients are in E5M2.


def test_an_odd_hidden_size_and_a_second_derivative_are_refused():
    for path in (sparse_path, dense_path):
        with pytest.raises(UserError, match=r"16.*24"):
            path(**make_fp8_case(4, 24, 16, "half", torch.float32))
        case = make_fp8_case(4, 16, 16, "half", torch.float32)
        with pytest.raises(UserError, match="create_graph"):
            torch.autograd.grad(path(**case).y.sum(), case["x"], create_graph=True)
