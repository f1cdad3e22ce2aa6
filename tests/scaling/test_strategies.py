"""Every strategy, on two CPU ranks, computes what one process does."""

import functools
import json

import pytest
import rank_cases as cases
import torch
from rank_cases import STRATEGIES, twisted, under
from training_cases import column, moments, weights

from sparsetrain import UserError

USUAL = [
    "sparsity.coefficient=0.01",
    "sparsity.warmup_steps=4",
    "train.validate_every=3",
    "train.validation_sequences=7",
]
COMPARED = [
    "train/loss",
    "train/l1",
    "train/l1_loss",
    "train/grad_norm",
    "train/lr",
    "val/loss",
    "tokens",
]
COUNTED = ["sparsity/nonzeros", "nonzeros/layer_01", "sparsity/coefficient"]
UNCLIPPED = ("train.clip=0", "optim.lr=0.1")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def run(*overrides, twists=()):
        folder = tmp_path_factory.mktemp("alone")
        return twisted(folder, *USUAL, "sparsity.path=dense", *overrides, twists=twists)[0], folder

    return run


def assert_same(table, folder, reference, weights_within):
    expected, its_folder = reference
    assert column(table, "step") == column(expected, "step")
    for name in COMPARED + COUNTED:
        assert column(table, name) == pytest.approx(column(expected, name), rel=2e-4), name
    torch.testing.assert_close(weights(folder), weights(its_folder), rtol=0, atol=weights_within)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("micro_batch", [4, 1])
def test_unclipped_sgd(tmp_path, pair, alone, strategy, micro_batch):
    overrides = [
        *USUAL,
        *UNCLIPPED,
        *under(strategy, tmp_path),
        f"train.micro_batch_size={micro_batch}",
    ]
    table, _ = pair(twisted, tmp_path, *overrides, "sparsity.path=sparse", twists=[cases.plain_sgd])
    assert_same(table, tmp_path, alone(*UNCLIPPED, twists=(cases.plain_sgd,)), 1e-5)
    assert set(column(table, "sparsity/sparse_layers")) == {2}


