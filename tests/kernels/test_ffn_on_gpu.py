"""What only a GPU can show of the sparse FFN: real sizes, which kernels run, and no host sync."""

import pytest
import torch
from ffn_cases import (
    PATTERNS,
    assert_matches_reference,
    make_case,
    outputs_and_gradients,
    reference_ffn,
)
from torch.profiler import ProfilerActivity, profile

from sparsetrain import FallbackWarning
from sparsetrain.ops import sparse_ffn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("pattern", PATTERNS)
def test_exact_at_model_size(each_kernel_backend, pattern):
    case = make_case(9001, 2048, 5632, pattern, torch.bfloat16, each_kernel_backend)
    assert_matches_reference(sparse_ffn, case)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", ["sparse", "half", "late burst"])
def test_squared_relu_at_model_size(each_kernel_backend, pattern, gated):
    case = make_case(
        9001, 2048, 5632, pattern, torch.bfloat16, each_kernel_backend, gated, squared=True
    )
    assert_matches_reference(sparse_ffn, case)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("shape", [(40000, 64, 200), (700, 1032, 9000)])
def test_many_short_jobs_and_ragged_edges(each_kernel_backend, shape, gated):
    case = make_case(
        *shape, "sparse", torch.bfloat16, each_kernel_backend, gated, bias=True, masked=True
    )
    assert_matches_reference(sparse_ffn, case)


def test_only_our_kernels_multiply(kernel_device):
    case = make_case(1024, 2048, 5632, "sparse", torch.bfloat16, kernel_device)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        outputs_and_gradients(sparse_ffn, case, torch.randn_like(case["x"]))
        torch.cuda.synchronize()
    names = {event.name for event in trace.events()}
    if torch.cuda.get_device_capability() == (9, 0):
        assert {"twell_gate_hopper", "union_sample_hopper", "union_products_hopper"} <= names
    else:
        assert {
            "twell_gate_kernel",
            "union_sample_kernel",
            "union_rows_kernel",
            "union_columns_kernel",
        } <= names
    assert not names & {"aten::mm", "aten::addmm"}


def test_a_graph_captured_on_sparse_input_replays_on_dense_input(kernel_device):
    """Capture fails on any host sync, and the replay shows that no size was baked in."""
    case = make_case(1024, 2048, 5632, "sparse", torch.bfloat16, kernel_device)
    dense = make_case(1024, 2048, 5632, "half", torch.bfloat16, kernel_device)
    dy = torch.randn_like(case["x"])
    graph = torch.cuda.CUDAGraph()
    expected = outputs_and_gradients(sparse_ffn, dense, dy)
    with torch.cuda.graph(graph):
        actual = outputs_and_gradients(sparse_ffn, case, dy)
    for name in ("x", "gate", "up", "down"):
        case[name].data.copy_(dense[name])
    graph.replay()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("pattern", ["sparse", "late burst"])
def test_results_repeat_bit_for_bit_on_dirty_memory(kernel_device, pattern):
    case = make_case(4096, 2048, 5632, pattern, torch.bfloat16, kernel_device)
    dy = torch.randn_like(case["x"])
    first = outputs_and_gradients(sparse_ffn, case, dy)
    for _ in range(5):
        torch.cuda.empty_cache()
        # This is freed at once, so the next call's scratch starts as NaN.
        torch.full((2**31,), -1, dtype=torch.int8, device="cuda")
        again = outputs_and_gradients(sparse_ffn, case, dy)
        assert all(torch.equal(value, first[name]) for name, value in again.items())


def test_offsets_past_two_to_the_31(kernel_device):
    """Only the last few tokens fire, and their scratch lies past element 2³¹."""
    tokens = 262144
    neurons = 11008
    tail = 512
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 25 * tokens * neurons:
        pytest.skip("needs 72 GB of free GPU memory")
    small = make_case(tail, 64, neurons, "half", torch.bfloat16, kernel_device)
    silent = make_case(tokens - tail, 64, neurons, "none", torch.bfloat16, kernel_device)["x"]
    large = small | {"x": torch.cat([silent, small["x"]]).detach().requires_grad_()}
    dy = torch.randn_like(large["x"])
    actual = outputs_and_gradients(sparse_ffn, large, dy)
    expected = outputs_and_gradients(reference_ffn, small, dy[-tail:])
    for name in ("y", "x", "gate", "up", "down"):
        value = actual[name][-tail:] if name in ("y", "x") else actual[name]
        error = (value.float() - expected[name].float()).norm()
        assert error < 0.02 * expected[name].float().norm(), name
    assert not actual["y"][:-tail].any()
    del actual
    torch.cuda.empty_cache()


def test_fp32_falls_back_with_a_warning():
    case = make_case(130, 72, 200, "sparse", torch.float32, "cuda")
    with pytest.warns(FallbackWarning, match="bfloat16.*float32"):
        assert_matches_reference(sparse_ffn, case)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_off_the_current_gpu(kernel_device):
    case = make_case(130, 72, 200, "sparse", torch.bfloat16, "cuda:1")
    assert_matches_reference(sparse_ffn, case)
