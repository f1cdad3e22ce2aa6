"""`SparsityCallback` in `transformers.Trainer`, against a step written by hand."""

import json

import pytest
import torch
import torch.nn.functional as F
from models.tiny import checkpoint_layers, padded, run_stock, tiny_model
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments

from sparsetrain import UserError
from sparsetrain.models import SparsityCallback, patch
from sparsetrain.nn import SparsitySettings

pytest.importorskip("accelerate")

COEFFICIENT, LR = 0.3, 0.1
FIXED = SparsitySettings(coefficient=COEFFICIENT, path="sparse")


def make_trainer(model, batch, folder, parts=1, kind=Trainer, extra=None, **changes):
    rows = [
        {name: values[index] for name, values in batch.items()}
        for index in range(len(batch["input_ids"]))
    ]
    values = {
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
    }
    values |= {
        "per_device_train_batch_size": len(rows) // parts,
        "gradient_accumulation_steps": parts,
    }
    values |= {
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(
        model, TrainingArguments(folder, **values | changes), None, rows, rows, **extra or {}
    )


def patched(family="llama", activation="relu"):
    model = tiny_model(family, activation)
    patch(model, to_relu=True)
    return model


def summed(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return summed(model(**inputs), labels, num_items_in_batch)


WAYS = {
    "stock": {},
    "tokens by device": {"average_tokens_across_devices": False},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "loss function": {"extra": {"compute_loss_func": summed}},
    "subclass": {"kind": OwnLoss},
}


def penalty_update(family, batch):
    stock = tiny_model(family)
    _, l1, nonzeros = run_stock(stock, batch)
    gradients = torch.autograd.grad(COEFFICIENT * l1, [*stock.parameters()], materialize_grads=True)
    return [-LR * gradient for gradient in gradients], l1.item(), nonzeros.mean().item()


@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize("parts", [1, 2, 4])
def test_a_whole_step_does_not_depend_on_accumulation(family, parts, tmp_path):
    stock, model, batch = tiny_model(family), patched(family), padded()
    output, l1, nonzeros = run_stock(stock, batch)
    (output.loss + COEFFICIENT * l1).backward()
    torch.optim.SGD(stock.parameters(), LR).step()
    checkpoint_layers(model, reentrant=parts == 2)
    trainer = make_trainer(model, batch, tmp_path, parts)
    SparsityCallback(trainer, FIXED)
    trainer.train()
    assert_close(model.state_dict(), stock.state_dict())
    logged = [
        trainer.state.log_history[0][name] for name in ("loss", "sparsity/l1", "sparsity/nonzeros")
    ]
    assert logged == pytest.approx(
        [output.loss.item(), l1.item(), nonzeros.mean().item()], rel=1e-4
    )


@pytest.mark.parametrize("way", [*WAYS, "mean of means"])
def test_the_term_is_the_same_however_the_loss_is_made(way, tmp_path):
    batch, weights = padded(), []
    for penalised in (False, True):
        trainer = make_trainer(patched(), batch, tmp_path, parts=4, **WAYS.get(way, {}))
        trainer.model_accepts_loss_kwargs = way != "mean of means"
        if penalised:
            SparsityCallback(trainer, FIXED)
        trainer.train()
        weights.append([*trainer.model.parameters()])
    assert_close(
        [after - before for before, after in zip(*weights, strict=True)],
        penalty_update("llama", batch)[0],
    )


class Listener(TrainerCallback):
    def __init__(self):
        self.rows = []

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.rows.append(dict(logs))


@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.parametrize("stop", [1, 4])
def test_resuming_and_evaluating_change_nothing(stop, rebuild, tmp_path):
    batch, listener = padded(), Listener()
    settings = SparsitySettings(target=2, relu_steps=2, dead_after_tokens=40, revive=True)
    shared = {"parts": 2, "max_steps": 6, "optim": "adamw_torch", "learning_rate": 1e-2}
    whole = make_trainer(
        patched("llama", "silu"), batch, tmp_path, save_strategy="steps", save_steps=stop, **shared
    )
    whole.add_callback(listener)
    SparsityCallback(whole, settings)
    whole.train()
    assert [row["sparsity/silu_share"] for row in listener.rows[:3]] == [1.0, 0.5, 0.0]
    shared |= {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "restore_callback_states_from_checkpoint": rebuild,
    }
    resumed = make_trainer(
        patched("llama", "silu"), batch, tmp_path, save_strategy="steps", save_steps=6, **shared
    )
    SparsityCallback(resumed, settings)
    saved = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())[
        "stateful_callbacks"
    ]
    resumed.train(str(tmp_path / f"checkpoint-{stop}"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.model.config.hidden_act == "relu"
    rows = [[row for row in each.state.log_history if "loss" in row] for each in (resumed, whole)]
    assert rows[0] == rows[1]
    again = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())[
        "stateful_callbacks"
    ]
    assert again["SparsityState"].keys() == saved["SparsityState"].keys() == {"controller"}


def test_checkpoints_without_a_whole_state(tmp_path, caplog):
    batch = padded()
    make_trainer(patched(), batch, tmp_path, save_strategy="steps", save_steps=1).train()
    trainer = make_trainer(
        patched(), batch, tmp_path, max_steps=2, save_strategy="steps", save_steps=1
    )
    SparsityCallback(trainer, FIXED)
    trainer.train(True)
    assert "starts anew" in caplog.text
    file = tmp_path / "checkpoint-2/trainer_state.json"
    file.write_text(file.read_text().replace('"controller": "', '"controller": "AAAA'))
    with pytest.raises(UserError, match="damaged"):
        trainer.train(True)


def test_a_second_callback_replaces_the_first(tmp_path):
    batch = padded()
    trainers = [make_trainer(patched(), batch, tmp_path) for _ in range(2)]
    SparsityCallback(trainers[0], SparsitySettings(coefficient=5.0))
    for trainer in trainers:
        SparsityCallback(trainer, FIXED)
        trainer.train()
    assert_close(*[trainer.model.state_dict() for trainer in trainers])


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()


def test_it_never_trains_silently_without_the_term(tmp_path):
    def train(model, kind=Trainer, then=lambda trainer, callback: None):
        trainer = make_trainer(model, padded(), tmp_path, kind=kind)
        then(trainer, SparsityCallback(trainer, FIXED))
        trainer.train()

    with pytest.raises(UserError, match="no SparseFFN"):
        train(tiny_model())
    with pytest.raises(UserError, match="without the L1 term"):
        train(patched(), OwnBackward)
    with pytest.raises(UserError, match="adds itself"):
        train(patched(), then=Trainer.add_callback)
    with pytest.raises(UserError, match="replaced the sparse blocks' forward"):
        train(
            patched(),
            then=lambda trainer, _: setattr(
                trainer.model.model.layers[0].mlp, "forward", torch.relu
            ),
        )
    with pytest.raises(UserError, match="DataParallel"):
        train(patched(), then=lambda trainer, _: setattr(trainer.args, "_n_gpu", 2))
    with pytest.raises(UserError, match="Build the Trainer first"):
        SparsityCallback(FIXED)
