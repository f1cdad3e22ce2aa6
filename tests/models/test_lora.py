"""The adapters of `peft` on patched FFNs, against the same adapters on the stock model."""

import copy
import gc
import pickle
import warnings
import weakref

import peft
import pytest
import torch
from models.tiny import enable_checkpointing, padded_batch, tiny_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from sparsetrain import FallbackWarning
from sparsetrain.models import patch
from sparsetrain.nn import SparsityController, SparsitySettings, adapters, path_costs
from sparsetrain.nn.sparse_ffn import find_sparse_ffns
from sparsetrain.ops.ffn.backends import reference

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:Could not find a config", "error::sparsetrain.FallbackWarning"
)

# These have three layers, bypassed layers, transposed layers, and a fused gate and up.
FAMILIES = ["llama", "opt", "gpt2", "phi3"]


def base_model(family):
    gpt2 = {"activation_function": "relu", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return tiny_model(family, **(gpt2 if family == "gpt2" else {}))


def with_lora(model, **options):
    """Add LoRA whose B is not zero, so that it changes the output and A has a gradient."""
    torch.manual_seed(1)
    defaults = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))


def patched_and_stock(family, order="before", path="sparse", **options):
    stock = with_lora(base_model(family), **options)
    model = base_model(family)
    if order == "before":
        patch(model)
    model = with_lora(model, **options)
    if order == "after":
        assert len(patch(model).swapped) == 2
    for ffn in find_sparse_ffns(model):
        ffn.path = path
    return model.double().train(), stock.double().train()


def logits_and_gradients(model, batch):
    torch.manual_seed(2)
    model.zero_grad()
    logits = model(**batch).logits
    logits.sin().sum().backward()
    return logits, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same(model, stock):
    batch = padded_batch()
    actual, expected = (logits_and_gradients(each, batch) for each in (model, stock))
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def train(model, settings, steps=3):
    controller = SparsityController(model.train(), settings)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.03)
    batch = padded_batch()
    history = []
    for _ in range(steps):
        controller.attach(model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(controller.step(optimizer))
    return history


@pytest.fixture
def sparse_calls(monkeypatch):
    calls = []
    forward = reference.forward
    monkeypatch.setattr(reference, "forward", lambda *args: calls.append(1) or forward(*args))
    return calls


@pytest.mark.parametrize("path", ["sparse", "dense"])
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_those_of_the_stock_model(sparse_calls, family, order, path):
    assert_same(*patched_and_stock(family, order, path))
    assert len(sparse_calls) == (2 if path == "sparse" else 0)


@pytest.mark.parametrize("path", ["sparse", "dense"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["down_proj"], "use_rslora": True}),
        ("opt", {"target_modules": ["fc1"], "lora_bias": True}),
        ("opt", {"bias": "all"}),
    ],
)
def test_loras_options(family, options, path):
    assert_same(*patched_and_stock(family, path=path, **options))


@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lora_dropout": 0.3}, "lora_dropout"),
        ({"use_dora": True}, "Dora"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["up_proj", "fc1"]}, "ModulesToSave"),
    ],
)
def test_other_adapters_fall_back_to_the_dense_path(family, options, reason):
    with pytest.warns(FallbackWarning, match=reason):
        assert_same(*patched_and_stock(family, **options))


