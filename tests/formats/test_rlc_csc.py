"""Packing and unpacking RLC-CSC in PyTorch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pruned_cases import PATTERNS, pruned_matrix

from sparsetrain import UserError
from sparsetrain.common.arithmetic import round_up
from sparsetrain.formats import RlcCsc, rlc_csc

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ROWS = st.integers(0, 40) | st.sampled_from([1023, 1024, 1025, 2100])


@given(ROWS, st.integers(0, 20), st.sampled_from(list(PATTERNS)), st.sampled_from(DTYPES))
def test_any_matrix_survives_a_round_trip(rows, columns, pattern, dtype):
    weight = pruned_matrix(rows, columns, pattern, dtype)
    packed = RlcCsc.from_dense(weight)
    assert packed.shape == weight.shape
    assert packed.dtype == dtype
    assert torch.equal(packed.to_dense(), weight)


@pytest.mark.parametrize("gap", [14, 15, 16, 31, 32, 33, 1022])
def test_a_long_gap_takes_a_zero_for_each_sixteen_rows(gap):
    weight = torch.zeros(1024, 1)
    weight[: 1023 - gap : 2] = 1
    weight[1022 - gap] = 2  # `gap` zeros lie between this value and the last.
    weight[1023] = 3
    packed = RlcCsc.from_dense(weight)
    entries = int(weight.count_nonzero()) + gap // 16
    assert len(packed._values) == round_up(entries, 8)
    assert torch.equal(packed.to_dense(), weight)


def test_no_two_entries_of_a_column_share_a_row():
    """The kernel's lanes add to their rows at the same time, without atomics."""
    for pattern in PATTERNS:
        column, row, _ = RlcCsc.from_dense(pruned_matrix(1021, 9, pattern))._entries(0, 9)
        assert ((column * 1024 + row).diff() > 0).all()
        assert ((row >= 0) & (row < 1024)).all()


def test_it_packs_in_chunks_and_keeps_nan_inf_and_subnormals(monkeypatch):
    monkeypatch.setattr(rlc_csc, "WEIGHTS_PER_CHUNK", 6 * 1024)
    weight = pruned_matrix(10, 1500, dtype=torch.float16).T
    weight[1030, :3] = torch.tensor([torch.nan, -torch.inf, 6e-8])
    torch.testing.assert_close(
        RlcCsc.from_dense(weight).to_dense(), weight, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("pattern", "rows", "max_share"),
    [("half", 256, 0.66), ("half", 5120, 0.635), ("70% zeros", 2048, 0.39)],
)
def test_its_share_of_the_dense_bytes(pattern, rows, max_share):
    weight = pruned_matrix(rows, 256, pattern)
    assert RlcCsc.from_dense(weight).nbytes <= max_share * weight.nbytes


@pytest.mark.parametrize(
    ("dense", "message"),
    [
        (torch.ones(3), r"shape \(3,\)"),
        (torch.ones(2, 2).int(), "torch.int32"),
        ([[1.0]], "ordinary tensor"),
    ],
)
def test_anything_but_a_float_matrix_is_refused(dense, message):
    with pytest.raises(UserError, match=f"RlcCsc.*{message}"):
        RlcCsc.from_dense(dense)
