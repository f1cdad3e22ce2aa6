"""How measurements become win zones, and how the user's atlas file is kept."""

import json
import re
from pathlib import Path

import pytest
import torch
from gemm_cases import make_atlas_record

from sparsetrain import UserError
from sparsetrain.atlas import records, zones
from sparsetrain.atlas.formats import max_spmm_tokens

CPU = torch.device("cpu")
SIDE = 8192
CUBE = (SIDE, SIDE, SIDE)

pytestmark = pytest.mark.usefixtures("own_atlas")


def chosen_path(shape, op="matmul", dtype="fp32", layout="nt"):
    return zones.choose_path(op, CPU, dtype, layout, shape)


def spmm_records(tokens, side, sparse_speedup):
    """Return a probe of a square layer, in which expanding has a speed-up of 0.4."""
    shape = (tokens, side, side)
    return [
        make_atlas_record(shape, sparse_speedup, "sparse", op="spmm"),
        make_atlas_record(shape, 0.4, "expand", op="spmm"),
    ]


@pytest.mark.parametrize(
    ("winning_tokens", "losing_tokens", "limit"),
    [((), (), 128), ((16,), (), 128), ((16, 64), (128, 512), 127), ((320,), (512,), 320)],
)
def test_probes_of_the_nearest_layer_move_spmms_token_limit(winning_tokens, losing_tokens, limit):
    probes = spmm_records(2, 64, 0.1)  # This layer is too small to count.
    for tokens in winning_tokens:
        probes += spmm_records(tokens, SIDE, 0.5)
    for tokens in losing_tokens:
        probes += spmm_records(tokens, SIDE, 0.3)
    zones.add_measurements(probes)
    assert max_spmm_tokens(CPU, 4096, 4096) == limit


@pytest.mark.parametrize(
    ("shape", "path"),
    [
        (CUBE, "strassen"),
        ((SIDE + 2048, SIDE, 2 * SIDE), "strassen"),
        ((SIDE, SIDE, SIDE - 256), "stock"),
        ((SIDE, SIDE, 2 * SIDE + 256), "stock"),
        ((SIDE + 1,) * 3, "stock"),  # Padding would cancel the gain.
    ],
)
def test_a_win_reaches_upward_to_twice_its_size(shape, path):
    assert chosen_path(CUBE) == "stock"
    zones.add_measurements([make_atlas_record(CUBE, 1.06)])
    assert chosen_path(shape) == path


@pytest.mark.parametrize(
    "changes",
    [
        {"noise": 0.06},
        {"accurate": False},
        {"device": "another"},
        {"dtype": "fp64"},
        {"layout": "nn"},
        {"speedup": 1.005},
    ],
    ids=str,
)
def test_a_doubtful_or_unrelated_measurement_is_not_a_win(changes):
    zones.add_measurements([make_atlas_record(CUBE, **{"speedup": 1.06} | changes)])
    assert chosen_path(CUBE) == "stock"


def test_a_nearer_loss_ends_a_zone_and_the_faster_level_is_chosen():
    zones.add_measurements(
        [
            make_atlas_record(CUBE, 1.06),
            make_atlas_record((2 * SIDE,) * 3, 0.9),
            make_atlas_record(CUBE, 1.1, "strassen2"),
        ]
    )
    assert chosen_path(CUBE) == "strassen2"
    zones.add_measurements([make_atlas_record(CUBE, 0.5, "strassen2")])
    assert chosen_path(CUBE) == "strassen"
    assert chosen_path((2 * SIDE - 1024,) * 3) == "stock"


@pytest.mark.parametrize(
    ("installed", "path"),
    [
        ("torch 2.13, CUDA 13.2, Triton 3.9", "strassen"),
        ("torch 3.0, CUDA 13.0, Triton 3.6", "stock"),
        ("torch 2.11, CUDA 12.8, Triton 3.6", "stock"),
    ],
)
def test_a_win_holds_for_other_minor_versions(installed, path):
    measured_with = "torch 2.11, CUDA 13.0, Triton 3.6"
    zones.add_measurements([make_atlas_record(CUBE, 1.06, libraries=measured_with)])
    assert zones.best_path("matmul", "CPU", "fp32", "nt", CUBE, installed) == path


