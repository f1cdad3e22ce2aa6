"""`ops.spmspv` on its PyTorch reference path."""

import pytest
import torch
import torch.nn.functional as F
from pruned_cases import pruned_matrix

from sparsetrain import UserError
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.ops import spmspv


@pytest.mark.parametrize("pack", [RlcCsc.from_dense, torch.clone])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0,)])
def test_it_equals_linear_on_the_inputs_that_pass(shape, pack):
    weight = pruned_matrix(7, 100, dtype=torch.float32)
    x = torch.randn(*shape, 100)
    bias = torch.randn(7)
    torch.testing.assert_close(spmspv(x, pack(weight)), F.linear(x, weight))
    torch.testing.assert_close(
        spmspv(x, pack(weight), 0.5, bias), F.linear(x * (x.abs() > 0.5), weight, bias)
    )


def test_gradients_reach_the_inputs_that_pass():
    weight = pruned_matrix(7, 20, dtype=torch.float64)
    x = torch.randn(3, 20, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(7, dtype=torch.float64, requires_grad=True)
    spmspv(x, RlcCsc.from_dense(weight), 0.5, bias).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0) * (x.abs() > 0.5))
    assert bias.grad.tolist() == [3] * 7


def test_inductor_takes_a_call_that_counts_nothing():
    packed = RlcCsc.from_dense(pruned_matrix(9, 20))
    x = torch.randn(1, 20).bfloat16()
    compiled = torch.compile(lambda x: spmspv(x, packed, 0.5), fullgraph=True)
    assert torch.equal(compiled(x), spmspv(x, packed, 0.5))


def test_it_compiles_without_a_graph_break_and_follows_autocast():
    packed = RlcCsc.from_dense(pruned_matrix(9, 20))
    x = torch.randn(1, 20)
    compiled = torch.compile(
        lambda x: spmspv(x, packed, 0.5) + 1, fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(x.bfloat16()), spmspv(x.bfloat16(), packed, 0.5) + 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(spmspv(x, packed, 0.5), spmspv(x.bfloat16(), packed, 0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threshold": -1}, "threshold.* not -1"),
        ({"threshold": float("nan")}, "not nan"),
        ({"threshold": torch.tensor(1.0)}, r"pass its item\(\)"),
        ({"x": torch.ones(5)}, "4 inputs"),
        ({"x": torch.ones(4).half()}, "x is torch.float16"),
        ({"weight": ThreeLayer.from_dense(torch.ones(3, 4))}, "RlcCsc.from_dense"),
        ({"path": "spares"}, "spares.* sparse"),
    ],
)
def test_bad_arguments_are_named(change, message):
    valid = {"x": torch.ones(4), "weight": RlcCsc.from_dense(torch.ones(3, 4))}
    with pytest.raises(UserError, match=message):
        spmspv(**valid | change)
