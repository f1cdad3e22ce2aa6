"""Packing and unpacking the TwELL format."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsetrain import UserError
from sparsetrain.formats import TwELL


@given(
    rows=st.integers(0, 9),
    width=st.integers(0, 300),
    tile=st.sampled_from([1, 7, 128, 256]),
    density=st.sampled_from([0.0, 0.02, 0.5, 1.0]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_packing_is_lossless(rows, width, tile, density, dtype):
    dense = (torch.randn(width, rows) * (torch.rand(width, rows) < density)).to(dtype).T
    packed = TwELL.from_dense(dense, tile)
    assert torch.equal(packed.to_dense(), dense)
    assert packed.counts.sum() == dense.count_nonzero()


def test_layout():
    packed = TwELL.from_dense(torch.tensor([[0, 5, 0, 6, 0, 0, 0, 0, 7.0]]), tile=4)
    assert packed.counts.tolist() == [[2, 0, 1]]
    assert packed.values[0, 0, :2].tolist() == [5, 6]
    assert packed.columns[0, 0, :2].tolist() == [1, 3]
    rows, columns, values = packed.entries()
    assert rows.tolist() == [0, 0, 0]
    assert columns.tolist() == [1, 3, 8]
    assert values.tolist() == [5, 6, 7]


def test_nan_is_kept():
    packed = TwELL.from_dense(torch.tensor([[0, torch.nan]]))
    assert packed.to_dense().isnan().tolist() == [[False, True]]


def test_bad_arguments():
    with pytest.raises(UserError, match=r"shape \(3,\)"):
        TwELL.from_dense(torch.zeros(3))
    with pytest.raises(UserError, match="not 0"):
        TwELL.from_dense(torch.zeros(3, 3), tile=0)
