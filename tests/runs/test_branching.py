"""Runs that go on from a checkpoint with another mix, rate or length."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from rank_cases import strategy_overrides, train_patched
from training_cases import assert_same_weights, column, contents, last_checkpoint, rows, smoke

from sparsetrain import UserError
from sparsetrain.config.load import load_config
from sparsetrain.data.mixture import Mixture
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.dry_run import describe_run
from sparsetrain.training.run import train

STEP_5 = "checkpoints/step-00000005.ckpt"
STABLE = ("optim.schedule=wsd", "optim.decay_fraction=0", "train.steps=8")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run at a stable rate of 0.003, with checkpoints at the steps 5 and 8."""
    folder = tmp_path_factory.mktemp("parent")
    smoke(folder, *STABLE)
    return folder


def test_a_branch_that_changes_nothing_is_its_parent_and_outlives_it(parent, tmp_path, caplog):
    source = shutil.copytree(parent, tmp_path / "parent")
    before = contents(source)
    branch = tmp_path / "branch"
    keys = (*STABLE, f"run.branch_from={source / STEP_5}")
    table = smoke(branch, *keys, "train.steps=6")
    assert contents(source) == before
    assert table[:5] == rows(parent)[:5]

    shutil.rmtree(source)
    assert open_model(branch / STEP_5).num_parameters()
    table = smoke(branch, *keys)
    assert_same_weights(branch, parent)
    for name in ("tokens", "train/loss", "sparsity/coefficient"):
        assert column(table, name) == column(rows(parent), name)
    assert RunFolder(branch).id != RunFolder(parent).id
    assert "jumps" not in caplog.text

    shutil.rmtree(branch / "checkpoints")
    with pytest.raises(UserError, match="lost all its checkpoints"):
        smoke(branch, *keys)


def test_a_cooldown_falls_from_the_parents_rate_and_resumes(parent, tmp_path, monkeypatch):
    def refuse_link(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse_link)
    keys = [f"run.branch_from={parent}", "optim.schedule=cooldown", "optim.final_lr_fraction=0"]
    rates = column(smoke(tmp_path, *keys, "train.steps=12"), "train/lr")
    assert rates[7:] == pytest.approx([0.003, 0.00225, 0.0015, 0.00075, 0])
    (tmp_path / "checkpoints/step-00000012.ckpt").unlink()
    assert column(smoke(tmp_path, *keys, "train.steps=12"), "train/lr") == rates

    again = tmp_path / "again"
    with pytest.raises(UserError, match=r"step-00000012.*rate of zero"):
        smoke(again, *keys, f"run.branch_from={tmp_path}", "train.steps=16")
    assert not again.exists()


def test_a_longer_run_announces_its_jump_or_warms_up_again(tmp_path, caplog):
    smoke(tmp_path / "jump")
    shutil.copytree(tmp_path / "jump", tmp_path / "smooth")
    longer = ("train.steps=11", "run.save_every=7", "run.keep_checkpoints=9")
    smooth = column(smoke(tmp_path / "smooth", *longer, "optim.rewarmup_steps=3"), "train/lr")
    assert "jumps" not in caplog.text
    jump = column(smoke(tmp_path / "jump", *longer), "train/lr")
    assert re.search(rf"jumps from 0.0003 to {jump[6]:.3g} at step 7.*rewarmup_steps", caplog.text)
    blended = [3e-4 + (jump[6 + done] - 3e-4) * (done + 1) / 3 for done in range(3)]
    assert smooth == pytest.approx(jump[:6] + blended + jump[9:])

    (tmp_path / "smooth/checkpoints/step-00000011.ckpt").unlink()
    resumed = smoke(tmp_path / "smooth", *longer, "optim.rewarmup_steps=3")
    assert column(resumed, "train/lr") == smooth


