"""The kernels for three-layer weights, on a GPU or else on the CPU through the emulator."""

import pytest
import torch
from pruned_cases import PATTERNS, assert_matches_linear, eager_prefill, pruned_matrix
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from sparsetrain import FallbackWarning, UserError
from sparsetrain.formats import ThreeLayer
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops import spmm

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.kernels.decode import spmm as kernels

# The shared memory that a block may use on Hopper, and on the smallest GPUs from Ampere on.
HOPPER_SHARED_BYTES = 227 * 1024
SMALLEST_SHARED_BYTES = 99 * 1024


@pytest.fixture
def device(csrc_device, monkeypatch):
    """A device on which `spmm` can only run the kernels. The emulated one has three SMs."""
    monkeypatch.setattr(ThreeLayer, "to_dense", lambda _: pytest.fail("fell back to the reference"))
    if csrc_device == "cpu":
        monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
        monkeypatch.setattr(cuda, "shared_limit", lambda _: HOPPER_SHARED_BYTES)
        monkeypatch.setattr(kernels, "sm_count", lambda _: 3)
    return csrc_device


def check_kernels(weight, tokens, with_bias=False):
    """Pack a weight, and check both its matmul with random inputs and its expansion."""
    x = torch.randn(tokens, weight.shape[1]).to(weight)
    bias = torch.randn(len(weight)).to(weight) if with_bias else None
    packed = ThreeLayer.from_dense(weight)
    y = spmm(x, packed, bias, path="sparse")
    assert_matches_linear(y, x, weight, bias)
    assert y.is_contiguous()
    assert torch.equal(kernels.expand(packed), weight)


def test_a_layers_prefill_needs_no_operator(device):
    weight = pruned_matrix(70, 40, device=device)
    x, bias = torch.randn(2, 5, 40).to(weight), torch.randn(70).to(weight)
    assert_matches_linear(eager_prefill(ThreeLayer.from_dense(weight), x, bias), x, weight, bias)


def test_a_layers_prefill_keeps_a_forward_mode_tangent(csrc_device, monkeypatch):
    monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(cuda, "launch", lambda *_, **__: pytest.fail("a kernel has no tangent"))
    weight = pruned_matrix(70, 40, device=csrc_device)
    x, direction = torch.randn(2, 5, 40).to(weight)
    layer = PackedLinear(ThreeLayer.from_dense(weight), None)
    with forward_ad.dual_level(), torch.no_grad(), pytest.warns(FallbackWarning, match="forward"):
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction))).tangent
    assert_matches_linear(tangent, direction, weight)


@pytest.mark.parametrize("tokens", [4, 300], ids=["sparse", "expanded"])
@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
        lambda layer, x: torch.jit.trace(layer, x, check_trace=False),
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
@torch.no_grad()
def test_a_trace_of_a_layer_records_its_kernel(device, trace, tokens):
    weight = pruned_matrix(70, 40, device=device)
    example, x = torch.randn(2, tokens, 40).to(weight)
    traced = trace(PackedLinear(ThreeLayer.from_dense(weight), None), example)
    assert_matches_linear(traced(x), x, weight)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_any_pattern(device, pattern):
    check_kernels(pruned_matrix(192, 320, pattern, device=device), tokens=8)


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 1), (7, 100), (65, 63), (3, 1500), (700, 8), (130, 1030)]
)
def test_any_shape(device, rows, columns):
    check_kernels(pruned_matrix(rows, columns, device=device), tokens=3, with_bias=True)


@pytest.mark.parametrize("shared_bytes", [HOPPER_SHARED_BYTES, SMALLEST_SHARED_BYTES])
@pytest.mark.parametrize("tokens", [1, 13, 32, 33, 70])
def test_any_number_of_tokens_with_any_shared_memory(device, tokens, shared_bytes, monkeypatch):
    shared_bytes = min(shared_bytes, cuda.shared_limit(device))
    monkeypatch.setattr(cuda, "shared_limit", lambda _: shared_bytes)
    check_kernels(pruned_matrix(270, 200, device=device), tokens, with_bias=True)


