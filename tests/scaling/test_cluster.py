"""What the config and the environment say about ranks, DeepSpeed's config, and the memory that a run will need."""

import copy
import json
import os
import re
from pathlib import Path

import pytest
import torch
from training_cases import smoke

from sparsetrain import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.deepspeed_json import deepspeed_config
from sparsetrain.config.load import load_config
from sparsetrain.training.distributed.cluster import local_ranks, requeue, slurm_job
from sparsetrain.training.dry_run import describe
from sparsetrain.training.hardware import strategy_for

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
SLURM = "SLURM_JOB_ID=123 SLURM_NNODES=2 SLURM_NODELIST=gpu[07-08]"
SRUN = f"{SLURM} ENVIRONMENT=BATCH SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1"
FIRST_NODE = "tcp://gpu07:15123"


def settings(*overrides):
    return load_config("smoke", overrides).train


def set_variables(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))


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
        (f"{SRUN} SLURM_PTY_PORT=1", [], [Ranks(init_method="")]),
        (SRUN, ["train.devices=1", "train.nodes=1"], [Ranks()]),
        (
            "NODE_RANK=1 MASTER_ADDR=::1 MASTER_PORT=5",
            ["train.nodes=2"],
            [Ranks(1, 2, 0, 1, "tcp://[::1]:5")],
        ),
    ],
)
def test_which_ranks_a_process_stands_for(monkeypatch, variables, overrides, expected):
    set_variables(monkeypatch, variables)
    assert local_ranks(settings(*overrides)) == expected


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        (TORCHRUN, ["train.devices=2"], "torchrun started 8 rank.*train.devices=2"),
        (SRUN, ["train.nodes=4"], "srun started 8 rank.*train.nodes=4"),
        ("", ["train.nodes=2"], "needs the environment variable NODE_RANK"),
        ("NODE_RANK=0", ["train.nodes=2"], "MASTER_ADDR"),
        ("NODE_RANK=2", ["train.nodes=2"], "counts from 0 to 1"),
        ("RANK=x WORLD_SIZE=2", [], "RANK must be a whole number"),
        ("", ["train.devices=3"], "train.batch_size must be a multiple of the 3 ranks"),
        ("", ["train.devices=2", "train.micro_batch_size=3"], "each rank's 4 sequences"),
        ("", ["train.devices=0"], "train.devices must be"),
        ("", ["train.strategy=zero4"], "one of auto, ddp, zero1"),
        ("", ["train.strategy=ddp", "train.offload=true"], "train.offload must be false"),
    ],
)
def test_ranks_that_cannot_be(monkeypatch, variables, overrides, message):
    set_variables(monkeypatch, variables)
    with pytest.raises(UserError, match=message):
        local_ranks(settings(*overrides))


def test_a_requeue_that_fails_says_so(monkeypatch, tmp_path):
    set_variables(
        monkeypatch, f"SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=2 PATH={tmp_path}"
    )
    with pytest.raises(UserError, match="saved, but `scontrol requeue 7_2` failed"):
        requeue(slurm_job())


def test_what_auto_means(tmp_path):
    (tmp_path / "z.json").write_text('{"zero_optimization": {"stage": 3}}')
    cases = [
        ([], 1),
        ([], 2),
        (["train.offload=true"], 1),
        ([f"train.deepspeed={tmp_path}/z.json"], 2),
    ]
    assert [strategy_for(settings(*keys), ranks) for keys, ranks in cases] == [
        "single",
        "ddp",
        "zero2",
        "zero3",
    ]


def test_the_file_is_read_once_for_a_launcher_and_its_ranks(tmp_path):
    (tmp_path / "z.json").write_text('{"zero_optimization": {"reduce_bucket_size": 5}}')
    launcher = settings("train.strategy=zero2", f"train.deepspeed={tmp_path}/z.json")
    strategy_for(launcher, 2)
    (tmp_path / "z.json").unlink()
    deepspeed_config(launcher, "bf16", 2)["zero_optimization"].clear()
    assert (
        deepspeed_config(copy.deepcopy(launcher), "bf16", 2)["zero_optimization"][
            "reduce_bucket_size"
        ]
        == 5
    )


