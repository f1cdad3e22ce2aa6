"""The gradual change from SiLU to ReLU."""

import pytest
import torch
import torch.nn.functional as F

from sparsetrain import UserError
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings


def by_hand(block, x, share):
    gate = block.gate_proj(x)
    return block.down_proj((share * F.silu(gate) + (1 - share) * gate.relu()) * block.up_proj(x))


def from_silu(on_change=None):
    block = SparseFFN(8, 32)
    block.start_from_silu(on_change)
    return block


@pytest.mark.parametrize("path", ["auto", "sparse"])
def test_the_activation_moves_in_equal_steps_and_the_penalty_waits(path):
    told, x = [], torch.randn(16, 8)
    block = from_silu(told.append)
    assert torch.equal(block(x), block.down_proj(F.silu(block.gate_proj(x)) * block.up_proj(x)))
    controller = SparsityController(
        block, SparsitySettings(relu_steps=4, coefficient=0.1, path=path)
    )
    for share in (1, 0.75, 0.5, 0.25, 0, 0):
        y = block(x)
        torch.testing.assert_close(y, by_hand(block, x, share))
        controller.attach(y.sum()).backward()
        statistics = controller.step()
        assert statistics.silu_share == share
        assert (statistics.coefficient > 0) == (share == 0)
        assert statistics.paths == ["sparse" if path == "sparse" and not share else "dense"]
        assert statistics.nonzeros == (block.gate_proj(x) > 0).sum() / 16
    assert told == [1, 0.75, 0.5, 0.25, 0]


def test_a_saved_controller_restores_the_activation():
    block, settings = from_silu(), SparsitySettings(relu_steps=4, target=4)
    controller = SparsityController(block, settings)
    controller.attach(block(torch.randn(4, 8)).sum())
    controller.step()
    other = from_silu()
    SparsityController(other, settings).load_state_dict(controller.state_dict())
    assert other.silu_share == 0.75


def test_the_swap_must_be_asked_for():
    block = from_silu()
    with pytest.raises(UserError, match="Set relu_steps"):
        SparsityController(block, SparsitySettings(target=4))
    with pytest.raises(UserError, match="no zeros to skip"):
        block.path = "sparse"
    assert block.silu_share == 1
    SparsityController(block, SparsitySettings(target=4, relu_steps=0))
    assert block.silu_share == 0


def test_the_change_compiles_one_graph_and_relu_another():
    block, graphs, x = from_silu(), [], torch.randn(16, 8)
    controller = SparsityController(block, SparsitySettings(relu_steps=5, target=4, path="dense"))
    torch._dynamo.reset()
    compiled = torch.compile(
        block, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for _ in range(7):
        y = compiled(x)
        torch.testing.assert_close(y, by_hand(block, x, block.silu_share))
        controller.attach(y.sum()).backward()
        controller.step()
    assert len(graphs) == 2
