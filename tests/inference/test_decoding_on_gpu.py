"""Decoding on a GPU: the CUDA graph and our kernels run, and give the stock logits to rounding."""

import copy
import dataclasses
import gc
import importlib
from collections import Counter

import pytest
import torch
from generation_cases import (
    PROMPTS,
    attention_case,
    decoded_logits,
    pruned_model,
    random_text,
    reference_logits,
    thresholded_logits,
    with_thresholds,
)
from models.tiny import tiny_tokenizer
from pruned_cases import assert_matches_linear

import sparsetrain
from sparsetrain import FallbackWarning
from sparsetrain.bench.models.decode import DecodeWorkload, bench_decode
from sparsetrain.bench.models.random_models import SHAPES, RandomModel
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.inference.decoder import StaticDecoder
from sparsetrain.inference.kv_cache import decode_attention
from sparsetrain.models.thresholds import applicable_thresholds
from sparsetrain.nn.packed_linear import ColumnMajorLinear
from sparsetrain.ops.spmspv import COLUMN_MAJOR, RLC_CSC, spmspv_with_counts
from sparsetrain.ops.weight_formats import WEIGHT_FORMATS

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")]

GPU = torch.device("cuda", 0)
SIZES = {"hidden_size": 128, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 384, "head_dim": 32, "num_key_value_heads": 2}
CASES = {
    "pruned": LLAMA,
    "relu": LLAMA | {"activation": "relu", "sparsity": 0},
    "sliding window": LLAMA | {"family": "mistral", "sliding_window": 4},
    "gpt2": SIZES | {"family": "gpt2"},
}


def fp32_model(case, dtype=torch.bfloat16):
    """Return a model whose weights `dtype` holds exactly, and are too small to amplify rounding."""
    model = pruned_model(**CASES[case])
    for name, weight in model.named_parameters():
        scaled = weight.data if "norm" in name else weight.data / 3
        weight.data = scaled.to(dtype).float()
    return model


def cast_parameters(model, dtype):
    """Leave the rotary tables in fp32, as loading a model does."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


@pytest.fixture
def captured_launches(monkeypatch):
    """Count how often each of our kernels is launched into a CUDA graph."""
    counts = Counter()

    def count_launches(name):
        module = importlib.import_module(f"sparsetrain.kernels.decode.{name}")
        launch = getattr(module, name)

        def counted_launch(*args, **kwargs):
            if torch.cuda.is_current_stream_capturing():
                counts[name] += 1
            return launch(*args, **kwargs)

        monkeypatch.setattr(module, name, counted_launch)

    for name in ("attend", "spmm", "spmspv", "few_hidden"):
        count_launches(name)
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
def test_a_graph_of_our_kernels_gives_the_stock_logits(case, dtype, compiled, captured_launches):
    stock = fp32_model(case, dtype).to(GPU)
    text = random_text((14, 9, 11), prompt_length=7, device=GPU)
    exact = reference_logits(stock, text)
    model = copy.deepcopy(stock)
    cast_parameters(model, dtype)
    stock_error = (reference_logits(model, text) - exact).norm()

    sparsetrain.pack(model)
    decoder = StaticDecoder(model, batch=3, length=14, compiled=compiled)
    assert decoder.graphed
    assert decoder.compiled == compiled
    matmuls = {"few_hidden": 2} if case == "relu" else {"spmm": 8}
    assert captured_launches == {"attend": 2} | matmuls

    # Without its module, the decoder can make a step only by replaying the graph.
    decoder._step_model = decoder._step_model._replace(module=None)
    for _ in range(2):
        assert (decoded_logits(decoder, text) - exact).norm() <= 2 * stock_error


@pytest.mark.parametrize(("case", "compiled"), [("pruned", True), ("relu", False)])
def test_a_graph_skips_columns_under_thresholds(case, compiled, captured_launches, monkeypatch):
    model = with_thresholds(fp32_model(case)).to(GPU)
    text = random_text((14,), prompt_length=7, device=GPU)
    thresholds = applicable_thresholds(model)
    exact, expected_sparsity = thresholded_logits(model, text)
    unmasked = reference_logits(model, text)
    cast_parameters(model, torch.bfloat16)

    sparsetrain.pack(model)
    decoder = StaticDecoder(model, batch=1, length=14, compiled=compiled, thresholds=thresholds)
    assert decoder.graphed
    assert decoder.compiled == compiled
    assert captured_launches == {"attend": 2, "spmspv": 8}
    replayed = decoded_logits(decoder, text)
    assert (replayed - exact).norm() < (replayed - unmasked).norm()
    assert decoder.activation_sparsity() == pytest.approx(expected_sparsity, abs=0.02)

    # Rounding moves inputs across a threshold, which blurs the logits. So run the steps again
    # eagerly, and check each matmul by itself.
    seen_thresholds = []

    def checked_spmspv(x, weight, threshold, bias, counts):
        y = spmspv_with_counts(x, weight, threshold, bias, counts)
        dense = weight if torch.is_tensor(weight) else weight.to_dense()
        assert_matches_linear(y, x * (x.abs().double() > threshold.item()), dense)
        seen_thresholds.append(threshold.item())
        return y

    def with_checks(weight_format):
        return dataclasses.replace(weight_format, thresholded_linear=checked_spmspv)

    monkeypatch.setitem(WEIGHT_FORMATS, RlcCsc, with_checks(RLC_CSC))
    monkeypatch.setattr(ColumnMajorLinear, "weight_format", with_checks(COLUMN_MAJOR))
    monkeypatch.setattr(decoder, "_replay", None)
    with torch.compiler.set_stance("force_eager"):
        eager = decoded_logits(decoder, text)
    assert len(seen_thresholds) == 7 * 8  # steps × matmuls
    assert set(seen_thresholds) == set(thresholds.values())
    assert compiled or torch.equal(eager, replayed)


@pytest.mark.parametrize(
    "sizes", [(16, 40, 40, 384, 128), (1, 32, 32, 384, 64), (2, 6, 2, 5000, 80)]
)
def test_the_attention_kernel_matches_sdpa(sizes):
    operands, exact = attention_case(*sizes, torch.bfloat16, GPU)
    output, _ = decode_attention(torch.nn.Module(), *operands, scaling=0.3)
    assert (output - exact).norm() <= 2**-8 * exact.norm()


def test_generate_streams_samples_and_stops_at_eos():
    model = fp32_model("pruned").bfloat16()
    sparsetrain.pack(model, device="cuda")
    options = {
        "tokenizer": tiny_tokenizer(),
        "max_new_tokens": 12,
        "compile": False,
        "top_p": 0.9,
        "seed": 1,
    }
    streamed_texts = [""] * len(PROMPTS)

    def stream(index, piece):
        streamed_texts[index] += piece

    unstopped = sparsetrain.generate(model, PROMPTS, ignore_end=True, stream=stream, **options)
    assert unstopped.loop == "static cache, CUDA graph"
    assert unstopped.texts == streamed_texts

    eos_ids = [row[3] for row in unstopped.tokens]
    model.generation_config.eos_token_id = eos_ids
    expected = [
        row[: 1 + min(row.index(eos) for eos in eos_ids if eos in row)] for row in unstopped.tokens
    ]
    assert sparsetrain.generate(model, PROMPTS, **options).tokens == expected


def test_a_model_with_a_host_sync_runs_without_a_graph():
    model = fp32_model("pruned").to(GPU, torch.bfloat16)
    options = {"tokenizer": tiny_tokenizer(), "max_new_tokens": 6, "compile": False}
    graphed = sparsetrain.generate(model, PROMPTS, **options)

    def sync_with_host(module, args, output):
        output.sum().item()

    model.model.norm.register_forward_hook(sync_with_host)
    with pytest.warns(FallbackWarning, match="without a CUDA graph"):
        eager = sparsetrain.generate(model, PROMPTS, **options)
    assert eager.loop == "static cache"
    assert eager.tokens == graphed.tokens


def measure_memory(function):
    """Return the function's result, the GPU bytes that it keeps, and the most that it took."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    bytes_before = torch.cuda.memory_allocated()
    result = function()
    kept_bytes = torch.cuda.memory_allocated() - bytes_before
    return result, kept_bytes, torch.cuda.max_memory_allocated() - bytes_before


