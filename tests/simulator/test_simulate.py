"""`sparsetrain simulate`, and the simulator behind it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pruned_cases import PATTERNS, pruned_matrix
from safetensors.torch import save_file
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.formats import RlcCsc
from sparsetrain.kernels.decode.spmspv import SpmspvBlockShape
from sparsetrain.simulator.decoder import (
    NO_ROW,
    bank_cycles,
    decode_rows,
    port_cycles,
    rows_by_lane,
    strip_extents,
)
from sparsetrain.simulator.estimate import SimulatedLayer
from sparsetrain.simulator.sm import GpuSpec, SimtCoreSpec, simulate
from sparsetrain.simulator.workload import sample_workload, schedule_strips

# Measured times on an H100, at shapes that the simulator was not fitted to.
HELD_OUT = json.loads(Path(__file__).with_name("spmspv-h100.json").read_text())["rows"]
SMALL = ("--size", "1024x128", "--sparsity", 0.5)


def run_simulate(*arguments):
    command = ["simulate", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def write_measurements(folder, rows):
    path = folder / "times.json"
    path.write_text(json.dumps({"rows": rows}))
    return path


@pytest.mark.parametrize("height", [5, 1024, 2100])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_decoder_finds_the_same_rows_as_the_format(pattern, height):
    weight = RlcCsc.from_dense(pruned_matrix(height, 24, pattern))
    starts, units = strip_extents(weight)
    rows = decode_rows(weight, starts.T.ravel(), units.T.ravel())
    expected_strips, expected_rows, _ = weight._entries(0, 24)
    assert np.nonzero(rows != NO_ROW)[0].tolist() == expected_strips.tolist()
    assert rows[rows != NO_ROW].tolist() == expected_rows.tolist()


@pytest.mark.parametrize(
    ("stride", "kernel_cycles", "interleaved_cycles", "one_port_cycles"),
    [(1, 4, 1, 1), (2, 2, 2, 2), (4, 1, 4, 4)],
)
def test_conflicts_follow_the_addresses(stride, kernel_cycles, interleaved_cycles, one_port_cycles):
    strided = np.arange(1024) * stride
    rows = np.where(strided < 1024, strided, NO_ROW)[None]
    kernel_rows = rows_by_lane(rows, 1, interleaved=False)[0, 0]
    interleaved_rows = rows_by_lane(rows, 1, interleaved=True)[0, 0]
    assert (bank_cycles(kernel_rows, interleaved=False) == kernel_cycles).all()
    assert (bank_cycles(interleaved_rows, interleaved=True) == interleaved_cycles).all()
    assert (port_cycles(interleaved_rows, ports=1) == one_port_cycles).all()
    assert (port_cycles(interleaved_rows, ports=2) == max(one_port_cycles // 2, 1)).all()


@pytest.mark.parametrize(
    ("bands", "columns", "sm_count"), [(5, 1000, 132), (3, 4000, 2), (1, 2, 132)]
)
def test_every_strip_is_scheduled_exactly_once(bands, columns, sm_count):
    active = (torch.rand(bands, columns) < 0.6).numpy()
    schedules = schedule_strips(active, SpmspvBlockShape(1, 12, 2, 2), sm_count)
    scheduled = [strips for schedule in schedules for scan in schedule for strips in scan]
    assert len(schedules) <= sm_count
    assert sorted(np.concatenate(scheduled)) == np.flatnonzero(active).tolist()


@pytest.fixture(scope="module")
def workload():
    layer = SimulatedLayer(outputs=2048, inputs=1024, sparsity=0.6, activation_sparsity=0.5)
    return layer.build_workload(GpuSpec(multiprocessors=4))


def test_each_cost_slows_the_core_when_memory_is_not_the_limit(workload):
    def core_us(**settings):
        return simulate(workload, GpuSpec(), SimtCoreSpec(**settings)).us

    kernel_us = simulate(workload, GpuSpec(), None).us
    best_us = core_us(register_share=1, decoders=4)
    assert core_us(steps_deleted=True) < best_us < kernel_us < core_us(register_share=1, stalls=4)
    assert best_us < core_us(register_share=0, decoders=4)
    assert best_us < core_us(register_share=1, decoders=4, ports=1)
    assert best_us < core_us(register_share=1, decoders=1)


def test_no_design_is_faster_than_the_memory(workload):
    gpu = GpuSpec(tb_per_s=0.01, streaming=1, fixed_us=0)
    reading_us = workload.total_bytes / 1e4
    for core in (None, SimtCoreSpec(), SimtCoreSpec(steps_deleted=True)):
        assert 1 <= simulate(workload, gpu, core).us / reading_us < 1.02


def test_a_sample_of_the_sms_stands_for_all():
    weight = RlcCsc.from_dense(pruned_matrix(1024, 2000))
    nonzero_inputs = np.arange(4000) % 2 == 0

    def simulated_us(sampled_sms):
        workload = sample_workload(weight, nonzero_inputs, sm_count=36, sampled_sms=sampled_sms)
        return simulate(workload, GpuSpec(tb_per_s=0.8), None).us

    assert simulated_us(12) == pytest.approx(simulated_us(36), rel=0.03)


def test_the_simulator_is_within_a_quarter_on_held_out_shapes(tmp_path):
    wanted = {("5120 × 5120", 0.5), ("5120 × 5120", 0.7), ("4096 × 11008", 0.7)}
    rows = [row for row in HELD_OUT if (row["layer"], row["sparsity"]) in wanted]
    report = json.loads(run_simulate("--against", write_measurements(tmp_path, rows), "--json"))
    assert len(report["rows"]) == 3
    assert report["worst_error"] < 0.25


def test_a_large_error_fails_the_check(tmp_path):
    mislabelled = HELD_OUT[0] | {"layer": "64 × 64"}
    with pytest.raises(UserError, match=r"25%.*1 of 1 rows"):
        run_simulate("--against", write_measurements(tmp_path, [mislabelled]))


def test_the_report_varies_one_setting_at_a_time():
    options = ("--stalls", 0, "--stalls", 9, "--register-share", 1, "--register-share", 0.25)
    rows = json.loads(run_simulate(*SMALL, *options, "--json"))["rows"]
    cores = [row for row in rows if row["design"] == "Sparse SIMT Core"]
    assert [(row["register_share"], row["stalls"]) for row in cores] == [(1, 0), (1, 9), (0.25, 0)]
    assert cores[0]["over_cublas"] > cores[1]["over_cublas"]
    assert min(rows, key=lambda row: row["us"])["design"] == "byte limit"
    table = run_simulate(*SMALL)
    assert all(words in table for words in ("estimated", "steps deleted", "A5000", "5.3"))


def test_a_models_layer_is_simulated_with_its_own_weights(tmp_path):
    tensors = {
        "a.up.weight": pruned_matrix(96, 64, "70% zeros"),
        "b.up.weight": pruned_matrix(96, 64),
        "norm.weight": torch.ones(4),
        "none.weight": torch.zeros(8, 8),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')

    output = run_simulate(tmp_path, "--layer", "a.up", "--activation-sparsity", 0, "--json")
    byte_limit = json.loads(output)["rows"][-1]
    entries = len(RlcCsc.from_dense(tensors["a.up.weight"])._values)
    assert byte_limit["layer"] == "96 × 64"
    assert byte_limit["sparsity"] == pytest.approx(0.7, abs=0.03)
    assert byte_limit["us"] == pytest.approx(entries * 2.5 / 3e6)

    for layer, facts in (
        ("up", "--layer up .* 2 layers"),
        ("p", "--layer p .* 0 layers"),
        ("norm", r"norm\.weight.*matrix"),
        ("none", r"none\.weight.*non-zeros"),
    ):
        with pytest.raises(UserError, match=facts):
            run_simulate(tmp_path, "--layer", layer)


@pytest.mark.parametrize(
    ("arguments", "facts"),
    [
        (("--sparsity", 0.5, "--sparsity", 50), "--sparsity.*not 50"),
        (("--activation-sparsity", 1), "--activation-sparsity.*below 1"),
        (("--register-share", 2), "--register-share.*0 to 1"),
        (("--stalls", "nan"), "--stalls.*nan"),
        (("--tb-per-s", 3000), "--tb-per-s.*3000"),
        (("--size", "5120"), "28672x7168.*'5120'"),
        (("--size", "99999x99999"), "99999 × 99999.*2³⁰ weights"),
        (("--layer", "up"), "MODEL and --layer"),
        (("folder", "--layer", "up", *SMALL), "--size and --sparsity"),
        (("--against", __file__), r"test_simulate\.py.*bench spmspv --json"),
        (("--against", __file__, *SMALL), "^--against"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(arguments, facts, monkeypatch):
    monkeypatch.delattr(SimulatedLayer, "build_workload")
    with pytest.raises(UserError, match=facts):
        run_simulate(*arguments)
