"""Resuming a run in its folder, and the files that a start must leave alone."""

import errno
import json
import os
import re
import shutil
import tracemalloc
import zipfile

import pytest
import torch
from torch.utils import serialization
from training_cases import assert_same_weights, column, contents, rows, smoke

from sparsetrain import UserError
from sparsetrain.common.files import sole_writer
from sparsetrain.config.load import load_config
from sparsetrain.runs.checkpoint_files import list_checkpoints, read_checkpoint, verify_checkpoint
from sparsetrain.runs.export import export_model
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.display import summarize_run
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.run import train


def checkpoint_names(folder):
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
    # Make a copy look as if it had been killed while saving step 10 and logging a row.
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    (cut / "checkpoints/step-00000010.ckpt").rename(
        cut / "checkpoints/.step-00000010.ckpt.ab.partial"
    )
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    for resumed, expected in zip(smoke(cut, *overrides), whole, strict=True):
        untimed = {key: value for key, value in resumed.items() if "throughput" not in key}
        assert untimed.items() <= expected.items()
    weights = [
        read_checkpoint(run / "checkpoints/step-00000010.ckpt")["state_dict"]
        for run in (cut, tmp_path / "whole")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (cut / "metrics-dropped.jsonl").read_text().count("\n") == 5
    assert checkpoint_names(cut) == ["step-00000005.ckpt", "step-00000010.ckpt"]


@pytest.mark.parametrize(("before", "after"), [(8, 2), (2, 8), (4, 1)])
def test_the_micro_batch_may_change_between_starts(tmp_path, before, after):
    whole = smoke(tmp_path, f"train.micro_batch_size={before}", "train.steps=8")
    (tmp_path / "checkpoints/step-00000008.ckpt").unlink()
    continued = smoke(tmp_path, f"train.micro_batch_size={after}", "train.steps=8")
    for name in ("tokens", "train/loss"):
        assert column(continued, name) == pytest.approx(column(whole, name), rel=1e-5)


def test_revive_null_is_true_only_for_a_new_run_from_scratch(finished, tmp_path):
    smoke(finished, "sparsity.revive=null", "train.steps=7")
    smoke(tmp_path / "new", "sparsity.revive=null", "train.steps=1")
    smoke(
        tmp_path / "tuned", "sparsity.revive=null", "train.steps=1", f"model.pretrained={finished}"
    )
    revive = [
        RunFolder(run).config().sparsity.revive
        for run in (finished, tmp_path / "new", tmp_path / "tuned")
    ]
    assert revive == [False, True, False]


def test_a_complete_run_can_be_repeated_or_extended(finished, caplog):
    before = rows(finished)
    file = finished / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"transformers_version": "5.0.0"}))
    assert smoke(finished) == before
    assert smoke(finished, "train.steps=8")[:-2] == before
    assert re.search(r"train\.steps .*6.* 8", caplog.text)
    assert checkpoint_names(finished) == ["step-00000006.ckpt", "step-00000008.ckpt"]


@pytest.mark.parametrize(
    ("override", "pattern"),
    [
        ("optim.lr=0.1", r"another run.*optim\.lr .*0\.003.* 0\.1"),
        ("train.steps=3", r"step 6.*train\.steps=3"),
        ("data.path={}", "another run.*other text"),
    ],
)
def test_another_run_is_left_alone(finished, tmp_path, override, pattern):
    (tmp_path / "other.txt").write_text("other words " * 5000)
    before = contents(finished)
    with pytest.raises(UserError, match=pattern):
        smoke(finished, override.format(tmp_path / "other.txt"))
    assert contents(finished) == before


def test_foreign_files_and_a_busy_folder_are_left_alone(finished, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"has config\.yaml"):
        smoke(tmp_path)
    with RunFolder(finished).lock(), pytest.raises(UserError, match="in use"):
        smoke(finished)


@pytest.mark.parametrize(
    ("poison", "pattern"),
    [
        ("loss", "loss .*NaN.* step 8"),
        ("gradient", "weights .*NaN.* step 10"),
    ],
)
def test_nan_stops_the_run_and_what_was_saved_stays(finished, monkeypatch, poison, pattern):
    def training_step(self, batch, batch_idx):
        loss = self(batch)
        if poison == "gradient" and self.global_step == 9:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss * torch.nan if poison == "loss" and self.global_step == 7 else loss

    before = contents(finished / "checkpoints")
    monkeypatch.setattr(LanguageModel, "training_step", training_step)
    with pytest.raises(UserError, match=f"{pattern}.*step-00000006.ckpt"):
        smoke(finished, "train.steps=12", "run.log_every=100")
    assert contents(finished / "checkpoints") == before


def test_a_failed_save_keeps_the_earlier_checkpoints(finished, monkeypatch):
    def full_disk(checkpoint, stream):
        stream.write(b"half")
        raise OSError("No space left on device")

    before = contents(finished / "checkpoints")
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(UserError, match=r"(?i)disk.* full|full disk"):
        smoke(finished, "train.steps=7")
    assert contents(finished / "checkpoints") == before


