"""The table of the formats in which a linear layer can hold its weight for decoding.

To add a format, write a `PackedWeight` that stores it and a `WeightFormat` that multiplies it, as
ops/spmm.py does, and list that in `WEIGHT_FORMATS`. The layers, the thresholds, the choice of a
format, saving and the reports all work from this table. A loader whose checkpoint is packed already
builds `PackedLinear(weight, bias)` itself.
"""

from collections.abc import Iterable

from torch import Tensor

from sparsetrain.atlas.formats import LayerWorkload, estimate_dense_us
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.packed import PackedWeight
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.ops.int4 import INT4_COLUMNS
from sparsetrain.ops.packed import WeightFormat
from sparsetrain.ops.quantized import QUANTIZED
from sparsetrain.ops.spmm import THREE_LAYER
from sparsetrain.ops.spmspv import COLUMN_MAJOR, RLC_CSC

WEIGHT_FORMATS: dict[type, WeightFormat] = {
    Tensor: COLUMN_MAJOR,
    ThreeLayer: THREE_LAYER,
    RlcCsc: RLC_CSC,
    QuantizedMatrix: QUANTIZED,
    Int4Columns: INT4_COLUMNS,
}
"""Each format, by the class that stores its weights. In a tie, the earlier one is chosen."""


def format_of(weight: PackedWeight) -> WeightFormat:
    """Return the format of a packed weight."""
    return WEIGHT_FORMATS[type(weight)]


def expand_weight(weight: PackedWeight) -> Tensor:
    """Return the dense matrix of a weight in any format. It may not be contiguous."""
    return format_of(weight).expand(weight)


def choose_path(weight: PackedWeight, tokens: int) -> str:
    """Return the path that `auto` takes for a weight in any format: sparse, expand or torch."""
    return format_of(weight).choose_path(weight, tokens)


def fastest_format(
    candidates: Iterable[WeightFormat], workload: LayerWorkload, *, allow_dense: bool = True
) -> WeightFormat | None:
    """Return the candidate with the lowest estimated time, or None to keep the layer as it is.

    With `allow_dense`, a format has to be faster than the ordinary dense matmul.
    """
    fastest = min(candidates, key=lambda candidate: candidate.estimate_us(workload), default=None)
    if fastest and allow_dense and estimate_dense_us(workload) <= fastest.estimate_us(workload):
        return None
    return fastest
