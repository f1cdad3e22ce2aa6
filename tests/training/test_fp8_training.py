"""`train.fp8`. A CPU emulates the GEMMs, with the rounding that they have on a GPU."""

import functools
import re

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from models.tiny import VOCAB_SIZE, tiny_config
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from training_cases import assert_same_weights, column, saved_weights, smoke

from sparsetrain import UserError
from sparsetrain.compat import torch_internals
from sparsetrain.config.load import load_config
from sparsetrain.models.families import LLAMA_LIKE_FAMILIES, TRAINABLE_FAMILIES, decoder_layers
from sparsetrain.nn.sparse_ffn import find_sparse_ffns
from sparsetrain.ops import cast_cache, fp8
from sparsetrain.training import fused_layers
from sparsetrain.training.dry_run import describe_run
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.inputs import RunInputs
from sparsetrain.training.module import LanguageModel

FP8 = "train.fp8=true"


@pytest.fixture
def gemms(monkeypatch):
    """A list that receives the number of multiplications in each FP8 GEMM."""
    sizes = []
    matmul = torch_internals.fp8_matmul

    def record(a, b, *arguments, **options):
        sizes.append(a.numel() * b.shape[1])
        return matmul(a, b, *arguments, **options)

    monkeypatch.setattr(torch_internals, "fp8_matmul", record)
    return sizes


def build(*overrides):
    config = load_config("smoke", ["train.accelerator=cpu", "data.seq_len=16", *overrides])
    architecture = RunInputs(config).architecture(VOCAB_SIZE)
    return LanguageModel(config, architecture, None, choose_hardware(config.train))


def batch_of_16_tokens():
    ids = torch.arange(16)[None]
    return {"input_ids": ids, "labels": ids.roll(1)}


def gradient(module):
    torch.manual_seed(0)
    gradients = torch.autograd.grad(module(batch_of_16_tokens()), [*module.parameters()])
    return torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize("family", sorted({*TRAINABLE_FAMILIES} - {"gpt2"}))
