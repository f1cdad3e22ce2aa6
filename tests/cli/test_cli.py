"""The program, as a user starts it."""

import signal
import subprocess
import sys
import time

import pytest
from training_cases import last_checkpoint, rows

PROGRAM = [sys.executable, "-m", "sparsetrain"]


def call(folder, *arguments):
    return subprocess.run([*PROGRAM, *arguments], cwd=folder, capture_output=True, text=True)


def test_prepare_and_then_train(tmp_path):
    prepared = call(tmp_path, "prepare", "smoke", "data.cache_dir=cache")
    assert "python-stdlib: 100,000 tokens in cache/tokens/" in prepared.stdout
    assert not (tmp_path / "runs").exists()
    done = call(tmp_path, "train", "smoke", "data.cache_dir=cache", "train.accelerator=cpu")
    assert done.returncode == 0, done.stderr
    assert "The results are in runs/smoke" in done.stdout
    assert "wandb sync runs/smoke/wandb/offline-run-*" in done.stdout
    assert "warning" not in done.stderr.lower()
    assert [row["step"] for row in rows(tmp_path / "runs/smoke")] == list(range(1, 21))
    assert len(list(tmp_path.glob("cache/tokens/*/tokens.bin"))) == 1


def test_a_mistake_is_one_line_and_starts_no_work(tmp_path):
    done = call(tmp_path, "train", "smoke", "optim.lrr=1e-3")
    assert (done.returncode, done.stderr) == (
        1,
        "Error: There is no key optim.lrr. Did you mean optim.lr?\n",
    )
    assert not list(tmp_path.iterdir())


def test_a_terminated_run_saves_says_so_and_fails(tmp_path):
    command = [
        *PROGRAM,
        "train",
        "smoke",
        "train.steps=100000",
        "train.accelerator=cpu",
        "wandb.mode=disabled",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("runs/smoke/checkpoints/*.ckpt")):
            time.sleep(0.1)
        process.terminate()
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.SIGTERM
    step = rows(tmp_path / "runs/smoke")[-1]["step"]
    assert f"Saved step {step} and stopped. Repeat the command" in errors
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
def test_imports_stay_light(module, heavy):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert not heavy & set(loaded.split())
