"""Muon and NorMuon in one process: their updates, silent neurons, kernel and state."""

from pathlib import Path

import pytest
import torch
from optim.shampoo_cases import DEVICES, assert_updates_close, random_problem, take_steps

from sparsetrain import UserError
from sparsetrain.config.load import load_config
from sparsetrain.kernels import cuda
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.revival import revive
from sparsetrain.optim import Muon, NorMuon, muon
from sparsetrain.optim.matrix_optimizer import BlockBatch

SETTINGS = {"lr": 0.01, "weight_decay": 0.1}
# The first two matrices share a batch.
SHAPES = [(40, 24), (40, 24), (24, 56), (32, 32)]
# Two bf16 iterations that round differently end about 2% apart.
ROUNDING = 0.04


def torch_muon(parameters, **settings):
    return torch.optim.Muon(parameters, adjust_lr_fn="match_rms_adamw", **settings)


def make(start, optimizer_class=Muon, device="cpu", dtype=None, **settings):
    """Return parameters that are copies of `start`, and an optimizer for them."""
    parameters = [torch.nn.Parameter(weights.to(device, dtype, copy=True)) for weights in start]
    return parameters, optimizer_class(parameters, **SETTINGS | settings)


def first_update(gradient, optimizer_class=Muon, device="cpu"):
    start = [torch.zeros_like(gradient)]
    return take_steps(*make(start, optimizer_class, device, lr=1), [[gradient]])[0]


@pytest.fixture(params=["gemm", "triangle"])
def each_path(request, monkeypatch):
    """Take whole GEMMs and then the triangle, both in a GPU's precision."""
    monkeypatch.setattr(muon, "_iteration_dtype", lambda _: torch.bfloat16)
    if request.param == "triangle":
        monkeypatch.setattr(muon, "_MIN_TRIANGLE_SIZE", 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {"momentum": 0.5, "weight_decay": 3.0}])
def test_the_updates_are_torchs(each_path, device, settings):
    start, history = random_problem(8, SHAPES)
    history[2][0] = history[0][2] = None
    actual = take_steps(*make(start, device=device, **settings), history)
    expected = take_steps(*make(start, torch_muon, device, **settings), history)
    assert_updates_close(actual, expected, start, ROUNDING)


@pytest.mark.parametrize("shape", [(96, 256), (256, 96), (128, 128)])
def test_rounding_costs_no_more_than_in_torch(each_path, shape):
    gradient = torch.randn(shape)
    exact = exact_update(gradient)
    error = (first_update(gradient) - exact).norm()
    assert error < 1.5 * (first_update(gradient, torch_muon) - exact).norm()


def test_a_cpu_iterates_in_fp32():
    gradient = torch.randn(96, 256)
    torch.testing.assert_close(first_update(gradient), exact_update(gradient).float())


def exact_update(gradient):
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values) @ right * -0.2 * max(gradient.shape) ** 0.5


