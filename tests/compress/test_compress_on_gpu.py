"""Whole compression jobs on a GPU, where only the kernels may run."""

import importlib

import pytest
import torch
from compress_cases import (
    perplexity,
    reference_hessians,
    relative_distance,
    save_tiny_model,
    token_ids,
)
from models.tiny import tiny_model
from transformers import AutoModelForCausalLM

from sparsetrain import compress
from sparsetrain.compress.quantization import gptq

pytestmark = pytest.mark.gpu

HELD_OUT = token_ids(8, 32, seed=1)


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    """Fail the test if GPTQ or `ops.gram` falls back to its PyTorch reference."""
    monkeypatch.setattr(gptq, "_round_columns_reference", lambda *_: pytest.fail("no GPTQ kernel"))

    gram = importlib.import_module("sparsetrain.ops.gram")
    has_kernels = gram._has_kernels

    def require_kernels(x):
        return has_kernels(x) or pytest.fail("no gram kernel")

    monkeypatch.setattr(gram, "_has_kernels", require_kernels)
    monkeypatch.setattr(gram, "choose_path", lambda *_: "triangle")


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_model_is_quantized_by_the_kernels(tmp_path, family):
    save_tiny_model(tmp_path / "model", family)
    report = compress.quantize(
        tmp_path / "model", token_ids(32, 32), tmp_path / "out", group_size=8, eval_data=HELD_OUT
    )
    gptq_error = sum(layer.error for layer in report.layers)
    rounding_error = sum(layer.rounding_error for layer in report.layers)
    assert gptq_error < rounding_error
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=5e-3)


def test_matching_in_bf16_keeps_the_predictions_closer_than_plain_gptq(tmp_path, llama):
    def distance(name, **options):
        out = tmp_path / name
        compress.quantize(llama.folder, token_ids(32, 32), out, bits=3, group_size=8, **options)
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(out)(HELD_OUT).logits
            return relative_distance(logits, llama.model(HELD_OUT).logits)

    assert distance("default") < distance("plain", match_original=False)


@pytest.mark.parametrize("sparsity", [0.75, "2:4"])
@pytest.mark.parametrize("method", ["magnitude", "wanda", "ria", "sparsegpt"])
def test_a_model_is_pruned_as_on_a_cpu(tmp_path, method, sparsity, monkeypatch):
    save_tiny_model(tmp_path / "model", intermediate_size=200)

    def prune(out, device):
        return compress.prune(
            tmp_path / "model",
            token_ids(32, 32),
            out,
            method=method,
            sparsity=sparsity,
            eval_data=HELD_OUT,
            device=device,
        )

    on_gpu = prune(tmp_path / "gpu", "auto")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "gpu")
    assert on_gpu.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-2)

    monkeypatch.undo()
    on_cpu = prune(tmp_path / "cpu", "cpu")
    assert [layer.zeros for layer in on_gpu.layers] == [layer.zeros for layer in on_cpu.layers]
    # Only the seven layers of the first block have the same inputs on both devices.
    gpu_errors = [layer.error for layer in on_gpu.layers[:7]]
    cpu_errors = [layer.error for layer in on_cpu.layers[:7]]
    if method == "magnitude":
        assert gpu_errors == cpu_errors == [None] * 7  # It has no Hessians to measure errors with.
    else:
        assert gpu_errors == pytest.approx(cpu_errors, rel=0.1)


def test_sparse_activations_reach_the_twell_kernels(tmp_path, monkeypatch):
    from sparsetrain.kernels.gram import gram_twell

    model = tiny_model(intermediate_size=512, mlp_bias=True).eval()
    model.model.layers[0].mlp.gate_proj.bias.data.fill_(-2.2)  # Few of its neurons then fire.
    calls = []
    launch = gram_twell.gram_twell

    def count_launch(*arguments, **keywords):
        calls.append(launch(*arguments, **keywords))

    monkeypatch.setattr(gram_twell, "gram_twell", count_launch)
    stored = compress.compute_hessians(model, token_ids(), tmp_path)
    assert len(calls) == 1

    model.save_pretrained(tmp_path / "model")
    in_bf16 = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16).cuda()
    name = "model.layers.0.mlp.down_proj"
    expected = reference_hessians(in_bf16, token_ids())[name]
    assert relative_distance(stored[name].matrix, expected) < 1e-5


def test_memory_does_not_grow_with_depth(tmp_path):
    def peak_memory(name, depth):
        folder = tmp_path / name
        save_tiny_model(folder, num_hidden_layers=depth, hidden_size=256, intermediate_size=1024)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compress.quantize(folder, token_ids(), tmp_path / f"{name}-int4", group_size=16)
        return torch.cuda.max_memory_allocated() - before

    peak_memory("warm-up", 2)  # The first job allocates the libraries' workspaces.
    shallow = peak_memory("shallow", 2)
    assert peak_memory("deep", 8) < 1.02 * shallow