def test_a_record_of_a_rewritten_path_is_not_acted_on():
    zones.add_measurements(
        make_atlas_record(CUBE, 1.06, dtype=dtype, revision=1) for dtype in ("fp32", "bf16")
    )
    assert chosen_path(CUBE) == "strassen"
    assert chosen_path(CUBE, dtype="bf16") == "stock"
    # Nor does it hide a newer record whose libraries are further from the installed ones.
    other_minor = re.sub(r"\.\d+", ".0", records.library_versions())
    zones.add_measurements([make_atlas_record(CUBE, 1.06, dtype="bf16", libraries=other_minor)])
    assert chosen_path(CUBE, dtype="bf16") == "strassen"


def test_other_major_versions_switch_strassen_off_but_not_the_triangle(caplog):
    zones.add_measurements(
        make_atlas_record(
            (SIDE, SIDE), speedup, path, op="gram", dtype="bf16", libraries="torch 1.0"
        )
        for path, speedup in [("triangle", 1.9), ("strassen", 2.2)]
    )
    assert chosen_path((SIDE, SIDE), "gram", "bf16") == "triangle"
    assert re.search(r"Strassen.*torch 1\.0.*`sparsetrain probe`", caplog.text)


def test_a_probe_refines_the_triangles_built_in_zone():
    def gram_paths():
        return [chosen_path((features, 4096), "gram") for features in (128, 512, 4096)]

    assert gram_paths() == ["triangle", "triangle", "triangle"]
    zones.add_measurements(
        [
            make_atlas_record((128, 4096), 0.5, "triangle", op="gram"),
            make_atlas_record((128, 4096), 0.7, "stock", op="gram"),
            make_atlas_record((512, 4096), 0.8, "triangle", op="gram"),
            make_atlas_record((512, 4096), 0.7, "stock", op="gram"),
        ]
    )
    assert gram_paths() == ["stock", "triangle", "triangle"]


def gpu_gram_path(shape, matrices=1):
    return zones.best_path("gram", "a GPU", "bf16", "tn", shape, "torch 1.0", matrices)


@pytest.mark.parametrize(
    ("shape", "matrices", "path"),
    [
        ((1024, 1024), 1, "stock"),
        ((1024, 1024), 32, "triangle"),
        ((4096, 2048), 1, "triangle"),
        ((256, 16384), 32, "stock"),  # One tile has no half to skip,
        ((576, 16384), 32, "stock"),  # and here the tiles are mostly padding.
        ((4096, 256), 1, "stock"),
        ((28672, 32), 1, "triangle"),  # The symmetry pass would take 6 GB of scratch,
        ((256, 256), 1024, "triangle"),  # and here it would move more bytes than the GEMM.
        ((576, 2**17), 1, "triangle"),  # This is for its accuracy.
    ],
)
def test_a_gpu_takes_the_whole_gemm_for_a_small_gram(shape, matrices, path):
    assert gpu_gram_path(shape, matrices) == path


def test_a_gpus_probe_counts_only_beyond_its_noise_and_on_its_side_of_the_limit():
    def probe(shape, speedup):
        record = make_atlas_record(
            shape, speedup, "triangle", op="gram", device="a GPU", dtype="bf16", layout="tn"
        )
        zones.add_measurements([record])

    probe((2048, 2048), 0.8)
    assert gpu_gram_path((4096, 2048)) == "triangle"
    probe((2048, 2048), 1.002)
    assert gpu_gram_path((2048, 2048)) == "stock"
    probe((2048, 2048), 1.1)
    assert gpu_gram_path((2048, 2048)) == "triangle"
    probe((4096, 2048), 0.9)
    assert gpu_gram_path((4096, 4096)) == "stock"


def test_a_probe_refines_the_sparse_ffns_zone(monkeypatch):
    from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings, path_costs

    def path_after_training():
        ffn = SparseFFN(16, 64)
        control = SparsityController(ffn, SparsitySettings(target=4))
        for _ in range(3):
            control.attach(ffn(torch.randn(8, 16)).sum())
            control.step()
        return ffn.path

    monkeypatch.setattr(path_costs, "sparse_cost", lambda *_, **__: torch.tensor([0.8]))
    assert path_after_training() == "sparse"
    zones.add_measurements(
        [
            make_atlas_record(
                (8, 16, 64), 0.9, "sparse", op="ffn", density=0.02, expected_speedup=1.25
            )
        ]
    )
    assert path_after_training() == "dense"
    # The probe corrects neither a much larger FFN nor another backend's cost model.
    assert zones.ffn_correction(CPU, "sparse", 64, 256) == 1
    assert zones.ffn_correction(CPU, "hopper", 16, 64) == 1


