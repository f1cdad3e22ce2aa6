"""That the benchmarks measure the right thing and check it. No test judges a time."""

import importlib
import json
import shutil

import numpy as np
import pytest
import torch
from training_cases import smoke
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.bench.ops import ffn
from sparsetrain.bench.ops.layers import read_masks, synthetic_layer
from sparsetrain.cli.main import app

SMALL = ["--tokens", "256", "--hidden", "64"]


def bench(*arguments):
    return json.loads(
        CliRunner()
        .invoke(app, ["bench", *map(str, arguments), "--json"], catch_exceptions=False)
        .stdout
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    smoke(folder, "sparsity.path=sparse")
    return folder


def test_synthetic_firing_is_heavy_tailed():
    layer = synthetic_layer(2048, 128, 2048, 20, True, torch.device("cpu"))
    fires = (layer.x @ layer.gate.T > 0).float()
    assert fires.sum(1).mean() == pytest.approx(20, rel=0.1)
    assert fires.sum(0).max() > 8 * fires.sum(0).mean()
    assert fires.sum(1).max() > 3 * 20


@pytest.mark.parametrize("gated", ["--gated", "--no-gated"])
def test_synthetic_layers(gated):
    report = bench("ffn", *SMALL, "--neurons", 256, "--nonzeros", 4, "--nonzeros", 64, gated)
    assert [row["nonzeros"] for row in report["rows"]] == pytest.approx([4, 64], rel=0.1)
    assert report["correct"]
    assert all(
        row["training_speedup"] == row["training_dense_ms"] / row["training_sparse_ms"]
        for row in report["rows"]
    )


def test_recorded_masks(tmp_path):
    fires = np.random.default_rng(0).random((256, 256)) < 0.02
    np.savez(tmp_path / "masks.npz", first=np.packbits(fires, axis=1))
    (row,) = bench("ffn", *SMALL, "--masks", tmp_path / "masks.npz")["rows"]
    assert (row["layer"], row["nonzeros"]) == (
        "first",
        pytest.approx(fires.sum(1).mean(), rel=0.02),
    )
    (row,) = bench("ffn", *SMALL, "--masks", tmp_path / "masks.npz", "--nonzeros", 16)["rows"]
    assert (row["layer"], row["nonzeros"]) == (
        "first × 3",
        pytest.approx(256 * (1 - 0.98**3), rel=0.1),
    )
    np.savez(tmp_path / "masks.npz", first=fires)
    with pytest.raises(UserError, match="packbits"):
        bench("ffn", "--masks", tmp_path / "masks.npz")


def test_damaged_and_oversized_masks(tmp_path, monkeypatch):
    np.savez_compressed(
        file := tmp_path / "masks.npz", first=np.packbits(torch.rand(64, 64) < 0.05, axis=1)
    )
    whole = file.read_bytes()
    for harmed in (b"", b"some text", whole[:100], whole[:70] + b"\xff" * 20 + whole[90:]):
        file.write_bytes(harmed)
        with pytest.raises(UserError, match=r"as an \.npz file: (?!.*pickle)"):
            next(read_masks(file, None, torch.device("cpu")))
    file.write_bytes(whole)
    monkeypatch.setattr("sparsetrain.bench.ops.layers._MAX_MASK_BYTES", 512)
    with pytest.raises(UserError, match="limit of 512 bytes"):
        next(read_masks(file, None, torch.device("cpu")))


def test_a_dropped_entry_fails_the_benchmark(monkeypatch):
    def lossy(x, gate, up, down):
        return ffn.dense_ffn(x, gate, up, down * (torch.arange(len(up), device=x.device) > 3))

    monkeypatch.setattr(ffn, "sparse_ffn", lossy)
    with pytest.raises(UserError, match="Wrong result"):
        bench("ffn", *SMALL, "--neurons", 256, "--nonzeros", 64)


def test_a_runs_layers(run):
    report = bench("ffn", run, "--tokens", 256)
    assert ([row["layer"] for row in report["rows"]], report["neurons"]) == (
        ["layer 0", "layer 1"],
        256,
    )


def test_whole_steps_use_the_checkpoint_and_leave_the_run_alone(run):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    trained, fresh = (
        bench("train", source, "train.accelerator=cpu", "--steps", 2) for source in (run, "smoke")
    )
    assert (trained["correct"], trained["sparse_layers"], fresh["sparse_layers"]) == (True, 2, 0)
    assert trained["rows"][1]["loss"] < fresh["rows"][1]["loss"] - 0.2
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_forward_pass_is_sparse_and_checked(run, monkeypatch, precision):
    arguments = (
        "forward",
        run,
        "train.accelerator=cpu",
        f"train.precision={precision}",
        "--steps",
        2,
    )
    report = bench(*arguments)
    assert report["correct"]
    assert 0 < report["nonzeros"] < 256
    assert "energy_ratio" not in report
    block = importlib.import_module("sparsetrain.nn.sparse_ffn")
    monkeypatch.setattr(
        block, "sparse_ffn", lambda x, g, u, d, **more: block.dense_ffn(x, g, u, -9 * d, **more)
    )
    with pytest.raises(UserError, match="losses differ"):
        bench(*arguments)


def test_a_checkpoint_is_measured_only_in_its_own_run(run, tmp_path):
    checkpoint = max(run.glob("checkpoints/*.ckpt"))
    assert bench("ffn", checkpoint, "--tokens", 64, "--device", "cpu")["correct"]
    smoke(tmp_path, "train.steps=1")
    shutil.copy(checkpoint, tmp_path / "checkpoints")
    with pytest.raises(UserError, match="another run"):
        bench("ffn", tmp_path)
