"""`sparsetrain export`: from a run to a folder that stock transformers loads."""

import json
import re
import subprocess
import sys

import pytest
import torch
from compress_cases import TEXT, save_tiny_model
from models.tiny import tiny_config, tiny_model, tiny_tokenizer
from rank_cases import strategy_overrides, train_patched
from training_cases import contents, smoke
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from sparsetrain import UserError, compress
from sparsetrain.cli.main import app
from sparsetrain.runs.export import export_model, llama_cpp_warning
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.inputs import RunInputs

GENERATE_WITHOUT_SPARSETRAIN = """
import sys, transformers
sys.modules["sparsetrain"] = sys.modules["deepspeed"] = None
generate = transformers.pipeline("text-generation", "model")
print(generate("import", max_new_tokens=2)[0]["generated_text"])
"""


def assert_computes_the_logged_loss(out, run, metrics):
    """Check the export in `out` against its run's last validation, and return its model."""
    model, loading_info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading_info.values())
    corpus = RunInputs(RunFolder(run).config()).corpus()
    batch = corpus.validation.batch(range(min(16, sum(corpus.validation.sizes))))
    logits = model(batch["input_ids"]).logits
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"])
    assert metrics[-1]["val/loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert torch.equal(open_model(run)(batch["input_ids"]).logits, logits)
    text = "def f(x):\n    return 12345 + x  # It's café"
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer(text)["input_ids"] == corpus.tokenizer(text)["input_ids"]
    return model


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("tied", [True, False])
def test_any_strategy_with_and_without_tied_embeddings(tmp_path, pair, strategy, tied):
    overrides = [
        *strategy_overrides(strategy, tmp_path),
        f"model.tie_embeddings={tied}",
        "sparsity.path=sparse",
        "train.steps=3",
    ]
    metrics, _ = pair(train_patched, tmp_path / "run", *overrides)
    assert "step 3" in export_model(str(tmp_path / "run"), tmp_path / "out", None)
    model = assert_computes_the_logged_loss(tmp_path / "out", tmp_path / "run", metrics)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize(
    ("overrides", "class_name", "activation"),
    [
        ("model.gated=false", "ArceeForCausalLM", "relu"),
        ("model.gated=false model.activation=relu2", "ArceeForCausalLM", "relu2"),
        ("model.config={} model.activation=relu2", "Qwen2ForCausalLM", "relu2"),
        ("model.ffn=silu", "LlamaForCausalLM", "silu"),
        ("model.config={}", "Qwen2ForCausalLM", "relu"),
    ],
)
def test_the_class_and_activation_are_the_true_ones(tmp_path, overrides, class_name, activation):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    (tmp_path / "config.json").write_text(
        json.dumps(sizes | {"model_type": "qwen2", "num_key_value_heads": 1})
    )
    metrics = smoke(tmp_path / "run", *[item.format(tmp_path) for item in overrides.split()])
    export_model(str(tmp_path / "run"), tmp_path / "out", None)
    config = assert_computes_the_logged_loss(tmp_path / "out", tmp_path / "run", metrics).config
    assert config.architectures == [class_name]
    assert config.hidden_act == activation


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    smoke(folder)
    return folder


def test_the_command_writes_a_model_that_runs_without_sparsetrain(tmp_path, run):
    def python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
        )

    python("-m", "sparsetrain", "export", run, "--out", "model")
    assert python("-c", GENERATE_WITHOUT_SPARSETRAIN).stdout.startswith("import")
    (tmp_path / "text.txt").write_text("import os\n" * 50)
    evaluation = python("-m", "sparsetrain", "eval", run, "--data", "text.txt", "--json")
    assert 1 < json.loads(evaluation.stdout)["perplexity"] < 512


def test_an_earlier_checkpoint_in_bf16(tmp_path, run):
    checkpoint = run / "checkpoints/step-00000005.ckpt"
    assert "step 5 " in export_model(str(checkpoint), tmp_path, torch.bfloat16)
    head = AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight
    assert torch.equal(head, open_model(checkpoint).lm_head.weight.bfloat16())
    assert not torch.equal(head, open_model(run).lm_head.weight.bfloat16())


def test_the_last_line_warns_that_llama_cpp_would_run_a_relu_model_as_silu(tmp_path, run):
    result = CliRunner().invoke(app, ["export", str(run), "--out", str(tmp_path / "out")])
    assert result.exit_code == 0
    *_, written, warning = result.stdout.splitlines()
    assert "step 6 " in written
    assert re.match(r"Warning: llama\.cpp .* ReLU .* SiLU.* ruins", warning)


@pytest.mark.parametrize(
    ("family", "activation", "runs_as"),
    [
        ("mistral", "relu", "SiLU"),
        ("qwen2", "relu", "SiLU"),
        ("qwen3", "relu", "SiLU"),
        ("llama", "relu2", "SiLU"),
        ("arcee", "relu", "squared ReLU"),
    ],
)
def test_the_warning_names_the_activation_that_llama_cpp_uses(family, activation, runs_as):
    assert f" as {runs_as}" in llama_cpp_warning(tiny_config(family, activation))


@pytest.mark.parametrize(
    ("family", "activation"), [("llama", "silu"), ("opt", "relu"), ("arcee", "relu2")]
)
def test_a_model_that_is_not_affected_gets_no_llama_cpp_warning(tmp_path, family, activation):
    tiny_model(family, activation).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    message = export_model(str(tmp_path / "model"), tmp_path / "out", None)
    assert len(message.splitlines()) == 1
    assert "llama.cpp" not in message


def test_refusals_change_nothing(tmp_path, run):
    before = contents(run)
    (tmp_path / "step-00000001.ckpt").touch()
    for source, out, pattern in [
        (run, run, "empty folder"),
        (tmp_path / "nowhere", tmp_path / "out", "nowhere.* exist"),
        (tmp_path / "step-00000001.ckpt", tmp_path / "out", r"step-00000001\.ckpt .*checkpoints"),
    ]:
        with pytest.raises(UserError, match=pattern):
            export_model(str(source), out, None)
    assert contents(run) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("family", "symmetric"), [("llama", False), ("mixtral", True)])
def test_a_quantized_model_becomes_a_plain_one(tmp_path, family, symmetric):
    save_tiny_model(tmp_path / "model", family)
    compress.quantize(
        tmp_path / "model",
        TEXT,
        tmp_path / "q",
        samples=4,
        seq_len=16,
        symmetric=symmetric,
        allow_rounding=True,
    )
    export_model(str(tmp_path / "q"), tmp_path / "out", None)
    plain, loading_info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(loading_info.values())
    assert "quantization" not in (tmp_path / "out/config.json").read_text()
    ids = torch.arange(8)[None]
    quantized = open_model(tmp_path / "q")
    assert all(
        torch.equal(weight, quantized.get_parameter(name))
        for name, weight in plain.named_parameters()
    )
    torch.testing.assert_close(plain(ids).logits, quantized(ids).logits)


def test_paths_that_nearly_name_a_model(tmp_path):
    run = tmp_path / "runs/first"
    smoke(run, "train.steps=2")
    assert "step 2" in export_model(str(run / "checkpoints/step-2.ckpt"), tmp_path / "out", None)
    for source, pattern in [
        (run / "checkpoints/step-3.ckpt", r"steps \[2\]"),
        (run / "model", rf"part of a run.* {run}\."),
        (run / "checkpoints", "part of a run"),
        (run.parent, f" {run}"),
    ]:
        with pytest.raises(UserError, match=pattern):
            open_model(source)
    next(run.glob("checkpoints/*")).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"damaged.*no earlier"):
        open_model(run)
