"""Shampoo in one process."""

import copy
import io
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from models.tiny import tiny_model
from optim.shampoo_cases import (
    DEVICES,
    assert_updates_close,
    make_shampoo,
    random_problem,
    reference_weights,
    shampoo_weights,
    take_steps,
    tensors_in,
)

from sparsetrain import UserError
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.revival import revive
from sparsetrain.optim import Shampoo, blocks
from sparsetrain.optim.shampoo import optimizer as shampoo_module

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "low_precision", "rtol"),
    [(torch.float64, False, 1e-9), (torch.float32, False, 1e-3), (torch.float32, True, 0.05)],
)
def test_updates_match_the_reference(device, dtype, low_precision, rtol):
    start, history = random_problem()
    actual = shampoo_weights(start, history, device, dtype, low_precision=low_precision)
    assert_updates_close(actual, reference_weights(start, history), start, rtol)


@pytest.mark.gpu
@pytest.mark.parametrize(("low_precision", "rtol"), [(False, 2e-3), (True, 0.05)])
def test_blocks_of_the_default_size_match_the_reference(low_precision, rtol):
    start, history = random_problem(2, [(2176, 1024)])
    parameters, optimizer = make_shampoo(
        start, "cuda", block_size=1024, low_precision=low_precision
    )
    expected = reference_weights(start, history, boundaries={2176: [0, 1152, 2176]})
    assert_updates_close(take_steps(parameters, optimizer, history), expected, start, rtol)
    assert optimizer.counts()["root_retries"] == 0


def test_other_settings_and_small_batches_match_the_reference(monkeypatch):
    monkeypatch.setattr(Shampoo, "max_batch_numel", 128)
    settings = {"betas": (0.0, 0.999), "eps": 1e-2, "damping": 1e-3, "weight_decay": 2.0}
    start, history = random_problem()
    actual = shampoo_weights(start, history, "cpu", torch.float64, root_every=1, **settings)
    assert_updates_close(
        actual, reference_weights(start, history, range(13), **settings), start, 1e-9
    )


def test_blocks_of_one_shape_are_batched_into_one_gram_call(monkeypatch):
    shapes = []
    gram = shampoo_module.gram

    def recording_gram(x, out):
        shapes.append(x.shape)
        return gram(x, out)

    monkeypatch.setattr(shampoo_module, "gram", recording_gram)
    shampoo_weights(*random_problem(1, [(16, 8), (8, 24)]))
    assert shapes == [(5, 8, 8)] * 2


@pytest.mark.parametrize(
    ("length", "parts"),
    [
        (5632, [1152] * 4 + [1024]),
        (2816, [1408] * 2),
        (2047, [2047]),
        (2050, [1024, 1026]),
        (576, [576]),
    ],
)
def test_no_block_is_needlessly_small(length, parts):
    assert [part.stop - part.start for part in blocks.split_dimension(length, 1024)] == parts


def test_a_3d_parameter_is_folded_into_a_matrix():
    start, history = random_problem(shapes=[(16, 19)])
    history_3d = [[gradient.view(2, 8, 19)] for (gradient,) in history]
    (folded,) = shampoo_weights([start[0].view(2, 8, 19)], history_3d)
    assert torch.equal(folded.view(16, 19), shampoo_weights(start, history)[0])


