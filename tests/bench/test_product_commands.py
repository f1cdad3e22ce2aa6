"""`probe`, `atlas`, and `bench gram`, `matmul` and `spmm`."""

import json

import numpy as np
import pytest
from product_cases import measured
from transformers import AutoConfig
from typer.testing import CliRunner

from sparsetrain import UserError, ops
from sparsetrain.atlas import records, zones
from sparsetrain.bench.ops.model_problems import model_problems
from sparsetrain.bench.ops.products import Problem
from sparsetrain.cli.main import app
from sparsetrain.ops.strassen import torch_passes, triton_passes

pytestmark = pytest.mark.usefixtures("own_atlas")

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "vocab_size": 80,
}


def call(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


def config_folder(folder, family):
    AutoConfig.for_model(family, **SIZES).save_pretrained(folder)
    return str(folder)


def test_a_probe_is_stored_shown_and_filtered(own_atlas, tmp_path):
    sizes = "--matmul 256x256x256 --matmul 256X128x512:TN --gram 300x256 --ffn 128x32x512"
    rows = json.loads(call(f"probe {sizes} --dtype fp16 --seconds 0 --json"))["rows"]
    assert [row["path"] for row in rows] == ["strassen", "strassen2"] * 2 + [
        "stock",
        "triangle",
        "strassen",
    ] + ["sparse"] * 3
    assert all(row["stock_ms"] > 0 and row["error"] > 0 for row in rows)
    assert len(records.read_file(own_atlas)) == 10
    table = call(f"atlas --op gram --plot {tmp_path}/A.PNG")
    assert table.count("300 × 256") == 3
    assert "matmul" not in table
    assert (tmp_path / "A.PNG").read_bytes().startswith(b"\x89PNG")
    assert "nothing of the kind" in call("atlas --gpu voodoo")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {(32, 32): 12, (48, 32): 6, (32, 48): 3, (80, 32): 1}),
        ("bert", {(32, 32): 13, (48, 32): 3, (32, 48): 3}),
        ("gpt2", {(96, 32): 3, (32, 32): 3, (128, 32): 3, (32, 128): 3, (80, 32): 1}),
    ],
)
def test_a_models_products_from_its_config_alone(tmp_path, family, expected):
    problems = model_problems(config_folder(tmp_path, family), 100, "bf16")
    assert {p.shape[1:]: count for p, count in problems.items() if p.layout == "nt"} == expected
    assert {
        p.shape[:2]: count for p, count in problems.items() if p[::2] == ("matmul", "tn")
    } == expected
    assert Problem("gram", "bf16", "tn", (32, 100)) in problems


def test_the_hours_that_wins_would_save(tmp_path):
    wins, loses = (
        measured((256, 48, 32), 1.25, stock_ms=3600.0),
        measured((256, 32, 48), 0.8, stock_ms=3600.0),
    )
    zones.remember([wins, loses, measured((2, 2, 2), 2.0)])
    shown = call(
        f"atlas --model {config_folder(tmp_path, 'llama')} --tokens 256 --dtype fp32 --total-tokens 256e4 --wins"
    )
    assert "save an estimated 12.0 of 90.0 GPU-hours (2 of 12 sizes measured)" in shown
    assert shown.count("strassen") == 1


def test_other_libraries_suggest_a_probe():
    zones.remember([measured((256, 256, 256), 1.2, libraries="torch 1.0")])
    shown = call("atlas")
    assert "off: probe again" in shown
    assert "Measured with torch 1.0" in shown


def test_bench_gram(tmp_path):
    np.savez(
        tmp_path / "masks.npz",
        first=np.packbits(np.random.default_rng(0).random((64, 256)) < 0.05, axis=1),
    )
    report = json.loads(
        call(
            f"bench gram --size 512x2048:nt --masks {tmp_path}/masks.npz --dtype fp16 --seconds 0 --json"
        )
    )
    dense, sparse = report["rows"]
    assert dense["strassen_adds"] == pytest.approx(dense["strassen"] / dense["triangle"])
    assert dense["triangle_error"] < dense["strassen_error"] < 5e-4
    assert sparse["twell"] > 0
    assert report["correct"]


def test_bench_matmul_checks_its_results(monkeypatch):
    command = "bench matmul --size 256x256x256 --dtype bf16 --seconds 0"
    (row,) = json.loads(call(f"{command} --json"))["rows"]
    assert (row["chosen"], row["auto_error"]) == ("stock", row["stock_error"])
    for passes in (torch_passes, triton_passes):
        monkeypatch.setattr(passes, "multiply", lambda a, b, out, *_: [out.fill_(float("nan"))])
    with pytest.raises(UserError, match="Wrong result"):
        call(command)


def test_bench_spmm_checks_its_results(monkeypatch):
    command = "bench spmm --size 128x256 --tokens 1 --tokens 9 --dtype bf16 --seconds 0"
    report = json.loads(call(f"{command} --json"))
    assert [(row["sparsity"], row["tokens"]) for row in report["rows"]] == [
        (0.5, 1),
        (0.5, 9),
        (0.7, 1),
        (0.7, 9),
    ]
    assert report["sparse_at_0.7"] == pytest.approx(
        (report["rows"][2]["sparse"] * report["rows"][3]["sparse"]) ** 0.5
    )
    monkeypatch.setattr(ops, "spmm", lambda x, weight, path: x @ weight.to_dense().triu(-100).T)
    with pytest.raises(UserError, match="Wrong result"):
        call(command)


def test_a_probe_of_spmm_is_stored_beside_an_older_atlas(own_atlas, tmp_path):
    zones.remember([measured((256, 256, 256), 1.2)])
    own_atlas.write_text(json.dumps(json.loads(own_atlas.read_text()) | {"version": 1}))
    call("probe --spmm 4x64x128 --dtype bf16 --seconds 0")
    assert [record.path for record in records.read_file(own_atlas)] == [
        "strassen",
        "sparse",
        "expand",
    ]
    assert call(f"atlas --op spmm --plot {tmp_path}/a.png").count("4 × 64 × 128 at 50.0%") == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench spmm --sparsity 50", "from 0 to 1, not 50"),
        ("bench spmm --size 8x8x8", "written like 28672x7168"),
        ("probe --spmm 8x8x8 --dtype int8", "spmm has no --dtype int8"),
        ("probe --matmul 12x12", "written like 4096x4096x8192"),
        ("probe --gram 12x12:nn", "one of tn, nt"),
        ("probe --gram 32x32 --dtype int8", "gram has no --dtype int8"),
        ("probe --matmul 20x20x20 --dtype int8", "multiples of 16"),
        ("probe --model ./nowhere", "does not exist"),
        ("atlas --op grm", "Did you mean gram"),
        ("atlas --plot a.txt", "ends in"),
    ],
)
def test_mistakes_start_no_work(own_atlas, command, message):
    with pytest.raises(UserError, match=message):
        call(command)
    assert not own_atlas.exists()
