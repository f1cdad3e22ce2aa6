"""Every strategy, on two CPU ranks, computes what one process does."""

import functools
import json

import pytest
import rank_cases as cases
import torch
from rank_cases import STRATEGIES, strategy_overrides, train_patched
from training_cases import assert_same_weights, column, saved_optimizer_state, saved_weights

from sparsetrain import UserError

COMMON = [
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
    "sparsity/nonzeros",
    "nonzeros/layer_01",
    "sparsity/coefficient",
]
UNCLIPPED = ("train.clip=0", "optim.lr=0.1")


@pytest.fixture(scope="module")
def single_process(tmp_path_factory):
    """A function that returns the metrics and the folder of a dense-path run in one process."""

    @functools.cache
    def run(*overrides, patches=()):
        folder = tmp_path_factory.mktemp("single")
        return train_patched(folder, *COMMON, "sparsity.path=dense", *overrides, patches=patches)[
            0
        ], folder

    return run


def assert_same_run(metrics, folder, reference, weights_atol):
    expected, reference_folder = reference
    assert column(metrics, "step") == column(expected, "step")
    for name in COMPARED:
        assert column(metrics, name) == pytest.approx(column(expected, name), rel=2e-4), name
    assert_same_weights(folder, reference_folder, atol=weights_atol)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("micro_batch", [4, 1])
def test_unclipped_sgd_matches_one_process(tmp_path, pair, single_process, strategy, micro_batch):
    overrides = [
        *COMMON,
        *UNCLIPPED,
        *strategy_overrides(strategy, tmp_path),
        f"train.micro_batch_size={micro_batch}",
    ]
    metrics, _ = pair(
        train_patched, tmp_path, *overrides, "sparsity.path=sparse", patches=[cases.use_sgd]
    )
    assert_same_run(metrics, tmp_path, single_process(*UNCLIPPED, patches=(cases.use_sgd,)), 1e-5)
    assert set(column(metrics, "sparsity/sparse_layers")) == {2}


