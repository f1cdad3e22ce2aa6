"""Tests of `SparsityController`, and of the state that `SparseFFN` keeps for it."""

import io
import logging
import re

import pytest
import torch
from torch import nn

from sparsetrain import FallbackWarning, UserError
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings
from sparsetrain.optim import Muon


def run_step(model, controller, x, optimizer=None):
    """Run one step on a small regression task, and return the controller's statistics."""
    controller.attach((model(x).float() - x.flip(-1).sin()).square().mean()).backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()
    return controller.step(optimizer)


def silence(ffn, neurons):
    """Keep these neurons from ever firing."""
    ffn.gate_proj.bias.data[neurons] = -100.0


def test_module_keeps_llama_names_and_fp32_statistics():
    ffn = SparseFFN(8, 16).to(torch.bfloat16)
    assert list(ffn.state_dict()) == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]
    assert list(SparseFFN(8, 16, gated=False).state_dict()) == [
        "up_proj.weight",
        "down_proj.weight",
    ]
    ffn(torch.randn(2, 3, 8, dtype=torch.bfloat16), mask=torch.tensor([[1, 1, 0], [1, 0, 0]]))
    assert (ffn.l1.dtype, ffn.tokens) == (torch.float32, 3)
    assert 0 < ffn.firing.max() <= 3


def test_weights_assigned_to_a_meta_module():
    source = SparseFFN(8, 16)
    ffn = SparseFFN(8, 16, device="meta")
    x = torch.randn(3, 8)
    ffn.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(ffn(x), source(x))
    assert torch.equal(ffn.firing, source.firing)


@pytest.mark.parametrize("target", [8, 20])
def test_controller_reaches_the_target(target):
    model = SparseFFN(16, 128, bias=True)
    controller = SparsityController(model, SparsitySettings(target=target, path="dense"))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    history = [
        run_step(model, controller, torch.randn(128, 16), optimizer).nonzeros for _ in range(2000)
    ]
    assert torch.cat(history[-100:]).mean() == pytest.approx(target, rel=0.15)


def test_fixed_coefficient_starts_late_and_warms_up():
    model = SparseFFN(8, 16)
    controller = SparsityController(
        model, SparsitySettings(coefficient=1.0, start_step=2, warmup_steps=4)
    )
    coefficients = [
        run_step(model, controller, torch.randn(4, 8)).coefficient.item() for _ in range(7)
    ]
    assert coefficients == [0, 0, 0.25, 0.5, 0.75, 1, 1]


def test_each_ffn_switches_its_own_path_one_step_late(caplog):
    model = nn.Sequential(SparseFFN(256, 1024, bias=True), SparseFFN(256, 512, bias=True))
    controller = SparsityController(model)
    x = torch.randn(1024, 256)
    silence(model[0], slice(4, None))
    with caplog.at_level(logging.INFO, "sparsetrain"):
        paths = [run_step(model, controller, x).paths for _ in range(3)]
    assert paths == [["dense", "dense"], ["dense", "dense"], ["sparse", "dense"]]
    assert re.search("layer 0 .*sparse path", caplog.text)
    model[0].gate_proj.bias.data.zero_()
    paths = [run_step(model, controller, x).paths[0] for _ in range(15)]
    # The FFN moves back, but not because of a single unusual batch.
    assert paths[:3] == ["sparse"] * 3
    assert paths[-1] == "dense"


def test_dead_neurons_are_counted_in_tokens():
    model = nn.Sequential(SparseFFN(8, 16, bias=True), SparseFFN(8, 32, bias=True))
    model[1].gate_proj.bias.data.fill_(100.0)
    silence(model[0], [1, 2, 3, 4])
    controller = SparsityController(model, SparsitySettings(coefficient=0.0, dead_after_tokens=500))
    dead = [run_step(model, controller, torch.randn(200, 8)).dead.tolist() for _ in range(3)]
    assert dead == [[0, 0], [0, 0], [0.25, 0]]


def test_revival_touches_only_dead_gate_rows():
    model = SparseFFN(8, 16, bias=True)
    settings = SparsitySettings(
        coefficient=0.0, dead_after_tokens=1, revive=True, revive_strength=1.0
    )
    controller = SparsityController(model, settings)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)
    run_step(model, controller, torch.randn(200, 8), optimizer)
    silence(model, [3])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert run_step(model, controller, torch.randn(200, 8), optimizer).dead == 1 / 16
    changed = {
        name: (tensor != before[name]).nonzero()[:, 0].unique().tolist()
        for name, tensor in model.state_dict().items()
    }
    assert {name: rows for name, rows in changed.items() if rows} == {
        "gate_proj.weight": [3],
        "gate_proj.bias": [3],
    }
    is_cleared = (optimizer.state[model.gate_proj.weight]["exp_avg"] == 0).all(1)
    assert is_cleared.nonzero().tolist() == [[3]]
    assert run_step(model, controller, torch.randn(200, 8), optimizer).dead == 0