def test_a_file_written_for_transformers(tmp_path):
    zero = {
        "stage": 3,
        "offload_param": {"device": "cpu"},
        "reduce_bucket_size": "auto",
        "overlap_comm": False,
    }
    own = {
        "zero_optimization": zero,
        "bf16": {"enabled": "auto"},
        "gradient_clipping": None,
        "train_batch_size": 8,
    }
    (tmp_path / "Z.JSON").write_text(
        json.dumps(own, indent=1), encoding="utf-8-sig", newline="\r\n"
    )
    merged = deepspeed_config(
        settings(f"train.deepspeed={tmp_path}/Z.JSON", "train.clip=0.5"), "bf16", 2
    )
    assert (
        merged["zero_optimization"].items()
        >= {"offload_param": {"device": "cpu"}, "overlap_comm": False}.items()
    )
    assert merged["zero_optimization"]["reduce_bucket_size"] > 0
    assert (merged["gradient_clipping"], merged["bf16"]) == (0.5, {"enabled": True})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "must hold an object"),
        ('{"gradient_clipping": 0.3}', "gradient_clipping is 0.3 in .*, but 1.0 by train.clip"),
        ('{"zero_optimization": {"stage": 3}}', "stage is 3 in .*, but 2 by train.strategy"),
        ('{"fp16": {"enabled": true}}', "by train.precision"),
        ('{"gradient_cliping": 0.3}', "Did you mean gradient_clipping"),
        ('{"zero_optimization": {"cpu_offload": true}}', "train.offload=true"),
        ('{"optimizer": {"type": "Lamb"}}', "remove optimizer"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "NVMe"),
        ('{"zero_optimization": {"overlap_com": true}}', "DeepSpeed refuses it.*overlap_com"),
    ],
)
def test_a_bad_deepspeed_file_starts_no_work(tmp_path, pair, content, message):
    (tmp_path / "z.json").write_text(content)
    with pytest.raises(UserError, match=message):
        pair(smoke, tmp_path / "run", "train.strategy=zero2", f"train.deepspeed={tmp_path}/z.json")
    assert not (tmp_path / "run").exists()


def test_a_dry_run_estimates_memory_for_a_cluster_elsewhere():
    def peak(*overrides):
        config = load_config(
            "1.5b",
            [
                "data.tokenizer=null",
                "train.accelerator=gpu",
                "train.devices=8",
                "train.nodes=8",
                *overrides,
            ],
        )
        return float(
            re.search(
                r"Estimated peak memory per GPU: ([\d.]+) GiB for \w+ on 64", describe(config)
            )[1]
        )

    peaks = [peak(f"train.strategy={strategy}") for strategy in ("ddp", "zero1", "zero3")]
    assert peaks == sorted(peaks, reverse=True)
    assert (
        peaks[0] - peaks[2] > 16 * 1.5e9 / 2**30 * 0.9
    )  # nearly all of weights, gradients and moments
    assert peak("train.activation_checkpointing=true") < 0.6 * peaks[0]


def test_settings_that_deepspeed_refuses_only_together(tmp_path, pair):
    (tmp_path / "z.json").write_text(
        '{"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}}'
    )
    with pytest.raises(UserError, match="DeepSpeed refuses"):
        pair(smoke, tmp_path / "run", "train.strategy=zero3", f"train.deepspeed={tmp_path}/z.json")


def test_a_dry_run_reads_a_pipe_once_and_leaves_no_rank_behind(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    reading, writing = os.pipe()
    os.write(writing, b'{"zero_optimization": {"stage": 3}}')
    os.close(writing)
    with os.fdopen(reading):
        overrides = [
            f"train.deepspeed=/dev/fd/{reading}",
            "train.accelerator=gpu",
            "train.devices=2",
        ]
        assert "zero3 on 2 rank(s)" in describe(load_config("smoke", overrides))
    assert (
        "LOCAL_RANK" not in os.environ
    )  # with it, a later Trainer would wait for ranks that nobody starts


def test_a_groups_threads_end_with_it():
    def threads():
        return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

    before = threads()
    with Ranks().process_group(torch.device("cpu")):
        assert threads() > before
    assert threads() == before