def test_a_checkpoint_that_holds_code_is_not_run(finished, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, finished / "checkpoints/step-00000006.ckpt")
    with pytest.raises(UserError, match=r"step-00000006\.ckpt .*tensors"):
        smoke(finished, "train.steps=7")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "pattern", "still_opens"),
    [
        (
            lambda stored: stored.update(run_id=stored["run_id"] + "0"),
            "another run",
            False,
        ),
        (
            lambda stored: stored["state_dict"].pop("model.model.norm.weight"),
            r"model\.norm\.weight",
            False,
        ),
        (
            lambda stored: stored["state_dict"].update({"model.lm_head.weight": torch.ones(3)}),
            r"lm_head\.weight .*\(3,\)",
            False,
        ),
        (lambda stored: stored.pop("state_dict"), "no weights", False),
        (lambda stored: stored.pop("optimizer_states"), "optimizer_states", True),
        (
            lambda stored: stored["optimizer_states"][0].update(shampoo={}),
            "optimizer .*adamw",
            True,
        ),
        (lambda stored: stored.update(global_step=4), "step 4", True),
    ],
)
def test_a_foreign_or_stripped_checkpoint_changes_nothing(finished, damage, pattern, still_opens):
    path = finished / "checkpoints/step-00000006.ckpt"
    stored = read_checkpoint(path)
    damage(stored)
    path.unlink()  # its tensors are still mapped
    torch.save(stored, path)
    before = contents(finished)
    with pytest.raises(UserError, match=pattern):
        smoke(finished, "train.steps=7")
    assert contents(finished) == before
    if still_opens:
        expected = stored["state_dict"]["model.model.norm.weight"]
        assert torch.equal(open_model(finished).model.norm.weight, expected)
    else:
        with pytest.raises(UserError, match=pattern):
            open_model(finished)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short])
def test_a_damaged_checkpoint_is_refused_and_its_steps_are_taken_again(
    original, finished, caplog, damage
):
    damage(finished / "checkpoints/step-00000006.ckpt")
    with pytest.raises(UserError, match=r"step-00000006\.ckpt is damaged.*step-00000005\.ckpt"):
        open_model(finished)
    smoke(finished)
    assert re.search(r"step-00000006\.ckpt is damaged.* step 5", caplog.text)
    assert "step-00000006.ckpt.damaged" in checkpoint_names(finished)
    assert_same_weights(finished, original)


def test_a_run_with_no_whole_checkpoint_is_left_alone(finished):
    for path in (finished / "checkpoints").iterdir():
        flip_a_bit(path)
    before = contents(finished)
    with pytest.raises(UserError, match=r"step-00000006\.ckpt.*step-00000005\.ckpt.*no whole"):
        smoke(finished)
    assert contents(finished) == before


def test_a_read_error_is_not_taken_for_damage(finished, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    before = contents(finished)
    monkeypatch.setattr(zipfile.ZipFile, "testzip", fail)
    with pytest.raises(UserError, match=r"Cannot read .*Input/output"):
        smoke(finished)
    assert contents(finished) == before


def test_checksums_are_written_even_if_the_process_has_switched_them_off(finished):
    with serialization.config.patch("save.compute_crc32", False):
        smoke(finished, "train.steps=7")
    verify_checkpoint(finished / "checkpoints/step-00000007.ckpt")


def test_chosen_checkpoints_outlast_the_keys_that_chose_them(finished):
    (finished / "checkpoints/step-00000005.keep").touch()
    smoke(finished, "train.steps=10", "run.keep_every=4", "run.keep_steps=6,7")
    smoke(finished, "train.steps=11", "run.keep_checkpoints=1")
    assert list(list_checkpoints(finished)) == [5, 6, 7, 8, 11]


def test_a_copied_runs_config_trains_the_copy(original, finished):
    before = contents(original)
    train(load_config(finished / "config.yaml", ["train.steps=7"]))
    assert contents(original) == before
    assert list(list_checkpoints(finished)) == [6, 7]
    assert load_config(finished / "config.yaml", ["run.dir=other"]).run.dir == "other"


def test_resuming_holds_one_row_of_metrics_at_a_time(finished):
    file = finished / "metrics.jsonl"
    file.write_text(file.read_text() * 300 + '{"step": 7}\n')
    folder = RunFolder(finished)
    tracemalloc.start()
    folder._rewind_metrics()
    summarize_run(folder, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rows(finished)) == 1800
    assert peak < file.stat().st_size / 4


def test_an_export_clears_what_a_killed_one_left_and_no_more(original, tmp_path):
    for name in (".m[1].0123abcd.partial", ".m[1].v2.0123abcd.partial"):
        (tmp_path / name).mkdir()
    with sole_writer(tmp_path / "busy"), pytest.raises(UserError, match=r"Another process.*busy"):
        export_model(str(original), tmp_path / "busy", None)
    export_model(str(original), tmp_path / "m[1]", None)
    assert {path.name for path in tmp_path.iterdir()} == {"m[1]", ".m[1].v2.0123abcd.partial"}


def test_metrics_that_an_editor_saved_keep_their_rows(finished):
    before = rows(finished)
    file = finished / "metrics.jsonl"
    file.write_text(file.read_text() + '\n3\n{"note": 1}\n', "utf-16", newline="\r\n")
    assert RunFolder(finished).rows() == before


def test_the_summary_skips_rows_without_a_loss(tmp_path):
    last = smoke(tmp_path, "train.steps=2")[-1]
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2, "mine": 1}\n')
    assert f"→ {last['train/loss']:.3f}" in summarize_run(RunFolder(tmp_path), None)
