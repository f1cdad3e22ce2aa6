"""The manual's Python examples run, and its command lines parse."""

import re
import shlex
import string
from pathlib import Path

import pytest
from generation_cases import pruned_model
from models.tiny import tiny_model, tiny_tokenizer
from typer.main import get_command

from sparsetrain.cli.main import app
from sparsetrain.config.load import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLACEHOLDERS = {"CONFIG": "smoke", "KEYS": "run.seed=0"} | dict.fromkeys(
    string.ascii_uppercase, "2"
)


def run_examples(page):
    namespace = {}
    for example in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL
    ):
        exec(example, namespace)
    return namespace


def test_every_page_with_examples_has_a_test():
    tests = Path(__file__).read_text()
    assert not [
        page.name
        for page in PAGES
        if "```python" in page.read_text() and f'"{page.name}"' not in tests
    ]


def command_lines(page):
    """Those that stand on lines of their own, with their optional parts put in."""
    for line in re.findall(
        r"^(?: {4}|srun )?sparsetrain (.*)", page.read_text().replace("\\\n", " "), re.MULTILINE
    ):
        line = re.sub(r"(?<= )\[([^]]*)\]", r"\1", line.replace("[key=value ...]", ""))
        yield [PLACEHOLDERS.get(word, word) for word in shlex.split(line, comments=True)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(command_lines(page))], ids=lambda page: page.name
)
def test_the_command_lines_parse(page):
    for words in command_lines(page):
        if {"--help", "--version"} & set(words):
            continue
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context(command.name, words).params
        if "overrides" in given:
            load_config(given.get("config", "smoke"), given["overrides"] or [])


def test_the_shampoo_example_learns():
    namespace = run_examples("shampoo.md")
    assert namespace["loss"] < 0.1 * namespace["y"].square().mean()


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("python.md")
    assert (tmp_path / "runs/mine/metrics.jsonl").is_file()


def test_the_product_examples_run(capsys):
    run_examples("products.md")
    assert "Swapped 1 of 1 Linear layers" in capsys.readouterr().out


def test_the_pruned_weights_example_runs(capsys):
    run_examples("pruned-weights.md")
    assert "Entries(sparse_tc=" in capsys.readouterr().out


def test_the_dual_sparse_example_runs():
    assert run_examples("dual-sparse.md")["y"].shape == (1, 512)


def test_the_decoding_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in (pruned_model(), tiny_tokenizer()):
        part.save_pretrained("models/pruned")
    run_examples("decoding.md")
    assert capsys.readouterr().out.startswith("[")


def test_the_hugging_face_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model("llama", "silu"), tiny_tokenizer()):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M")  # a folder wins over the Hub
    run_examples("hugging-face.md")
    assert '"hidden_act": "relu"' in (tmp_path / "models/mine/config.json").read_text()


@pytest.mark.parametrize(
    ("page", "folder", "packed"),
    [
        ("compression.md", "models/int4", True),
        ("pruning.md", "models/pruned", False),
        ("thresholds.md", "models/dual", False),
    ],
)
def test_the_compression_examples_run(tmp_path, monkeypatch, page, folder, packed):
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model("llama", "silu"), tiny_tokenizer()):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M")
    Path("calibration.txt").write_text((ROOT / "tests/stored/squares.txt").read_text())
    run_examples(page)
    assert ("pack-quantized" in (tmp_path / folder / "config.json").read_text()) == packed
