"""`train.recompute_dense_path` saves no hidden tensors for backward, and changes no result."""

import functools
from typing import NamedTuple

import pytest
import torch
from training_cases import assert_same_weights, column, saved_storages, smoke

from sparsetrain.config.load import load_config
from sparsetrain.models.build import config_from_settings
from sparsetrain.nn import SparsityController
from sparsetrain.ops import cast_cache
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.module import LanguageModel

TOKENS = 24
NEURONS = 512
LAYERS = 2
KEY = "train.recompute_dense_path=true"
CACHED_CASTS = "train.precision=bf16 train.micro_batch_size=4"


class Step(NamedTuple):
    saved_bytes: int
    results: dict


def run_step(*overrides, neurons=NEURONS):
    """Run two micro-batches, and count the bytes that the last one saves, besides the weights."""
    sizes = [f"model.intermediate_size={neurons}", f"model.layers={LAYERS}", "model.hidden_size=32"]
    defaults = ["train.accelerator=cpu", "train.compile=false", "sparsity.path=dense"]
    config = load_config("smoke", [*sizes, *defaults, "sparsity.coefficient=0.01", *overrides])
    architecture = config_from_settings(config.model, 64, eos_token_id=0, seq_len=TOKENS)
    hardware = choose_hardware(config.train)
    module = LanguageModel(config, architecture, None, hardware)
    controller = SparsityController(module, config.sparsity)
    if module._cached_weights:
        cast_cache.start_caching(module._cached_weights)
    try:
        for ids in torch.randint(64, (2, 1, TOKENS)).to(hardware.device):
            with (
                torch.autocast(ids.device.type, torch.bfloat16, hardware.precision == "bf16"),
                saved_storages(module) as saved,
            ):
                loss = module({"input_ids": ids, "labels": ids.roll(1)})
            controller.attach(loss).backward()
    finally:
        cast_cache.stop_caching()
    statistics = controller.step()
    results = {name: parameter.grad for name, parameter in module.named_parameters()}
    results |= {"loss": loss, "l1": statistics.l1, "nonzeros": statistics.nonzeros}
    return Step(sum(saved.values()), results)


@pytest.mark.parametrize(
    "case",
    [
        "",
        "model.gated=false model.activation=relu2",
        "train.precision=bf16",
        CACHED_CASTS,
    ],
)
def test_what_is_saved_does_not_grow_with_the_neurons_and_the_results_are_identical(case):
    plain = run_step(*case.split())
    recomputed = run_step(*case.split(), KEY)
    torch.testing.assert_close(recomputed.results, plain.results, rtol=0, atol=0)
    assert recomputed.saved_bytes == run_step(*case.split(), KEY, neurons=64).saved_bytes
    assert plain.saved_bytes - recomputed.saved_bytes >= 2 * LAYERS * TOKENS * NEURONS * 2


@pytest.mark.parametrize("case", ["", CACHED_CASTS])
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_compiled_layer_is_one_graph_that_saves_no_hidden_tensors(monkeypatch, case, device):
    # This backend decides what to save as Inductor does, but spends no time on C++.
    backend = "aot_eager_decomp_partition" if device == "cpu" else "inductor"
    compile_whole = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_whole)
    torch._dynamo.reset()
    overrides = [*case.split(), f"train.accelerator={device}", "train.compile=true"]
    plain = run_step(*overrides)
    recomputed = run_step(*overrides, KEY)
    torch._dynamo.reset()

    tolerance = 0.02 if case or device == "gpu" else 1e-6
    for name, expected in plain.results.items():
        assert (recomputed.results[name] - expected).norm() <= tolerance * expected.norm(), name
    # The gate's and up's outputs, at least, were saved, in two bytes or more.
    assert plain.saved_bytes - recomputed.saved_bytes >= 2 * LAYERS * TOKENS * NEURONS * 2
    assert recomputed.saved_bytes < plain.saved_bytes / 2


def test_the_sparse_path_is_not_recomputed():
    overrides = ["sparsity.path=sparse"]
    assert run_step(*overrides, KEY).saved_bytes == run_step(*overrides).saved_bytes


def test_the_key_may_change_on_resume_and_go_with_activation_checkpointing(tmp_path):
    common = ["data.seq_len=16", "optim.final_lr_fraction=1", "sparsity.path=dense"]
    expected = smoke(tmp_path / "plain", *common, "train.steps=3")
    smoke(tmp_path / "run", *common, "train.steps=1", KEY)
    smoke(tmp_path / "run", *common, "train.steps=2")
    both = [KEY, "train.activation_checkpointing=true", "train.slice_sparse_path=false"]
    metrics = smoke(tmp_path / "run", *common, "train.steps=3", *both)
    assert column(metrics, "train/loss") == column(expected, "train/loss")
    assert_same_weights(tmp_path / "run", tmp_path / "plain")