def test_loading_holds_one_dense_weight_at_a_time(tmp_path):
    shape = SHAPES["tiny"]._replace(hidden=512, neurons=1024, layers=16, heads=4)
    stock = RandomModel(shape, sparsity=0.5, nonzeros=None).build(64, GPU, torch.bfloat16).cpu()
    stock.save_pretrained(tmp_path)
    dense_bytes = sum(weight.nbytes for weight in stock.parameters())
    # The largest matmul is the fused gate and up projection.
    largest = torch.cat([stock.model.layers[0].mlp.gate_proj.weight] * 2)
    _, _, packing_bytes = measure_memory(lambda: ThreeLayer.from_dense(largest.to(GPU)))

    model, kept_bytes, peak_bytes = measure_memory(lambda: sparsetrain.load_packed(tmp_path))
    assert kept_bytes < 0.75 * dense_bytes
    assert peak_bytes < kept_bytes + 1.5 * packing_bytes

    name = "model.layers.3.mlp.up_proj"
    saved_weight = model.get_submodule(name).state_dict()["weight"]
    assert torch.equal(saved_weight.cpu(), stock.get_submodule(name).weight)
    ids = torch.ones(1, 3, dtype=torch.long, device=GPU)
    assert model.generate(ids, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)


@pytest.mark.parametrize(
    ("sparsity", "nonzeros", "activation_sparsity"),
    [(0.5, None, None), (None, 12.0, None), (0.6, None, 0.6)],
)
def test_the_benchmark(sparsity, nonzeros, activation_sparsity):
    model = RandomModel(SHAPES["tiny"], sparsity, nonzeros, activation_sparsity)
    workload = DecodeWorkload(batch=2, prompt_tokens=8, new_tokens=8, rounds=1, compiled=False)
    report = bench_decode(model, workload, GPU, torch.bfloat16)
    assert report.failure is None
    assert [row["loop"] for row in report.rows] == ["static cache, CUDA graph"] * 2
    assert report.summary["memory_ratio"] > 0
