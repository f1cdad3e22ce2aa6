"""`bench spmspv`: one thresholded token times a pruned weight in each format, beside cuBLAS."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas.formats import LayerWorkload, estimate_dense_us
from sparsetrain.atlas.records import format_shape
from sparsetrain.bench.harness import BenchmarkReport, TableRow, geometric_means
from sparsetrain.bench.ops.common import (
    OpCall,
    check_dtype,
    check_sparsities,
    is_as_accurate_as_stock,
    make_matmul_error,
    measure_rotating_speedups,
    random_pruned_weight,
    rotating_copies,
)
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.ops.thresholds import apply_threshold
from sparsetrain.ops.weight_formats import WEIGHT_FORMATS, fastest_format

# The default (outputs, inputs). A GPU gets the FFN projections of a 13B Llama.
_GPU_SIZES = [(5120, 13824), (13824, 5120)]
_CPU_SIZES = [(512, 512)]
# The keys in a row of the formats that are measured.
_FORMAT_KEYS = ("rlc_csc", "skipping", "three_layer")
_COLUMNS = {
    "layer": ("outputs × inputs", "{}"),
    "sparsity": ("zero weights", "{:.0%}"),
    "activation_sparsity": ("zero inputs", "{:.0%}"),
    "bytes": ("of dense bytes", "{:.1%}"),
    "stock_ms": ("stock ms", "{:.4f}"),
    "rlc_csc": ("RLC-CSC", "{:.2f}×"),
    "skipping": ("dense by column", "{:.2f}×"),
    "three_layer": ("three-layer", "{:.2f}×"),
    "chosen": ("auto format", "{}"),
    "expected": ("predicted", "{:.2f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "error": ("ours", "{:.1e}"),
}


class _GemvVariant(NamedTuple):
    """One way to multiply a token by the weight."""

    op: Callable[..., Tensor]
    weight_copies: Sequence[Any]
    applies_threshold: bool = False

    def bind(self, x: Tensor, weight: Any, threshold: float) -> OpCall:
        """Return a call of the op on `x` and `weight`.

        An op that does not apply the threshold itself gets an input whose zeros are already in
        place. That favours it, because in a model the thresholding would take one more kernel.
        """
        if not self.applies_threshold:
            x = apply_threshold(x, threshold)
        return partial(self.op, x, weight)


def _threshold_for_sparsity(x: Tensor, sparsity: float) -> float:
    """Return the threshold that zeroes the fraction `sparsity` of the vector `x`."""
    magnitudes = F.pad(x.abs().sort().values, (1, 0))  # The leading 0 serves a sparsity of 0.
    return magnitudes[round(sparsity * len(x))].item()


def _predict_format(
    weights: int, weight_sparsity: float, activation_sparsity: float
) -> tuple[str, float]:
    """Return the format that the atlas chooses for one token, and the speed-up that it expects."""
    workload = LayerWorkload(weights, 1 - weight_sparsity, 1 - activation_sparsity, 1)
    chosen = fastest_format(WEIGHT_FORMATS.values(), workload)
    dense_us = estimate_dense_us(workload._replace(input_density=1))
    if chosen is None:
        return "dense", dense_us / estimate_dense_us(workload)
    return chosen.name, dense_us / chosen.estimate_us(workload)


def _measure_spmspv(
    weight: Tensor, weight_sparsity: float, activation_sparsity: float, seconds: float
) -> TableRow:
    """Check and time one token's matmul with `weight`, in every format."""
    values = torch.randn(weight.shape[1], device=weight.device).to(weight.dtype)
    threshold = _threshold_for_sparsity(values, activation_sparsity)

    def shuffled_token() -> Tensor:
        """Return the same values in a new order, so that each weight copy reads other columns."""
        return values[torch.randperm(len(values), device=values.device)][None]

    rlc_csc = RlcCsc.from_dense(weight)
    by_column = weight.T.contiguous().T
    spmspv = partial(ops.spmspv, threshold=threshold, path="sparse")
    spmm = partial(ops.spmm, path="sparse")
    fraction_read = 1 - activation_sparsity
    variants = {
        "stock": _GemvVariant(F.linear, rotating_copies(weight)),
        "stock_transposed": _GemvVariant(F.linear, rotating_copies(by_column)),
        "rlc_csc": _GemvVariant(
            spmspv, rotating_copies(rlc_csc, fraction_read), applies_threshold=True
        ),
        "skipping": _GemvVariant(
            spmspv, rotating_copies(by_column, fraction_read), applies_threshold=True
        ),
        "three_layer": _GemvVariant(spmm, rotating_copies(ThreeLayer.from_dense(weight))),
    }

    x = shuffled_token()
    error = make_matmul_error(apply_threshold(x, threshold), weight.T)
    errors = {
        name: error(variant.bind(x, variant.weight_copies[0], threshold)())
        for name, variant in variants.items()
    }
    stock_error = max(errors["stock"], errors["stock_transposed"])
    # Unlike the built-in max, NumPy's keeps a NaN.
    sparse_error = float(np.max([errors[key] for key in _FORMAT_KEYS]))

    calls = {
        name: [variant.bind(shuffled_token(), copy, threshold) for copy in variant.weight_copies]
        for name, variant in variants.items()
    }
    chosen, expected = _predict_format(weight.numel(), weight_sparsity, activation_sparsity)
    return measure_rotating_speedups(calls, weight.device, seconds) | {
        "layer": format_shape(weight.shape),
        "sparsity": weight_sparsity,
        "activation_sparsity": activation_sparsity,
        "bytes": rlc_csc.nbytes / weight.nbytes,
        "chosen": chosen,
        "expected": expected,
        "stock_error": stock_error,
        "error": sparse_error,
        "accurate": is_as_accurate_as_stock(sparse_error, stock_error, weight.dtype),
    }


