"""The PyTorch paths of `ops.gram`, and its checks of its arguments."""

import sys

import pytest
import torch
from gemm_cases import assert_is_gram, randn_with_outliers
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain import UserError, ops
from sparsetrain.formats import TwELL
from sparsetrain.ops import symmetric_gemm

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


@pytest.fixture
def symmetry_passes(monkeypatch):
    """A list that grows with each pass that makes a GEMM's result symmetric."""
    passes = []
    gemm_and_pass = symmetric_gemm._gemm_and_pass

    def count_pass(*args):
        passes.append(True)
        return gemm_and_pass(*args)

    monkeypatch.setattr(symmetric_gemm, "_gemm_and_pass", count_pass)
    symmetric_gemm._case.cache_clear()
    yield passes
    symmetric_gemm._case.cache_clear()


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_stock_drops_its_pass_only_where_a_trial_allows(monkeypatch, symmetry_passes, is_symmetric):
    def gemm(x, out, add):
        product = (x[..., None] * x[..., None, :]).unbind(1)
        upper = sum(product if is_symmetric else reversed(product)).triu(1)
        return out.copy_(sum(product).tril() + upper + (out if add else 0))

    monkeypatch.setattr(symmetric_gemm, "_gemm", gemm)
    monkeypatch.setattr(symmetric_gemm, "_has_trials", lambda _: True)
    monkeypatch.setattr(symmetric_gemm, "_ALIGNMENT", 16)
    x = torch.randn(20, 30)
    random_state = torch.get_rng_state()
    first = ops.gram(x, path="stock")
    for _ in range(3):
        ops.gram(torch.zeros_like(x), path="stock")  # Zeros must not pass for proof.
    assert torch.equal(torch.get_rng_state(), random_state)
    symmetry_passes.clear()
    assert torch.equal(ops.gram(x, path="stock"), first)
    assert_is_gram(first, x, 2e-6)
    assert len(symmetry_passes) == (0 if is_symmetric else 1)

    symmetry_passes.clear()
    ops.gram(x, first, path="stock")
    ops.gram(x[:19], path="stock")
    ops.gram(torch.randn(601)[1:].view(20, 30), path="stock")
    assert len(symmetry_passes) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_auto_avoids_cublas_if_that_is_set_to_sum_in_fp16(monkeypatch, symmetry_passes, device):
    monkeypatch.setattr(sys.modules["sparsetrain.ops.gram"], "choose_path", lambda *_: "stock")
    x = torch.randn(20, 32, device=device).half()
    ops.gram(x)
    assert len(symmetry_passes) == 1
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        actual = ops.gram(x)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert_is_gram(actual, x, 2e-6)
    assert len(symmetry_passes) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16384, 256), (2048, 2048), (4096, 576), (8, 1000, 300)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stock_gives_the_same_bits_before_and_after_its_trial(shape, dtype):
    x = torch.randn(shape, device="cuda").to(dtype)
    first = ops.gram(x, path="stock")
    assert_is_gram(first, x, 5e-5)
    for _ in range(5):
        assert torch.equal(ops.gram(x, path="stock"), first)
        assert torch.equal(ops.gram(x, first.clone(), path="stock"), 2 * first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 2.0**-7])
def test_strassen_with_outliers_and_a_dead_neuron(dtype, scale):
    x = randn_with_outliers(1025, 301, dtype) * scale
    assert_is_gram(ops.gram(x, path="strassen"), x, 5e-4)


def test_strassen_with_tokens_that_hold_most_of_a_feature():
    x = torch.randn(2048, 512)
    x[torch.randint(64, (512,)) * 32, torch.arange(512)] *= 1000
    assert_is_gram(ops.gram(x.half(), path="strassen"), x.half(), 2e-4)


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("repeated", ["first tokens", "padding"])
def test_strassen_with_more_identical_tokens_than_it_excludes(monkeypatch, repeated, levels):
    monkeypatch.setattr(sys.modules["sparsetrain.ops.gram"], "gram_levels", lambda *_: levels)
    x = torch.randn(256, 64, 512)
    if repeated == "padding":
        x[:, 32:] = torch.randn(512)
    else:
        x[:, ::32] = torch.randn(512).index_fill(0, torch.arange(0, 512, 32), 1000)
    x = x.flatten(0, 1).half()
    assert_is_gram(ops.gram(x, path="strassen"), x, 3e-4)


def test_strassen_excludes_the_first_token_of_each_of_512_sequences():
    x = torch.randn(512, 128, 512)
    x[:, 0] = 100 * torch.randn(512)
    x = x.flatten(0, 1).half()
    assert_is_gram(ops.gram(x, path="strassen"), x, 5e-5)


@pytest.mark.parametrize("scale", [1e-24, 1e19])
def test_strassen_with_a_feature_whose_squares_fp32_cannot_hold(scale):
    x = torch.randn(1024, 512)
    x[:, 300] = x[:, 5] * scale
    x = x.bfloat16()
    actual, exact = ops.gram(x, path="strassen").double(), x.double().T @ x.double()
    actual[300, 300] = exact[300, 300]
    assert_is_gram(actual, x, 5e-4)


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
