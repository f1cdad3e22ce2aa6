"""A new optimizer needs only a subclass of `MatrixOptimizer` and a line in the table."""

import functools
import shutil

import pytest
import torch
from optim.shampoo_cases import random_problem, take_steps, tensors_in
from optim.toy_optimizer import NormalizedMomentum, register_toy_optimizer
from rank_cases import strategy_overrides, train_patched
from training_cases import (
    assert_same_weights,
    column,
    last_checkpoint,
    saved_optimizer_state,
    saved_weights,
)

from sparsetrain import UserError
from sparsetrain.config.load import load_config
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.revival import revive
from sparsetrain.optim.registry import OPTIMIZERS, matrix_optimizer_class
from sparsetrain.runs.checkpoint_files import check_resumable
from sparsetrain.training.dry_run import estimate_memory
from sparsetrain.training.inputs import RunInputs

# A run saves at steps 5 and 6. It has so few tokens that neurons die and are revived.
TOY_RUN = [
    "optim.name=toy",
    "optim.eps=1e-5",
    "model.layers=1",
    "data.seq_len=1",
    "train.batch_size=4",
    "sparsity.path=dense",
    "sparsity.revive=true",
    "sparsity.dead_after_tokens=1",
]


def make_toy(start):
    parameters = [torch.nn.Parameter(weights.clone()) for weights in start]
    return parameters, NormalizedMomentum(parameters, lr=0.01, weight_decay=0.1)


def train_toy(pair, folder, strategy):
    """Train in this process if `strategy` is `auto`, and otherwise on two ranks."""
    if strategy == "auto":
        return train_patched(folder, *TOY_RUN, patches=[register_toy_optimizer])[0]
    overrides = [*TOY_RUN, *strategy_overrides(strategy, folder.parent)]
    return pair(train_patched, folder, *overrides, patches=[register_toy_optimizer])[0]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, pair):
    @functools.cache
    def train(strategy):
        folder = tmp_path_factory.mktemp(strategy) / "run"
        return folder, train_toy(pair, folder, strategy)

    return train


def test_each_class_is_listed_under_its_own_name():
    for name in OPTIMIZERS:
        if optimizer_class := matrix_optimizer_class(name):
            assert optimizer_class.name == name
            assert optimizer_class.state_header["format"] == f"sparsetrain/{name}"


def test_whole_matrices_get_the_subclass_update_and_vectors_get_adamw():
    start, history = random_problem(3, [(19, 16), (7,)])
    matrix, vector = take_steps(*make_toy(start), history)

    expected = start[0]
    momentum = 0
    for gradient, _ in history:
        momentum = 0.9 * momentum + 0.1 * gradient
        expected = expected * (1 - 0.01 * 0.1) - 0.01 * momentum / momentum.norm()
    torch.testing.assert_close(matrix, expected)

    parameters = [torch.nn.Parameter(start[1].clone())]
    adamw = torch.optim.AdamW(parameters, lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)
    torch.testing.assert_close([vector], take_steps(parameters, adamw, [g[1:] for g in history]))


def test_a_nonfinite_step_is_skipped_and_counted():
    start, history = random_problem(3)
    nonfinite = [gradient * torch.nan for gradient in history[0]]
    parameters, optimizer = make_toy(start)
    actual = take_steps(parameters, optimizer, [history[0], nonfinite, *history[1:]])
    torch.testing.assert_close(actual, take_steps(*make_toy(start), history), rtol=0, atol=0)
    assert optimizer.counts() == {"steps": 3, "skipped_steps": 1}


def test_revival_clears_the_row_state():
    ffn = SparseFFN(8, 16)
    dead = torch.arange(16) % 3 == 0
    optimizer = NormalizedMomentum(ffn)
    take_steps(list(ffn.parameters()), optimizer, [[torch.randn_like(p) for p in ffn.parameters()]])
    revive(ffn, dead, 0.1, 0, optimizer)
    momentum = optimizer.state[ffn.gate_proj.weight]["blocks"]["0:16,0:8"]["momentum"]
    assert torch.equal(momentum.eq(0).all(1), dead)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])
def test_two_ranks_train_as_one_process_does(finished_run, strategy):
    folder, metrics = finished_run(strategy)
    reference, _ = finished_run("auto")
    assert_same_weights(folder, reference, atol=2e-5)
    assert column(metrics, "toy/skipped_steps") == [0] * 6
    assert max(column(metrics, "sparsity/dead")) > 0


@pytest.mark.parametrize(
    ("before", "after", "atol"),
    [("auto", "auto", 0), ("zero2", "zero2", 0), ("zero3", "auto", 2e-5), ("ddp", "zero1", 2e-5)],
)
def test_a_run_resumes_under_any_strategy(tmp_path, pair, finished_run, before, after, atol):
    uninterrupted, _ = finished_run(before)
    resumed = shutil.copytree(uninterrupted, tmp_path / "run")
    (resumed / "checkpoints/step-00000006.ckpt").rename(tmp_path / "removed")
    train_toy(pair, resumed, after)
    assert (resumed / "metrics-dropped.jsonl").read_text().count("\n") == 1
    for read in (saved_weights, saved_optimizer_state):
        torch.testing.assert_close(read(resumed), read(uninterrupted), rtol=0, atol=atol)


def test_the_config_checks_and_the_memory_estimate_follow_the_table(monkeypatch, finished_run):
    folder, _ = finished_run("auto")
    register_toy_optimizer(monkeypatch)
    with pytest.raises(UserError, match=r"train\.offload .*optim\.name=toy"):
        load_config("smoke", [*TOY_RUN, "train.offload=true"])
    with pytest.raises(UserError, match=r"optimizer .*shampoo"):
        check_resumable(last_checkpoint(folder), folder, 6, "shampoo")

    config = load_config("smoke", TOY_RUN)
    estimate = estimate_memory(config, RunInputs(config).architecture(), 1, "fp32")
    state_bytes = sum(tensor.nbytes for tensor in tensors_in(saved_optimizer_state(folder)))
    assert estimate.optimizer == pytest.approx(state_bytes, rel=0.01)
