"""`sparsetrain bench serve`."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.main import app

pytest.importorskip("uvicorn")
from sparsetrain.bench.models import serve

SIZES = "--shape tiny --bits 4 --prompt-tokens 5 --new-tokens 6 --rounds 1 --json"


def bench(arguments):
    return CliRunner().invoke(app, ["bench", "serve", *SIZES.split(), *arguments.split()])


@pytest.fixture
def clients_in_threads(monkeypatch):
    """Save the time that a new process needs for its imports."""
    monkeypatch.setattr(serve, "ProcessPoolExecutor", lambda jobs, _: ThreadPoolExecutor(jobs))


def dense_layer_count(row):
    return sum(count for kernel, count in row["kernels"].items() if kernel.startswith("dense"))


def check_report(result, client_counts):
    assert result.exit_code == 0, result.exception
    report = json.loads(result.stdout)
    rows = {(row["clients"], row["model"]): row for row in report["rows"]}
    assert list(rows) == [(count, side) for count in client_counts for side in ("dense", "sparse")]
    for count in client_counts:
        dense, packed = rows[count, "dense"], rows[count, "sparse"]
        assert report[f"speedup_at_{count}"] == packed["tokens_per_s"] / dense["tokens_per_s"]
        assert (dense_layer_count(dense), dense_layer_count(packed)) == (15, 1)  # The head stays.
    return rows


def test_both_sides_give_the_greedy_text(clients_in_threads):
    rows = check_report(bench("--clients 3 --clients 1 --device cpu"), [1, 3])
    assert all(row["logit_shortfall"] < 1e-4 for row in rows.values())


def test_one_model_is_in_memory_at_a_time(clients_in_threads, monkeypatch):
    build = serve.RandomModel.build
    heads = []
    kept = []

    def build_and_watch(*arguments):
        kept.append(sum(head() is not None for head in heads))
        model = build(*arguments)
        heads.append(weakref.ref(model.lm_head.weight))
        return model

    monkeypatch.setattr(serve.RandomModel, "build", build_and_watch)
    check_report(bench("--clients 1 --device cpu"), [1])
    assert kept == [0, 0, 0]


@pytest.mark.gpu
def test_packed_layers_are_served_from_cuda_graphs():
    check_report(bench("--clients 1 --clients 4 --device cuda"), [1, 4])


def test_a_wrong_packed_model_fails_the_benchmark(clients_in_threads, monkeypatch):
    pack = serve.pack_rounded_layers

    def pack_wrongly(model, bits):
        with torch.no_grad():
            for layer in model.model.layers:
                layer.mlp.down_proj.weight.neg_()
        pack(model, bits)

    monkeypatch.setattr(serve, "pack_rounded_layers", pack_wrongly)
    result = bench("--clients 2 --device cpu")
    assert isinstance(result.exception, UserError)
    assert json.loads(result.stdout)["correct"] is False


def test_throughput_spans_a_round_and_latency_an_answer():
    answers = [serve._Answer([], [], 10.0, 10.5, 12.5), serve._Answer([], [], 11.0, 12.5, 14.0)]
    figures = serve._summarize([answers], new_tokens=6)
    assert figures == {"tokens_per_s": 3, "first_token_ms": 1000, "ms_per_token": 350}
