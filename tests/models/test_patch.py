"""`patch` against the same model, unpatched."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from models.tiny import checkpoint_layers, padded, run_stock, tiny_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from sparsetrain import UserError
from sparsetrain.models import load_model, patch
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings, patch_linears

COEFFICIENT = 0.3
CASES = {
    "llama": ("llama", {}),
    "biased": ("llama", {"mlp_bias": True}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "arcee": ("arcee", {}),
    "opt": ("opt", {}),
    "opt-post-ln": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 8}),
}
both_shapes = pytest.mark.parametrize("family", ["llama", "opt"])


def pair(family, activation="relu", **changes):
    stock, model = (
        tiny_model(family, activation, **changes),
        tiny_model(family, activation, **changes),
    )
    patch(model, to_relu=activation == "silu")
    return stock, model


def blocks(model):
    return [module for module in model.modules() if isinstance(module, SparseFFN)]


def check_step(stock, model, batch, path="sparse", between=None):
    output, l1, nonzeros = run_stock(stock, batch)
    (output.loss + COEFFICIENT * l1).backward()
    controller = SparsityController(model, SparsitySettings(coefficient=COEFFICIENT, path=path))
    loss = controller.attach(model(**batch).loss)
    if between:
        between()
    loss.backward()
    statistics = controller.step()
    assert_close((loss, statistics.l1, statistics.nonzeros), (output.loss, l1, nonzeros))
    gradients = [
        {name: value.grad for name, value in each.named_parameters()} for each in (model, stock)
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_gradients_and_statistics_leave_out_padding(case, path):
    family, changes = CASES[case]
    check_step(*pair(family, **changes), padded(), path)


@pytest.mark.gpu
@both_shapes
def test_a_patched_model_runs_the_kernels(family, kernel_device):
    stock, model = (each.cuda() for each in pair(family, hidden_size=64))
    batch = {name: tensor.cuda() for name, tensor in padded().items()}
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
    ours, theirs = (
        torch.cat([value.grad.flatten() for value in each.parameters()]) for each in (model, stock)
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("case", CASES)
def test_parameters_keep_their_identity_names_and_order(case, tmp_path):
    family, changes = CASES[case]
    model, ids = tiny_model(family, **changes).eval(), padded()["input_ids"]
    before, keys, logits = (
        [(n, id(p)) for n, p in model.named_parameters()],
        [*model.state_dict()],
        model(ids).logits,
    )
    report = patch(model)
    assert (len(report.swapped), report.skipped) == (2, {})
    assert "Swapped 2 of 2" in str(report)
    assert [(n, id(p)) for n, p in model.named_parameters()] == before
    assert [*model.state_dict()] == keys
    assert [(block.path, block.training) for block in blocks(model)] == [("dense", False)] * 2
    model.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, logits)


@both_shapes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_recomputation_finds_its_own_mask_after_another_pass(family, reentrant, left):
    stock, model = pair(family)
    checkpoint_layers(model, reentrant)
    check_step(stock, model, padded(left=left), between=lambda: model(**padded((9, 9, 1, 9))))


@both_shapes
def test_the_mask_is_found_however_it_is_passed(family):
    model, batch = pair(family)[1], padded()
    ids, mask = batch["input_ids"], batch["attention_mask"]
    embedded = torch.randn(*ids.shape, 16)
    for call, tokens in [
        (lambda: model(ids, mask), 20),
        (lambda: model(ids), 36),
        (lambda: model.get_decoder()(ids, mask.bool()), 20),
        (lambda: blocks(model)[1](torch.randn(5, 16)), 5),
        (lambda: model(inputs_embeds=embedded, attention_mask=mask), 20),
    ]:
        call()
        assert blocks(model)[1].tokens == tokens


@both_shapes
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(family, cache):
    stock, model = pair(family)
    batch = {name: value for name, value in padded(left=True).items() if name != "labels"}
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": cache,
        "pad_token_id": 0,
    }
    blocks(model)[0].path = "sparse"
    assert torch.equal(
        model.eval().generate(**batch, **options), stock.eval().generate(**batch, **options)
    )


@both_shapes
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_shares_nothing(family, duplicate):
    stock, original = pair(family)
    check_step(stock, duplicate(original.double()).float(), padded())
    assert all(parameter.grad is None for parameter in original.parameters())
    assert blocks(original)[0].tokens == 0


@both_shapes
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_with_checkpointing(family, whole):
    torch.compiler.reset()
    stock, model = pair(family, use_cache=False)
    checkpoint_layers(model, reentrant=False)
    for part in [model] if whole else model.get_decoder().layers:
        part.compile(
            backend="aot_eager", fullgraph=family == "opt" and not whole
        )  # stock code breaks the others
    check_step(stock, model, padded())


@both_shapes
def test_patching_twice_changes_nothing(family):
    stock, model = pair(family)
    report = patch(model)
    assert not report.swapped
    assert "already" in str(report)
    check_step(stock, model, padded())


def test_the_config_tells_the_truth_all_through_the_change_to_relu(tmp_path):
    stock, original = pair("llama", "silu")
    model, batch = copy.deepcopy(original), padded()
    controller = SparsityController(model, SparsitySettings(target=4, relu_steps=2))
    assert model.config.hidden_act == "silu"
    assert_close(model(**batch).logits, stock(**batch).logits)

    def step():
        controller.attach(model(**batch).loss).backward()
        controller.step()
        model.save_pretrained(tmp_path)

    step()
    with pytest.raises(UserError, match="between SiLU and ReLU"):
        load_model(tmp_path)
    with pytest.raises(KeyError, match="between_silu_and_relu"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    step()
    assert (model.config.hidden_act, original.config.hidden_act) == ("relu", "silu")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits, model(**batch).logits
    )


def test_the_module_decides_and_not_the_config():
    model = tiny_model("llama", "silu")
    for layer in model.model.layers:
        layer.mlp.act_fn = nn.ReLU()
    assert len(patch(model).swapped) == 2
    assert model.config.hidden_act == "relu"


@pytest.mark.parametrize(
    ("family", "activation", "changes", "reason"),
    [
        ("llama", "silu", {}, "to_relu=True"),
        ("llama", "gelu", {}, "GELU"),
        ("opt", "gelu", {}, "GELU"),
        ("arcee", "relu2", {}, "ReLUSquared"),
        ("mixtral", "relu", {"num_local_experts": 2}, "mixture of experts"),
        ("granite", "relu", {}, "GraniteMLP is not a block of"),
        ("gpt2", "relu", {}, "GPT2MLP is not a block of"),
    ],
)
def test_nothing_to_swap_is_an_error(family, activation, changes, reason):
    with pytest.raises(UserError, match=reason):
        patch(tiny_model(family, activation, **changes))


class Adapter(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def test_an_adapter_is_skipped_and_can_be_patched_once_merged(caplog):
    model, batch = tiny_model(), padded()
    model.model.layers[0].mlp.up_proj.__class__ = Adapter
    logits = model(**batch).logits
    report = patch(model)
    assert report.swapped == ["model.layers.1.mlp"]
    assert "Adapter" in report.skipped["model.layers.0.mlp"]
    assert str(report) in caplog.text
    assert_close(model(**batch).logits, logits)
    model.model.layers[0].mlp.up_proj.__class__ = nn.Linear
    assert patch(model).swapped == ["model.layers.0.mlp"]
    check_step(tiny_model(), model, batch)


def test_half_a_model_never_changes_its_activation():
    model = tiny_model("llama", "silu")
    model.model.layers[1].mlp.up_proj.__class__ = Adapter
    with pytest.raises(UserError, match=r"every block.*Adapter"):
        patch(model, to_relu=True)
    assert not blocks(model)


def test_settings_import_without_transformers():
    code = "import sys, sparsetrain; sparsetrain.models; import sparsetrain.models.settings; print(*sys.modules)"
    assert not {"torch", "transformers"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


@both_shapes
def test_it_takes_over_from_patched_linears(family):
    model = tiny_model(family)
    patch_linears(model)
    assert len(patch(model).swapped) == 2
    check_step(tiny_model(family), model, padded())
