"""FSDP2 and `torch.distributed.checkpoint` in a user's loop, on two ranks against one process."""

import functools

import pytest
import torch
from rank_group import RankGroup
from scaling import fsdp_cases as cases

from sparsetrain import UserError
from sparsetrain.optim import Muon, Shampoo

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

one_process = functools.cache(cases.train)


def assert_same_run(actual, expected):
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=0, atol=1e-8)
    torch.testing.assert_close(actual["statistics"], expected["statistics"])
    assert actual["counts"] == expected["counts"]


def test_the_reference_run_revives_neurons_and_steers():
    run = one_process("adamw")
    dead, _, coefficient = run["statistics"]
    assert (dead >= len(cases.SILENT) / cases.NEURONS).all()
    assert (run["weights"]["0.ffn.gate_proj.bias"][cases.SILENT] > -70).all()
    assert coefficient > 2e-5


@pytest.mark.parametrize(
    ("optimizer", "layout", "options"),
    [
        ("adamw", "layers", {}),
        ("adamw", "ffns", {"path": "dense"}),
        ("adamw", "ffns", {}),
        ("adamw", "layers", {"recompute": True}),
        ("adamw", "root", {"evaluate": True}),
        ("muon", "layers", {}),
        ("shampoo", "layers", {}),
        ("shampoo", "replicas", {}),
        ("adamw and muon", "layers", {}),
    ],
)
def test_two_ranks_train_as_one_process_does(pair, optimizer, layout, options):
    for run in pair.each(cases.train, optimizer, layout, **options):
        assert_same_run(run, one_process(optimizer))


@pytest.mark.parametrize(("family", "path"), [("llama", "sparse"), ("opt", "dense")])
def test_lora_on_a_patched_model_trains_as_in_one_process(pair, family, path):
    actual = pair(cases.train_lora, family, path)
    torch.testing.assert_close(actual, cases.train_lora(family, path), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["fused", "conv1d", "residual"])
def test_every_layout_trains_as_in_one_process(pair, name):
    actual = pair(cases.train_patched_module, name)
    torch.testing.assert_close(actual, cases.train_patched_module(name), rtol=0, atol=1e-8)


@pytest.mark.parametrize(("slow_rank", "path"), [(None, "sparse"), (1, "dense")])
def test_ranks_with_different_costs_choose_the_same_paths(pair, slow_rank, path):
    assert pair.each(cases.paths_when_one_rank_is_slow, slow_rank) == [[path] * 2] * 2


def test_nan_in_one_shard_skips_the_step_on_every_rank(pair):
    expected = cases.train("muon", nan_in_step=2)
    assert expected["counts"] == [{"steps": 5, "skipped_steps": 1}]
    for run in pair.each(cases.train, "muon", "layers", nan_in_step=2):
        assert_same_run(run, expected)


@pytest.mark.parametrize(
    ("optimizer", "before", "after", "flatten"),
    [
        ("adamw", "layers", "layers", False),
        ("shampoo", "layers", "layers", True),
        ("shampoo", "layers", None, False),
        ("shampoo", None, None, False),
        ("shampoo", "ddp", "layers", False),
        ("muon", None, "layers", True),
        ("muon", "replicas", "ddp", False),
        ("adamw and muon", "layers", None, False),
    ],
)
def test_a_distributed_checkpoint_resumes_on_any_ranks(
    pair, tmp_path, optimizer, before, after, flatten
):
    def run(function, layout):
        arguments = (tmp_path, optimizer, layout, flatten)
        return pair(function, *arguments) if layout else function(*arguments)

    run(cases.train_and_save, before)
    assert_same_run(run(cases.load_and_train, after), one_process(optimizer))


def test_a_full_state_dict_resumes_once_it_is_consolidated(pair):
    run = pair(cases.resume_from_a_full_state_dict, "shampoo", consolidate=True)
    assert_same_run(run, one_process("shampoo"))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("projection", "DTensor.*fully_shard"),
        ("columns", r"first dimension.*Shard\(dim=1\)"),
        ("partly", "sharded and unsharded"),
        ("other ranks", "process_group"),
    ],
)
def test_unsupported_sharding_is_refused(pair, case, message):
    with pytest.raises(UserError, match=message):
        pair(cases.misuse, case)


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    group = RankGroup(1, tmp_path_factory, "cuda:0")
    yield group
    group.close()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("optimizer", "offload"),
    [(torch.optim.AdamW, False), (torch.optim.AdamW, True), (Muon, False), (Shampoo, False)],
)
def test_the_kernels_run_under_mixed_precision(gpu, optimizer, offload):
    losses, revived = gpu(cases.train_on_gpu, optimizer, sharded=True, offload=offload)
    expected_losses, expected = gpu(cases.train_on_gpu, optimizer, sharded=False, offload=False)
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(expected_losses, rel=0.05)
    torch.testing.assert_close(revived, expected, rtol=0, atol=1e-5)
