"""The PyTorch paths of `ops.gram`, and its checks of its arguments."""

import pytest
import torch
from gemm_cases import assert_is_gram, randn_with_outliers
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain import UserError, ops
from sparsetrain.formats import TwELL

TOLERANCES = {torch.bfloat16: 2e-6, torch.float16: 2e-6, torch.float32: 2e-6, torch.float64: 1e-14}


@given(
    batch=st.lists(st.integers(1, 3), max_size=2),
    tokens=st.integers(1, 70),
    features=st.integers(1, 600),
    dtype=st.sampled_from(list(TOLERANCES)),
    path=st.sampled_from(["auto", "stock", "triangle"]),
    layout=st.sampled_from(["row-major", "column-major", "strided"]),
)
def test_any_size_dtype_and_layout(batch, tokens, features, dtype, path, layout):
    x = torch.randn(*batch, tokens, 2 * features).to(dtype)
    x = {
        "row-major": x[..., :features],
        "column-major": x[..., :features].mT.contiguous().mT,
        "strided": x[..., ::2],
    }[layout]
    actual = ops.gram(x, path=path)
    assert actual.shape == (*batch, features, features)
    assert actual.dtype == torch.promote_types(dtype, torch.float32)
    assert_is_gram(actual, x, TOLERANCES[dtype])


@pytest.mark.parametrize("path", ["stock", "triangle", "strassen"])
@pytest.mark.parametrize("contiguous", [True, False])
def test_the_result_is_added_to_out(path, contiguous):
    x = torch.randn(50, 300).bfloat16()
    before = torch.randn(300, 300)
    out = before.clone() if contiguous else before.T.contiguous().T
    assert ops.gram(x, out, path=path) is out
    torch.testing.assert_close(out, before + ops.gram(x, path=path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 2.0**-7])
def test_strassen_with_outliers_and_a_dead_neuron(dtype, scale):
    x = randn_with_outliers(1025, 301, dtype) * scale
    assert_is_gram(ops.gram(x, path="strassen"), x, 5e-4)


def test_strassen_with_tokens_that_hold_most_of_a_feature():
    x = torch.randn(2048, 512)
    x[torch.randint(64, (512,)) * 32, torch.arange(512)] *= 1000
    assert_is_gram(ops.gram(x.half(), path="strassen"), x.half(), 2e-4)


def test_from_twell_under_autocast_and_without_a_gradient():
    x = torch.randn(40, 200).relu().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        actual = ops.gram(x)
    assert not actual.requires_grad
    assert_is_gram(actual, x, 2e-6)
    assert_is_gram(ops.gram(TwELL.from_dense(x.detach()), actual) / 2, x, 2e-6)


def test_no_tokens():
    assert torch.equal(ops.gram(torch.ones(0, 3)), torch.zeros(3, 3))
    assert torch.equal(ops.gram(torch.ones(0, 3), torch.eye(3)), torch.eye(3))


SQUARE = torch.ones(3, 3)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([torch.ones(3)], {}, r"\[\.\.\., tokens, features\]"),
        ([SQUARE.long()], {}, "x .*torch.int64"),
        ([SQUARE, torch.ones(2, 2)], {}, r"out .*\(3, 3\).*\(2, 2\)"),
        ([SQUARE.half(), SQUARE.half()], {}, "torch.float32"),
        ([SQUARE, SQUARE], {}, "out .*memory"),
        ([SQUARE], {"path": "triangel"}, "'triangel'.*triangle"),
        ([SQUARE], {"path": "strassen"}, "Strassen.*torch.float32"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises(UserError, match=message):
        ops.gram(*arguments, **keywords)
