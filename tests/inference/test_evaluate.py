"""Perplexity against stock `transformers`, one sequence at a time."""

import gzip
import json
import math

import pytest
import torch
import torch.nn.functional as F
import typer
from models.tiny import TEXT, tiny_model, tiny_tokenizer
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.evaluate import evaluate as command
from sparsetrain.data.stream import Text
from sparsetrain.inference import logits
from sparsetrain.inference.evaluate import evaluate
from sparsetrain.models import patch
from sparsetrain.models.save import save_model

MODELS = {
    "llama": {},
    "opt": {"word_embed_proj_dim": 8},
    "gpt2": {},
    "granite": {"logits_scaling": 4.0},
    "gemma2": {"final_logit_softcapping": 2.0},
}


@torch.no_grad()
def by_the_book(model, ids, seq_len):
    stream, total = torch.tensor([0, *ids]), 0.0
    for at in range(0, len(ids), seq_len):
        span = stream[at : at + seq_len + 1]
        total += F.cross_entropy(
            model.eval()(span[None, :-1]).logits[0], span[1:], reduction="sum"
        ).item()
    return total / len(ids)


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    return str(tmp_path / "book.txt")


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(("seq_len", "batch_size"), [(None, None), (7, 3), (1, 50)])
def test_every_token_is_scored_once(family, seq_len, batch_size, book, monkeypatch):
    monkeypatch.setattr(logits, "LOGITS_PER_CHUNK", 320 * 5)
    model, tokenizer = tiny_model(family, **MODELS[family]), tiny_tokenizer()
    result = evaluate(model, tokenizer, Text(book), seq_len=seq_len, batch_size=batch_size)
    assert model.training
    ids = tokenizer(TEXT).input_ids
    assert (result.tokens, result.seq_len) == (len(ids), seq_len or 32)
    assert result.loss == pytest.approx(by_the_book(model, ids, result.seq_len), rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(result.loss))


def test_the_head_sees_a_chunk_at_a_time(book, monkeypatch):
    monkeypatch.setattr(logits, "LOGITS_PER_CHUNK", 320 * 5)
    model, sizes = tiny_model(), []
    patch(model)
    model.lm_head.register_forward_hook(lambda module, args, output: sizes.append(output.numel()))
    evaluate(model, tiny_tokenizer(), Text(book))
    assert max(sizes) == 320 * 5


def test_short_texts_documents_and_samples(tmp_path, book):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    (tmp_path / "short.txt").write_text("a")
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(b'{"body": "fox"}\n{"body": "dog"}\n'))
    for text, samples, ids in [
        (Text(str(tmp_path / "short.txt")), None, tokenizer("a").input_ids),
        (
            Text(str(tmp_path / "rows.jsonl.gz"), "body"),
            9,
            tokenizer("fox<|endoftext|>dog").input_ids,
        ),
        (Text(book), 2, tokenizer(TEXT).input_ids[:64]),
    ]:
        result = evaluate(model, tokenizer, text, samples=samples)
        assert (result.tokens, result.loss) == (
            len(ids),
            pytest.approx(by_the_book(model, ids, 32), rel=1e-5),
        )


def test_models_that_cannot_score_the_text(book):
    with pytest.raises(UserError, match="only 32 positions"):
        evaluate(tiny_model(), tiny_tokenizer(), Text(book), seq_len=33)
    with pytest.raises(UserError, match="but the model only 100"):
        evaluate(tiny_model(vocab_size=100), tiny_tokenizer(), Text(book))
    model = tiny_model()
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(UserError, match="The loss is nan"):
        evaluate(model, tiny_tokenizer(), Text(book))


def call(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def test_the_command(tmp_path, book):
    model, tokenizer = tiny_model("qwen2"), tiny_tokenizer()
    save_model(model, tokenizer, tmp_path / "model")
    arguments = (tmp_path / "model", "--data", book, "--device", "cpu")
    result = json.loads(call(*arguments, "--json").stdout)
    assert result["loss"] == pytest.approx(
        by_the_book(model, tokenizer(TEXT).input_ids, 32), rel=1e-5
    )
    assert call(*arguments).stdout.startswith(f"Perplexity {result['perplexity']:,.3f}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.txt"], "missing.txt does not exist"),
        (["--data", "blank.txt"], "documents are empty"),
        (["--data", "rows.jsonl"], "Set --text-field. Did you mean texts"),
        (["--data", "book.txt", "--device", "tpu"], "--device must be"),
        (["--data", "book.txt", "--device", "cuda:99"], "CUDA device"),
        (["--data", "book.txt", "--dtype", "bf61"], "There is no --dtype"),
    ],
)
def test_mistakes_are_found_before_the_model_is_looked_for(
    arguments, message, tmp_path, book, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "rows.jsonl").write_text('{"texts": "a"}')
    with pytest.raises(UserError, match=message):
        call("./no-model", *arguments)
