"""Tests that compare a model after `patch` with the same model unpatched."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from models.tiny import enable_checkpointing, padded_batch, run_stock, tiny_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from sparsetrain import UserError, pack
from sparsetrain.models import load_model, patch
from sparsetrain.nn import SparsityController, SparsitySettings, patch_linears
from sparsetrain.nn.sparse_ffn import find_sparse_ffns

COEFFICIENT = 0.3
CASES = {
    "llama": ("llama", {}),
    "biased": ("llama", {"mlp_bias": True}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "arcee": ("arcee", {}),
    "arcee-squared": ("arcee", {"activation": "relu2"}),
    "llama-squared": ("llama", {"activation": "relu2"}),
    "nemotron": ("nemotron", {"activation": "relu2"}),
    "nanochat": ("nanochat", {"activation": "relu2"}),
    "olmo2": ("olmo2", {}),
    "gemma3": ("gemma3_text", {}),
    "phi3-fused": ("phi3", {}),
    "gpt2-conv1d": ("gpt2", {}),
    "opt": ("opt", {}),
    "opt-post-ln": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 8}),
}
# Llama's FFN is a module of its own, and OPT's is inline in the decoder layer.
llama_and_opt = pytest.mark.parametrize("family", ["llama", "opt"])


def stock_and_patched(family, activation="relu", **changes):
    """Return a stock model, and a patched one with the same weights."""
    stock = tiny_model(family, activation, **changes)
    model = tiny_model(family, activation, **changes)
    patch(model, to_relu=not activation.startswith("relu"))
    return stock, model


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_step_matches_stock(stock, model, batch, path="sparse", before_backward=None):
    """Check one step's loss, statistics and gradients against the stock model with an L1 term."""
    output, l1, nonzeros = run_stock(stock, batch)
    (output.loss + COEFFICIENT * l1).backward()
    controller = SparsityController(model, SparsitySettings(coefficient=COEFFICIENT, path=path))
    loss = controller.attach(model(**batch).loss)
    if before_backward:
        before_backward()
    loss.backward()
    statistics = controller.step()
    assert_close((loss, statistics.l1, statistics.nonzeros), (output.loss, l1, nonzeros))
    assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_gradients_and_statistics_leave_out_padding(case, path):
    family, changes = CASES[case]
    assert_step_matches_stock(*stock_and_patched(family, **changes), padded_batch(), path)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["llama", "opt", "nemotron", "phi3-fused", "gpt2-conv1d"])
def test_a_patched_model_runs_the_kernels(case, kernel_device):
    family, changes = CASES[case]
    stock, model = (each.cuda() for each in stock_and_patched(family, hidden_size=64, **changes))
    batch = {name: tensor.cuda() for name, tensor in padded_batch().items()}
    controller = SparsityController(model, SparsitySettings(coefficient=COEFFICIENT, path="sparse"))
    with torch.autocast("cuda", torch.float16):
        output, l1, nonzeros = run_stock(stock, batch)
        loss = controller.attach(model(**batch).loss)
    (output.loss + COEFFICIENT * l1).backward()
    loss.backward()
    statistics = controller.step()
    assert_close(
        (loss, statistics.l1, statistics.nonzeros),
        (output.loss, l1.float(), nonzeros),
        rtol=0.01,
        atol=0,
    )
    actual = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    expected = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()])
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("case", CASES)
def test_parameters_keep_their_identity_names_and_order(case, tmp_path):
    family, changes = CASES[case]
    model = tiny_model(family, **changes).eval()
    ids = padded_batch()["input_ids"]
    identities = [(name, id(parameter)) for name, parameter in model.named_parameters()]
    keys = [*model.state_dict()]
    logits = model(ids).logits
    report = patch(model)
    assert (len(report.swapped), report.skipped) == (2, {})
    assert "2 of 2" in str(report)
    assert [(name, id(parameter)) for name, parameter in model.named_parameters()] == identities
    assert [*model.state_dict()] == keys
    assert [(ffn.path, ffn.training) for ffn in find_sparse_ffns(model)] == [("dense", False)] * 2
    model.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, logits)


@llama_and_opt
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_recomputation_finds_its_own_mask_after_another_pass(family, reentrant, left):
    stock, model = stock_and_patched(family)
    enable_checkpointing(model, reentrant)
    assert_step_matches_stock(
        stock,
        model,
        padded_batch(left=left),
        before_backward=lambda: model(**padded_batch((9, 9, 1, 9))),
    )


