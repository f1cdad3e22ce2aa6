"""Ranks as users start them: by the command itself, on two nodes, by torchrun and by SLURM."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from training_cases import column, last_checkpoint, rows, smoke

COMMON = [
    "run.dir=run",
    "train.accelerator=cpu",
    "wandb.mode=disabled",
    "data.seq_len=16",
    "optim.schedule=wsd",
]
# Without a decay, the schedule does not depend on train.steps.
CONSTANT_LR = ["optim.decay_fraction=0"]
ENDLESS = ["train.steps=1000000", "run.save_every=1000000"]
# This program is `sparsetrain`, but kills its own process group while rank 1 saves step 6.
KILLED_IN_A_SAVE = """
import os, signal, torch
from sparsetrain.cli.main import main

def save(checkpoint, stream, save=torch.save, **options):
    is_step_6 = isinstance(checkpoint, dict) and checkpoint["global_step"] == 6
    if is_step_6 and os.environ["RANK"] == "1":
        stream.write(b"half")
        os.killpg(0, signal.SIGKILL)
    save(checkpoint, stream, **options)

torch.save = save
if __name__ == "__main__":
    main()
"""
# This one signals its own process group while the first step waits for a compiler's worker.
SIGNALLED_WHILE_COMPILING = """
import os, signal, time
from torch._inductor.async_compile import AsyncCompile
from sparsetrain.cli.main import main
from sparsetrain.training.module import LanguageModel

def training_step(self, batch, batch_idx, step=LanguageModel.training_step):
    if batch_idx == 0:
        kernel = AsyncCompile.process_pool().submit(time.sleep, 0.5)
        os.killpg(0, signal.SIGTERM)
        kernel.result(timeout=120)
    return step(self, batch, batch_idx)

