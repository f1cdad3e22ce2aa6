"""The sparse FFN's benchmarks: `bench ffn`, `train` and `forward`. No test judges a time."""

import importlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from training_cases import smoke
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.atlas.synthetic_ffn import synthetic_inputs
from sparsetrain.bench.ops import ffn, ffn_inputs
from sparsetrain.cli.main import app
from sparsetrain.compat import torch_internals
from sparsetrain.ops import fp8
from sparsetrain.training.module import LanguageModel

CPU = torch.device("cpu")
SMALL = ["--tokens", "256", "--hidden", "64"]


def bench(*arguments):
    command = ["bench", *map(str, arguments), "--json"]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    smoke(folder, "sparsity.path=sparse")
    return folder


def test_synthetic_firing_is_heavy_tailed():
    inputs = synthetic_inputs(2048, 128, 2048, nonzeros=20, gated=True, device=CPU)
    mask = (inputs.x @ inputs.gate.T > 0).float()
    per_token = mask.sum(1)
    per_neuron = mask.sum(0)
    assert per_token.mean() == pytest.approx(20, rel=0.1)
    assert per_neuron.max() > 8 * per_neuron.mean()
    assert per_token.max() > 3 * 20


@pytest.mark.parametrize("gated", ["--gated", "--no-gated"])
def test_synthetic_ffns_have_the_requested_nonzeros(gated):
    report = bench("ffn", *SMALL, "--neurons", 256, "--nonzeros", 4, "--nonzeros", 64, gated)
    assert [row["nonzeros"] for row in report["rows"]] == pytest.approx([4, 64], rel=0.1)
    assert report["correct"]
    for row in report["rows"]:
        assert row["training_speedup"] == row["training_dense_ms"] / row["training_sparse_ms"]


def test_both_sides_compute_squared_relu_if_asked_or_if_the_run_does(tmp_path, monkeypatch):
    outputs = []

    def run_once(functions, device, repeats):
        outputs.append([function()[0].detach() for function in functions])
        return [1.0, 1.0]

    monkeypatch.setattr(ffn, "median_ms", run_once)
    smoke(tmp_path, "model.activation=relu2", "model.gated=false", "train.steps=1")
    for source in ([*SMALL, "--nonzeros", 4, "--activation", "relu2"], [tmp_path, "--tokens", 64]):
        outputs.clear()
        report = bench("ffn", *source)
        assert (report["activation"], report["correct"]) == ("relu2", True)
        torch.testing.assert_close(*outputs[0])
    for source, message in (([tmp_path], "own activation"), ([], "'gelu'")):
        with pytest.raises(UserError, match=message):
            bench("ffn", *source, "--activation", "relu" if source else "gelu")


def test_ffns_are_fitted_to_recorded_masks(tmp_path):
    file = tmp_path / "masks.npz"
    mask = np.random.default_rng(0).random((256, 256)) < 0.02
    np.savez(file, first=np.packbits(mask, axis=1))
    (row,) = bench("ffn", *SMALL, "--masks", file)["rows"]
    assert row["layer"] == "first"
    assert row["nonzeros"] == pytest.approx(mask.sum(1).mean(), rel=0.02)

    (row,) = bench("ffn", *SMALL, "--masks", file, "--nonzeros", 16)["rows"]
    assert row["layer"] == "first × 3"
    assert row["nonzeros"] == pytest.approx(256 * (1 - 0.98**3), rel=0.1)

    np.savez(file, first=mask)
    with pytest.raises(UserError, match="packbits"):
        bench("ffn", "--masks", file)


def test_damaged_and_oversized_masks_are_refused(tmp_path, monkeypatch):
    file = tmp_path / "masks.npz"
    np.savez_compressed(file, first=np.packbits(torch.rand(64, 64) < 0.05, axis=1))
    intact = file.read_bytes()
    for damaged in (b"", b"some text", intact[:100], intact[:70] + b"\xff" * 20 + intact[90:]):
        file.write_bytes(damaged)
        # The message must not pass on NumPy's advice to allow pickles.
        with pytest.raises(UserError, match=r"\.npz file: (?!.*pickle)"):
            next(ffn_inputs.read_masks(file, None, CPU))

    file.write_bytes(intact)
    monkeypatch.setattr(ffn_inputs, "_MAX_MASK_BYTES", 512)
    with pytest.raises(UserError, match="512 bytes"):
        next(ffn_inputs.read_masks(file, None, CPU))


