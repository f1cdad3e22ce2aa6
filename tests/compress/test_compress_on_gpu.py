"""Whole jobs on a GPU, where only the kernels may run."""

import importlib

import pytest
import torch
from compress_cases import distance, hooked_hessians, perplexity, saved, token_ids
from models.tiny import tiny_model
from transformers import AutoModelForCausalLM

from sparsetrain import compress
from sparsetrain.compress import gptq

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    monkeypatch.setattr(gptq, "_round_in_torch", lambda *_: pytest.fail("rounded in plain torch"))
    gram = importlib.import_module("sparsetrain.ops.gram")
    monkeypatch.setattr(
        gram, "_has_kernels", lambda x, real=gram._has_kernels: real(x) or pytest.fail("no kernel")
    )
    monkeypatch.setattr(gram, "choose", lambda *_: "triangle")


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_model_is_quantized_by_the_kernels(tmp_path, family):
    saved(tmp_path / "model", family)
    held_out = token_ids(8, 32, seed=1)
    report = compress.quantize(
        tmp_path / "model", token_ids(32, 32), tmp_path / "out", group_size=8, eval_data=held_out
    )
    assert sum(layer.error for layer in report.layers) < sum(
        layer.rounding_error for layer in report.layers
    )
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert report.perplexity_after == pytest.approx(perplexity(loaded, held_out), rel=5e-3)


@pytest.mark.parametrize("sparsity", [0.75, "2:4"])
@pytest.mark.parametrize("method", ["magnitude", "wanda", "ria", "sparsegpt"])
def test_a_model_is_pruned_as_on_a_cpu(tmp_path, method, sparsity, monkeypatch):
    saved(tmp_path / "model", intermediate_size=200)
    options = {
        "method": method,
        "sparsity": sparsity,
        "eval_data": (held_out := token_ids(8, 32, seed=1)),
    }
    report = compress.prune(tmp_path / "model", token_ids(32, 32), tmp_path / "gpu", **options)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "gpu")
    assert report.perplexity_after == pytest.approx(perplexity(loaded, held_out), rel=1e-2)
    monkeypatch.undo()
    wanted = compress.prune(
        tmp_path / "model", token_ids(32, 32), tmp_path / "cpu", device="cpu", **options
    )
    assert [x.zeros for x in report.layers] == [x.zeros for x in wanted.layers]
    assert [x.error for x in report.layers[:7]] == pytest.approx(
        [x.error for x in wanted.layers[:7]], rel=0.1
    )


def test_sparse_activations_reach_the_twell_kernels(tmp_path, monkeypatch):
    from sparsetrain.kernels.gram import gram_twell

    model, calls, real = (
        tiny_model(intermediate_size=512, mlp_bias=True).eval(),
        [],
        gram_twell.gram_twell,
    )
    model.model.layers[0].mlp.gate_proj.bias.data.fill_(-2.2)
    monkeypatch.setattr(gram_twell, "gram_twell", lambda *arguments: calls.append(real(*arguments)))
    found, name = (
        compress.compute_hessians(model, token_ids(), tmp_path),
        "model.layers.0.mlp.down_proj",
    )
    assert len(calls) == 1
    model.save_pretrained(tmp_path / "model")
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16).cuda()
    assert distance(found[name].matrix, hooked_hessians(narrow, token_ids())[name]) < 1e-5


def test_memory_does_not_grow_with_depth(tmp_path):
    peaks = []
    for at, depth in enumerate((2, 2, 8)):  # the first makes the libraries' workspaces
        saved(
            tmp_path / f"model{at}",
            num_hidden_layers=depth,
            hidden_size=256,
            intermediate_size=1024,
        )
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compress.quantize(
            tmp_path / f"model{at}", token_ids(), tmp_path / f"out{at}", group_size=16
        )
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] < 1.02 * peaks[1]
