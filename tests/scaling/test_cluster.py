"""The ranks and the strategy that follow from the config and the environment."""

import os
from pathlib import Path

import pytest
import torch

from sparsetrain import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.load import load_config
from sparsetrain.training.distributed.cluster import (
    local_ranks,
    requeue_slurm_job,
    slurm_job_id,
    warn_of_gpu_binding,
)
from sparsetrain.training.hardware import choose_hardware, choose_strategy

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
SLURM = "SLURM_JOB_ID=123 SLURM_NNODES=2 SLURM_NODELIST=gpu[07-08]"
SRUN = f"{SLURM} ENVIRONMENT=BATCH SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1"
FIRST_NODE = "tcp://gpu07:15123"


def train_settings(*overrides):
    return load_config("smoke", overrides).train


def set_variables(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("=", 1))


@pytest.mark.parametrize(
    ("variables", "overrides", "expected"),
    [
        ("", [], [Ranks(init_method="")]),
        ("", ["train.devices=2"], [Ranks(0, 2, 0, 2, ""), Ranks(1, 2, 1, 2, "")]),
        (TORCHRUN, [], [Ranks(5, 8, 1, 4)]),
        (f"{TORCHRUN} {SRUN}", ["train.devices=4", "train.nodes=2"], [Ranks(5, 8, 1, 4)]),
        (SRUN, [], [Ranks(5, 8, 1, 4, FIRST_NODE)]),
        (
            f"{SLURM} SLURM_NTASKS=2 SLURM_PROCID=1",
            ["train.devices=2"],
            [Ranks(2, 4, 0, 2, FIRST_NODE), Ranks(3, 4, 1, 2, FIRST_NODE)],
        ),
        (f"{SLURM} ENVIRONMENT=BATCH SLURM_NTASKS=8 SLURM_PROCID=0", [], [Ranks(init_method="")]),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1", [], [Ranks(init_method="")]),
        (f"{SRUN} SLURM_JOB_NAME=interactive", [], [Ranks(5, 8, 1, 4, FIRST_NODE)]),
        (f"{SRUN} SLURM_STEP_ID=4294967290", [], [Ranks(init_method="")]),
        (SRUN, ["train.devices=1", "train.nodes=1"], [Ranks()]),
        (
            "NODE_RANK=1 MASTER_ADDR=::1 MASTER_PORT=5",
            ["train.nodes=2"],
            [Ranks(1, 2, 0, 1, "tcp://[::1]:5")],
        ),
    ],
)
def test_a_process_finds_its_ranks_from_the_environment(
    monkeypatch, variables, overrides, expected
):
    set_variables(monkeypatch, variables)
    assert local_ranks(train_settings(*overrides)) == expected


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        (TORCHRUN, ["train.devices=2"], "torchrun .*8 rank.*train.devices=2"),
        (SRUN, ["train.nodes=4"], "srun .*8 rank.*train.nodes=4"),
        ("", ["train.nodes=2"], "variable NODE_RANK"),
        ("NODE_RANK=0", ["train.nodes=2"], "variable MASTER_ADDR"),
        ("NODE_RANK=2", ["train.nodes=2"], "NODE_RANK is 2.*0 to 1"),
        ("RANK=x WORLD_SIZE=2", [], "RANK .*'x'"),
        ("", ["train.devices=3"], "train.batch_size .*3 ranks"),
        (
            "",
            ["train.devices=2", "train.micro_batch_size=3"],
            "train.micro_batch_size .*4 sequences",
        ),
        ("", ["train.devices=0"], "train.devices must be"),
        ("", ["train.strategy=zero4"], "train.strategy .*auto, ddp, zero1"),
        ("", ["train.strategy=ddp", "train.offload=true"], "train.offload must be false"),
    ],
)
def test_impossible_ranks_are_refused(monkeypatch, variables, overrides, message):
    set_variables(monkeypatch, variables)
    with pytest.raises(UserError, match=message):
        local_ranks(train_settings(*overrides))


def test_a_shell_is_told_from_its_tasks_by_its_terminal(monkeypatch):
    set_variables(monkeypatch, f"{SRUN} SLURM_JOB_NAME=bash SLURM_PTY_PORT=1")
    controller, terminal = os.openpty()
    monkeypatch.setattr(os, "ctermid", lambda: os.ttyname(terminal))
    assert local_ranks(train_settings())[0].size == 1
    os.close(controller)
    os.close(terminal)
    assert local_ranks(train_settings())[0].size == 8


@pytest.mark.parametrize(
    ("variable", "binds"),
    [
        ("SLURM_TRES_PER_TASK=cpu=8", False),
        ("SLURM_TRES_PER_TASK=cpu=8,gres/gpu=1", True),
        ("SLURM_GPUS_PER_TASK=1", True),
    ],
)
def test_ranks_never_share_a_gpu_and_binding_is_advised_against(
    monkeypatch, caplog, variable, binds
):
    set_variables(monkeypatch, f"{SRUN} SLURM_PROCID=0 {variable}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    settings = train_settings("train.precision=bf16")
    (ranks,) = local_ranks(settings)
    if binds:
        assert choose_hardware(settings, ranks).device.index == 0
    else:
        with pytest.raises(UserError, match="--gpus-per-node=4"):
            choose_hardware(settings, ranks)
    warn_of_gpu_binding(ranks)
    assert ("--gpus-per-task" in caplog.text) == binds


def test_a_failed_requeue_names_its_command(monkeypatch, tmp_path):
    set_variables(
        monkeypatch, f"SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=2 PATH={tmp_path}"
    )
    with pytest.raises(UserError, match=r"saved.*`scontrol requeue 7_2`"):
        requeue_slurm_job(slurm_job_id())


def test_the_auto_strategy_follows_the_ranks_and_the_deepspeed_keys(tmp_path):
    (tmp_path / "z.json").write_text('{"zero_optimization": {"stage": 3}}')
    cases = [
        ([], 1),
        ([], 2),
        (["train.offload=true"], 1),
        ([f"train.deepspeed={tmp_path}/z.json"], 2),
    ]
    chosen = [choose_strategy(train_settings(*keys), world_size) for keys, world_size in cases]
    assert chosen == ["single", "ddp", "zero2", "zero3"]


def test_a_process_groups_threads_end_with_it():
    def gloo_threads():
        return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

    before = gloo_threads()
    with Ranks().process_group(torch.device("cpu")):
        assert gloo_threads() > before
    assert gloo_threads() == before
