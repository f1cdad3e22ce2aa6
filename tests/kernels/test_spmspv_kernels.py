"""spmspv's kernels: on a GPU, or without one compiled for the CPU."""

import pytest
import torch
from pruned_cases import PATTERNS, assert_product, pruned

from sparsetrain import FallbackWarning
from sparsetrain.formats import RlcCsc
from sparsetrain.ops import spmspv
from sparsetrain.ops.spmspv import host_threshold, tallied_spmspv

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.kernels.decode import spmspv as kernels

HOPPER, SMALLEST = 227 * 1024, 99 * 1024  # of shared memory


def by_column(weight):
    return weight.T.contiguous().T


either_format = pytest.mark.parametrize("pack", [RlcCsc.from_dense, by_column])


@pytest.fixture
def device(csrc_device, monkeypatch):
    """Only the kernels can run."""
    monkeypatch.setattr(RlcCsc, "to_dense", lambda _: pytest.fail("fell back to plain torch"))
    if csrc_device == "cpu":
        monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
        monkeypatch.setattr(cuda, "shared_limit", lambda _: HOPPER)
        monkeypatch.setattr(kernels, "sm_count", lambda _: 2)
    return csrc_device


def check(weight, pack=RlcCsc.from_dense, tokens=1):
    x, bias = torch.randn(tokens, weight.shape[1]).to(weight), torch.randn(len(weight)).to(weight)
    packed, tally = pack(weight), torch.ones(2, dtype=torch.long, device=x.device)
    found = tallied_spmspv(x, packed, host_threshold(0.5), bias, tally, "sparse")
    assert_product(found, x * (x.abs() > 0.5), weight, bias)
    assert tally.tolist() == [1 + (x.abs() > 0.5).sum(), 1 + x.numel()]
    assert isinstance(packed, torch.Tensor) or torch.equal(kernels.expand(packed), weight)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_any_pattern(device, pattern):
    check(pruned(1100, 40, pattern, device=device))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 100), (1025, 3), (3, 1500), (5000, 9)])
def test_any_shape(device, rows, columns):
    check(pruned(rows, columns, device=device), tokens=2)


@pytest.mark.parametrize(("rows", "columns"), [(8, 1), (1032, 70), (3072, 33)])
def test_dense_columns(device, rows, columns):
    check(pruned(rows, columns, "full", device=device), by_column, tokens=2)


def test_a_dense_weight_that_lies_otherwise_is_copied_aloud(device):
    with pytest.warns(FallbackWarning, match="copies its dense weight"):
        check(pruned(7, 100, device=device), torch.clone)


@either_format
@pytest.mark.parametrize(("blocks", "columns"), [(1, 2500), (35, 2300)])
def test_however_the_columns_are_shared(device, pack, blocks, columns, monkeypatch):
    """One block has more columns than it lists at once, and 35 leave more sums than are added at once."""
    monkeypatch.setattr(kernels, "sm_count", lambda _: blocks)
    weight, x = pruned(16, columns, device=device), torch.randn(columns, device=device).bfloat16()
    assert_product(spmspv(x, pack(weight), 1.5), x * (x.abs() > 1.5), weight)


def test_it_fits_the_smallest_gpus_memory(device, monkeypatch):
    monkeypatch.setattr(cuda, "shared_limit", lambda _: SMALLEST)
    weight = pruned(1024, 40, device=device)
    assert kernels.block_shape(RlcCsc.from_dense(weight), SMALLEST).shared < SMALLEST
    check(weight)


@either_format
def test_skipped_columns_are_not_read_and_the_threshold_is_exact(device, pack):
    """0.3 lies between two bf16 numbers, and nearer to the upper one."""
    x = (
        torch.tensor([0.298828125, -0.30078125, 0.5, -0.0, 7], device=device)
        .bfloat16()
        .repeat_interleave(2)[::2]
    )
    weight = torch.ones(8, 5, device=device).bfloat16()
    weight[:, [0, 3]] = torch.nan
    sums = [
        spmspv(x, pack(weight), threshold).unique().tolist()
        for threshold in (0.3, 0.5, 1e39, float("inf"))
    ]
    assert sums == [[7.1875], [7], [0], [0]]
    x[2] = torch.nan
    assert spmspv(x, pack(weight), float("inf")).isnan().all()


@pytest.mark.gpu
@either_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "columns", "zeros"), [(5120, 13824, 0.5), (13824, 5120, 0.7), (27648, 5120, 0.9)]
)
def test_a_large_layer_repeats_bit_for_bit_in_a_graph(device, pack, dtype, rows, columns, zeros):
    weight = (
        torch.randn(rows, columns, device=device)
        * (torch.rand(rows, columns, device=device) > zeros)
    ).to(dtype)
    packed, x, graph = pack(weight), weight.new_ones(1, columns), torch.cuda.CUDAGraph()
    for path in ("sparse", "expand"):
        spmspv(x, packed, 0.75, path=path)
    with torch.cuda.graph(graph):
        found, expanded = (spmspv(x, packed, 0.75, path=path) for path in ("sparse", "expand"))
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_product(found, x * (x.abs() > 0.75), weight)
        assert torch.equal(found, spmspv(x, packed, 0.75))
        assert (expanded - found).float().norm() < 0.01 * found.float().norm()


@pytest.mark.gpu
@either_format
def test_offsets_past_two_to_the_31(device, pack):
    weight = torch.ones(2**15 + 8, 2**16, device=device, dtype=torch.bfloat16)
    weight[-1, -1], x = (
        5,
        weight.new_zeros(2**16).index_fill_(0, torch.tensor([0, 2**16 - 1], device=device), 1),
    )
    assert spmspv(x, pack(weight))[[0, -2, -1]].tolist() == [2, 2, 6]
