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
from sparsetrain.nn import SparseFFN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*/*.md"))]
PLACEHOLDERS = {
    "CONFIG": "smoke",
    "KEYS": "run.seed=0",
    **dict.fromkeys(string.ascii_uppercase, "2"),
}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory with a calibration text, and a tiny model under SmolLM2's Hub name."""
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model("llama", "silu"), tiny_tokenizer()):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M")  # a folder wins over the Hub
    Path("calibration.txt").write_text((ROOT / "tests/stored/squares.txt").read_text())
    return tmp_path


def run_examples(page):
    """Run a page's Python blocks in order, and return the names that they define."""
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, namespace)
    return namespace


def command_lines(page):
    """Yield the words of each command that has a line of its own, with its optional parts."""
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"^(?: {4}|srun )sparsetrain (.*)", text, re.MULTILINE):
        line = re.sub(r"(?<= )\[([^]]*)\]", r"\1", line.replace("[key=value ...]", ""))
        yield [PLACEHOLDERS.get(word, word) for word in shlex.split(line, comments=True)]


def test_every_page_with_examples_has_a_test():
    tests = Path(__file__).read_text()
    with_examples = [page.relative_to(ROOT) for page in PAGES if "```python" in page.read_text()]
    assert not [page for page in with_examples if f'"{page}"' not in tests]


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


def test_the_readmes_example_patches_the_model(workspace):
    model = run_examples("README.md")["model"]
    assert isinstance(model.model.layers[0].mlp, SparseFFN)


def test_the_optimizers_example_learns():
    namespace = run_examples("docs/reference/optimizers.md")
    assert max(namespace["losses"].values()) < 0.1 * namespace["y"].square().mean()


def test_the_controller_example_runs():
    assert len(run_examples("docs/reference/python.md")["statistics"].nonzeros) == 1


def test_the_examples_of_the_ops_run(capsys):
    assert run_examples("docs/reference/ops.md")["y"].shape == (1, 512)
    printed = capsys.readouterr().out
    assert "1 of 1 Linear" in printed
    assert "sparse_tc=" in printed


def test_the_decoding_examples_run(workspace, capsys):
    for part in (pruned_model(), tiny_tokenizer()):
        part.save_pretrained("models/half")
    run_examples("docs/guides/run-a-model.md")
    assert capsys.readouterr().out.startswith("[")


def test_the_examples_for_your_own_code_run(workspace):
    pytest.importorskip("accelerate")
    run_examples("docs/guides/own-code.md")
    assert '"hidden_act": "relu"' in (workspace / "models/mine/config.json").read_text()
    assert (workspace / "runs/mine/metrics.jsonl").is_file()


@pytest.mark.parametrize(
    ("page", "folder", "packed"),
    [
        ("docs/guides/quantize.md", "models/int4", True),
        ("docs/guides/prune.md", "models/pruned", False),
        ("docs/guides/thresholds.md", "models/dual", False),
    ],
)
def test_the_compression_examples_run(workspace, page, folder, packed):
    run_examples(page)
    assert ("pack-quantized" in (workspace / folder / "config.json").read_text()) == packed
