"""Hopper's passes: on that GPU, or without one with their index kernels compiled for the CPU."""

import pytest
import torch
from ffn_cases import PATTERNS, assert_exact, make_case, results

from sparsetrain import FallbackWarning
from sparsetrain.ops import sparse_ffn

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.ops.ffn import function
from sparsetrain.ops.ffn.backends import hopper, triton
from sparsetrain.ops.ffn.block import Block


@pytest.fixture
def device(kernel_device, csrc_device, monkeypatch):
    monkeypatch.setattr(triton, "forward", lambda *_: pytest.fail("fell back to Triton"))
    if kernel_device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    if kernel_device == "cpu":
        monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    return csrc_device


def forward(case):
    x, block = (
        case["x"].detach(),
        Block(*(case[name].detach() for name in ("gate", "up", "down")), None, None, None),
    )
    saved = hopper.empty_saved(x, block)
    hopper.forward(x, block, None, saved)
    return hopper._unpack(saved)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_exact_at_any_density(device, pattern, gated):
    assert_exact(sparse_ffn, make_case(300, 72, 330, pattern, torch.bfloat16, device, gated))


@pytest.mark.parametrize("gated", [True, False])
def test_biases_and_mask(device, gated):
    assert_exact(
        sparse_ffn, make_case(260, 72, 200, "late burst", torch.bfloat16, device, gated, True, True)
    )


@pytest.mark.parametrize(
    "shape",
    [
        (1, 8, 1),
        (16500, 16, 70),
        (9, 16, 16500),
        pytest.param((129, 8, 65536), marks=pytest.mark.gpu),
    ],
)
def test_any_shape_and_several_windows(device, shape):
    assert_exact(sparse_ffn, make_case(*shape, "half", torch.bfloat16, device))


@pytest.mark.parametrize("frozen", [["x"], ["gate", "up", "down"]])
def test_frozen_tensors(device, frozen):
    case = make_case(130, 72, 200, "sparse", torch.bfloat16, device)
    assert_exact(sparse_ffn, case | {name: case[name].detach() for name in frozen})


def test_inference_equals_training(device):
    case = make_case(300, 72, 200, "sparse", torch.bfloat16, device)
    with torch.no_grad():
        inferred = sparse_ffn(**case)
    assert all(torch.equal(a, b) for a, b in zip(inferred, sparse_ffn(**case), strict=True))


def test_recomputed_tiles_equal_kept_ones(device, monkeypatch):
    """On products that round, unlike those of `make_case`."""
    case = make_case(300, 264, 600, "half", torch.bfloat16, device, bias=True)
    case["x"].data.normal_()
    dy, found = torch.randn_like(case["x"]), []
    for room, spilled in ((0, 3), (60000, None), (300 * 600, 0)):
        monkeypatch.setattr(hopper, "kept_capacity", lambda *_, room=room: room)
        count = (forward(case)[2].starts.view(3, -1)[:, 0] < 0).sum()
        assert 0 < count < 3 if spilled is None else count == spilled
        found.append(results(sparse_ffn, case, dy))
    assert all(
        torch.equal(other[name], value) for other in found[1:] for name, value in found[0].items()
    )


def test_tokens_that_fire_alike_share_a_tile(device):
    case = make_case(512, 8, 512, "none", torch.bfloat16, device)
    kinds = torch.eye(8, device=device)
    case["x"].data[:], case["gate"].data[:] = (
        kinds[torch.arange(512) % 4],
        kinds[torch.arange(512) % 8],
    )
    tiles, _, kept = forward(case)
    assert tiles.lengths.tolist() == [64] * 4  # in the order of the text, each would be 256
    assert tiles.order.tolist() == sorted(range(512), key=lambda token: token % 4)
    assert kept.neuron_order.tolist() == sorted(range(512), key=lambda neuron: neuron % 8 >= 4)


@pytest.mark.parametrize(
    ("shape", "reason"), [((37, 200), "multiple of 8"), ((64, 65537), "over 65536 neurons")]
)
def test_other_blocks_fall_back_aloud(device, shape, reason):
    with pytest.warns(FallbackWarning, match=reason):
        assert not function.uses_hopper_backend(torch.empty(0, device=device).device, *shape)
