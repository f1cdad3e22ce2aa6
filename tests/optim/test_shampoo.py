"""Shampoo in one process."""

import copy
import io

import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from models.tiny import tiny_model
from optim.cases import DEVICES, assert_moved_alike, build, draw, feed, published, run, tensors_in

from sparsetrain import UserError
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.revival import revive
from sparsetrain.optim import Shampoo, blocks, preconditioner

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "low", "within"),
    [(torch.float64, False, 1e-9), (torch.float32, False, 1e-3), (torch.float32, True, 0.05)],
)
def test_updates_are_the_published_ones(device, dtype, low, within):
    start, history = draw()
    found = run(start, history, device, dtype, low_precision=low)
    assert_moved_alike(found, published(start, history), start, within)


@pytest.mark.gpu
@pytest.mark.parametrize(("low", "within"), [(False, 2e-3), (True, 0.05)])
def test_blocks_of_the_default_size(low, within):
    start, history = draw(2, [(2176, 1024)])
    parameters, optimizer = build(start, "cuda", block_size=1024, low_precision=low)
    expected = published(start, history, cuts={2176: [0, 1152, 2176]})
    assert_moved_alike(feed(parameters, optimizer, history), expected, start, within)
    assert optimizer.counts()["root_retries"] == 0


def test_other_settings_and_small_batches(monkeypatch):
    monkeypatch.setattr(blocks, "_NUMBERS_IN_A_BATCH", 128)
    settings = {"betas": (0.0, 0.999), "eps": 1e-2, "damping": 1e-3, "weight_decay": 2.0}
    start, history = draw()
    found = run(start, history, "cpu", torch.float64, root_every=1, **settings)
    assert_moved_alike(found, published(start, history, range(13), **settings), start, 1e-9)


def test_equal_blocks_share_their_calls_of_gram(monkeypatch):
    shapes, gram = [], preconditioner.gram
    monkeypatch.setattr(
        preconditioner, "gram", lambda x, out: shapes.append(x.shape) or gram(x, out)
    )
    run(*draw(1, [(16, 8), (8, 24)]))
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
    assert [part.stop - part.start for part in blocks.cut(length, 1024)] == parts


def test_more_dimensions_are_folded():
    start, history = draw(shapes=[(16, 19)])
    (folded,) = run(
        [start[0].view(2, 8, 19)], [[gradient.view(2, 8, 19)] for (gradient,) in history]
    )
    assert torch.equal(folded.view(16, 19), run(start, history)[0])


@pytest.mark.parametrize("tied", [True, False])
def test_a_models_embeddings_head_and_vectors_get_adamw(tied):
    model = tiny_model("llama", "silu")
    embeddings = model.get_input_embeddings().weight
    model.lm_head.weight = embeddings if tied else torch.nn.Parameter(embeddings.detach().clone())
    twin = copy.deepcopy(model)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in twin.parameters()]
    history = [[torch.randn_like(p) for p in model.parameters()] for _ in range(2)]
    found = feed(list(model.parameters()), Shampoo(model, 0.01, weight_decay=0.1), history)
    expected = feed(list(twin.parameters()), torch.optim.AdamW(groups, 0.01, (0.9, 0.95)), history)
    for (name, _), ours, adamws in zip(model.named_parameters(), found, expected, strict=True):
        assert torch.allclose(ours, adamws, atol=1e-6) == ("_proj.weight" not in name), name