@pytest.mark.parametrize("muon_class", [Muon, torch.optim.Muon])
def test_revival_clears_the_state_of_several_optimizers(muon_class):
    ffn = SparseFFN(8, 16, bias=True)
    muon = muon_class([p for p in ffn.parameters() if p.dim() == 2])
    adamw = torch.optim.AdamW([p for p in ffn.parameters() if p.dim() == 1])
    controller = SparsityController(
        ffn, SparsitySettings(target=4, revive=True, dead_after_tokens=1)
    )
    for silent in ([], [3]):
        silence(ffn, silent)
        controller.attach(ffn(torch.randn(200, 8)).square().mean()).backward()
        muon.step()
        adamw.step()
        controller.step([adamw, muon])
    state = muon.state[ffn.gate_proj.weight]
    momentum = state["blocks"]["0:16,0:8"] if muon_class is Muon else state
    assert torch.equal(momentum["momentum_buffer"].eq(0).all(1), torch.arange(16) == 3)
    assert torch.equal(adamw.state[ffn.gate_proj.bias]["exp_avg"] == 0, torch.arange(16) == 3)
    with pytest.raises(UserError, match=r"dict.*str"):
        controller.step({"muon": muon})


def test_a_model_on_the_meta_device_is_refused():
    with pytest.raises(UserError, match="meta"):
        SparsityController(SparseFFN(8, 64, device="meta"))


def test_a_frozen_ffn_is_not_revived_and_does_not_count_toward_the_target():
    model = nn.Sequential(
        SparseFFN(8, 64, bias=True).requires_grad_(False), SparseFFN(8, 64, bias=True)
    )
    silence(model[0], [3])
    silence(model[1], slice(1, None))
    before = model[0].gate_proj.weight.clone()
    controller = SparsityController(
        model, SparsitySettings(target=4, revive=True, dead_after_tokens=1)
    )
    first, second = (run_step(model, controller, torch.randn(50, 8)) for _ in range(2))
    assert first.nonzeros.mean() > 4
    assert second.coefficient < first.coefficient
    assert torch.equal(model[0].gate_proj.weight, before)


def test_an_adapter_is_refused_and_not_skipped():
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    ffn = SparseFFN(8, 16)
    ffn.up_proj = Adapted(8, 16)
    with pytest.raises(UserError, match="Adapted"):
        ffn(torch.zeros(1, 8))


def test_state_survives_a_weights_only_load():
    model = SparseFFN(8, 64)
    x = torch.randn(16, 8)
    file = io.BytesIO()
    first = SparsityController(model, SparsitySettings(target=2))
    run_step(model, first, x)
    torch.save(first.state_dict(), file)
    second = SparsityController(model, SparsitySettings(target=2))
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for _ in range(2):
        assert run_step(model, first, x).coefficient == run_step(model, second, x).coefficient
    with pytest.raises(UserError, match="99"):
        second.load_state_dict(first.state_dict() | {"version": 99})


def test_misuse_is_refused():
    with pytest.raises(UserError, match="no SparseFFN"):
        SparsityController(nn.Linear(2, 2))
    with pytest.raises(UserError, match=r"sparsity\.target.*16 neurons"):
        SparsityController(SparseFFN(8, 16))
    with pytest.raises(UserError, match="attach"):
        SparsityController(SparseFFN(8, 64)).step()
    with pytest.raises(UserError, match="'auto'"):
        SparseFFN(8, 16, path="auto")


def sparse_ffn_on_gpu(**settings):
    """Return a large FFN in which only 60 neurons can fire, its controller, and an input."""
    model = SparseFFN(2048, 5632, bias=True, device="cuda")
    silence(model, slice(60, None))
    controller = SparsityController(model, SparsitySettings(revive=True, **settings))
    return model, controller, torch.randn(8192, 2048, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("per_layer", [False, True])
def test_steps_and_path_switches_cause_no_host_sync(kernel_device, monkeypatch, per_layer):
    monkeypatch.setattr("sparsetrain.nn.path_costs.has_ffn_costs", lambda *_: True)
    model, controller, x = sparse_ffn_on_gpu(per_layer=per_layer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            paths = [run_step(model, controller, x, optimizer).paths[0] for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert paths == ["dense", "dense", "sparse", "sparse"]


@pytest.mark.gpu
def test_fp32_stays_dense_and_says_why():
    model, controller, x = sparse_ffn_on_gpu()
    with pytest.warns(FallbackWarning, match="dense path.*float32"):
        assert [run_step(model, controller, x).paths[0] for _ in range(3)] == ["dense"] * 3
