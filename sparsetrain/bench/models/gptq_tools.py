"""`sparsetrain bench gptq-tools`: our GPTQ beside other tools', timed from start to saved files.

Every tool quantizes the same folder of a random Llama on the same tokens, in a process of its own.
Each saved model is then loaded, and its logits are compared with the original's.
"""

import gc
import logging
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.models import gptq_tool_script
from sparsetrain.bench.models.gptq import calibration_size, llama_config
from sparsetrain.bench.models.numbered_tokenizer import numbered_tokenizer
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.errors import UserError, suggest

_OTHER_TOOLS = ("llmcompressor", "gptqmodel")
_HELD_OUT_TOKENS = 256
# Unrelated logits are 1.4 apart. Our error may exceed the best other tool's by so much.
_MAX_LOGIT_ERROR = 1.0
_MAX_ERROR_RATIO = 1.1
_SHOWN_LOG_LINES = 15
_COLUMNS = {
    "tool": ("tool", "{}"),
    "version": ("version", "{}"),
    "seconds": ("seconds", "{:.1f}"),
    "logit_error": ("logit error", "{:.3f}"),
}

log = logging.getLogger(__name__)


def _find_tools(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the interpreter and the version of each other tool, from `NAME` or `NAME=PYTHON`."""
    found = {}
    for name in names or _OTHER_TOOLS:
        tool, _, python = name.partition("=")
        if tool not in _OTHER_TOOLS:
            raise UserError(f"There is no --tool {tool}. {suggest(tool, _OTHER_TOOLS)}")
        interpreter = shutil.which(python or sys.executable)
        if interpreter is None:
            raise UserError(f"--tool {name}: {python} is not a program.")
        interpreter = str(Path(interpreter).absolute())  # Resolving would leave its environment.
        query = f"from importlib.metadata import version; print(version({tool!r}))"
        answer = subprocess.run([interpreter, "-c", query], capture_output=True, text=True)
        if answer.returncode == 0:
            found[tool] = interpreter, answer.stdout.strip()
        elif names:
            raise UserError(f"{tool} is not installed for {interpreter}.")
    if not found:
        raise UserError(
            "This benchmark needs llmcompressor or gptqmodel. Install one, or name the interpreter "
            "of an environment that has it: --tool llmcompressor=PYTHON"
        )
    return found


@torch.no_grad()
@explain_out_of_memory("Give fewer --layers.")
def _write_inputs(config: Any, sample_count: int, work: Path, device: torch.device) -> Tensor:
    """Write the model and the tokens into `work`, and return the logits on the held-out ones."""
    torch.manual_seed(0)
    seq_len = config.max_position_embeddings
    samples = torch.randint(config.vocab_size, (sample_count, seq_len))
    held_out = torch.randint(config.vocab_size, (1, min(seq_len, _HELD_OUT_TOKENS)))
    save_file({"samples": samples, "held_out": held_out}, work / "tokens.safetensors")

    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # A deep random model turns any rounding into unrelated logits, unless its embeddings are about
    # as large as what all its FFNs add. Each of an FFN's three matrices scales its input by `gain`.
    gain = config.initializer_range * math.sqrt(config.hidden_size)
    model.get_input_embeddings().weight.normal_(std=gain**3 * math.sqrt(config.num_hidden_layers))
    model.save_pretrained(work / "model")
    tokenizer = numbered_tokenizer(config.vocab_size)
    tokenizer.pad_token = "0"  # The other tools ask for one, though no sample is padded.
    tokenizer.save_pretrained(work / "model")
    return model(held_out.to(device)).logits.float().cpu()


def _run_script(tool: str, python: str, work: Path, device: torch.device) -> None:
    """Run one tool in a new process that sees only `device`."""
    visible = ""
    if device.type == "cuda":
        visible = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    script = [gptq_tool_script.__file__, tool, str(work / "model"), str(work), device.type]
    result = subprocess.run(
        [python, "-P", *script],
        cwd=work,  # Both other tools write logs into the working folder.
        env=os.environ | {"CUDA_VISIBLE_DEVICES": visible},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        ending = "\n".join(result.stdout.splitlines()[-_SHOWN_LOG_LINES:])
        raise UserError(f"{tool} ended with status {result.returncode}:\n{ending}")


def _time_tool(
    tool: str, python: str, work: Path, device: torch.device, original_logits: Tensor
) -> dict[str, Any]:
    os.sync()  # Otherwise this tool would wait for the disk to take the files written before it.
    started_at = time.time()
    _run_script(tool, python, work, device)
    result = load_file(work / f"{tool}.safetensors")
    shutil.rmtree(work / tool)
    error = (result["logits"] - original_logits).norm() / original_logits.norm()
    return {"seconds": result["saved_at"].item() - started_at, "logit_error": error.item()}


def bench_gptq_tools(
    tools: Sequence[str],
    shape: str | None,
    layers: int,
    samples: int | None,
    seq_len: int | None,
    device: torch.device,
) -> BenchmarkReport:
    """Run the benchmark, and return its report. The defaults are those of `bench gptq`."""
    shape = shape or ("8b" if device.type == "cuda" else "small")
    samples, seq_len = calibration_size(samples, seq_len, device)
    config = llama_config(shape, layers, seq_len)
    others = _find_tools(tools)
    ours = dict.fromkeys(("sparsetrain", "sparsetrain-matching"), (sys.executable, ""))

    rows: dict[str, dict[str, Any]] = {}
    with (
        tempfile.TemporaryDirectory(prefix="sparsetrain-") as folder,
        progress("Measuring", len(ours | others)) as bar,
    ):
        original_logits = _write_inputs(config, samples, Path(folder), device)
        gc.collect()
        torch.cuda.empty_cache()
        for done, (tool, (python, version)) in enumerate((ours | others).items()):
            bar.update(done, tool)
            timed = _time_tool(tool, python, Path(folder), device, original_logits)
            rows[tool] = {"tool": tool, "version": version} | timed
            # A tool takes minutes, and the next one may fail.
            log.info(
                "%(tool)s took %(seconds).1f s, with a logit error of %(logit_error).3f.",
                rows[tool],
            )

    fastest_other = min(rows[tool]["seconds"] for tool in others)
    summary = {
        "speedup": fastest_other / rows["sparsetrain"]["seconds"],
        "speedup_with_matching": fastest_other / rows["sparsetrain-matching"]["seconds"],
    }
    allowed_error = _MAX_ERROR_RATIO * min(rows[tool]["logit_error"] for tool in others)
    limits = dict.fromkeys(ours, allowed_error) | dict.fromkeys(others, _MAX_LOGIT_ERROR)
    wrong = [tool for tool, limit in limits.items() if not rows[tool]["logit_error"] <= limit]
    failure = f"too large a logit error from {' and '.join(wrong)}" if wrong else None
    setup = {"shape": shape, "layers": layers, "samples": samples, "seq_len": seq_len}
    return BenchmarkReport(device, setup, _COLUMNS, list(rows.values()), summary, failure)
