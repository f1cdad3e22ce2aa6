"""Flags mean the same in every command, and a mistake with one gets a helpful message."""

import json

import pytest
from generation_cases import pruned_model
from models.tiny import tiny_tokenizer
from typer.testing import CliRunner

import sparsetrain
from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.cli.options import warn_of_repeated_data_flags
from sparsetrain.common import run_files
from sparsetrain.config.load import load_config

BENCHMARKS = ("ffn", "decode", "spmm", "spmspv", "gram", "gptq", "matmul")


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("train smoke --data text/", "data.path=VALUE"),
        ("train --out=here smoke", "run.dir=VALUE"),
        ("train smoke --train.steps 5", "train.steps=VALUE"),
        ("prepare smoke --seq-len 8", "data.seq_len=VALUE"),
        ("train smoke --dry-rn", "key=value"),
    ],
)
def test_a_flag_given_to_train_is_refused_with_its_config_key(line, hint):
    with pytest.raises(UserError, match=f"option --.* {hint}"):
        invoke(*line.split())


def test_a_run_given_as_a_config_is_refused(tmp_path):
    (tmp_path / run_files.MARKER).touch()
    with pytest.raises(UserError, match=r"is a run.*config\.yaml"):
        load_config(tmp_path)


def test_dtypes_and_devices_are_spelled_alike_everywhere():
    settings = load_config("smoke", ["train.accelerator=cuda", "train.precision=bfloat16"]).train
    assert (settings.accelerator, settings.precision) == ("gpu", "bf16")
    rows = {
        name: json.loads(invoke("atlas", "--dtype", name, "--json").stdout)["rows"]
        for name in ("bf16", "bfloat16", "auto")
    }
    assert rows["bf16"] == rows["bfloat16"]
    assert 0 < len(rows["bf16"]) < len(rows["auto"])


@pytest.mark.parametrize(
    "arguments",
    [
        ("eval", "", "--data", "text"),
        ("eval", "model", "--data", ""),
        ("export", "", "--out", "model"),
    ],
)
def test_an_empty_name_is_not_the_working_folder(arguments):
    refused = invoke(*arguments)
    assert refused.exit_code == 2
    assert "empty" in refused.output


def test_a_repeated_data_flag_warns(caplog):
    warn_of_repeated_data_flags(app, ["prune", "--data", "a", "--eval-data", "b"])
    warn_of_repeated_data_flags(app, ["bench", "quality", "--eval-data", "a", "--eval-data", "b"])
    assert not caplog.text
    warn_of_repeated_data_flags(app, ["eval", "model", "--data", "a", "--data=b"])
    assert "last --data" in caplog.text


@pytest.mark.parametrize(
    ("sampling", "warns"),
    [({}, True), ({"temperature": 0, "top_k": 3}, True), ({"top_k": 3}, False)],
)
def test_a_seed_without_sampling_warns(caplog, sampling, warns):
    sparsetrain.generate(
        pruned_model(), "The fox", tokenizer=tiny_tokenizer(), max_new_tokens=1, seed=1, **sampling
    )
    assert ("seed" in " ".join(caplog.messages)) == warns


@pytest.mark.parametrize("command", ["probe", "doctor", *(f"bench {name}" for name in BENCHMARKS)])
def test_every_measuring_command_takes_a_device(command):
    with pytest.raises(UserError, match=r"--device.*cuda:99"):
        invoke(*command.split(), "--device", "cuda:99")


def test_a_run_given_as_a_model_folder_is_refused(tmp_path):
    (tmp_path / run_files.MARKER).touch()
    with pytest.raises(UserError, match="sparsetrain export"):
        invoke("atlas", "--model", str(tmp_path))
