"""The CUDA kernels for 4-bit weights, on a GPU or else on the CPU through the emulator."""

import pytest
import torch
import torch.nn.functional as F
from pruned_cases import eager_prefill

from sparsetrain import FallbackWarning
from sparsetrain.formats import int4_columns
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.ops import quantized
from sparsetrain.ops.int4 import int4_linear, thresholded_int4_linear
from sparsetrain.ops.thresholds import host_threshold
from sparsetrain.ops.weight_formats import expand_weight

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.kernels.decode import int4 as kernels

# The group size, and whether there are zero points. The emulator compiles anew for each.
SYMMETRIC = (128, False)
ASYMMETRIC = (96, True)


def make_weight(rows, groups, scheme, device="cpu", dtype=torch.bfloat16):
    """Return a weight by column, and the dense matrix that the checkpoint's layout expands to."""
    group_size, has_zero_points = scheme
    codes = torch.randint(16, (rows, groups * group_size), dtype=torch.uint8, device=device)
    scales = (torch.randn(rows, groups, device=device) / 8).to(dtype)
    zero_points = torch.randint_like(codes[:, :groups], 16) if has_zero_points else None
    by_row = QuantizedMatrix.from_codes(codes, 4, scales, zero_points)
    return Int4Columns.from_rows(by_row), by_row.to_dense()


def assert_matches(y, x, dense, bias=None):
    """Every output must be the exact one, but for one rounding and an fp32 sum's error."""
    expected = F.linear(x.double(), dense.double(), None if bias is None else bias.double())
    slack = 1e-4 * expected.square().mean().sqrt().item()
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(y.dtype).eps / 2, atol=slack)


def check_layer(weight, dense, tokens, threshold=0.0):
    x = torch.randn(tokens, dense.shape[1]).to(dense)
    bias = torch.randn(len(dense)).to(dense)
    counts = torch.ones(2, dtype=torch.long, device=x.device)  # The kernel adds to them.
    y = thresholded_int4_linear(x, weight, host_threshold(threshold), bias, counts)
    passes = x.double().abs() > threshold
    assert_matches(y, x * passes, dense, bias)
    assert counts.tolist() == [1 + passes.sum(), 1 + x.numel()]


@pytest.fixture
def launched(csrc_device, monkeypatch):
    """The names of the kernels that have been launched."""
    names = []
    launch = cuda.launch

    def recording_launch(kernel, *args, **kwargs):
        names.append(kernel)
        launch(kernel, *args, **kwargs)

    monkeypatch.setattr(cuda, "launch", recording_launch)
    return names


@pytest.fixture
def device(csrc_device, launched, monkeypatch):
    """A device on which a kernel must run. The emulated one has three SMs."""
    monkeypatch.setattr(Int4Columns, "dense_rows", lambda *_: pytest.fail("fell back"))
    if csrc_device == "cpu":
        monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
        monkeypatch.setattr(cuda, "shared_limit", lambda _: 227 * 1024)
        monkeypatch.setattr(kernels, "sm_count", lambda _: 3)
    yield csrc_device
    assert launched


def test_a_layers_prefill_needs_no_operator(device):
    weight, dense = make_weight(70, 2, SYMMETRIC, device)
    x, bias = torch.randn(5, 2, 256).to(dense).transpose(0, 1), torch.randn(70).to(dense)
    assert_matches(eager_prefill(weight, x, bias), x, dense, bias)


@pytest.mark.parametrize("threshold", [0, 0.5, 2.5])
@pytest.mark.parametrize(
    ("rows", "groups", "scheme"),
    [(1, 1, ASYMMETRIC), (1027, 7, ASYMMETRIC), (300, 9, SYMMETRIC)],
)
def test_one_token_of_any_shape_and_density(device, launched, rows, groups, scheme, threshold):
    check_layer(*make_weight(rows, groups, scheme, device), 1, threshold)
    assert launched == ["int4_gemv", "int4_gemv.add_slots"]


@pytest.mark.parametrize(("blocks", "groups"), [(1, 90), (20, 50)])
def test_one_token_on_any_number_of_blocks(device, blocks, groups, monkeypatch):
    """One block cannot list so many columns, and 19 leave more slots than are loaded at once."""
    monkeypatch.setattr(kernels, "sm_count", lambda _: blocks)
    check_layer(*make_weight(9, groups, ASYMMETRIC, device), 1, 0.1)


def test_a_full_list(device, monkeypatch):
    monkeypatch.setattr(kernels, "sm_count", lambda _: 1)
    check_layer(*make_weight(9, 64, SYMMETRIC, device), 1)


def test_skipped_groups_are_not_read_and_the_threshold_is_exact(device):
    codes = torch.full((8, 384), 9, dtype=torch.uint8, device=device)
    scales = torch.tensor([1, torch.nan, 1], device=device).bfloat16().repeat(8, 1)
    weight = Int4Columns.from_rows(QuantizedMatrix.from_codes(codes, 4, scales, None))
    x = scales.new_zeros(2 * 384)[::2]
    # The first two magnitudes are the bf16 numbers on either side of 0.3, and the upper is nearer.
    x[[130, 5, 127, 131, 256]] = x.new_tensor([0.298828125, -0.30078125, 0.5, -0.0, 7])

    def outputs(threshold):
        return thresholded_int4_linear(x, weight, host_threshold(threshold), None, None).unique()

    assert [outputs(value).tolist() for value in (0.3, 0.5, 1e39)] == [[7.1875], [7], [0]]
    x[0] = torch.nan  # It passes any threshold.
    assert outputs(float("inf")).isnan().all()