@pytest.mark.parametrize("tied", [True, False])
def test_a_models_embeddings_head_and_vectors_get_adamw(tied):
    model = tiny_model("llama", "silu")
    embeddings = model.get_input_embeddings().weight
    model.lm_head.weight = embeddings if tied else torch.nn.Parameter(embeddings.detach().clone())
    adamw_model = copy.deepcopy(model)
    groups = [
        {"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in adamw_model.parameters()
    ]
    history = [[torch.randn_like(p) for p in model.parameters()] for _ in range(2)]
    actual = take_steps(list(model.parameters()), Shampoo(model, 0.01, weight_decay=0.1), history)
    expected = take_steps(
        list(adamw_model.parameters()), torch.optim.AdamW(groups, 0.01, (0.9, 0.95)), history
    )
    for (name, _), actual_weights, adamw_weights in zip(
        model.named_parameters(), actual, expected, strict=True
    ):
        assert torch.allclose(actual_weights, adamw_weights, atol=1e-6) == (
            "_proj.weight" not in name
        ), name


@pytest.mark.parametrize("device", DEVICES)
def test_singular_gradients_need_no_retries(device):
    start, history = random_problem(shapes=[(19, 16)] * 3)
    # The three matrices get gradients with zero rows, of rank one, and of only zeros.
    for gradients in history:
        gradients[0][3:8] = 0
        gradients[1] = torch.outer(history[0][0][:, 0] + 1, start[1][0]) * gradients[1][0, 0]
        gradients[2].zero_()
    parameters, optimizer = make_shampoo(start, device, weight_decay=0)
    actual = take_steps(parameters, optimizer, history)
    expected = reference_weights(start[:2], history, weight_decay=0)
    assert_updates_close(actual[:2], expected, start[:2], 2e-3)
    assert torch.equal(actual[0][3:8], start[0][3:8])
    assert torch.equal(actual[2], start[2])
    assert optimizer.counts() == {
        "steps": 12,
        "skipped_steps": 0,
        "root_retries": 0,
        "root_failures": 0,
    }


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_gradients_scale_does_not_matter(scale):
    start, history = random_problem()
    scaled = [[gradient * scale for gradient in gradients] for gradients in history]
    assert_updates_close(
        shampoo_weights(start, scaled, eps=1e-8 * scale),
        reference_weights(start, history),
        start,
        1e-3,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("value", "parameter_index"), [(torch.nan, 0), (torch.inf, 1), (1e25, 2), (-torch.inf, 3)]
)
def test_a_step_with_nonfinite_gradients_changes_nothing(caplog, device, value, parameter_index):
    start, history = random_problem()
    bad_gradients = copy.deepcopy(history[0])
    bad_gradients[parameter_index].view(-1)[3] = value
    parameters, optimizer = make_shampoo(start, device)
    bad = [bad_gradients]
    with_bad_steps = bad + history[:4] + bad + history[4:6] + bad + bad + history[6:]
    actual = take_steps(parameters, optimizer, with_bad_steps)
    torch.testing.assert_close(actual, shampoo_weights(start, history, device), **EXACTLY)
    assert optimizer.counts() == {
        "steps": 12,
        "skipped_steps": 4,
        "root_retries": 0,
        "root_failures": 0,
    }
    assert "skipped 2 step" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_parameter_without_a_gradient_is_left_alone(device):
    start, history = random_problem()
    for step, gradients in enumerate(history, 1):
        # The first matrix starts late, and takes Adam's steps until its first roots.
        gradients[0] = gradients[0] if step > 5 else None
        gradients[1] = gradients[1] if step not in (3, 7) else None
        gradients[2] = None
        gradients[3] = gradients[3] if step % 2 else None
    parameters, optimizer = make_shampoo(start, device, torch.float64)
    assert_updates_close(
        take_steps(parameters, optimizer, history), reference_weights(start, history), start, 1e-9
    )
    assert parameters[2] not in optimizer.state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_state_loaded_between_root_steps_stays_fp32_and_continues_exactly(device, dtype):
    start, history = random_problem()
    parameters, optimizer = make_shampoo(start, device, dtype)
    midway = take_steps(parameters, optimizer, history[:7])
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    loaded_parameters, loaded = make_shampoo(midway, device, dtype, lr=1, block_size=4)
    loaded.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    placements = {(tensor.dtype, tensor.device.type) for tensor in tensors_in(loaded.state)}
    assert placements == {(torch.float32, device)}
    copied = copy.deepcopy((parameters, optimizer))
    expected = take_steps(parameters, optimizer, history[7:])
    for continued in ((loaded_parameters, loaded), copied):
        torch.testing.assert_close(take_steps(*continued, history[7:]), expected, **EXACTLY)
    assert_updates_close(
        expected, reference_weights(start, history), start, 1e-3 + 16 * torch.finfo(dtype).eps
    )


def test_an_optimizer_pickled_by_version_0_1_0_continues():
    def gradients(seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator) for shape in shapes]

    # The pickled optimizer has taken the first six of these steps, and then skipped one.
    shapes = [(5, 4), (3,)]
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in shapes]
    history = [gradients(seed) for seed in range(1, 13)]
    optimizer = torch.load(Path(__file__).with_name("shampoo-0.1.0.pickle"), weights_only=False)
    actual = take_steps(optimizer.param_groups[0]["params"], optimizer, history[6:])
    expected = shampoo_weights(start, history, block_size=2, weight_decay=0)
    assert_updates_close(actual, expected, start, 1e-3)
    assert optimizer.counts()["steps"] == 12
    assert optimizer.counts()["skipped_steps"] == 1