@pytest.mark.parametrize("device", DEVICES)
def test_zero_rows_and_rank_one(device):
    start, history = draw(shapes=[(19, 16)] * 3)
    for gradients in history:
        gradients[0][3:8] = 0
        gradients[1] = torch.outer(history[0][0][:, 0] + 1, start[1][0]) * gradients[1][0, 0]
        gradients[2].zero_()
    parameters, optimizer = build(start, device, weight_decay=0)
    found = feed(parameters, optimizer, history)
    expected = published(start[:2], history, weight_decay=0)
    assert_moved_alike(found[:2], expected, start[:2], 2e-3)
    assert torch.equal(found[0][3:8], start[0][3:8])
    assert torch.equal(found[2], start[2])
    assert optimizer.counts() == {
        "steps": 12,
        "skipped_steps": 0,
        "root_retries": 0,
        "root_failures": 0,
    }


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_gradients_scale_does_not_matter(scale):
    start, history = draw()
    scaled = [[gradient * scale for gradient in gradients] for gradients in history]
    assert_moved_alike(run(start, scaled, eps=1e-8 * scale), published(start, history), start, 1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("poison", "where"), [(torch.nan, 0), (torch.inf, 1), (1e25, 2), (-torch.inf, 3)]
)
def test_a_step_that_is_not_finite_leaves_no_trace(caplog, device, poison, where):
    start, history = draw()
    bad = copy.deepcopy(history[0])
    bad[where].view(-1)[3] = poison
    parameters, optimizer = build(start, device)
    found = feed(
        parameters, optimizer, [bad, *history[:4], bad, *history[4:6], bad, bad, *history[6:]]
    )
    torch.testing.assert_close(found, run(start, history, device), **EXACTLY)
    assert optimizer.counts() == {
        "steps": 12,
        "skipped_steps": 4,
        "root_retries": 0,
        "root_failures": 0,
    }
    assert "Shampoo skipped 2 step(s)" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_parameters_without_a_gradient(device):
    start, history = draw()
    for step, gradients in enumerate(history, 1):
        gradients[0] = (
            gradients[0] if step > 5 else None
        )  # it takes Adam's steps until its first roots
        gradients[1] = gradients[1] if step not in (3, 7) else None
        gradients[2] = None
        gradients[3] = gradients[3] if step % 2 else None
    parameters, optimizer = build(start, device, torch.float64)
    assert_moved_alike(feed(parameters, optimizer, history), published(start, history), start, 1e-9)
    assert parameters[2] not in optimizer.state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_load_between_roots_continues_exactly_in_fp32(device, dtype):
    start, history = draw()
    parameters, optimizer = build(start, device, dtype)
    midway = feed(parameters, optimizer, history[:7])
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    others, loaded = build(midway, device, dtype, lr=1, block_size=4)
    loaded.load_state_dict(
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    )
    assert {(tensor.dtype, tensor.device.type) for tensor in tensors_in(loaded.state)} == {
        (torch.float32, device)
    }
    copied = copy.deepcopy((parameters, optimizer))
    expected = feed(parameters, optimizer, history[7:])
    for continued in ((others, loaded), copied):
        torch.testing.assert_close(feed(*continued, history[7:]), expected, **EXACTLY)
    assert_moved_alike(
        expected, published(start, history), start, 1e-3 + 16 * torch.finfo(dtype).eps
    )


