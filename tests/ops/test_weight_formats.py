"""The choice of a weight format by the atlas's cost models."""

import pytest

from sparsetrain.atlas.formats import LayerWorkload
from sparsetrain.ops.spmm import THREE_LAYER
from sparsetrain.ops.spmspv import COLUMN_MAJOR, RLC_CSC
from sparsetrain.ops.weight_formats import fastest_format

DENSE = None


@pytest.mark.parametrize(
    ("weight_density", "input_density", "tokens", "expected"),
    [
        (0.5, 0.5, 1, RLC_CSC),
        (0.3, 1.0, 1, RLC_CSC),
        (0.5, 1.0, 1, THREE_LAYER),
        (0.4, 0.4, 16, THREE_LAYER),
        (1.0, 0.5, 1, COLUMN_MAJOR),
        (1.0, 0.5, 2, DENSE),
        (0.5, 0.5, 512, DENSE),
    ],
)
def test_the_format_follows_sparsity_and_batch(weight_density, input_density, tokens, expected):
    workload = LayerWorkload(5120 * 13824, weight_density, input_density, tokens)
    assert fastest_format([COLUMN_MAJOR, THREE_LAYER, RLC_CSC], workload) is expected
