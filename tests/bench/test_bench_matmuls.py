"""`sparsetrain bench gram`, `matmul`, `linears`, `spmm` and `spmspv`. No test judges a time."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gemm_cases import make_atlas_record
from typer.testing import CliRunner

from sparsetrain import UserError, ops
from sparsetrain.atlas import zones
from sparsetrain.bench.models import linears
from sparsetrain.cli.main import app
from sparsetrain.ops.strassen.backends import reference, triton

pytestmark = pytest.mark.usefixtures("own_atlas")


def bench_table(line):
    arguments = ["bench", *line.split(), "--seconds", "0"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def bench_json(line):
    return json.loads(bench_table(f"{line} --json"))


def test_gram_measures_a_dense_input_and_a_mask(tmp_path):
    mask = np.random.default_rng(0).random((64, 256)) < 0.05
    np.savez(tmp_path / "masks.npz", first=np.packbits(mask, axis=1))
    report = bench_json(f"gram --size 512x2048:nt --masks {tmp_path}/masks.npz --dtype fp16")
    dense, sparse = report["rows"]
    assert dense["strassen_adds"] == pytest.approx(dense["strassen"] / dense["triangle"])
    assert dense["triangle_error"] < dense["strassen_error"] < 5e-4
    assert sparse["twell"] > 0
    assert report["correct"]


@pytest.mark.parametrize("layout", ["tn", "nt"])
def test_gram_checks_the_last_matrix_of_a_batch(monkeypatch, layout):
    command = f"gram --size 40x64:{layout} --batch 3 --dtype fp32"
    (row,) = bench_json(command)["rows"]
    assert row["input"].startswith("3 of 40 × 64")
    assert row["auto_error"] == row[f"{row['chosen']}_error"]
    gram = ops.gram

    def spoil_last_matrix(x, path):
        assert x.shape == (3, 64, 40)
        assert x.is_contiguous() == (layout == "tn")
        return gram(x, path=path).index_fill(0, torch.tensor(2, device=x.device), torch.nan)

    monkeypatch.setattr(ops, "gram", spoil_last_matrix)
    with pytest.raises(UserError, match=r"Wrong result.*3 of 40 × 64"):
        bench_table(command)


def test_linears_counts_the_gemms_in_a_zone_and_checks_the_gradients(monkeypatch):
    shape = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2}
    monkeypatch.setattr(linears, "_BERT_LARGE", shape | {"vocab_size": 50})
    # This is the weight gradient of the FFN's first layer.
    zones.add_measurements([make_atlas_record((256, 32, 48), 1.2, layout="tn")])
    command = "linears --batch 3 --seq-len 16 --layers 1 --device cpu"
    rows = bench_json(f"{command} --dtype fp32 --dtype bf16")["rows"]
    counts = [(row["dtype"], row["strassen_gemms"], row["gemms"]) for row in rows]
    assert counts == [("fp32", 0, 6), ("fp32", 1, 18), ("bf16", 0, 6), ("bf16", 0, 18)]
    assert [row["auto_error"] == row["stock_error"] for row in rows] == [True, False, True, True]
    assert all(row["strassen_error"] != row["stock_error"] for row in rows)

    multiply = reference.multiply

    def spoil_that_gradient(a, b, out, *args):
        multiply(a, b, out, *args)
        out *= 1.01 if out.shape == (256, 32) else 1

    monkeypatch.setattr(reference, "multiply", spoil_that_gradient)
    with pytest.raises(UserError, match=r"Wrong result.* in fp32 forward and backward\.$"):
        bench_table(command)


def test_matmul_checks_its_results(monkeypatch):
    command = "matmul --size 256x256x256 --dtype bf16"
    (row,) = bench_json(command)["rows"]
    assert row["chosen"] == "stock"
    assert row["auto_error"] == row["stock_error"]
    for backend in (reference, triton):
        monkeypatch.setattr(backend, "multiply", lambda a, b, out, *_: out.fill_(float("nan")))
    with pytest.raises(UserError, match=r"Wrong result.*256 × 256 × 256 \(strassen\)"):
        bench_table(command)


def test_spmm_checks_its_results(monkeypatch):
    command = "spmm --size 128x256 --tokens 1 --tokens 9 --dtype bf16"
    report = bench_json(command)
    rows = report["rows"]
    cases = [(row["sparsity"], row["tokens"]) for row in rows]
    assert cases == [(0.5, 1), (0.5, 9), (0.7, 1), (0.7, 9)]
    assert report["sparse_at_0.7"] == pytest.approx((rows[2]["sparse"] * rows[3]["sparse"]) ** 0.5)
    spmm = ops.spmm

    def drop_last_input(x, weight, path):
        # A GPU captures this in a CUDA graph, where `to_dense` could not run.
        return spmm(F.pad(x[:, :-1], (0, 1)), weight, path=path)

    monkeypatch.setattr(ops, "spmm", drop_last_input)
    with pytest.raises(UserError, match=r"Wrong result.*128 × 256"):
        bench_table(command)


def test_quantized_times_every_path_and_fails_on_a_wrong_result(monkeypatch):
    # The outputs fill a strip, so that the layout by column has no padding.
    report = bench_json("quantized --size 256x256 --tokens 1 --tokens 3 --dtype bf16")
    assert report["correct"]
    assert [row["bytes"] for row in report["rows"]] == [(4 + 16 / 128) / 16] * 2
    assert all(row[key] > 0 for row in report["rows"] for key in ("by_column", "by_row", "expand"))
    assert ["skipping" in row for row in report["rows"]] == [True, False]
    monkeypatch.setattr(
        "sparsetrain.bench.ops.quantized.quantized_linear",
        lambda x, weight, path: x @ weight.to_dense().flip(1).T,
    )
    with pytest.raises(UserError, match=r"Wrong result.*24 × 256"):
        bench_table("quantized --size 24x256 --tokens 1")


def test_quantized_fails_if_the_threshold_is_ignored(monkeypatch):
    monkeypatch.setattr(
        "sparsetrain.bench.ops.quantized.thresholded_int4_linear",
        lambda x, weight, *_: x @ weight.to_dense().T,
    )
    with pytest.raises(UserError, match=r"Wrong result.*24 × 256"):
        bench_table("quantized --size 24x256 --tokens 1")


@pytest.mark.gpu
def test_quantized_has_pytorchs_int4_matmul_beside_it():
    (row,) = bench_json("quantized --size 1024x1024 --tokens 1")["rows"]
    assert row["chosen"] == "by column"
    assert row["torch_int4"] > 0


def test_spmspv_times_every_format_at_every_pair_of_sparsities():
    report = bench_json(
        "spmspv --size 256x64 --sparsity 0.6 --activation-sparsity 0 --activation-sparsity 0.5"
    )
    rows = report["rows"]
    assert [(row["sparsity"], row["activation_sparsity"]) for row in rows] == [(0.6, 0), (0.6, 0.5)]
    assert all(row[key] > 0 for row in rows for key in ("rlc_csc", "skipping", "three_layer"))
    assert report["correct"]
    assert report["rlc_csc_at_0.6_and_0.5"] == pytest.approx(rows[1]["rlc_csc"])


def test_spmspv_fails_if_the_threshold_is_ignored(monkeypatch):
    spmspv = ops.spmspv
    monkeypatch.setattr(ops, "spmspv", lambda x, weight, **_: spmspv(x, weight))
    with pytest.raises(UserError, match=r"Wrong result.*256 × 64"):
        bench_table("spmspv --size 256x64")


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        ("gram --batch 4", "--batch.*--size"),
        ("linears --dtype int8", "--dtype int8"),
        ("spmm --sparsity 50", "--sparsity.*0 to 1.*50"),
        ("quantized --bits 3", "--bits.*3"),
        ("quantized --size 8x12", "multiple of 8.*12"),
        ("spmm --size 8x8x8", "28672x7168.*'8x8x8'"),
        ("spmspv --size 256x64 --activation-sparsity 50", "--activation-sparsity.*0 to 1.*50"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(own_atlas, command, facts):
    with pytest.raises(UserError, match=facts):
        bench_table(command)
    assert not own_atlas.exists()
