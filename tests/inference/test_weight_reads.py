"""The dry run that finds the layers whose `weight` another module reads."""

import copy

import pytest
import torch
from generation_cases import pruned_model
from transformers.models.llama.modeling_llama import LlamaMLP

import sparsetrain
from sparsetrain.inference.packing import weight_reads
from sparsetrain.inference.packing.weight_reads import find_weight_reads


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(weight_reads.log, "handlers", [caplog.handler])
    return caplog


def layers_left_dense_for_a_read(model):
    skipped = sparsetrain.pack(model).skipped
    return {name.rpartition(".")[2] for name, why in skipped.items() if "reads its weight" in why}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", set()),
        ("gpt2", set()),
        ("mamba", {"x_proj", "dt_proj", "out_proj"}),
        ("rwkv", {"output", "value"}),
        ("bloom", {"dense", "dense_4h_to_h"}),
    ],
)
def test_stock_families(family, expected, logged):
    assert layers_left_dense_for_a_read(pruned_model(family)) == expected
    assert "dry run" not in logged.text


@pytest.mark.parametrize(
    "is_read",
    [
        pytest.param(lambda mlp, x: not mlp.training and x.shape[1] > 1, id="prefill"),
        pytest.param(lambda mlp, x: x.shape[1] == 1, id="decode step"),
        pytest.param(lambda mlp, x: mlp.training, id="training"),
    ],
)
def test_a_users_module_that_reads_in_one_mode_only(is_read):
    class ReadingMLP(LlamaMLP):
        def forward(self, x):
            if is_read(self, x):
                x = x.to(self.down_proj.weight.dtype)
            return super().forward(x)

    model = pruned_model()
    model.model.layers[1].mlp.__class__ = ReadingMLP
    assert layers_left_dense_for_a_read(model) == {"down_proj"}


def test_the_dry_run_leaves_no_trace():
    """RWKV's own forward pass would divide its weights in place."""
    model = pruned_model("rwkv", rescale_every=1)
    hook_calls = []
    for module in model.modules():
        module.register_forward_hook(lambda *_: hook_calls.append(1))
    state_before = copy.deepcopy(model.state_dict())
    assert {"output", "value"} <= find_weight_reads(model)
    torch.testing.assert_close(model.state_dict(), state_before, rtol=0, atol=0)
    assert not model.rwkv.layers_are_rescaled
    assert not hook_calls
    assert not any(module.training for module in model.modules())

    model_with_dropout = pruned_model(attention_dropout=0.5)
    rng_state = torch.get_rng_state()
    find_weight_reads(model_with_dropout)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_it_runs_on_a_packed_model_and_needs_no_values(family, logged):
    model = pruned_model(family, "relu", spare=("mlp", "fc"))
    sparsetrain.pack(model)
    assert find_weight_reads(model.to("meta")) == set()
    assert "dry run" not in logged.text


def test_a_failed_dry_run_is_reported_and_the_model_is_still_packed(logged):
    class FailingMLP(LlamaMLP):
        def forward(self, x):
            raise RuntimeError("needs a GPU")

    model = pruned_model()
    model.model.layers[0].mlp.__class__ = FailingMLP
    assert len(sparsetrain.pack(model).swapped) == 14
    assert "dry run of LlamaForCausalLM" in logged.text
    assert "needs a GPU" in logged.text
