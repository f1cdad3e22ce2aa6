"""Tests of the L1 gradient and the statistics under checkpointing, compilation and scaling."""

import copy

import pytest
import torch
from ffn_cases import reference_ffn
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings

COEFFICIENT = 0.3


class FfnStack(nn.Module):
    """A gated and a non-gated residual FFN, and a loss. `reentrant=None` is no checkpointing."""

    def __init__(self, reentrant=None, neurons=200):
        super().__init__()
        self.ffns = nn.ModuleList(
            [SparseFFN(72, neurons), SparseFFN(72, neurons, gated=False, bias=True)]
        )
        self.reentrant = reentrant

    def forward(self, x):
        for ffn in self.ffns:
            if self.reentrant is None:
                x = x + ffn(x)
            else:
                x = x + checkpoint(ffn, x, use_reentrant=self.reentrant)
        return x.float().square().mean()


def reference_step(model, x):
    """Return the reference's gradients of loss + coefficient × l1, its l1 and its non-zeros."""
    model = copy.deepcopy(model)
    l1_terms = []
    nonzeros = []
    for ffn in model.ffns:
        gate = None if ffn.gate_proj is None else ffn.gate_proj.weight
        up = ffn.up_proj
        down = ffn.down_proj
        y, l1, firing = reference_ffn(x, gate, up.weight, down.weight, None, up.bias, down.bias)
        x = x + y
        l1_terms.append(l1)
        nonzeros.append(firing.sum() / len(x))
    l1 = torch.stack(l1_terms).mean()
    gradients = torch.autograd.grad(x.square().mean() + COEFFICIENT * l1, list(model.parameters()))
    return gradients, l1.float(), torch.stack(nonzeros)


def assert_step_matches_reference(
    model,
    path,
    run=None,
    micro_batches=1,
    loss_scale=1.0,
    device="cpu",
    autocast=None,
    tolerance=1e-5,
):
    """Check a step of `model`, or of its compiled form `run`, against the reference."""
    run = model if run is None else run
    model.to(device)
    x = torch.randn(48, 72, device=device, requires_grad=True)
    gradients, l1, nonzeros = reference_step(model, x)
    controller = SparsityController(model, SparsitySettings(coefficient=COEFFICIENT, path=path))
    for micro_batch in x.chunk(micro_batches):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = run(micro_batch)
        (controller.attach(loss) * loss_scale / micro_batches).backward()
    statistics = controller.step()
    results = [parameter.grad / loss_scale for parameter in model.parameters()]
    results += [statistics.l1, statistics.nonzeros]
    for actual, expected in zip(results, [*gradients, l1, nonzeros], strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("path", ["sparse", "dense"])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_activation_checkpointing(path, reentrant, compiled):
    model = FfnStack(reentrant)
    if compiled:
        for ffn in model.ffns:
            ffn.compile(fullgraph=True, backend="aot_eager")
    assert_step_matches_reference(model, path)


@pytest.mark.parametrize("path", ["sparse", "dense"])
def test_accumulation_and_loss_scaling(path):
    assert_step_matches_reference(FfnStack(), path, micro_batches=4, loss_scale=1024.0)


@pytest.mark.parametrize("path", ["sparse", "dense"])
@pytest.mark.parametrize("reentrant", [None, False])
def test_whole_model_through_inductor(path, reentrant):
    model = FfnStack(reentrant)
    assert_step_matches_reference(
        model, path, torch.compile(model, fullgraph=True), micro_batches=2
    )


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_through_the_kernels(kernel_device, reentrant, compiled):
    # Even of 80 neurons, more fire than are saved for backward, so some are recomputed.
    model = FfnStack(reentrant, neurons=80 if kernel_device == "cpu" else 200)
    if compiled:
        for ffn in model.ffns:
            ffn.compile(fullgraph=True)
    assert_step_matches_reference(
        model,
        "sparse",
        micro_batches=2,
        loss_scale=64.0,
        device=kernel_device,
        autocast=torch.float16,
        tolerance=0.03,
    )


def test_no_penalty_lingers_into_a_later_backward():
    model = FfnStack()
    x = torch.randn(8, 72)
    before = torch.autograd.grad(model(x), list(model.parameters()))
    SparsityController(model, SparsitySettings(coefficient=1.0, path="sparse")).attach(
        model(x)
    ).backward()
    torch.testing.assert_close(
        torch.autograd.grad(model(x), list(model.parameters())), before, rtol=0, atol=0
    )


def test_the_output_can_be_changed_in_place():
    ffn = SparseFFN(8, 16)
    x = torch.randn(2, 3, 8, requires_grad=True)
    expected = torch.autograd.grad((ffn(x) * 2).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(ffn(x).mul_(2).sum(), x), expected)


def test_a_switch_compiles_one_more_graph_for_all_ffns():
    graphs = []
    ffns = [SparseFFN(8, 16, path="dense") for _ in range(4)]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for ffn in ffns:
        ffn.compile(fullgraph=True, backend=backend)
    for moved in [None, *ffns]:
        if moved is not None:
            moved.path = "sparse"
        for ffn in ffns:
            ffn(torch.randn(3, 8)).sum().backward()
    assert len(graphs) == 2
