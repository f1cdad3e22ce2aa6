"""`pack` and `load_packed`: a packed model still behaves as the stock model does."""

import copy
import dataclasses
import weakref
from pathlib import Path

import pytest
import torch
from generation_cases import pruned_model
from models.tiny import padded_batch, tiny_tokenizer
from transformers import AutoModelForCausalLM

import sparsetrain
from sparsetrain import UserError
from sparsetrain.formats import ThreeLayer
from sparsetrain.inference.packing.prepare import describe_layers
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops.weight_formats import WEIGHT_FORMATS
from sparsetrain.runs.opening import open_model

STORED_RUN = Path(__file__).parents[1] / "stored/checkpoint-1"
MODELS = {
    "llama": {},
    "biases and a tied head": {"family": "qwen2", "tie_word_embeddings": True},
    "partly pruned": {"spare": ("0.self_attn.k_proj", "1.mlp")},
    "gpt2": {"family": "gpt2"},
    "pruned opt": {"family": "opt", "activation": "relu"},
    "relu opt": {"family": "opt", "activation": "relu", "sparsity": 0},
    "relu with pruned attention": {"activation": "relu", "spare": ("mlp",)},
    "experts": {"family": "mixtral", "num_local_experts": 4},
    "mamba": {"family": "mamba"},
    "rwkv, whose model rescales its layers' weights": {"family": "rwkv"},
}


def count_modules(model, module_type):
    return sum(isinstance(module, module_type) for module in model.modules())


def packed_copy(stock):
    model = copy.deepcopy(stock)
    sparsetrain.pack(model)
    return model


@pytest.mark.parametrize("case", MODELS)
def test_a_packed_model_computes_and_saves_the_same(case, tmp_path):
    stock = pruned_model(**MODELS[case])
    batch = padded_batch()
    model = packed_copy(stock)
    assert count_modules(model, PackedLinear | SparseFFN)
    assert type(model) is type(stock)
    torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)
    request = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 3}
    assert torch.equal(model.generate(**request), stock.generate(**request))

    assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_the_report_says_why_a_layer_stays_dense():
    model = pruned_model(spare=["0.self_attn.k_proj"])
    first, second = model.model.layers
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    second.mlp.down_proj.register_forward_hook(lambda *_: None)
    report = sparsetrain.pack(model)
    reasons = {name.removeprefix("model.layers."): why for name, why in report.skipped.items()}
    causes = {
        "0.self_attn.k_proj": "not pruned",
        "0.mlp.up_proj": "tied",
        "1.mlp.up_proj": "tied",
        "1.mlp.down_proj": "hooks",
        "lm_head": "outside",
    }
    assert reasons.keys() == causes.keys()
    assert all(cause in reasons[name] for name, cause in causes.items())

    kernels = describe_layers(model, tokens=1)
    assert kernels.keys() == {*report.swapped, *report.skipped}
    assert all(kernels[name] == f"dense: {why}" for name, why in report.skipped.items())
    assert {kernels[name] for name in report.swapped} == {first.mlp.down_proj.describe(1)}

    mamba = sparsetrain.pack(pruned_model("mamba"))
    assert "reads" in mamba.skipped["backbone.layers.0.mixer.dt_proj"]
    assert "stack" in str(sparsetrain.pack(pruned_model(**MODELS["experts"])))


def test_a_pruned_gated_relu_ffn_becomes_sparse_unless_it_is_hooked():
    model = pruned_model(activation="relu")
    hook_calls = []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: hook_calls.append(1))
    with torch.inference_mode():
        assert "of their dense size" in str(sparsetrain.pack(model))
    assert [count_modules(layer.mlp, PackedLinear) for layer in model.model.layers] == [0, 2]
    result = sparsetrain.generate(
        model.double(), "dog", tokenizer=tiny_tokenizer(), max_new_tokens=2
    )
    assert result.tokens
    assert hook_calls


def test_siblings_share_one_matmul_and_can_be_called_in_any_order():
    stock = pruned_model("qwen2")
    model = packed_copy(stock)
    matmuls = []
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            layer.register_forward_hook(lambda *_: matmuls.append(1))
    model(**padded_batch())
    assert len(matmuls) == 2 * 4  # Each decoder layer has qkv, o, gate with up, and down.

    attention = model.model.layers[0].self_attn
    stock_attention = stock.model.layers[0].self_attn
    x, y = torch.randn(2, 3, 16)
    for name, input in [
        ("v_proj", x),
        ("q_proj", x),
        ("k_proj", y),
        ("k_proj", y),
        ("q_proj", y),
        ("v_proj", y),
    ]:
        expected = stock_attention.get_submodule(name)(input)
        torch.testing.assert_close(attention.get_submodule(name)(input), expected)


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model = pruned_model()
    weights = [weakref.ref(weight) for name, weight in model.named_parameters() if "proj" in name]
    live_counts = []

    def count_and_pack(dense):
        live_counts.append(sum(weight() is not None for weight in weights))
        return ThreeLayer.from_dense(dense)

    counting_format = dataclasses.replace(WEIGHT_FORMATS[ThreeLayer], pack=count_and_pack)
    monkeypatch.setitem(WEIGHT_FORMATS, ThreeLayer, counting_format)
    sparsetrain.pack(model)
    assert live_counts == [14, 11, 9, 6, 4, 3, 2, 1]
    assert all(weight() is None for weight in weights)


def test_a_packed_model_can_be_copied_cast_moved_and_packed_again():
    stock = pruned_model()
    batch = padded_batch()
    model = packed_copy(stock)
    assert not sparsetrain.pack(model).swapped
    torch.testing.assert_close(
        copy.deepcopy(model).double()(**batch).logits, stock.double()(**batch).logits
    )

    logits_before = model(**batch).logits
    with pytest.raises(UserError, match="no new weights"):
        copy.deepcopy(model).load_state_dict(stock.state_dict())
    with pytest.raises(UserError, match="no new weights"):
        model.load_state_dict({name: -value for name, value in stock.state_dict().items()})
    assert torch.equal(model(**batch).logits, logits_before)

    model.to("meta")
    assert {tensor.device.type for tensor in [*model.buffers(), *model.parameters()]} == {"meta"}


def test_a_model_that_is_not_pruned_is_refused_unchanged(tmp_path):
    model = pruned_model(sparsity=0.25)
    modules_before = list(model.modules())
    with pytest.raises(UserError, match=r"8-bit.*not pruned.*25%.*sparsetrain prune"):
        sparsetrain.pack(model)
    assert list(model.modules()) == modules_before
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not pruned"):
        sparsetrain.load_packed(tmp_path)
    with pytest.raises(UserError, match=r"not a str.*load_packed"):
        sparsetrain.pack(str(tmp_path))


def test_a_folder_and_a_run_load_packed(tmp_path):
    pruned = pruned_model()
    pruned.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    ids = torch.randint(300, (2, 5))
    for source, stock, swapped_type in [
        (tmp_path, pruned, PackedLinear),
        (STORED_RUN, open_model(STORED_RUN), SparseFFN),
    ]:
        model = sparsetrain.load_packed(source, device="cpu")
        assert count_modules(model, swapped_type)
        with torch.no_grad():
            torch.testing.assert_close(model(ids).logits, stock(ids).logits)
        assert sparsetrain.generate(model, "a", max_new_tokens=2, ignore_end=True).tokens_per_s > 0
