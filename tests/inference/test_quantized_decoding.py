"""`generate` and `load_packed` keep quantized weights packed, and match stock loading."""

import json
import shutil
from functools import partial

import pytest
import torch
from compress_cases import TEXT, load_with_transformers, relative_distance, save_tiny_model
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from generation_cases import PROMPTS, stock_tokens
from models.tiny import tiny_model, tiny_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import sparsetrain
from sparsetrain import UserError, compress
from sparsetrain.cli.main import app
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.inference.decoder import StaticDecoder
from sparsetrain.inference.packing import quantized_layers
from sparsetrain.inference.packing.prepare import describe_layers, load_for_generate
from sparsetrain.models import load_model
from sparsetrain.models.quantized import transformers_loads_zero_points
from sparsetrain.models.thresholds import read_thresholds
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops.thresholds import apply_threshold
from sparsetrain.runs.export import export_model

IDS = torch.arange(30).view(2, 15)
SIZES = {"max_position_embeddings": 64}


def quantize(folder, name="model", **options):
    options = {"samples": 4, "seq_len": 16, "group_size": 8, "allow_rounding": True} | options
    if not options.get("symmetric", True) and not transformers_loads_zero_points():
        pytest.skip("This release of compressed-tensors cannot keep zero points packed.")
    compress.quantize(folder / name, TEXT, folder / "packed", **options)
    return folder / "packed"


def save_as_llm_compressor_does(folder, groups, ignore=("lm_head",)):
    """Save a model through compressed-tensors' own code, with random scales and zero points."""
    model = tiny_model("llama", "silu", **SIZES)
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.03, 0.06)
        elif name.endswith("_zero_point"):
            parameter.data.random_(-2, 3)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tiny_tokenizer().save_pretrained(folder)


def group(targets, **weights):
    return {"targets": targets, "weights": {"strategy": "group", "group_size": 8} | weights}


def run_generate(folder, new_tokens, *flags):
    command = ["generate", str(folder), "--prompt", PROMPTS[0], "--device", "cpu", "--json"]
    command += ["--max-new-tokens", str(new_tokens), *flags]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


def packed_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, PackedLinear)]


@torch.no_grad()
def assert_computes(model, folder):
    torch.testing.assert_close(model(IDS).logits, load_with_transformers(folder)(IDS).logits)


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    save_tiny_model(folder / "model", "qwen2", **SIZES)
    return quantize(folder)


@pytest.fixture(scope="module")
def relu_int4(tmp_path_factory):
    """A ReLU model with biases, whose groups suit the CUDA kernels."""
    folder = tmp_path_factory.mktemp("relu_int4")
    sizes = SIZES | {"hidden_size": 96, "head_dim": 48, "intermediate_size": 96}
    save_tiny_model(folder / "model", "llama", "relu", mlp_bias=True, **sizes)
    return quantize(folder, group_size=96, symmetric=False, match_original=False)


@pytest.fixture(scope="module")
def relu_int4_with_thresholds(relu_int4):
    folder = relu_int4.with_name("thresholds")
    compress.calibrate_thresholds(relu_int4, TEXT, folder, samples=4, seq_len=16)
    return folder


@pytest.fixture
def cuda_kernels(csrc_device, monkeypatch):
    """A device on which 4-bit layers go by column, and the threshold of each GEMV launched."""
    kernels = pytest.importorskip("sparsetrain.kernels.decode.int4")
    monkeypatch.setattr(Int4Columns, "dense_rows", lambda *_: pytest.fail("fell back"))
    if csrc_device == "cpu":
        monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
        monkeypatch.setattr(kernels.cuda, "shared_limit", lambda _: 227 * 1024)
        monkeypatch.setattr(kernels, "sm_count", lambda _: 1)
    thresholds = []
    gemv = kernels.gemv

    def recording_gemv(x, weight, bias, threshold_bits, counts):
        thresholds.append(threshold_bits)
        return gemv(x, weight, bias, threshold_bits, counts)

    monkeypatch.setattr(kernels, "gemv", recording_gemv)
    return torch.device(csrc_device), thresholds


def test_generate_keeps_the_weights_packed_unless_told_otherwise(int4):
    expected = stock_tokens(load_with_transformers(int4), tiny_tokenizer(), PROMPTS[:1], 6)
    for flags, kernel in (([], "unpacked in plain torch"), (["--no-pack"], "dense")):
        result = run_generate(int4, 6, *flags)
        assert result["tokens"] == expected
        assert result["loop"] == "static cache"
        assert result["kernels"]["model.layers.1.self_attn.k_proj"].startswith(kernel)


