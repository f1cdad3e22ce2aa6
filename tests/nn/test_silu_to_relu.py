"""Tests of the gradual change from SiLU to ReLU."""

import pytest
import torch
import torch.nn.functional as F

from sparsetrain import UserError
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings


def reference_output(ffn, x, share):
    """Return the FFN's output with an activation of which `share` is SiLU."""
    gate = ffn.gate_proj(x)
    activation = share * F.silu(gate) + (1 - share) * gate.relu()
    return ffn.down_proj(activation * ffn.up_proj(x))


def silu_ffn(on_change=None):
    ffn = SparseFFN(8, 32)
    ffn.start_from_silu(on_change)
    return ffn


@pytest.mark.parametrize("path", ["auto", "sparse"])
def test_the_activation_moves_in_equal_steps_and_the_penalty_waits(path):
    reported_shares = []
    x = torch.randn(16, 8)
    ffn = silu_ffn(reported_shares.append)
    assert torch.equal(ffn(x), ffn.down_proj(F.silu(ffn.gate_proj(x)) * ffn.up_proj(x)))
    controller = SparsityController(ffn, SparsitySettings(relu_steps=4, coefficient=0.1, path=path))
    for share in (1, 0.75, 0.5, 0.25, 0, 0):
        y = ffn(x)
        torch.testing.assert_close(y, reference_output(ffn, x, share))
        controller.attach(y.sum()).backward()
        statistics = controller.step()
        assert statistics.silu_share == share
        assert (statistics.coefficient > 0) == (share == 0)
        assert statistics.paths == ["sparse" if path == "sparse" and not share else "dense"]
        assert statistics.nonzeros == (ffn.gate_proj(x) > 0).sum() / 16
    assert reported_shares == [1, 0.75, 0.5, 0.25, 0]


def test_a_saved_controller_restores_the_activation():
    ffn = silu_ffn()
    settings = SparsitySettings(relu_steps=4, target=4)
    controller = SparsityController(ffn, settings)
    controller.attach(ffn(torch.randn(4, 8)).sum())
    controller.step()
    other = silu_ffn()
    SparsityController(other, settings).load_state_dict(controller.state_dict())
    assert other.silu_share == 0.75


def test_the_change_needs_relu_steps_and_the_dense_path():
    ffn = silu_ffn()
    with pytest.raises(UserError, match="relu_steps"):
        SparsityController(ffn, SparsitySettings(target=4))
    with pytest.raises(UserError, match=r"zeros.*SiLU"):
        ffn.path = "sparse"
    assert ffn.silu_share == 1
    SparsityController(ffn, SparsitySettings(target=4, relu_steps=0))
    assert ffn.silu_share == 0


def test_there_is_no_change_to_squared_relu():
    ffn = SparseFFN(8, 32, activation="relu2")
    with pytest.raises(UserError, match=r"SiLU.*relu2"):
        ffn.start_from_silu()
    assert (ffn.silu_share, ffn.path) == (0, "sparse")
    with pytest.raises(UserError, match=r"'relu2'.*'silu'"):
        SparseFFN(8, 32, activation="silu")


def test_the_change_compiles_one_graph_and_relu_another():
    ffn = silu_ffn()
    graphs = []
    x = torch.randn(16, 8)
    controller = SparsityController(ffn, SparsitySettings(relu_steps=5, target=4, path="dense"))

    def recording_backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(ffn, backend=recording_backend, fullgraph=True)
    for _ in range(7):
        y = compiled(x)
        torch.testing.assert_close(y, reference_output(ffn, x, ffn.silu_share))
        controller.attach(y.sum()).backward()
        controller.step()
    assert len(graphs) == 2
