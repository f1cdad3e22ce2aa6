"""The sparse FFN's Hopper backend, on such a GPU or else on the CPU through the emulator."""

import pytest
import torch
from ffn_cases import PATTERNS, assert_matches_reference, make_case, outputs_and_gradients

from sparsetrain import FallbackWarning
from sparsetrain.ops import sparse_ffn

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.kernels.ffn import hopper_gemms
from sparsetrain.ops.ffn import function
from sparsetrain.ops.ffn.backends import hopper, triton
from sparsetrain.ops.ffn.interface import FfnWeights


@pytest.fixture
def device(kernel_device, csrc_device, monkeypatch):
    """A device on which `sparse_ffn` can take only the Hopper backend."""
    monkeypatch.setattr(triton, "forward", lambda *_: pytest.fail("fell back to Triton"))
    if kernel_device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    if kernel_device == "cpu":
        monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    return csrc_device


def run_forward(case):
    """Run forward without the biases, and return the token tiles' unions and what it saved."""
    x, gate, up, down = (case[name].detach() for name in ("x", "gate", "up", "down"))
    params = FfnWeights(gate, up, down, gate_bias=None, up_bias=None, down_bias=None)
    saved_tensors = hopper.empty_saved(x, params)
    hopper.forward(x, params, False, None, saved_tensors)
    unions, _, saved = hopper._unpack_saved(saved_tensors)
    return unions, saved


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_exact_at_any_density(device, pattern, gated):
    assert_matches_reference(
        sparse_ffn, make_case(300, 72, 330, pattern, torch.bfloat16, device, gated)
    )


@pytest.mark.parametrize("gated", [True, False])
def test_biases_and_token_mask(device, gated):
    case = make_case(
        260, 72, 200, "late burst", torch.bfloat16, device, gated, bias=True, masked=True
    )
    assert_matches_reference(sparse_ffn, case)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("pattern", ["sparse", "late burst"])
def test_squared_relu(device, pattern, gated):
    case = make_case(
        260, 72, 200, pattern, torch.bfloat16, device, gated, bias=True, masked=True, squared=True
    )
    assert_matches_reference(sparse_ffn, case)


@pytest.mark.parametrize(
    ("tokens", "hidden", "neurons"),
    [
        (1, 8, 1),
        (16500, 16, 70),
        (9, 16, 16500),
        pytest.param(129, 8, 65536, marks=pytest.mark.gpu),
    ],
)
def test_any_shape_and_several_sort_windows(device, tokens, hidden, neurons):
    assert_matches_reference(
        sparse_ffn, make_case(tokens, hidden, neurons, "half", torch.bfloat16, device)
    )


@pytest.mark.parametrize("frozen", [["x"], ["gate", "up", "down"]])
def test_frozen_tensors(device, frozen):
    case = make_case(130, 72, 200, "sparse", torch.bfloat16, device)
    assert_matches_reference(sparse_ffn, case | {name: case[name].detach() for name in frozen})


@pytest.mark.gpu
def test_the_gate_is_exact_with_more_clusters_than_fit_at_once(device, monkeypatch):
    monkeypatch.setattr(hopper_gemms, "_has_other_ranks", lambda: True)
    assert_matches_reference(
        sparse_ffn, make_case(4200, 72, 5632, "sparse", torch.bfloat16, device)
    )


def test_inference_equals_training(device):
    case = make_case(300, 72, 200, "sparse", torch.bfloat16, device)
    with torch.no_grad():
        inference = sparse_ffn(**case)
    training = sparse_ffn(**case)
    assert all(torch.equal(a, b) for a, b in zip(inference, training, strict=True))


def test_recomputed_tiles_equal_saved_ones(device, monkeypatch):
    case = make_case(300, 264, 600, "half", torch.bfloat16, device, bias=True)
    case["x"].data.normal_()  # The GEMMs must round, which they do not on the x of `make_case`.
    dy = torch.randn_like(case["x"])

    runs = []
    # Of the three token tiles, these capacities save none, some and all.
    for capacity, expected_recomputed in ((0, {3}), (60000, {1, 2}), (300 * 600, {0})):
        monkeypatch.setattr(hopper, "saved_capacity", lambda *_, capacity=capacity: capacity)
        _, saved = run_forward(case)
        recomputed_tiles = (saved.starts.view(3, -1)[:, 0] < 0).sum().item()
        assert recomputed_tiles in expected_recomputed
        runs.append(outputs_and_gradients(sparse_ffn, case, dy))

    for run in runs[1:]:
        for name, value in runs[0].items():
            assert torch.equal(run[name], value), name


def test_tokens_that_fire_alike_share_a_tile(device):
    # Token t fires the 64 neurons n with n % 8 == t % 4, so half of the neurons never fire.
    case = make_case(512, 8, 512, "none", torch.bfloat16, device)
    one_hot = torch.eye(8, device=device)
    case["x"].data[:] = one_hot[torch.arange(512) % 4]
    case["gate"].data[:] = one_hot[torch.arange(512) % 8]

    unions, saved = run_forward(case)
    assert unions.lengths.tolist() == [64] * 4  # In the order of the text, each would be 256.
    assert unions.order.tolist() == sorted(range(512), key=lambda token: token % 4)
    assert saved.neuron_order.tolist() == sorted(range(512), key=lambda neuron: neuron % 8 >= 4)


@pytest.mark.parametrize(
    ("hidden", "neurons", "reason"), [(37, 200, r"hidden.* 8\b"), (64, 65537, "65536 neurons")]
)
def test_unsupported_sizes_fall_back_with_a_warning(device, hidden, neurons, reason):
    indexed_device = torch.empty(0, device=device).device
    with pytest.warns(FallbackWarning, match=reason):
        assert not function.uses_hopper_backend(indexed_device, hidden, neurons)
