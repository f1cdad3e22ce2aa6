"""Resuming under every strategy, on any number of ranks, and after a failure on one of them."""

import functools
import json
import re
import shutil
import signal

import pytest
import rank_cases as cases
import torch
from rank_cases import STRATEGIES, strategy_overrides, train_patched
from rank_group import RankGroup
from training_cases import (
    assert_same_weights,
    column,
    contents,
    last_checkpoint,
    rows,
    saved_optimizer_state,
    saved_weights,
)

from sparsetrain import UserError

# With so few tokens neurons die and are revived, so the controller has state to resume too.
STATEFUL = [
    "train.steps=10",
    "sparsity.revive=true",
    "sparsity.dead_after_tokens=1",
    "data.seq_len=1",
]


def without_throughput(metrics):
    return [
        {key: value for key, value in row.items() if "throughput" not in key} for row in metrics
    ]


def checkpoint_names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def copy_at_step_5(uninterrupted, folder):
    """Copy a run of ten steps as if it had been killed during its last save."""
    shutil.copytree(uninterrupted, folder)
    (folder / "checkpoints/step-00000010.ckpt").rename(
        folder / "checkpoints/.step-00000010.ckpt.ab.partial"
    )
    return folder


def assert_resumes_exactly(group, tmp_path, *overrides):
    """Check that 5 + 5 steps equal 10 bit for bit, with dropout. Return the last checkpoint."""
    sizes = {
        "hidden_size": 30,
        "intermediate_size": 177,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
    }
    (tmp_path / "config.json").write_text(
        json.dumps(sizes | {"model_type": "llama", "attention_dropout": 0.3})
    )
    overrides = [*STATEFUL, f"model.config={tmp_path}", *overrides]
    patches = [cases.make_sparse_path_win]
    uninterrupted, _ = group(train_patched, tmp_path / "uninterrupted", *overrides, patches=patches)
    resumed = copy_at_step_5(tmp_path / "uninterrupted", tmp_path / "resumed")
    resumed_metrics, _ = group(train_patched, resumed, *overrides, patches=patches)
    assert without_throughput(resumed_metrics) == without_throughput(uninterrupted)
    assert max(column(uninterrupted[:5], "sparsity/dead")) > 0
    for read in (saved_weights, saved_optimizer_state):
        torch.testing.assert_close(read(resumed), read(tmp_path / "uninterrupted"), rtol=0, atol=0)
    assert checkpoint_names(resumed) == ["step-00000005.ckpt", "step-00000010.ckpt"]
    return last_checkpoint(resumed)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_resumes_exactly(tmp_path, pair, strategy, precision):
    overrides = [
        *strategy_overrides(strategy, tmp_path),
        "train.micro_batch_size=2",
        f"train.precision={precision}",
    ]
    saved = assert_resumes_exactly(pair, tmp_path, *overrides)
    assert not torch.equal(saved["random"]["cpu"], saved["random_of_other_ranks"][0]["cpu"])


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_a_run_resumes_exactly_with_offload(tmp_path, pair, strategy):
    assert_resumes_exactly(
        pair, tmp_path, f"train.strategy={strategy}", "train.offload=true", "train.precision=bf16"
    )


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    group = RankGroup(3, tmp_path_factory)
    yield group
    group.close()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_resumes_exactly_on_three_ranks(tmp_path, trio, strategy):
    assert_resumes_exactly(
        trio, tmp_path, *strategy_overrides(strategy, tmp_path), "train.batch_size=6"
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("2 zero3", "1 auto"),
        ("2 zero2", "3 zero3"),
        ("3 zero3", "2 zero1"),
        ("1 auto", "2 zero3"),
        ("3 ddp", "2 zero2"),
        ("2 zero1", "3 ddp"),
    ],
)
def test_a_run_resumes_under_another_strategy_and_number_of_ranks(
    tmp_path, pair, trio, before, after
):
    def train(folder, setup):
        size, strategy = setup.split()
        overrides = ["train.steps=10", "train.batch_size=6", "optim.eps=1e-5"]
        overrides.append(f"train.strategy={strategy}")
        if size == "1":
            return train_patched(folder, *overrides)[0]
        group = pair if size == "2" else trio
        return group(train_patched, folder, *overrides)[0]

    uninterrupted = train(tmp_path / "uninterrupted", before)
    resumed_metrics = train(copy_at_step_5(tmp_path / "uninterrupted", tmp_path / "resumed"), after)
    for name in ("step", "tokens", "train/loss", "train/grad_norm", "sparsity/coefficient"):
        expected = column(uninterrupted, name)
        assert column(resumed_metrics, name) == pytest.approx(expected, rel=2e-4), name
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted", atol=2e-5)


