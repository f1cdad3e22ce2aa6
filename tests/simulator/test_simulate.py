"""`sparsetrain simulate`, and the model behind it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pruned_cases import PATTERNS, pruned
from safetensors.torch import save_file
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.formats import RlcCsc
from sparsetrain.kernels.decode.spmspv import Shape
from sparsetrain.simulator import job
from sparsetrain.simulator.decoder import NO_ROW, bank_cycles, by_lane, decode, extents, port_cycles
from sparsetrain.simulator.multiprocessor import Core, Gpu, simulate
from sparsetrain.simulator.work import deal, sample

HELD_OUT = json.loads(Path(__file__).with_name("spmspv-h100.json").read_text())["rows"]
SMALL = ("--size", "1024x128", "--sparsity", 0.5)


def run(*arguments):
    return (
        CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False).stdout
    )


def written(path, rows):
    path.write_text(json.dumps({"rows": rows}))
    return path


@pytest.mark.parametrize("height", [5, 1024, 2100])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_decoder_finds_the_rows_that_the_format_does(pattern, height):
    weight = RlcCsc.from_dense(pruned(height, 24, pattern))
    rows = decode(weight, *(extent.T.ravel() for extent in extents(weight)))
    strip, row, _ = weight._entries(0, 24)
    assert (np.nonzero(rows != NO_ROW)[0].tolist(), rows[rows != NO_ROW].tolist()) == (
        strip.tolist(),
        row.tolist(),
    )


@pytest.mark.parametrize(
    ("gap", "stretches", "interleaved", "one_port"), [(1, 4, 1, 1), (2, 2, 2, 2), (4, 1, 4, 4)]
)
def test_conflicts_follow_the_addresses(gap, stretches, interleaved, one_port):
    rows = np.where(np.arange(1024) * gap < 1024, np.arange(1024) * gap, NO_ROW)[None]
    own, dealt = by_lane(rows, 1, False)[0, 0], by_lane(rows, 1, True)[0, 0]
    assert (bank_cycles(own, False) == stretches).all() and (
        bank_cycles(dealt, True) == interleaved
    ).all()
    assert (port_cycles(dealt, 1) == one_port).all() and (
        port_cycles(dealt, 2) == max(one_port // 2, 1)
    ).all()


@pytest.mark.parametrize(
    ("strips", "columns", "multiprocessors"), [(5, 1000, 132), (3, 4000, 2), (1, 2, 132)]
)
def test_every_strip_is_dealt_out_once(strips, columns, multiprocessors):
    listed = (torch.rand(strips, columns) < 0.6).numpy()
    blocks = deal(listed, Shape(1, 12, 2, 2), multiprocessors)
    taken = np.concatenate([own for block in blocks for look in block for own in look])
    assert len(blocks) <= multiprocessors and sorted(taken) == np.flatnonzero(listed).tolist()


@pytest.fixture(scope="module")
def work():
    return job.Case(2048, 1024, 0.6, 0.5).work(Gpu(multiprocessors=4))


def test_each_cost_slows_the_core_when_memory_does_not(work):
    def us(core):
        return simulate(work, Gpu(), core).us

    best = us(Core(1, decoders=4))
    assert us(Core(deleted=True)) < best < us(None) < us(Core(1, stalls=4))
    assert all(
        best < us(core) for core in (Core(0, decoders=4), Core(1, decoders=4, ports=1), Core(1))
    )


def test_nothing_outruns_the_memory(work):
    gpu = Gpu(tb_per_s=0.01, streaming=1, fixed_us=0)
    for core in (None, Core(), Core(deleted=True)):
        assert 1 <= simulate(work, gpu, core).us / (work.all_bytes / 1e4) < 1.02


def test_a_sample_stands_for_all_multiprocessors():
    weight, passing, gpu = (
        RlcCsc.from_dense(pruned(1024, 2000)),
        np.arange(4000) % 2 == 0,
        Gpu(tb_per_s=0.8),
    )
    few, every = (simulate(sample(weight, passing, 36, count), gpu, None).us for count in (12, 36))
    assert few == pytest.approx(every, rel=0.03)


def test_the_kernel_is_within_a_quarter_on_shapes_that_were_not_fitted(tmp_path):
    wanted = {("5120 × 5120", 0.5), ("5120 × 5120", 0.7), ("4096 × 11008", 0.7)}
    rows = [row for row in HELD_OUT if (row["layer"], row["sparsity"]) in wanted]
    found = json.loads(run("--against", written(tmp_path / "times.json", rows), "--json"))
    assert len(found["rows"]) == 3 and found["worst_error"] < 0.25


def test_a_miss_fails_the_check(tmp_path):
    with pytest.raises(UserError, match="over 25% off in 1 of 1 rows"):
        run("--against", written(tmp_path / "times.json", [HELD_OUT[0] | {"layer": "64 × 64"}]))


def test_the_report_varies_one_setting_at_a_time():
    options = ("--stalls", 0, "--stalls", 9, "--register-share", 1, "--register-share", 0.25)
    rows = json.loads(run(*SMALL, *options, "--json"))["rows"]
    cores = [row for row in rows if row["design"] == "Sparse SIMT Core"]
    assert [(row["register_share"], row["stalls"]) for row in cores] == [(1, 0), (1, 9), (0.25, 0)]
    assert cores[0]["over_cublas"] > cores[1]["over_cublas"]
    assert min(rows, key=lambda row: row["us"])["design"] == "byte limit"
    table = run(*SMALL)
    assert all(words in table for words in ("estimated", "steps deleted", "A5000", "5.3"))


def test_a_stored_layer_is_modelled_as_it_is(tmp_path):
    layers = {
        "a.up.weight": pruned(96, 64, "70% zeros"),
        "b.up.weight": pruned(96, 64),
        "norm.weight": torch.ones(4),
    }
    save_file(layers | {"none.weight": torch.zeros(8, 8)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    row = json.loads(run(tmp_path, "--layer", "a.up", "--activation-sparsity", 0, "--json"))[
        "rows"
    ][-1]
    assert (row["layer"], row["sparsity"]) == ("96 × 64", pytest.approx(0.7, abs=0.03))
    assert row["us"] == pytest.approx(
        len(RlcCsc.from_dense(layers["a.up.weight"])._values) * 2.5 / 3e6
    )
    for layer, words in (
        ("up", "fits 2 layers"),
        ("p", "fits 0"),
        ("norm", "no float"),
        ("none", "with non-zeros"),
    ):
        with pytest.raises(UserError, match=words):
            run(tmp_path, "--layer", layer)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--sparsity", 0.5, "--sparsity", 50), "--sparsity is the share of zeros"),
        (("--activation-sparsity", 1), "--activation-sparsity is the share of zeros"),
        (("--register-share", 2), "--register-share is from 0 to 1"),
        (("--stalls", "nan"), "--stalls is from 0"),
        (("--tb-per-s", 3000), "--tb-per-s is from"),
        (("--size", "5120"), "is written like"),
        (("--size", "99999x99999"), "too large"),
        (("--layer", "up"), "go together"),
        (("folder", "--layer", "up", *SMALL), "has its own"),
        (("--against", __file__), "holds no rows"),
        (("--against", __file__, *SMALL), "takes its layers from the file"),
    ],
)
def test_a_mistake_is_refused_before_any_work(arguments, words, monkeypatch):
    monkeypatch.delattr(job.Case, "work")
    with pytest.raises(UserError, match=words):
        run(*arguments)