def test_the_state_dict_is_up_to_date_after_the_state_was_copied():
    start, history = draw(4)
    parameters, optimizer = build(start)
    feed(parameters, optimizer, history[:2])
    for state in optimizer.state.values():  # as Lightning does after `fit`, and pickle
        state.update(
            move_data_to_device(state, torch.device("cpu", 0)) if "blocks" in state else {}
        )
    feed(parameters, optimizer, history[2:])
    feed(*(straight := build(start)), history)
    torch.testing.assert_close(
        optimizer.state_dict()["state"], straight[1].state_dict()["state"], **EXACTLY
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_may_move_after_an_empty_state_was_loaded(device):
    start, history = draw(3)
    parameters, optimizer = build(start)
    optimizer.load_state_dict(optimizer.state_dict())
    for parameter in parameters:
        parameter.data = parameter.data.to(device, torch.float64)
    torch.testing.assert_close(
        feed(parameters, optimizer, history), run(start, history, device, torch.float64), **EXACTLY
    )


@pytest.mark.parametrize(
    ("before", "change"),
    [(True, {"block_size": 4}), (True, {"precondition": False}), (False, {"precondition": True})],
)
def test_blocks_cannot_change_after_a_step(before, change):
    start, history = draw(1)
    parameters, optimizer = build(start)
    optimizer.param_groups[0]["precondition"] = before
    feed(parameters, optimizer, history)
    optimizer.param_groups[0].update(change)
    with pytest.raises(UserError, match="cannot change"):
        optimizer.step()


def test_a_parameter_that_can_no_longer_be_folded_is_refused():
    parameters, optimizer = build([torch.zeros(4, 3, 2, 2)])
    feed(parameters, optimizer, [[torch.ones(4, 3, 2, 2)]])
    parameters[0].data = parameters[0].data.to(memory_format=torch.channels_last)
    with pytest.raises(UserError, match="contiguous"):
        optimizer.step()


def test_state_that_does_not_fit_is_refused():
    start, history = draw(1)
    parameters, optimizer = build(start)
    feed(parameters, optimizer, history)
    state = optimizer.state_dict()
    for stored, model, message in [
        (state | {"shampoo": state["shampoo"] | {"version": 2}}, start, "Upgrade sparsetrain"),
        (
            torch.optim.AdamW(parameters).state_dict(),
            start,
            "is not in the format sparsetrain/shampoo",
        ),
        (state, start[:2], "other parameter groups"),
        (state, [torch.zeros(20, 16), *start[1:]], "lacks block 8:20,0:8 of parameter 0"),
        (state, [*start[:3], torch.zeros(8)], "does not fit parameter 3"),
    ]:
        with pytest.raises(UserError, match=message):
            build(model)[1].load_state_dict(stored)


@pytest.mark.parametrize("device", DEVICES)
def test_under_a_loss_scaler_and_autocast(device):
    start, history = draw(3)
    parameters, optimizer = build(start, device)
    scaler = torch.amp.GradScaler(device)
    for gradients in [history[0], [gradient * 1e36 for gradient in history[0]], *history[1:]]:
        optimizer.zero_grad()
        scaler.scale(
            sum((p * g.to(device)).sum() for p, g in zip(parameters, gradients, strict=True))
        ).backward()
        with torch.autocast(device):
            scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(
        [p.detach().cpu() for p in parameters], run(start, history, device), **EXACTLY
    )


def test_revival_clears_the_moments_of_its_rows():
    block, dead = SparseFFN(8, 16), torch.arange(16) % 3 == 0
    optimizer = Shampoo(block, block_size=8)
    feed(list(block.parameters()), optimizer, [[torch.randn_like(p) for p in block.parameters()]])
    revive(block, dead, 0.1, 0, optimizer)
    for weight, cleared in ((block.gate_proj.weight, dead), (block.up_proj.weight, dead & False)):
        states = optimizer.state[weight]["blocks"]
        for name in ("exp_avg", "exp_avg_sq"):
            assert torch.equal(
                torch.cat([states["0:8,0:8"][name], states["8:16,0:8"][name]]).eq(0).all(1), cleared
            )


@pytest.mark.gpu
def test_steps_between_roots_never_synchronise():
    start, history = draw(6, [(256, 128), (128,)])
    parameters, optimizer = build(start, "cuda", block_size=128, low_precision=True)
    feed(parameters, optimizer, history)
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
def test_bad_settings(setting):
    with pytest.raises(UserError, match=f"Shampoo.{next(iter(setting))} must be"):
        build([torch.zeros(2, 2)], **setting)


def test_blocks_too_many_to_step():
    with pytest.raises(UserError, match="block_size=2 gives 4,194,304 blocks"):
        Shampoo([torch.empty(4096, 4096, device="meta")], block_size=2)


def test_what_is_no_dense_real_matrix():
    with pytest.warns(UserWarning, match="plain AdamW"):
        Shampoo([torch.zeros(9)])
    with pytest.raises(UserError, match="complex64"):
        Shampoo([torch.zeros(2, 2, dtype=torch.complex64)])
    with pytest.raises(UserError, match="contiguous"):
        Shampoo([torch.zeros(2, 3, 4).mT])
    with pytest.raises(UserError, match="sparse gradients"):
        run([torch.zeros(2, 2)], [[torch.eye(2).to_sparse()]])