def test_dropped_entries_fail_the_benchmark(monkeypatch):
    def drop_four_neurons(x, gate, up, down, **options):
        kept = torch.arange(len(up), device=x.device) > 3
        return ffn.dense_ffn(x, gate, up, down * kept, **options)

    monkeypatch.setattr(ffn, "sparse_ffn", drop_four_neurons)
    with pytest.raises(UserError, match="Wrong result"):
        bench("ffn", *SMALL, "--neurons", 256, "--nonzeros", 64)


def test_each_ffn_of_a_run_is_measured(run):
    report = bench("ffn", run, "--tokens", 256)
    assert [row["layer"] for row in report["rows"]] == ["layer 0", "layer 1"]
    assert report["neurons"] == 256


def test_a_run_is_scaled_up_at_the_same_firing_rates(tmp_path):
    smoke(tmp_path, "train.steps=1", "model.layers=1")
    # A GPU would round to bf16, which changes the sign of some pre-activations near zero.
    arguments = ["ffn", tmp_path, "--tokens", 128, "--device", "cpu"]
    plain = bench(*arguments)
    scaled = bench(*arguments, "--scale", 2)
    assert [scaled[key] for key in ("hidden", "neurons")] == [128, 512]
    # About half of the 256 neurons still fire.
    nonzeros = plain["rows"][0]["nonzeros"]
    assert 112 < nonzeros < 144
    assert scaled["rows"][0]["nonzeros"] == pytest.approx(2 * nonzeros, rel=1e-4)
    assert scaled["correct"]


def test_training_steps_use_the_checkpoint_and_leave_the_run_alone(run):
    def modification_times():
        return {path: path.stat().st_mtime_ns for path in run.rglob("*")}

    before = modification_times()
    trained = bench("train", run, "train.accelerator=cpu", "--steps", 2)
    untrained = bench("train", "smoke", "train.accelerator=cpu", "--steps", 2)
    assert trained["correct"]
    assert trained["sparse_layers"] == 2
    assert untrained["sparse_layers"] == 0
    assert trained["rows"][1]["loss"] < untrained["rows"][1]["loss"] - 0.2
    assert modification_times() == before


def test_a_micro_batch_is_timed_without_the_optimizer(run, monkeypatch):
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr("sparsetrain.common.timing.time", clock)
    monkeypatch.setattr("sparsetrain.bench.models.train._WARMUP_STEPS", 1)

    def charge(name, seconds):
        method = getattr(LanguageModel, name)

        def charged(*args, **kwargs):
            clock.seconds += seconds
            return method(*args, **kwargs)

        monkeypatch.setattr(LanguageModel, name, charged)

    charge("forward", 1)
    charge("backward", 2)
    charge("configure_gradient_clipping", 10)
    sizes = ["data.seq_len=4", "train.batch_size=4", "train.micro_batch_size=2"]
    report = bench("train", run, "train.accelerator=cpu", *sizes, "--steps", 2)
    for row in report["rows"]:
        assert (row["ms_per_micro_batch"], row["ms_per_step"]) == (3000, 16000)


@pytest.mark.parametrize(
    ("overrides", "largest_error"),
    [
        ("sparsity.coefficient=1", 1e-4),
        ("train.precision=bf16 train.micro_batch_size=4", 0.02),
        ("train.strategy=zero2 train.micro_batch_size=4", 1e-4),
    ],
)
def test_a_wrong_gradient_fails_the_training_benchmark(run, monkeypatch, overrides, largest_error):
    monkeypatch.setattr("sparsetrain.bench.models.train._WARMUP_STEPS", 2)
    options = ["train.accelerator=cpu", "data.seq_len=16", *overrides.split(), "--steps", 1]
    assert bench("train", run, *options)["gradient_norm_error"] < largest_error

    ffn_module = importlib.import_module("sparsetrain.nn.sparse_ffn")

    def wrong_ffn(x, parameters, *_):
        gate, up, down = parameters[:3]
        same_gate = gate + 0.2 * (gate - gate.detach())  # Its gradient is a fifth too large.
        return ffn_module.dense_ffn(x, same_gate, up, down)

    monkeypatch.setattr(ffn_module, "run_sparse_path", wrong_ffn)
    with pytest.raises(UserError, match=r"Wrong result.*gradient.*gate_proj"):
        bench("train", run, *options)


