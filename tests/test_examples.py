"""The programs in examples/ run, and do what they say."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models.tiny import tiny_model, tiny_tokenizer

from sparsetrain.models import load_model

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, *arguments):
    """Run a program as a script, and return each step's printed loss and non-zeros."""
    path = str(EXAMPLES / name)
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")
    return printed_steps(out.getvalue())


def printed_steps(text):
    rows = re.findall(r"step (\d+): loss (\S+), non-zeros (\S+)", text)
    return {int(step): (float(loss), float(nonzeros)) for step, loss, nonzeros in rows}


def test_every_example_is_tested_and_in_the_manual():
    manual = (EXAMPLES.parent / "docs/guides/own-code.md").read_text()
    for path in EXAMPLES.glob("*.py"):
        assert f'"{path.name}"' in Path(__file__).read_text()
        assert f"examples/{path.name}" in manual


def test_the_plain_loop_learns_and_counts_what_fires():
    steps = run_example("nanogpt_loop.py", "--steps", 40, "--width", 32)
    assert steps[40][0] < 0.7 * steps[1][0]
    assert steps[1][1] == pytest.approx(4 * 32 / 2, rel=0.1)  # Half of the neurons fire at first.


def test_fsdp2_saves_on_two_ranks_and_resumes_on_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if not torch.cuda.is_available():  # With a GPU, `fully_shard` would put both ranks on it.
        torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        program = [EXAMPLES / "fsdp2.py", "--out", tmp_path, "--steps", "10"]
        subprocess.run([sys.executable, *torchrun.split(), *program], check=True, timeout=300)
    # This is what torchrun sets for a single rank. Port 0 is any free one.
    launch = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": 0}
    for name, value in (launch | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    if torch.cuda.is_available():
        run_example("fsdp2.py", "--out", tmp_path, "--steps", 10)
    steps = run_example("fsdp2.py", "--out", tmp_path, "--steps", 12)
    assert list(steps) == [11, 12]
    assert steps[11][0] < 4.5  # An untrained model's loss is 5.5.
    assert (tmp_path / "step-00000012" / ".metadata").is_file()


def test_lora_in_the_trainer_saves_a_relu_model_with_changed_ffns(tmp_path):
    base = tiny_model("llama", "silu")
    for part in (base, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    options = ["--out", tmp_path, "--steps", 4, "--seq-len", 16, "--target", 4]
    run_example("lora_trainer.py", "--model", tmp_path / "base", *options)
    trained = load_model(tmp_path / "model")
    assert trained.config.hidden_act == "relu"
    before, after = (model.model.layers[0].mlp.gate_proj.weight for model in (base, trained))
    assert 0 < (after - before).norm() < 0.1 * before.norm()
