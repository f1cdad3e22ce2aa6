"""A dense core and the penalty on outputs change the L1 term, and never an FFN's output."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparsetrain import UserError
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings
from sparsetrain.ops import cast_cache

COEFFICIENT = 0.3


def control(ffn, **settings):
    return SparsityController(ffn, SparsitySettings(**{"coefficient": COEFFICIENT} | settings))


def by_definition(ffn, x, core, penalty):
    """Return the output, the L1 term and the firing mask, in plain PyTorch."""
    fired = (ffn.gate_proj or ffn.up_proj)(x).relu()
    hidden = fired.square() if ffn.activation == "relu2" else fired
    if ffn.gate_proj is not None:
        hidden = hidden * ffn.up_proj(x)
    sizes = hidden.abs() * (ffn.down_proj.weight.norm(dim=0) if penalty == "output" else 1)
    return ffn.down_proj(hidden), sizes[..., core:].sum(-1).mean(), fired > 0


def assert_same_gradients(ffn, reference, tolerance):
    for ours, expected in zip(ffn.parameters(), reference.parameters(), strict=True):
        assert (ours.grad - expected.grad).norm() <= tolerance * expected.grad.norm()


@pytest.mark.parametrize("path", ["dense", "sparse"])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", ["relu", "relu2"])
@pytest.mark.parametrize(("core", "penalty"), [(5, "hidden"), (0, "output"), (5, "output")])
def test_output_gradients_and_statistics_follow_the_definition(
    path, gated, activation, core, penalty
):
    ffn = SparseFFN(8, 24, gated=gated, bias=True, activation=activation, dtype=torch.float64)
    reference = copy.deepcopy(ffn)
    controller = control(ffn, path=path, dense_neurons=core, penalty=penalty)
    x = torch.randn(3, 7, 8, dtype=torch.float64)

    y = ffn(x)
    controller.attach(y.square().mean()).backward()
    statistics = controller.step()
    expected_y, l1, fired = by_definition(reference, x, core, penalty)
    (expected_y.square().mean() + COEFFICIENT * l1).backward()

    torch.testing.assert_close(y, expected_y)
    assert_same_gradients(ffn, reference, 1e-6)
    assert statistics.l1.item() == pytest.approx(l1.item())
    assert ffn.firing.tolist() == fired.sum((0, 1)).tolist()
    assert statistics.nonzeros.item() == pytest.approx(fired[..., core:].sum().item() / 21)


def test_the_penalty_on_outputs_cannot_be_evaded_by_rescaling():
    ffn = SparseFFN(8, 24)
    control(ffn, penalty="output")
    x = torch.randn(16, 8)
    ffn(x)
    before = ffn.l1.item()
    with torch.no_grad():
        ffn.up_proj.weight /= 10
        ffn.down_proj.weight *= 10
    ffn(x)
    assert ffn.l1.item() == pytest.approx(before, rel=1e-5)


def test_a_down_projection_that_starts_at_zero_still_learns():
    ffn = SparseFFN(8, 24)
    nn.init.zeros_(ffn.down_proj.weight)
    reference = copy.deepcopy(ffn)
    controller = control(ffn, penalty="output", coefficient=0.0)
    x = torch.randn(16, 8)
    controller.attach(F.mse_loss(ffn(x), x)).backward()
    F.mse_loss(reference(x), x).backward()
    torch.testing.assert_close(ffn.down_proj.weight.grad, reference.down_proj.weight.grad)


def test_a_non_gated_ffn_keeps_its_output_while_it_changes_from_silu():
    ffn = SparseFFN(8, 24, gated=False)
    ffn.start_from_silu()
    control(ffn, penalty="output", dense_neurons=4, relu_steps=10)
    x = torch.randn(16, 8)
    torch.testing.assert_close(ffn(x), ffn.down_proj(F.silu(ffn.up_proj(x))))


def test_the_cast_cache_does_not_take_the_core_for_the_whole_matrix():
    ffn = SparseFFN(8, 24)
    reference = copy.deepcopy(ffn)
    controller = control(ffn, dense_neurons=5)
    cast_cache.start_caching(ffn.parameters())
    try:
        for x in torch.randn(2, 16, 8):
            controller.attach(ffn(x).square().mean()).backward()
            y, l1, _ = by_definition(reference, x, 5, "hidden")
            (y.square().mean() + COEFFICIENT * l1).backward()
    finally:
        cast_cache.stop_caching()
    assert_same_gradients(ffn, reference, 1e-5)


@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_it_compiles_as_one_graph(path):
    ffn = SparseFFN(8, 24)
    reference = copy.deepcopy(ffn)
    controller = control(ffn, path=path, dense_neurons=5, penalty="output")
    x = torch.randn(16, 8)
    y = torch.compile(ffn, fullgraph=True, backend="aot_eager")(x)
    controller.attach(y.square().mean()).backward()
    y, l1, _ = by_definition(reference, x, 5, "output")
    (y.square().mean() + COEFFICIENT * l1).backward()
    assert_same_gradients(ffn, reference, 1e-5)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
def test_the_kernels_run_the_neurons_outside_the_core():
    ffn = SparseFFN(256, 1024, bias=True, device="cuda")
    nn.init.constant_(ffn.gate_proj.bias[128:], -1.0)
    reference = copy.deepcopy(ffn)
    controller = control(ffn, path="sparse", dense_neurons=128, penalty="output", coefficient=1e-3)
    x = torch.randn(1024, 256, device="cuda")
    with torch.profiler.profile(record_shapes=True) as profile:
        with torch.autocast("cuda", torch.bfloat16):
            y = ffn(x)
        controller.attach(y.float().square().mean()).backward()
    with torch.autocast("cuda", torch.bfloat16):
        y, l1, _ = by_definition(reference, x, 128, "output")
    (y.float().square().mean() + 1e-3 * l1).backward()

    assert_same_gradients(ffn, reference, 2e-2)
    gemms = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    sizes = {size for event in gemms for shape in event.input_shapes for size in shape}
    assert 128 in sizes
    assert 1024 - 128 not in sizes


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_compiled_code_counts_the_firing_of_a_large_batch(path):
    # Only at such a size does the compiler fuse the sums over rows with those over columns.
    ffn = SparseFFN(512, 1408, device="cuda")
    control(ffn, path=path, dense_neurons=128, penalty="output")
    x = torch.randn(40960, 512, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        torch.compile(ffn, fullgraph=True, dynamic=False)(x)
        expected = (ffn.gate_proj(x) > 0).sum(0, dtype=torch.int32)
    torch.testing.assert_close(ffn.firing, expected, rtol=0, atol=4)


def test_adapters_are_refused():
    model = nn.Sequential(SparseFFN(8, 24))
    control(model, dense_neurons=4)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"]), model)
    with pytest.raises(UserError, match="dense_neurons"):
        model(torch.randn(2, 8))


@pytest.mark.parametrize(
    ("settings", "fact"),
    [
        ({"dense_neurons": 24}, r"dense_neurons.*24"),
        ({"dense_neurons": -1}, "dense_neurons"),
        ({"dense_neurons": 20, "coefficient": None, "target": 4}, r"target.* 4 neurons"),
        ({"penalty": "l2"}, "penalty"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, fact):
    with pytest.raises(UserError, match=fact):
        control(SparseFFN(8, 24), **settings)
