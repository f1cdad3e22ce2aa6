"""Decoding on a GPU: the graph and the kernels run, and the logits agree with stock `transformers` to rounding."""

import copy
import gc
import importlib
from collections import Counter

import pytest
import torch
from generation_cases import (
    PROMPTS,
    attention_case,
    forced_logits,
    plain_logits,
    pruned_model,
    thresholded_logits,
    with_thresholds,
)
from models.tiny import padded, tiny_tokenizer
from pruned_cases import assert_product

import sparsetrain
from sparsetrain import FallbackWarning
from sparsetrain.bench.models.decode import Work, bench_decode
from sparsetrain.bench.models.random_models import SHAPES, RandomModel
from sparsetrain.formats import ThreeLayer
from sparsetrain.inference.attention import one_query_attention
from sparsetrain.inference.decoder import Decoder
from sparsetrain.models.thresholding import thresholds_of
from sparsetrain.ops.spmspv import tallied_spmspv

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")]

GPU = torch.device("cuda", 0)
WIDE = {"hidden_size": 128, "num_attention_heads": 4}
LLAMA = WIDE | {"intermediate_size": 384, "head_dim": 32, "num_key_value_heads": 2}
CASES = {
    "pruned": LLAMA,
    "relu": LLAMA | {"activation": "relu", "sparsity": 0},
    "sliding window": LLAMA | {"family": "mistral", "sliding_window": 4},
    "gpt2": WIDE | {"family": "gpt2"},
}


def model_of(case, dtype=torch.bfloat16):
    """In fp32, with values that `dtype` holds exactly, and of a size that does not blow up rounding."""
    model = pruned_model(**CASES[case])
    for name, weight in model.named_parameters():
        weight.data = (weight.data if "norm" in name else weight.data / 3).to(dtype).float()
    return model


@pytest.fixture
def captured(monkeypatch):
    """How often each of our kernels was launched into a graph."""
    counts = Counter()

    def count(module, name):
        launch = getattr(importlib.import_module(f"sparsetrain.{module}"), name)

        def counted(*args, **kwargs):
            counts[name] += torch.cuda.is_current_stream_capturing()
            return launch(*args, **kwargs)

        monkeypatch.setattr(f"sparsetrain.{module}.{name}", counted)

    count("kernels.attend", "attend")
    count("kernels.spmm", "spmm")
    count("kernels.spmspv", "spmspv")
    count("kernels.few_hidden", "few_hidden")
    return counts


@pytest.mark.parametrize(
    ("case", "dtype", "compiled"),
    [
        ("pruned", torch.bfloat16, True),
        ("relu", torch.bfloat16, True),
        ("sliding window", torch.float16, False),
        ("gpt2", torch.bfloat16, False),
    ],
)
def test_a_graph_of_our_kernels_gives_the_stock_logits(case, dtype, compiled, captured):
    stock, batch = model_of(case, dtype).to(GPU), padded((14, 9, 11), left=True)
    given = batch["input_ids"].to(GPU), batch["attention_mask"].to(GPU), 7
    exact = plain_logits(stock, *given)
    model = copy.deepcopy(stock)
    for weight in model.parameters():  # the rotary tables stay in fp32, as when a model is loaded
        weight.data = weight.data.to(dtype)
    rounding = (plain_logits(model, *given) - exact).norm()
    sparsetrain.pack(model)
    decoder = Decoder(model, 3, 14, compiled)
    assert (decoder.graphed, decoder.compiled) == (True, compiled)
    assert +captured == {"attend": 2} | ({"few_hidden": 2} if case == "relu" else {"spmm": 8})
    decoder._stepper = decoder._stepper._replace(twin=None)  # only the graph can make a step now
    for _ in range(2):
        assert (forced_logits(decoder, *given) - exact).norm() <= 2 * rounding


@pytest.mark.parametrize(("case", "compiled"), [("pruned", True), ("relu", False)])
def test_a_graph_skips_columns_under_thresholds(case, compiled, captured, monkeypatch):
    """Rounding moves inputs across a threshold, which blurs the logits. So each product is checked by itself."""
    model, batch = with_thresholds(model_of(case)).to(GPU), padded((14,), left=True)
    given, thresholds = (
        (batch["input_ids"].to(GPU), batch["attention_mask"].to(GPU), 7),
        thresholds_of(model),
    )
    (exact, reached), unmasked = thresholded_logits(model, *given), plain_logits(model, *given)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    sparsetrain.pack(model)
    decoder = Decoder(model, 1, 14, compiled, thresholds)
    assert (decoder.graphed, decoder.compiled, +captured) == (
        True,
        compiled,
        {"attend": 2, "spmspv": 8},
    )
    replayed = forced_logits(decoder, *given)
    assert (replayed - exact).norm() < (replayed - unmasked).norm()
    assert decoder.activation_sparsity() == pytest.approx(reached, abs=0.02)
    seen = []

    def checked(x, weight, threshold, bias, tally):
        y, dense = (
            tallied_spmspv(x, weight, threshold, bias, tally),
            weight if torch.is_tensor(weight) else weight.to_dense(),
        )
        assert_product(y, x * (x.abs().double() > threshold.item()), dense)
        seen.append(threshold.item())
        return y

    monkeypatch.setattr("sparsetrain.nn.thresholded.tallied_spmspv", checked)
    monkeypatch.setattr(decoder, "_replay", None)
    with torch.compiler.set_stance("force_eager"):
        stepped = forced_logits(decoder, *given)
    assert (len(seen), set(seen)) == (7 * 8, set(thresholds.values()))
    assert compiled or torch.equal(stepped, replayed)


