"""Whole runs on a GPU, through the sparse kernels."""

import gc

import pytest
import torch
from training_cases import column, smoke

from sparsetrain.training.module import LanguageModel

pytestmark = pytest.mark.gpu

ON_GPU = [
    "train.accelerator=gpu",
    "model.hidden_size=128",
    "sparsity.coefficient=0.002",
    "optim.lr=1e-3",
    "train.steps=20",
]


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.precision=bf16", "train.micro_batch_size=4"],
        ["train.precision=fp16", "train.compile=false", "train.activation_checkpointing=true"],
        ["train.precision=bf16", "model.gated=false"],
        ["train.precision=bf16", "model.qk_norm=true", "data.mask_documents=true"],
    ],
    ids=" ".join,
)
def test_both_paths_give_the_same_loss_curve(tmp_path, kernel_device, overrides):
    torch._dynamo.utils.counters.clear()
    sparse, dense = (
        smoke(tmp_path / path, *ON_GPU, *overrides, f"sparsity.path={path}")
        for path in ("sparse", "dense")
    )
    assert column(sparse, "train/loss") == pytest.approx(column(dense, "train/loss"), rel=3e-3)
    assert column(sparse, "train/l1") == pytest.approx(column(dense, "train/l1"), rel=0.03)
    assert sparse[-1]["train/loss"] < sparse[0]["train/loss"] - 0.3
    assert sparse[-1]["sparsity/sparse_layers"] == 2
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.parametrize("gated", ["true", "false"])
def test_with_activation_checkpointing_the_sparse_path_needs_no_more_memory(
    tmp_path, kernel_device, gated
):
    def peak_gib(path):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        unrelated = torch.cuda.memory_allocated()
        sizes = ["model.hidden_size=512", "model.intermediate_size=2048", "data.seq_len=1024"]
        batches = ["train.batch_size=16", "train.micro_batch_size=16", "train.steps=3"]
        keys = [f"model.gated={gated}", f"sparsity.path={path}", "train.precision=bf16"]
        keys += ["train.activation_checkpointing=true", "train.validation_sequences=1"]
        smoke(tmp_path / path, *ON_GPU, *sizes, *batches, *keys)
        return (torch.cuda.max_memory_allocated() - unrelated) / 2**30

    assert peak_gib("sparse") <= peak_gib("dense")


@pytest.mark.parametrize("path", ["auto", "sparse"])
def test_steps_that_are_not_logged_cause_no_host_sync(tmp_path, kernel_device, monkeypatch, path):
    original = LanguageModel.on_train_batch_start

    def forbid_syncs(self, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 2 <= self.global_step < 9 else "default")
        original(self, batch, batch_idx)

    monkeypatch.setattr(LanguageModel, "on_train_batch_start", forbid_syncs)
    try:
        metrics = smoke(
            tmp_path,
            *ON_GPU,
            f"sparsity.path={path}",
            "train.compile=false",
            "run.log_every=10",
            "run.save_every=10",
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert column(metrics, "step") == [1, 10, 20]


def test_a_run_resumes_on_the_gpu(tmp_path, kernel_device):
    overrides = [*ON_GPU, "train.compile=false", "sparsity.path=sparse"]
    uninterrupted = smoke(tmp_path, *overrides)
    (tmp_path / "checkpoints/step-00000020.ckpt").unlink()
    assert column(smoke(tmp_path, *overrides), "train/loss") == pytest.approx(
        column(uninterrupted, "train/loss"), rel=1e-3
    )
    (tmp_path / "checkpoints/step-00000020.ckpt").unlink()
    in_fp16 = smoke(tmp_path, *overrides, "train.precision=fp16")
    assert column(in_fp16, "train/grad_norm") == pytest.approx(
        column(uninterrupted, "train/grad_norm"), rel=0.05
    )


def test_a_compiled_sparse_run_writes_text_samples(tmp_path, kernel_device):
    smoke(tmp_path, *ON_GPU, "sparsity.path=sparse", "wandb.mode=offline", "wandb.samples=2")
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/table/val/*"))) == 2
