"""With `per_layer`, each FFN has its own L1 coefficient."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from sparsetrain import UserError
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings
from sparsetrain.ops.ffn.dense import dense_ffn

VERSION_2 = Path(__file__).parents[1] / "stored/sparsity-controller-2/controller.pt"


class TwoTasks(nn.Module):
    """Two FFNs side by side. The second one's loss counts for much less than the first one's."""

    def __init__(self, widths=(64, 64)):
        super().__init__()
        self.ffns = nn.ModuleList(SparseFFN(16, width, bias=True) for width in widths)

    def forward(self, x):
        first, second = ((ffn(x) - x.flip(-1).sin()).square().mean() for ffn in self.ffns)
        return first + 0.03 * second


def train(model, controller, steps):
    """Return the statistics of each step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    history = []
    for _ in range(steps):
        controller.attach(model(torch.randn(128, 16))).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(controller.step(optimizer))
    return history


def make_controller(model, **settings):
    defaults = {"target": 10, "per_layer": True, "path": "dense"}
    return SparsityController(model, SparsitySettings(**defaults | settings))


def test_each_layer_reaches_the_target():
    model = TwoTasks()
    history = train(model, make_controller(model), 1500)
    nonzeros = torch.stack([statistics.nonzeros for statistics in history[-100:]]).mean(0)
    assert nonzeros.tolist() == pytest.approx([10, 10], rel=0.2)
    first, second = history[-1].coefficient
    assert first > 10 * second


@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_each_layers_gradient_has_its_own_coefficient(path):
    model = TwoTasks()
    reference = copy.deepcopy(model)
    coefficients = torch.tensor([0.5, 0.02])
    controller = make_controller(model, path=path)
    controller.load_state_dict(controller.state_dict() | {"coefficient": coefficients})
    x = torch.randn(8, 16)
    controller.attach(model(x)).backward()

    def l1_of(ffn):
        weights = (ffn.gate_proj.weight, ffn.up_proj.weight, ffn.down_proj.weight)
        return dense_ffn(x, *weights, gate_bias=ffn.gate_proj.bias, up_bias=ffn.up_proj.bias).l1

    l1 = torch.stack([l1_of(ffn) for ffn in reference.ffns])
    (reference(x) + (coefficients * l1).mean()).backward()
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)
    statistics = controller.step()
    torch.testing.assert_close(statistics.l1, l1)
    assert torch.equal(statistics.coefficient, coefficients)


def test_a_frozen_layers_coefficient_stays():
    model = TwoTasks()
    model.ffns[1].requires_grad_(False)
    first, *_, last = train(model, make_controller(model), 5)
    assert last.coefficient[0] > first.coefficient[0]
    assert last.coefficient[1] == first.coefficient[1]


def test_a_fixed_coefficient_is_shared():
    model = TwoTasks()
    (statistics,) = train(model, make_controller(model, coefficient=0.25), 1)
    assert statistics.coefficient.tolist() == 0.25


def test_every_layer_must_be_wider_than_the_target():
    with pytest.raises(UserError, match=r"sparsity\.target.* 8 "):
        make_controller(TwoTasks(widths=(64, 8)))


def test_a_stored_state_loads_under_either_setting():
    state = torch.load(VERSION_2, weights_only=True)
    model = TwoTasks()

    def coefficient_after_loading(state, **settings):
        controller = make_controller(model, **settings)
        controller.load_state_dict(state)
        return train(model, controller, 1)[0].coefficient.tolist(), controller.state_dict()

    assert coefficient_after_loading(state)[0] == pytest.approx([4e-3, 1e-3])
    shared, shared_state = coefficient_after_loading(state, per_layer=False)
    assert shared == pytest.approx(2e-3)
    expanded, _ = coefficient_after_loading(shared_state)
    assert expanded == [shared_state["coefficient"].item()] * 2
