import pytest
import torch
import torch.nn.functional as F
from pruned_cases import pruned

from sparsetrain import UserError
from sparsetrain.atlas.formats import BY_COLUMN, DENSE, RLC_CSC, THREE_LAYER, Use, fastest_form
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.ops import spmspv


@pytest.mark.parametrize("pack", [RlcCsc.from_dense, torch.clone])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0,)])
def test_it_is_linear_on_the_inputs_that_pass(shape, pack):
    weight, x, bias = pruned(7, 100, dtype=torch.float32), torch.randn(*shape, 100), torch.randn(7)
    torch.testing.assert_close(spmspv(x, pack(weight)), F.linear(x, weight))
    torch.testing.assert_close(
        spmspv(x, pack(weight), 0.5, bias), F.linear(x * (x.abs() > 0.5), weight, bias)
    )


def test_gradients_reach_the_inputs_that_pass():
    weight = pruned(7, 20, dtype=torch.float64)
    x, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 20), 7)
    )
    spmspv(x, RlcCsc.from_dense(weight), 0.5, bias).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0) * (x.abs() > 0.5))
    assert bias.grad.tolist() == [3] * 7


def test_it_compiles_whole_and_follows_autocast():
    packed, x = RlcCsc.from_dense(pruned(9, 20)), torch.randn(1, 20)
    compiled = torch.compile(
        lambda x: spmspv(x, packed, 0.5) + 1, fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(x.bfloat16()), spmspv(x.bfloat16(), packed, 0.5) + 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(spmspv(x, packed, 0.5), spmspv(x.bfloat16(), packed, 0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threshold": -1}, "from 0 on, not -1"),
        ({"threshold": float("nan")}, "not nan"),
        ({"threshold": torch.tensor(1.0)}, r"pass its item\(\)"),
        ({"x": torch.ones(5)}, "takes 4 inputs"),
        ({"x": torch.ones(4).half()}, "x is torch.float16"),
        ({"weight": ThreeLayer.from_dense(torch.ones(3, 4))}, "RlcCsc.from_dense"),
        ({"path": "spares"}, "Did you mean sparse"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(UserError, match=message):
        spmspv(**{"x": torch.ones(4), "weight": RlcCsc.from_dense(torch.ones(3, 4))} | change)


@pytest.mark.parametrize(
    ("weight_density", "input_density", "tokens", "form"),
    [
        (0.5, 0.5, 1, RLC_CSC),
        (0.3, 1.0, 1, RLC_CSC),
        (0.5, 1.0, 1, THREE_LAYER),
        (0.4, 0.4, 16, THREE_LAYER),
        (1.0, 0.5, 1, BY_COLUMN),
        (1.0, 0.5, 2, DENSE),
        (0.5, 0.5, 512, DENSE),
    ],
)
def test_the_atlas_chooses_a_form_by_sparsity_and_batch(
    weight_density, input_density, tokens, form
):
    use = Use(5120 * 13824, weight_density, input_density, tokens)
    assert fastest_form([DENSE, BY_COLUMN, THREE_LAYER, RLC_CSC], use) == form