@pytest.mark.parametrize(
    "sizes", [(16, 40, 40, 384, 128), (1, 32, 32, 384, 64), (2, 6, 2, 5000, 80)]
)
def test_the_attention_kernel(sizes):
    given, exact = attention_case(*sizes, torch.bfloat16, GPU)
    out, _ = one_query_attention(torch.nn.Module(), *given, scaling=0.3)
    assert (out - exact).norm() <= 2**-8 * exact.norm()


def test_generate_streams_samples_and_stops():
    model, pieces = model_of("pruned").bfloat16(), []
    sparsetrain.pack(model, device="cuda")
    options = {
        "tokenizer": tiny_tokenizer(),
        "max_new_tokens": 12,
        "compile": False,
        "top_p": 0.9,
        "seed": 1,
    }
    free = sparsetrain.generate(
        model, PROMPTS, ignore_end=True, stream=lambda *piece: pieces.append(piece), **options
    )
    assert free.loop == "static cache, CUDA graph"
    assert free.texts == [
        "".join(text for index, text in pieces if index == row) for row in range(3)
    ]
    model.generation_config.eos_token_id = ends = [row[3] for row in free.tokens]
    stopped = sparsetrain.generate(model, PROMPTS, **options).tokens
    assert stopped == [
        row[: 1 + min(row.index(end) for end in ends if end in row)] for row in free.tokens
    ]


def test_a_model_that_waits_for_the_gpu_runs_without_a_graph():
    model = model_of("pruned").to(GPU, torch.bfloat16)
    options = {"tokenizer": tiny_tokenizer(), "max_new_tokens": 6, "compile": False}
    graphed = sparsetrain.generate(model, PROMPTS, **options)
    sums = []
    model.model.norm.register_forward_hook(
        lambda module, args, output: sums.append(output.sum().item())
    )
    with pytest.warns(FallbackWarning, match="without a CUDA graph"):
        plain = sparsetrain.generate(model, PROMPTS, **options)
    assert (plain.loop, plain.tokens) == ("static cache", graphed.tokens)


def with_memory(call):
    """The result, the bytes that it keeps on the GPU, and the most that it took."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), call()
    return (
        result,
        torch.cuda.memory_allocated() - before,
        torch.cuda.max_memory_allocated() - before,
    )


def test_loading_holds_one_dense_product_at_a_time(tmp_path):
    shape = SHAPES["tiny"]._replace(hidden=512, neurons=1024, layers=16, heads=4)
    stock = RandomModel(shape, 0.5, None).build(64, GPU, torch.bfloat16).cpu()
    stock.save_pretrained(tmp_path)
    dense, mlp = sum(weight.nbytes for weight in stock.parameters()), stock.model.layers[0].mlp
    _, _, largest = with_memory(
        lambda: ThreeLayer.from_dense(torch.cat([mlp.gate_proj.weight] * 2).to(GPU))
    )
    model, kept, peak = with_memory(lambda: sparsetrain.load_packed(tmp_path))
    assert kept < 0.75 * dense
    assert peak < kept + 1.5 * largest
    name, ids = "model.layers.3.mlp.up_proj", torch.ones(1, 3, dtype=torch.long)
    assert torch.equal(
        model.get_submodule(name).state_dict()["weight"].cpu(), stock.get_submodule(name).weight
    )
    assert model.generate(ids.to(GPU), min_new_tokens=2, max_new_tokens=2).shape == (1, 5)


@pytest.mark.parametrize("kind", [(0.5, None), (None, 12.0), (0.6, None, 0.6)])
def test_the_benchmark(kind):
    subject = RandomModel(SHAPES["tiny"], *kind)
    report = bench_decode(subject, Work(2, 8, 8, rounds=1, compiled=False), GPU, torch.bfloat16)
    assert report.wrong is None
    assert [row["loop"] for row in report.rows] == ["static cache, CUDA graph"] * 2
    assert report.summary["memory_ratio"] > 0
