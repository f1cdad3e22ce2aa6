"""`sparsetrain probe` and `sparsetrain atlas`."""

import json
import re

import pytest
from gemm_cases import make_atlas_record
from transformers import AutoConfig
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.atlas import records, zones
from sparsetrain.atlas.records import OpProblem
from sparsetrain.bench.ops.model_problems import count_model_problems
from sparsetrain.cli.main import app
from sparsetrain.common.devices import choose_device
from sparsetrain.ops.ffn.function import uses_hopper_backend

pytestmark = pytest.mark.usefixtures("own_atlas")


def run_command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


def save_tiny_config(folder, family):
    config = AutoConfig.for_model(
        family,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=2,
        vocab_size=80,
    )
    config.save_pretrained(folder)
    return str(folder)


def test_a_probe_is_stored_shown_and_filtered(own_atlas, tmp_path):
    sizes = "--matmul 256x256x256 --matmul 256X128x512:TN --gram 300x256 --ffn 128x32x512"
    rows = json.loads(run_command(f"probe {sizes} --dtype fp16 --seconds 0 --json"))["rows"]
    matmul_paths = ["strassen", "strassen2"] * 2
    gram_paths = ["stock", "triangle", "strassen"]
    ffn_paths = ["hopper" if uses_hopper_backend(choose_device("auto"), 32, 512) else "sparse"] * 3
    assert [row["path"] for row in rows] == matmul_paths + gram_paths + ffn_paths
    assert all(row["stock_ms"] > 0 and row["error"] > 0 for row in rows)
    assert len(records.read_atlas(own_atlas)) == 10

    table = run_command(f"atlas --op gram --plot {tmp_path}/A.PNG")
    assert table.count("300 × 256") == 3
    assert "matmul" not in table
    assert (tmp_path / "A.PNG").read_bytes().startswith(b"\x89PNG")
    assert "`sparsetrain probe`" in run_command("atlas --gpu voodoo")


@pytest.mark.parametrize(
    ("family", "weight_shapes"),
    [
        ("llama", {(32, 32): 12, (48, 32): 6, (32, 48): 3, (80, 32): 1}),
        ("bert", {(32, 32): 13, (48, 32): 3, (32, 48): 3}),
        ("gpt2", {(96, 32): 3, (32, 32): 3, (128, 32): 3, (32, 128): 3, (80, 32): 1}),
    ],
)
def test_a_models_gemms_come_from_its_config_alone(tmp_path, family, weight_shapes):
    problems = count_model_problems(save_tiny_config(tmp_path, family), 100, "bf16")
    forward_gemms = {
        problem.shape[1:]: count for problem, count in problems.items() if problem.layout == "nt"
    }
    weight_gradient_gemms = {
        problem.shape[:2]: count
        for problem, count in problems.items()
        if problem.op == "matmul" and problem.layout == "tn"
    }
    assert forward_gemms == weight_shapes
    assert weight_gradient_gemms == weight_shapes
    assert OpProblem("gram", "bf16", "tn", (32, 100)) in problems


def test_the_gpu_hours_that_wins_would_save_a_model(tmp_path):
    win = make_atlas_record((256, 48, 32), 1.25, stock_ms=3600.0)
    loss = make_atlas_record((256, 32, 48), 0.8, stock_ms=3600.0)
    unrelated = make_atlas_record((2, 2, 2), 2.0)
    zones.add_measurements([win, loss, unrelated])
    model = save_tiny_config(tmp_path, "llama")
    output = run_command(
        f"atlas --model {model} --tokens 256 --dtype fp32 --total-tokens 256e4 --wins"
    )
    assert re.search(r"12\.0 of 90\.0 GPU-hours.*2 of 12 sizes", output)
    assert output.count("strassen") == 1


def test_an_op_without_records_suggests_its_own_probe():
    assert "`sparsetrain probe --ffn SIZE`" in run_command("atlas --op ffn")


def test_other_library_versions_suggest_a_probe():
    zones.add_measurements([make_atlas_record((256, 256, 256), 1.2, libraries="torch 1.0")])
    output = run_command("atlas")
    assert "off: probe again" in output
    assert re.search(r"torch 1\.0.*`sparsetrain probe`", output)


def test_a_record_of_a_rewritten_path_is_shown_as_outdated():
    zones.add_measurements([make_atlas_record((256, 256, 256), 1.2, dtype="bf16", revision=1)])
    assert "outdated" in run_command("atlas")
    assert "strassen" not in run_command("atlas --wins")


def test_a_probe_of_spmm_is_added_to_an_atlas_of_version_1(own_atlas, tmp_path):
    zones.add_measurements([make_atlas_record((256, 256, 256), 1.2)])
    own_atlas.write_text(json.dumps(json.loads(own_atlas.read_text()) | {"version": 1}))
    run_command("probe --spmm 4x64x128 --dtype bf16 --seconds 0")
    paths = [record.path for record in records.read_atlas(own_atlas)]
    assert paths == ["strassen", "sparse", "expand"]
    table = run_command(f"atlas --op spmm --plot {tmp_path}/a.png")
    assert table.count("4 × 64 × 128 at 50.0%") == 2


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        ("probe --spmm 8x8x8 --dtype int8", "spmm.*--dtype int8"),
        ("probe --matmul 12x12", "4096x4096x8192.*'12x12'"),
        ("probe --gram 12x12:nn", "tn, nt.*'nn'"),
        ("probe --gram 32x32 --dtype int8", "gram.*--dtype int8"),
        ("probe --matmul 20x20x20 --dtype int8", "multiples of 16"),
        ("probe --model ./nowhere", "nowhere.*exist"),
        ("atlas --op grm", "--op grm.*gram"),
        ("atlas --plot a.txt", r"--plot.*png.*a\.txt"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(own_atlas, command, facts):
    with pytest.raises(UserError, match=facts):
        run_command(command)
    assert not own_atlas.exists()
