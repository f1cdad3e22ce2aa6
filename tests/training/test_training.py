"""The losses, updates and intervals of a run in one process."""

import json

import pytest
import torch
from training_cases import column, saved_optimizer_state, saved_weights, smoke
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sparsetrain import UserError
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.inputs import RunInputs
from sparsetrain.training.module import LanguageModel

STRONG_PENALTY = "sparsity.coefficient=0.01"
COMPARED = ["train/loss", "train/l1", "train/grad_norm", "sparsity/nonzeros", "val/loss"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return smoke(tmp_path_factory.mktemp("reference"), STRONG_PENALTY, "sparsity.path=dense")


@pytest.mark.parametrize(
    "overrides",
    [
        ["sparsity.path=sparse"],
        ["sparsity.path=dense", "train.micro_batch_size=2"],
        ["sparsity.path=sparse", "train.micro_batch_size=1"],
        ["sparsity.path=sparse", "train.activation_checkpointing=true"],
        ["sparsity.path=sparse", "train.compile=true"],
    ],
    ids=" ".join,
)
def test_the_loss_curve_depends_on_neither_the_path_nor_the_micro_batch(
    tmp_path, reference, overrides
):
    torch._dynamo.utils.counters.clear()
    metrics = smoke(tmp_path, STRONG_PENALTY, *overrides)
    for name in COMPARED:
        assert column(metrics, name) == pytest.approx(column(reference, name), rel=2e-4), name
    assert set(column(metrics, "sparse_path/layer_01")) == {
        int("sparsity.path=sparse" in overrides)
    }
    assert not torch._dynamo.utils.counters["graph_break"]


def test_the_penalty_lowers_l1_and_without_it_the_run_equals_dense_relu(tmp_path, reference):
    unpenalized = smoke(tmp_path / "free", "sparsity.coefficient=0", "sparsity.path=sparse")
    relu, silu = (smoke(tmp_path / ffn, f"model.ffn={ffn}") for ffn in ("relu", "silu"))
    assert reference[-1]["train/l1"] < 0.8 * unpenalized[-1]["train/l1"]
    assert column(unpenalized, "train/loss") == pytest.approx(column(relu, "train/loss"), rel=1e-5)
    assert column(silu, "train/loss") != pytest.approx(column(relu, "train/loss"), rel=1e-5)
    assert silu[-1]["train/loss"] < silu[0]["train/loss"] - 0.2


def test_every_interval_is_in_optimizer_steps(tmp_path):
    intervals = [
        "train.validate_every=10",
        "run.log_every=7",
        "run.save_every=8",
        "run.keep_checkpoints=9",
    ]
    metrics = smoke(tmp_path, "train.steps=21", "train.micro_batch_size=1", *intervals)
    assert column(metrics, "step") == [1, 7, 8, 10, 14, 16, 20, 21]
    assert [row["step"] for row in metrics if "val/loss" in row] == [10, 20, 21]
    assert [int(path.stem[5:]) for path in sorted(tmp_path.glob("checkpoints/*"))] == [8, 16, 21]
    assert metrics[-1]["tokens"] == 21 * 8 * 64


def test_clipping_bounds_the_update_and_the_logged_norm_is_before_it(tmp_path):
    metrics = smoke(tmp_path, "train.steps=1", "train.clip=0.01")
    # After one step, AdamW's first moment is (1 - beta1) times the clipped gradient.
    first_moments = [state["exp_avg"] for state in saved_optimizer_state(tmp_path).values()]
    clipped = torch.nn.utils.get_total_norm(first_moments) / (1 - 0.9)
    assert clipped == pytest.approx(0.01, rel=1e-3)
    assert metrics[0]["train/grad_norm"] > 0.1


@pytest.mark.parametrize(
    ("override", "family"),
    [
        ("model.gated=true", "llama"),
        ("model.gated=false", "arcee"),
        ("model.qk_norm=true", "qwen3"),
    ],
)
def test_stock_transformers_computes_the_logged_loss(tmp_path, override, family):
    metrics = smoke(
        tmp_path,
        override,
        "sparsity.path=sparse",
        "train.micro_batch_size=4",
        "train.validation_sequences=7",
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "model"))
    assert model.config.model_type == family
    assert model.model.layers[0].self_attn.q_proj.weight.shape == (64, 64)
    weights = saved_weights(tmp_path)
    model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()})
    batch = RunInputs(RunFolder(tmp_path).config()).corpus().validation.batch(range(7))
    loss = torch.nn.functional.cross_entropy(
        model(batch["input_ids"]).logits.transpose(1, 2), batch["labels"]
    )
    assert metrics[-1]["val/loss"] == pytest.approx(loss.item(), rel=1e-5)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert tokenizer.eos_token_id == model.config.eos_token_id


@pytest.mark.parametrize(
    "extra",
    [
        {"model_type": "llama", "mlp_bias": True},
        {"model_type": "mistral", "sliding_window": 8},
        {"model_type": "qwen2"},
        {"model_type": "qwen3"},
    ],
    ids=lambda extra: extra["model_type"],
)
def test_a_model_can_come_from_a_hugging_face_config_file(tmp_path, extra):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8}
    file = tmp_path / "config.json"
    file.write_text(
        json.dumps(sizes | extra | {"num_attention_heads": 4, "num_key_value_heads": 2})
    )
    overrides = [f"model.config={file}", "sparsity.path=sparse", "train.steps=2"]
    assert smoke(tmp_path / "run", *overrides)[-1]["sparsity/sparse_layers"] == 3
    assert AutoConfig.from_pretrained(tmp_path / "run/model").hidden_act == "relu"
    own_tokenizer = f"data.tokenizer={tmp_path}/run/tokenizer"
    assert len(smoke(tmp_path / "run", *overrides, "train.steps=3", own_tokenizer)) == 3
    file.write_text(file.read_text().replace("48", "64"))
    with pytest.raises(UserError, match=r"another run.*intermediate_size"):
        smoke(tmp_path / "run", *overrides, "train.steps=4")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not .*JSON"),
        ('{"model_type": "mamba"}', "mamba.*llama"),
        ('{"model_type": "qwen2", "num_attention_heads": 4}', "num_key_value_heads.* 4 "),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(UserError, match=message):
        smoke(tmp_path / "run", f"model.config={tmp_path}")
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_keys_to_change(tmp_path):
    with pytest.raises(UserError, match=r"memory.*train\.micro_batch_size"):
        smoke(tmp_path, "model.intermediate_size=1e14")


def test_only_the_weights_are_left_for_lightning_to_copy_to_the_host(tmp_path, monkeypatch):
    left = []

    def count(strategy):
        gradients = [p.grad for p in strategy.lightning_module.parameters() if p.grad is not None]
        left.append(len(gradients) + len(strategy.optimizers[0].state))

    monkeypatch.setattr("lightning.pytorch.strategies.Strategy.teardown", count)
    smoke(tmp_path, "train.steps=2")
    assert left == [0]
    assert saved_optimizer_state(tmp_path)


def test_the_last_steps_gradients_are_freed_before_forward(tmp_path, monkeypatch):
    has_gradients = []
    step = LanguageModel.training_step

    def record(module, batch, batch_idx):
        has_gradients.append(any(p.grad is not None for p in module.parameters()))
        return step(module, batch, batch_idx)

    monkeypatch.setattr(LanguageModel, "training_step", record)
    smoke(tmp_path, "train.steps=2", "train.batch_size=4", "train.micro_batch_size=2")
    assert has_gradients == [False, True, False, True]
