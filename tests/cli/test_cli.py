"""The program as a user starts it, in a process of its own."""

import re
import signal
import subprocess
import sys
import time

import pytest
from training_cases import last_checkpoint, rows

PROGRAM = [sys.executable, "-m", "sparsetrain"]


def run_program(folder, *arguments):
    return subprocess.run([*PROGRAM, *arguments], cwd=folder, capture_output=True, text=True)


def test_prepare_and_then_train(tmp_path):
    prepared = run_program(tmp_path, "prepare", "smoke", "data.cache_dir=cache")
    assert re.search(r"python-stdlib.*100,000 .*cache/tokens/", prepared.stdout)
    assert not (tmp_path / "runs").exists()
    result = run_program(
        tmp_path, "train", "smoke", "data.cache_dir=cache", "train.accelerator=cpu"
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r" runs/smoke(?!/)", result.stdout)
    assert "wandb sync runs/smoke/wandb/offline-run-*" in result.stdout
    assert "warning" not in result.stderr.lower()
    assert [row["step"] for row in rows(tmp_path / "runs/smoke")] == list(range(1, 21))
    assert len(list(tmp_path.glob("cache/tokens/*/tokens.bin"))) == 1


def test_a_user_error_prints_one_line_and_writes_nothing(tmp_path):
    result = run_program(tmp_path, "train", "smoke", "optim.lrr=1e-3")
    assert result.returncode == 1
    assert re.fullmatch(r"Error: .*optim\.lrr.*optim\.lr\b.*\n", result.stderr)
    assert not list(tmp_path.iterdir())


def test_sigterm_saves_a_checkpoint_and_exits_with_the_signal(tmp_path):
    overrides = ["train.steps=100000", "train.accelerator=cpu", "wandb.mode=disabled"]
    command = [*PROGRAM, "train", "smoke", *overrides]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("runs/smoke/checkpoints/*.ckpt")):
            time.sleep(0.1)
        process.terminate()
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.SIGTERM
    step = rows(tmp_path / "runs/smoke")[-1]["step"]
    assert re.search(rf"Saved.* step {step}\b", errors)
    assert last_checkpoint(tmp_path / "runs/smoke")["global_step"] == step
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("sparsetrain.cli.main", {"torch", "transformers"}),
        ("sparsetrain.config.load", {"torch", "transformers"}),
        ("sparsetrain.training.distributed.launch", {"torch._dynamo", "lightning", "transformers"}),
        (
            "sparsetrain.nn.controller, sparsetrain.nn.fmm_linear",
            {"lightning", "transformers", "wandb"},
        ),
    ],
)
def test_modules_do_not_import_heavy_libraries(module, heavy):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert not heavy & set(loaded.split())
