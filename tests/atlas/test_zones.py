"""How measurements become zones, and how the user's atlas is kept."""

import json
from pathlib import Path

import pytest
import torch
from product_cases import measured

from sparsetrain import UserError
from sparsetrain.atlas import records, zones
from sparsetrain.atlas.spmm import most_sparse_tokens

CPU, SIDE = torch.device("cpu"), 8192
CUBE = (SIDE,) * 3

pytestmark = pytest.mark.usefixtures("own_atlas")


def chosen(shape, op="matmul", dtype="fp32", layout="nt"):
    return zones.choose(op, CPU, dtype, layout, shape)


@pytest.mark.parametrize(
    ("wins", "losses", "most"),
    [((), (), 128), ((16,), (), 128), ((16, 64), (128, 512), 127), ((320,), (512,), 320)],
)
def test_probes_of_the_nearest_layer_move_the_line_from_which_spmm_expands(wins, losses, most):
    def probed(tokens, side, speedup):
        return [
            measured((tokens, side, side), s, path, op="spmm")
            for path, s in (("sparse", speedup), ("expand", 0.4))
        ]

    near = [
        record
        for tokens in (*wins, *losses)
        for record in probed(tokens, SIDE, 0.5 if tokens in wins else 0.3)
    ]
    zones.remember(near + probed(2, 64, 0.1))
    assert most_sparse_tokens(CPU, 4096, 4096) == most


@pytest.mark.parametrize(
    ("shape", "path"),
    [
        (CUBE, "strassen"),
        ((SIDE + 2048, SIDE, 2 * SIDE), "strassen"),
        ((SIDE, SIDE, SIDE - 256), "stock"),
        ((SIDE, SIDE, 2 * SIDE + 256), "stock"),
        ((SIDE + 1,) * 3, "stock"),  # padding would eat the gain
    ],
)
def test_a_win_reaches_upward_to_twice_its_size(shape, path):
    assert chosen(CUBE) == "stock"
    zones.remember([measured(CUBE, 1.06)])
    assert chosen(shape) == path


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
def test_what_is_no_win(changes):
    zones.remember([measured(CUBE, **{"speedup": 1.06} | changes)])
    assert chosen(CUBE) == "stock"


def test_a_nearer_loss_ends_a_zone_and_the_better_level_is_taken():
    zones.remember(
        [measured(CUBE, 1.06), measured((2 * SIDE,) * 3, 0.9), measured(CUBE, 1.1, "strassen2")]
    )
    assert chosen(CUBE) == "strassen2"
    zones.remember([measured(CUBE, 0.5, "strassen2")])
    assert (chosen(CUBE), chosen((2 * SIDE - 1024,) * 3)) == ("strassen", "stock")


def test_other_libraries_switch_strassen_off_but_not_the_triangle(caplog):
    gram = {"op": "gram", "dtype": "bf16", "libraries": "torch 1.0"}
    zones.remember(
        [measured((SIDE, SIDE), 1.9, "triangle", **gram), measured((SIDE, SIDE), 2.2, **gram)]
    )
    assert chosen((SIDE, SIDE), "gram", "bf16") == "triangle"
    assert "`sparsetrain probe` measures it anew" in caplog.text


def test_a_probe_refines_the_triangles_built_in_zone():
    assert {chosen((size, 4096), "gram") for size in (128, 512, 4096)} == {"triangle"}
    gains = {
        (128, "triangle"): 0.5,
        (128, "stock"): 0.7,
        (512, "triangle"): 0.8,
        (512, "stock"): 0.7,
    }
    zones.remember(
        [measured((size, 4096), gain, path, op="gram") for (size, path), gain in gains.items()]
    )
    assert [chosen((size, 4096), "gram") for size in (128, 512, 4096)] == [
        "stock",
        "triangle",
        "triangle",
    ]


def test_a_probe_refines_the_sparse_ffns_zone(monkeypatch):
    from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings, controller

    def path_taken():
        block = SparseFFN(16, 64)
        control = SparsityController(block, SparsitySettings(target=4))
        for _ in range(3):
            control.attach(block(torch.randn(8, 16)).sum())
            control.step()
        return block.path

    monkeypatch.setattr(controller, "sparse_cost", lambda *_: torch.tensor([0.8]))
    assert path_taken() == "sparse"
    zones.remember(
        [measured((8, 16, 64), 0.9, "sparse", op="ffn", density=0.02, expected_speedup=1.25)]
    )
    assert path_taken() == "dense"
    assert zones.ffn_correction(CPU, "sparse", 64, 256) == 1
    assert (
        zones.ffn_correction(CPU, "hopper", 16, 64) == 1
    )  # other kernels, with a line of their own


@pytest.mark.parametrize("harm", ["cut", "foreign", "nan", "missing key", "deep"])
def test_a_damaged_atlas_is_set_aside(own_atlas, caplog, harm):
    zones.remember([measured(CUBE, 1.06)])
    whole = own_atlas.read_text()
    harmed = {
        "cut": whole[:80],
        "foreign": "[]",
        "nan": whole.replace("1.06", "NaN"),
        "deep": "[" * 100_000,
    }
    own_atlas.write_text(text := harmed.get(harm, whole.replace('"noise"', '"nose"')))
    assert chosen(CUBE) == "stock"
    assert "It was moved to" in caplog.text
    assert [file.read_text() for file in own_atlas.parent.glob("atlas.json*")] == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": "sparsetrain/atlas", "version": 99}, "Upgrade sparsetrain"),
        ({"mine": 1}, "is not in the format sparsetrain/atlas"),
    ],
)
def test_a_newer_atlas_or_another_file_is_left_as_it_is(own_atlas, caplog, content, message):
    own_atlas.parent.mkdir()
    own_atlas.write_text(text := json.dumps(content))
    assert chosen(CUBE) == "stock"
    assert message in caplog.text
    with pytest.raises(UserError, match=message):
        zones.remember([])
    assert own_atlas.read_text() == text


@pytest.mark.parametrize("content", [b"my notes\n", b"PK\3\4\0\0"])
def test_a_file_that_never_was_json_is_left_as_it_is(own_atlas, caplog, content):
    own_atlas.parent.mkdir()
    own_atlas.write_bytes(content)
    assert chosen(CUBE) == "stock"
    assert "Your atlas is not used" in caplog.text
    assert own_atlas.read_bytes() == content


def test_storing_keeps_other_sizes_and_replaces_the_same(own_atlas):
    first, second = measured(CUBE, 1.06), measured((2, 3, 4), 0.1)
    for record in (measured(CUBE, 2.0), second, first):
        zones.remember([record])
    assert records.read_file(own_atlas) == [first, second]


def test_two_environments_share_an_atlas(own_atlas):
    zones.remember([measured(CUBE, 1.06), measured(CUBE, 0.5, libraries="torch 1.0")])
    assert chosen(CUBE) == "strassen"
    assert len(records.read_file(own_atlas)) == 2


def test_the_atlas_that_ships(monkeypatch):
    monkeypatch.setattr(records, "SHIPPED", Path(records.__file__).with_name("h100.json"))
    first = records.records()[0]

    def path(op, dtype, layout, *shape):
        return zones.best_path(op, first.device, dtype, layout, shape, first.libraries)

    assert "H100" in first.device
    assert path("matmul", "fp32", "nt", 16384, 16384, 16384) == "strassen2"
    assert path("matmul", "bf16", "tn", 16384, 53248, 131072) == "stock"
    assert path("gram", "bf16", "tn", 20000, 30000) == "triangle"
