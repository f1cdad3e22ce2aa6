"""The L1 gradient and the statistics, however the blocks are run."""

import copy

import pytest
import torch
from ffn_cases import textbook
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings

COEFFICIENT = 0.3


class Stack(nn.Module):
    def __init__(self, reentrant=None, neurons=200):
        super().__init__()
        self.blocks = nn.ModuleList(
            [SparseFFN(72, neurons), SparseFFN(72, neurons, gated=False, bias=True)]
        )
        self.reentrant = reentrant

    def forward(self, x):
        for block in self.blocks:
            x = x + (
                block(x)
                if self.reentrant is None
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return x.float().square().mean()


def expected_for(model, x):
    """The gradients of task + coefficient × mean l1, the mean l1 and the non-zeros, by the book."""
    model, terms, nonzeros = copy.deepcopy(model), [], []
    for block in model.blocks:
        gate = None if block.gate_proj is None else block.gate_proj.weight
        up, down = block.up_proj, block.down_proj
        y, l1, firing = textbook(x, gate, up.weight, down.weight, None, up.bias, down.bias)
        x = x + y
        terms.append(l1)
        nonzeros.append(firing.sum() / len(x))
    l1 = torch.stack(terms).mean()
    gradients = torch.autograd.grad(x.square().mean() + COEFFICIENT * l1, list(model.parameters()))
    return gradients, l1.float(), torch.stack(nonzeros)


def check(model, path, run=None, parts=1, scale=1.0, device="cpu", autocast=None, tolerance=1e-5):
    model.to(device)
    x = torch.randn(48, 72, device=device, requires_grad=True)
    gradients, l1, nonzeros = expected_for(model, x)
    controller = SparsityController(model, SparsitySettings(coefficient=COEFFICIENT, path=path))
    for part in x.chunk(parts):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = (model if run is None else run)(part)
        (controller.attach(loss) * scale / parts).backward()
    statistics = controller.step()
    got = [parameter.grad / scale for parameter in model.parameters()] + [
        statistics.l1,
        statistics.nonzeros,
    ]
    for ours, expected in zip(got, [*gradients, l1, nonzeros], strict=True):
        assert (ours - expected).norm() <= tolerance * expected.norm()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("path", ["sparse", "dense"])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_activation_checkpointing(path, reentrant, compiled):
    model = Stack(reentrant)
    for block in model.blocks if compiled else ():
        block.compile(fullgraph=True, backend="aot_eager")
    check(model, path)


@pytest.mark.parametrize("path", ["sparse", "dense"])
def test_accumulation_and_loss_scaling(path):
    check(Stack(), path, parts=4, scale=1024.0)


@pytest.mark.parametrize("path", ["sparse", "dense"])
@pytest.mark.parametrize("reentrant", [None, False])
def test_whole_model_through_inductor(path, reentrant):
    model = Stack(reentrant)
    check(model, path, torch.compile(model, fullgraph=True), parts=2)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_through_the_kernels(kernel_device, reentrant, compiled):
    model = Stack(
        reentrant, 80 if kernel_device == "cpu" else 200
    )  # more still fire than are kept for backward
    for block in model.blocks if compiled else ():
        block.compile(fullgraph=True)
    check(
        model,
        "sparse",
        parts=2,
        scale=64.0,
        device=kernel_device,
        autocast=torch.float16,
        tolerance=0.03,
    )


def test_no_penalty_lingers_into_a_later_backward():
    model, x = Stack(), torch.randn(8, 72)
    before = torch.autograd.grad(model(x), list(model.parameters()))
    SparsityController(model, SparsitySettings(coefficient=1.0, path="sparse")).attach(
        model(x)
    ).backward()
    torch.testing.assert_close(
        torch.autograd.grad(model(x), list(model.parameters())), before, rtol=0, atol=0
    )


def test_the_output_can_be_changed_in_place():
    block, x = SparseFFN(8, 16), torch.randn(2, 3, 8, requires_grad=True)
    expected = torch.autograd.grad((block(x) * 2).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(block(x).mul_(2).sum(), x), expected)


def test_a_switch_compiles_one_more_graph_for_all_blocks():
    graphs = []
    blocks = [SparseFFN(8, 16, path="dense") for _ in range(4)]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in blocks:
        block.compile(fullgraph=True, backend=backend)
    for moved in [None, *blocks]:
        if moved is not None:
            moved.path = "sparse"
        for block in blocks:
            block(torch.randn(3, 8)).sum().backward()
    assert len(graphs) == 2
