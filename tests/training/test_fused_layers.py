"""The fused decoder layer computes what the stock one does, with less work and no more memory.

test_families.py compares each family's loss and gradients with the stock model's in fp32.
"""

import copy
import re

import pytest
import torch
from models.tiny import VOCAB_SIZE, tiny_config
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close
from training_cases import saved_storages
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from sparsetrain.models.build import build_model
from sparsetrain.models.families import LLAMA_LIKE_FAMILIES, decoder_layers
from sparsetrain.nn.cast_cache import enable_cast_cache
from sparsetrain.ops import cast_cache
from sparsetrain.ops.rope import apply_rope
from sparsetrain.training.fused_layers import fuse_layers

CASES = ["autocast", "cached bias", "bf16_weights bias", "compiled", "qwen3", "compiled qwen3"]
GPU_CASES = ["compiled cached bias", "compiled bf16_weights", "compiled bf16_weights qwen3"]


def stock_and_fused(family="llama", device="cpu", **changes):
    torch.manual_seed(0)
    config = tiny_config(family, "silu", hidden_size=64, head_dim=32, **changes)
    stock = build_model(config, False, torch.device(device))
    for name, parameter in stock.named_parameters():
        torch.nn.init.normal_(parameter, mean=1 if "norm" in name else 0, std=0.1)
    fused = copy.deepcopy(stock)
    fuse_layers(fused, torch.device(device))
    return stock, fused


def run(model, autocast):
    """Run two micro-batches. Return the gradients, and the bytes saved besides the weights."""
    torch.manual_seed(1)
    for ids in torch.randint(VOCAB_SIZE, (2, 8, 32)).to(model.device):
        with (
            torch.autocast(ids.device.type, torch.bfloat16, autocast),
            saved_storages(model) as saved,
        ):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    return {name: p.grad.float() for name, p in model.named_parameters()}, sum(saved.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rope_rounds_as_the_stock_one_does_under_autocast(dtype):
    q, k = torch.randn(2, 2, 5, 3, 8, dtype=dtype)
    cos, sin = torch.randn(2, 2, 5, 8)
    expected = apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)
    assert_close(apply_rope(q, k, cos, sin), [x.to(dtype) for x in expected], rtol=0, atol=0)


@pytest.mark.parametrize("family", LLAMA_LIKE_FAMILIES)
def test_the_parameters_stay_and_the_projections_become_one_gemm(family):
    stock, fused = stock_and_fused(family, attention_dropout=0.2)
    assert list(fused.state_dict()) == list(stock.state_dict())
    ids = torch.randint(VOCAB_SIZE, (2, 8))
    logits, gemms = [], []
    for model in (stock, fused):
        torch.manual_seed(0)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            logits.append(model(input_ids=ids, use_cache=False).logits)
        gemms.append(sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()))
    assert_close(*logits)
    assert gemms[0] - gemms[1] == 2 * len(decoder_layers(stock))


@pytest.mark.parametrize("family", LLAMA_LIKE_FAMILIES)
def test_the_kernels_give_the_stock_gradients(family, kernel_device):
    changes = {"residual_multiplier": 0.3} if family == "granite" else {}
    ids = torch.randint(VOCAB_SIZE, (2, 4), device=kernel_device)
    gradients = []
    for model in stock_and_fused(family, kernel_device, num_hidden_layers=1, **changes):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters()})
    assert_close(*gradients)
    calls = [event.name for event in profile.events()]
    assert calls.count("sparsetrain::rms_norm_backward") == 2
    assert calls.count("sparsetrain::rope_backward") == 1


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_compiler_copies_neither_the_residual_nor_the_stacked_heads(family, kernel_device):
    # A GPU has no fused attention for GQA in fp32, and the unfused one makes copies of its own.
    _, model = stock_and_fused(family, kernel_device, num_hidden_layers=1, num_key_value_heads=2)
    ids = torch.randint(VOCAB_SIZE, (2, 4), device=kernel_device)

    def gradients():
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, [*model.parameters()])

    expected = gradients()
    torch._dynamo.reset()
    decoder_layers(model)[0].compile(fullgraph=True)
    with torch._inductor.config.patch(force_disable_caches=True):
        actual, (forward, _) = run_and_get_code(gradients)
    torch._dynamo.reset()
    assert_close(actual, expected)
    assert not re.findall(r"_fused_\w*(?:clone|as_strided)", forward)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
def test_the_residual_stream_follows_autocast_to_bf16_only(dtype):
    _, model = stock_and_fused()
    seen = []
    decoder_layers(model)[-1].register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        model(input_ids=torch.randint(VOCAB_SIZE, (1, 4)), use_cache=False)
    assert seen == [torch.bfloat16 if dtype == torch.bfloat16 else torch.float32]


@pytest.mark.parametrize(
    ("case", "device"),
    [(case, "cpu") for case in CASES]
    + [pytest.param(case, "cuda", marks=pytest.mark.gpu) for case in CASES + GPU_CASES],
)
def test_16_bit_gradients_are_as_accurate_as_the_stock_ones(case, device):
    family = "qwen3" if "qwen3" in case else "llama"
    stock, fused = stock_and_fused(family, device, attention_bias="bias" in case)
    exact, _ = run(copy.deepcopy(stock), autocast=False)
    torch._dynamo.reset()
    for model in (stock, fused):
        if "bf16_weights" in case:
            model.bfloat16()
        if "compiled" in case:
            # This backend decides what to save as Inductor does, but spends no time on C++.
            backend = "aot_eager_decomp_partition" if device == "cpu" else "inductor"
            for layer in decoder_layers(model):
                layer.compile(backend=backend, fullgraph=True)
    expected, stock_bytes = run(stock, autocast="bf16_weights" not in case)
    if "cached" in case:
        cast_cache.start_caching(enable_cast_cache(decoder_layers(fused)))
    try:
        actual, fused_bytes = run(fused, autocast="bf16_weights" not in case)
    finally:
        cast_cache.stop_caching()
        torch._dynamo.reset()

    for name, gradient in exact.items():
        assert (actual[name] - gradient).norm() <= 2 * (expected[name] - gradient).norm(), name
    # The signed table of sines takes up to 8 kB. A view of the GEMM's output would take 96 kB.
    assert fused_bytes <= stock_bytes + 8192
