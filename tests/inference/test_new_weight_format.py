"""A new weight format takes one class and one entry in `WEIGHT_FORMATS`."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from generation_cases import PROMPTS, pruned_model, stock_tokens, with_thresholds
from models.tiny import tiny_tokenizer

import sparsetrain
from sparsetrain.formats.packed import PackedWeight
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops.packed import WeightFormat
from sparsetrain.ops.thresholds import add_input_counts, apply_threshold
from sparsetrain.ops.weight_formats import WEIGHT_FORMATS


@dataclass(frozen=True, eq=False, repr=False)
class SignAndMagnitude(PackedWeight):
    _magnitudes: torch.Tensor
    _signs: torch.Tensor
    shape: torch.Size

    @staticmethod
    def _pack(dense):
        return dense.abs(), dense.sign().to(torch.int8)

    def to_dense(self):
        return self._magnitudes * self._signs

    def _tensors(self):
        return self._magnitudes, self._signs


TOY_FORMAT = WeightFormat(
    name="toy",
    kernel_description="the toy kernel",
    pack=SignAndMagnitude.from_dense,
    linear=lambda x, weight, bias: F.linear(x, weight.to_dense(), bias),
    max_sparse_tokens=lambda weight: 4,
    estimate_us=lambda workload: 0.0,
    chosen_for="pruned",
)


@pytest.fixture
def register(monkeypatch):
    """Return a function that adds the toy format to the table, with some fields changed."""

    def add_to_table(**changes):
        monkeypatch.setitem(WEIGHT_FORMATS, SignAndMagnitude, replace(TOY_FORMAT, **changes))

    return add_to_table


def generate(model):
    return sparsetrain.generate(model, PROMPTS, tokenizer=tiny_tokenizer(), max_new_tokens=5)


def packed_types(model):
    return {type(layer.packed) for layer in model.modules() if isinstance(layer, PackedLinear)}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_is_chosen_decodes_is_reported_and_saves(family, register, monkeypatch):
    register()
    monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
    stock = pruned_model(family)
    model = copy.deepcopy(stock)
    report = sparsetrain.pack(model)
    assert packed_types(model) == {SignAndMagnitude}
    result = generate(model)
    assert result.tokens == stock_tokens(stock, tiny_tokenizer(), PROMPTS, 5)
    assert {result.kernels[name] for name in report.swapped} == {"the toy kernel"}
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("applies_threshold", [False, True])
def test_thresholds_apply_whether_or_not_it_does_so_itself(applies_threshold, register):
    calls = []

    def thresholded_linear(x, weight, threshold, bias, counts):
        calls.append(1)
        masked = apply_threshold(x, threshold.item())
        add_input_counts(counts, masked)
        return F.linear(masked, weight.to_dense(), bias)

    register(thresholded_linear=thresholded_linear if applies_threshold else None)
    model = with_thresholds(pruned_model().double())
    expected = generate(model)
    sparsetrain.pack(model)
    assert packed_types(model) == {SignAndMagnitude}
    result = generate(model)
    assert result.tokens == expected.tokens
    assert result.activation_sparsity == pytest.approx(expected.activation_sparsity)
    assert bool(calls) == applies_threshold


def test_weights_that_come_packed_are_never_packed_again(register):
    register(chosen_for=None, repack_on_cast=False, pack=lambda _: pytest.fail("packed again"))
    stock = pruned_model()
    model = copy.deepcopy(stock)
    mlp = model.model.layers[0].mlp
    mlp.down_proj = PackedLinear(SignAndMagnitude.from_dense(mlp.down_proj.weight), bias=None)
    sparsetrain.pack(model)
    model.double()
    assert isinstance(mlp.down_proj.packed, SignAndMagnitude)
    assert not isinstance(model.model.layers[1].mlp.down_proj.packed, SignAndMagnitude)
    assert generate(model).tokens == stock_tokens(stock.double(), tiny_tokenizer(), PROMPTS, 5)
