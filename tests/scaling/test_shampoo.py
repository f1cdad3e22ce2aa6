"""Shampoo on several ranks gives the updates of one process, with its state divided."""

import functools
import json
import shutil

import pytest
import torch
from optim import shampoo_on_ranks
from optim.shampoo_cases import (
    assert_updates_close,
    make_shampoo,
    random_problem,
    reference_weights,
    take_steps,
    tensors_in,
)
from rank_cases import STRATEGIES, strategy_overrides, train_patched
from training_cases import (
    assert_same_weights,
    column,
    last_checkpoint,
    saved_optimizer_state,
    saved_weights,
    smoke,
)

from sparsetrain import UserError
from sparsetrain.config.load import load_config
from sparsetrain.runs.opening import open_model
from sparsetrain.training.dry_run import describe_run, estimate_memory
from sparsetrain.training.inputs import RunInputs

# Strong clipping and a large eps expose any clipping that comes too late. Steps 1, 2, 4 and 8
# recompute the roots.
SHAMPOO = [
    "optim.name=shampoo",
    "optim.block_size=12",
    "optim.root_every=4",
    "train.clip=0.1",
    "optim.eps=1e-3",
    "train.steps=8",
    "optim.damping=1e-4",
    "sparsity.path=dense",
    "data.seq_len=2",
    "train.batch_size=4",
    "sparsity.revive=true",
    "sparsity.dead_after_tokens=1",
    "train.validation_sequences=2",
]


@pytest.fixture(scope="module")
def odd_model(tmp_path_factory):
    """The overrides for a model whose shards end in the middle of rows and of blocks."""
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
def trained(tmp_path_factory, pair, odd_model):
    """A function that returns a run's folder, its overrides and each rank's (metrics, records).

    The strategy `auto` trains in this process, and any other on two ranks.
    """

    @functools.cache
    def run(strategy, *extra):
        folder = tmp_path_factory.mktemp(strategy)
        patches = [shampoo_on_ranks.use_small_rounds, shampoo_on_ranks.record_sizes]
        if strategy == "auto":
            return folder, odd_model, [train_patched(folder, *odd_model, *extra, patches=patches)]
        overrides = [
            *odd_model,
            *strategy_overrides(strategy, folder, sub_group_size=2000),
            "train.micro_batch_size=1",
            *extra,
        ]
        return folder, overrides, pair.each(train_patched, folder, *overrides, patches=patches)

    return run


def copy_at_step_5(uninterrupted, folder):
    shutil.copytree(uninterrupted, folder)
    (folder / "checkpoints/step-00000008.ckpt").rename(folder / "aside")
    return folder


def assert_same_checkpoint(folder, other):
    assert_same_weights(folder, other, atol=2e-6)
    state = sorted_tensors(saved_optimizer_state(folder))
    other_state = sorted_tensors(saved_optimizer_state(other))
    for actual, expected in zip(state, other_state, strict=True):
        assert (actual - expected).norm() <= 2e-3 * expected.norm()
    assert saved_counts(folder) == saved_counts(other)


def sorted_tensors(tree):
    if not isinstance(tree, dict):
        return [tree]
    return [tensor for key in sorted(tree) for tensor in sorted_tensors(tree[key])]