def test_a_models_embedding_and_vectors_get_adamw():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8))
    embedding, matrix, bias = model.parameters()
    start = [parameter.detach().clone() for parameter in model.parameters()]
    _, history = random_problem(3, [weights.shape for weights in start])
    optimizer = Muon(model, **SETTINGS)
    take_steps([embedding, matrix, bias], optimizer, history)

    parameters, adamw = make(start, torch.optim.AdamW, betas=(0.9, 0.95))
    torch.testing.assert_close(embedding, take_steps(parameters, adamw, history)[0])
    parameters, adamw = make(start, torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0)
    torch.testing.assert_close(bias, take_steps(parameters, adamw, history)[2])
    assert list(optimizer.state[matrix]) == ["blocks"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_of_any_dtype_are_rounded_once(monkeypatch, device, dtype):
    """The decay factor, 0.997, is one that bf16 cannot hold."""
    monkeypatch.setattr(muon, "_iteration_dtype", lambda _: torch.bfloat16)
    start = [torch.randn(32, 48).to(dtype)]
    history = [[torch.randn(32, 48).bfloat16().half()]]
    # Without momentum, the iteration gets the same numbers from an fp32 state as from an fp64 one.
    settings = {"weight_decay": 0.3, "momentum": 0}
    (actual,) = take_steps(*make(start, Muon, device, dtype, **settings), history)
    (expected,) = take_steps(*make(start, Muon, device, torch.float32, **settings), history)
    torch.testing.assert_close(actual, expected.to(dtype), rtol=0, atol=1e-6)


# Silent neurons


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(40, 24), (24, 40)])
@pytest.mark.parametrize("optimizer_class", [Muon, NorMuon])
def test_rows_and_columns_of_zeros_stay_exactly_zero(each_path, device, shape, optimizer_class):
    gradient = torch.randn(shape)
    gradient[::3] = 0
    gradient[:, 5] = 0
    update = first_update(gradient, optimizer_class, device)
    assert torch.equal(update.any(1), gradient.any(1))
    assert torch.equal(update.any(0), gradient.any(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("scale", "rms"), [(0, 0), (1e-42, 0), (1e-25, 0), (1e-5, 0.2), (1e12, 0.2)]
)
@pytest.mark.parametrize("optimizer_class", [Muon, NorMuon])
def test_a_gradient_of_any_size_gives_a_bounded_update(
    each_path, device, scale, rms, optimizer_class
):
    update = first_update(torch.randn(24, 40) * scale, optimizer_class, device)
    assert update.square().mean().sqrt() == pytest.approx(rms, rel=0.25, abs=1e-12)


@pytest.mark.parametrize("optimizer_class", [Muon, NorMuon])
def test_a_row_whose_momentum_has_decayed_only_decays(optimizer_class):
    start, history = random_problem(400, [(24, 16)])
    for (gradient,) in history[1:]:
        gradient[0] = 0
    parameters, optimizer = make(start, optimizer_class)
    (before,) = take_steps(parameters, optimizer, history[:300])
    (after,) = take_steps(parameters, optimizer, history[300:])
    torch.testing.assert_close(after[0], before[0] * 0.999**100)


@pytest.mark.parametrize("optimizer_class", [Muon, NorMuon])
def test_a_revived_row_has_no_momentum_left(optimizer_class):
    ffn = SparseFFN(8, 16)
    gate = ffn.gate_proj.weight
    dead = torch.arange(16) % 3 == 0
    optimizer = optimizer_class(ffn)
    take_steps([gate], optimizer, [[torch.randn_like(gate)]])
    revive(ffn, dead, 0.1, 0, optimizer)
    revived = gate.detach().clone()
    (after,) = take_steps([gate], optimizer, [[torch.zeros_like(gate)]])
    assert torch.equal(after.eq(revived).all(1), dead)


# NorMuon


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(96, 24), (24, 96), (32, 32)])
def test_normuon_divides_torchs_update_by_each_neurons_moment(device, shape):
    features = int(shape[0] >= shape[1])
    zeros = [torch.zeros(shape)]
    torchs = make(zeros, torch_muon, device, lr=1, weight_decay=0)
    ours = make(zeros, NorMuon, device, betas=(0.9, 0.8), weight_decay=0)
    moment = 0
    for lr in (1, 0.01, 0, 0.3):
        gradient = torch.randn(shape) * torch.rand(max(shape)).unsqueeze(features)
        ours[1].param_groups[0]["lr"] = lr
        for (parameter,), _ in (torchs, ours):
            parameter.data.zero_()
        (plain,), (actual,) = (take_steps(*each, [[gradient]]) for each in (torchs, ours))

        moment = 0.8 * moment + 0.2 * plain.square().sum(features, keepdim=True)
        expected = plain / moment.sqrt()
        expected *= lr * plain.norm() / expected.norm()
        assert (actual - expected).norm() <= ROUNDING * expected.norm()


def test_normuon_moves_a_neuron_with_small_gradients_as_far_as_the_others():
    gradient = torch.randn(96, 24)
    gradient[0] /= 10
    plain, even = (first_update(gradient, each).norm(dim=1) for each in (Muon, NorMuon))
    assert plain[0] < 0.2 * plain.mean()
    assert even.min() > 0.98 * even.max()


# The kernels


def test_large_matrices_of_one_shape_share_each_call_of_the_kernel(kernel_device, monkeypatch):
    from sparsetrain.kernels.gram import gram_triangle

    launch = gram_triangle.gram_triangle
    shapes = []

    def recording_launch(x, *args, **kwargs):
        shapes.append(x.shape)
        launch(x, *args, **kwargs)

    monkeypatch.setattr(gram_triangle, "gram_triangle", recording_launch)
    monkeypatch.setattr(muon, "_MIN_TRIANGLE_SIZE", 32)
    if kernel_device == "cpu":  # Triton's interpreter cannot multiply in bf16.
        monkeypatch.setattr(muon, "_iteration_dtype", lambda _: torch.float16)
    start = [torch.zeros(shape) for shape in [(32, 48), (32, 48), (48, 24)]]
    history = [[torch.randn_like(weights) for weights in start]]
    actual = take_steps(*make(start, device=kernel_device), history)
    assert shapes == [(2, 48, 32), (2, 32, 32)] * 5
    assert_updates_close(actual, take_steps(*make(start, torch_muon), history), start, ROUNDING)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("decay", [0, 0.95])