def test_the_state_dict_is_up_to_date_after_the_state_was_copied():
    start, history = random_problem(4)
    parameters, optimizer = make_shampoo(start)
    take_steps(parameters, optimizer, history[:2])
    # Lightning replaces the state's views with copies after `fit`, and so does pickle.
    for state in optimizer.state.values():
        if "blocks" in state:
            state.update(move_data_to_device(state, torch.device("cpu", 0)))
    take_steps(parameters, optimizer, history[2:])
    reference_parameters, reference = make_shampoo(start)
    take_steps(reference_parameters, reference, history)
    torch.testing.assert_close(
        optimizer.state_dict()["state"], reference.state_dict()["state"], **EXACTLY
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_may_move_after_an_empty_state_was_loaded(device):
    start, history = random_problem(3)
    parameters, optimizer = make_shampoo(start)
    optimizer.load_state_dict(optimizer.state_dict())
    for parameter in parameters:
        parameter.data = parameter.data.to(device, torch.float64)
    torch.testing.assert_close(
        take_steps(parameters, optimizer, history),
        shampoo_weights(start, history, device, torch.float64),
        **EXACTLY,
    )


@pytest.mark.parametrize(
    ("before", "change"),
    [(True, {"block_size": 4}), (True, {"precondition": False}), (False, {"precondition": True})],
)
def test_blocks_cannot_change_after_a_step(before, change):
    start, history = random_problem(1)
    parameters, optimizer = make_shampoo(start)
    optimizer.param_groups[0]["precondition"] = before
    take_steps(parameters, optimizer, history)
    optimizer.param_groups[0].update(change)
    with pytest.raises(UserError, match="block_size and precondition"):
        optimizer.step()


def test_a_parameter_that_can_no_longer_be_folded_is_refused():
    parameters, optimizer = make_shampoo([torch.zeros(4, 3, 2, 2)])
    take_steps(parameters, optimizer, [[torch.ones(4, 3, 2, 2)]])
    parameters[0].data = parameters[0].data.to(memory_format=torch.channels_last)
    with pytest.raises(UserError, match="contiguous"):
        optimizer.step()


def test_state_that_does_not_fit_is_refused():
    start, history = random_problem(1)
    parameters, optimizer = make_shampoo(start)
    take_steps(parameters, optimizer, history)
    state = optimizer.state_dict()
    for state_dict, model, message in [
        (state | {"shampoo": state["shampoo"] | {"version": 2}}, start, "version 2"),
        (torch.optim.AdamW(parameters).state_dict(), start, "sparsetrain/shampoo"),
        (state, start[:2], "parameter groups"),
        (state, [torch.zeros(20, 16), *start[1:]], "block 8:20,0:8 of parameter 0"),
        (state, [*start[:3], torch.zeros(8)], r"parameter 3.*\(8,\)"),
    ]:
        with pytest.raises(UserError, match=message):
            make_shampoo(model)[1].load_state_dict(state_dict)


@pytest.mark.parametrize("device", DEVICES)
def test_a_loss_scaler_and_autocast_do_not_change_the_updates(device):
    start, history = random_problem(3)
    parameters, optimizer = make_shampoo(start, device)
    scaler = torch.amp.GradScaler(device)
    for gradients in [history[0], [gradient * 1e36 for gradient in history[0]], *history[1:]]:
        optimizer.zero_grad()
        loss = sum((p * g.to(device)).sum() for p, g in zip(parameters, gradients, strict=True))
        scaler.scale(loss).backward()
        with torch.autocast(device):
            scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(
        [p.detach().cpu() for p in parameters], shampoo_weights(start, history, device), **EXACTLY
    )


def test_revival_clears_the_moments_of_its_rows():
    ffn = SparseFFN(8, 16)
    dead = torch.arange(16) % 3 == 0
    optimizer = Shampoo(ffn, block_size=8)
    take_steps(list(ffn.parameters()), optimizer, [[torch.randn_like(p) for p in ffn.parameters()]])
    revive(ffn, dead, 0.1, 0, optimizer)
    for weight, cleared in ((ffn.gate_proj.weight, dead), (ffn.up_proj.weight, dead & False)):
        states = optimizer.state[weight]["blocks"]
        for name in ("exp_avg", "exp_avg_sq"):
            moment = torch.cat([states["0:8,0:8"][name], states["8:16,0:8"][name]])
            assert torch.equal(moment.eq(0).all(1), cleared)


@pytest.mark.gpu
def test_steps_without_roots_cause_no_host_sync():
    start, history = random_problem(6, [(256, 128), (128,)])
    parameters, optimizer = make_shampoo(start, "cuda", block_size=128, low_precision=True)
    take_steps(parameters, optimizer, history)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.counts()["steps"] == 7


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": -1},
        {"betas": (0.9, 1)},
        {"eps": 0},
        {"block_size": 8.0},
        {"root_every": 0},
        {"damping": 0},
    ],
)
def test_settings_out_of_range_are_refused(setting):
    with pytest.raises(UserError, match=f"Shampoo.{next(iter(setting))} must be"):
        make_shampoo([torch.zeros(2, 2)], **setting)


def test_too_many_blocks_are_refused():
    with pytest.raises(UserError, match=r"block_size=2 .*4,194,304"):
        Shampoo([torch.empty(4096, 4096, device="meta")], block_size=2)


def test_tensors_that_are_not_dense_real_matrices_warn_or_are_refused():
    with pytest.warns(UserWarning, match="AdamW"):
        Shampoo([torch.zeros(9)])
    with pytest.raises(UserError, match="complex64"):
        Shampoo([torch.zeros(2, 2, dtype=torch.complex64)])
    with pytest.raises(UserError, match="contiguous"):
        Shampoo([torch.zeros(2, 3, 4).mT])
    with pytest.raises(UserError, match="sparse gradients"):
        shampoo_weights([torch.zeros(2, 2)], [[torch.eye(2).to_sparse()]])
