"""Each private part of DeepSpeed that we use still does what we need.

A failure here names the one that moved. The checks need two ranks, so they are in
deepspeed_cases.py, which the rank processes can import.
"""

import pytest
from compat import deepspeed_cases

# Stages 1 and 2 are one class in DeepSpeed.
each_stage = pytest.mark.parametrize("stage", [2, 3])


@each_stage
def test_sharded_parameters_are_recognized(pair, stage):
    pair(deepspeed_cases.check_marks, stage)


@each_stage
def test_fragments_hold_a_ranks_weights_and_moments(pair, stage):
    pair(deepspeed_cases.check_fragments, stage)


@each_stage
def test_changed_master_weights_reach_the_model(pair, stage):
    pair(deepspeed_cases.check_copy_to_model, stage)


@each_stage
def test_the_gradient_norm_is_known_during_the_step(pair, stage):
    pair(deepspeed_cases.check_gradient_norm, stage)


@each_stage
def test_the_loss_scalers_whole_state_is_saved(pair, stage):
    pair(deepspeed_cases.check_loss_scaler, stage)


def test_the_features_that_we_disable_still_have_their_switches(pair):
    pair(deepspeed_cases.check_disabled_features)


def test_only_a_closed_process_group_is_forgotten(pair):
    pair(deepspeed_cases.check_closed_process_group)
