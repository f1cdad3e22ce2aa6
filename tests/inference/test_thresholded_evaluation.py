"""The stored record of thresholds, and `evaluate` under it."""

import copy
from pathlib import Path

import pytest
import torch
from compress_cases import TEXT
from models.tiny import tiny_config, tiny_model, tiny_tokenizer
from threshold_cases import ByTheBook

from sparsetrain import UserError
from sparsetrain.data.stream import Text
from sparsetrain.inference.evaluate import evaluate
from sparsetrain.inference.packing.prepare import arrange
from sparsetrain.models import patch
from sparsetrain.models.load import load_architecture
from sparsetrain.models.thresholds import KEY, read_thresholds, store_thresholds
from sparsetrain.ops.thresholds import thresholded

VERSION_1 = Path(__file__).parents[1] / "stored" / "thresholds-1"
BLOCK = {
    "self_attn.q_proj": 0.625,
    "self_attn.k_proj": 0.625,
    "self_attn.v_proj": 0.625,
    "self_attn.o_proj": 0.25,
}
BLOCK |= {"mlp.gate_proj": 0.75, "mlp.up_proj": 0.75, "mlp.down_proj": 0.0}
THRESHOLDS = {
    f"model.layers.{block}.{name}": value for block in range(2) for name, value in BLOCK.items()
}


def score(model, **keywords):
    return evaluate(model, tiny_tokenizer(), Text(str(TEXT)), samples=3, batch_size=2, **keywords)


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
        ({"version": 2}, "version 2.*Upgrade"),
        ({"version": None}, "is not in the format sparsetrain/threshold-record"),
        ({"layers": [0.5]}, "damaged: its layers must map"),
        *(
            ({"layers": {"a.b": x}}, "damaged: the threshold of a.b")
            for x in (-1, torch.nan, torch.inf, "1", True)
        ),
    ],
)
def test_a_damaged_or_newer_record_is_refused(change, message):
    config = load_architecture(VERSION_1)
    getattr(config, KEY).update(change)
    with pytest.raises(UserError, match=message):
        read_thresholds(config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("threshold", [0.0, 1e-50, 1 - 1e-9, 1.0, 1e300])
def test_inputs_are_compared_as_real_numbers(dtype, threshold):
    x = torch.tensor([0, 1e-7, -0.5, 1, -1, 1.01, 6e4, torch.inf, torch.nan], dtype=dtype)
    wanted = torch.where(x.double().abs() <= threshold, 0, x)
    torch.testing.assert_close(thresholded(x, threshold), wanted, rtol=0, atol=0, equal_nan=True)


def test_every_token_is_thresholded_and_counted(monkeypatch):
    monkeypatch.setattr(
        "sparsetrain.inference.evaluate.plain_head", lambda _: None
    )  # whose trial the book would count
    model, reference = with_thresholds(), tiny_model(activation="silu")
    dense, book = score(reference), ByTheBook(reference, THRESHOLDS)
    result = score(model)
    assert result.loss == score(reference).loss != dense.loss
    assert result.activation_sparsity == book.sparsity()
    assert score(model, thresholds=False) == dense
    getattr(model.config, KEY)["version"] = 2
    assert score(model, thresholds=False) == dense
    with pytest.raises(UserError, match="Upgrade"):
        score(model)


def test_swapped_layers_are_thresholded_by_name():
    model = with_thresholds()
    for layer in map(model.get_submodule, THRESHOLDS):
        layer.weight.data[:, ::2] = 0
    packed = copy.deepcopy(model)
    assert len(arrange(packed, None).swapped) == len(THRESHOLDS)
    found, wanted = score(packed), score(model)
    assert (found.loss, found.activation_sparsity) == pytest.approx(
        (wanted.loss, wanted.activation_sparsity), rel=1e-4
    )


def test_names_in_a_sparse_block_or_without_a_module_are_skipped():
    patch(model := with_thresholds(THRESHOLDS | {"model.layers.9.self_attn.q_proj": 1.0}, "relu"))
    found = score(model)
    wanted = score(
        with_thresholds({name: x for name, x in THRESHOLDS.items() if "mlp" not in name}, "relu")
    )
    assert (found.loss, found.activation_sparsity) == pytest.approx(
        (wanted.loss, wanted.activation_sparsity), rel=1e-4
    )