def test_gradients_of_cached_casts_are_summed_over_the_ranks(tmp_path, pair, single_process):
    bf16 = (*UNCLIPPED, "train.precision=bf16")
    overrides = [
        *COMMON,
        *bf16,
        *strategy_overrides("ddp", tmp_path),
        "train.micro_batch_size=1",
        "sparsity.path=dense",
    ]
    metrics, _ = pair(train_patched, tmp_path, *overrides, patches=[cases.use_sgd])
    expected, folder = single_process(*bf16, patches=(cases.use_sgd,))
    assert column(metrics, "train/grad_norm") == pytest.approx(
        column(expected, "train/grad_norm"), rel=0.02
    )
    assert_same_weights(tmp_path, folder, atol=1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fp8_matches_one_process_after_a_resume(tmp_path, pair, single_process, strategy):
    fp8 = (*UNCLIPPED, "train.fp8=true", "optim.final_lr_fraction=1", "train.steps=2")
    overrides = [*COMMON, *fp8, *strategy_overrides(strategy, tmp_path), "train.micro_batch_size=2"]
    pair(train_patched, tmp_path, *overrides, "train.steps=1", patches=[cases.use_sgd])
    metrics, _ = pair(train_patched, tmp_path, *overrides, patches=[cases.use_sgd])
    expected, folder = single_process(*fp8, patches=(cases.use_sgd,))
    for name in ("train/loss", "train/grad_norm"):
        assert column(metrics, name) == pytest.approx(column(expected, name), rel=2e-4), name
    assert_same_weights(tmp_path, folder, atol=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clipped_adamw_with_a_sparsity_target_and_a_path_switch_matches(
    tmp_path, pair, single_process, strategy
):
    steered = (
        "train.clip=0.1",
        "sparsity.coefficient=null",
        "sparsity.warmup_steps=0",
        "optim.eps=1e-5",
    )
    overrides = [
        *COMMON,
        *steered,
        *strategy_overrides(strategy, tmp_path, stage3_prefetch_bucket_size=2000),
    ]
    metrics, _ = pair(
        train_patched,
        tmp_path,
        *overrides,
        "train.micro_batch_size=2",
        patches=[cases.make_sparse_path_win],
    )
    assert_same_run(metrics, tmp_path, single_process(*steered), 2e-5)
    assert column(metrics, "sparsity/sparse_layers") == [0, 0, 2, 2, 2, 2]
    assert min(column(metrics, "train/grad_norm")) > 0.1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_coefficient_for_each_layer_matches_after_a_resume(
    tmp_path, pair, single_process, strategy
):
    steered = (
        "sparsity.coefficient=null",
        "sparsity.warmup_steps=0",
        "sparsity.per_layer=true",
        "optim.eps=1e-5",
        "optim.final_lr_fraction=1",  # so that the schedule does not depend on train.steps
    )
    overrides = [*COMMON, *steered, *strategy_overrides(strategy, tmp_path)]
    pair(train_patched, tmp_path, *overrides, "train.steps=3")
    metrics, _ = pair(train_patched, tmp_path, *overrides)
    reference = single_process(*steered)
    assert_same_run(metrics, tmp_path, reference, 2e-5)
    names = ["coefficient/layer_00", "coefficient/layer_01"]
    for name in names:
        assert column(metrics, name) == pytest.approx(column(reference[0], name), rel=2e-5)
    assert metrics[-1][names[0]] != metrics[-1][names[1]]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_update_is_clipped_and_the_logged_norm_is_not(tmp_path, pair, single_process, strategy):
    one_step = ("train.steps=1", "optim.warmup_steps=1", "train.clip=0.01")
    overrides = [
        *COMMON,
        *one_step,
        *strategy_overrides(strategy, tmp_path),
        "train.micro_batch_size=2",
        "optim.lr=1",
    ]
    metrics, _ = pair(train_patched, tmp_path, *overrides, patches=[cases.use_sgd])
    before = saved_weights(single_process(*one_step, "optim.lr=0")[1])
    after = saved_weights(tmp_path)
    update = [after[name] - before[name] for name in after if "lm_head" not in name]
    assert torch.nn.utils.get_total_norm(update) == pytest.approx(0.01, rel=1e-3)
    assert metrics[0]["train/grad_norm"] > 0.1


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("gated", ["model.gated=true", "model.gated=false"])
def test_ranks_may_take_different_paths(tmp_path, pair, single_process, strategy, gated):
    overrides = [
        *COMMON,
        *UNCLIPPED,
        gated,
        *strategy_overrides(strategy, tmp_path),
        "sparsity.path=dense",
    ]
    metrics, _ = pair(
        train_patched, tmp_path, *overrides, patches=[cases.use_sgd, cases.mix_paths_across_ranks]
    )
    assert_same_run(
        metrics, tmp_path, single_process(*UNCLIPPED, gated, patches=(cases.use_sgd,)), 1e-5
    )


@pytest.mark.parametrize(
    ("strategy", "extra"),
    [
        ("ddp", "train.activation_checkpointing=true"),
        ("zero2", "train.activation_checkpointing=true"),
        ("zero3", "train.activation_checkpointing=true"),
        ("ddp", "train.recompute_dense_path=true"),
        ("zero3", "train.recompute_dense_path=true"),
        ("ddp", "train.compile=true"),
        ("zero2", "train.compile=true"),
        ("zero3", "train.compile=true"),
        ("zero1", "train.offload=true"),
        ("zero2", "train.offload=true"),
        ("zero3", "train.offload=true"),
    ],
)
def test_checkpointing_compilation_and_offload_change_no_result(
    tmp_path, pair, single_process, strategy, extra
):
    overrides = [
        *COMMON,
        *UNCLIPPED,
        *strategy_overrides(strategy, tmp_path),
        extra,
        "train.micro_batch_size=2",
        "sparsity.path=dense",
    ]
    metrics, _ = pair(
        train_patched, tmp_path, *overrides, patches=[cases.use_sgd, cases.mix_paths_across_ranks]
    )
    assert_same_run(metrics, tmp_path, single_process(*UNCLIPPED, patches=(cases.use_sgd,)), 1e-5)


@pytest.mark.parametrize(
    ("strategy", "recompute"), [("ddp", False), ("zero2", True), ("zero3", False)]
)
def test_all_layers_share_one_graph_for_each_path(tmp_path, pair, strategy, recompute):
    overrides = [
        *strategy_overrides(strategy, tmp_path),
        "model.layers=3",
        "train.micro_batch_size=2",
    ]
    overrides.append(f"train.activation_checkpointing={recompute}")
    graphs, graph_breaks = pair(cases.count_graphs, tmp_path, *overrides)
    # There is one graph for each of the two paths, one for the final norm and one for the loss.
    assert graphs == 4
    assert graph_breaks == []


@pytest.mark.parametrize("compiled", ["false", "true"])
@pytest.mark.parametrize("recomputed", ["false", "true"])
def test_zero3_frees_gathered_weights_after_forward(tmp_path, pair, compiled, recomputed):
    overrides = [
        *strategy_overrides("zero3", tmp_path),
        f"train.compile={compiled}",
        f"train.recompute_dense_path={recomputed}",
        "train.micro_batch_size=2",
        "train.steps=3",
    ]
    _, records = pair(
        train_patched,
        tmp_path,
        *overrides,
        patches=[cases.record_live_weights, cases.mix_paths_across_ranks],
    )
    assert set(records[:6]) == {(0, 14)}


@pytest.mark.parametrize("case", ["fp32", "bf16", "pretrained", "offloaded"])
def test_zero3_shards_each_matrix_as_it_is_made_and_changes_no_result(
    tmp_path, pair, single_process, case
):
    one_step = ("train.steps=1", "optim.lr=0")
    _, initial = single_process(*one_step)
    options = {"offload_param": {"device": "cpu"}} if case == "offloaded" else {}
    overrides = [*COMMON, *one_step, *strategy_overrides("zero3", tmp_path, **options)]
    overrides += {
        "fp32": [],
        "bf16": ["train.precision=bf16"],
        "pretrained": [f"model.pretrained={initial}", "run.seed=1"],
        "offloaded": ["train.offload=true"],
    }[case]
    results = pair.each(
        train_patched, tmp_path / "run", *overrides, patches=[cases.record_whole_matrices]
    )
    assert [max(whole_matrices) for _, whole_matrices in results] == [1, 1]
    dtype = torch.bfloat16 if case == "bf16" else torch.float32
    expected = {name: weight.to(dtype).float() for name, weight in saved_weights(initial).items()}
    torch.testing.assert_close(saved_weights(tmp_path / "run"), expected, rtol=0, atol=0)

    whole, _ = pair(train_patched, tmp_path / "whole", *overrides, patches=[cases.build_whole])
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert column(results[0][0], name) == column(whole, name)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_revival_acts_on_shards_of_odd_size(tmp_path, pair, single_process, strategy):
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
    # With this threshold the biases stay gathered.
    zero = strategy_overrides(strategy, tmp_path, stage3_param_persistence_threshold=400)
    metrics, _ = pair(
        train_patched, tmp_path / "run", *COMMON, *reviving, *zero, "sparsity.path=sparse"
    )
    assert_same_run(metrics, tmp_path / "run", single_process(*reviving), 2e-5)
    assert column(metrics, "sparsity/dead") == column(single_process(*reviving)[0], "sparsity/dead")
    assert min(column(metrics, "sparsity/dead")) > 0
    torch.testing.assert_close(
        saved_optimizer_state(tmp_path / "run"),
        saved_optimizer_state(single_process(*reviving)[1]),
        rtol=1e-2,
        atol=1e-6,
    )


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
@pytest.mark.parametrize("micro_batch", [4, 1])
def test_zero_casts_the_weights_to_bf16_but_not_the_rope_frequencies(
    tmp_path, pair, single_process, strategy, micro_batch
):
    overrides = [
        *COMMON,
        *UNCLIPPED,
        *strategy_overrides(strategy, tmp_path),
        f"train.micro_batch_size={micro_batch}",
    ]
    patches = [cases.use_sgd, cases.record_dtypes]
    metrics, records = pair(
        train_patched,
        tmp_path,
        *overrides,
        "train.precision=bf16",
        "sparsity.path=sparse",
        patches=patches,
    )
    expected, _ = single_process(*UNCLIPPED, patches=(cases.use_sgd,))
    assert set(records) == {(torch.bfloat16, torch.float32)}
    assert column(metrics, "train/loss") == pytest.approx(column(expected, "train/loss"), rel=2e-3)
    assert column(metrics, "train/grad_norm") == pytest.approx(
        column(expected, "train/grad_norm"), rel=0.05
    )


def test_ranks_read_disjoint_data_of_uneven_size(tmp_path, pair):
    seven_sequences = ["data.max_tokens=129", "train.batch_size=2", "train.steps=7"]
    patches = [cases.record_sequences]
    results = pair.each(train_patched, tmp_path / "pair", *seven_sequences, patches=patches)
    _, sequences = train_patched(tmp_path / "single", *seven_sequences, patches=patches)
    assert [records for _, records in results] == [sequences[::2], sequences[1::2]]
    assert len(set(sequences[:7])) == len(set(sequences[7:])) == len(set(sequences)) == 7


def test_only_rank_0_logs_although_all_generate_the_samples(tmp_path, pair):
    wandb = ("wandb.mode=offline", "wandb.samples=1", "train.validate_every=3", "data.seq_len=8")
    metrics, _ = pair(train_patched, tmp_path, *strategy_overrides("zero3", tmp_path), *wandb)
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/table/val/*"))) == 2
    assert column(metrics, "step") == [1, 2, 3, 4, 5, 6]
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


@pytest.mark.parametrize(
    ("folders", "second", "message"),
    [
        ("ab", [], "Rank 1 .*run.dir"),
        ("aa", ["optim.lr=1"], "Rank 1 .*optim.lr"),
        ("aa", ["data.path={}"], "Rank 1 .*text"),
    ],
)
def test_ranks_that_disagree_about_the_run_are_refused(tmp_path, pair, folders, second, message):
    (tmp_path / "other.txt").write_text("other words " * 5000)
    overrides = [[], [override.format(tmp_path / "other.txt") for override in second]]
    with pytest.raises(UserError, match=message):
        pair(cases.train_with_per_rank_configs, [tmp_path / name for name in folders], overrides)
