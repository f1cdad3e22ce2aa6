"""`sparsetrain bench gptq-tools`, with a stand-in and with the tools that are installed."""

import importlib.util
import sys

import pytest
import torch
from safetensors.torch import save_file

from sparsetrain import UserError, compress
from sparsetrain.bench.models import gptq, gptq_tool_script, gptq_tools

CPU = torch.device("cpu")


def bench(*tools):
    return gptq_tools.bench_gptq_tools(tools, "small", 1, 8, 128, CPU)


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    """Run each tool here, on a small vocabulary, which saves the time of its imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # On two cores, its default is too few.
    monkeypatch.setattr(gptq, "_VOCABULARY_SIZE", 64)

    def run_script(tool, python, work, device):
        gptq_tool_script.main(tool, str(work / "model"), str(work), device.type)

    monkeypatch.setattr(gptq_tools, "_run_script", run_script)


@pytest.mark.parametrize("tool", ["llmcompressor", "gptqmodel"])
def test_a_real_tool_is_timed_and_checked(in_process, tool):
    if importlib.util.find_spec(tool) is None:
        pytest.skip(f"{tool} is not installed")
    report = bench(tool)
    ours, matching, other = report.rows
    assert report.failure is None
    assert other["tool"] == tool
    assert 0 < other["logit_error"] < 2 * ours["logit_error"]
    assert report.summary["speedup"] == other["seconds"] / ours["seconds"]
    assert report.summary["speedup_with_matching"] == other["seconds"] / matching["seconds"]


def test_a_more_accurate_tool_fails_the_benchmark(in_process, monkeypatch):
    def eight_bits(model, samples, out, device):
        compress.quantize(model, samples, out, bits=8, match_original=False, device=device)

    monkeypatch.setitem(gptq_tool_script.TOOLS, "llmcompressor", eight_bits)
    monkeypatch.setattr(gptq_tools, "_find_tools", lambda _: {"llmcompressor": ("python", "1")})
    report = bench()
    ours, matching, other = (row["logit_error"] for row in report.rows)
    assert 0 < 4 * other < matching < ours < 0.5
    assert "sparsetrain and sparsetrain-matching" in report.failure


def test_a_tool_that_fails_shows_the_end_of_its_log(tmp_path):
    save_file({"samples": torch.zeros(1, 1)}, tmp_path / "tokens.safetensors")
    with pytest.raises(UserError, match=r"(?s)status 1.*KeyError: 'unknown'"):
        gptq_tools._run_script("unknown", sys.executable, tmp_path, CPU)


@pytest.mark.parametrize(
    ("tool", "fact"),
    [
        ("llm-compressor", "llmcompressor"),
        ("gptqmodel=no/python", "no/python"),
        ("gptqmodel=false", "not installed"),
    ],
)
def test_a_tool_that_cannot_run_is_refused_first(monkeypatch, tool, fact):
    monkeypatch.setattr(gptq_tools, "_write_inputs", pytest.fail)
    with pytest.raises(UserError, match=fact):
        bench(tool)
