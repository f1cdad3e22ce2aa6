"""Packing and unpacking the three-layer format in PyTorch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pruned_cases import PATTERNS, pruned_matrix

from sparsetrain import UserError
from sparsetrain.formats import ThreeLayer, three_layer

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def assert_lossless(dense):
    """Check a round trip, and return the packed weight."""
    packed = ThreeLayer.from_dense(dense)
    assert packed.shape == dense.shape
    assert packed.dtype == dense.dtype
    assert packed.device == dense.device
    torch.testing.assert_close(packed.to_dense(), dense, rtol=0, atol=0, equal_nan=True)
    assert sum(packed.entries()) == dense.count_nonzero()
    return packed


@given(
    st.integers(0, 200),
    st.integers(0, 200),
    st.sampled_from(list(PATTERNS)),
    st.sampled_from(DTYPES),
)
def test_any_matrix_survives_a_round_trip(rows, columns, pattern, dtype):
    assert_lossless(pruned_matrix(rows, columns, pattern, dtype))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_matrix_packed_in_chunks_survives_a_round_trip(pattern, monkeypatch):
    monkeypatch.setattr(three_layer, "WEIGHTS_PER_CHUNK", 2**15)
    assert_lossless(pruned_matrix(333, 200, pattern))


@pytest.mark.parametrize("shape", [(0, 0), (0, 9), (9, 0), (1, 1), (7, 100), (64, 64), (128, 256)])
def test_strides_and_gradients_do_not_matter(shape):
    assert_lossless(pruned_matrix(*shape[::-1]).T)
    assert not assert_lossless(torch.nn.Parameter(pruned_matrix(*shape))).to_dense().requires_grad


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_inf_and_subnormals_survive_in_every_layer(dtype):
    subnormal = torch.finfo(dtype).tiny / 4
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, subnormal, -1.0], dtype=dtype)
    dense = values[torch.randint(5, (64, 64))].masked_fill(torch.rand(64, 64) < 0.4, 0)
    assert all(assert_lossless(dense).entries())


def test_its_size_at_50_and_at_70_percent_zeros():
    half = pruned_matrix(1024, 1024, "half")
    sparser = pruned_matrix(1024, 1024, "70% zeros")
    packed = ThreeLayer.from_dense(half)
    assert packed.nbytes <= 0.63 * half.nbytes
    assert packed.entries().residual < 0.01 * half.count_nonzero() < packed.entries().slot_filling
    assert ThreeLayer.from_dense(sparser).nbytes <= 0.59 * sparser.nbytes


def test_two_of_four_needs_only_the_first_layer():
    groups = torch.randn(64, 32, 4)
    two_random_columns = torch.rand(64, 32, 4).argsort()[..., :2]
    dense = groups.scatter(2, two_random_columns, 0).flatten(1)
    assert assert_lossless(dense).entries() == (64 * 64, 0, 0)


@pytest.mark.parametrize(
    ("dense", "message"),
    [
        (torch.ones(3), r"shape \(3,\)"),
        (torch.ones(3, 3, dtype=torch.int8), "torch.int8"),
        (torch.ones(3, 3, device="meta"), "holds its values"),
        (torch.eye(3).to_sparse(), "ordinary tensor"),
        ([[1.0]], "ordinary tensor"),
    ],
)
def test_anything_but_a_float_matrix_is_refused(dense, message):
    with pytest.raises(UserError, match=message):
        ThreeLayer.from_dense(dense)


def test_to_moves_but_does_not_cast():
    packed = ThreeLayer.from_dense(pruned_matrix(7, 100))
    assert packed.to("meta").device.type == "meta"
    with pytest.raises(UserError, match=r"device, not torch\.float16"):
        packed.to(torch.float16)