def test_every_matrix_of_a_dense_block_is_multiplied_in_fp8(family, tmp_path, gemms):
    sizes = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 48, "ffn_dim": 48}
    tiny_config(family, num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    module = build(f"model.config={tmp_path}", "model.ffn=silu", FP8)
    actual = gradient(module)
    weights = [p for name, p in module.named_parameters() if ".0." in name and p.dim() == 2]
    assert sum(gemms) == 3 * 16 * sum(weight.numel() for weight in weights)
    expected = gradient(build(f"model.config={tmp_path}", "model.ffn=silu"))
    # A gradient passes through four GEMMs that each add 6%, after four that each added 4%.
    assert 0 < (actual - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("family", LLAMA_LIKE_FAMILIES)
def test_the_bounds_of_inputs_hold_and_are_reached(family, tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 48}
    tiny_config(family, num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    module = build(f"model.config={tmp_path}", "model.ffn=silu", FP8)
    (block,) = decoder_layers(module.model)
    # The worst case of a norm is a token that is zero except where the gain is largest.
    module.model.get_input_embeddings().weight.data[:] = 1000 * torch.eye(32)[3]
    block.input_layernorm.weight.data[3] = -7
    block.post_attention_layernorm.weight.data[3] = 20
    shares = []
    apply = fp8._Fp8LinearFunction.apply

    def record(x, bound, *rest):
        shares.append(None if bound is None else (x.abs().max() / bound).item())
        return apply(x, bound, *rest)

    monkeypatch.setattr(fp8._Fp8LinearFunction, "apply", record)
    module(batch_of_16_tokens())
    # Only the last layer, the down projection, has no bound.
    assert shares[:-1] == pytest.approx([1] * (3 if family == "arcee" else 4), abs=1e-3)


@pytest.mark.parametrize("qk_norm", ["false", "true"])
def test_the_scale_from_ropes_kernel_is_the_one_that_a_pass_finds(
    kernel_device, monkeypatch, qk_norm
):
    overrides = [FP8, "model.layers=1", "model.ffn=silu", f"model.qk_norm={qk_norm}"]
    module = build(*overrides, f"train.accelerator={'gpu' if kernel_device == 'cuda' else 'cpu'}")
    batch = {name: ids.to(kernel_device) for name, ids in batch_of_16_tokens().items()}
    bounds = []
    scale = fp8._scale
    monkeypatch.setattr(
        fp8, "_scale", lambda bound, dtype: bounds.append(bound.item()) or scale(bound, dtype)
    )
    module(batch).backward()
    probed = bounds.copy()
    bounds.clear()
    monkeypatch.setattr(
        fused_layers, "fp8_linear_with_probe", lambda *inputs: (fp8.fp8_linear(*inputs), None)
    )
    module(batch).backward()
    assert probed == bounds


def on_path(module, path):
    for ffn in find_sparse_ffns(module):
        ffn.path = path
    return module


def test_only_the_gate_of_a_sparse_ffn_is_in_fp8_and_both_paths_fire_alike(gemms):
    overrides = [FP8, "model.layers=1", "model.intermediate_size=128"]
    # Three GEMMs each for the output, the dense path's gate, and the stack of q, k and v.
    expected_widths = {"dense": [64, 128, 192], "sparse": [64, 192]}
    firing = {}
    for path, widths in expected_widths.items():
        gemms.clear()
        module = on_path(build(*overrides), path)
        gradient(module)
        assert sorted(gemms) == sorted(16 * 64 * width for width in widths * 3)
        (ffn,) = find_sparse_ffns(module)
        firing[path] = ffn.firing.clone()
    assert torch.equal(firing["sparse"], firing["dense"])
    ffn._fp8_gate = False
    gradient(module)
    assert not torch.equal(ffn.firing, firing["sparse"])


@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_validation_does_without_fp8(path):
    with_fp8, without = (on_path(build(*key), path).eval() for key in ([FP8], []))
    assert with_fp8(batch_of_16_tokens()) == without(batch_of_16_tokens())


def test_a_compiled_sparse_layer_saves_the_input_of_its_gate_and_casts_the_weight_again(
    monkeypatch,
):
    """If backward cast the input again, the tiles that it recomputes could fire differently."""
    graphs = []

    def keep(graph, _):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    backend = aot_autograd(
        fw_compiler=keep,
        bw_compiler=keep,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=select_decomp_table(),
    )
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True)
    )
    torch._dynamo.reset()
    with torch.autocast("cpu", torch.bfloat16):
        gradient(on_path(build(FP8, "model.layers=1", "train.compile=true"), "sparse"))
    torch._dynamo.reset()
    nodes = [node for graph in graphs for node in graph.nodes]
    (call,) = (node for node in nodes if "sparse_ffn_backward" in str(node.target))

    def is_saved(node):
        while node.target in (torch.ops.aten.view.dtype, torch.ops.aten.view.default):
            node = node.args[0]
        return node.op == "placeholder"

    x_cast, _, weight_cast, _ = call.args[4]  # `fp8`
    assert is_saved(x_cast)
    assert not is_saved(weight_cast)


@pytest.mark.parametrize(
    ("path", "is_cached"), [("sparse", False), ("sparse", True), ("dense", True)]
)
def test_a_compiled_fp8_gate_gives_the_eager_gradient(monkeypatch, path, is_cached):
    backend = "aot_eager_decomp_partition"
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True)
    )
    overrides = [FP8, "model.layers=1", "train.recompute_dense_path=true"]
    module = on_path(build(*overrides, "train.compile=true"), path)
    torch._dynamo.reset()
    if is_cached:
        cast_cache.start_caching(p for p in module.parameters() if p.dim() == 2)
    try:
        actual = gradient(module)
    finally:
        cast_cache.stop_caching()
        torch._dynamo.reset()
    expected = gradient(on_path(build(*overrides), path))
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_a_sparse_run_resumes_exactly(tmp_path):
    common = [FP8, "sparsity.path=sparse", "train.precision=bf16", "train.micro_batch_size=4"]
    common += ["data.seq_len=7", "optim.final_lr_fraction=1", "train.steps=3"]
    smoke(tmp_path / "whole", *common)
    smoke(tmp_path / "run", *common, "train.steps=2")
    smoke(tmp_path / "run", *common)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_compiled_layer_is_one_graph_that_saves_no_cast_of_a_weight(monkeypatch):
    # This backend decides what to save as Inductor does, but spends no time on C++.
    backend = "aot_eager_decomp_partition"
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True)
    )
    overrides = [FP8, "model.ffn=silu", "model.layers=2"]
    module = build(*overrides, "train.compile=true")
    shapes = []

    def record(tensor):
        if tensor.dtype.itemsize == 1:
            shapes.append(tensor.shape)
        return tensor.detach()

    torch._dynamo.reset()
    with (
        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        actual = gradient(module)
    torch._dynamo.reset()
    assert all(16 in shape for shape in shapes)
    expected = gradient(build(*overrides))
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_a_run_follows_bf16_resumes_exactly_and_may_leave_fp8(tmp_path):
    common = [
        "model.ffn=silu",
        "train.precision=bf16",
        "train.micro_batch_size=4",
        "data.seq_len=7",
    ]
    common += ["optim.final_lr_fraction=1", "train.steps=4"]
    in_bf16 = column(smoke(tmp_path / "bf16", *common), "train/loss")
    in_fp8 = column(smoke(tmp_path / "whole", *common, FP8), "train/loss")
    assert in_fp8 != in_bf16
    assert in_fp8 == pytest.approx(in_bf16, rel=2e-3)

    smoke(tmp_path / "run", *common, FP8, "train.steps=2")
    smoke(tmp_path / "run", *common, FP8, "train.activation_checkpointing=true")
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    layout = {name: weight.dtype for name, weight in saved_weights(tmp_path / "run").items()}
    assert layout == dict.fromkeys(saved_weights(tmp_path / "bf16"), torch.float32)
    assert smoke(tmp_path / "run", *common, "train.steps=5")[-1]["step"] == 5


def test_a_model_that_fp8_does_not_fit_is_refused_before_the_run_starts(tmp_path):
    with pytest.raises(UserError, match=r"train\.fp8.*16.*gate_proj is 200 × 64"):
        smoke(tmp_path / "run", FP8, "model.ffn=silu", "model.intermediate_size=200")
    tiny_config("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"train\.fp8.*gpt2"):
        smoke(tmp_path / "run", FP8, f"model.config={tmp_path}")
    assert not (tmp_path / "run").exists()
    # A sparse FFN may have any width.
    assert gradient(build(FP8, "model.intermediate_size=200")).isfinite().all()


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "NVIDIA A100")
    settings = load_config("smoke", [FP8]).train
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 9))
    assert choose_hardware(settings).device.type == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    with pytest.raises(UserError, match=r"train\.fp8.*A100"):
        choose_hardware(settings)


