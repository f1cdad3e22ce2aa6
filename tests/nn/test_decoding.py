"""A block that is prepared for decoding, on a CPU."""

import copy

import pytest
import torch
from decoding_cases import assert_decodes, assert_reads_only_fired_rows, assert_right, prepared
from ffn_cases import make_case, textbook
from models.tiny import tiny_model
from transformers import AutoModelForCausalLM

from sparsetrain import UserError
from sparsetrain.models import patch
from sparsetrain.nn import SparseFFN
from sparsetrain.ops.ffn import decoding, function


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", ["none", "sparse", "half"])
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_exact_at_any_density(tokens, pattern, gated, dtype):
    assert_decodes(make_case(tokens, 72, 200, pattern, dtype, gated=gated, bias=True))


def test_only_fired_rows_are_read():
    assert_reads_only_fired_rows(make_case(3, 72, 200, "sparse", torch.float32, bias=True))


@torch.no_grad()
def test_nan_no_tokens_and_wrong_tokens():
    case = make_case(3, 72, 200, "sparse", torch.float32)
    block, case["x"][1, 3] = prepared(case), torch.nan
    assert block(case["x"]).isnan().any(1).tolist() == [False, True, False]
    assert block(torch.empty(2, 0, 72)).shape == (2, 0, 72)
    with pytest.raises(UserError, match="takes 72 features"):
        block(torch.empty(1, 8))


def test_it_names_its_kernel():
    block = SparseFFN(2048, 5632, device="meta")
    assert block.describe(1) == "unions"
    block = prepared(make_case(1, 8, 8, "half", torch.float32))
    assert [block.describe(tokens) for tokens in (1, 128, 10**10)] == [
        "fired rows (torch)",
        "dense",
        "dense",
    ]


@pytest.mark.parametrize(("path", "kernel"), [("sparse", "unions"), ("dense", "dense")])
def test_only_long_prompts_of_sparse_blocks_take_unions(monkeypatch, path, kernel):
    case, calls, sparse_ffn = (
        make_case(40, 72, 200, "sparse", torch.float32, bias=True),
        [],
        function.sparse_ffn,
    )
    monkeypatch.setattr(decoding, "_has_kernels", lambda *_: True)
    monkeypatch.setattr(decoding, "LEAST_UNION_WORK", 40 * 72 * 200)
    monkeypatch.setattr(
        function, "sparse_ffn", lambda *a, **k: calls.append(1) or sparse_ffn(*a, **k)
    )
    block = prepared(case, path)
    with torch.no_grad():
        assert_right(block(case["x"]), case)
    assert (block.describe(39), block.describe(40), bool(calls)) == (
        "dense",
        kernel,
        path == "sparse",
    )


@pytest.mark.parametrize("path", ["sparse", "dense"])
def test_it_still_trains(path):
    case = make_case(3, 72, 200, "half", torch.float32)
    block = prepared(case, path)
    with torch.inference_mode():
        block.prepare_for_decoding()
    y, _, firing = textbook(**case)
    (block(case["x"]).sum() + y.sum()).backward()
    torch.testing.assert_close(block.down_proj.weight.grad, case["down"].grad)
    assert torch.equal(block.firing.long(), firing)


@torch.inference_mode()
def test_weights_made_in_inference_mode():
    assert_decodes(make_case(1, 72, 200, "sparse", torch.float32))


@torch.no_grad()
def test_a_block_that_is_still_silu_stays_silu():
    block, x = SparseFFN(8, 24), torch.randn(1, 8)
    block.start_from_silu()
    expected = block(x)
    block.prepare_for_decoding()
    torch.testing.assert_close(block(x), expected)
    assert block.describe(1) == "dense"


@torch.no_grad()
def test_it_compiles_whole():
    block = prepared(make_case(1, 72, 200, "sparse", torch.float32))
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for tokens in (1, 5, 40):
        x = make_case(tokens, 72, 200, "sparse", torch.float32)["x"].detach()
        assert torch.equal(compiled(x), block(x))


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_model_decodes_and_saves_as_stock(tmp_path, family):
    stock, prompt = tiny_model(family).eval(), torch.randint(1, 300, (1, 20))
    patch(model := copy.deepcopy(stock))
    blocks = [module for module in model.modules() if isinstance(module, SparseFFN)]
    with torch.inference_mode():
        for block in blocks:
            block.prepare_for_decoding()
    assert [block._layers()[2].weight.T.is_contiguous() for block in blocks] == [True, True]
    assert torch.equal(
        *(each.generate(prompt, max_new_tokens=10, do_sample=False) for each in (model, stock))
    )
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, stock.state_dict(), atol=0, rtol=0)