@pytest.mark.parametrize(("before", "after"), [("zero3", "ddp"), ("ddp", "zero2")])
def test_shampoo_resumes_on_two_ranks_after_three(tmp_path, pair, trio, before, after):
    overrides = [
        "train.steps=10",
        "train.batch_size=6",
        "optim.eps=1e-5",
        "model.layers=1",
        "sparsity.path=dense",
        "optim.name=shampoo",
        "optim.block_size=64",
        "optim.damping=1e-3",
    ]
    trio(train_patched, tmp_path / "uninterrupted", *overrides, f"train.strategy={before}")
    resumed = copy_at_step_5(tmp_path / "uninterrupted", tmp_path / "resumed")
    pair(train_patched, resumed, *overrides, f"train.strategy={after}")
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted", atol=2e-5)


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_a_signal_to_one_rank_stops_all_after_a_whole_step(tmp_path, pair, strategy):
    overrides = [
        *strategy_overrides(strategy, tmp_path),
        "train.micro_batch_size=2",
        "run.log_every=100",
        "run.save_every=100",
    ]
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        pair(train_patched, tmp_path / "resumed", *overrides, patches=[cases.sigterm_to_last_rank])
    assert last_checkpoint(tmp_path / "resumed")["global_step"] == 3
    assert rows(tmp_path / "resumed")[-1]["step"] == 3
    for name in ("resumed", "uninterrupted"):
        pair(train_patched, tmp_path / name, *overrides)
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_a_slow_rank_does_not_take_a_new_runs_files_for_foreign_ones(tmp_path, pair):
    patches = [cases.check_the_folder_slowly_on_other_ranks]
    metrics, _ = pair(train_patched, tmp_path / "run", "train.steps=1", patches=patches)
    assert column(metrics, "step") == [1]


@pytest.fixture(scope="module")
def sharded_template(tmp_path_factory, pair):
    folder = tmp_path_factory.mktemp("sharded")
    pair(train_patched, folder, "train.strategy=zero2")
    return folder


@pytest.fixture
def sharded_run(sharded_template, tmp_path):
    return shutil.copytree(sharded_template, tmp_path / "run")


@pytest.mark.parametrize(
    ("strategy", "patch", "message"),
    [
        ("zero2", functools.partial(cases.disk_full_on, 1), "disk full"),
        ("zero3", functools.partial(cases.disk_full_on, 0), "disk full"),
        ("ddp", functools.partial(cases.disk_full_on, 0), "disk full"),
        ("zero2", cases.nan_loss_on_last_rank, "loss .*NaN.* step 8"),
    ],
)
def test_a_failure_on_one_rank_stops_all_and_keeps_the_checkpoints(
    sharded_run, pair, strategy, patch, message
):
    before = contents(sharded_run / "checkpoints")
    overrides = [f"train.strategy={strategy}", "train.steps=10"]
    with pytest.raises(UserError, match=message):
        pair(train_patched, sharded_run, *overrides, patches=[patch])
    assert contents(sharded_run / "checkpoints") == before
    assert column(pair(train_patched, sharded_run, *overrides)[0], "step") == list(range(1, 11))
    assert checkpoint_names(sharded_run) == ["step-00000006.ckpt", "step-00000010.ckpt"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [("delete", "lacks rank-00001"), ("truncate", "damaged"), ("mix", "do not fit")],
)
def test_a_run_goes_back_past_a_damaged_shard(sharded_run, caplog, damage, message):
    shard = sharded_run / "checkpoints/step-00000006.ckpt/rank-00001.pt"
    other = (sharded_run / "checkpoints/step-00000005.ckpt/rank-00001.pt").read_bytes()
    if damage == "delete":
        shard.unlink()
    elif damage == "truncate":
        shard.write_bytes(other[:1000])
    else:
        shard.write_bytes(other)
    train_patched(sharded_run, "train.steps=7")
    assert re.search(f"step-00000006.ckpt .*{message}.* step 5", caplog.text)
    assert checkpoint_names(sharded_run) == [
        "step-00000005.ckpt",
        "step-00000006.ckpt.damaged",
        "step-00000007.ckpt",
    ]


def test_a_changed_config_is_reported(sharded_run, pair, caplog):
    with pytest.raises(UserError, match=r"train\.batch_size\D+8\D+4"):
        pair(train_patched, sharded_run, "train.strategy=zero2", "train.batch_size=4")
    train_patched(sharded_run, "train.steps=7")
    assert re.search(r"train\.strategy.*zero2.*auto", caplog.text)


def test_a_changed_deepspeed_file_is_reported(tmp_path, pair, caplog):
    pair(
        train_patched,
        tmp_path / "run",
        "train.steps=1",
        *strategy_overrides("zero1", tmp_path, reduce_bucket_size=12345),
    )
    train_patched(tmp_path / "run", "train.steps=2")
    assert re.search("DeepSpeed.*'reduce_bucket_size': 12345", caplog.text)
