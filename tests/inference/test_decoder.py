"""The decode step: what a CUDA graph needs of it, its compiled layers, and its attention kernel."""

import functools

import pytest
import torch
from generation_cases import (
    attention_case,
    decoded_logits,
    pruned_model,
    random_text,
    reference_logits,
)
from torch.fx.experimental.proxy_tensor import make_fx

import sparsetrain
from sparsetrain import FallbackWarning
from sparsetrain.common import devices
from sparsetrain.inference.decoder import StaticDecoder, make_decoder
from sparsetrain.inference.kv_cache import decode_attention
from sparsetrain.ops.ffn import decoding

CASES = {
    "pruned": {},
    "relu": {"activation": "relu", "sparsity": 0},
    "sliding window": {"family": "mistral", "sliding_window": 3},
    "gpt2": {"family": "gpt2"},
    "opt": {"family": "opt", "activation": "relu", "sparsity": 0},
}


def packed_case(case, **changes):
    """Return a packed model, a text of three sequences, and the logits to expect."""
    model = pruned_model(**CASES[case], **changes)
    text = random_text((9, 5, 7), prompt_length=5)
    expected = reference_logits(model, text)
    sparsetrain.pack(model)
    return model, text, expected


@pytest.fixture
def attention_calls(monkeypatch):
    """Run the attention kernel in Triton's interpreter, and return a list of its calls."""
    if torch.cuda.is_available():
        pytest.skip("test_decoding_on_gpu.py runs the kernel itself")
    kernel_module = pytest.importorskip("sparsetrain.kernels.decode.attend")
    attend = kernel_module.attend
    calls = []

    def recorded_attend(*args):
        calls.append(args)
        return attend(*args)

    monkeypatch.setattr(kernel_module, "attend", recorded_attend)
    monkeypatch.setattr(devices, "triton_unsupported_reason", lambda _: None)
    return calls


@pytest.mark.parametrize("case", CASES)
def test_a_traced_step_can_be_replayed(case):
    """Like a CUDA graph, a trace runs no Python, and making it fails on a host sync."""
    model, text, expected = packed_case(case)
    decoder = StaticDecoder(model, batch=3, length=9, compiled=False)
    with torch.no_grad():
        trace = make_fx(lambda inputs: decoder._run_step(inputs))(decoder._example_inputs)
    decoder._replay = trace
    operators = {str(node.target) for node in trace.graph.nodes}
    assert any(operator.startswith("sparsetrain.") for operator in operators)
    assert "aten.lift_fresh_copy.default" not in operators  # a copy from the host
    assert "aten.nonzero.default" not in operators  # a host sync
    for _ in range(2):
        torch.testing.assert_close(decoded_logits(decoder, text), expected)


@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("case", ["pruned", "relu", "gpt2"])
def test_all_layers_and_all_decoders_share_one_compiled_graph(case, monkeypatch):
    model, text, expected = packed_case(case, num_hidden_layers=3)
    graphs = []

    def recording_backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=recording_backend)
    )
    for length in (9, 20):
        decoder = StaticDecoder(model, batch=3, length=length, compiled=True)
        torch.testing.assert_close(decoded_logits(decoder, text), expected)
    assert len(graphs) == 1
    assert str(decoder) == "static cache, compiled blocks"


def test_a_failing_compiler_is_reported_and_changes_no_result(monkeypatch):
    model, text, expected = packed_case("relu")
    failing_compile = functools.partial(torch.compile, backend=lambda *_: 1 / 0)
    monkeypatch.setattr(torch, "compile", failing_compile)
    with pytest.warns(FallbackWarning, match="uncompiled"):
        decoder = StaticDecoder(model, batch=3, length=9, compiled=True)
    assert str(decoder) == "static cache"
    torch.testing.assert_close(decoded_logits(decoder, text), expected)


def fail(*_, **__):
    raise IndexError("the true cause")


def test_an_error_in_a_kernel_is_no_reason_to_fall_back(monkeypatch):
    model, _, _ = packed_case("relu")
    monkeypatch.setattr(decoding, "_fired_rows_reference", fail)
    with pytest.raises(IndexError, match="the true cause"):
        make_decoder(model, batch=3, length=9, compiled=False, thresholds={})


@pytest.mark.parametrize("wanted", ["0", "1"])
def test_a_fallback_names_its_error_and_can_show_the_traceback(wanted, monkeypatch):
    model, _, _ = packed_case("relu")
    monkeypatch.setenv("SPARSETRAIN_TRACEBACK", wanted)
    monkeypatch.setattr(
        type(model), "forward", functools.wraps(type(model).forward)(lambda *_, **__: fail())
    )
    with pytest.warns(FallbackWarning, match="IndexError: the true cause") as caught:
        make_decoder(model, batch=3, length=9, compiled=False, thresholds={})
    assert ("in fail" in str(caught[0].message)) == (wanted == "1")


@pytest.mark.parametrize("sizes", [(2, 2, 2, 300, 16), (3, 6, 2, 40, 24), (1, 20, 1, 3300, 8)])
def test_the_attention_kernel_matches_sdpa(sizes, attention_calls):
    operands, exact = attention_case(*sizes, torch.float16, "cpu")
    output, _ = decode_attention(torch.nn.Module(), *operands, scaling=0.3)
    assert len(attention_calls) == 1
    assert output.dtype == torch.float16
    torch.testing.assert_close(output.double(), exact, atol=2e-3, rtol=2e-3)


def test_a_decode_step_uses_the_attention_kernel(attention_calls):
    model = pruned_model("mistral", sliding_window=3)
    text = random_text((7, 5), prompt_length=5)
    expected = reference_logits(model, text)
    decoder = StaticDecoder(model.half(), batch=2, length=7, compiled=False)
    attention_calls.clear()
    torch.testing.assert_close(decoded_logits(decoder, text).float(), expected, atol=0.02, rtol=0)
    assert len(attention_calls) == 2 * 2  # layers × steps
    assert model.config._attn_implementation == "sdpa"
