"""The stored record of thresholds, and `evaluate` on a model that has one."""

import copy
from pathlib import Path

import pytest
import torch
from compress_cases import TEXT, ReferenceThresholds
from models.tiny import tiny_config, tiny_model, tiny_tokenizer

from sparsetrain import UserError
from sparsetrain.data.corpus import TextStream
from sparsetrain.inference.evaluate import evaluate
from sparsetrain.inference.packing.prepare import prepare_for_decode
from sparsetrain.models import patch
from sparsetrain.models.load import load_architecture
from sparsetrain.models.thresholds import THRESHOLDS_KEY, read_thresholds, store_thresholds
from sparsetrain.ops.thresholds import apply_threshold

VERSION_1 = Path(__file__).parents[1] / "stored" / "thresholds-1"
LAYER_THRESHOLDS = {
    "self_attn.q_proj": 0.625,
    "self_attn.k_proj": 0.625,
    "self_attn.v_proj": 0.625,
    "self_attn.o_proj": 0.25,
    "mlp.gate_proj": 0.75,
    "mlp.up_proj": 0.75,
    "mlp.down_proj": 0.0,
}
THRESHOLDS = {
    f"model.layers.{index}.{name}": threshold
    for index in range(2)
    for name, threshold in LAYER_THRESHOLDS.items()
}


def score(model, **keywords):
    return evaluate(
        model, tiny_tokenizer(), TextStream(str(TEXT)), samples=3, batch_size=2, **keywords
    )


def assert_same_scores(model, reference):
    result = score(model)
    expected = score(reference)
    assert result.loss == pytest.approx(expected.loss, rel=1e-4)
    assert result.activation_sparsity == pytest.approx(expected.activation_sparsity, rel=1e-4)


def with_thresholds(thresholds=THRESHOLDS, activation="silu"):
    model = tiny_model(activation=activation)
    store_thresholds(model.config, thresholds, 0.5)
    return model


def test_version_1_is_read():
    assert read_thresholds(load_architecture(VERSION_1)) == THRESHOLDS
    assert read_thresholds(tiny_config()) == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"version": None}, "format sparsetrain/threshold-record"),
        ({"layers": [0.5]}, "damaged.* layers"),
        *(
            ({"layers": {"a.b": value}}, r"damaged.* a\.b")
            for value in (-1, torch.nan, torch.inf, "1", True)
        ),
    ],
)
def test_a_damaged_or_newer_record_is_refused(change, message):
    config = load_architecture(VERSION_1)
    getattr(config, THRESHOLDS_KEY).update(change)
    with pytest.raises(UserError, match=message):
        read_thresholds(config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("threshold", [0.0, 1e-50, 1 - 1e-9, 1.0, 1e300])
def test_inputs_are_compared_as_real_numbers(dtype, threshold):
    x = torch.tensor([0, 1e-7, -0.5, 1, -1, 1.01, 6e4, torch.inf, torch.nan], dtype=dtype)
    expected = torch.where(x.double().abs() <= threshold, 0, x)
    masked = apply_threshold(x, threshold)
    torch.testing.assert_close(masked, expected, rtol=0, atol=0, equal_nan=True)


def test_every_token_is_thresholded_and_counted(monkeypatch):
    # The reference would count the tokens of the head's trial run too.
    monkeypatch.setattr("sparsetrain.inference.evaluate._find_chunkable_head", lambda _: None)
    model = with_thresholds()
    reference = tiny_model(activation="silu")
    dense = score(reference)
    reference_hooks = ReferenceThresholds(reference, THRESHOLDS)
    result = score(model)
    assert result.loss == score(reference).loss != dense.loss
    assert result.activation_sparsity == reference_hooks.sparsity()
    assert score(model, thresholds=False) == dense
    getattr(model.config, THRESHOLDS_KEY)["version"] = 2
    assert score(model, thresholds=False) == dense
    with pytest.raises(UserError, match="version 2"):
        score(model)


def test_swapped_layers_are_thresholded_by_name():
    model = with_thresholds()
    for layer in map(model.get_submodule, THRESHOLDS):
        layer.weight.data[:, ::2] = 0
    packed = copy.deepcopy(model)
    assert len(prepare_for_decode(packed, device=None).swapped) == len(THRESHOLDS)
    assert_same_scores(packed, model)


def test_thresholds_in_a_sparse_ffn_or_without_a_module_are_skipped():
    model = with_thresholds(THRESHOLDS | {"model.layers.9.self_attn.q_proj": 1.0}, "relu")
    patch(model)
    outside_ffns = {name: threshold for name, threshold in THRESHOLDS.items() if "mlp" not in name}
    assert_same_scores(model, with_thresholds(outside_ffns, "relu"))