def test_a_dry_run_counts_what_fp8_no_longer_saves():
    def saved_gib(*overrides):
        texts = [
            describe_run(load_config("1.5b", ["data.tokenizer=null", *overrides, key]))
            for key in ("train.fp8=false", FP8)
        ]
        assert ["FP8" in text for text in texts] == [False, True]
        without, with_fp8 = (float(re.search(r"per GPU: ([\d.]+)", text)[1]) for text in texts)
        return without - with_fp8

    # For 8 × 2048 tokens in 28 layers and in backward: a byte less for each input of a GEMM, but
    # one more for attention's output, which attention keeps too.
    gib_per_byte = 8 * 2048 * 29 / 2**30
    assert saved_gib() == pytest.approx(0, abs=0.1)
    assert saved_gib("model.ffn=silu") == pytest.approx((2048 + 5632) * gib_per_byte, abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        "model.ffn=silu",
        "model.ffn=silu train.micro_batch_size=4",
        "model.ffn=relu train.compile=false train.precision=fp16",
        "sparsity.path=sparse train.micro_batch_size=4 data.mask_documents=true",
        "sparsity.path=sparse train.activation_checkpointing=true",
        "sparsity.path=sparse model.qk_norm=true",
    ],
)
def test_a_run_on_the_gpu_follows_the_16_bit_one(tmp_path, kernel_device, case):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    overrides = ["train.accelerator=gpu", "model.hidden_size=128", "optim.lr=1e-3", *case.split()]
    overrides += ["sparsity.coefficient=0.002", "train.steps=20"]
    expected = smoke(tmp_path / "plain", *overrides)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    actual = smoke(tmp_path / "fp8", *overrides, FP8)
    assert not torch._dynamo.utils.counters["graph_break"]
    assert column(actual, "train/loss") == pytest.approx(column(expected, "train/loss"), rel=5e-3)
    # With QK-norm, single later steps have spikes, in which even bf16 and fp32 differ by 14%.
    steps = 10 if "qk_norm" in case else 20
    norms, expected_norms = (column(run, "train/grad_norm")[:steps] for run in (actual, expected))
    assert norms == pytest.approx(expected_norms, rel=0.1)

    # The last five steps run again from their checkpoint, under the profiler.
    (tmp_path / "fp8/checkpoints/step-00000020.ckpt").unlink()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        resumed = smoke(tmp_path / "fp8", *overrides, FP8)
    torch._dynamo.reset()
    assert sum("_scaled_mm" in event.name for event in profile.events()) >= 5 * 2 * 6
    assert column(resumed, "train/loss") == pytest.approx(column(actual, "train/loss"), rel=1e-3)
