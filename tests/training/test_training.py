"""What a run computes."""

import json

import pytest
import torch
from training_cases import column, smoke
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sparsetrain import UserError
from sparsetrain.runs.checkpoint_files import read_checkpoint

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
def test_the_curve_depends_on_neither_path_nor_split(tmp_path, reference, overrides):
    torch._dynamo.utils.counters.clear()
    table = smoke(tmp_path, STRONG_PENALTY, *overrides)
    for name in COMPARED:
        assert column(table, name) == pytest.approx(column(reference, name), rel=2e-4), name
    assert set(column(table, "sparse_path/layer_01")) == {int("sparsity.path=sparse" in overrides)}
    assert not torch._dynamo.utils.counters["graph_break"]


def test_the_penalty_thins_out_and_without_it_the_run_is_dense_relu(tmp_path, reference):
    free = smoke(tmp_path / "free", "sparsity.coefficient=0", "sparsity.path=sparse")
    relu, silu = (smoke(tmp_path / ffn, f"model.ffn={ffn}") for ffn in ("relu", "silu"))
    assert reference[-1]["train/l1"] < 0.8 * free[-1]["train/l1"]
    assert column(free, "train/loss") == pytest.approx(column(relu, "train/loss"), rel=1e-5)
    assert column(silu, "train/loss") != pytest.approx(column(relu, "train/loss"), rel=1e-5)
    assert silu[-1]["train/loss"] < silu[0]["train/loss"] - 0.2


def test_every_interval_is_in_optimizer_steps(tmp_path):
    intervals = [
        "train.validate_every=10",
        "run.log_every=7",
        "run.save_every=8",
        "run.keep_checkpoints=9",
    ]
    table = smoke(tmp_path, "train.steps=21", "train.micro_batch_size=1", *intervals)
    assert column(table, "step") == [1, 7, 8, 10, 14, 16, 20, 21]
    assert [row["step"] for row in table if "val/loss" in row] == [10, 20, 21]
    assert [int(path.stem[5:]) for path in sorted(tmp_path.glob("checkpoints/*"))] == [8, 16, 21]
    assert table[-1]["tokens"] == 21 * 8 * 64


def test_clipping_bounds_the_update_and_the_logged_norm_is_before_it(tmp_path):
    table = smoke(tmp_path, "train.steps=1", "train.clip=0.01")
    state = read_checkpoint(tmp_path / "checkpoints/step-00000001.ckpt")["optimizer_states"][0][
        "state"
    ]
    clipped = torch.nn.utils.get_total_norm([moments["exp_avg"] for moments in state.values()]) / (
        1 - 0.9
    )
    assert clipped == pytest.approx(0.01, rel=1e-3)
    assert table[0]["train/grad_norm"] > 0.1


@pytest.mark.parametrize("gated", ["true", "false"])
def test_stock_transformers_computes_the_logged_loss(tmp_path, gated):
    from sparsetrain.runs.folder import RunFolder
    from sparsetrain.training.origin import Origin

    table = smoke(
        tmp_path,
        f"model.gated={gated}",
        "sparsity.path=sparse",
        "train.micro_batch_size=4",
        "train.validation_sequences=7",
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "model"))
    weights = read_checkpoint(tmp_path / "checkpoints/step-00000006.ckpt")["state_dict"]
    model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()})
    batch = Origin(RunFolder(tmp_path).config()).corpus().validation.batch(range(7))
    loss = torch.nn.functional.cross_entropy(
        model(batch["input_ids"]).logits.transpose(1, 2), batch["labels"]
    )
    assert table[-1]["val/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "tokenizer").eos_token_id
        == model.config.eos_token_id
    )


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
def test_a_hugging_face_config_file(tmp_path, extra):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8}
    file = tmp_path / "config.json"
    file.write_text(
        json.dumps(sizes | extra | {"num_attention_heads": 4, "num_key_value_heads": 2})
    )
    overrides = [f"model.config={file}", "sparsity.path=sparse", "train.steps=2"]
    assert smoke(tmp_path / "run", *overrides)[-1]["sparsity/sparse_layers"] == 3
    assert AutoConfig.from_pretrained(tmp_path / "run/model").hidden_act == "relu"
    assert (
        len(
            smoke(
                tmp_path / "run",
                *overrides,
                "train.steps=3",
                f"data.tokenizer={tmp_path}/run/tokenizer",
            )
        )
        == 3
    )
    file.write_text(file.read_text().replace("48", "64"))
    with pytest.raises(UserError, match="differs in intermediate_size"):
        smoke(tmp_path / "run", *overrides, "train.steps=4")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON"),
        ('{"model_type": "gpt2"}', "We train llama"),
        ('{"model_type": "qwen2", "num_attention_heads": 4}', "does not divide"),
    ],
)
def test_a_bad_config_file(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(UserError, match=message):
        smoke(tmp_path / "run", f"model.config={tmp_path}")
    assert not (tmp_path / "run").exists()


def test_a_model_too_large_for_memory(tmp_path):
    with pytest.raises(UserError, match="Out of memory"):
        smoke(tmp_path, "model.intermediate_size=1e14")
