"""What a matmul costs in each weight format, and up to how many tokens its sparse kernel wins.

The cost models were fitted on an H100. Every matmul takes a fixed time, plus some multiple of the
time that it takes to read the dense weight. `sparsetrain bench spmspv` shows their estimates beside
its measurements.
"""

import functools
import math
from typing import NamedTuple

import torch

from sparsetrain.atlas import records
from sparsetrain.atlas.records import AtlasRecord
from sparsetrain.common.devices import device_name

PACKED_PATHS = ("sparse", "expand")
"""A packed weight is either multiplied as it is stored, or expanded for cuBLAS first."""

# SpMSpV reads the columns anew for each token. Beyond these numbers of tokens cuBLAS is faster,
# even if the weight has to be expanded for it.
MAX_COLUMN_MAJOR_TOKENS = 1
MAX_RLC_CSC_TOKENS = 4
# The quantized GEMM unpacks its weight once for each 64 tokens. At 256, expanding is faster.
MAX_QUANTIZED_TOKENS = 128
# The CUDA kernel for 4 bits unpacks its weight once for each 64 tokens. At 256, it ties.
MAX_INT4_TOKENS = 256

_DENSE_WEIGHTS_PER_US = 1.5e6
_DENSE_FIXED_US = 3.0
_COLUMN_MAJOR_FIXED_US = 4.0
_RLC_CSC_FIXED_US = 4.3
_THREE_LAYER_FIXED_US = 5.0
_MASKING_US = 2.0
_SPMM_TOKENS_PER_PASS = 64

# The limit for SpMM where nothing was measured. On an H100, expanding a weight takes about as long
# as two or three passes.
_DEFAULT_MAX_SPMM_TOKENS = 128
# A measurement applies to layers with up to this many times more or fewer weights.
_MAX_SIZE_RATIO = 4.0


class LayerWorkload(NamedTuple):
    """What the cost models know about one linear layer in a decode step."""

    weights: int
    """The number of weights, zeros included."""
    weight_density: float
    """The share of the weights that are not zero."""
    input_density: float
    """The share of the inputs that pass the threshold. It is 1 without a threshold."""
    tokens: int

    @property
    def dense_read_us(self) -> float:
        """The time that it takes to read the dense weight once."""
        return self.weights / _DENSE_WEIGHTS_PER_US

    @property
    def masking_us(self) -> float:
        """The time of the extra kernel that applies the threshold if the matmul does not."""
        return _MASKING_US if self.input_density < 1 else 0.0


def estimate_dense_us(workload: LayerWorkload, expand_us: float = 0.0) -> float:
    """Return the microseconds of cuBLAS, after `expand_us` spent on writing the weight out."""
    return workload.masking_us + expand_us + _DENSE_FIXED_US + workload.dense_read_us


def _skipping_read_us(workload: LayerWorkload) -> float:
    """Return the time in which each token reads the dense columns whose input passes."""
    return workload.dense_read_us * workload.tokens * workload.input_density


def estimate_column_major_us(workload: LayerWorkload) -> float:
    """Return the microseconds of `ops.spmspv` on a dense, column-major weight."""
    if workload.tokens > MAX_COLUMN_MAJOR_TOKENS:
        return estimate_dense_us(workload)
    return _COLUMN_MAJOR_FIXED_US + _skipping_read_us(workload) * 1.06


def estimate_rlc_csc_us(workload: LayerWorkload) -> float:
    """Return the microseconds of `ops.spmspv` on an `RlcCsc`."""
    density = workload.weight_density
    if workload.tokens > MAX_RLC_CSC_TOKENS:
        expand_us = _DENSE_FIXED_US + workload.dense_read_us * (1.2 + 1.2 * density)
        return estimate_dense_us(workload, expand_us)
    relative_column_cost = max(1.6 * density, 0.33 + 0.8 * density)
    return _RLC_CSC_FIXED_US + _skipping_read_us(workload) * relative_column_cost


def estimate_three_layer_us(workload: LayerWorkload) -> float:
    """Return the microseconds of `ops.spmm`."""
    # The costs are multiples of one dense read. The 2:4 layer is as large at any sparsity, which
    # sets a floor, and the expand path sets a ceiling.
    passes = workload.tokens / _SPMM_TOKENS_PER_PASS
    weight_cost = max(0.62, 0.6 + 2 * (workload.weight_density - 0.47))
    token_cost = 0.38 * min(passes, 1) ** 2
    relative_cost = min((weight_cost + token_cost) * math.ceil(passes), 2.7)
    return workload.masking_us + _THREE_LAYER_FIXED_US + workload.dense_read_us * relative_cost


def _nearest_spmm_records(device: torch.device, weights: int) -> list[AtlasRecord]:
    """Return the SpMM records of the measured layer nearest in size, or none if it is too far."""

    def distance(record: AtlasRecord) -> float:
        _, outputs, inputs = record.shape
        return abs(math.log(outputs * inputs / max(weights, 1)))

    usable = [
        record
        for record in records.load_records()
        if (record.op, record.device) == ("spmm", device_name(device))
        and record.accurate
        and distance(record) <= math.log(_MAX_SIZE_RATIO)
    ]
    if not usable:
        return []
    nearest_layer = min(usable, key=distance).shape[1:]
    return [record for record in usable if record.shape[1:] == nearest_layer]


@functools.cache
def max_spmm_tokens(device: torch.device, outputs: int, inputs: int) -> int:
    """Return the most tokens for which `ops.spmm` takes its sparse path on a layer of this size.

    The nearest measured layer decides. The result is the default, raised to that layer's last
    sparse win, and kept under its first clear loss after that.
    """
    nearest = _nearest_spmm_records(device, outputs * inputs)
    sparse = {record.shape[0]: record for record in nearest if record.path == "sparse"}
    expand = {record.shape[0]: record for record in nearest if record.path == "expand"}

    def sparse_wins(tokens: int) -> bool:
        """A difference within the noise counts as a win."""
        sparse_at_best = sparse[tokens].speedup * (1 + sparse[tokens].noise)
        expand_at_worst = expand[tokens].speedup * (1 - expand[tokens].noise)
        return sparse_at_best >= expand_at_worst

    measured_tokens = sparse.keys() & expand.keys()
    last_win = max(filter(sparse_wins, measured_tokens), default=0)
    later_losses = [tokens for tokens in measured_tokens if tokens > last_win]
    limit = max(_DEFAULT_MAX_SPMM_TOKENS, last_win)
    return min(limit, min(later_losses) - 1) if later_losses else limit
