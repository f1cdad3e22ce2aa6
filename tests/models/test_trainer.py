"""Tests of `SparsityCallback` in `transformers.Trainer`, against explicitly computed steps."""

import json

import pytest
import torch
import torch.nn.functional as F
from models.tiny import enable_checkpointing, padded_batch, run_stock, tiny_model
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments

from sparsetrain import UserError
from sparsetrain.models import SparsityCallback, patch
from sparsetrain.nn import SparsitySettings

pytest.importorskip("accelerate")

COEFFICIENT = 0.3
LR = 0.1
FIXED_COEFFICIENT = SparsitySettings(coefficient=COEFFICIENT, path="sparse")


def make_trainer(
    model, batch, folder, micro_batches=1, trainer_class=Trainer, compute_loss_func=None, **changes
):
    """Return a Trainer that takes one SGD step on `batch`. `changes` are `TrainingArguments`."""
    dataset = [
        {name: values[index] for name, values in batch.items()}
        for index in range(len(batch["input_ids"]))
    ]
    defaults = {
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "per_device_train_batch_size": len(dataset) // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return trainer_class(
        model,
        TrainingArguments(folder, **defaults | changes),
        train_dataset=dataset,
        eval_dataset=dataset,
        compute_loss_func=compute_loss_func,
    )


def patched_model(family="llama", activation="relu"):
    model = tiny_model(family, activation)
    patch(model, to_relu=True)
    return model


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return summed_loss(model(**inputs), labels, num_items_in_batch)


LOSS_VARIANTS = {
    "stock": {},
    "tokens by device": {"average_tokens_across_devices": False},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "loss function": {"compute_loss_func": summed_loss},
    "subclass": {"trainer_class": OwnLoss},
}


def penalty_update(family, batch):
    """Return the L1 term's contribution to one SGD step, for each parameter."""
    stock = tiny_model(family)
    _, l1, _ = run_stock(stock, batch)
    gradients = torch.autograd.grad(COEFFICIENT * l1, [*stock.parameters()], materialize_grads=True)
    return [-LR * gradient for gradient in gradients]


@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize("micro_batches", [1, 2, 4])
def test_a_whole_step_does_not_depend_on_accumulation(family, micro_batches, tmp_path):
    stock = tiny_model(family)
    model = patched_model(family)
    batch = padded_batch()
    output, l1, nonzeros = run_stock(stock, batch)
    (output.loss + COEFFICIENT * l1).backward()
    torch.optim.SGD(stock.parameters(), LR).step()
    enable_checkpointing(model, reentrant=micro_batches == 2)
    trainer = make_trainer(model, batch, tmp_path, micro_batches)
    SparsityCallback(trainer, FIXED_COEFFICIENT)
    trainer.train()
    assert_close(model.state_dict(), stock.state_dict())
    logged = [
        trainer.state.log_history[0][name] for name in ("loss", "sparsity/l1", "sparsity/nonzeros")
    ]
    assert logged == pytest.approx(
        [output.loss.item(), l1.item(), nonzeros.mean().item()], rel=1e-4
    )


@pytest.mark.parametrize("variant", [*LOSS_VARIANTS, "mean of means"])
def test_the_l1_term_is_the_same_however_the_loss_is_computed(variant, tmp_path):
    batch = padded_batch()
    weights = []
    for with_penalty in (False, True):
        trainer = make_trainer(
            patched_model(), batch, tmp_path, micro_batches=4, **LOSS_VARIANTS.get(variant, {})
        )
        trainer.model_accepts_loss_kwargs = variant != "mean of means"
        if with_penalty:
            SparsityCallback(trainer, FIXED_COEFFICIENT)
        trainer.train()
        weights.append([*trainer.model.parameters()])
    differences = [penalized - plain for plain, penalized in zip(*weights, strict=True)]
    assert_close(differences, penalty_update("llama", batch))


class LogRecorder(TrainerCallback):
    def __init__(self):
        self.rows = []

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.rows.append(dict(logs))


def saved_sparsity_state(checkpoint):
    trainer_state = json.loads((checkpoint / "trainer_state.json").read_text())
    return trainer_state["stateful_callbacks"]["SparsityState"]