def test_fp8_adds_a_dense_and_a_sparse_row_which_are_checked_too(run, monkeypatch):
    monkeypatch.setattr("sparsetrain.bench.models.train._WARMUP_STEPS", 1)
    options = ["train.accelerator=cpu", "data.seq_len=4", "train.fp8=true", "--steps", 1]
    report = bench("train", run, *options)
    assert [row["ffn"] for row in report["rows"]] == ["relu", "sparse", "relu_fp8", "sparse_fp8"]
    dense, _, dense_fp8, sparse_fp8 = (row["ms_per_step"] for row in report["rows"])
    assert report["fp8_speedup"] == min(dense, dense_fp8) / sparse_fp8
    assert report["fp8_speedup_over_relu"] == dense / sparse_fp8
    assert report["gradient_norm_error"] < 1e-4 < report["fp8_gradient_norm_error"]
    assert report["rows"][2]["loss"] != report["rows"][3]["loss"]

    matmul = torch_internals.fp8_matmul

    def wrong_in_backward(*arguments, fast_accumulation):
        return matmul(*arguments) * (1 if fast_accumulation else 1.2)

    monkeypatch.setattr(torch_internals, "fp8_matmul", wrong_in_backward)
    with pytest.raises(UserError, match=r"Wrong result.*gradient.*_fp8"):
        bench("train", run, *options)


@pytest.mark.parametrize(
    "case", ["model.gated=true", "model.gated=false", "train.strategy=zero2 train.precision=bf16"]
)
def test_the_rounding_of_the_weights_is_no_error_of_an_fp8_row(monkeypatch, case):
    def round_only_the_weights(x, dtype, bound):
        return x, torch.ones(())

    def exact_gradients(matrix, scale, dtype, transpose):
        return [matrix / scale, matrix.T / scale]

    def exact_matmul(a, b, a_scale, b_scale, dtype, fast_accumulation):
        return (a.float() @ b.float() * a_scale * b_scale).to(dtype)

    monkeypatch.setattr(fp8, "_quantize", round_only_the_weights)
    monkeypatch.setattr(fp8, "_casts", exact_gradients)
    monkeypatch.setattr(torch_internals, "fp8_matmul", exact_matmul)
    monkeypatch.setattr("sparsetrain.bench.models.train._WARMUP_STEPS", 1)
    options = ["train.accelerator=cpu", "data.seq_len=4", "train.fp8=true", *case.split()]
    report = bench("train", "smoke", *options, "--steps", 1)
    assert report["fp8_gradient_norm_error"] < 2e-3


def test_fp8_is_refused_at_once_if_the_dense_baseline_does_not_fit_it():
    with pytest.raises(UserError, match=r"train\.fp8.*16.*gate_proj is 200 × 64"):
        bench("train", "smoke", "train.fp8=true", "model.intermediate_size=200")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_forward_pass_is_sparse_and_checked(run, monkeypatch, precision):
    options = ["train.accelerator=cpu", f"train.precision={precision}", "--steps", 2]
    report = bench("forward", run, *options)
    assert report["correct"]
    assert 0 < report["nonzeros"] < 256
    assert "energy_ratio" not in report

    ffn_module = importlib.import_module("sparsetrain.nn.sparse_ffn")

    def wrong_ffn(x, parameters, *_):
        gate, up, down = parameters[:3]
        return ffn_module.dense_ffn(x, gate, up, -9 * down)

    monkeypatch.setattr(ffn_module, "run_sparse_path", wrong_ffn)
    with pytest.raises(UserError, match=r"Wrong result.*losses"):
        bench("forward", run, *options)


def test_a_checkpoint_is_measured_only_in_its_own_run(run, tmp_path):
    checkpoint = max(run.glob("checkpoints/*.ckpt"))
    assert bench("ffn", checkpoint, "--tokens", 64, "--device", "cpu")["correct"]
    smoke(tmp_path, "train.steps=1")
    shutil.copy(checkpoint, tmp_path / "checkpoints")
    with pytest.raises(UserError, match=rf"{checkpoint.name}.*(another|different) run"):
        bench("ffn", tmp_path)
