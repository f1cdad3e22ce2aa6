import copy

import pytest
import torch
import torch.nn.functional as F
from pruned_cases import assert_product, pruned
from torch._dynamo.testing import CompileCounterWithBackend

from sparsetrain import FallbackWarning, UserError
from sparsetrain.formats import ThreeLayer
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops import spmm


def layer(rows=70, columns=100, pattern="half"):
    weight, bias = pruned(rows, columns, pattern, torch.float32), torch.randn(rows)
    return PackedLinear(ThreeLayer.from_dense(weight), bias), weight, bias


@pytest.mark.parametrize("leading", [(), (1,), (0,), (2, 3), (2, 0)])
@pytest.mark.parametrize(("rows", "columns"), [(7, 100), (0, 5), (5, 0)])
def test_it_equals_linear(leading, rows, columns):
    weight, x, bias = (
        pruned(rows, columns, dtype=torch.float32),
        torch.randn(*leading, columns),
        torch.randn(rows),
    )
    assert_product(spmm(x, ThreeLayer.from_dense(weight), bias), x, weight, bias)


def test_x_and_the_bias_get_their_gradients():
    weight = pruned(9, 12, dtype=torch.float64)
    x, bias = (
        torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((2, 3, 12), (9,))
    )
    assert torch.autograd.gradcheck(
        lambda x, bias: spmm(x, ThreeLayer.from_dense(weight), bias), (x, bias)
    )


def test_autocast_follows_the_weight():
    weight, x = pruned(9, 12), torch.randn(3, 12)
    with torch.autocast("cpu"):
        assert torch.equal(spmm(x, ThreeLayer.from_dense(weight)), F.linear(x, weight))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(2, 5)}, r"takes 4 inputs, but x has shape \(2, 5\)"),
        ({"x": torch.ones(())}, "takes 4 inputs"),
        ({"x": torch.ones(2, 4).half()}, "float32 on cpu, but x is torch.float16"),
        ({"x": torch.ones(2, 4, device="meta")}, "x is torch.float32 on meta"),
        ({"bias": torch.ones(4)}, "gives 3 outputs"),
        ({"weight": torch.ones(3, 4)}, "ThreeLayer.from_dense"),
        ({"path": "expnad"}, "Did you mean expand"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        spmm(**{"x": torch.ones(2, 4), "weight": ThreeLayer.from_dense(torch.ones(3, 4))} | changes)


@pytest.mark.gpu
def test_fp32_on_a_gpu_falls_back_aloud():
    weight, x = (
        pruned(70, 100, dtype=torch.float32, device="cuda"),
        torch.randn(3, 100, device="cuda"),
    )
    with pytest.warns(FallbackWarning, match="bfloat16 or float16"):
        assert_product(spmm(x, ThreeLayer.from_dense(weight)), x, weight)


def test_layers_of_one_shape_share_a_compiled_graph():
    torch._dynamo.reset()
    counter, x = CompileCounterWithBackend("inductor"), torch.randn(3, 100)
    run = torch.compile(lambda module, x: module(x), backend=counter, fullgraph=True, dynamic=False)
    for pattern in ("half", "70% zeros", "empty", "full"):
        module, weight, bias = layer(pattern=pattern)
        assert_product(run(module.to("cpu"), x), x, weight, bias)
    assert counter.frame_count == 1


def test_a_layer_changes_its_type_in_every_layer_of_the_format():
    module, weight, bias = layer()
    narrow = copy.deepcopy(module).half()
    assert torch.equal(narrow.packed.to_dense(), weight.half())
    assert torch.equal(narrow.bias, bias.half())
    assert torch.equal(module.packed.to_dense(), weight)


def test_a_layers_state_is_a_linears():
    (module, weight, bias), linear = layer(), torch.nn.Linear(100, 70)
    linear.load_state_dict(module.state_dict())
    assert torch.equal(linear.weight, weight)
    assert torch.equal(linear.bias, bias)