def test_held_weights_sum_their_gradients_over_the_ranks(tmp_path, pair, alone):
    narrow = (*UNCLIPPED, "train.precision=bf16")
    overrides = [
        *USUAL,
        *narrow,
        *under("ddp", tmp_path),
        "train.micro_batch_size=1",
        "sparsity.path=dense",
    ]
    table, _ = pair(twisted, tmp_path, *overrides, twists=[cases.plain_sgd])
    expected, folder = alone(*narrow, twists=(cases.plain_sgd,))
    assert column(table, "train/grad_norm") == pytest.approx(
        column(expected, "train/grad_norm"), rel=0.02
    )
    torch.testing.assert_close(weights(tmp_path), weights(folder), rtol=0, atol=1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clipped_adamw_with_a_steered_penalty_and_a_switch(tmp_path, pair, alone, strategy):
    steered = (
        "train.clip=0.1",
        "sparsity.coefficient=null",
        "sparsity.warmup_steps=0",
        "optim.eps=1e-5",
    )
    overrides = [*USUAL, *steered, *under(strategy, tmp_path, stage3_prefetch_bucket_size=2000)]
    table, _ = pair(
        twisted, tmp_path, *overrides, "train.micro_batch_size=2", twists=[cases.sparse_wins]
    )
    assert_same(table, tmp_path, alone(*steered), 2e-5)
    assert column(table, "sparsity/sparse_layers") == [0, 0, 2, 2, 2, 2]
    assert min(column(table, "train/grad_norm")) > 0.1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_update_is_clipped_and_the_logged_norm_is_not(tmp_path, pair, alone, strategy):
    one_step = ("train.steps=1", "optim.warmup_steps=1", "train.clip=0.01")
    overrides = [
        *USUAL,
        *one_step,
        *under(strategy, tmp_path),
        "train.micro_batch_size=2",
        "optim.lr=1",
    ]
    table, _ = pair(twisted, tmp_path, *overrides, twists=[cases.plain_sgd])
    before, after = weights(alone(*one_step, "optim.lr=0")[1]), weights(tmp_path)
    update = [after[name] - before[name] for name in after if "lm_head" not in name]
    assert torch.nn.utils.get_total_norm(update) == pytest.approx(0.01, rel=1e-3)
    assert table[0]["train/grad_norm"] > 0.1


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("gated", ["model.gated=true", "model.gated=false"])
def test_ranks_on_different_paths(tmp_path, pair, alone, strategy, gated):
    overrides = [*USUAL, *UNCLIPPED, gated, *under(strategy, tmp_path), "sparsity.path=dense"]
    table, _ = pair(twisted, tmp_path, *overrides, twists=[cases.plain_sgd, cases.ranks_disagree])
    assert_same(table, tmp_path, alone(*UNCLIPPED, gated, twists=(cases.plain_sgd,)), 1e-5)


@pytest.mark.parametrize(
    ("strategy", "extra"),
    [
        ("ddp", "train.activation_checkpointing=true"),
        ("zero2", "train.activation_checkpointing=true"),
        ("zero3", "train.activation_checkpointing=true"),
        ("ddp", "train.compile=true"),
        ("zero2", "train.compile=true"),
        ("zero3", "train.compile=true"),
        ("zero1", "train.offload=true"),
        ("zero2", "train.offload=true"),
        ("zero3", "train.offload=true"),
    ],
)
def test_ways_to_save_time_or_memory(tmp_path, pair, alone, strategy, extra):
    overrides = [
        *USUAL,
        *UNCLIPPED,
        *under(strategy, tmp_path),
        extra,
        "train.micro_batch_size=2",
        "sparsity.path=dense",
    ]
    table, _ = pair(twisted, tmp_path, *overrides, twists=[cases.plain_sgd, cases.ranks_disagree])
    assert_same(table, tmp_path, alone(*UNCLIPPED, twists=(cases.plain_sgd,)), 1e-5)


@pytest.mark.parametrize(
    ("strategy", "recompute"), [("ddp", False), ("zero2", True), ("zero3", False)]
)
def test_all_layers_share_one_graph_for_each_path(tmp_path, pair, strategy, recompute):
    overrides = [*under(strategy, tmp_path), "model.layers=3", "train.micro_batch_size=2"]
    overrides.append(f"train.activation_checkpointing={recompute}")
    assert pair(cases.count_graphs, tmp_path, *overrides) == (
        4,
        [],
    )  # with the last norm's and the loss's


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_zero3_frees_gathered_weights_after_forward(tmp_path, pair, compiled):
    overrides = [
        *under("zero3", tmp_path),
        f"train.compile={compiled}",
        "train.micro_batch_size=2",
        "train.steps=3",
    ]
    _, notes = pair(
        twisted, tmp_path, *overrides, twists=[cases.note_weights_alive, cases.ranks_disagree]
    )
    assert set(notes[:6]) == {(0, 14)}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_revival_acts_on_shards_of_odd_size(tmp_path, pair, alone, strategy):
    sizes = {
        "hidden_size": 6,
        "intermediate_size": 301,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
    }
    file = tmp_path / "config.json"
    file.write_text(json.dumps(sizes | {"model_type": "llama", "mlp_bias": True}))
    tiny = (
        f"model.config={file}",
        "data.seq_len=1",
        "train.batch_size=4",
        "sparsity.dead_after_tokens=1",
        "optim.eps=1e-5",
    )
    reviving = (*tiny, "sparsity.revive=true", "sparsity.revive_strength=0.5")
    zero = under(
        strategy, tmp_path, stage3_param_persistence_threshold=400
    )  # the biases stay gathered
    table, _ = pair(twisted, tmp_path / "run", *USUAL, *reviving, *zero, "sparsity.path=sparse")
    assert_same(table, tmp_path / "run", alone(*reviving), 2e-5)
    assert column(table, "sparsity/dead") == column(alone(*reviving)[0], "sparsity/dead")
    assert min(column(table, "sparsity/dead")) > 0
    torch.testing.assert_close(
        moments(tmp_path / "run"), moments(alone(*reviving)[1]), rtol=1e-2, atol=1e-6
    )


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
@pytest.mark.parametrize("micro_batch", [4, 1])
def test_bf16_weights_with_fp32_rotary_tables(tmp_path, pair, alone, strategy, micro_batch):
    overrides = [
        *USUAL,
        *UNCLIPPED,
        *under(strategy, tmp_path),
        f"train.micro_batch_size={micro_batch}",
    ]
    twists = [cases.plain_sgd, cases.note_dtypes]
    table, notes = pair(
        twisted, tmp_path, *overrides, "train.precision=bf16", "sparsity.path=sparse", twists=twists
    )
    expected, _ = alone(*UNCLIPPED, twists=(cases.plain_sgd,))
    assert set(notes) == {(torch.bfloat16, torch.float32)}
    assert column(table, "train/loss") == pytest.approx(column(expected, "train/loss"), rel=2e-3)
    assert column(table, "train/grad_norm") == pytest.approx(
        column(expected, "train/grad_norm"), rel=0.05
    )


def test_ranks_read_disjoint_data_of_uneven_size(tmp_path, pair):
    seven = ["data.max_tokens=129", "train.batch_size=2", "train.steps=7"]
    first, second = (
        notes
        for _, notes in pair.each(twisted, tmp_path / "pair", *seven, twists=[cases.note_sequences])
    )
    _, alone = twisted(tmp_path / "alone", *seven, twists=[cases.note_sequences])
    assert (first, second) == (alone[::2], alone[1::2])
    assert len(set(alone[:7])) == len(set(alone[7:])) == len(set(alone)) == 7


def test_only_rank_0_logs(tmp_path, pair):
    table, _ = pair(twisted, tmp_path, *under("zero2", tmp_path), "wandb.mode=offline")
    assert column(table, "step") == [1, 2, 3, 4, 5, 6]
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


@pytest.mark.parametrize(
    ("folders", "second", "message"),
    [
        ("ab", [], "All nodes must share that folder"),
        ("aa", ["optim.lr=1"], "started with different optim.lr"),
        ("aa", ["data.path={}"], "Rank 1 has other text"),
    ],
)
def test_ranks_that_are_not_in_the_same_run(tmp_path, pair, folders, second, message):
    (tmp_path / "other.txt").write_text("other words " * 5000)
    overrides = [[], [override.format(tmp_path / "other.txt") for override in second]]
    with pytest.raises(UserError, match=message):
        pair(cases.one_each, [tmp_path / name for name in folders], overrides)