def bench_spmspv(
    sizes: Sequence[tuple[int, ...]],
    sparsity_pairs: Sequence[tuple[float, float]],
    dtype: str,
    device: torch.device,
    seconds: float,
) -> BenchmarkReport:
    """Time and check SpMSpV at every combination of a size and a pair of sparsities.

    Args:
        sizes: Each layer's (outputs, inputs). If there are none, default sizes are used.
        sparsity_pairs: Pairs of the fraction of zeros among the weights and among the inputs.
        dtype: The short name of the operands' dtype.
        device: The device to measure on.
        seconds: How long each format runs in each round.
    """
    check_dtype("spmspv", dtype, device)
    weight_sparsities, activation_sparsities = zip(*sparsity_pairs, strict=True)
    check_sparsities("--sparsity", weight_sparsities)
    check_sparsities("--activation-sparsity", activation_sparsities)
    sizes = sizes or (_GPU_SIZES if device.type == "cuda" else _CPU_SIZES)
    cases = [(size, pair) for pair in sparsity_pairs for size in sizes]

    rows = []
    with (
        progress("Measuring", len(cases)) as bar,
        explain_out_of_memory("Choose a smaller --size."),
    ):
        for done, ((outputs, inputs), (sparsity, activation_sparsity)) in enumerate(cases):
            bar.update(done, f"{outputs} × {inputs}")
            weight = random_pruned_weight(outputs, inputs, sparsity, dtype, device)
            rows.append(_measure_spmspv(weight, sparsity, activation_sparsity, seconds))
            del weight  # Free it before the next one is made.

    summary = {}
    for pair in sparsity_pairs:
        pair_rows = [row for row in rows if (row["sparsity"], row["activation_sparsity"]) == pair]
        for key, mean in geometric_means(pair_rows, ["rlc_csc", "skipping"]).items():
            summary[f"{key}_at_{pair[0]:g}_and_{pair[1]:g}"] = mean
    inaccurate = [row["layer"] for row in rows if not row["accurate"]]
    return BenchmarkReport(
        device=device,
        setup={"dtype": dtype},
        columns=_COLUMNS,
        rows=rows,
        summary=summary,
        failure=f"too large an error at {inaccurate}" if inaccurate else None,
    )
