"""`--help`: commands grouped by task, whole summaries, and no markup."""

import re
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from sparsetrain.cli.main import app


def help_text(*command):
    result = CliRunner().invoke(app, [*command, "--help"])
    assert result.exit_code == 0
    return result.stdout


def without_spaces(text):
    """Remove all white space, so that a comparison does not depend on where lines wrap."""
    return "".join(text.split())


def test_commands_are_grouped_by_task():
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", help_text(), re.MULTILINE)
    commands = {
        heading: re.findall(r"^  (\w+)", rows, re.MULTILINE)
        for heading, rows in sections
        if heading != "Options"
    }
    assert list(commands.items()) == [
        ("Train", ["train", "prepare", "report", "export"]),
        ("Compress", ["quantize", "prune", "thresholds", "hessians"]),
        ("Run a model", ["generate", "serve", "eval"]),
        ("Measure and check a machine", ["doctor", "probe", "atlas", "simulate", "bench"]),
    ]


@pytest.mark.parametrize("group", [(), ("bench",)])
def test_every_command_is_listed_with_its_whole_summary(group):
    root = get_command(app)
    commands = root.commands["bench"].commands if group else root.commands
    listing = help_text(*group).partition("--help")[2]
    assert "..." not in listing
    for name, command in commands.items():
        summary = command.help.partition("\n\n")[0]
        assert summary.endswith(".")
        assert without_spaces(name + summary) in without_spaces(listing)


@pytest.mark.parametrize("command", [(), ("bench",), ("train",)])
def test_help_has_a_short_flag(command):
    result = CliRunner().invoke(app, [*command, "-h"])
    assert result.exit_code == 0
    assert result.stdout == help_text(*command)


def test_brackets_are_not_taken_for_markup():
    assert without_spaces("[default: on a GPU]") in without_spaces(help_text("generate"))
    result = CliRunner().invoke(app, ["[bold]x[/red]"])
    assert result.exit_code == 2
    assert "[bold]x[/red]" in result.output


def test_help_does_not_import_torch():
    block_torch = "import sys; sys.modules['torch'] = None; import sparsetrain.__main__"
    output = subprocess.check_output([sys.executable, "-c", block_torch, "--help"], text=True)
    assert "quantize" in output
