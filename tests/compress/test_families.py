"""Each writing command's output loads whole in its source's class, and scores what was reported.

By default this takes a sample of the families. SWEEP=all takes every one in `family_cases.py`.
"""

import os

import pytest
import torch
import torch.nn.functional as F
import transformers
from compress_cases import ReferenceThresholds, read_tensors, token_ids
from family_cases import FAMILIES, tiny_family_model
from models.tiny import tiny_tokenizer

from sparsetrain import compress
from sparsetrain.models import load_model
from sparsetrain.runs.export import export_model

SAMPLE = ["qwen3", "deepseek_v3", "nemotron_h", "gemma3", "qwen3_5_moe", "llama4", "mistral3"]
SAMPLE += ["olmo_hybrid"]  # Loading merges its convolutions.
HELD_OUT = token_ids(2, seed=1)
# Mamba does not call its dt_proj as a Linear.
SKIP = {"mamba": ["dt_proj"], "jamba": ["dt_proj"]}


@torch.no_grad()
def perplexity(model):
    logits = model(input_ids=HELD_OUT[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), HELD_OUT[:, 1:].flatten()).exp().item()


def load_whole(folder, source):
    model, problems = type(source).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    assert model.config.architectures == [type(source).__name__]
    return model


@pytest.mark.parametrize("family", FAMILIES if os.environ.get("SWEEP") == "all" else SAMPLE)
def test_every_output_is_the_whole_model(tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This release of transformers has no {family}.")
    source = tiny_family_model(family)
    source.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    before = perplexity(source)

    def run(command, model, out, **options):
        shared = {"eval_data": HELD_OUT, "skip": SKIP.get(family, ()), "device": "cpu"}
        return command(tmp_path / model, token_ids(), tmp_path / out, **shared | options)

    pruned = run(compress.prune, "model", "pruned", allow_magnitude=True)
    quantized = run(compress.quantize, "model", "quantized", allow_rounding=True)
    for name, report in [("pruned", pruned), ("quantized", quantized)]:
        assert report.perplexity_before == pytest.approx(before, rel=1e-4)
        assert report.perplexity_after != report.perplexity_before
        after = pytest.approx(report.perplexity_after, rel=1e-4)
        assert perplexity(load_whole(tmp_path / name, source)) == after
    assert perplexity(load_model(tmp_path / "quantized")) == after

    thresholded = run(compress.calibrate_thresholds, "quantized", "thresholded")
    assert thresholded.perplexity_before == after
    assert perplexity(load_whole(tmp_path / "thresholded", source)) == after
    model = load_model(tmp_path / "thresholded")
    applied = ReferenceThresholds(model)
    assert perplexity(model) == pytest.approx(thresholded.perplexity_after, rel=1e-3)
    assert len(applied.by_layer()) == len(thresholded.layers) > 0

    export_model(str(tmp_path / "quantized"), tmp_path / "unpacked", None)
    assert perplexity(load_whole(tmp_path / "unpacked", source)) == after

    export_model(str(tmp_path / "model"), tmp_path / "exported", None)
    load_whole(tmp_path / "exported", source)
    for copy, original in [("exported", "model"), ("thresholded", "quantized")]:
        tensors = [read_tensors(tmp_path / name) for name in (copy, original)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert read_tensors(tmp_path / "pruned").keys() == read_tensors(tmp_path / "model").keys()
