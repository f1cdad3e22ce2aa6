"""The sparse path on slices of the tokens, as it runs under activation checkpointing."""

import pytest
import torch
from ffn_cases import assert_close_under_autocast, assert_matches_reference, make_case

from sparsetrain.config.load import load_config
from sparsetrain.models.build import config_from_settings
from sparsetrain.nn import SparseFFN, path_costs
from sparsetrain.nn.path_costs import PathCosts
from sparsetrain.ops.ffn.function import run_sparse_path
from sparsetrain.ops.ffn.interface import FfnWeights
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.module import LanguageModel

pytest.importorskip("triton")

from sparsetrain.kernels import cuda
from sparsetrain.ops.ffn.backends import triton

NEURONS = 200 if torch.cuda.is_available() else 40
CHECKPOINTING = "train.activation_checkpointing=true"


def sliced_ffn(x, mask, activation="relu", **parameters):
    arguments = [parameters.get(name) for name in FfnWeights._fields]
    return run_sparse_path(x, arguments, mask, activation, [], slices=4)


def first_ffn(*overrides):
    sizes = ["model.hidden_size=32", f"model.intermediate_size={NEURONS}", "model.layers=1"]
    config = load_config("smoke", [*sizes, "train.accelerator=cpu", *overrides])
    architecture = config_from_settings(config.model, 64, eos_token_id=0, seq_len=16)
    module = LanguageModel(config, architecture, None, choose_hardware(config.train))
    return module.model.model.layers[0].mlp


@pytest.mark.parametrize(
    ("tokens", "pattern", "gated"),
    [(400, "sparse", True), (300, "late burst", False), (5, "all", True)],
)
def test_slices_are_exact(each_kernel_backend, tokens, pattern, gated):
    case = make_case(
        tokens, 32, NEURONS, pattern, torch.float16, each_kernel_backend, gated, True, True
    )
    assert_matches_reference(sliced_ffn, case)


@pytest.mark.parametrize("frozen", [["x"], ["gate", "up", "down"]])
def test_fp32_weights_and_frozen_tensors(kernel_device, frozen):
    case = make_case(200, 32, NEURONS, "sparse", torch.float32, kernel_device)
    for name in frozen:
        case[name].requires_grad_(False)
    assert_close_under_autocast(sliced_ffn, case)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([CHECKPOINTING], [128] * 4),
        ([CHECKPOINTING, "model.gated=false"], [128] * 6),
        ([CHECKPOINTING, "train.slice_sparse_path=false"], [512]),
        ([], [512]),
    ],
)
def test_a_run_takes_slices_only_with_activation_checkpointing(
    kernel_device, monkeypatch, overrides, expected
):
    lengths = []

    def recording(x, *arguments, backward=triton.backward):
        lengths.append(len(x))
        return backward(x, *arguments)

    monkeypatch.setattr(cuda, "is_hopper", lambda _: False)
    monkeypatch.setattr(triton, "backward", recording)
    ffn = first_ffn(*overrides).to(kernel_device).half()
    ffn.path = "sparse"
    x = torch.zeros(sum(expected), 32, dtype=torch.float16, device=kernel_device)
    torch._dynamo.reset()
    torch.compile(ffn, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert lengths == expected


def test_a_cpu_takes_no_slices_and_so_counts_none_in_its_choice_of_a_path():
    def cost(tokens, *overrides):
        costs = PathCosts([first_ffn(*overrides)], torch.device("cpu"))
        return costs.predict(torch.full((1, NEURONS), 0.01), torch.tensor([tokens])).item()

    assert cost(4096.0, CHECKPOINTING) == cost(4096.0) < cost(1024.0)


@pytest.mark.parametrize(
    ("sizes", "tokens", "slices", "gains"),
    [
        ((2048, 5632), 16384, 4, False),  # An H100 took 0.87 times as many such steps as dense.
        ((2048, 5632), 16384, 1, True),
        ((2048, 5632), 24576, 4, True),
        ((4096, 14336), 8192, 4, True),
    ],
)
def test_an_h100_stays_dense_where_the_launches_of_the_slices_take_too_long(
    monkeypatch, sizes, tokens, slices, gains
):
    monkeypatch.setattr(path_costs, "uses_hopper_backend", lambda *_: True)
    with torch.device("meta"):
        ffn = SparseFFN(*sizes)
    ffn._slices = slices
    rates = torch.full((1, sizes[1]), 30 / sizes[1])
    cost = PathCosts([ffn], torch.device("cpu")).predict(rates, torch.tensor([float(tokens)]))
    assert (cost.item() < 0.96) == gains
