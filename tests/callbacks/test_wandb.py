"""Tests of logging to W&B. None of them connects to the W&B service."""

import json
import socket
import sys

import pytest
import torch
import wandb
from training_cases import assert_same_weights, column, smoke, wandb_records, wandb_values
from wandb_stand_in import StandIn, serve

from sparsetrain import UserError
from sparsetrain.callbacks.wandb_run import resolve_mode, wandb_logger
from sparsetrain.cli.main import main
from sparsetrain.cli.sweeps import parameters_to_overrides
from sparsetrain.config.load import load_config
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_model
from sparsetrain.training.inputs import RunInputs
from sparsetrain.training.wandb_reporter import BestValidation, WandbReporter

ONLINE = "wandb.mode=online"


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    """A stand-in for W&B's server, to which the client is logged in."""
    with serve(StandIn()) as stand_in:
        wandb.teardown()
        for name, value in stand_in.environment(tmp_path_factory.mktemp("home")).items():
            monkeypatch.setenv(name, value)
        yield stand_in
        stand_in.is_answering.set()
        wandb.teardown()


def logged_steps(server, run_id):
    return column(server.history[run_id], "step")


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


@pytest.mark.parametrize("mode", ["online", "auto"])
def test_online_without_a_login_is_refused_before_any_work(tmp_path, server, monkeypatch, mode):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setattr(RunInputs, "corpus", lambda _: pytest.fail("the text was prepared"))
    with pytest.raises(UserError, match="wandb login"):
        smoke(tmp_path, f"wandb.mode={mode}")
    with pytest.raises(UserError, match="wandb login"):
        wandb_logger(tmp_path, mode=mode).experiment.finish()


def test_a_run_continues_online_also_after_it_was_deleted(tmp_path, server):
    smoke(tmp_path, ONLINE, "train.steps=2")
    smoke(tmp_path, ONLINE, "train.steps=3")
    first_id = RunFolder(tmp_path).id
    assert logged_steps(server, first_id) == [1, 2, 3]

    server.deleted[first_id] = 410
    smoke(tmp_path, ONLINE, "train.steps=4")
    table = smoke(tmp_path, ONLINE, "train.steps=5")
    (second_id,) = server.runs.keys() - {first_id}
    assert logged_steps(server, second_id) == [4, 5]
    summary = server.summaries[second_id]
    assert summary["best/val_loss"] == min(column(table, "val/loss"))
    seconds = sum(512 / rate for rate in column(table, "throughput/tokens_per_s"))
    assert (summary["best/step"], summary["best/training_seconds"]) == (5, pytest.approx(seconds))


def test_the_best_validation_is_not_the_last():
    best = BestValidation()
    for step, loss in enumerate([3.0, 2.0, None, 2.5], start=1):
        best.add(
            {"step": step, "tokens": 10 * step, "throughput/tokens_per_s": 5, "val/loss": loss}
        )
    assert list(best.summary.values()) == [2.0, 2, 20, 4.0]


