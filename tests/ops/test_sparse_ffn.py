"""The op's contract, on its plain-torch passes."""

import pytest
import torch
from ffn_cases import PATTERNS, assert_exact, make_case, textbook
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain import UserError
from sparsetrain.ops import sparse_ffn
from sparsetrain.ops.ffn.dense import dense_ffn


@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_exact_at_any_density(pattern, gated, dtype, ffn):
    assert_exact(ffn, make_case(70, 24, 200, pattern, dtype, gated=gated))


@given(
    st.tuples(st.integers(1, 150), st.integers(1, 40), st.integers(1, 300)),
    st.sampled_from(PATTERNS),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([sparse_ffn, dense_ffn]),
)
def test_any_shape_with_biases_and_mask(shape, pattern, options, ffn):
    assert_exact(ffn, make_case(*shape, pattern, torch.float32, "cpu", *options))


def test_gradcheck():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(5, 3), (7, 3), (7, 3), (3, 7)]
    ]
    assert torch.autograd.gradcheck(lambda *tensors: sparse_ffn(*tensors)[:2], inputs)


@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 4)])
def test_leading_dimensions(leading, ffn):
    case = make_case(1, 8, 20, "half", torch.float32) | {
        "x": torch.randn(*leading, 8, requires_grad=True)
    }
    got, expected = ffn(**case), textbook(**case)
    torch.testing.assert_close(got.y, expected[0])
    torch.testing.assert_close(got.l1, expected[1].float())
    leaves = [case["x"], case["down"]]
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), leaves) for y in (got.y, expected[0]))
    )


def test_strided_gradient_from_a_later_cat():
    case = make_case(9, 8, 20, "half", torch.float32)
    weights = torch.randn(9, 16)
    losses = [
        (torch.cat([ffn(**case)[0], case["x"]], 1) * weights).sum()
        for ffn in (sparse_ffn, textbook)
    ]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, [case["x"], case["gate"]]) for loss in losses)
    )


def saved_bytes(ffn, case):
    given_tensors, saved = {t.data_ptr() for t in case.values() if t is not None}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ffn(**case)
    return sum(t.nbytes for t in saved if t.data_ptr() not in given_tensors)


def test_training_saves_little_and_inference_nothing():
    case = make_case(64, 16, 2048, "sparse", torch.float32)
    assert 0 < saved_bytes(sparse_ffn, case) < saved_bytes(dense_ffn, case) / 10
    with torch.no_grad():
        assert saved_bytes(sparse_ffn, case) == 0


def test_compiles_whole_for_any_token_count():
    compiled = torch.compile(sparse_ffn, fullgraph=True, backend="aot_eager")
    for tokens in (9, 140, 33):
        assert_exact(
            compiled, make_case(tokens, 8, 40, "half", torch.float32, bias=True, masked=True)
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": torch.zeros(20, 8)}, r"down has shape \(20, 8\).*\(8, 20\)"),
        ({"x": torch.zeros(4, 9)}, "takes 8 features"),
        ({"x": torch.zeros(4, 8, dtype=torch.int64)}, "torch.int64"),
        ({"gate": torch.zeros(20, 8, dtype=torch.bfloat16)}, "gate is torch.bfloat16"),
        ({"up": torch.zeros(20, 8, device="meta")}, "up is on meta"),
        ({"up": None}, "up must be"),
        ({"gate": None, "gate_bias": torch.zeros(20)}, "without a gate"),
        ({"mask": torch.ones(5)}, "one entry per token"),
    ],
)
@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
def test_refusals(change, message, ffn):
    with pytest.raises(UserError, match=message):
        ffn(**make_case(4, 8, 20, "half", torch.float32) | change)
