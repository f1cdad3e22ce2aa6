"""`ops.spmm` on its PyTorch reference path, and `PackedLinear` over it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from pruned_cases import assert_matches_linear, pruned_matrix
from torch._dynamo.testing import CompileCounterWithBackend

from sparsetrain import FallbackWarning, UserError
from sparsetrain.formats import ThreeLayer
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops import spmm


def packed_layer(pattern="half"):
    """Return a `PackedLinear` of 100 inputs and 70 outputs, with its dense weight and its bias."""
    weight = pruned_matrix(70, 100, pattern, torch.float32)
    bias = torch.randn(70)
    return PackedLinear(ThreeLayer.from_dense(weight), bias), weight, bias


@pytest.mark.parametrize("leading", [(), (1,), (0,), (2, 3), (2, 0)])
@pytest.mark.parametrize(("rows", "columns"), [(7, 100), (0, 5), (5, 0)])
def test_it_equals_linear(leading, rows, columns):
    weight = pruned_matrix(rows, columns, dtype=torch.float32)
    x = torch.randn(*leading, columns)
    bias = torch.randn(rows)
    assert_matches_linear(spmm(x, ThreeLayer.from_dense(weight), bias), x, weight, bias)


def test_x_and_the_bias_get_their_gradients():
    weight = ThreeLayer.from_dense(pruned_matrix(9, 12, dtype=torch.float64))
    x = torch.randn(2, 3, 12, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, bias: spmm(x, weight, bias), (x, bias))


def test_autocast_casts_to_the_weights_dtype():
    weight = pruned_matrix(9, 12)
    x = torch.randn(3, 12)
    with torch.autocast("cpu"):
        assert torch.equal(spmm(x, ThreeLayer.from_dense(weight)), F.linear(x, weight))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(2, 5)}, r"4 inputs.* shape \(2, 5\)"),
        ({"x": torch.ones(())}, "4 inputs"),
        ({"x": torch.ones(2, 4).half()}, "float32 on cpu.* x is torch.float16"),
        ({"x": torch.ones(2, 4, device="meta")}, "x is torch.float32 on meta"),
        ({"bias": torch.ones(4)}, "3 outputs.* bias"),
        ({"weight": torch.ones(3, 4)}, "ThreeLayer.from_dense"),
        ({"path": "expnad"}, "expnad.* expand"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    valid = {"x": torch.ones(2, 4), "weight": ThreeLayer.from_dense(torch.ones(3, 4))}
    with pytest.raises(UserError, match=message):
        spmm(**valid | changes)


@pytest.mark.gpu
def test_fp32_on_a_gpu_falls_back_with_a_warning():
    weight = pruned_matrix(70, 100, dtype=torch.float32, device="cuda")
    x = torch.randn(3, 100, device="cuda")
    with pytest.warns(FallbackWarning, match=r"spmm.*(float32|fp32)"):
        assert_matches_linear(spmm(x, ThreeLayer.from_dense(weight)), x, weight)


def test_layers_of_one_shape_share_a_compiled_graph():
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    x = torch.randn(3, 100)
    run = torch.compile(lambda module, x: module(x), backend=counter, fullgraph=True, dynamic=False)
    for pattern in ("half", "70% zeros", "empty", "full"):
        module, weight, bias = packed_layer(pattern=pattern)
        assert_matches_linear(run(module.to("cpu"), x), x, weight, bias)
    assert counter.frame_count == 1


def test_a_cast_reaches_all_three_layers_of_the_format():
    module, weight, bias = packed_layer()
    fp16_module = copy.deepcopy(module).half()
    assert torch.equal(fp16_module.packed.to_dense(), weight.half())
    assert torch.equal(fp16_module.bias, bias.half())
    assert torch.equal(module.packed.to_dense(), weight)


def test_its_state_dict_loads_into_a_linear():
    module, weight, bias = packed_layer()
    linear = torch.nn.Linear(100, 70)
    linear.load_state_dict(module.state_dict())
    assert torch.equal(linear.weight, weight)
    assert torch.equal(linear.bias, bias)
