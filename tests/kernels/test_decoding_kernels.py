"""The FFN's kernels for a few tokens, on the GPU if there is one, or else in the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from decoding_cases import (
    assert_decodes,
    assert_output_matches,
    assert_reads_only_fired_rows,
    make_decoding_ffn,
)
from ffn_cases import make_case, make_case_beyond_fp16
from torch.profiler import ProfilerActivity, profile

from sparsetrain import FallbackWarning
from sparsetrain.ops.ffn import decoding

pytest.importorskip("triton")

from sparsetrain.kernels.decode.skip_columns import MAX_TOKENS, skip_columns

PATTERNS = ["none", "sparse", "half", "all", "one token", "one neuron"]
one_and_several_tokens = pytest.mark.parametrize("tokens", [1, 5])


@pytest.fixture
def device(kernel_device, monkeypatch):
    """`kernel_device`, with the PyTorch fallbacks of decoding made to fail."""
    for name in ("_fired_rows_reference", "_dense"):
        monkeypatch.setattr(decoding, name, lambda *_: pytest.fail("fell back to PyTorch"))
    return kernel_device


@one_and_several_tokens
@pytest.mark.parametrize("pattern", PATTERNS)
def test_exact_at_any_density(device, pattern, tokens):
    assert_decodes(make_case(tokens, 24, 38, pattern, torch.float16, device))


@one_and_several_tokens
@pytest.mark.parametrize("gated", [True, False])
def test_biases(device, gated, tokens):
    assert_decodes(make_case(tokens, 24, 38, "half", torch.float16, device, gated, bias=True))


@one_and_several_tokens
@pytest.mark.parametrize("gated", [True, False])
def test_squared_relu(device, gated, tokens):
    case = make_case(tokens, 24, 38, "half", torch.float16, device, gated, bias=True, squared=True)
    assert_decodes(case)


@one_and_several_tokens
@torch.no_grad()
def test_a_square_beyond_fp16_does_not_overflow_if_the_hidden_value_fits(device, tokens):
    case = make_case_beyond_fp16(tokens, device)
    assert (make_decoding_ffn(case)(case["x"]) == 64).all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 1), (1, 37, 33), (MAX_TOKENS, 261, 9)])
def test_any_shape(device, shape):
    assert_decodes(make_case(*shape, "all", torch.float16, device))


def test_the_ffn_sends_the_kernels_as_many_tokens_as_they_take(device):
    ffn = make_decoding_ffn(make_case(1, 24, 38, "half", torch.float16, device))
    assert ffn.describe(MAX_TOKENS) == "fired rows (Triton)"
    assert ffn.describe(MAX_TOKENS + 1) == "dense"


@one_and_several_tokens
def test_more_inputs_than_one_pass_takes(device, tokens):
    values = torch.zeros(8300, 1 if tokens == 1 else MAX_TOKENS, dtype=torch.float16, device=device)
    values[[0, 31, 8191, 8192, 8299], :tokens] = -2
    columns = torch.randint(-9, 9, (8300, 8), device=device).half()
    y = skip_columns(values, values[:, 0].contiguous(), columns, None, tokens)
    assert torch.equal(y.float(), values.T[:tokens].float() @ columns.float())


@pytest.mark.parametrize("tokens", [1, 2])
def test_only_fired_rows_are_read(device, tokens):
    assert_reads_only_fired_rows(make_case(tokens, 24, 38, "half", torch.float16, device))


@one_and_several_tokens
@torch.no_grad()
def test_nan_reaches_its_own_token_only(device, tokens):
    case = make_case(tokens, 24, 38, "sparse", torch.float16, device)
    case["x"][-1, 3] = torch.nan
    y = make_decoding_ffn(case)(case["x"])
    assert y[-1].isnan().all() and y[:-1].isfinite().all()


@one_and_several_tokens
@torch.no_grad()
def test_strided_and_misaligned_tokens_under_autocast(device, tokens):
    case = make_case(tokens, 24, 38, "half", torch.float16, device)
    ffn = make_decoding_ffn(case).float()
    x = case["x"]
    with torch.autocast(device, torch.float16):
        strided = ffn(torch.stack([x, x], -1)[..., 1])
        misaligned = ffn(torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x))
    assert_output_matches(strided, case)
    assert_output_matches(misaligned, case)


def test_kernels_compile_for_hopper_with_vectorized_loads_and_no_spills():
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "90", "decoding"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = json.loads(output)
    names = [kernel["name"] for kernel in kernels]
    assert names == ["few_hidden_kernel", "skip_columns_kernel"] * 8
    for kernel in kernels:
        assert kernel["pdl_wait"]
        assert kernel["stack_bytes"] == 0
        assert kernel["shared_bytes"] <= 99 * 1024
    # The first four are for an FFN of a real model's size: two for one token, and two for several.
    assert all(kernel["vectorized_loads"] for kernel in kernels[:2])
    assert all(kernel["vectorized_cp_async"] and kernel["mma"] for kernel in kernels[2:4])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, MAX_TOKENS])
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("squared", [False, True])
def test_exact_at_model_size(device, squared, pattern, tokens):
    assert_decodes(make_case(tokens, 2048, 5632, pattern, torch.bfloat16, device, squared=squared))


@pytest.mark.gpu
@one_and_several_tokens
def test_wide_and_ragged(device, tokens):
    case = make_case(tokens, 4104, 9001, "sparse", torch.bfloat16, device, bias=True)
    assert_reads_only_fired_rows(case)


@pytest.mark.gpu
@one_and_several_tokens
@torch.no_grad()
def test_a_call_is_two_launches(device, tokens):
    case = make_case(tokens, 2048, 5632, "sparse", torch.bfloat16, device)
    ffn = make_decoding_ffn(case)
    ffn(case["x"])
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        ffn(case["x"])
        torch.cuda.synchronize()
    launched = [
        event.name
        for event in trace.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert sorted(launched) == ["few_hidden_kernel", "skip_columns_kernel"]


@pytest.mark.gpu
@one_and_several_tokens
@torch.no_grad()
def test_a_graph_replays_bit_for_bit_on_other_tokens(device, tokens):
    """Each call reads the last one's output, so a PDL kernel that did not wait would show."""
    case = make_case(tokens, 2048, 5632, "sparse", torch.bfloat16, device)
    ffn = make_decoding_ffn(case)
    x = case["x"]
    graph = torch.cuda.CUDAGraph()
    ffn(x)
    with torch.cuda.graph(graph):
        replayed = ffn(ffn(x))
    for pattern in ("half", "none", "sparse", "all"):
        x.copy_(make_case(tokens, 2048, 8, pattern, torch.bfloat16, device)["x"])
        first = ffn(x)
        assert_output_matches(first, case)
        graph.replay()
        assert torch.equal(replayed, ffn(first))


@pytest.mark.gpu
@torch.no_grad()
def test_offsets_past_two_to_the_31(device):
    """Only the last few neurons have weights, which lie past element 2³¹."""
    hidden = 2048
    tail = 64
    neurons = 2**20 + tail
    case = make_case(1, hidden, tail, "half", torch.bfloat16, device, gated=False)
    up, down = torch.zeros(2, neurons, hidden, dtype=torch.bfloat16, device=device)
    up[-tail:] = case["up"]
    down[-tail:] = case["down"].T
    y = decoding.decoding_ffn(case["x"], [None, up, down.T, None, None, None], sparse=True)
    assert_output_matches(y, case)


@pytest.mark.gpu
def test_fp32_falls_back_with_a_warning():
    case = make_case(1, 24, 38, "half", torch.float32, "cuda")
    with pytest.warns(FallbackWarning, match="bfloat16.*float32"):
        assert_decodes(case)
    assert make_decoding_ffn(case).describe(1) == "dense"