@pytest.mark.parametrize("weights_were_recorded", [True, False])
def test_each_source_goes_on_where_the_parent_left_it(tmp_path, monkeypatch, weights_were_recorded):
    monkeypatch.chdir(tmp_path)
    # Every id occurs once, so a sequence's last id tells which one it is.
    for name, ids in {"a": range(1, 202), "b": range(202, 333), "c": range(333, 500)}.items():
        np.save(f"{name}.npy", np.array(ids, dtype=np.uint16))
    smoke("tokenizer", "train.steps=1")
    common = (
        "data.tokenizer=tokenizer/tokenizer",
        "data.seq_len=4",
        "train.validation_sequences=1",
    )
    seen = []
    sequence = Mixture.sequence

    def record_sequence(mixture, position):
        ids = sequence(mixture, position)
        if sum(mixture.sizes) > 10:  # It is not the held-out split.
            read[position] = int(ids[-1])
        return ids

    monkeypatch.setattr(Mixture, "sequence", record_sequence)
    for name, steps, batch_size, keys in [
        ("first", range(3), 8, ["data.path=[a.npy,b.npy]"]),
        (
            "second",
            range(3, 6),
            6,
            ["data.path=[c.npy,b.npy,a.npy]", "data.weights=1,1,1", "run.branch_from=first"],
        ),
        ("third", range(6, 8), 14, ["data.path=a.npy", "run.branch_from=second"]),
    ]:
        read = {}
        smoke(name, *common, *keys, f"train.steps={steps.stop}", f"train.batch_size={batch_size}")
        seen += [
            read[position] for position in range(steps.start * batch_size, steps.stop * batch_size)
        ]
        if name == "first" and not weights_were_recorded:
            marker = Path("first/sparsetrain-run.json")
            marker.write_text(json.dumps(json.loads(marker.read_text()) | {"weights": None}))
    assert len(set(seen)) == len(seen)
    # `a` has 49 training sequences, of which the three runs took 14, 6 and 28.
    assert sum(last_id < 202 for last_id in seen) == 48


def test_a_sharded_checkpoint_branches_onto_one_rank(tmp_path, pair):
    pair(train_patched, tmp_path / "parent", *strategy_overrides("zero2", tmp_path))
    table, _ = train_patched(tmp_path / "branch", f"run.branch_from={tmp_path / 'parent' / STEP_5}")
    assert_same_weights(tmp_path / "branch", tmp_path / "parent", atol=1e-5)
    assert column(table, "train/lr") == column(rows(tmp_path / "parent"), "train/lr")


def test_a_branch_may_lengthen_the_context_unless_its_positions_are_learned(parent, tmp_path):
    longer = ("train.steps=9", "data.seq_len=96")
    smoke(tmp_path / "rope", f"run.branch_from={parent}", *longer)
    assert open_model(tmp_path / "rope").config.max_position_embeddings == 96

    file = tmp_path / "gpt2.json"
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "vocab_size": 50257}
    file.write_text(json.dumps({"model_type": "gpt2", **sizes}))
    described = describe_run(load_config("smoke", [f"model.config={file}", f"run.dir={tmp_path}"]))
    assert re.search("16 × 64.* 2 heads.*vocabulary of 512", described)
    smoke(tmp_path / "gpt2", f"model.config={file}", "train.steps=1")
    with pytest.raises(UserError, match=r"64 positions.*96"):
        smoke(
            tmp_path / "x", f"model.config={file}", f"run.branch_from={tmp_path / 'gpt2'}", *longer
        )


def test_a_run_of_the_first_release_branches(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored", tmp_path / "stored"))
    train(RunFolder("checkpoint-1").config(["run.dir=branch", "run.branch_from=checkpoint-1"]))
    expected = column(rows("checkpoint-1"), "train/loss")
    assert column(rows("branch"), "train/loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("override", "pattern"),
    [
        ("model.layers=3", r"model\.layers was 2, now 3"),
        ("optim.name=muon", r"optim\.name"),
        ("data.vocab_size=300", r"data\.vocab_size"),
        ("train.steps=8", r"step 8.*train\.steps"),
        ("run.branch_from=nowhere", "nowhere.*neither"),
        ("run.branch_from=null", r"optim\.schedule.*run\.branch_from"),
    ],
)
def test_a_branch_that_cannot_be_is_refused_first(parent, tmp_path, override, pattern):
    keys = [f"run.branch_from={parent}", "optim.schedule=cooldown", "train.steps=9", override]
    with pytest.raises(UserError, match=pattern):
        smoke(tmp_path / "branch", *keys)
    with pytest.raises(UserError, match=pattern):
        describe_run(load_config("smoke", [f"run.dir={tmp_path / 'branch'}", *keys]))
    assert not (tmp_path / "branch").exists()


def test_a_run_from_a_sparse_runs_weights_starts_at_its_coefficient(parent, tmp_path):
    ended_at = float(last_checkpoint(parent)["callbacks"]["SparsityControl"]["coefficient"])
    keys = (f"model.pretrained={parent}", "train.steps=1")
    (row,) = smoke(tmp_path / "steered", *keys, "sparsity.per_layer=true")
    assert row["coefficient/layer_01"] == ended_at > 2.1e-5

    smoke(tmp_path / "fixed", "sparsity.coefficient=0.25", "train.steps=1")
    (row,) = smoke(tmp_path / "next", f"model.pretrained={tmp_path / 'fixed'}", "train.steps=1")
    assert row["sparsity/coefficient"] == 0.25
