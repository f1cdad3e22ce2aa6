"""The contract of `sparse_ffn`, on its PyTorch reference, and of `dense_ffn`."""

import pytest
import torch
from ffn_cases import (
    PATTERNS,
    assert_matches_reference,
    assert_squares_without_overflow,
    make_case,
    reference_ffn,
)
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
    assert_matches_reference(ffn, make_case(70, 24, 200, pattern, dtype, gated=gated))


@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gated", [True, False])
def test_squared_relu_is_exact_at_any_density(gated, dtype, ffn):
    for pattern in PATTERNS:
        case = make_case(
            70, 24, 200, pattern, dtype, gated=gated, bias=True, masked=True, squared=True
        )
        assert_matches_reference(ffn, case)


@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
def test_a_square_beyond_fp16_does_not_overflow_if_the_hidden_value_fits(ffn):
    assert_squares_without_overflow(ffn)


@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
def test_a_neuron_whose_square_underflows_still_fires_and_learns(ffn):
    x = torch.ones(1, 1, dtype=torch.float16)
    up = torch.full_like(x, 2.0**-14, requires_grad=True)
    y, _, firing = ffn(x, None, up, x, activation="relu2")
    y.backward()
    assert (y.item(), firing.item(), up.grad.item()) == (0, 1, 2.0**-13)


@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 40), st.integers(1, 300)),
    pattern=st.sampled_from(PATTERNS),
    gated=st.booleans(),
    bias=st.booleans(),
    masked=st.booleans(),
    ffn=st.sampled_from([sparse_ffn, dense_ffn]),
)
def test_any_shape_with_biases_and_mask(shape, pattern, gated, bias, masked, ffn):
    case = make_case(*shape, pattern, torch.float32, gated=gated, bias=bias, masked=masked)
    assert_matches_reference(ffn, case)


@pytest.mark.parametrize("activation", ["relu", "relu2"])
def test_gradcheck(activation):
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(5, 3), (7, 3), (7, 3), (3, 7)]
    ]
    assert torch.autograd.gradcheck(
        lambda *tensors: sparse_ffn(*tensors, activation=activation)[:2], inputs
    )


@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 4)])
def test_leading_dimensions(leading, ffn):
    case = make_case(1, 8, 20, "half", torch.float32)
    case["x"] = torch.randn(*leading, 8, requires_grad=True)
    actual = ffn(**case)
    expected_y, expected_l1, _ = reference_ffn(**case)
    torch.testing.assert_close(actual.y, expected_y)
    torch.testing.assert_close(actual.l1, expected_l1.float())
    leaves = [case["x"], case["down"]]
    torch.testing.assert_close(
        torch.autograd.grad(actual.y.sum(), leaves), torch.autograd.grad(expected_y.sum(), leaves)
    )


def test_strided_gradient_from_a_later_cat():
    case = make_case(9, 8, 20, "half", torch.float32)
    weights = torch.randn(9, 16)

    def gradients(ffn):
        loss = (torch.cat([ffn(**case)[0], case["x"]], 1) * weights).sum()
        return torch.autograd.grad(loss, [case["x"], case["gate"]])

    torch.testing.assert_close(gradients(sparse_ffn), gradients(reference_ffn))


def saved_bytes(ffn, case):
    """Return the size of what a call saves for backward, apart from its own arguments."""
    argument_addresses = {tensor.data_ptr() for tensor in case.values() if tensor is not None}
    saved = []

    def record(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        ffn(**case)
    return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in argument_addresses)


def test_training_saves_little_and_inference_nothing():
    case = make_case(64, 16, 2048, "sparse", torch.float32)
    assert 0 < saved_bytes(sparse_ffn, case) < saved_bytes(dense_ffn, case) / 10
    with torch.no_grad():
        assert saved_bytes(sparse_ffn, case) == 0


def test_compiles_without_graph_breaks_for_any_token_count():
    compiled = torch.compile(sparse_ffn, fullgraph=True, backend="aot_eager")
    for tokens in (9, 140, 33):
        case = make_case(tokens, 8, 40, "half", torch.float32, bias=True, masked=True)
        assert_matches_reference(compiled, case)
    assert_matches_reference(compiled, case | {"activation": "relu2"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": torch.zeros(20, 8)}, r"down .*\(20, 8\).*\(8, 20\)"),
        ({"x": torch.zeros(4, 9)}, r"x .*\(4, 9\).*8 features"),
        ({"x": torch.zeros(4, 8, dtype=torch.int64)}, "torch.int64"),
        ({"gate": torch.zeros(20, 8, dtype=torch.bfloat16)}, "gate .*torch.bfloat16"),
        ({"up": torch.zeros(20, 8, device="meta")}, "up .*meta"),
        ({"up": None}, r"up .*\[neurons, hidden\]"),
        ({"gate": None, "gate_bias": torch.zeros(20)}, "gate_bias .*up_bias"),
        ({"activation": "silu"}, "'relu2'.*'silu'"),
        ({"activation": torch.relu}, "activation .*'relu2'"),
        ({"mask": torch.ones(5)}, r"mask .*\(4,\).*\(5,\)"),
    ],
)
@pytest.mark.parametrize("ffn", [sparse_ffn, dense_ffn])
def test_bad_arguments(change, message, ffn):
    with pytest.raises(UserError, match=message):
        ffn(**make_case(4, 8, 20, "half", torch.float32) | change)
