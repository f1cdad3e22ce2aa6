"""The decoding step: what a CUDA graph needs of it, its compiled blocks, and its attention kernel."""

import functools

import pytest
import torch
from generation_cases import attention_case, forced_logits, plain_logits, pruned_model
from models.tiny import padded
from torch.fx.experimental.proxy_tensor import make_fx

import sparsetrain
from sparsetrain import FallbackWarning
from sparsetrain.common import devices
from sparsetrain.inference import attention
from sparsetrain.inference.decoder import Decoder

CASES = {
    "pruned": {},
    "relu": {"activation": "relu", "sparsity": 0},
    "sliding window": {"family": "mistral", "sliding_window": 3},
    "gpt2": {"family": "gpt2"},
    "opt": {"family": "opt", "activation": "relu", "sparsity": 0},
}


def packed_case(case, **changes):
    """The model, a padded batch with the length of its prompts, and the logits to expect."""
    model, batch = pruned_model(**CASES[case], **changes), padded((9, 5, 7), left=True)
    given = batch["input_ids"], batch["attention_mask"], 5
    wanted = plain_logits(model, *given)
    sparsetrain.pack(model)
    return model, given, wanted


@pytest.fixture
def interpreted(monkeypatch):
    """The calls of the attention kernel, which then runs on a CPU."""
    if torch.cuda.is_available():
        pytest.skip("test_decoding_on_gpu.py runs the kernel itself")
    kernel, calls = pytest.importorskip("sparsetrain.kernels.decode.attend"), []
    monkeypatch.setattr(
        kernel, "attend", lambda *given, attend=kernel.attend: calls.append(1) or attend(*given)
    )
    monkeypatch.setattr(devices, "triton_unsupported_reason", lambda _: None)
    return calls


@pytest.mark.parametrize("case", CASES)
def test_a_recorded_step_can_be_replayed(case):
    """As in a CUDA graph, a recording runs no Python. Making it fails if the host reads a tensor."""
    model, given, wanted = packed_case(case)
    decoder = Decoder(model, 3, 9, compiled=False)
    with torch.no_grad():
        decoder._replay = recording = make_fx(lambda inputs: decoder._step(inputs))(
            decoder._example
        )
    steps = {str(node.target) for node in recording.graph.nodes}
    assert any(step.startswith("sparsetrain.") for step in steps)
    assert not steps & {
        "aten.lift_fresh_copy.default",
        "aten.nonzero.default",
    }  # a copy from the host, and a wait
    for _ in range(2):
        torch.testing.assert_close(forced_logits(decoder, *given), wanted)


@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("case", ["pruned", "relu", "gpt2"])
def test_all_blocks_and_all_decoders_share_one_compiled_graph(case, monkeypatch):
    (model, given, wanted), graphs = packed_case(case, num_hidden_layers=3), []
    torch._dynamo.reset()
    compiler = functools.partial(
        torch.compile, backend=lambda graph, inputs: graphs.append(graph) or graph.forward
    )
    monkeypatch.setattr(torch, "compile", compiler)
    for length in (9, 20):
        decoder = Decoder(model, 3, length, compiled=True)
        torch.testing.assert_close(forced_logits(decoder, *given), wanted)
    assert (len(graphs), str(decoder)) == (1, "static cache, compiled blocks")


def test_a_failing_compiler_is_reported_and_changes_no_result(monkeypatch):
    model, given, wanted = packed_case("relu")
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=lambda *_: 1 / 0)
    )
    with pytest.warns(FallbackWarning, match="run uncompiled"):
        decoder = Decoder(model, 3, 9, compiled=True)
    assert str(decoder) == "static cache"
    torch.testing.assert_close(forced_logits(decoder, *given), wanted)


@pytest.mark.parametrize("sizes", [(2, 2, 2, 300, 16), (3, 6, 2, 40, 24), (1, 20, 1, 3300, 8)])
def test_the_attention_kernel(sizes, interpreted):
    given, exact = attention_case(*sizes, torch.float16, "cpu")
    out, _ = attention.one_query_attention(torch.nn.Module(), *given, scaling=0.3)
    assert (len(interpreted), out.dtype) == (1, torch.float16)
    torch.testing.assert_close(out.double(), exact, atol=2e-3, rtol=2e-3)


def test_a_step_goes_through_the_attention_kernel(interpreted):
    model, batch = pruned_model("mistral", sliding_window=3), padded((7, 5), left=True)
    given = batch["input_ids"], batch["attention_mask"], 5
    wanted, decoder = plain_logits(model, *given), Decoder(model.half(), 2, 7, compiled=False)
    interpreted.clear()
    torch.testing.assert_close(forced_logits(decoder, *given).float(), wanted, atol=0.02, rtol=0)
    assert (len(interpreted), model.config._attn_implementation) == (2 * 2, "sdpa")