def training_logs(trainer):
    return [row for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("rebuild_callbacks", [False, True])
@pytest.mark.parametrize("resume_step", [1, 4])
def test_resuming_and_evaluating_change_nothing(resume_step, rebuild_callbacks, tmp_path):
    batch = padded_batch()
    recorder = LogRecorder()
    settings = SparsitySettings(target=2, relu_steps=2, dead_after_tokens=40, revive=True)
    options = {"micro_batches": 2, "max_steps": 6, "optim": "adamw_torch", "learning_rate": 1e-2}
    uninterrupted = make_trainer(
        patched_model("llama", "silu"),
        batch,
        tmp_path,
        save_strategy="steps",
        save_steps=resume_step,
        **options,
    )
    uninterrupted.add_callback(recorder)
    SparsityCallback(uninterrupted, settings)
    uninterrupted.train()
    assert [row["sparsity/silu_share"] for row in recorder.rows[:3]] == [1.0, 0.5, 0.0]
    options |= {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "restore_callback_states_from_checkpoint": rebuild_callbacks,
    }
    resumed = make_trainer(
        patched_model("llama", "silu"),
        batch,
        tmp_path,
        save_strategy="steps",
        save_steps=6,
        **options,
    )
    SparsityCallback(resumed, settings)
    first_state = saved_sparsity_state(tmp_path / "checkpoint-6")
    resumed.train(str(tmp_path / f"checkpoint-{resume_step}"))
    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert resumed.model.config.hidden_act == "relu"
    assert training_logs(resumed) == training_logs(uninterrupted)
    resumed_state = saved_sparsity_state(tmp_path / "checkpoint-6")
    assert resumed_state.keys() == first_state.keys() == {"controller"}


def test_a_missing_sparsity_state_warns_and_a_damaged_one_is_refused(tmp_path, caplog):
    batch = padded_batch()
    make_trainer(patched_model(), batch, tmp_path, save_strategy="steps", save_steps=1).train()
    trainer = make_trainer(
        patched_model(), batch, tmp_path, max_steps=2, save_strategy="steps", save_steps=1
    )
    SparsityCallback(trainer, FIXED_COEFFICIENT)
    trainer.train(True)
    assert "no sparsity state" in caplog.text
    file = tmp_path / "checkpoint-2/trainer_state.json"
    file.write_text(file.read_text().replace('"controller": "', '"controller": "AAAA'))
    with pytest.raises(UserError, match=r"trainer_state\.json.*damaged"):
        trainer.train(True)


def test_a_second_callback_replaces_the_first(tmp_path):
    batch = padded_batch()
    trainers = [make_trainer(patched_model(), batch, tmp_path) for _ in range(2)]
    SparsityCallback(trainers[0], SparsitySettings(coefficient=5.0))
    for trainer in trainers:
        SparsityCallback(trainer, FIXED_COEFFICIENT)
        trainer.train()
    assert_close(*[trainer.model.state_dict() for trainer in trainers])


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()


def test_training_that_would_lose_the_l1_term_is_refused(tmp_path):
    def train(model, trainer_class=Trainer, before_training=lambda trainer, callback: None):
        trainer = make_trainer(model, padded_batch(), tmp_path, trainer_class=trainer_class)
        before_training(trainer, SparsityCallback(trainer, FIXED_COEFFICIENT))
        trainer.train()

    def replace_forward(trainer, callback):
        trainer.model.model.layers[0].mlp.forward = torch.relu

    def claim_two_gpus(trainer, callback):
        trainer.args._n_gpu = 2

    with pytest.raises(UserError, match="no SparseFFN"):
        train(tiny_model())
    with pytest.raises(UserError, match=r"OwnBackward.*accelerator\.backward"):
        train(patched_model(), OwnBackward)
    with pytest.raises(UserError, match=r"SparsityCallback.*again"):
        train(patched_model(), before_training=Trainer.add_callback)
    with pytest.raises(UserError, match=r"forward.*swiglu=False"):
        train(patched_model(), before_training=replace_forward)
    with pytest.raises(UserError, match="DataParallel"):
        train(patched_model(), before_training=claim_two_gpus)
    with pytest.raises(UserError, match=r"SparsityCallback\(trainer, settings\)"):
        SparsityCallback(FIXED_COEFFICIENT)


def test_each_layers_coefficient_is_logged(tmp_path):
    trainer = make_trainer(patched_model(), padded_batch(), tmp_path, max_steps=2)
    SparsityCallback(trainer, SparsitySettings(target=4, per_layer=True))
    trainer.train()
    row = trainer.state.log_history[1]
    for name in ("coefficient", "nonzeros"):
        first, second = row[f"{name}/layer_00"], row[f"{name}/layer_01"]
        assert first != second
        assert row[f"sparsity/{name}"] == pytest.approx((first + second) / 2)