LanguageModel.training_step = training_step
main()
"""


@pytest.fixture
def start(tmp_path):
    """A function that starts `sparsetrain train` in a session of its own."""
    started = []

    def start(*overrides, program=("-m", "sparsetrain"), **variables):
        process = subprocess.Popen(
            [sys.executable, *program, "train", "smoke", *COMMON, *CONSTANT_LR, *overrides],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def reference_losses(tmp_path_factory):
    """The first eight losses of the same run in one process."""
    metrics = smoke(tmp_path_factory.mktemp("single"), *COMMON[1:], *CONSTANT_LR, "train.steps=8")
    return column(metrics, "train/loss")


def wait_for_exit(process, exit_code=0):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == exit_code, stderr
    return stdout, stderr


def wait_for_steps(folder, process, count=3):
    file = folder / "metrics.jsonl"
    deadline = time.monotonic() + 300
    while not (file.exists() and file.read_text().count("\n") >= count):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_matches_reference(folder, reference_losses):
    actual = column(rows(folder), "train/loss")[:8]
    assert actual == pytest.approx(reference_losses[: len(actual)], rel=2e-4)
    saved_step = last_checkpoint(folder)["global_step"]
    assert column(rows(folder), "step") == list(range(1, saved_step + 1))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_ctrl_c_saves_on_ranks_that_the_command_started(tmp_path, start, reference_losses):
    process = start("train.devices=2", "train.strategy=zero3", *ENDLESS)
    wait_for_steps(tmp_path / "run", process)
    # A terminal sends Ctrl-C to the whole process group.
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = wait_for_exit(process, 128 + signal.SIGINT)
    assert stderr.count("zero3 on 2 rank(s)") == stderr.count("Saved step") == 1
    assert "Traceback" not in stderr
    assert "warning" not in stderr.lower()
    assert_matches_reference(tmp_path / "run", reference_losses)


def test_torchrun_resumes_a_run_that_was_killed_during_a_save(tmp_path, start, reference_losses):
    (tmp_path / "killed.py").write_text(KILLED_IN_A_SAVE)
    overrides = ["train.strategy=zero2", "train.steps=8", "run.save_every=3"]
    wait_for_exit(start("train.devices=2", *overrides, program=["killed.py"]), -signal.SIGKILL)
    assert last_checkpoint(tmp_path / "run")["global_step"] == 3
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    stdout, stderr = wait_for_exit(
        start(*overrides, program=[*torchrun, f"--master-port={free_port()}", "-m", "sparsetrain"])
    )
    assert stderr.count("Continuing from step 3") == stdout.count("Trained for 8 steps") == 1
    saved = sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())
    assert saved == ["step-00000006.ckpt", "step-00000008.ckpt"]
    assert_matches_reference(tmp_path / "run", reference_losses)


def test_two_nodes_of_two_ranks(tmp_path, start, reference_losses):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    overrides = ["train.nodes=2", "train.devices=2", "train.strategy=zero1", "train.steps=8"]
    first, second = [start(*overrides, NODE_RANK=node, **rendezvous) for node in "01"]
    assert "Trained for 8 steps" in wait_for_exit(first)[0]
    assert wait_for_exit(second) == ("", "")
    assert len(list(tmp_path.glob("run/checkpoints/step-00000008.ckpt/rank-*.pt"))) == 4
    assert_matches_reference(tmp_path / "run", reference_losses)


def test_slurms_signal_saves_and_requeues(tmp_path, start, reference_losses):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" $(ls run/checkpoints) >> asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    job = {
        "SLURM_JOB_ID": "77",
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "1",
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    tasks = [start(*ENDLESS, SLURM_PROCID=task, SLURM_LOCALID=task, **job) for task in "01"]
    wait_for_steps(tmp_path / "run", tasks[0])
    for task in tasks:
        task.send_signal(signal.SIGUSR1)
    first, second = (wait_for_exit(task, 128 + signal.SIGUSR1)[1] for task in tasks)
    assert "ddp on 2 rank(s)" in first
    assert second == ""
    # The fake scontrol lists the checkpoints that existed when it was called.
    last_step = rows(tmp_path / "run")[-1]["step"]
    assert (tmp_path / "asked").read_text() == f"requeue 77 step-{last_step:08d}.ckpt\n"
    assert_matches_reference(tmp_path / "run", reference_losses)


def test_slurms_signal_during_startup_is_handled_later(tmp_path, start):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    process = start(*ENDLESS, SLURM_JOB_ID="77", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert process.stderr.readline().startswith(("Text:", "Train", "Tokenizing"))
    process.send_signal(signal.SIGUSR1)
    wait_for_exit(process, 128 + signal.SIGUSR1)
    assert (tmp_path / "asked").read_text() == "requeue 77\n"


def test_sigterm_to_every_process_of_the_job_saves(tmp_path, start):
    process = start(*ENDLESS, "wandb.mode=offline")
    wait_for_steps(tmp_path / "run", process)
    job = psutil.Process(process.pid)
    # W&B's service is among these processes, and its own child may end before it is signalled.
    for member in [*job.children(recursive=True), job]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.terminate()
    assert "Traceback" not in wait_for_exit(process, 128 + signal.SIGTERM)[1]
    assert last_checkpoint(tmp_path / "run")["global_step"] == rows(tmp_path / "run")[-1]["step"]


def test_sigterm_to_the_job_spares_the_compiler_that_the_step_waits_for(tmp_path, start):
    pytest.importorskip("triton")  # Without it, Inductor starts no workers.
    process = start(
        *ENDLESS,
        "train.compile=true",
        program=("-c", SIGNALLED_WHILE_COMPILING),
        TORCHDYNAMO_DISABLE="1",
        TORCHINDUCTOR_COMPILE_THREADS="2",
    )
    # The workers share the pipes, so this also shows that they exit.
    wait_for_exit(process, 128 + signal.SIGTERM)
    assert last_checkpoint(tmp_path / "run")["global_step"] == rows(tmp_path / "run")[-1]["step"]


def test_when_one_rank_dies_the_others_are_stopped(tmp_path, start):
    process = start("train.devices=2", *ENDLESS)
    wait_for_steps(tmp_path / "run", process)
    ranks = [
        child
        for child in psutil.Process(process.pid).children()
        if "spawn_main" in " ".join(child.cmdline())
    ]
    ranks[1].kill()
    assert re.search("Error: Rank 1 .*signal 9", wait_for_exit(process, 1)[1])
    assert not any(rank.is_running() for rank in ranks)


def test_a_user_error_is_printed_once(tmp_path, start):
    _, stderr = wait_for_exit(start("train.devices=2", "data.path=missing.txt"), 1)
    assert re.fullmatch(r"Error: .*missing\.txt.*\n", stderr)
    assert not (tmp_path / "run").exists()
