"""`ops.gram` in plain torch, and its arguments."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from product_cases import check_gram, with_outliers

from sparsetrain import UserError, ops
from sparsetrain.formats import TwELL

WITHIN = {torch.bfloat16: 2e-6, torch.float16: 2e-6, torch.float32: 2e-6, torch.float64: 1e-14}


@given(
    st.lists(st.integers(1, 3), max_size=2),
    st.integers(1, 70),
    st.integers(1, 600),
    st.sampled_from(list(WITHIN)),
    st.sampled_from(["auto", "stock", "triangle"]),
    st.sampled_from(["rows", "columns", "strided"]),
)
def test_any_size_type_and_layout(batch, tokens, features, dtype, path, held):
    x = torch.randn(*batch, tokens, 2 * features).to(dtype)
    x = {
        "rows": x[..., :features],
        "columns": x[..., :features].mT.contiguous().mT,
        "strided": x[..., ::2],
    }[held]
    found = ops.gram(x, path=path)
    assert (found.shape, found.dtype) == (
        (*batch, features, features),
        torch.promote_types(dtype, torch.float32),
    )
    check_gram(found, x, WITHIN[dtype])


@pytest.mark.parametrize("path", ["stock", "triangle", "strassen"])
@pytest.mark.parametrize("contiguous", [True, False])
def test_it_adds_to_whatever_out_holds(path, contiguous):
    x, before = torch.randn(50, 300).bfloat16(), torch.randn(300, 300)
    out = before.clone() if contiguous else before.T.contiguous().T
    assert ops.gram(x, out, path=path) is out
    torch.testing.assert_close(out, before + ops.gram(x, path=path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1.0, 2.0**-7])
def test_strassen_with_outliers_and_a_dead_neuron(dtype, size):
    x = with_outliers(1025, 301, dtype) * size
    check_gram(ops.gram(x, path="strassen"), x, 5e-4)


def test_strassen_with_tokens_that_hold_most_of_a_feature():
    x = torch.randn(2048, 512)
    x[torch.randint(64, (512,)) * 32, torch.arange(512)] *= 1000
    check_gram(ops.gram(x.half(), path="strassen"), x.half(), 2e-4)


def test_from_twell_under_autocast_and_without_a_graph():
    x = torch.randn(40, 200).relu().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found = ops.gram(x)
    assert not found.requires_grad
    check_gram(found, x, 2e-6)
    check_gram(ops.gram(TwELL.from_dense(x.detach()), found) / 2, x, 2e-6)


def test_no_tokens():
    assert torch.equal(ops.gram(torch.ones(0, 3)), torch.zeros(3, 3))
    assert torch.equal(ops.gram(torch.ones(0, 3), torch.eye(3)), torch.eye(3))


SQUARE = torch.ones(3, 3)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([torch.ones(3)], {}, "takes a tensor"),
        ([SQUARE.long()], {}, "x is torch.int64"),
        ([SQUARE, torch.ones(2, 2)], {}, r"out must be \(3, 3\)"),
        ([SQUARE.half(), SQUARE.half()], {}, "torch.float32"),
        ([SQUARE, SQUARE], {}, "shares its memory"),
        ([SQUARE], {"path": "triangel"}, "Did you mean triangle"),
        ([SQUARE], {"path": "strassen"}, "takes float16 or bfloat16"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises(UserError, match=message):
        ops.gram(*arguments, **keywords)
