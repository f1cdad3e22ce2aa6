"""Time the 4-bit CUDA kernels on a GPU, with one of their launch settings changed at a time.

    python tune_int4.py [OUTPUTSxINPUTS ...]

Each figure is the speed-up over cuBLAS in bf16, and each result is checked. The settings are `GEMV`
and `GEMM` in sparsetrain/kernels/decode/int4.py.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F

from sparsetrain.bench.models.random_models import round_to_nearest
from sparsetrain.bench.ops import common
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.kernels.decode import int4 as kernels
from sparsetrain.ops.int4 import thresholded_int4_linear
from sparsetrain.ops.thresholds import apply_threshold, host_threshold

SIZES = ["5120x13824", "13824x5120", "5120x5120", "27648x5120", "2048x2048"]
SKIP_40_PERCENT = 0.524  # of a standard normal's values
GEMV_CHANGES = {"warps": [4, 10, 12], "stages": [2, 4, 6], "prefetch_columns": [0, 16, 64, 128]}
GEMM_CHANGES = {"narrow_warps_k": [2, 4], "stages": [3, 4, 7], "prefetch_steps": [0, 1, 4]}
# Each is the settings' name, the tokens, the threshold, and the values to try.
SWEEPS = [
    ("GEMV", 1, None, GEMV_CHANGES),
    ("GEMV", 1, SKIP_40_PERCENT, GEMV_CHANGES),
    ("GEMM", 16, None, GEMM_CHANGES),
    ("GEMM", 128, None, {"warps_k": [1], "stages": [3], "max_token_octets": [4]}),
]


def make_layer(size, device):
    """Return the rotating copies of a random weight, packed and dense."""
    outputs, inputs = map(int, size.split("x"))
    weight = round_to_nearest(common.random_pruned_weight(outputs, inputs, 0, "bf16", device), 4)
    packed = Int4Columns.from_rows(weight)
    return common.rotating_copies(packed, 0.6), common.rotating_copies(weight.to_dense())


def speedup(packed, dense, tokens, threshold):
    x = torch.randn(tokens, dense[0].shape[1]).to(dense[0])
    masked = apply_threshold(x, threshold or 0)
    on_host = None if threshold is None else host_threshold(threshold)
    variants = {
        "stock": [partial(F.linear, masked, copy) for copy in dense],
        "stock_transposed": [partial(common.transposed_linear, masked, copy) for copy in dense],
        "ours": [partial(thresholded_int4_linear, x, copy, on_host, None, None) for copy in packed],
    }
    error = common.make_matmul_error(masked, dense[0].T)
    errors = [error(variants[name][0]()) for name in ("ours", "stock")]
    assert common.is_as_accurate_as_stock(*errors, x.dtype)
    return common.measure_rotating_speedups(variants, x.device, 0.01)["ours"]


def main(sizes):
    layers = [make_layer(size, torch.device("cuda")) for size in sizes]
    for name, tokens, threshold, values in SWEEPS:
        default = getattr(kernels, name)
        print(f"\n{tokens} token(s), threshold {threshold}, {default}")
        print(f"{'':40}", *(f"{size:>11}" for size in sizes))
        for change in [{}, *({key: value} for key in values for value in values[key])]:
            setattr(kernels, name, default._replace(**change))
            cells = [f"{speedup(*layer, tokens, threshold):11.2f}" for layer in layers]
            print(f"{change or 'as it is'!s:40}", *cells, flush=True)
        setattr(kernels, name, default)


if __name__ == "__main__":
    main(sys.argv[1:] or SIZES)
