"""Flags mean the same in every command, and a slip with one is named."""

import json

import pytest
from generation_cases import pruned_model
from models.tiny import tiny_tokenizer
from rich.text import Text
from typer.testing import CliRunner

import sparsetrain
from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.cli.options import warn_of_repeated_text
from sparsetrain.common import run_files
from sparsetrain.common.console import print_table
from sparsetrain.config.load import load_config

BENCHMARKS = ("ffn", "decode", "spmm", "spmspv", "gram", "gptq", "matmul")


def call(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("command", [(), ("bench",), ("train",)])
def test_help_has_a_short_flag_and_whole_sentences(command):
    short = call(*command, "-h")
    assert (short.exit_code, short.stdout) == (0, call(*command, "--help").stdout)
    assert "..." not in short.stdout.partition("Commands:")[2]


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("train smoke --data text/", "data.path=VALUE"),
        ("train --out=here smoke", "run.dir=VALUE"),
        ("train smoke --train.steps=5", "train.steps=VALUE"),
        ("prepare smoke --seq-len 8", "data.seq_len=VALUE"),
        ("train smoke --dry-rn", "key=value"),
    ],
)
def test_a_flag_is_answered_with_its_key(line, hint):
    with pytest.raises(UserError, match=f"There is no option --.* Write {hint}"):
        call(*line.split())


def test_a_run_in_place_of_a_config_is_told_apart(tmp_path):
    (tmp_path / run_files.MARKER).touch()
    with pytest.raises(UserError, match=r"is a run, not a config. Its config is .*config\.yaml"):
        load_config(tmp_path)


def test_types_and_devices_are_spelled_alike_everywhere():
    settings = load_config("smoke", ["train.accelerator=cuda", "train.precision=bfloat16"]).train
    assert (settings.accelerator, settings.precision) == ("gpu", "bf16")
    rows = {
        name: json.loads(call("atlas", "--dtype", name, "--json").stdout)["rows"]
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
    refused = call(*arguments)
    assert refused.exit_code == 2
    assert "It is empty" in refused.output


def test_text_that_is_not_read_is_pointed_out(caplog):
    warn_of_repeated_text(["--data", "a", "--eval-data", "b"])
    assert not caplog.text
    warn_of_repeated_text(["--data", "a", "--data=b"])
    assert "only the last --data is read" in caplog.text


@pytest.mark.parametrize(
    ("sampling", "warns"),
    [({}, True), ({"temperature": 0, "top_k": 3}, True), ({"top_k": 3}, False)],
)
def test_a_seed_without_sampling_is_pointed_out(caplog, sampling, warns):
    sparsetrain.generate(
        pruned_model(), "The fox", tokenizer=tiny_tokenizer(), max_new_tokens=1, seed=1, **sampling
    )
    assert ("The seed changes nothing" in caplog.text) == warns


@pytest.mark.parametrize("command", ["probe", "doctor", *(f"bench {name}" for name in BENCHMARKS)])
def test_what_measures_takes_a_device(command):
    with pytest.raises(UserError, match="--device is cuda:99, but"):
        call(*command.split(), "--device", "cuda:99")


def test_a_run_in_place_of_a_model_folder_is_told_apart(tmp_path):
    (tmp_path / run_files.MARKER).touch()
    with pytest.raises(UserError, match="sparsetrain export"):
        call("atlas", "--model", str(tmp_path))


@pytest.mark.parametrize(("width", "fits"), [(40, True), (10, False)])
def test_a_table_fits_the_terminal_but_cuts_no_word(monkeypatch, capsys, width, fits):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    row = {"name": "layers.10.down_proj", "status": "cannot run: the kernels need an NVIDIA GPU"}
    print_table({key: (key, "{}") for key in row}, [row])
    shown = Text.from_ansi(capsys.readouterr().out).plain
    assert set(" ".join(row.values()).split()) <= set(shown.split())
    assert (max(map(len, shown.splitlines())) <= width) == fits
