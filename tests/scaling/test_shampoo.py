"""Shampoo on several ranks is Shampoo in one process, with its state divided."""

import functools
import json
import shutil

import pytest
import torch
from optim import on_ranks
from optim.cases import assert_moved_alike, build, draw, feed, published, tensors_in
from rank_cases import STRATEGIES, twisted, under
from training_cases import column, last_checkpoint, moments, smoke, weights

from sparsetrain import UserError
from sparsetrain.config.load import load_config
from sparsetrain.runs.opening import open_model
from sparsetrain.training.dry_run import describe
from sparsetrain.training.memory import estimate_memory
from sparsetrain.training.origin import Origin

# Clipping is hard and eps is large, so that clipping late would show. Steps 1, 2, 4 and 8 take roots.
SHAMPOO = [
    "optim.name=shampoo",
    "optim.block_size=12",
    "optim.root_every=4",
    "train.clip=0.1",
    "optim.eps=1e-3",
]
SHAMPOO += [
    "train.steps=8",
    "optim.damping=1e-4",
    "sparsity.path=dense",
    "data.seq_len=2",
    "train.batch_size=4",
]
SHAMPOO += ["sparsity.revive=true", "sparsity.dead_after_tokens=1", "train.validation_sequences=2"]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A model whose shards end in the middle of rows and of blocks."""
    folder = tmp_path_factory.mktemp("odd")
    sizes = {
        "hidden_size": 30,
        "intermediate_size": 77,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
    }
    (folder / "config.json").write_text(
        json.dumps(sizes | {"model_type": "llama", "mlp_bias": True})
    )
    return [*SHAMPOO, f"model.config={folder}"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pair, odd):
    @functools.cache
    def run(strategy, *extra):
        folder, twists = (
            tmp_path_factory.mktemp(strategy),
            [on_ranks.small_rounds, on_ranks.note_sizes],
        )
        if strategy == "auto":
            return folder, odd, [twisted(folder, *odd, *extra, twists=twists)]
        overrides = [
            *odd,
            *under(strategy, folder, sub_group_size=2000),
            "train.micro_batch_size=1",
            *extra,
        ]
        return folder, overrides, pair.each(twisted, folder, *overrides, twists=twists)

    return run


def cut_at_5(whole, folder):
    shutil.copytree(whole, folder)
    (folder / "checkpoints/step-00000008.ckpt").rename(folder / "aside")
    return folder


def assert_same(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=2e-6)
    for ours, theirs in zip(*(in_order(moments(run)) for run in (folder, other)), strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm()
    assert counts(folder) == counts(other)


def in_order(tree):
    return (
        [tensor for key in sorted(tree) for tensor in in_order(tree[key])]
        if isinstance(tree, dict)
        else [tree]
    )


def counts(folder):
    return last_checkpoint(folder)["optimizer_states"][0]["shampoo"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gives_one_processs_update_from_divided_state(trained, strategy):
    (alone, _, [(expected, its_notes)]), (folder, _, results) = trained("auto"), trained(strategy)
    assert_same(folder, alone)
    assert column(results[0][0], "train/loss") == pytest.approx(
        column(expected, "train/loss"), rel=1e-5
    )
    assert min(column(expected, "train/grad_norm")) > 1
    assert max(column(expected, "sparsity/dead")) > 0
    shares = [dict(notes)["state"] / dict(its_notes)["state"] for _, notes in results]
    assert sum(shares) == pytest.approx(1)
    assert max(shares) < 0.6
    messages = [size for _, notes in results for kind, size in notes if kind == "sent"]
    assert strategy == "ddp" or 0 < max(messages) <= 2 * 2048


@pytest.mark.parametrize(
    "case", [*STRATEGIES, "zero1 train.precision=bf16", "zero3 train.precision=bf16"]
)
def test_a_run_continues_exactly(tmp_path, pair, trained, case):
    whole, overrides, _ = trained(*case.split())
    pair(twisted, cut_at_5(whole, tmp_path / "cut"), *overrides, twists=[on_ranks.small_rounds])
    for part in (weights, moments):
        torch.testing.assert_close(part(tmp_path / "cut"), part(whole), rtol=0, atol=0)
    assert {tensor.dtype for tensor in tensors_in(moments(whole))} == {torch.float32}
    assert counts(tmp_path / "cut") == counts(whole)


@pytest.mark.parametrize(
    ("before", "after"),
    [("auto", "zero3"), ("zero3", "ddp"), ("ddp", "zero1"), ("zero2", "auto"), ("ddp", "auto")],
)
def test_another_strategy_and_number_of_ranks(tmp_path, pair, trained, odd, before, after):
    start = twisted if after == "auto" else functools.partial(pair, twisted)
    start(cut_at_5(trained(before)[0], tmp_path / "cut"), *odd, f"train.strategy={after}")
    assert_same(tmp_path / "cut", trained("auto")[0])


def test_a_run_exports_and_may_change_its_interval_and_precision(tmp_path, trained, odd):
    folder = cut_at_5(trained("ddp")[0], tmp_path / "cut")
    assert torch.equal(
        open_model(str(folder)).lm_head.weight, weights(folder)["model.lm_head.weight"]
    )
    with pytest.raises(UserError, match=r"optim\.block_size was 12"):
        twisted(folder, *odd, "optim.block_size=16")
    twisted(folder, *odd, "optim.root_every=3", "train.precision=bf16")
    group = last_checkpoint(folder)["optimizer_states"][0]["param_groups"][0]
    assert (group["root_every"], group["low_precision"]) == (3, True)


@pytest.mark.parametrize("case", ["ddp", "zero2 train.precision=bf16 train.deepspeed={}", "zero3"])
def test_one_ranks_nan_gradient_does_no_harm(tmp_path, pair, odd, case):
    (tmp_path / "z.json").write_text(
        '{"bf16": {"check_grad_overflow": false}}'
    )  # then ZeRO does not skip by itself
    strategy, *extra = case.format(tmp_path / "z.json").split()
    overrides = [
        *odd,
        f"train.strategy={strategy}",
        *extra,
        "train.steps=3",
        "run.save_every=1",
        "sparsity.revive=false",
    ]
    table, _ = pair(twisted, tmp_path, *overrides, twists=[on_ranks.nan_gradient_in_step_3])
    after = weights(tmp_path), moments(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-00000003.ckpt")
    torch.testing.assert_close(after, (weights(tmp_path), moments(tmp_path)), rtol=0, atol=0)
    assert table[2]["train/grad_norm"] is None
    assert column(table, "shampoo/skipped_steps") == [0, 0, 1]


def test_a_process_group_in_ones_own_loop(pair):
    start, history = draw()
    history[2][1] = history[6][0] = None
    (midway, own, whole), (its_midway, *_) = pair.each(on_ranks.divided, start, history[:7], None)
    torch.testing.assert_close(midway, its_midway, rtol=0, atol=0)
    parameters, alone = build(midway)
    with pytest.raises(UserError, match="consolidate_state_dict"):
        alone.load_state_dict(own)
    alone.load_state_dict(whole)
    for found in (
        feed(parameters, alone, history[7:]),
        pair(on_ranks.divided, midway, history[7:], whole)[0],
    ):
        assert_moved_alike(found, published(start, history), start, 1e-3)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_plain_shampoo_refuses_zeros_partitions(pair, stage):
    with pytest.raises(UserError, match="needs whole matrices"):
        pair(on_ranks.straight_into_zero, stage)


def test_plain_shampoo_refuses_a_dtensor(pair):
    with pytest.raises(UserError, match="needs whole matrices"):
        pair(on_ranks.on_a_dtensor)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (None, "train.offload must be false under optim.name=shampoo"),
        (
            {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}},
            "needs its state on the device",
        ),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}},
            "needs the weights on the device",
        ),
        ({"optimizer": {"type": "Adam"}}, "remove optimizer"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(tmp_path, own, message):
    (tmp_path / "z.json").write_text(json.dumps(own))
    overrides = [
        "optim.name=shampoo",
        f"train.deepspeed={tmp_path}/z.json" if own else "train.offload=true",
    ]
    with pytest.raises(UserError, match=message):
        smoke(tmp_path / "run", *overrides)
    with pytest.raises(UserError, match=message):
        describe(load_config("smoke", overrides))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("ddp", 2), ("zero3", 2)])
def test_the_memory_estimate_counts_the_state(trained, strategy, ranks):
    folder, overrides, results = trained(strategy)
    config = load_config("smoke", overrides)
    rest = sum(
        tensor.numel()
        for s in moments(folder).values()
        if "blocks" not in s
        for tensor in tensors_in(s)
    )
    if strategy == "zero3":  # with its fp32 weights
        rest = (rest + sum(w.numel() for w in weights(folder).values())) / ranks
    held = 4 * (rest + max(dict(notes)["state"] for _, notes in results))
    assert estimate_memory(
        config, Origin(config).architecture(), ranks, "fp32"
    ).optimizer == pytest.approx(held, 0.01)


@pytest.mark.parametrize("name", ["shampoo", "adamw"])
def test_round_robin_gradients_scramble_neither_blocks_nor_checkpoints(tmp_path, pair, odd, name):
    (tmp_path / "z.json").write_text('{"zero_optimization": {"round_robin_gradients": true}}')
    overrides = [*odd, f"optim.name={name}", "train.steps=1", "sparsity.revive=false"]
    twisted(tmp_path / "alone", *overrides)
    pair(twisted, tmp_path / "zero", *overrides, f"train.deepspeed={tmp_path}/z.json")
    torch.testing.assert_close(
        weights(tmp_path / "zero"), weights(tmp_path / "alone"), rtol=0, atol=2e-6
    )
