"""On a GPU that is not in the atlas, `auto` follows timings of its own."""

import dataclasses
import itertools
from pathlib import Path

import pytest
import torch

from sparsetrain import FallbackWarning
from sparsetrain.atlas import records, zones
from sparsetrain.common import devices
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings, path_costs, path_timing
from sparsetrain.ops.ffn import function
from sparsetrain.ops.ffn.backends import reference

pytestmark = pytest.mark.usefixtures("own_atlas")

NEURONS = 512
H100 = "NVIDIA H100 80GB HBM3"


def pose_as_unknown_gpu(monkeypatch, speedups=None):
    """Make the CPU time its reference backend. `speedups` replaces the clock, by density."""
    monkeypatch.setattr(path_costs, "has_ffn_costs", lambda *_: False)
    monkeypatch.setattr(devices, "kernel_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(function, "_choose_backend", lambda *_: reference)
    if speedups:
        times = itertools.cycle([speedup, 1.0] for speedup in speedups)
        monkeypatch.setattr(path_timing, "_wall_ms", lambda *_: next(times))


def train(firing=(2, 400), tokens=256, hidden=32, neurons=NEURONS, device="cpu", gated=True):
    """Return the paths of FFNs in which so many neurons fire on every token."""
    ffns = torch.nn.ModuleList()
    for count in firing:
        ffn = SparseFFN(hidden, neurons, gated=gated, bias=True, device=device)
        ffn._relu_proj.bias.data = torch.where(torch.arange(neurons) < count, 99.0, -99.0).to(
            device
        )
        ffns.append(ffn)
    controller = SparsityController(ffns, SparsitySettings(target=1))
    x = torch.randn(tokens, hidden, device=device)
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            controller.attach(sum(ffn(x).sum() for ffn in ffns))
        controller.step()
    return [ffn.path for ffn in ffns]


@pytest.mark.parametrize(
    ("speedups", "paths"),
    [((3, 2, 1.2, 0.5), ["sparse", "dense"]), ((0.9, 0.8, 0.5, 0.2), ["dense", "dense"])],
)
@pytest.mark.parametrize("gated", [True, False])
def test_the_paths_follow_the_timings(monkeypatch, speedups, paths, gated):
    pose_as_unknown_gpu(monkeypatch, speedups)
    assert train(gated=gated) == paths


def test_a_gpu_is_timed_once_and_says_so(monkeypatch, caplog, own_atlas):
    pose_as_unknown_gpu(monkeypatch)
    torch.manual_seed(1)
    paths = train()
    after_timing = torch.rand(4)
    assert caplog.text.count("were timed") == 1
    stored = records.read_atlas(own_atlas)
    assert [record.density for record in stored] == list(path_timing.DENSITIES)
    assert all(record.accurate and record.shape == (256, 32, NEURONS) for record in stored)

    zones.clear_caches()
    torch.manual_seed(1)
    assert train() == paths
    assert torch.equal(torch.rand(4), after_timing)
    train(tokens=300)
    assert caplog.text.count("were timed") == 1

    train(tokens=64)
    monkeypatch.setattr(path_timing, "library_versions", lambda: "a later torch")
    train()
    assert caplog.text.count("were timed") == 3


def test_an_atlas_that_cannot_be_written_does_not_stop_training(monkeypatch, caplog, own_atlas):
    pose_as_unknown_gpu(monkeypatch, (3, 2, 1.2, 0.5))
    own_atlas.parent.write_text("a file in the folder's place")
    assert train() == ["sparse", "dense"]
    assert "could not be stored" in caplog.text


@pytest.mark.parametrize("fault", ["memory", "wrong result"])
def test_a_failed_timing_keeps_the_dense_path_and_says_why(monkeypatch, fault):
    def faulty(*operands):
        if fault == "memory":
            raise torch.OutOfMemoryError
        output = function.sparse_ffn(*operands)
        return output._replace(y=output.y * 1.1)

    pose_as_unknown_gpu(monkeypatch, (3, 2, 1.2, 0.5))
    monkeypatch.setattr(path_timing, "sparse_ffn", faulty)
    with pytest.warns(FallbackWarning, match=fault):
        assert train() == ["dense", "dense"]


def test_only_a_shipped_or_probed_gpu_has_costs(monkeypatch):
    def has_costs(name):
        monkeypatch.setattr(zones, "device_name", lambda _: name)
        return zones.has_ffn_costs(torch.device("cuda"), "sparse", 32, NEURONS)

    assert not has_costs(H100)  # The fixture hides the shipped records.
    shipped = Path(records.__file__).with_name("h100.json")
    monkeypatch.setattr(records, "SHIPPED_ATLAS", shipped)
    assert has_costs(H100)
    assert not has_costs("A100")
    probe = dataclasses.replace(
        records.read_atlas(shipped)[0],
        op="ffn",
        device="A100",
        layout="nt",
        shape=(256, 32, NEURONS),
        path="sparse",
    )
    zones.add_measurements([probe])
    assert has_costs("A100")


@pytest.mark.gpu
def test_a_gpu_without_records_is_timed_on_its_kernels(kernel_device, caplog):
    shape = {"tokens": 16384, "hidden": 2048, "neurons": 5632}
    for _ in range(2):
        assert train(firing=(8, 3000), device="cuda", **shape) == ["sparse", "dense"]
    assert caplog.text.count("were timed") == 1