@pytest.mark.parametrize(
    ("tokens", "rows", "groups", "scheme"),
    [
        (2, 1, 1, ASYMMETRIC),
        (7, 515, 5, ASYMMETRIC),
        (16, 260, 7, SYMMETRIC),
        pytest.param(70, 258, 2, SYMMETRIC, marks=pytest.mark.gpu),
    ],
)
def test_several_tokens_of_any_shape(device, launched, tokens, rows, groups, scheme):
    check_layer(*make_weight(rows, groups, scheme, device), tokens, 0.5)
    assert launched == ["int4_gemm", "int4_gemm.add_slots"]


def test_a_job_on_more_blocks_than_are_added_at_once(device, monkeypatch):
    monkeypatch.setattr(kernels, "sm_count", lambda _: 10)
    check_layer(*make_weight(9, 14, ASYMMETRIC, device), 3)


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.gpu), 70])
def test_the_smallest_shared_memory_and_groups_of_64(device, tokens, monkeypatch):
    monkeypatch.setattr(cuda, "shared_limit", lambda _: 99 * 1024)
    check_layer(*make_weight(258, 5, (64, True), device), tokens)


def test_strided_misaligned_and_missing_tokens(device):
    weight, dense = make_weight(37, 1, ASYMMETRIC, device)
    storage = torch.randn(600).to(dense)
    for x in (storage[1:97], storage[:576:2].view(3, 96), storage[1:289].view(3, 1, 96)):
        assert_matches(int4_linear(x, weight), x, dense)
    assert int4_linear(storage[:0].view(0, 96), weight).shape == (0, 37)


def test_expanding_is_exact_and_serves_long_prompts_and_gradients(device, launched):
    weight, dense = make_weight(300, 3, ASYMMETRIC, device)
    assert torch.equal(expand_weight(weight), dense)
    x = torch.randn(257, 288).to(dense)
    torch.testing.assert_close(int4_linear(x, weight), F.linear(x, dense), rtol=0.02, atol=0.1)
    x = x[:1].requires_grad_()
    int4_linear(x, weight)[0, 299].backward()
    assert torch.equal(x.grad[0], dense[299])
    assert launched == ["int4_gemm.int4_expand"] * 3


@pytest.mark.parametrize("scheme", [SYMMETRIC, ASYMMETRIC])
def test_a_cpu_converts_and_unpacks_a_strip_at_a_time(scheme, monkeypatch):
    monkeypatch.setattr(int4_columns, "WEIGHTS_PER_CHUNK", 1)
    monkeypatch.setattr(quantized, "_CPU_CHUNK_WEIGHTS", 1)
    weight, dense = make_weight(600, 2, scheme, dtype=torch.float32)
    assert torch.equal(weight.to_dense(), dense)
    assert torch.equal(weight.dense_rows(slice(250, 515)), dense[250:515])
    check_layer(weight, dense, 2, 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 16, 30, 128])
@pytest.mark.parametrize(
    ("rows", "groups", "scheme"),
    [(5120, 108, SYMMETRIC), (13824, 160, (32, True)), (27648, 1, (5120, True))],
)
def test_a_chain_of_large_layers_is_deterministic_in_a_cuda_graph(
    device, launched, rows, groups, scheme, tokens, dtype
):
    """The second layer starts while the first still runs, and must wait for its input."""
    first, first_dense = make_weight(rows, groups, scheme, device, dtype)
    second, second_dense = make_weight(1000, rows // 128, SYMMETRIC, device, dtype)
    assert torch.equal(expand_weight(first), first_dense)
    x = first_dense.new_ones(tokens, first.shape[1]) / 64

    def run():
        h = int4_linear(x, first)
        return h, thresholded_int4_linear(h, second, host_threshold(0.25), None, None)

    run()  # The kernels must be loaded before the capture.
    assert launched[-2] == ("int4_gemv" if tokens == 1 else "int4_gemm")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        h, y = run()
    for _ in range(3):
        x.normal_(std=1 / 64)
        graph.replay()
        assert_matches(h, x, first_dense)
        assert_matches(y, h * (h.abs() > 0.25), second_dense)
        assert torch.equal(y, run()[1])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2])
def test_offsets_past_two_to_the_32(device, tokens):
    strips = 513
    columns = 2**16
    codes = torch.full((strips, columns, 128), 0x99, dtype=torch.uint8, device=device)
    codes[-1, -1, -1] = 0xD9
    scales = torch.ones(strips, columns // 128, 256, dtype=torch.bfloat16, device=device)
    weight = Int4Columns(scales, codes, codes[:, :0], torch.Size((256 * strips, columns)))
    x = scales.new_zeros(tokens, columns)
    x[:, [0, -1]] = 1
    assert int4_linear(x, weight)[-1, [0, -2, -1]].tolist() == [2, 2, 6]


@pytest.mark.gpu
def test_fp32_on_a_gpu_falls_back_with_a_warning():
    with pytest.warns(FallbackWarning, match="unpacked in PyTorch"):
        check_layer(*make_weight(40, 2, SYMMETRIC, "cuda", torch.float32), 1, 0.5)
