"""Each strategy on one GPU, through the sparse kernels, with one rank and with two."""

import pytest
import rank_cases as cases
import torch
from rank_cases import strategy_overrides, train_patched
from rank_group import RankGroup
from training_cases import column, last_checkpoint, saved_weights

pytestmark = pytest.mark.gpu

ON_GPU = [
    "train.accelerator=gpu",
    "train.compile=false",
    "model.hidden_size=128",
    "data.seq_len=64",
    "sparsity.coefficient=0.002",
    "optim.lr=1e-3",
    "train.steps=20",
]


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    group = RankGroup(1, tmp_path_factory, "cuda:0")
    yield group
    group.close()


@pytest.fixture(scope="module")
def gloo_pair(tmp_path_factory):
    """Two ranks of their own, because DeepSpeed keeps the device type that it was imported with."""
    group = RankGroup(2, tmp_path_factory)
    yield group
    group.close()


@pytest.fixture(scope="module")
def dense_metrics(tmp_path_factory, gpu):
    return gpu(train_patched, tmp_path_factory.mktemp("dense"), *ON_GPU, "sparsity.path=dense")[0]


def assert_same_curves(metrics, dense_metrics):
    assert column(metrics, "train/loss") == pytest.approx(
        column(dense_metrics, "train/loss"), rel=3e-3
    )
    assert column(metrics, "train/l1") == pytest.approx(column(dense_metrics, "train/l1"), rel=0.03)
    assert column(metrics, "train/grad_norm") == pytest.approx(
        column(dense_metrics, "train/grad_norm"), rel=0.05
    )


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
def test_the_kernels_give_the_dense_loss_curve_and_the_run_resumes(
    tmp_path, gpu, dense_metrics, case
):
    strategy, *extra = case.split()
    # Overlap the communication, as a run on several ranks does.
    overrides = [*ON_GPU, *strategy_overrides(strategy, tmp_path, overlap_comm=True), *extra]
    patches = [cases.require_kernels, cases.make_sparse_path_win]
    metrics, dtypes = gpu(train_patched, tmp_path, *overrides, patches=patches)
    assert len(dtypes) >= 2 * 18
    assert set(dtypes) == {torch.bfloat16}
    assert_same_curves(metrics, dense_metrics)
    uninterrupted = saved_weights(tmp_path)
    (tmp_path / "checkpoints/step-00000020.ckpt").rename(tmp_path / "aside")
    resumed, _ = gpu(train_patched, tmp_path, *overrides, patches=patches)
    assert column(resumed, "train/loss") == pytest.approx(column(metrics, "train/loss"), rel=3e-4)
    torch.testing.assert_close(saved_weights(tmp_path), uninterrupted, rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    "case",
    [
        "ddp",
        "ddp train.micro_batch_size=2 train.compile=true train.recompute_dense_path=true",
        "zero1",
        "zero2 train.micro_batch_size=2",
        "zero3",
        "zero3 train.micro_batch_size=2 train.compile=true train.recompute_dense_path=true",
    ],
)
def test_two_ranks_that_share_the_gpu_give_the_dense_loss_curve_of_one(
    tmp_path, gloo_pair, dense_metrics, case
):
    strategy, *extra = case.split()
    overrides = [*ON_GPU, *strategy_overrides(strategy, tmp_path), *extra]
    patches = [cases.share_one_gpu, cases.require_kernels, cases.make_sparse_path_win]
    for metrics, dtypes in gloo_pair.each(train_patched, tmp_path, *overrides, patches=patches):
        assert len(dtypes) >= 2 * 18
        assert set(dtypes) == {torch.bfloat16}
        assert_same_curves(metrics, dense_metrics)


@pytest.mark.parametrize("case", ["ddp", "zero1", "zero2", "zero3", "zero3 train.compile=true"])
def test_fp8_follows_the_bf16_loss_curve(tmp_path, gpu, dense_metrics, case):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    strategy, *extra = case.split()
    overrides = [*ON_GPU, *strategy_overrides(strategy, tmp_path), *extra, "train.fp8=true"]
    overrides += ["train.micro_batch_size=4", "sparsity.path=sparse"]
    metrics, _ = gpu(train_patched, tmp_path, *overrides, patches=[cases.require_kernels])
    for name, tolerance in (("train/loss", 5e-3), ("train/grad_norm", 0.1)):
        assert column(metrics, name) == pytest.approx(column(dense_metrics, name), rel=tolerance)


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_fp16_keeps_its_loss_scale(tmp_path, gpu, dense_metrics, strategy):
    overrides = [
        *ON_GPU,
        *strategy_overrides(strategy, tmp_path),
        "train.precision=fp16",
        "sparsity.path=sparse",
    ]
    metrics, dtypes = gpu(train_patched, tmp_path, *overrides, patches=[cases.require_kernels])
    assert set(dtypes) == {torch.float16}
    assert column(metrics, "train/loss") == pytest.approx(
        column(dense_metrics, "train/loss"), rel=0.02
    )
    gpu(train_patched, tmp_path, *overrides, "train.steps=22")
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
    expected, _ = gpu(train_patched, tmp_path / "single", *reviving)
    metrics, _ = gpu(
        train_patched, tmp_path / "zero", *reviving, *strategy_overrides(strategy, tmp_path), *extra
    )
    gates = [
        saved_weights(tmp_path / run)["model.model.layers.0.mlp.gate_proj.weight"]
        for run in ("single", "zero")
    ]
    # Rounding changes whether a few neurons count as dead.
    assert torch.isclose(*gates, rtol=0.01, atol=1e-6).all(1).float().mean() > 0.95
    assert column(metrics, "train/l1") == pytest.approx(column(expected, "train/l1"), rel=0.03)
    assert min(column(metrics, "sparsity/dead")) > 0.05


def test_a_compiled_sparse_run_writes_text_samples_under_zero3(tmp_path, gpu):
    overrides = [*ON_GPU, "train.strategy=zero3", "train.compile=true", "sparsity.path=sparse"]
    overrides += ["wandb.mode=offline", "wandb.samples=2"]
    gpu(train_patched, tmp_path, *overrides, patches=[cases.require_kernels])
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/table/val/*"))) == 2


def test_the_gloo_group_works_beside_nccl(gpu):
    assert gpu(cases.gather_over_cpu_group) == ["word"]


@pytest.mark.parametrize(
    "case", ["ddp", "zero1", "zero3", "auto train.precision=fp16", "zero2 train.precision=fp16"]
)
def test_shampoo_gives_the_fp32_loss_curve_and_resumes(tmp_path, gpu, case):
    strategy, *extra = case.split()
    shampoo = [
        *ON_GPU,
        "optim.name=shampoo",
        "optim.block_size=128",
        "sparsity.path=dense",
        "train.steps=10",
    ]
    expected, _ = gpu(train_patched, tmp_path / "fp32", *shampoo, "train.precision=fp32")
    overrides = [*shampoo, f"train.strategy={strategy}", *extra]
    metrics, _ = gpu(train_patched, tmp_path, *overrides)
    assert column(metrics, "train/loss") == pytest.approx(
        column(expected, "train/loss"), rel=0.03 if extra else 5e-3
    )
    assert metrics[-1]["shampoo/root_failures"] == 0
    (tmp_path / "checkpoints/step-00000010.ckpt").rename(tmp_path / "aside")
    resumed, _ = gpu(train_patched, tmp_path, *overrides)
    assert column(resumed, "train/loss") == pytest.approx(column(metrics, "train/loss"), rel=1e-3)