@llama_and_opt
def test_the_mask_is_found_however_it_is_passed(family):
    _, model = stock_and_patched(family)
    batch = padded_batch()
    ids = batch["input_ids"]
    mask = batch["attention_mask"]
    embedded = torch.randn(*ids.shape, 16)
    for call, tokens in [
        (lambda: model(ids, mask), 20),
        (lambda: model(ids), 36),
        (lambda: model.get_decoder()(ids, mask.bool()), 20),
        (lambda: find_sparse_ffns(model)[1](torch.randn(5, 16)), 5),
        (lambda: model(inputs_embeds=embedded, attention_mask=mask), 20),
    ]:
        call()
        assert find_sparse_ffns(model)[1].tokens == tokens


@llama_and_opt
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_stock_models_tokens(family, cache):
    stock, model = stock_and_patched(family)
    batch = {name: value for name, value in padded_batch(left=True).items() if name != "labels"}
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": cache,
        "pad_token_id": 0,
    }
    find_sparse_ffns(model)[0].path = "sparse"
    assert torch.equal(
        model.eval().generate(**batch, **options), stock.eval().generate(**batch, **options)
    )


@llama_and_opt
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_shares_nothing(family, duplicate):
    stock, original = stock_and_patched(family)
    assert_step_matches_stock(stock, duplicate(original.double()).float(), padded_batch())
    assert all(parameter.grad is None for parameter in original.parameters())
    assert find_sparse_ffns(original)[0].tokens == 0


@pytest.mark.parametrize(
    ("family", "classes"), [("llama", ["PatchedFFN"]), ("opt", ["InlineFFN", "BypassedLinear"])]
)
def test_the_names_in_a_pickle_stay_the_same(family, classes):
    """Users' pickles of whole models load only as long as these names stay where they are."""
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("sparsetrain"):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    _, model = stock_and_patched(family, "silu")
    find_sparse_ffns(model)[0].prepare_for_decoding()
    RecordingUnpickler(io.BytesIO(pickle.dumps(model))).load()
    assert names == {
        "sparsetrain.models.activation.name_activation",
        "sparsetrain.models.padding.Padding",
        "sparsetrain.models.patching.warn_if_adapters_lose_relu",
        "sparsetrain.nn.sparse_ffn._save_by_output",
        *(f"sparsetrain.models.blocks.{name}" for name in classes),
    }


@llama_and_opt
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_step_with_checkpointing_matches_stock(family, whole):
    torch.compiler.reset()
    stock, model = stock_and_patched(family, use_cache=False)
    enable_checkpointing(model, reentrant=False)
    modules = [model] if whole else model.get_decoder().layers
    # In the other cases, the stock code has graph breaks of its own.
    fullgraph = family == "opt" and not whole
    for module in modules:
        module.compile(backend="aot_eager", fullgraph=fullgraph)
    assert_step_matches_stock(stock, model, padded_batch())


@llama_and_opt
def test_patching_twice_changes_nothing(family):
    stock, model = stock_and_patched(family)
    report = patch(model)
    assert not report.swapped
    assert "already" in str(report)
    assert_step_matches_stock(stock, model, padded_batch())


def test_the_config_names_the_true_activation_throughout_the_change_to_relu(tmp_path):
    stock, original = stock_and_patched("llama", "silu")
    model = copy.deepcopy(original)
    batch = padded_batch()
    controller = SparsityController(model, SparsitySettings(target=4, relu_steps=2))
    assert model.config.hidden_act == "silu"
    assert_close(model(**batch).logits, stock(**batch).logits)

    def step():
        controller.attach(model(**batch).loss).backward()
        controller.step()
        model.save_pretrained(tmp_path)

    step()
    with pytest.raises(UserError, match=r"SiLU.*ReLU.*relu_steps"):
        load_model(tmp_path)
    with pytest.raises(KeyError, match="between_silu_and_relu"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    step()
    assert (model.config.hidden_act, original.config.hidden_act) == ("relu", "silu")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits, model(**batch).logits
    )


@pytest.mark.parametrize(
    ("family", "activation"),
    [
        ("gpt2", "gelu_new"),
        ("gemma3_text", "gelu_pytorch_tanh"),
        ("opt", "gelu"),
        ("phi3", "silu"),
        ("olmo2", "silu"),
    ],
)
def test_other_families_change_to_relu_and_load_as_stock_models(family, activation, tmp_path):
    stock, model = stock_and_patched(family, activation)
    batch = padded_batch()
    controller = SparsityController(model, SparsitySettings(target=4, relu_steps=2))
    assert model.config.to_dict() == stock.config.to_dict()
    assert_close(model(**batch).logits, stock(**batch).logits)
    for _ in range(2):
        controller.attach(model(**batch).loss).backward()
        controller.step()
    model.save_pretrained(tmp_path)
    expected = tiny_model(family, "relu")(**batch).logits
    assert_close(model(**batch).logits, expected)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits, expected)


