"""Ranks as users start them: by the command itself, on two nodes, by torchrun and by SLURM."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from training_cases import column, last_checkpoint, rows, smoke

RUN = [
    "run.dir=run",
    "train.accelerator=cpu",
    "wandb.mode=disabled",
    "data.seq_len=16",
    "optim.schedule=wsd",
]
LEVEL = ["optim.decay_fraction=0"]  # the schedule then does not depend on train.steps
ENDLESS = ["train.steps=1000000", "run.save_every=1000000"]
KILLED_IN_A_SAVE = """
import os, signal, torch
from sparsetrain.cli.main import main

def save(checkpoint, stream, save=torch.save, **options):
    if isinstance(checkpoint, dict) and checkpoint["global_step"] == 6 and os.environ["RANK"] == "1":
        stream.write(b"half")
        os.killpg(0, signal.SIGKILL)
    save(checkpoint, stream, **options)

torch.save = save
if __name__ == "__main__":
    main()
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*overrides, program=("-m", "sparsetrain"), **variables):
        process = subprocess.Popen(
            [sys.executable, *program, "train", "smoke", *RUN, *LEVEL, *overrides],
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
def losses(tmp_path_factory):
    return column(
        smoke(tmp_path_factory.mktemp("alone"), *RUN[1:], *LEVEL, "train.steps=8"), "train/loss"
    )


def finish(process, status=0):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return out, errors


def wait_for_steps(folder, process, count=3):
    file, deadline = folder / "metrics.jsonl", time.monotonic() + 300
    while not (file.exists() and file.read_text().count("\n") >= count):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_curve(folder, losses):
    found = column(rows(folder), "train/loss")[:8]
    assert found == pytest.approx(losses[: len(found)], rel=2e-4)
    assert column(rows(folder), "step") == list(
        range(1, last_checkpoint(folder)["global_step"] + 1)
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_ctrl_c_saves_on_ranks_that_the_command_started(tmp_path, start, losses):
    process = start("train.devices=2", "train.strategy=zero3", *ENDLESS)
    wait_for_steps(tmp_path / "run", process)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    _, errors = finish(process, 128 + signal.SIGINT)
    assert (
        errors.count("zero3 on 2 rank(s)") == errors.count("and stopped. Repeat the command") == 1
    )
    assert "Traceback" not in errors
    assert "warning" not in errors.lower()
    assert_curve(tmp_path / "run", losses)


def test_after_a_kill_during_a_save_torchrun_continues(tmp_path, start, losses):
    (tmp_path / "killed.py").write_text(KILLED_IN_A_SAVE)
    usual = ["train.strategy=zero2", "train.steps=8", "run.save_every=3"]
    finish(start("train.devices=2", *usual, program=["killed.py"]), -signal.SIGKILL)
    assert last_checkpoint(tmp_path / "run")["global_step"] == 3
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    out, errors = finish(
        start(*usual, program=[*torchrun, f"--master-port={free_port()}", "-m", "sparsetrain"])
    )
    assert errors.count("Continuing from step 3") == out.count("Trained for 8 steps") == 1
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == [  # noqa: PTH208
        "step-00000006.ckpt",
        "step-00000008.ckpt",
    ]
    assert_curve(tmp_path / "run", losses)


def test_two_nodes_of_two_ranks(tmp_path, start, losses):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    usual = ["train.nodes=2", "train.devices=2", "train.strategy=zero1", "train.steps=8"]
    first, second = [start(*usual, NODE_RANK=node, **meeting) for node in "01"]
    assert "Trained for 8 steps" in finish(first)[0]
    assert finish(second) == ("", "")
    assert len(list(tmp_path.glob("run/checkpoints/step-00000008.ckpt/rank-*.pt"))) == 4
    assert_curve(tmp_path / "run", losses)


def test_slurms_signal_saves_and_requeues(tmp_path, start, losses):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" $(ls run/checkpoints) >> asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    job = {
        "SLURM_JOB_ID": "77",
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "1",
        "SLURM_NODELIST": "127.0.0.1",
    }
    job |= {"MASTER_PORT": free_port(), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    tasks = [start(*ENDLESS, SLURM_PROCID=task, SLURM_LOCALID=task, **job) for task in "01"]
    wait_for_steps(tmp_path / "run", tasks[0])
    for task in tasks:
        task.send_signal(signal.SIGUSR1)
    first, second = (finish(task, 128 + signal.SIGUSR1)[1] for task in tasks)
    assert "ddp on 2 rank(s)" in first
    assert second == ""
    assert (
        tmp_path / "asked"
    ).read_text() == f"requeue 77 step-{rows(tmp_path / 'run')[-1]['step']:08d}.ckpt\n"
    assert_curve(tmp_path / "run", losses)


def test_slurms_signal_during_the_start_is_kept(tmp_path, start):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    process = start(*ENDLESS, SLURM_JOB_ID="77", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert process.stderr.readline().startswith(("Text:", "Train", "Tokenizing"))
    process.send_signal(signal.SIGUSR1)
    finish(process, 128 + signal.SIGUSR1)
    assert (tmp_path / "asked").read_text() == "requeue 77\n"


def test_sigterm_to_every_process_of_the_job_saves(tmp_path, start):
    process = start(*ENDLESS, "wandb.mode=offline")
    wait_for_steps(tmp_path / "run", process)
    job = psutil.Process(process.pid)
    for each in [*job.children(recursive=True), job]:  # W&B's service is among them
        with contextlib.suppress(psutil.NoSuchProcess):  # its own helper may end with it
            each.terminate()
    assert "Traceback" not in finish(process, 128 + signal.SIGTERM)[1]
    assert last_checkpoint(tmp_path / "run")["global_step"] == rows(tmp_path / "run")[-1]["step"]


def test_when_a_rank_dies_none_is_left(tmp_path, start):
    process = start("train.devices=2", *ENDLESS)
    wait_for_steps(tmp_path / "run", process)
    ranks = [
        child
        for child in psutil.Process(process.pid).children()
        if "spawn_main" in " ".join(child.cmdline())
    ]
    ranks[1].kill()
    assert "Error: Rank 1 was killed by signal 9" in finish(process, 1)[1]
    assert not any(rank.is_running() for rank in ranks)


def test_a_mistake_is_told_once(tmp_path, start):
    _, errors = finish(start("train.devices=2", "data.path=missing.txt"), 1)
    assert errors == "Error: No text found: missing.txt does not exist.\n"
    assert not (tmp_path / "run").exists()