@pytest.mark.parametrize("damage", ["truncated", "a list", "nan", "missing key", "deeply nested"])
def test_a_damaged_atlas_is_moved_aside(own_atlas, caplog, damage):
    zones.add_measurements([make_atlas_record(CUBE, 1.06)])
    intact = own_atlas.read_text()
    damaged = {
        "truncated": intact[:80],
        "a list": "[]",
        "nan": intact.replace("1.06", "NaN"),
        "missing key": intact.replace('"noise"', '"nose"'),
        "deeply nested": "[" * 100_000,
    }[damage]
    own_atlas.write_text(damaged)
    assert chosen_path(CUBE) == "stock"
    assert f"{own_atlas}.damaged-" in caplog.text
    assert [file.read_text() for file in own_atlas.parent.glob("atlas.json*")] == [damaged]


@pytest.mark.parametrize(
    ("content", "fact"),
    [
        ({"format": "sparsetrain/atlas", "version": 99}, "version 99"),
        ({"mine": 1}, "sparsetrain/atlas"),
    ],
)
def test_a_newer_atlas_or_an_unrelated_json_file_is_left_alone(own_atlas, caplog, content, fact):
    own_atlas.parent.mkdir()
    own_atlas.write_text(json.dumps(content))
    assert chosen_path(CUBE) == "stock"
    assert fact in caplog.text
    with pytest.raises(UserError, match=fact):
        zones.add_measurements([])
    assert own_atlas.read_text() == json.dumps(content)


@pytest.mark.parametrize("content", [b"my notes\n", b"PK\3\4\0\0"])
def test_a_file_that_never_was_json_is_left_alone(own_atlas, caplog, content):
    own_atlas.parent.mkdir()
    own_atlas.write_bytes(content)
    assert chosen_path(CUBE) == "stock"
    assert re.search(rf"not used.*{re.escape(str(own_atlas))}", caplog.text)
    assert own_atlas.read_bytes() == content


def test_storing_replaces_a_record_of_the_same_size_and_keeps_others(own_atlas):
    outdated = make_atlas_record(CUBE, 2.0)
    other_size = make_atlas_record((2, 3, 4), 0.1)
    replacement = make_atlas_record(CUBE, 1.06)
    for record in (outdated, other_size, replacement):
        zones.add_measurements([record])
    assert records.read_atlas(own_atlas) == [replacement, other_size]


def test_two_environments_can_share_an_atlas(own_atlas):
    zones.add_measurements(
        [make_atlas_record(CUBE, 1.06), make_atlas_record(CUBE, 0.5, libraries="torch 1.0")]
    )
    assert chosen_path(CUBE) == "strassen"
    assert len(records.read_atlas(own_atlas)) == 2


def test_the_shipped_atlas_chooses_paths_for_an_h100(monkeypatch):
    monkeypatch.setattr(records, "SHIPPED_ATLAS", Path(records.__file__).with_name("h100.json"))
    first = records.load_records()[0]

    def best_path(op, dtype, layout, shape):
        return zones.best_path(op, first.device, dtype, layout, shape, first.libraries)

    assert "H100" in first.device
    assert best_path("matmul", "fp32", "nt", (16384, 16384, 16384)) == "strassen2"
    assert best_path("matmul", "bf16", "tn", (16384, 53248, 131072)) == "strassen2"
    assert best_path("matmul", "bf16", "tn", (53248, 16384, 131072)) == "strassen2"
    for layout in ("nt", "nn", "tn"):
        assert best_path("matmul", "bf16", layout, (32768, 32768, 32768)) == "strassen2"
    assert best_path("matmul", "bf16", "nt", (16384, 16384, 16384)) == "stock"
    assert best_path("gram", "bf16", "tn", (20000, 30000)) == "triangle"
    assert not any(record.is_outdated for record in records.load_records())
    for record in records.load_records():
        if record.path == "triangle" and record.speedup < 0.97:
            assert best_path(*record.problem) == "stock"
    newer = "torch 2.13, CUDA 13.2, Triton 3.9"
    assert zones.best_path("matmul", first.device, "fp64", "nt", (16384,) * 3, newer) == "strassen"
