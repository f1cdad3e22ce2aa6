"""Muon on several ranks gives the updates of one process, and resumes under any strategy."""

import functools
import shutil

import pytest
import torch
from optim.muon_on_ranks import iterate_in_bf16
from optim.shampoo_cases import tensors_in
from rank_cases import STRATEGIES, strategy_overrides, train_patched
from training_cases import (
    assert_same_weights,
    column,
    last_checkpoint,
    saved_optimizer_state,
    saved_weights,
)

from sparsetrain import UserError
from sparsetrain.config.load import load_config
from sparsetrain.runs.checkpoint_files import check_resumable
from sparsetrain.training.dry_run import estimate_memory
from sparsetrain.training.inputs import RunInputs

# A run saves at steps 5 and 6. It has so few tokens that neurons die and are revived.
MUON = [
    "optim.name=muon",
    "optim.momentum=0.9",
    "optim.eps=1e-5",
    "model.layers=1",
    "data.seq_len=2",
    "train.batch_size=4",
    "sparsity.path=dense",
    "sparsity.revive=true",
    "sparsity.dead_after_tokens=1",
]


@pytest.fixture(scope="module")
def train(pair):
    """A function that trains in this process for the strategy `auto`, and else on two ranks."""

    def run(folder, strategy, *extra, patches=()):
        if strategy == "auto":
            return train_patched(folder, *MUON, *extra, patches=patches)[0]
        overrides = [*MUON, *strategy_overrides(strategy, folder.parent), *extra]
        return pair(train_patched, folder, *overrides, patches=patches)[0]

    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory, train):
    @functools.cache
    def run(strategy):
        folder = tmp_path_factory.mktemp(strategy) / "run"
        return folder, train(folder, strategy)

    return run


def without_last_checkpoint(uninterrupted, folder):
    shutil.copytree(uninterrupted, folder)
    (folder / "checkpoints/step-00000006.ckpt").rename(folder / "aside")
    return folder


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_matches_one_process(trained, strategy):
    folder, metrics = trained(strategy)
    assert_same_weights(folder, trained("auto")[0], atol=2e-5)
    assert column(metrics, "muon/skipped_steps") == [0] * 6
    assert max(column(metrics, "sparsity/dead")) > 0


def test_normuon_matches_one_process_after_a_change_of_strategy(tmp_path, train, trained):
    train(tmp_path / "one", "auto", "optim.name=normuon")
    metrics = train(tmp_path / "zero", "zero3", "optim.name=normuon")
    resumed = without_last_checkpoint(tmp_path / "zero", tmp_path / "resumed")
    train(resumed, "ddp", "optim.name=normuon")
    assert_same_weights(resumed, tmp_path / "one", atol=2e-5)
    assert column(metrics, "normuon/skipped_steps") == [0] * 6
    with pytest.raises(AssertionError):
        assert_same_weights(resumed, trained("auto")[0], atol=2e-4)


@pytest.mark.parametrize("case", ["ddp", "zero3 train.precision=bf16"])
def test_a_run_resumes_exactly(tmp_path, train, case):
    uninterrupted = tmp_path / "uninterrupted"
    train(uninterrupted, *case.split(), patches=[iterate_in_bf16])
    resumed = without_last_checkpoint(uninterrupted, tmp_path / "resumed")
    train(resumed, *case.split(), patches=[iterate_in_bf16])
    for read in (saved_weights, saved_optimizer_state):
        torch.testing.assert_close(read(resumed), read(uninterrupted), rtol=0, atol=0)


@pytest.mark.parametrize(("before", "after"), [("auto", "zero2"), ("zero1", "auto")])
def test_a_run_resumes_on_another_number_of_ranks(tmp_path, train, trained, before, after):
    resumed = without_last_checkpoint(trained(before)[0], tmp_path / "resumed")
    train(resumed, after)
    assert_same_weights(resumed, trained(before)[0], atol=2e-6)


def test_the_checkpoint_checks_and_the_memory_estimate_know_muon(train, trained):
    folder, _ = trained("auto")
    assert last_checkpoint(folder)["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.9
    with pytest.raises(UserError, match=r"optim\.momentum\D+0\.9"):
        train(folder, "auto", "optim.momentum=0.95")
    with pytest.raises(UserError, match=r"optimizer .*adamw"):
        check_resumable(last_checkpoint(folder), folder, 6, "adamw")

    config = load_config("smoke", MUON)
    estimate = estimate_memory(config, RunInputs(config).architecture(), 1, "fp32")
    state_bytes = sum(tensor.nbytes for tensor in tensors_in(saved_optimizer_state(folder)))
    assert estimate.optimizer == pytest.approx(state_bytes, rel=0.01)