def test_auto_stays_dense_under_dropout_and_counts_the_cheaper_dense_path(monkeypatch):
    def last_paths(cost, **options):
        monkeypatch.setattr(path_costs, "sparse_cost", lambda *_: torch.full((2,), cost))
        model, _ = patched_and_stock("llama", **options)
        return train(model, SparsitySettings(target=4))[-1].paths

    assert last_paths(0.5) == ["sparse"] * 2
    assert last_paths(0.8) == ["dense"] * 2
    with pytest.warns(FallbackWarning, match="lora_dropout"):
        assert last_paths(0.5, lora_dropout=0.1) == ["dense"] * 2


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_adapters_can_be_switched_mixed_merged_and_unloaded(family):
    ids = padded_batch()["input_ids"]

    @torch.no_grad()
    def outputs(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=1, target_modules="all-linear", init_lora_weights=False)
        model.add_adapter("second", config)
        results = [model.double().eval()(ids).logits]
        with model.disable_adapter():
            results.append(model(ids).logits)
        if family != "opt":  # OPT flattens its batch, so that peft cannot mix adapters in it.
            names = ["default", "second", "__base__", "second"]
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                results.append(model(ids, adapter_names=names).logits)
        model.base_model.set_adapter(["default", "second"])
        results.append(model(ids).logits)
        model.merge_adapter()
        results.append(model(ids).logits)
        model.unmerge_adapter()
        return [*results, model.merge_and_unload()(ids).logits]

    model, stock = patched_and_stock(family)
    assert_close(outputs(model), outputs(stock), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_copies_and_checkpointing_change_nothing(family):
    model, stock = patched_and_stock(family)
    assert_same(model, stock)
    assert_same(copy.deepcopy(model), stock)
    assert_same(pickle.loads(pickle.dumps(model)), stock)
    enable_checkpointing(model, reentrant=False)
    assert_same(model, stock)


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3"])
def test_the_merged_matrices_are_not_kept_for_backward(monkeypatch, family):
    storages = []
    compute = adapters.LoraSum.compute

    def recording_compute(self):
        matrix = compute(self)
        storages.append(weakref.ref(matrix.untyped_storage()))
        return matrix

    monkeypatch.setattr(adapters.LoraSum, "compute", recording_compute)
    loss = patched_and_stock(family)[0](**padded_batch()).loss
    gc.collect()
    assert loss.requires_grad and storages
    assert all(storage() is None for storage in storages)


def test_the_kernels_train_lora_on_a_16_bit_model(kernel_device):
    model, stock = patched_and_stock("llama")
    batch = padded_batch()
    _, expected = logits_and_gradients(stock, batch)

    def error(model):
        model = model.to(kernel_device, torch.float16)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        on_device = {name: tensor.to(kernel_device) for name, tensor in batch.items()}
        _, gradients = logits_and_gradients(model, on_device)
        differences = [(gradients[name].cpu() - expected[name]).flatten() for name in expected]
        return torch.cat(differences).norm()

    assert error(model) <= 2 * error(copy.deepcopy(stock))


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_lora_makes_a_model_sparser_and_reloads_as_it_was_trained(tmp_path, caplog, family):
    model, _ = patched_and_stock(family, init_lora_weights=True)
    settings = {"path": "sparse", "revive": True, "dead_after_tokens": 1}
    history = train(model, SparsitySettings(coefficient=0.3, **settings), steps=12)
    assert history[-1].nonzeros.mean() < 0.8 * history[0].nonzeros.mean()
    assert caplog.text.count("sparsity.revive has no effect") == 1
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base_model(family).double(), tmp_path)
    batch = padded_batch()
    assert_close(loaded(**batch).logits, model(**batch).logits, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("targets", "is_steered"), [("all-linear", True), (["q_proj"], False)])
def test_the_coefficient_is_steered_or_a_warning_says_why_not(caplog, targets, is_steered):
    model, _ = patched_and_stock("llama", target_modules=targets)
    first, *_, last = train(model, SparsitySettings(target=4))
    assert (last.coefficient > first.coefficient) == is_steered
    assert caplog.text.count("target_modules") == (0 if is_steered else 1)


@pytest.mark.parametrize("order", ["before", "after"])
def test_saving_adapters_that_need_relu_says_how_to_load_them(tmp_path, order):
    tiny_model("llama", "silu").save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if order == "before":
        patch(model, to_relu=True)
    model = with_lora(model)
    if order == "after":
        patch(model, to_relu=True)
    train(model, SparsitySettings(target=4, relu_steps=2))
    batch = padded_batch()
    expected = model(**batch).logits

    with pytest.warns(UserWarning, match="hidden_act='relu'"):
        model.save_pretrained(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", hidden_act="relu")
    assert_close(
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(**batch).logits, expected
    )

    with warnings.catch_warnings(action="error"):
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(**batch).logits, expected, rtol=1e-4, atol=1e-4)
