"""Continuing under every strategy, on any number of ranks, and after what can go wrong on one of them."""

import functools
import json
import shutil
import signal

import pytest
import rank_cases as cases
import torch
from rank_cases import STRATEGIES, twisted, under
from rank_group import RankGroup
from training_cases import column, contents, last_checkpoint, moments, rows, weights

from sparsetrain import UserError

STATEFUL = [
    "train.steps=10",
    "sparsity.revive=true",
    "sparsity.dead_after_tokens=1",
    "data.seq_len=1",
]


def without_clocks(table):
    return [{key: value for key, value in row.items() if "throughput" not in key} for row in table]


def cut_at_5(whole, folder):
    shutil.copytree(whole, folder)
    (folder / "checkpoints/step-00000010.ckpt").rename(
        folder / "checkpoints/.step-00000010.ckpt.ab.partial"
    )
    return folder


def assert_five_plus_five_is_ten(group, tmp_path, *overrides):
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
    whole, _ = group(twisted, tmp_path / "whole", *overrides, twists=[cases.sparse_wins])
    cut = cut_at_5(tmp_path / "whole", tmp_path / "cut")
    continued, _ = group(twisted, cut, *overrides, twists=[cases.sparse_wins])
    assert without_clocks(continued) == without_clocks(whole)
    assert max(column(whole[:5], "sparsity/dead")) > 0
    for part in (weights, moments):
        torch.testing.assert_close(part(cut), part(tmp_path / "whole"), rtol=0, atol=0)
    assert sorted(path.name for path in (cut / "checkpoints").iterdir()) == [
        "step-00000005.ckpt",
        "step-00000010.ckpt",
    ]
    return last_checkpoint(cut)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_five_plus_five_is_ten(tmp_path, pair, strategy, precision):
    overrides = [
        *under(strategy, tmp_path),
        "train.micro_batch_size=2",
        f"train.precision={precision}",
    ]
    saved = assert_five_plus_five_is_ten(pair, tmp_path, *overrides)
    assert not torch.equal(saved["random"]["cpu"], saved["random_of_other_ranks"][0]["cpu"])


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_five_plus_five_is_ten_with_offload(tmp_path, pair, strategy):
    assert_five_plus_five_is_ten(
        pair, tmp_path, f"train.strategy={strategy}", "train.offload=true", "train.precision=bf16"
    )


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    group = RankGroup(3, tmp_path_factory)
    yield group
    group.close()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_five_plus_five_is_ten_on_three_ranks(tmp_path, trio, strategy):
    assert_five_plus_five_is_ten(trio, tmp_path, *under(strategy, tmp_path), "train.batch_size=6")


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
def test_another_strategy_and_number_of_ranks(tmp_path, pair, trio, before, after):
    def run(folder, where):
        size, strategy = where.split()
        start = {
            "1": twisted,
            "2": functools.partial(pair, twisted),
            "3": functools.partial(trio, twisted),
        }[size]
        return start(
            folder,
            "train.steps=10",
            "train.batch_size=6",
            "optim.eps=1e-5",
            f"train.strategy={strategy}",
        )[0]

    whole = run(tmp_path / "whole", before)
    continued = run(cut_at_5(tmp_path / "whole", tmp_path / "cut"), after)
    for name in ("step", "tokens", "train/loss", "train/grad_norm", "sparsity/coefficient"):
        assert column(continued, name) == pytest.approx(column(whole, name), rel=2e-4), name
    torch.testing.assert_close(
        weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=2e-5
    )


@pytest.mark.parametrize(("before", "after"), [("zero3", "ddp"), ("ddp", "zero2")])
def test_shampoo_goes_from_three_ranks_to_two(tmp_path, pair, trio, before, after):
    overrides = [
        "train.steps=10",
        "train.batch_size=6",
        "optim.eps=1e-5",
        "model.layers=1",
        "sparsity.path=dense",
    ]
    overrides += ["optim.name=shampoo", "optim.block_size=64", "optim.damping=1e-3"]
    trio(twisted, tmp_path / "whole", *overrides, f"train.strategy={before}")
    pair(
        twisted,
        cut_at_5(tmp_path / "whole", tmp_path / "cut"),
        *overrides,
        f"train.strategy={after}",
    )
    torch.testing.assert_close(
        weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=2e-5
    )


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_a_signal_to_one_rank_stops_all_after_a_whole_step(tmp_path, pair, strategy):
    overrides = [
        *under(strategy, tmp_path),
        "train.micro_batch_size=2",
        "run.log_every=100",
        "run.save_every=100",
    ]
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        pair(twisted, tmp_path / "cut", *overrides, twists=[cases.sigterm_to_last_rank])
    assert (
        last_checkpoint(tmp_path / "cut")["global_step"] == rows(tmp_path / "cut")[-1]["step"] == 3
    )
    for name in ("cut", "whole"):
        pair(twisted, tmp_path / name, *overrides)
    torch.testing.assert_close(
        weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory, pair):
    folder = tmp_path_factory.mktemp("sharded")
    pair(twisted, folder, "train.strategy=zero2")
    return folder


@pytest.fixture
def sharded(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    ("strategy", "twist", "message"),
    [
        ("zero2", functools.partial(cases.disk_full_on, 1), "disk full"),
        ("zero3", functools.partial(cases.disk_full_on, 0), "disk full"),
        ("ddp", functools.partial(cases.disk_full_on, 0), "disk full"),
        ("zero2", cases.nan_on_last_rank, "loss turned NaN or infinite at step 8"),
    ],
)
def test_one_ranks_trouble_stops_all_and_the_checkpoints_stay(
    sharded, pair, strategy, twist, message
):
    before, overrides = (
        contents(sharded / "checkpoints"),
        [f"train.strategy={strategy}", "train.steps=10"],
    )
    with pytest.raises(UserError, match=message):
        pair(twisted, sharded, *overrides, twists=[twist])
    assert contents(sharded / "checkpoints") == before
    assert column(pair(twisted, sharded, *overrides)[0], "step") == list(range(1, 11))
    assert sorted(path.name for path in (sharded / "checkpoints").iterdir()) == [
        "step-00000006.ckpt",
        "step-00000010.ckpt",
    ]


@pytest.mark.parametrize(
    ("harm", "message"), [("delete", "lacks rank-00001"), ("cut", "damaged"), ("mix", "do not fit")]
)
def test_a_harmed_shard_is_refused(sharded, harm, message):
    shard = sharded / "checkpoints/step-00000006.ckpt/rank-00001.pt"
    other = (sharded / "checkpoints/step-00000005.ckpt/rank-00001.pt").read_bytes()
    shard.unlink() if harm == "delete" else shard.write_bytes(
        other[: 1000 if harm == "cut" else None]
    )
    with pytest.raises(UserError, match=f"{message}.*Delete it to go back"):
        twisted(sharded, "train.steps=7")


def test_a_changed_config_is_named(sharded, pair, caplog):
    with pytest.raises(UserError, match=r"train\.batch_size was 8, now 4"):
        pair(twisted, sharded, "train.strategy=zero2", "train.batch_size=4")
    twisted(sharded, "train.steps=7")
    assert "train.strategy was 'zero2', now 'auto'" in caplog.text


def test_a_changed_deepspeed_file_is_named(tmp_path, pair, caplog):
    pair(
        twisted,
        tmp_path / "run",
        "train.steps=1",
        *under("zero1", tmp_path, reduce_bucket_size=12345),
    )
    twisted(tmp_path / "run", "train.steps=2")
    assert "DeepSpeed's JSON held {'zero_optimization': {'reduce_bucket_size': 12345" in caplog.text
