"""`bench quantized`: a layer of 4 or 8 bits beside cuBLAS and PyTorch's own int4 matmul."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.records import format_shape
from sparsetrain.bench.harness import BenchmarkReport, TableRow, used_columns
from sparsetrain.bench.models.random_models import check_bits, round_to_nearest
from sparsetrain.bench.ops.common import (
    OpCall,
    check_dtype,
    is_as_accurate_as_stock,
    make_matmul_error,
    measure_rotating_speedups,
    random_pruned_weight,
    rotating_copies,
    transposed_linear,
)
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.compat import torch_internals
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.quantized import GROUP_MULTIPLE, QuantizedMatrix
from sparsetrain.ops.int4 import INT4_COLUMNS, int4_linear, thresholded_int4_linear
from sparsetrain.ops.quantized import quantized_linear
from sparsetrain.ops.thresholds import apply_threshold, host_threshold
from sparsetrain.ops.weight_formats import choose_path

_GPU_SIZES = [(5120, 13824), (13824, 5120)]
_CPU_SIZES = [(512, 512)]
_SKIPPED_INPUTS = 0.4
_COLUMNS = {
    "layer": ("outputs × inputs", "{}"),
    "bytes": ("of dense bytes", "{:.1%}"),
    "tokens": ("tokens", "{}"),
    "stock_ms": ("stock ms", "{:.4f}"),
    "by_column": ("by column", "{:.2f}×"),
    "skipping": (f"skipping {_SKIPPED_INPUTS:.0%}", "{:.2f}×"),
    "by_row": ("by row", "{:.2f}×"),
    "expand": ("expanded", "{:.2f}×"),
    "chosen": ("auto path", "{}"),
    "torch_int4": ("PyTorch's int4, bf16", "{:.2f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "error": ("ours", "{:.1e}"),
}

log = logging.getLogger(__name__)


class _LayerCopies(NamedTuple):
    """The rotating copies of one weight in each layout."""

    dense: list[Tensor]
    by_row: list[QuantizedMatrix]
    by_column: list[Int4Columns]
    """It is empty if the CUDA kernels do not take the weight's scheme."""


def _copy_layer(weight: QuantizedMatrix) -> _LayerCopies:
    by_column = []
    if Int4Columns.can_hold(weight):
        by_column = rotating_copies(Int4Columns.from_rows(weight), 1 - _SKIPPED_INPUTS)
    return _LayerCopies(rotating_copies(weight.to_dense()), rotating_copies(weight), by_column)


def _torch_int4_calls(weights: list[QuantizedMatrix], x: Tensor) -> list[OpCall]:
    """Return rotating calls of PyTorch's int4 matmul. A RuntimeError means that it cannot run."""
    x = x.bfloat16()
    calls: list[OpCall] = [
        partial(torch_internals.int4_matmul(copy.words, copy.scales), x) for copy in weights
    ]
    error = make_matmul_error(x, weights[0].to_dense().T)(calls[0]())
    if not error < 8 * torch.finfo(x.dtype).eps:
        raise RuntimeError("its result is wrong")
    return calls


def _measure_quantized(layer: _LayerCopies, tokens: int, seconds: float) -> TableRow:
    """Check and time every path on a random input of so many tokens."""
    weight = layer.dense[0]
    x = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)
    ours: dict[str, list[OpCall]] = {}
    for name, path in (("by_row", "sparse"), ("expand", "expand")):
        ours[name] = [partial(quantized_linear, x, copy, path=path) for copy in layer.by_row]
    if layer.by_column:
        ours["by_column"] = [
            partial(int4_linear, x, copy, path="sparse") for copy in layer.by_column
        ]

    # A model's layer goes by column wherever the CUDA kernels run, and is expanded from there.
    in_a_model: QuantizedMatrix | Int4Columns = layer.by_row[0]
    if layer.by_column and INT4_COLUMNS.has_kernels(weight):
        in_a_model = layer.by_column[0]
        ours["expand"] = [partial(int4_linear, x, copy, path="expand") for copy in layer.by_column]

    error = make_matmul_error(x, weight.T)
    errors = [error(calls[0]()) for calls in ours.values()]
    stock_error = error(F.linear(x, weight))
    is_accurate = all(is_as_accurate_as_stock(each, stock_error, x.dtype) for each in errors)

    if layer.by_column and tokens == 1:
        threshold = x.abs().float().quantile(_SKIPPED_INPUTS).item()
        ours["skipping"] = [
            partial(thresholded_int4_linear, x, copy, host_threshold(threshold), None, None)
            for copy in layer.by_column
        ]
        masked = apply_threshold(x, threshold)
        error = make_matmul_error(masked, weight.T)
        errors.append(error(ours["skipping"][0]()))
        is_accurate &= is_as_accurate_as_stock(errors[-1], error(F.linear(masked, weight)), x.dtype)

    baselines: dict[str, list[OpCall]] = {
        "stock": [partial(F.linear, x, weight=copy) for copy in layer.dense],
        "stock_transposed": [partial(transposed_linear, x, copy) for copy in layer.dense],
    }
    if x.is_cuda and layer.by_row[0].bits == 4:
        try:
            baselines["torch_int4"] = _torch_int4_calls(layer.by_row, x)
        except RuntimeError as failure:
            log.warning("PyTorch's int4 matmul is left out: %s", first_line(failure))
    chosen = choose_path(in_a_model, tokens)
    if chosen == "sparse":
        chosen = "by column" if isinstance(in_a_model, Int4Columns) else "by row"
    return measure_rotating_speedups(baselines | ours, x.device, seconds) | {
        "layer": format_shape(weight.shape),
        "bytes": in_a_model.nbytes / weight.nbytes,
        "tokens": tokens,
        "chosen": chosen,
        "stock_error": stock_error,
        "error": float(np.max(errors)),  # Unlike the built-in max, NumPy's keeps a NaN.
        "accurate": is_accurate,
    }


@explain_out_of_memory("Choose a smaller --size or --tokens.")
def bench_quantized(
    sizes: Sequence[tuple[int, ...]],
    bits: int,
    token_counts: Sequence[int],
    dtype: str,
    device: torch.device,
    seconds: float,
) -> BenchmarkReport:
    """Time and check each layer's (outputs, inputs) at each number of tokens, as `bench_spmm`."""
    check_dtype("quantized", dtype, device)
    check_bits(bits)
    sizes = sizes or (_GPU_SIZES if device.type == "cuda" else _CPU_SIZES)
    for _, inputs in sizes:
        if inputs % GROUP_MULTIPLE:
            raise UserError(f"--size needs a multiple of {GROUP_MULTIPLE} inputs, not {inputs}.")

    rows = []
    with progress("Measuring", len(sizes)) as bar:
        for done, (outputs, inputs) in enumerate(sizes):
            bar.update(done, f"{outputs} × {inputs}")
            weight = round_to_nearest(random_pruned_weight(outputs, inputs, 0, dtype, device), bits)
            layer = _copy_layer(weight)
            rows += [_measure_quantized(layer, tokens, seconds) for tokens in token_counts]
    inaccurate = [
        f"{row['layer']} with {row['tokens']} tokens" for row in rows if not row["accurate"]
    ]
    return BenchmarkReport(
        device=device,
        setup={"dtype": dtype, "bits": bits},
        columns=used_columns(_COLUMNS, rows),
        rows=rows,
        summary={},
        failure=f"too large an error at {inaccurate}" if inaccurate else None,
    )