def test_the_environment_gives_the_defaults(tmp_path, server, monkeypatch):
    variables = {"PROJECT": "p", "TAGS": "a,b", "RUN_GROUP": "g", "JOB_TYPE": "j", "NAME": "n"}
    for name, value in (variables | {"RUN_ID": "chosen"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    fields = ("project", "tags", "groupName", "jobType", "displayName")
    smoke(tmp_path, "wandb.mode=auto", "train.steps=1")
    assert [server.runs["chosen"][field] for field in fields] == ["p", ["a", "b"], "g", "j", "n"]

    monkeypatch.delenv("WANDB_RUN_ID")
    keys = {"project": "P", "tags": ["T"], "group": "G", "job_type": "J", "name": "N"}
    wandb_logger(tmp_path, run_id="other", **keys).experiment.finish()
    assert [server.runs["other"][field] for field in fields] == list(keys.values())


def test_the_config_the_samples_and_the_artifact_are_of_the_model_that_was_built(tmp_path, server):
    file = tmp_path / "qwen3.json"
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    file.write_text(json.dumps({"model_type": "qwen3", "vocab_size": 151936, **sizes, **heads}))
    model_keys = (f"model.config={file}", "train.steps=4", "train.validate_every=2")
    run = tmp_path / "run"
    smoke(run, *model_keys, ONLINE, "wandb.samples=2", "wandb.artifact=true")

    folder = RunFolder(run)
    config = json.loads(server.runs[folder.id]["config"])
    built = config["model"]["value"] | config["data"]["value"]
    expected = {"hidden_size": 32, "layers": 1, "heads": 4, "kv_heads": 2, "vocab_size": 512}
    assert expected.items() <= built.items()
    assert built["qk_norm"]
    model = open_model(run / "wandb/export-step-4")
    assert server.summaries[folder.id]["parameters"] == model.num_parameters()
    assert f"model-{folder.id}" in column(server.artifacts, "artifactCollectionName")

    tables = run.glob("wandb/run-*/files/media/table/val/*.json")
    samples = sorted(row for table in tables for row in json.loads(table.read_text())["data"])
    assert [sample[0] for sample in samples] == [2, 2, 4, 4]
    corpus = RunInputs(folder.config()).corpus()
    ids = corpus.validation.batch([0])["input_ids"][:, :32]
    for _ in range(32):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
    texts = corpus.tokenizer.batch_decode(ids.view(2, 32).tolist())
    assert [4, *texts] in [sample[:3] for sample in samples]

    smoke(tmp_path / "plain", *model_keys)
    assert_same_weights(run, tmp_path / "plain")


def test_samples_come_from_a_gpt2_with_document_masks_too(tmp_path):
    file = tmp_path / "gpt2.json"
    file.write_text(json.dumps({"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}))
    keys = (f"model.config={file}", "data.mask_documents=true", "data.seq_len=8", "train.steps=1")
    smoke(tmp_path, *keys, "wandb.mode=offline", "wandb.samples=3")
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/val/*.json")
    assert len(json.loads(table.read_text())["data"]) == 3


def test_a_server_that_does_not_answer_makes_the_run_offline(tmp_path, server, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
    monkeypatch.setenv("WANDB_SILENT", "true")  # Or W&B asks the server for the user's name.
    server.is_answering.clear()
    assert len(smoke(tmp_path, ONLINE, "train.steps=2")) == 2
    assert "could not start online" in caplog.text
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert sum(record.HasField("history") for record in wandb_records(file)) == 2


def test_an_outage_in_mid_run_holds_up_no_step_nor_the_end(tmp_path, server, monkeypatch):
    start = WandbReporter.start
    reporters = []

    def start_and_lose_the_server(reporter, architecture):
        start(reporter, architecture)
        reporters.append(reporter)
        server.is_answering.clear()

    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    monkeypatch.setattr(WandbReporter, "start", start_and_lose_the_server)
    assert len(smoke(tmp_path, ONLINE, "train.steps=2", "wandb.samples=1")) == 2
    # The run has ended, although the table still waits for the server.
    assert reporters[0]._last_upload.is_alive()
    assert not server.history
    server.is_answering.set()
    reporters[0]._last_upload.join()


def test_a_service_that_cannot_start_leaves_the_run_without_wandb(tmp_path, monkeypatch, caplog):
    init = wandb.init

    def init_without_service(**arguments):
        if arguments["mode"] != "disabled":
            raise OSError("No space left on device")
        return init(**arguments)

    monkeypatch.setattr(wandb, "init", init_without_service)
    assert len(smoke(tmp_path, "wandb.mode=offline", "train.steps=1", "wandb.artifact=true")) == 1
    assert "No space left" in caplog.text


def test_a_sweeps_trial_trains_in_its_own_folder(tmp_path, server, monkeypatch):
    for name, value in {"SWEEP_ID": "sweep", "RUN_ID": "trial", "PROJECT": "swept"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    parameters = {
        "optim.lr": 1e-05,
        "config": "smoke",
        "run.dir": tmp_path,
        "train": {"steps": 1, "accelerator": "cpu"},
        "wandb.mode": "auto",
    }
    monkeypatch.setattr(
        sys, "argv", ["", *(f"--{key}={value}" for key, value in parameters.items())]
    )
    monkeypatch.setattr("sparsetrain.cli.main.configure_logging", lambda: None)
    with pytest.raises(SystemExit, match="0"):
        main()
    assert RunFolder(tmp_path / "trial").config().optim.lr == 1e-5
    assert (server.runs["trial"]["sweep"], server.runs["trial"]["project"]) == ("sweep", "swept")
    assert RunFolder(tmp_path / "trial").wandb_id == "trial"


def test_the_agents_values_are_read_as_python_printed_them():
    flags = ["--data.max_tokens=None", "--model.gated=False", "--optim.betas=[0.8, 0.9]"]
    config = load_config("smoke", list(parameters_to_overrides([*flags, "--wandb.tags=['a b']"])))
    assert (config.data.max_tokens, config.model.gated) == (None, False)
    assert (config.optim.betas, config.wandb.tags) == ([0.8, 0.9], ["a b"])
    with pytest.raises(UserError, match=r"no key optim\.rl"):
        load_config("smoke", list(parameters_to_overrides(["--optim.rl=1"])))
