"""What a run keeps, and what it refuses to overwrite."""

import json
import os
import shutil

import pytest
import torch
from training_cases import column, contents, rows, smoke

from sparsetrain import UserError
from sparsetrain.runs.checkpoint_files import read_checkpoint
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.display import summary
from sparsetrain.training.module import LanguageModel


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    smoke(folder)
    return folder


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_repeating_the_command_continues_bit_for_bit(tmp_path):
    overrides = [
        "train.steps=10",
        "train.micro_batch_size=4",
        "sparsity.revive=true",
        "sparsity.dead_after_tokens=1",
    ]
    whole = smoke(tmp_path / "whole", *overrides)
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    (cut / "checkpoints/step-00000010.ckpt").rename(
        cut / "checkpoints/.step-00000010.ckpt.ab.partial"
    )
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    for ours, theirs in zip(smoke(cut, *overrides), whole, strict=True):
        assert {
            key: value for key, value in ours.items() if "throughput" not in key
        }.items() <= theirs.items()
    weights = [
        read_checkpoint(run / "checkpoints/step-00000010.ckpt")["state_dict"]
        for run in (cut, tmp_path / "whole")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (cut / "metrics-dropped.jsonl").read_text().count("\n") == 5
    assert checkpoints(cut) == ["step-00000005.ckpt", "step-00000010.ckpt"]


@pytest.mark.parametrize(("before", "after"), [(8, 2), (2, 8), (4, 1)])
def test_the_micro_batch_may_change_between_starts(tmp_path, before, after):
    whole = smoke(tmp_path, f"train.micro_batch_size={before}", "train.steps=8")
    (tmp_path / "checkpoints/step-00000008.ckpt").unlink()
    continued = smoke(tmp_path, f"train.micro_batch_size={after}", "train.steps=8")
    for name in ("tokens", "train/loss"):
        assert column(continued, name) == pytest.approx(column(whole, name), rel=1e-5)


def test_revival_left_open_is_for_new_runs_from_scratch(finished, tmp_path):
    smoke(finished, "sparsity.revive=null", "train.steps=7")
    smoke(tmp_path / "new", "sparsity.revive=null", "train.steps=1")
    smoke(
        tmp_path / "tuned", "sparsity.revive=null", "train.steps=1", f"model.pretrained={finished}"
    )
    found = [
        RunFolder(run).config().sparsity.revive
        for run in (finished, tmp_path / "new", tmp_path / "tuned")
    ]
    assert found == [False, True, False]


def test_a_complete_run_can_be_repeated_or_extended(finished, caplog):
    before, file = rows(finished), finished / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"transformers_version": "5.0.0"}))
    assert smoke(finished) == before
    assert smoke(finished, "train.steps=8")[:-2] == before
    assert "train.steps was 6, now 8" in caplog.text
    assert checkpoints(finished) == ["step-00000006.ckpt", "step-00000008.ckpt"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lr=0.1", "holds another run: optim.lr was 0.003, now 0.1"),
        ("train.steps=3", "has reached step 6"),
        ("data.path={}", "holds another run.*other text"),
    ],
)
def test_another_run_is_left_alone(finished, tmp_path, override, message):
    (tmp_path / "other.txt").write_text("other words " * 5000)
    before = contents(finished)
    with pytest.raises(UserError, match=message):
        smoke(finished, override.format(tmp_path / "other.txt"))
    assert contents(finished) == before


def test_foreign_files_and_a_busy_folder_are_left_alone(finished, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"has config\.yaml, which no run wrote"):
        smoke(tmp_path)
    with RunFolder(finished).locked(), pytest.raises(UserError, match="training in it now"):
        smoke(finished)


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        ("loss", "loss turned NaN or infinite at step 8"),
        ("gradient", "weights turned NaN or infinite at step 10"),
    ],
)
def test_nan_stops_the_run_and_what_was_saved_stays(finished, monkeypatch, poison, message):
    def training_step(self, batch, batch_idx):
        loss = self(batch)
        if poison == "gradient" and self.global_step == 9:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss * torch.nan if poison == "loss" and self.global_step == 7 else loss

    before = contents(finished / "checkpoints")
    monkeypatch.setattr(LanguageModel, "training_step", training_step)
    with pytest.raises(UserError, match=f"{message}.*step-00000006.ckpt"):
        smoke(finished, "train.steps=12", "run.log_every=100")
    assert contents(finished / "checkpoints") == before


def test_a_failed_save_keeps_the_earlier_checkpoints(finished, monkeypatch):
    def full_disk(checkpoint, stream):
        stream.write(b"half")
        raise OSError("No space left on device")

    before = contents(finished / "checkpoints")
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(UserError, match="disk full"):
        smoke(finished, "train.steps=7")
    assert contents(finished / "checkpoints") == before


def test_a_checkpoint_that_holds_code_is_not_run(finished, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, finished / "checkpoints/step-00000006.ckpt")
    with pytest.raises(UserError, match="more than tensors"):
        smoke(finished, "train.steps=7")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("harm", "message", "exports"),
    [
        (
            lambda stored: stored.update(run_id=stored["run_id"] + "0"),
            "comes from another run",
            False,
        ),
        (
            lambda stored: stored["state_dict"].pop("model.model.norm.weight"),
            "lacks model.norm.weight",
            False,
        ),
        (
            lambda stored: stored["state_dict"].update({"model.lm_head.weight": torch.ones(3)}),
            "has shape",
            False,
        ),
        (lambda stored: stored.pop("state_dict"), "holds no weights", False),
        (lambda stored: stored.pop("optimizer_states"), "lacks optimizer_states", True),
        (
            lambda stored: stored["optimizer_states"][0].update(shampoo={}),
            "optimizer is not adamw",
            True,
        ),
        (lambda stored: stored.update(global_step=4), "holds step 4", True),
    ],
)
def test_a_foreign_or_stripped_checkpoint_changes_nothing(finished, harm, message, exports):
    harm(stored := read_checkpoint(path := finished / "checkpoints/step-00000006.ckpt"))
    path.unlink()  # its tensors are still mapped
    torch.save(stored, path)
    before = contents(finished)
    with pytest.raises(UserError, match=message):
        smoke(finished, "train.steps=7")
    assert contents(finished) == before
    if exports:
        assert torch.equal(
            open_model(finished).model.norm.weight, stored["state_dict"]["model.model.norm.weight"]
        )
    else:
        with pytest.raises(UserError, match=message):
            open_model(finished)


def test_metrics_that_an_editor_saved_keep_their_rows(finished):
    before, file = rows(finished), finished / "metrics.jsonl"
    file.write_text(file.read_text() + '\n3\n{"note": 1}\n', "utf-16", newline="\r\n")
    assert RunFolder(finished).rows() == before


def test_the_summary_passes_over_rows_without_a_loss(tmp_path):
    last = smoke(tmp_path, "train.steps=2")[-1]
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2, "mine": 1}\n')
    assert f"→ {last['train/loss']:.3f}" in summary(RunFolder(tmp_path), None)