def saved_counts(folder):
    return last_checkpoint(folder)["optimizer_states"][0]["shampoo"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_matches_one_process_and_divides_the_state(trained, strategy):
    single, _, [(expected, single_records)] = trained("auto")
    folder, _, results = trained(strategy)
    assert_same_checkpoint(folder, single)
    assert column(results[0][0], "train/loss") == pytest.approx(
        column(expected, "train/loss"), rel=1e-5
    )
    assert min(column(expected, "train/grad_norm")) > 1
    assert max(column(expected, "sparsity/dead")) > 0
    shares = [dict(records)["state"] / dict(single_records)["state"] for _, records in results]
    assert sum(shares) == pytest.approx(1)
    assert max(shares) < 0.6
    messages = [size for _, records in results for kind, size in records if kind == "sent"]
    assert strategy == "ddp" or 0 < max(messages) <= 2 * 2048


@pytest.mark.parametrize(
    "case", [*STRATEGIES, "zero1 train.precision=bf16", "zero3 train.precision=bf16"]
)
def test_a_run_resumes_exactly(tmp_path, pair, trained, case):
    uninterrupted, overrides, _ = trained(*case.split())
    resumed = copy_at_step_5(uninterrupted, tmp_path / "resumed")
    pair(train_patched, resumed, *overrides, patches=[shampoo_on_ranks.use_small_rounds])
    for read in (saved_weights, saved_optimizer_state):
        torch.testing.assert_close(read(resumed), read(uninterrupted), rtol=0, atol=0)
    state = saved_optimizer_state(uninterrupted)
    assert {tensor.dtype for tensor in tensors_in(state)} == {torch.float32}
    assert saved_counts(resumed) == saved_counts(uninterrupted)


@pytest.mark.parametrize(
    ("before", "after"),
    [("auto", "zero3"), ("zero3", "ddp"), ("ddp", "zero1"), ("zero2", "auto"), ("ddp", "auto")],
)
def test_a_run_resumes_under_another_strategy_and_number_of_ranks(
    tmp_path, pair, trained, odd_model, before, after
):
    train = train_patched if after == "auto" else functools.partial(pair, train_patched)
    resumed = copy_at_step_5(trained(before)[0], tmp_path / "resumed")
    train(resumed, *odd_model, f"train.strategy={after}")
    assert_same_checkpoint(resumed, trained("auto")[0])


def test_a_run_exports_and_may_change_its_interval_and_precision(tmp_path, trained, odd_model):
    folder = copy_at_step_5(trained("ddp")[0], tmp_path / "resumed")
    assert torch.equal(
        open_model(str(folder)).lm_head.weight, saved_weights(folder)["model.lm_head.weight"]
    )
    with pytest.raises(UserError, match=r"optim\.block_size\D+12"):
        train_patched(folder, *odd_model, "optim.block_size=16")
    train_patched(folder, *odd_model, "optim.root_every=3", "train.precision=bf16")
    group = last_checkpoint(folder)["optimizer_states"][0]["param_groups"][0]
    assert (group["root_every"], group["low_precision"]) == (3, True)


@pytest.mark.parametrize("case", ["ddp", "zero2 train.precision=bf16 train.deepspeed={}", "zero3"])
def test_a_nan_gradient_on_one_rank_skips_the_step_on_all(tmp_path, pair, odd_model, case):
    # With this file, ZeRO does not skip the step by itself.
    (tmp_path / "z.json").write_text('{"bf16": {"check_grad_overflow": false}}')
    strategy, *extra = case.format(tmp_path / "z.json").split()
    overrides = [
        *odd_model,
        f"train.strategy={strategy}",
        *extra,
        "train.steps=3",
        "run.save_every=1",
        "sparsity.revive=false",
    ]
    metrics, _ = pair(
        train_patched, tmp_path, *overrides, patches=[shampoo_on_ranks.nan_gradient_in_step_3]
    )
    after = saved_weights(tmp_path), saved_optimizer_state(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-00000003.ckpt")
    torch.testing.assert_close(
        after, (saved_weights(tmp_path), saved_optimizer_state(tmp_path)), rtol=0, atol=0
    )
    assert metrics[2]["train/grad_norm"] is None
    assert column(metrics, "shampoo/skipped_steps") == [0, 0, 1]


def test_a_process_group_works_in_a_users_own_loop(pair):
    start, history = random_problem()
    history[2][1] = history[6][0] = None
    results = pair.each(shampoo_on_ranks.step_with_process_group, start, history[:7], None)
    midway, local_state, consolidated = results[0]
    other_midway, *_ = results[1]
    torch.testing.assert_close(midway, other_midway, rtol=0, atol=0)
    parameters, single = make_shampoo(midway)
    with pytest.raises(UserError, match="consolidate_state_dict"):
        single.load_state_dict(local_state)
    single.load_state_dict(consolidated)
    for actual in (
        take_steps(parameters, single, history[7:]),
        pair(shampoo_on_ranks.step_with_process_group, midway, history[7:], consolidated)[0],
    ):
        assert_updates_close(actual, reference_weights(start, history), start, 1e-3)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_plain_shampoo_refuses_zeros_partitions(pair, stage):
    with pytest.raises(UserError, match="sharded"):
        pair(shampoo_on_ranks.step_plain_shampoo_under_zero, stage)


@pytest.mark.parametrize(
    ("user_json", "message"),
    [
        (None, "train.offload .*optim.name=shampoo"),
        (
            {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}},
            "offload_optimizer.device .*optim.name=shampoo",
        ),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}},
            "offload_param.device .*optim.name=shampoo",
        ),
        ({"optimizer": {"type": "Adam"}}, "remove optimizer"),
    ],
)
def test_unsupported_settings_are_refused_before_any_work(tmp_path, user_json, message):
    (tmp_path / "z.json").write_text(json.dumps(user_json))
    overrides = [
        "optim.name=shampoo",
        f"train.deepspeed={tmp_path}/z.json" if user_json else "train.offload=true",
    ]
    with pytest.raises(UserError, match=message):
        smoke(tmp_path / "run", *overrides)
    with pytest.raises(UserError, match=message):
        describe_run(load_config("smoke", overrides))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("ddp", 2), ("zero3", 2)])
def test_the_memory_estimate_counts_the_state(trained, strategy, ranks):
    folder, overrides, results = trained(strategy)
    config = load_config("smoke", overrides)
    other_numel = sum(
        tensor.numel()
        for state in saved_optimizer_state(folder).values()
        if "blocks" not in state
        for tensor in tensors_in(state)
    )
    # ZeRO shards AdamW's state, and its master weights count as the optimizer's too.
    if strategy == "zero3":
        other_numel = (other_numel + sum(w.numel() for w in saved_weights(folder).values())) / ranks
    expected_bytes = 4 * (other_numel + max(dict(records)["state"] for _, records in results))
    estimate = estimate_memory(config, RunInputs(config).architecture(), ranks, "fp32")
    assert estimate.optimizer == pytest.approx(expected_bytes, 0.01)


@pytest.mark.parametrize("name", ["shampoo", "adamw"])
def test_round_robin_gradients_scramble_neither_blocks_nor_checkpoints(
    tmp_path, pair, odd_model, name
):
    (tmp_path / "z.json").write_text('{"zero_optimization": {"round_robin_gradients": true}}')
    overrides = [*odd_model, f"optim.name={name}", "train.steps=1", "sparsity.revive=false"]
    train_patched(tmp_path / "single", *overrides)
    pair(train_patched, tmp_path / "zero", *overrides, f"train.deepspeed={tmp_path}/z.json")
    assert_same_weights(tmp_path / "zero", tmp_path / "single", atol=2e-6)
