"""Our overrides of ZeRO's gradient passes take the exact step, and move fewer bytes.

The checks need several ranks, so they are in deepspeed_gradient_cases.py.
"""

import math
from types import SimpleNamespace

import pytest
from compat import deepspeed_gradient_cases as cases
from rank_group import RankGroup

from sparsetrain.compat.deepspeed_gradients import fuse_gradient_passes

each_stage = pytest.mark.parametrize("stage", [1, 2, 3])
each_precision = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
each_accumulation = pytest.mark.parametrize("micro_batches", [1, 2])


@each_stage
@each_precision
@each_accumulation
@pytest.mark.parametrize("clip", [0.0, 1.0])
def test_a_step_takes_the_clipped_mean_gradient(pair, stage, precision, micro_batches, clip):
    pair.each(cases.check_steps, stage, precision, micro_batches, clip, {})


@each_stage
def test_a_small_gradient_is_not_scaled_up(pair, stage):
    pair.each(cases.check_steps, stage, "bf16", 1, 1000.0, {})


def test_the_mean_of_three_ranks_is_not_rounded_to_bf16(tmp_path_factory):
    trio = RankGroup(3, tmp_path_factory)
    try:
        for stage, micro_batches in [(1, 1), (2, 1), (2, 2)]:
            trio.each(cases.check_steps, stage, "bf16", micro_batches, 1.0, {})
    finally:
        trio.close()


@pytest.mark.parametrize("stage", [1, 2])
@each_accumulation
@pytest.mark.parametrize(
    "options",
    [
        {"zero_optimization": {"overlap_comm": False}},
        {"zero_optimization": {"contiguous_gradients": False}},
        {"zero_optimization": {"reduce_scatter": False}},
        {"zero_optimization": {"use_multi_rank_bucket_allreduce": False}},
        {"zero_optimization": {"reduce_bucket_size": 100}},
        {"zero_optimization": {"parameter_alignment": True}},
        {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}},
        {"communication_data_type": "fp32"},
        {"communication_data_type": "fp16"},
        {"bf16": {"immediate_grad_update": False}},
    ],
    ids=str,
)
def test_a_users_options_change_no_step(pair, stage, micro_batches, options):
    pair.each(cases.check_steps, stage, "bf16", micro_batches, 1.0, options)


def test_a_step_without_a_norm_takes_the_mean_gradient(pair):
    options = {"zero_optimization": {"compute_grad_norm": False}}
    pair.each(cases.check_steps, 2, "bf16", 1, 0.0, options)


@each_stage
@each_precision
@each_accumulation
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_all_ranks_skip_a_step_that_overflows_on_one(pair, stage, precision, micro_batches, value):
    pair.each(cases.check_skip, stage, precision, micro_batches, value)


# A rank holds half of the gradients. The terms follow the table in deepspeed_gradients.py.
@pytest.mark.parametrize(
    ("stage", "micro_batches", "saved_bytes"),
    [
        (2, 1, 4 + 4 + (4 + 4 + 16 + 12) / 2),
        (3, 1, (16 + 12) / 2),
        (1, 2, 2 * 8),
        # The sum is fp32 and flat, so a step has more to read and nothing to flatten.
        (2, 2, 2 * (4 + 4 + (4 + 8) / 2) + (8 + 16) / 2),
    ],
)
def test_the_passes_are_saved(pair, stage, micro_batches, saved_bytes):
    results = pair.each(cases.count_traffic, stage, micro_batches)
    assert sum(saved for saved, _ in results) / 2 == pytest.approx(saved_bytes, abs=0.1)
    assert all(syncs == (2 if stage == 1 else 1) for _, syncs in results)


def test_stage_1_keeps_no_bf16_gradients_between_micro_batches(pair):
    pair.each(cases.check_bf16_gradients_are_freed)


def test_a_deepspeed_that_lacks_an_overridden_method_keeps_its_own_step():
    methods = ["has_overflow", "unscale_and_clip_grads", "_get_norm_groups"]
    stock = type("DeepSpeedZeroOptimizer_Stage3", (), dict.fromkeys(methods, pytest.fail))
    zero = stock()
    zero.offload_optimizer = False
    reason = fuse_gradient_passes(SimpleNamespace(optimizer=zero))
    assert "_prepare_fp32_grad_for_sub_group" in reason
    assert type(zero) is stock