@pytest.mark.parametrize("blocks", [1, 7])
def test_passes_share_the_thread_blocks(device, blocks, monkeypatch):
    """Each of the three passes gets a block, even if there are fewer SMs."""
    monkeypatch.setattr(kernels, "sm_count", lambda _: blocks)
    check_kernels(pruned_matrix(270, 136, device=device), tokens=131, with_bias=True)


def test_the_scratch_does_not_grow_with_the_tokens(device, monkeypatch):
    scratch_tokens = []
    launch = cuda.launch

    def record_scratch(name, *args, **kwargs):
        if name == "spmm":
            scratch_tokens.append(kwargs["arguments"]["partial_sums"].shape[1])
        launch(name, *args, **kwargs)

    monkeypatch.setattr(cuda, "launch", record_scratch)
    monkeypatch.setattr(kernels, "_TOKENS_PER_LAUNCH", 64)
    check_kernels(pruned_matrix(70, 40, device=device), tokens=131, with_bias=True)
    assert scratch_tokens == [64, 64, 3]


@pytest.mark.parametrize("blocks", [1, 2, 9])
def test_any_number_of_thread_blocks(device, blocks, monkeypatch):
    """The weight takes 35 steps, which is more than the 32 whose starts a warp reads at once.

    Nine blocks leave more partial sums than `add_slots` loads at once.
    """
    monkeypatch.setattr(kernels, "sm_count", lambda _: blocks)
    check_kernels(pruned_matrix(40, 64 * 8 * 35, device=device), tokens=2)


def test_x_may_have_any_strides_and_alignment(device):
    weight = pruned_matrix(64, 64, device=device)
    packed = ThreeLayer.from_dense(weight)
    storage = torch.randn(65, 128, device=device).bfloat16()
    bias = storage[1, ::2]

    strided = storage[:4, ::2]
    transposed = storage[:64, :4].T
    misaligned = storage.flatten()[1:257].view(4, 64)
    broadcast = storage[0, :64].expand(2, 3, 64)
    for x in (strided, transposed, misaligned, broadcast):
        assert_matches_linear(spmm(x, packed, bias, path="sparse"), x, weight, bias)


def test_a_nan_stays_in_its_row_or_token(device):
    weight = pruned_matrix(64, 100, device=device)
    weight[5, :4] = torch.tensor([1, 1, 1, torch.nan])
    x = torch.randn(4, 100, device=device).bfloat16()
    x[2] = torch.nan
    y = spmm(x, ThreeLayer.from_dense(weight), path="sparse")
    assert torch.equal(~y.isfinite(), (x @ weight.T).isnan())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 16, 32, 64])
def test_a_large_layer_is_deterministic_in_a_cuda_graph(device, dtype, tokens):
    weight = torch.randn(5120, 7168, device=device)
    weight = (weight * (torch.rand_like(weight) < 0.5)).to(dtype)
    packed = ThreeLayer.from_dense(weight)
    x = weight.new_ones(tokens, 7168)

    for path in ("sparse", "expand"):  # The kernels must be loaded before the capture.
        spmm(x, packed, path=path)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sparse_y = spmm(x, packed, path="sparse")
        expanded_y = spmm(x, packed, path="expand")

    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_matches_linear(sparse_y, x, weight)
        assert torch.equal(sparse_y, spmm(x, packed, path="sparse"))
        assert torch.equal(expanded_y, x @ weight.T)


@pytest.mark.parametrize("tokens", [4, 300], ids=["sparse", "expanded"])
def test_a_prefill_of_the_wrong_width_is_refused(device, tokens):
    weight = pruned_matrix(70, 40, device=device)
    with pytest.raises(UserError, match="takes 40 inputs"):
        eager_prefill(ThreeLayer.from_dense(weight), weight.new_ones(tokens, 48), None)
