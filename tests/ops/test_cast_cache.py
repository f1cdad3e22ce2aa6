"""The cast cache gives autocast's gradients, with one cast and one buffer for a whole step."""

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
def stop_caching_afterwards():
    yield
    cast_cache.stop_caching()


def accumulate(model, batches):
    """Run the micro-batches. Return each weight's gradient, and the addresses that it has had."""
    addresses = {name: set() for name, _ in model.named_parameters()}
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(
            lambda weight, name=name: addresses[name].add(weight.grad.data_ptr())
        )
    for x in batches:
        with torch.autocast(x.device.type, torch.float16):
            y = model(x)
        y.float().sum().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}, addresses


@pytest.mark.parametrize(("gated", "compiled"), [(True, False), (False, False), (True, True)])
def test_gradients_are_summed_in_place(each_kernel_backend, gated, compiled):
    case = make_case(390, 72, 200, "sparse", torch.float32, each_kernel_backend)
    sparse = SparseFFN(72, 200, gated=gated, path="sparse")
    dense = SparseFFN(72, 200, gated=gated, path="dense")
    model = nn.Sequential(sparse, nn.Linear(72, 72, bias=False), dense).to(each_kernel_backend)
    sparse._relu_proj.weight.data.copy_(case["gate"])
    sparse._relu_proj.weight.data[128:, 0] = 8  # a whole group of neurons never fires
    batches = case["x"].detach().chunk(3)
    expected, _ = accumulate(copy.deepcopy(model), batches)

    cast_cache.start_caching(enable_cast_cache(model))
    if compiled:
        torch._dynamo.reset()
        backend = "inductor" if each_kernel_backend == "cuda" else "aot_eager"
        model.compile(fullgraph=True, backend=backend)
    actual, addresses = accumulate(model, batches)
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < 0.02 * gradient.norm(), name
        assert len(addresses[name]) == 1, name
    assert [len(cached.casts) for cached in cast_cache._cache.values()] == [1] * len(expected)


def test_a_weight_is_cast_again_once_caching_stops():
    weight = nn.Parameter(torch.ones(2, 2))
    cast_cache.start_caching([weight])
    cast = cast_cache.cached_cast(weight, torch.bfloat16)
    assert cast_cache.cached_cast(weight, torch.bfloat16) is cast
    cast_cache.stop_caching()
    weight.data.fill_(2)
    assert cast_cache.cached_cast(weight, torch.bfloat16).tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("ffn", ["sparse", "silu"])
def test_a_run_learns_the_same_in_micro_batches(tmp_path, monkeypatch, ffn):
    taken = []
    take_gradients = cast_cache.take_gradients

    def record_taken(weights):
        taken.append(take_gradients(weights))
        return taken[-1]

    monkeypatch.setattr(cast_cache, "take_gradients", record_taken)
    overrides = [f"model.ffn={ffn}", "train.precision=bf16", "train.steps=8", "sparsity.path=dense"]
    unsplit = smoke(tmp_path / "unsplit", *overrides)
    assert not any(taken)
    taken.clear()
    split = smoke(tmp_path / "split", *overrides, "train.micro_batch_size=4")
    # The second of two micro-batches finds a gradient, in 8 steps × 2 layers × 7 Linear layers.
    assert sum(map(bool, taken)) == len(taken) / 2 == 8 * 2 * 7
    for name in ("train/loss", "train/grad_norm"):
        assert column(split, name) == pytest.approx(column(unsplit, name), rel=0.02)
    assert not cast_cache._is_caching
