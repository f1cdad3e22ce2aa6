"""A packed model is still the model, to `transformers` and to its user."""

import copy
import weakref
from pathlib import Path

import pytest
import torch
from generation_cases import pruned_model
from models.tiny import padded, tiny_tokenizer
from transformers import AutoModelForCausalLM

import sparsetrain
from sparsetrain import UserError
from sparsetrain.formats import ThreeLayer
from sparsetrain.inference.packing.prepare import describe_layers
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.runs.opening import open_model

RUN = Path(__file__).parents[1] / "stored/checkpoint-1"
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
    "rwkv, whose model rescales its blocks' weights": {"family": "rwkv"},
}


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("case", MODELS)
def test_it_computes_and_saves_the_same(case, tmp_path):
    stock, batch = pruned_model(**MODELS[case]), padded()
    sparsetrain.pack(model := copy.deepcopy(stock))
    assert count(model, PackedLinear | SparseFFN)
    assert type(model) is type(stock)
    torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)
    prompt = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 3}
    assert torch.equal(model.generate(**prompt), stock.generate(**prompt))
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
    assert {name.removeprefix("model.layers."): why for name, why in report.skipped.items()} == {
        "0.self_attn.k_proj": "it is not pruned",
        "0.mlp.up_proj": "its weight is tied to another layer's",
        "1.mlp.up_proj": "its weight is tied to another layer's",
        "1.mlp.down_proj": "it has hooks, or is quantized or offloaded",
        "lm_head": "it is outside the blocks",
    }
    kernels = describe_layers(model, 1)
    assert kernels.keys() == {*report.swapped, *report.skipped}
    assert all(kernels[name] == f"dense: {why}" for name, why in report.skipped.items())
    assert {kernels[name] for name in report.swapped} == {first.mlp.down_proj.describe(1)}
    assert "another module reads its weight" in str(sparsetrain.pack(pruned_model("mamba")))
    assert "stack of experts" in str(sparsetrain.pack(pruned_model(**MODELS["experts"])))


def test_a_pruned_relu_block_with_a_gate_still_skips_unless_it_is_hooked():
    model, calls = pruned_model(activation="relu"), []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode():
        assert "of their dense size" in str(sparsetrain.pack(model))
    assert [count(layer.mlp, PackedLinear) for layer in model.model.layers] == [0, 2]
    assert sparsetrain.generate(
        model.double(), "dog", tokenizer=tiny_tokenizer(), max_new_tokens=2
    ).tokens
    assert calls


def test_siblings_are_one_product_in_whatever_order_they_are_called():
    stock = pruned_model("qwen2")
    sparsetrain.pack(model := copy.deepcopy(stock))
    calls = []
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            layer.register_forward_hook(lambda *_: calls.append(1))
    model(**padded())
    assert len(calls) == 2 * 4
    ours, theirs, (x, y) = (
        model.model.layers[0].self_attn,
        stock.model.layers[0].self_attn,
        torch.randn(2, 3, 16),
    )
    for name, given in [
        ("v_proj", x),
        ("q_proj", x),
        ("k_proj", y),
        ("k_proj", y),
        ("q_proj", y),
        ("v_proj", y),
    ]:
        torch.testing.assert_close(getattr(ours, name)(given), getattr(theirs, name)(given))


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model, alive, pack = pruned_model(), [], ThreeLayer.from_dense
    weights = [weakref.ref(weight) for name, weight in model.named_parameters() if "proj" in name]
    monkeypatch.setattr(
        ThreeLayer,
        "from_dense",
        lambda w: alive.append(sum(r() is not None for r in weights)) or pack(w),
    )
    sparsetrain.pack(model)
    assert alive == [14, 11, 9, 6, 4, 3, 2, 1]
    assert not any(weight() is not None for weight in weights)


def test_it_can_be_copied_cast_moved_and_packed_again():
    stock, batch = pruned_model(), padded()
    sparsetrain.pack(model := copy.deepcopy(stock))
    assert not sparsetrain.pack(model).swapped
    torch.testing.assert_close(
        copy.deepcopy(model).double()(**batch).logits, stock.double()(**batch).logits
    )
    before = model(**batch).logits
    with pytest.raises(UserError, match="takes no new weights"):
        copy.deepcopy(model).load_state_dict(stock.state_dict())
    with pytest.raises(UserError, match="takes no new weights"):
        model.load_state_dict({name: -value for name, value in stock.state_dict().items()})
    assert torch.equal(model(**batch).logits, before)
    assert {
        tensor.device.type for tensor in [*model.to("meta").buffers(), *model.parameters()]
    } == {"meta"}


def test_a_model_that_is_not_pruned_is_refused_unchanged(tmp_path):
    model = pruned_model(sparsity=0.25)
    before = list(model.modules())
    with pytest.raises(UserError, match=r"is not pruned.*sparsest has 25%.*sparsetrain prune"):
        sparsetrain.pack(model)
    assert list(model.modules()) == before
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is not pruned"):
        sparsetrain.load_packed(tmp_path)
    with pytest.raises(UserError, match="load_packed takes a name"):
        sparsetrain.pack(str(tmp_path))


def test_a_folder_and_a_run_load_packed(tmp_path):
    for part in (stock := pruned_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    ids = torch.randint(300, (2, 5))
    for source, wanted, kind in [
        (tmp_path, stock, PackedLinear),
        (RUN, open_model(RUN), SparseFFN),
    ]:
        model = sparsetrain.load_packed(source, device="cpu")
        assert count(model, kind)
        with torch.no_grad():
            torch.testing.assert_close(model(ids).logits, wanted(ids).logits)
        assert sparsetrain.generate(model, "a", max_new_tokens=2, ignore_end=True).tokens_per_s > 0
