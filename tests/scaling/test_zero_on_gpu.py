"""Each strategy on one GPU, through the kernels."""

import pytest
import rank_cases as cases
import torch
from rank_cases import twisted, under
from rank_group import RankGroup
from training_cases import column, last_checkpoint, weights

pytestmark = pytest.mark.gpu

ON_GPU = [
    *("train.accelerator=gpu", "train.compile=false", "model.hidden_size=128", "data.seq_len=64"),
    *("sparsity.coefficient=0.002", "optim.lr=1e-3", "train.steps=20"),
]


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    group = RankGroup(1, tmp_path_factory, "cuda:0")
    yield group
    group.close()


@pytest.fixture(scope="module")
def dense(tmp_path_factory, gpu):
    return gpu(twisted, tmp_path_factory.mktemp("dense"), *ON_GPU, "sparsity.path=dense")[0]


@pytest.mark.parametrize(
    "case",
    [
        "ddp",
        "zero1",
        "zero2",
        "zero3",
        "zero1 train.micro_batch_size=4",
        "zero2 train.micro_batch_size=4",
        "zero3 train.micro_batch_size=4 train.activation_checkpointing=true",
        "zero1 train.offload=true",
        "zero2 train.offload=true train.micro_batch_size=4",
        "zero3 train.offload=true",
        "zero3 train.compile=true",
        "zero3 train.compile=true train.activation_checkpointing=true",
    ],
)
def test_the_kernels_give_the_dense_curve_and_the_run_continues(tmp_path, gpu, dense, case):
    strategy, *extra = case.split()
    overrides = [
        *ON_GPU,
        *under(strategy, tmp_path, overlap_comm=True),
        *extra,
    ]  # as on several ranks
    twists = [cases.kernels_only, cases.sparse_wins]
    table, dtypes = gpu(twisted, tmp_path, *overrides, twists=twists)
    assert len(dtypes) >= 2 * 18
    assert set(dtypes) == {torch.bfloat16}
    assert column(table, "train/loss") == pytest.approx(column(dense, "train/loss"), rel=3e-3)
    assert column(table, "train/l1") == pytest.approx(column(dense, "train/l1"), rel=0.03)
    assert column(table, "train/grad_norm") == pytest.approx(
        column(dense, "train/grad_norm"), rel=0.05
    )
    whole = weights(tmp_path)
    (tmp_path / "checkpoints/step-00000020.ckpt").rename(tmp_path / "aside")
    continued, _ = gpu(twisted, tmp_path, *overrides, twists=twists)
    assert column(continued, "train/loss") == pytest.approx(column(table, "train/loss"), rel=3e-4)
    torch.testing.assert_close(weights(tmp_path), whole, rtol=0, atol=3e-4)


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_fp16_keeps_its_loss_scale(tmp_path, gpu, dense, strategy):
    overrides = [
        *ON_GPU,
        *under(strategy, tmp_path),
        "train.precision=fp16",
        "sparsity.path=sparse",
    ]
    table, dtypes = gpu(twisted, tmp_path, *overrides, twists=[cases.kernels_only])
    assert set(dtypes) == {torch.float16}
    assert column(table, "train/loss") == pytest.approx(column(dense, "train/loss"), rel=0.02)
    gpu(twisted, tmp_path, *overrides, "train.steps=22")
    assert last_checkpoint(tmp_path)["optimizer_states"][0]["zero_loss_scale"]["cur_iter"] == 22


@pytest.mark.parametrize("case", ["zero1", "zero2 train.offload=true", "zero3 train.offload=true"])
def test_revival_reaches_the_weights_on_the_gpu(tmp_path, gpu, case):
    strategy, *extra = case.split()
    frozen = [*ON_GPU, "optim.lr=0", "data.seq_len=1", "train.batch_size=2", "train.steps=4"]
    reviving = [
        *frozen,
        "sparsity.revive=true",
        "sparsity.revive_strength=1",
        "sparsity.dead_after_tokens=1",
    ]
    expected, _ = gpu(twisted, tmp_path / "alone", *reviving)
    table, _ = gpu(twisted, tmp_path / "zero", *reviving, *under(strategy, tmp_path), *extra)
    gates = [
        weights(tmp_path / run)["model.model.layers.0.mlp.gate_proj.weight"]
        for run in ("alone", "zero")
    ]
    assert (
        torch.isclose(*gates, rtol=0.01, atol=1e-6).all(1).float().mean() > 0.95
    )  # rounding flips a few neurons
    assert column(table, "train/l1") == pytest.approx(column(expected, "train/l1"), rel=0.03)
    assert min(column(table, "sparsity/dead")) > 0.05


def test_hosts_talk_beside_nccl(gpu):
    assert gpu(cases.gather_between_hosts) == ["word"]


@pytest.mark.parametrize(
    "case", ["ddp", "zero1", "zero3", "auto train.precision=fp16", "zero2 train.precision=fp16"]
)
def test_shampoo_gives_one_curve_and_continues(tmp_path, gpu, case):
    strategy, *extra = case.split()
    shampoo = [
        *ON_GPU,
        "optim.name=shampoo",
        "optim.block_size=128",
        "sparsity.path=dense",
        "train.steps=10",
    ]
    expected, _ = gpu(twisted, tmp_path / "fp32", *shampoo, "train.precision=fp32")
    overrides = [*shampoo, f"train.strategy={strategy}", *extra]
    table, _ = gpu(twisted, tmp_path, *overrides)
    assert column(table, "train/loss") == pytest.approx(
        column(expected, "train/loss"), rel=0.03 if extra else 5e-3
    )
    assert table[-1]["shampoo/root_failures"] == 0
    (tmp_path / "checkpoints/step-00000010.ckpt").rename(tmp_path / "aside")
    continued, _ = gpu(twisted, tmp_path, *overrides)
    assert column(continued, "train/loss") == pytest.approx(column(table, "train/loss"), rel=1e-3)