def test_a_program_on_a_cpu_is_told_the_faster_way(int4, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    caplog.set_level("WARNING", "sparsetrain")  # What Python shows of a library's log.
    packed = sparsetrain.generate(int4, PROMPTS[0], max_new_tokens=3)
    assert "models.load_model" in caplog.text
    expanded = sparsetrain.generate(load_model(int4), PROMPTS[0], max_new_tokens=3)
    assert expanded.tokens == packed.tokens
    assert all(kernel.startswith("dense") for kernel in expanded.kernels.values())


def test_thresholds_that_save_nothing_get_a_warning(int4, tmp_path):
    compress.calibrate_thresholds(int4, TEXT, tmp_path / "both", samples=4, seq_len=16)
    with pytest.warns(sparsetrain.FallbackWarning, match="skip no quantized weights"):
        run_generate(tmp_path / "both", 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_one_prompt_reads_only_the_fired_rows_of_a_relu_ffn(relu_int4, compiled, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    expected = stock_tokens(load_with_transformers(relu_int4), tiny_tokenizer(), PROMPTS[:1], 6)
    model = sparsetrain.load_packed(relu_int4, device="cpu")
    row_counts = []
    take_rows = QuantizedMatrix.take_rows

    def counting_take_rows(weight, rows):
        if torch.is_tensor(rows):
            row_counts.append(len(rows))
        return take_rows(weight, rows)

    monkeypatch.setattr(QuantizedMatrix, "take_rows", counting_take_rows)
    result = sparsetrain.generate(model, PROMPTS[0], max_new_tokens=6, compile=compiled)
    assert result.tokens == expected
    assert ("compiled" in result.loop) == compiled
    assert result.kernels["model.layers.1.mlp.up_proj"].endswith("only the fired rows")
    assert 0 < max(row_counts) < 96


def test_a_relu_ffn_honours_hooks_and_gradients_and_keeps_its_keys(relu_int4):
    model = sparsetrain.load_packed(relu_int4, device="cpu")
    sparsetrain.pack(model)  # A second packing changes nothing.
    stock = load_with_transformers(relu_int4)
    assert set(model.state_dict()) <= set(stock.state_dict())
    results = []
    for mlp in (model.model.layers[0].mlp, stock.model.layers[0].mlp):
        x = torch.linspace(-1, 1, 96).requires_grad_()
        mlp(x).sum().backward()
        plain = mlp(x.detach())
        mlp.up_proj.register_forward_hook(lambda layer, args, y: y + 1)
        results.append((x.grad, plain, mlp(x.detach())))
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore::sparsetrain.FallbackWarning")
def test_a_relu_ffns_tangent_agrees_with_its_gradient(relu_int4):
    mlp = sparsetrain.load_packed(relu_int4, device="cpu").model.layers[0].mlp
    x, direction = torch.linspace(-1, 1, 96), torch.randn(96)
    with torch.no_grad():
        _, tangent = torch.func.jvp(mlp, (x,), (direction,))
    (gradient,) = torch.autograd.grad(mlp(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(tangent.sum(), gradient @ direction)


@torch.no_grad()
def test_four_bit_layers_go_to_the_cuda_kernels(relu_int4, cuda_kernels):
    device, gemv_thresholds = cuda_kernels
    model = sparsetrain.load_packed(relu_int4, device=device, dtype="bf16")
    layouts = [type(layer.packed) for layer in packed_layers(model)]
    assert layouts == 2 * [Int4Columns, Int4Columns, QuantizedMatrix, Int4Columns]
    stock = load_with_transformers(relu_int4)
    for ids in (IDS[:1, :5], IDS[:1, :1]):
        logits = model(ids.to(device)).logits.float().cpu()
        assert relative_distance(logits, stock(ids).logits) < 0.03
    assert gemv_thresholds == 2 * [None, None, 0]  # Only down expects zeros.

    for_batches = sparsetrain.load_packed(relu_int4, device=device, dtype="bf16", batch=2)
    assert "CUDA" in describe_layers(for_batches, 2)["model.layers.0.mlp.up_proj"]


@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
def test_thresholds_skip_four_bit_columns_at_batch_1(relu_int4_with_thresholds, cuda_kernels):
    device, gemv_thresholds = cuda_kernels
    load = partial(load_for_generate, relu_int4_with_thresholds, device, torch.bfloat16)
    with pytest.warns(sparsetrain.FallbackWarning, match="needs batch 1"):
        load(pack="if_faster", batch=2, thresholds=True)
    model = load(pack="if_faster", batch=1, thresholds=True)
    thresholds = read_thresholds(model.config)

    def mask_new_token(threshold, layer, args):
        return apply_threshold(args[0], threshold) if args[0].shape[1] == 1 else args

    hooked = load(pack="if_faster", batch=2, thresholds=False)
    for name, threshold in thresholds.items():
        hooked.get_submodule(name).register_forward_pre_hook(partial(mask_new_token, threshold))

    def step(decoder, ids):
        decoder.prefill(ids[:, :2], torch.ones_like(ids[:, :2]))
        return decoder.step(ids[:, 2])

    for batch in (2, 1):
        ids = IDS[:batch, 3:6].to(device)
        expected = step(StaticDecoder(hooked, batch, 8, False), ids)
        decoder = StaticDecoder(model, batch, 8, False, thresholds)
        assert torch.equal(step(decoder, ids), expected)
        assert 0.25 < decoder.activation_sparsity() < 0.65
    assert all(gemv_thresholds[-4:-1])  # Those of qkv, o, and gate with up reached the kernel.


def test_no_weight_is_expanded_on_the_way_and_siblings_are_fused(int4, monkeypatch):
    for method in ("to_dense", "dense_rows"):
        monkeypatch.setattr(quantized_layers.QuantizedMatrix, method, pytest.fail)
    monkeypatch.setattr(ModelCompressor, "decompress_model", pytest.fail)
    model = sparsetrain.load_packed(int4, device="cpu")
    assert len(packed_layers(model)) == 2 * 4
    for layer in packed_layers(model):
        assert layer.packed.nbytes == layer.packed.shape.numel() * (4 + 32 / 8) / 8


@pytest.mark.parametrize(
    ("family", "activation", "options"),
    [
        ("llama", "relu", {"symmetric": False}),
        ("llama", "relu", {"skip": ["gate_proj", "up_proj", "down_proj", "v_proj"]}),
        ("opt", "relu", {"bits": 8, "group_size": 0}),
        ("mixtral", "silu", {}),
    ],
)
def test_our_own_checkpoints(tmp_path, family, activation, options):
    save_tiny_model(tmp_path / "model", family, activation)
    folder = quantize(tmp_path, **options)
    model = sparsetrain.load_packed(folder, device="cpu")
    assert packed_layers(model)
    assert_computes(model, folder)


@pytest.mark.skipif(not transformers_loads_zero_points(), reason="needs compressed-tensors 0.21")
def test_a_checkpoint_of_compressed_tensors_with_mixed_schemes(tmp_path):
    groups = {
        "wide": group(["re:.*v_proj", "lm_head"], num_bits=8, strategy="channel", group_size=None),
        "narrow": group(["re:.*[qkoepn]_proj"], num_bits=4, symmetric=False),
    }
    save_as_llm_compressor_does(tmp_path, groups, ignore=())
    model = sparsetrain.load_packed(tmp_path, device="cpu")
    assert model.lm_head.packed.bits == model.model.layers[0].self_attn.v_proj.packed.bits == 8
    assert model.model.layers[0].self_attn.q_proj.packed.bits == 4
    assert_computes(model, tmp_path)


@pytest.mark.parametrize("weights", [{"num_bits": 2}, {"num_bits": 4, "group_size": 4}])
def test_other_schemes_run_expanded_and_say_so(tmp_path, weights, caplog):
    save_as_llm_compressor_does(tmp_path, {"all": group(["Linear"], **weights)})
    expected = stock_tokens(load_with_transformers(tmp_path), tiny_tokenizer(), PROMPTS[:1], 2)
    assert run_generate(tmp_path, 2)["tokens"] == expected
    assert "runs expanded" in caplog.text


def test_zero_points_that_cannot_stay_packed_run_expanded_and_say_so(tmp_path, monkeypatch):
    save_as_llm_compressor_does(tmp_path, {"all": group(["Linear"], num_bits=4, symmetric=False)})
    monkeypatch.setattr("sparsetrain.models.load.transformers_loads_zero_points", lambda: False)
    with pytest.warns(sparsetrain.FallbackWarning, match="compressed-tensors 0.21"):
        kernels = run_generate(tmp_path, 2)["kernels"]
    assert kernels["model.layers.0.self_attn.o_proj"].startswith("dense")


def test_a_layer_whose_weight_is_read_is_expanded(int4, monkeypatch):
    stock_class = type(load_model(int4).model.layers[0].mlp)
    forward = stock_class.forward
    monkeypatch.setattr(
        stock_class, "forward", lambda mlp, x: forward(mlp, x) + mlp.up_proj.weight.mean()
    )
    model = sparsetrain.load_packed(int4, device="cpu")
    assert isinstance(model.model.layers[0].mlp.gate_proj, PackedLinear)
    assert_computes(model, int4)


def test_decode_steps_trace_as_one_graph(int4, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    model = sparsetrain.load_packed(int4, device="cpu")
    result = sparsetrain.generate(model, PROMPTS, max_new_tokens=3, compile=True)
    assert result.loop == "static cache, compiled blocks"
    assert result.tokens == stock_tokens(load_with_transformers(int4), tiny_tokenizer(), PROMPTS, 3)


def test_pack_takes_a_model_that_has_not_run_yet(int4):
    model = AutoModelForCausalLM.from_pretrained(int4)
    assert len(sparsetrain.pack(model).swapped) == 2 * 7
    assert_computes(model, int4)


def test_a_packed_model_casts_and_saves_as_a_plain_one(tmp_path):
    save_tiny_model(tmp_path / "model", "llama", "relu")
    export_model(str(tmp_path / "model"), tmp_path / "silu", None, as_silu=True)
    model = sparsetrain.load_packed(quantize(tmp_path, "silu"), device="cpu")
    expected = model(IDS).logits
    model.save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()
    torch.testing.assert_close(load_model(tmp_path / "plain")(IDS).logits, expected)
    torch.testing.assert_close(model.double()(IDS).logits.float(), expected)
    with pytest.raises(UserError, match="no new weights"):
        model.load_state_dict({})


@pytest.mark.parametrize("key", ["weight_packed", "weight_scale"])
def test_a_tensor_of_the_wrong_shape_never_reaches_a_kernel(int4, tmp_path, key):
    shutil.copytree(int4, tmp_path, dirs_exist_ok=True)
    name = f"model.layers.0.mlp.down_proj.{key}"
    for path in tmp_path.glob("*.safetensors"):
        tensors = load_file(path)
        if name in tensors:
            save_file(tensors | {name: tensors[name][:, :-1].contiguous()}, tmp_path / "cut")
            (tmp_path / "cut").replace(path)
    with pytest.raises(UserError, match=key):
        sparsetrain.load_packed(tmp_path, device="cpu")


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("folder", ["relu_int4", "relu_int4_with_thresholds"])
def test_the_cuda_kernels_decode_compiled_in_a_cuda_graph(folder, request, cuda_kernels):
    model = sparsetrain.load_packed(request.getfixturevalue(folder), dtype="fp16")
    result = sparsetrain.generate(model, PROMPTS[0], max_new_tokens=4)
    assert result.loop == "static cache, compiled blocks, CUDA graph"
    assert "CUDA" in result.kernels["model.layers.0.mlp.down_proj"]
    assert cuda_kernels[1]
    uncompiled = sparsetrain.generate(model, PROMPTS[0], max_new_tokens=4, compile=False)
    assert result.tokens[0][:2] == uncompiled.tokens[0][:2]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("batch", [1, 3])
def test_a_gpu_decodes_on_the_kernels_in_a_cuda_graph(int4, batch, monkeypatch):
    monkeypatch.setattr(quantized_layers.QuantizedMatrix, "dense_rows", pytest.fail)
    model = sparsetrain.load_packed(int4, dtype="fp16")
    stock = load_with_transformers(int4)
    assert relative_distance(model(IDS.cuda()).logits.float().cpu(), stock(IDS).logits) < 0.01
    result = sparsetrain.generate(model, PROMPTS[:batch], max_new_tokens=4)
    assert result.loop == "static cache, compiled blocks, CUDA graph"
    assert "Triton" in result.kernels["model.layers.0.mlp.down_proj"]
    assert result.tokens == stock_tokens(stock, tiny_tokenizer(), PROMPTS[:batch], 4)