@pytest.mark.parametrize(
    ("family", "reason"), [("mpt", "cannot name another"), ("recurrent_gemma", "same config key")]
)
def test_to_relu_refuses_a_model_that_would_load_as_another(family, reason):
    model = tiny_model(family, "gelu", attention_window_size=8)
    with pytest.raises(UserError, match=reason):
        patch(model, to_relu=True)


@pytest.mark.parametrize("case", ["arcee-squared", "nanochat", "phi3-fused", "gpt2-conv1d"])
def test_a_packed_model_decodes_from_the_fired_rows(case, tmp_path):
    family, changes = CASES[case]
    stock = tiny_model(family, **changes).eval()
    model = tiny_model(family, **changes)
    pack(model)
    assert [ffn.describe(tokens=4) for ffn in find_sparse_ffns(model)] == ["fired rows (torch)"] * 2
    ids = padded_batch()["input_ids"]
    with torch.no_grad():
        for tokens in (ids[:, :1], ids):
            assert_close(model(tokens).logits, stock(tokens).logits)
    model.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, stock(ids).logits)


def test_the_activation_module_overrules_the_config():
    model = tiny_model("llama", "silu")
    for layer in model.model.layers:
        layer.mlp.act_fn = nn.ReLU()
    assert len(patch(model).swapped) == 2
    assert model.config.hidden_act == "relu"


@pytest.mark.parametrize(
    ("family", "activation", "changes", "reason"),
    [
        ("llama", "silu", {}, "to_relu=True"),
        ("llama", "gelu", {}, "GELU.*to_relu=True"),
        ("opt", "gelu", {}, "GELU.*to_relu=True"),
        ("llama", "mish", {}, "Mish"),
        ("mixtral", "relu", {"num_local_experts": 2}, "mixture of experts"),
        ("bitnet", "relu2", {}, "does not compute"),  # It has a norm before its down projection.
    ],
)
def test_nothing_to_swap_is_an_error(family, activation, changes, reason):
    with pytest.raises(UserError, match=reason):
        patch(tiny_model(family, activation, **changes))


class Adapter(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def test_an_adapter_is_skipped_and_can_be_patched_once_merged(caplog):
    model = tiny_model()
    batch = padded_batch()
    model.model.layers[0].mlp.up_proj.__class__ = Adapter
    logits = model(**batch).logits
    report = patch(model)
    assert report.swapped == ["model.layers.1.mlp"]
    assert "Adapter" in report.skipped["model.layers.0.mlp"]
    assert str(report) in caplog.text
    assert_close(model(**batch).logits, logits)
    model.model.layers[0].mlp.up_proj.__class__ = nn.Linear
    assert patch(model).swapped == ["model.layers.0.mlp"]
    assert_step_matches_stock(tiny_model(), model, batch)


def test_to_relu_refuses_to_change_only_some_ffns():
    model = tiny_model("llama", "silu")
    model.model.layers[1].mlp.up_proj.__class__ = Adapter
    with pytest.raises(UserError, match=r"to_relu.*every.*Adapter"):
        patch(model, to_relu=True)
    assert not find_sparse_ffns(model)


def test_settings_import_without_transformers():
    code = (
        "import sys, sparsetrain; sparsetrain.models; import sparsetrain.models.settings; "
        "print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers"} & set(imported)


@llama_and_opt
def test_patch_works_after_patch_linears(family):
    model = tiny_model(family)
    patch_linears(model)
    assert len(patch(model).swapped) == 2
    assert_step_matches_stock(tiny_model(family), model, padded_batch())


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.GELU])
def test_a_users_head_around_a_stock_model_is_left_alone(wrapped, activation):
    model = tiny_model("llama", "silu")
    if wrapped:
        model = torch.nn.ModuleDict({"language_model": model})
    head = torch.nn.Sequential(torch.nn.Linear(8, 8), activation(), torch.nn.Linear(8, 8))
    model.heads = torch.nn.ModuleList([head])
    report = patch(model, to_relu=True)
    assert (len(report.swapped), report.skipped) == (2, {})
    assert not find_sparse_ffns(head)
    assert patch(head, to_relu=True).swapped


def test_a_stock_mlp_with_hooks_is_replaced_and_keeps_them():
    model = tiny_model("llama")
    calls = []
    handle = model.model.layers[0].mlp.register_forward_hook(lambda ffn, *_: calls.append(ffn))
    patch(model)
    model(**padded_batch())
    handle.remove()
    model(**padded_batch())
    assert calls == find_sparse_ffns(model)[:1]
