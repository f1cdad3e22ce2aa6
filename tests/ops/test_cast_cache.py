"""Held weights give the gradients that autocast gives, with one cast and one buffer for all micro-batches."""

import copy

import pytest
import torch
from ffn_cases import make_case
from torch import nn
from training_cases import column, smoke

from sparsetrain.nn import SparseFFN
from sparsetrain.nn.cast_cache import enable_cast_cache
from sparsetrain.ops import cast_cache


@pytest.fixture(autouse=True)
def released():
    yield
    cast_cache.release()


def accumulate(model, batches):
    """Returns each weight's gradient, and the addresses that it had."""
    addresses = {name: set() for name, _ in model.named_parameters()}
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(
            lambda w, name=name: addresses[name].add(w.grad.data_ptr())
        )
    for x in batches:
        with torch.autocast(x.device.type, torch.float16):
            y = model(x)
        y.float().sum().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}, addresses


@pytest.mark.parametrize(("gated", "compiled"), [(True, False), (False, False), (True, True)])
def test_gradients_are_summed_in_place(either_kernels, gated, compiled):
    case = make_case(390, 72, 200, "sparse", torch.float32, either_kernels)
    first, second = (SparseFFN(72, 200, gated=gated, path=path) for path in ("sparse", "dense"))
    model = nn.Sequential(first, nn.Linear(72, 72, bias=False), second).to(either_kernels)
    first._relu_proj.weight.data.copy_(case["gate"])
    first._relu_proj.weight.data[128:, 0] = 8  # a whole group of neurons never fires
    batches = case["x"].detach().chunk(3)
    expected, _ = accumulate(copy.deepcopy(model), batches)
    cast_cache.hold(enable_cast_cache(model))
    if compiled:
        torch._dynamo.reset()
        model.compile(
            fullgraph=True, backend="inductor" if either_kernels == "cuda" else "aot_eager"
        )
    got, addresses = accumulate(model, batches)
    for name, gradient in expected.items():
        assert (got[name] - gradient).norm() < 0.02 * gradient.norm(), name
        assert len(addresses[name]) == 1, name
    assert [len(found.copies) for found in cast_cache._held.values()] == [1] * len(expected)


def test_a_weight_is_cast_anew_after_its_release():
    weight = nn.Parameter(torch.ones(2, 2))
    cast_cache.hold([weight])
    assert cast_cache.copy_of(weight, torch.bfloat16) is cast_cache.copy_of(weight, torch.bfloat16)
    cast_cache.release()
    weight.data.fill_(2)
    assert cast_cache.copy_of(weight, torch.bfloat16).tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("ffn", ["sparse", "silu"])
def test_a_run_learns_the_same_in_micro_batches(tmp_path, monkeypatch, ffn):
    taken, take = [], cast_cache.take_gradients
    monkeypatch.setattr(
        cast_cache, "take_gradients", lambda weights: taken.append(take(weights)) or taken[-1]
    )
    overrides = [f"model.ffn={ffn}", "train.precision=bf16", "train.steps=8", "sparsity.path=dense"]
    whole = smoke(tmp_path / "whole", *overrides)
    assert not taken
    split = smoke(tmp_path / "split", *overrides, "train.micro_batch_size=4")
    assert sum(map(bool, taken)) == len(taken) / 2 == 8 * 2 * 7
    for name in ("train/loss", "train/grad_norm"):
        assert column(split, name) == pytest.approx(column(whole, name), rel=0.02)
    assert not cast_cache._holding
