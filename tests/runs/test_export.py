"""From a run to a folder that stock transformers loads."""

import json
import subprocess
import sys

import pytest
import torch
from compress_cases import TEXT, saved
from rank_cases import twisted, under
from training_cases import contents, smoke
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparsetrain import UserError, compress
from sparsetrain.runs.export import export
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.origin import Origin

WITHOUT_US = """
import sys, transformers
sys.modules["sparsetrain"] = sys.modules["deepspeed"] = None
print(transformers.pipeline("text-generation", "model")("import", max_new_tokens=2)[0]["generated_text"])
"""


def assert_computes_the_logged_loss(out, run, table):
    model, found = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(found.values())
    corpus = Origin(RunFolder(run).config()).corpus()
    batch = corpus.validation.batch(range(min(16, sum(corpus.validation.sizes))))
    logits = model(batch["input_ids"]).logits
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"])
    assert table[-1]["val/loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert torch.equal(open_model(run)(batch["input_ids"]).logits, logits)
    text = "def f(x):\n    return 12345 + x  # It's café"
    assert (
        AutoTokenizer.from_pretrained(out)(text)["input_ids"] == corpus.tokenizer(text)["input_ids"]
    )
    return model


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("tied", [True, False])
def test_any_strategy_with_and_without_tied_embeddings(tmp_path, pair, strategy, tied):
    overrides = [
        *under(strategy, tmp_path),
        f"model.tie_embeddings={tied}",
        "sparsity.path=sparse",
        "train.steps=3",
    ]
    table, _ = pair(twisted, tmp_path / "run", *overrides)
    assert "step 3" in export(str(tmp_path / "run"), tmp_path / "out", None)
    model = assert_computes_the_logged_loss(tmp_path / "out", tmp_path / "run", table)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize(
    ("override", "kind", "activation"),
    [
        ("model.gated=false", "ArceeForCausalLM", "relu"),
        ("model.ffn=silu", "LlamaForCausalLM", "silu"),
        ("model.config={}", "Qwen2ForCausalLM", "relu"),
    ],
)
def test_the_class_and_activation_are_the_true_ones(tmp_path, override, kind, activation):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    (tmp_path / "config.json").write_text(
        json.dumps(sizes | {"model_type": "qwen2", "num_key_value_heads": 1})
    )
    table = smoke(tmp_path / "run", override.format(tmp_path))
    export(str(tmp_path / "run"), tmp_path / "out", None)
    config = assert_computes_the_logged_loss(tmp_path / "out", tmp_path / "run", table).config
    assert (config.architectures, config.hidden_act) == ([kind], activation)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    smoke(folder)
    return folder


def test_the_commands_and_then_transformers_alone(tmp_path, run):
    def call(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
        )

    call("-m", "sparsetrain", "export", run, "--out", "model")
    assert call("-c", WITHOUT_US).stdout.startswith("import")
    (tmp_path / "text.txt").write_text("import os\n" * 50)
    result = json.loads(
        call("-m", "sparsetrain", "eval", run, "--data", "text.txt", "--json").stdout
    )
    assert 1 < result["perplexity"] < 512


def test_an_earlier_checkpoint_in_16_bits(tmp_path, run):
    assert "step 5 of" in export(
        str(run / "checkpoints/step-00000005.ckpt"), tmp_path, torch.bfloat16
    )
    head = AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight
    assert torch.equal(
        head, open_model(run / "checkpoints/step-00000005.ckpt").lm_head.weight.bfloat16()
    )
    assert not torch.equal(head, open_model(run).lm_head.weight.bfloat16())


def test_refusals_change_nothing(tmp_path, run):
    before = contents(run)
    (tmp_path / "step-00000001.ckpt").touch()
    for source, out, message in [
        (run, run, "not an empty folder"),
        (tmp_path / "nowhere", tmp_path / "out", "does not exist"),
        (tmp_path / "step-00000001.ckpt", tmp_path / "out", "not among a run's checkpoints"),
    ]:
        with pytest.raises(UserError, match=message):
            export(str(source), out, None)
    assert contents(run) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("family", "symmetric"), [("llama", False), ("mixtral", True)])
def test_a_quantized_model_becomes_a_plain_one(tmp_path, family, symmetric):
    saved(tmp_path / "model", family)
    compress.quantize(
        tmp_path / "model",
        TEXT,
        tmp_path / "q",
        samples=4,
        seq_len=16,
        symmetric=symmetric,
        allow_rounding=True,
    )
    export(str(tmp_path / "q"), tmp_path / "out", None)
    plain, found = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(found.values())
    assert "quantization" not in (tmp_path / "out/config.json").read_text()
    ids, quantized = torch.arange(8)[None], open_model(tmp_path / "q")
    assert all(
        torch.equal(weight, quantized.get_parameter(name))
        for name, weight in plain.named_parameters()
    )
    torch.testing.assert_close(plain(ids).logits, quantized(ids).logits)


def test_paths_that_nearly_name_a_model(tmp_path):
    smoke(run := tmp_path / "runs/first", "train.steps=2")
    assert "step 2" in export(str(run / "checkpoints/step-2.ckpt"), tmp_path / "out", None)
    for source, message in [
        (run / "checkpoints/step-3.ckpt", r"has the steps \[2\]"),
        (run / "model", f"only a part of a run. Name {run}"),
        (run / "checkpoints", "only a part of a run"),
        (run.parent, f"Did you mean {run}"),
    ]:
        with pytest.raises(UserError, match=message):
            open_model(source)
    next(run.glob("checkpoints/*")).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"damaged.*The run has no other"):
        open_model(run)
