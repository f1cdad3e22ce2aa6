"""`sparsetrain bench spmspv`."""

import json

import pytest
from typer.testing import CliRunner

from sparsetrain import UserError, ops
from sparsetrain.cli.main import app


def bench(*arguments):
    command = ["bench", "spmspv", "--size", "256x64", "--seconds", "0", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def test_every_form_is_timed_at_every_point():
    found = json.loads(
        bench("--sparsity", 0.6, "--activation-sparsity", 0, "--activation-sparsity", 0.5, "--json")
    )
    assert [(row["sparsity"], row["activation_sparsity"]) for row in found["rows"]] == [
        (0.6, 0),
        (0.6, 0.5),
    ]
    assert all(
        row[form] > 0 for row in found["rows"] for form in ("rlc_csc", "skipping", "three_layer")
    )
    assert (found["correct"], found["rlc_csc_at_0.6_and_0.5"]) == (
        True,
        pytest.approx(found["rows"][1]["rlc_csc"]),
    )


def test_a_threshold_that_is_ignored_fails_it(monkeypatch):
    monkeypatch.setattr(ops, "spmspv", lambda x, weight, right=ops.spmspv, **_: right(x, weight))
    with pytest.raises(UserError, match="too large an error"):
        bench()


def test_a_percentage_is_refused():
    with pytest.raises(UserError, match="--activation-sparsity is the share of zeros"):
        bench("--activation-sparsity", 50)
