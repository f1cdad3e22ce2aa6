"""spmm's kernels: on a GPU, or without one compiled for the CPU."""

import pytest
import torch
from pruned_cases import PATTERNS, assert_product, pruned

from sparsetrain.formats import ThreeLayer
from sparsetrain.ops import spmm

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.kernels.decode import spmm as kernels

HOPPER, SMALLEST = 227 * 1024, 99 * 1024  # of shared memory


@pytest.fixture
def device(csrc_device, monkeypatch):
    """Only the kernels can run."""
    monkeypatch.setattr(ThreeLayer, "to_dense", lambda _: pytest.fail("fell back to plain torch"))
    if csrc_device == "cpu":
        monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
        monkeypatch.setattr(cuda, "shared_limit", lambda _: HOPPER)
        monkeypatch.setattr(kernels, "sm_count", lambda _: 3)
    return csrc_device


def check(weight, tokens, biased=False):
    x, bias = (
        torch.randn(tokens, weight.shape[1]).to(weight),
        torch.randn(len(weight)).to(weight) if biased else None,
    )
    packed = ThreeLayer.from_dense(weight)
    assert_product(found := spmm(x, packed, bias, path="sparse"), x, weight, bias)
    assert found.is_contiguous()
    assert torch.equal(kernels.expand(packed), weight)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_any_pattern(device, pattern):
    check(pruned(192, 320, pattern, device=device), 8)


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 1), (7, 100), (65, 63), (3, 1500), (700, 8), (130, 1030)]
)
def test_any_shape(device, rows, columns):
    check(pruned(rows, columns, device=device), 3, biased=True)


@pytest.mark.parametrize("room", [HOPPER, SMALLEST])
@pytest.mark.parametrize("tokens", [1, 13, 32, 33, 70])
def test_any_number_of_tokens_in_any_gpus_memory(device, tokens, room, monkeypatch):
    room = min(room, cuda.shared_limit(device))
    monkeypatch.setattr(cuda, "shared_limit", lambda _: room)
    check(pruned(270, 200, device=device), tokens, biased=True)


@pytest.mark.parametrize("blocks", [1, 2, 9])
def test_however_the_steps_are_shared(device, blocks, monkeypatch):
    """One block takes more steps than it looks ahead, and nine split a strip further than is added at once."""
    monkeypatch.setattr(kernels, "sm_count", lambda _: blocks)
    check(pruned(40, 64 * 8 * 35, device=device), 2)


def test_x_may_lie_anywhere(device):
    weight, wide = pruned(64, 64, device=device), torch.randn(65, 128, device=device).bfloat16()
    packed = ThreeLayer.from_dense(weight)
    for x in (
        wide[:4, ::2],
        wide[:64, :4].T,
        wide.flatten()[1:257].view(4, 64),
        wide[0, :64].expand(2, 3, 64),
    ):
        assert_product(spmm(x, packed, wide[1, ::2], path="sparse"), x, weight, wide[1, ::2])


def test_what_is_not_finite_stays_in_its_row_and_token(device):
    weight, x = pruned(64, 100, device=device), torch.randn(4, 100, device=device).bfloat16()
    weight[5, :4], x[2] = torch.tensor([1, 1, 1, torch.nan]), torch.nan
    spoilt = ~spmm(x, ThreeLayer.from_dense(weight), path="sparse").isfinite()
    assert torch.equal(spoilt, (x @ weight.T).isnan())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 16, 32, 64])
def test_a_large_layer_repeats_bit_for_bit_in_a_graph(device, dtype, tokens):
    weight = (
        torch.randn(5120, 7168, device=device) * (torch.rand(5120, 7168, device=device) < 0.5)
    ).to(dtype)
    packed, x, graph = (
        ThreeLayer.from_dense(weight),
        weight.new_ones(tokens, 7168),
        torch.cuda.CUDAGraph(),
    )
    for path in ("sparse", "expand"):
        spmm(x, packed, path=path)
    with torch.cuda.graph(graph):
        found, expanded = (spmm(x, packed, path=path) for path in ("sparse", "expand"))
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_product(found, x, weight)
        assert torch.equal(found, spmm(x, packed, path="sparse"))
        assert torch.equal(expanded, x @ weight.T)
