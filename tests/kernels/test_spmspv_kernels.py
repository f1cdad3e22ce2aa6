"""The kernels for weights stored by column, on a GPU or else on the CPU through the emulator."""

import pytest
import torch
from pruned_cases import PATTERNS, assert_matches_linear, pruned_matrix

from sparsetrain import FallbackWarning
from sparsetrain.formats import RlcCsc
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops import spmspv
from sparsetrain.ops.spmspv import host_threshold, spmspv_with_counts

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.kernels.decode import spmspv as kernels

# The shared memory that a block may use on Hopper, and on the smallest GPUs from Ampere on.
HOPPER_SHARED_BYTES = 227 * 1024
SMALLEST_SHARED_BYTES = 99 * 1024


def column_major(weight):
    return weight.T.contiguous().T


each_format = pytest.mark.parametrize("pack", [RlcCsc.from_dense, column_major])


@pytest.fixture
def device(csrc_device, monkeypatch):
    """A device on which `spmspv` can only run the kernels. The emulated one has two SMs."""
    monkeypatch.setattr(RlcCsc, "to_dense", lambda _: pytest.fail("fell back to the reference"))
    if csrc_device == "cpu":
        monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
        monkeypatch.setattr(cuda, "shared_limit", lambda _: HOPPER_SHARED_BYTES)
        monkeypatch.setattr(kernels, "sm_count", lambda _: 2)
    return csrc_device


def check_kernels(weight, pack=RlcCsc.from_dense, tokens=1):
    """Pack a weight, and check its thresholded matmul, the counts of inputs, and its expansion."""
    x = torch.randn(tokens, weight.shape[1]).to(weight)
    bias = torch.randn(len(weight)).to(weight)
    packed = pack(weight)
    input_counts = torch.ones(2, dtype=torch.long, device=x.device)  # The kernel adds to them.
    y = spmspv_with_counts(x, packed, host_threshold(0.5), bias, input_counts, "sparse")

    passes = x.abs() > 0.5
    assert_matches_linear(y, x * passes, weight, bias)
    assert input_counts.tolist() == [1 + passes.sum(), 1 + x.numel()]
    if isinstance(packed, RlcCsc):
        assert torch.equal(kernels.expand(packed), weight)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_any_pattern(device, pattern):
    check_kernels(pruned_matrix(1100, 40, pattern, device=device))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 100), (1025, 3), (3, 1500), (5000, 9)])
def test_any_shape(device, rows, columns):
    check_kernels(pruned_matrix(rows, columns, device=device), tokens=2)


@pytest.mark.parametrize(("rows", "columns"), [(8, 1), (1032, 70), (3072, 33)])
def test_dense_columns(device, rows, columns):
    check_kernels(pruned_matrix(rows, columns, "full", device=device), column_major, tokens=2)


@pytest.mark.parametrize("under_autocast", [False, True])
def test_a_layers_prefill_needs_the_operator_only_under_autocast(device, under_autocast):
    weight = pruned_matrix(70, 40, dtype=torch.bfloat16, device=device)
    x, bias = torch.randn(2, 5, 40).to(weight), torch.randn(70).to(weight)
    layer = PackedLinear(RlcCsc.from_dense(weight), bias)
    autocast = torch.autocast(device, torch.float16, enabled=under_autocast)
    with torch.no_grad(), autocast, torch.profiler.profile() as profile:
        y = layer(x)
    assert y.dtype == weight.dtype
    assert_matches_linear(y, x, weight, bias)
    used_operator = any(event.name.startswith("sparsetrain::") for event in profile.events())
    assert used_operator == under_autocast


def test_a_row_major_dense_weight_is_copied_with_a_warning(device):
    with pytest.warns(FallbackWarning, match=r"(?s)spmspv.*transpose.* 8\b"):
        check_kernels(pruned_matrix(7, 100, device=device), torch.clone)


@each_format
@pytest.mark.parametrize(("blocks", "columns"), [(1, 2500), (35, 2300)])
def test_any_number_of_thread_blocks(device, pack, blocks, columns, monkeypatch):
    """One block needs several rounds, and 35 leave more slots than `add_slots` loads at once."""
    monkeypatch.setattr(kernels, "sm_count", lambda _: blocks)
    weight = pruned_matrix(16, columns, device=device)
    x = torch.randn(columns, device=device).bfloat16()
    assert_matches_linear(spmspv(x, pack(weight), 1.5), x * (x.abs() > 1.5), weight)


def test_a_block_fits_the_smallest_shared_memory(device, monkeypatch):
    monkeypatch.setattr(cuda, "shared_limit", lambda _: SMALLEST_SHARED_BYTES)
    weight = pruned_matrix(1024, 40, device=device)
    shape = kernels.choose_block_shape(RlcCsc.from_dense(weight), SMALLEST_SHARED_BYTES)
    assert shape.shared_bytes < SMALLEST_SHARED_BYTES
    check_kernels(weight)


@each_format
def test_skipped_columns_are_not_read_and_the_threshold_is_exact(device, pack):
    # The first two magnitudes are the bf16 numbers on either side of 0.3, and the upper is nearer.
    x = torch.tensor([0.298828125, -0.30078125, 0.5, -0.0, 7], device=device).bfloat16()
    x = x.repeat_interleave(2)[::2]  # This makes it strided.
    weight = torch.ones(8, 5, device=device).bfloat16()
    weight[:, [0, 3]] = torch.nan
    sums = [
        spmspv(x, pack(weight), threshold).unique().tolist()
        for threshold in (0.3, 0.5, 1e39, float("inf"))
    ]
    assert sums == [[7.1875], [7], [0], [0]]

    # A NaN passes any threshold.
    x[2] = torch.nan
    assert spmspv(x, pack(weight), float("inf")).isnan().all()


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "columns", "sparsity"), [(5120, 13824, 0.5), (13824, 5120, 0.7), (27648, 5120, 0.9)]
)
def test_a_large_layer_is_deterministic_in_a_cuda_graph(
    device, pack, dtype, rows, columns, sparsity
):
    weight = torch.randn(rows, columns, device=device)
    weight = (weight * (torch.rand_like(weight) > sparsity)).to(dtype)
    packed = pack(weight)
    x = weight.new_ones(1, columns)

    for path in ("sparse", "expand"):  # The kernels must be loaded before the capture.
        spmspv(x, packed, 0.75, path=path)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sparse_y = spmspv(x, packed, 0.75, path="sparse")
        expanded_y = spmspv(x, packed, 0.75, path="expand")

    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_matches_linear(sparse_y, x * (x.abs() > 0.75), weight)
        assert torch.equal(sparse_y, spmspv(x, packed, 0.75))
        assert (expanded_y - sparse_y).float().norm() < 0.01 * sparse_y.float().norm()


@pytest.mark.gpu
@each_format
def test_offsets_past_two_to_the_31(device, pack):
    weight = torch.ones(2**15 + 8, 2**16, device=device, dtype=torch.bfloat16)
    weight[-1, -1] = 5
    x = weight.new_zeros(2**16)
    x[0] = x[-1] = 1
    assert spmspv(x, pack(weight))[[0, -2, -1]].tolist() == [2, 2, 6]
