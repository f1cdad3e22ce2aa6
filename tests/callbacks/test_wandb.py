"""Tests of logging to W&B. None of them connects to the W&B service."""

import socket

import pytest
import wandb
from training_cases import smoke, wandb_records, wandb_values

from sparsetrain.callbacks.wandb_run import resolve_mode, wandb_logger


def test_the_offline_run_holds_what_was_logged(tmp_path, caplog):
    overrides = [
        "wandb.project=sparse",
        "wandb.entity=team",
        "wandb.name=first try",
        "wandb.tags=[a,b]",
    ]
    table = smoke(tmp_path, "wandb.mode=offline", *overrides)
    assert f"wandb sync {tmp_path}/wandb/offline-run-*" in caplog.text
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    run = next(record.run for record in records if record.HasField("run"))
    assert run.project == "sparse"
    assert run.entity == "team"
    assert run.display_name == "first try"
    assert list(run.tags) == ["a", "b"]
    assert wandb_values(run.config.update)["optim"]["lr"] == 0.003
    history = [
        wandb_values(record.history.item) for record in records if record.HasField("history")
    ]
    for row, logged in zip(table, history, strict=True):
        histogram = row.pop("sparsity/log10_firing_rate")
        assert logged["sparsity/log10_firing_rate.values"] == histogram["counts"]
        assert {name: logged[name] for name in row} == row
        assert logged["trainer/global_step"] == row["step"]


def test_offline_parts_of_one_run_share_a_group_but_no_id(tmp_path):
    for steps in (2, 3):
        smoke(tmp_path, "wandb.mode=offline", f"train.steps={steps}")
    files = tmp_path.glob("wandb/offline-run-*/*.wandb")
    first, second = (
        next(record.run for record in wandb_records(file) if record.HasField("run"))
        for file in files
    )
    assert first.run_group == second.run_group != ""
    assert first.run_id != second.run_id


@pytest.mark.parametrize(("key", "mode"), [(None, "offline"), ("0" * 40, "online")])
def test_auto_follows_the_login(tmp_path, monkeypatch, key, mode):
    with monkeypatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as local_server:
        for name in ("WANDB_MODE", "WANDB_API_KEY"):
            patch.delenv(name, raising=False)
        for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_DIR"):
            patch.setenv(name, str(tmp_path))
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{local_server.getsockname()[1]}")
        patch.setenv("WANDB_SILENT", "true")  # Or W&B asks the server for the user's name.
        if key:
            patch.setenv("WANDB_API_KEY", key)
        wandb.teardown()
        try:
            assert resolve_mode("auto") == mode
        finally:
            wandb.teardown()


def test_online_the_same_id_continues_the_same_run(tmp_path):
    # The logger does not connect until it is first used.
    init_arguments = wandb_logger(tmp_path, mode="online", run_id="abc")._wandb_init
    assert init_arguments["id"] == "abc"
    assert init_arguments["resume"] == "allow"
    assert init_arguments["mode"] == "online"