def test_the_momentums_kernel_reads_any_gradient_in_place(kernel_device, monkeypatch, dtype, decay):
    """The gradients are whole, transposed, cut from a wider matrix, and masked."""
    monkeypatch.setattr(BlockBatch, "gradients", property(lambda _: pytest.fail("made a copy")))
    monkeypatch.setattr(muon, "_iteration_dtype", lambda _: torch.float32)
    shapes = [(37, 61), (61, 37), (37, 70), (37, 61)]
    whole, tall, wide, masked = (torch.randn(shape).to(kernel_device, dtype) for shape in shapes)
    gradients = [whole, tall.T, wide[:, 3:64], masked * torch.inf]
    before = torch.stack(gradients).float()
    start = torch.randn_like(before)
    state = {"momentum_buffer": start.clone()}
    mask = start.new_tensor([1, 1, 1, 0]).view(4, 1, 1)
    x = muon.look_ahead(BlockBatch(state, gradients, mask), decay)

    momentum = before[:3].lerp(start[:3], decay)
    torch.testing.assert_close(state["momentum_buffer"][:3], momentum)
    torch.testing.assert_close(x[:3], before[:3].lerp(momentum, decay))
    assert torch.equal(state["momentum_buffer"][3], start[3])
    assert not x[3].any()
    assert torch.equal(torch.stack(gradients).float(), before)


@pytest.mark.gpu
def test_the_presets_matrices_take_the_kernel_without_a_host_sync(each_kernel_backend):
    shapes = [(5632, 2048), (5632, 2048), (2048, 5632), (2048, 2048), (512, 2048)]
    start = [torch.zeros(shape) for shape in shapes]
    history = [[torch.randn(shape) for shape in shapes]]
    parameters, optimizer = make(start, device="cuda")
    actual = take_steps(parameters, optimizer, history)
    expected = take_steps(*make(start, torch_muon, "cuda"), history)
    assert_updates_close(actual, expected, start, ROUNDING)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    is_hopper = cuda.is_hopper(parameters[0].device)
    kernel = "gram_triangle_hopper" if is_hopper else "gram_triangle_kernel"
    # There are three batches of large matrices, and two products in each of five iterations.
    assert sum(event.name == kernel for event in profile.events()) >= 3 * 2 * 5
    assert sum(event.name == "nesterov_kernel" for event in profile.events()) == len(shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 2048), (5632, 2048), (512, 1408)])
def test_a_step_needs_the_memory_that_was_estimated(shape):
    parameters, optimizer = make([torch.zeros(shape)] * 8, device="cuda")
    take_steps(parameters, optimizer, [[torch.randn(shape)] * 8])
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    estimate = Muon.estimate_memory(parameters, load_config("smoke", []).optim, 1)
    assert 0.4 * estimate.scratch < scratch < 1.2 * estimate.scratch


# State and settings


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer_class", [Muon, NorMuon])
def test_a_skipped_step_and_a_reloaded_state_change_no_bit(device, optimizer_class):
    start, history = random_problem(4, [*SHAPES, (7,)])
    nonfinite = [gradient * torch.inf for gradient in history[0]]
    parameters, optimizer = make(start, optimizer_class, device)
    midway = take_steps(parameters, optimizer, [history[0], nonfinite, history[1]])
    parameters, resumed = make(midway, optimizer_class, device)
    resumed.load_state_dict(optimizer.state_dict())
    actual = take_steps(parameters, resumed, history[2:])
    expected = take_steps(*make(start, optimizer_class, device), history)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert resumed.counts() == {"steps": 4, "skipped_steps": 1}


@pytest.mark.parametrize("optimizer_class", [Muon, NorMuon])
def test_a_stored_state_continues_as_it_did(each_path, optimizer_class):
    file = Path(__file__).parents[1] / f"stored/{optimizer_class.name}-1/state.pt"
    stored = torch.load(file, weights_only=True)
    parameters, optimizer = make(stored["weights"], optimizer_class, lr=0)
    optimizer.load_state_dict(stored["optimizer"])
    actual = take_steps(parameters, optimizer, [stored["next_gradients"]])
    assert_updates_close(actual, stored["next_weights"], stored["weights"], ROUNDING)


@pytest.mark.parametrize("momentum", [-0.1, 1.0, float("nan")])
def test_a_momentum_out_of_range_is_refused(momentum):
    with pytest.raises(UserError, match=rf"Muon\.momentum .*{momentum}"):
        Muon([torch.zeros(2, 2)], momentum=momentum)
    with pytest.raises(UserError, match=r"optim\.momentum"):
        load_config("smoke", [f"optim.momentum={momentum}"])
