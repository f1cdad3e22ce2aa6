"""`evaluate` and `sparsetrain eval`, against the loss of stock `transformers`."""

import gzip
import json
import math

import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
import typer
from models.tiny import TEXT, tiny_config, tiny_model, tiny_tokenizer
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.evaluate import evaluate as eval_command
from sparsetrain.data.corpus import TextStream
from sparsetrain.inference.evaluate import context_length, evaluate
from sparsetrain.models import patch
from sparsetrain.models.save import save_model

# The last two scale or cap their logits after the head, so that it cannot run in chunks.
MODELS = {
    "llama": {},
    "opt": {"word_embed_proj_dim": 8},
    "gpt2": {},
    "granite": {"logits_scaling": 4.0},
    "gemma2": {"final_logit_softcapping": 2.0},
}


@torch.no_grad()
def reference_loss(model, ids, seq_len):
    """Return the mean loss of `ids` after the BOS token 0, one sequence at a time."""
    tokens = torch.tensor([0, *ids])
    total = 0.0
    for start in range(0, len(ids), seq_len):
        span = tokens[start : start + seq_len + 1]
        logits = model.eval()(span[None, :-1]).logits[0]
        total += F.cross_entropy(logits, span[1:], reduction="sum").item()
    return total / len(ids)


@pytest.fixture
def small_chunks(monkeypatch):
    """Compute the logits of five tokens at a time."""
    monkeypatch.setattr("sparsetrain.inference.evaluate._LOGITS_PER_CHUNK", 320 * 5)


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    return str(tmp_path / "book.txt")


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(("seq_len", "batch_size"), [(None, None), (7, 3), (1, 50)])
def test_every_token_is_scored_once(family, seq_len, batch_size, book, small_chunks):
    model = tiny_model(family, **MODELS[family])
    tokenizer = tiny_tokenizer()
    result = evaluate(model, tokenizer, TextStream(book), seq_len=seq_len, batch_size=batch_size)
    assert model.training
    ids = tokenizer(TEXT).input_ids
    assert result.tokens == len(ids)
    assert result.seq_len == (seq_len or 32)
    assert result.loss == pytest.approx(reference_loss(model, ids, result.seq_len), rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(result.loss))


def test_the_head_sees_a_chunk_at_a_time(book, small_chunks):
    model = tiny_model()
    sizes = []
    patch(model)
    model.lm_head.register_forward_hook(lambda module, args, output: sizes.append(output.numel()))
    evaluate(model, tiny_tokenizer(), TextStream(book))
    assert max(sizes) == 320 * 5


def test_short_texts_documents_and_samples(tmp_path, book):
    model = tiny_model()
    tokenizer = tiny_tokenizer()
    (tmp_path / "short.txt").write_text("a")
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(b'{"body": "fox"}\n{"body": "dog"}\n'))
    documents = TextStream(str(tmp_path / "rows.jsonl.gz"), "body")
    for text, samples, ids in [
        (TextStream(str(tmp_path / "short.txt")), None, tokenizer("a").input_ids),
        (documents, 9, tokenizer("fox<|endoftext|>dog").input_ids),
        (TextStream(book), 2, tokenizer(TEXT).input_ids[:64]),
    ]:
        result = evaluate(model, tokenizer, text, samples=samples)
        assert result.tokens == len(ids)
        assert result.loss == pytest.approx(reference_loss(model, ids, 32), rel=1e-5)


def test_models_that_cannot_score_the_text(book):
    with pytest.raises(UserError, match=r"--seq-len is 33.* 32 "):
        evaluate(tiny_model(), tiny_tokenizer(), TextStream(book), seq_len=33)
    with pytest.raises(UserError, match=r"tokenizer has .* 100"):
        evaluate(tiny_model(vocab_size=100), tiny_tokenizer(), TextStream(book))
    model = tiny_model()
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(UserError, match="loss is nan"):
        evaluate(model, tiny_tokenizer(), TextStream(book))


def run_command(*arguments):
    app = typer.Typer()
    app.command()(eval_command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_command_prints_json_or_a_sentence(tmp_path, book):
    model = tiny_model("qwen2")
    tokenizer = tiny_tokenizer()
    save_model(model, tokenizer, tmp_path / "model")
    arguments = (tmp_path / "model", "--data", book, "--device", "cpu")
    result = json.loads(run_command(*arguments, "--json").stdout)
    expected = reference_loss(model, tokenizer(TEXT).input_ids, 32)
    assert result["loss"] == pytest.approx(expected, rel=1e-5)
    assert run_command(*arguments).stdout.startswith(f"Perplexity {result['perplexity']:,.3f}")


@pytest.mark.parametrize("name", ["rows.txt", "rows.jsonl", "rows.parquet"])
def test_the_wikitext_protocol_scores_windows_of_the_joined_rows(tmp_path, name):
    rows = 4 * ["", " = A fox = \n", "", "", " The quick brown fox <|endoftext|> jumps . \n"]
    (tmp_path / "rows.txt").write_text("".join(row or " \n" for row in rows))
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), tmp_path / "rows.parquet")
    model = tiny_model().eval()
    tokenizer = tiny_tokenizer()
    save_model(model, tokenizer, tmp_path / "model")

    ids = tokenizer("\n\n".join(rows), return_tensors="pt").input_ids[0]
    assert len(ids) % 13
    windows = ids[: len(ids) // 13 * 13].view(-1, 13)
    arguments = (tmp_path / "model", "--data", tmp_path / name, "--protocol", "wikitext", "--json")
    for samples, expected in [((), windows), (("--samples", 2), windows[:2])]:
        output = run_command(*arguments, "--device", "cpu", "--seq-len", 13, *samples).stdout
        result = json.loads(output)
        assert result["tokens"] == 12 * len(expected)
        assert result["loss"] == pytest.approx(model(expected, labels=expected).loss.item(), 1e-5)

    (tmp_path / "short.txt").write_text("The dog.")
    with pytest.raises(UserError, match="window of 32"):
        run_command(tmp_path / "model", "--data", tmp_path / "short.txt", "--protocol", "wikitext")


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}, 32),
        ({"rope_type": "linear", "factor": 2.0}, 64),
        ({"rope_type": "dynamic", "factor": 2.0}, 64),
        ({"rope_type": "default"}, 32),
    ],
)
def test_scaled_rope_lengthens_the_context(rope, expected):
    assert context_length(tiny_config(rope_parameters=rope | {"rope_theta": 1e4})) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.txt"], r"missing\.txt.* exist"),
        (["--data", "blank.txt"], "empty"),
        (["--data", "rows.jsonl"], "--text-field.*texts"),
        (["--data", "book.txt", "--device", "tpu"], "--device.*tpu"),
        (["--data", "book.txt", "--device", "cuda:99"], "cuda:99.*CUDA"),
        (["--data", "book.txt", "--dtype", "bf61"], "--dtype.*bf61"),
    ],
)
def test_mistakes_are_found_before_the_model_is_opened(
    arguments, message, tmp_path, book, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "rows.jsonl").write_text('{"texts": "a"}')
    with pytest.raises(UserError, match=message):
        run_command("./no-model", *arguments)
