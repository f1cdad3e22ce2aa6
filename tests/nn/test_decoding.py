"""Tests of a `SparseFFN` after `prepare_for_decoding`, on a CPU."""

import copy

import pytest
import torch
from decoding_cases import (
    assert_decodes,
    assert_output_matches,
    assert_reads_only_fired_rows,
    make_decoding_ffn,
)
from ffn_cases import make_case, make_case_beyond_fp16, reference_ffn
from models.tiny import tiny_model
from transformers import AutoModelForCausalLM

from sparsetrain import UserError
from sparsetrain.models import patch
from sparsetrain.nn.sparse_ffn import SparseFFN, find_sparse_ffns
from sparsetrain.ops.ffn import decoding, function


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", ["none", "sparse", "half"])
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_exact_at_any_density(tokens, pattern, gated, dtype):
    assert_decodes(make_case(tokens, 72, 200, pattern, dtype, gated=gated, bias=True))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", ["sparse", "half"])
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_squared_relu(tokens, pattern, gated):
    case = make_case(tokens, 72, 200, pattern, torch.bfloat16, gated=gated, bias=True, squared=True)
    assert_decodes(case)


@pytest.mark.parametrize("tokens", [1, 40])
@torch.no_grad()
def test_a_square_beyond_fp16_does_not_overflow_if_the_hidden_value_fits(tokens):
    case = make_case_beyond_fp16(tokens)
    assert (make_decoding_ffn(case)(case["x"]) == 64).all()


def test_only_fired_rows_are_read():
    assert_reads_only_fired_rows(make_case(3, 72, 200, "sparse", torch.float32, bias=True))


@torch.no_grad()
def test_nan_inputs_empty_inputs_and_a_wrong_hidden_size():
    case = make_case(3, 72, 200, "sparse", torch.float32)
    ffn = make_decoding_ffn(case)
    case["x"][1, 3] = torch.nan
    assert ffn(case["x"]).isnan().any(1).tolist() == [False, True, False]
    assert ffn(torch.empty(2, 0, 72)).shape == (2, 0, 72)
    with pytest.raises(UserError, match="72"):
        ffn(torch.empty(1, 8))


def test_describe_names_the_kernel():
    ffn = SparseFFN(2048, 5632, device="meta")
    assert ffn.describe(1) == "unions"
    ffn = make_decoding_ffn(make_case(1, 8, 8, "half", torch.float32))
    assert ffn.describe(1) == "fired rows (torch)"
    assert ffn.describe(128) == "dense"
    assert ffn.describe(10**10) == "dense"


@pytest.mark.parametrize(("path", "kernel"), [("sparse", "unions"), ("dense", "dense")])
@pytest.mark.parametrize("squared", [False, True])
def test_only_long_prompts_on_the_sparse_path_take_the_union_kernels(
    monkeypatch, squared, path, kernel
):
    case = make_case(40, 72, 200, "sparse", torch.float32, bias=True, squared=squared)
    calls = []
    sparse_ffn = function.sparse_ffn

    def recording_sparse_ffn(*args, **kwargs):
        calls.append(args)
        return sparse_ffn(*args, **kwargs)

    monkeypatch.setattr(decoding, "_has_kernels", lambda *_: True)
    monkeypatch.setattr(decoding, "MIN_UNION_WORK", 40 * 72 * 200)
    monkeypatch.setattr(function, "sparse_ffn", recording_sparse_ffn)
    ffn = make_decoding_ffn(case, path)
    with torch.no_grad():
        assert_output_matches(ffn(case["x"]), case)
    assert ffn.describe(39) == "dense"
    assert ffn.describe(40) == kernel
    assert bool(calls) == (path == "sparse")


@pytest.mark.parametrize("path", ["sparse", "dense"])
@pytest.mark.parametrize("squared", [False, True])
def test_a_prepared_ffn_still_trains(squared, path):
    case = make_case(3, 72, 200, "half", torch.float32, squared=squared)
    ffn = make_decoding_ffn(case, path)
    with torch.inference_mode():
        ffn.prepare_for_decoding()
    y, _, firing = reference_ffn(**case)
    (ffn(case["x"]).sum() + y.sum()).backward()
    torch.testing.assert_close(ffn.down_proj.weight.grad, case["down"].grad)
    assert torch.equal(ffn.firing.long(), firing)


@torch.inference_mode()
def test_weights_made_in_inference_mode():
    assert_decodes(make_case(1, 72, 200, "sparse", torch.float32))


@torch.no_grad()
def test_an_ffn_that_is_still_silu_stays_silu():
    ffn = SparseFFN(8, 24)
    x = torch.randn(1, 8)
    ffn.start_from_silu()
    expected = ffn(x)
    ffn.prepare_for_decoding()
    torch.testing.assert_close(ffn(x), expected)
    assert ffn.describe(1) == "dense"


@torch.no_grad()
def test_decoding_compiles_without_graph_breaks():
    ffn = make_decoding_ffn(make_case(1, 72, 200, "sparse", torch.float32))
    compiled = torch.compile(ffn, fullgraph=True, backend="aot_eager")
    for tokens in (1, 5, 40):
        x = make_case(tokens, 72, 200, "sparse", torch.float32)["x"].detach()
        assert torch.equal(compiled(x), ffn(x))


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_model_decodes_and_saves_as_stock(tmp_path, family):
    stock = tiny_model(family).eval()
    prompt = torch.randint(1, 300, (1, 20))
    model = copy.deepcopy(stock)
    patch(model)
    ffns = find_sparse_ffns(model)
    with torch.inference_mode():
        for ffn in ffns:
            ffn.prepare_for_decoding()
    downs = [ffn._projections()[2] for ffn in ffns]
    assert [down.weight.T.is_contiguous() for down in downs] == [True, True]
    expected = stock.generate(prompt, max_new_tokens=10, do_sample=False)
    assert torch.equal(model.generate(prompt, max_new_tokens=10, do_sample=False), expected)
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, stock.state_dict(), atol=0, rtol=0)
