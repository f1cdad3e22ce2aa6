"""`bench quantized`: a layer of 4 or 8 bits beside cuBLAS and PyTorch's own int4 matmul."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.formats import PACKED_PATHS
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
from sparsetrain.formats.quantized import GROUP_MULTIPLE, QuantizedMatrix
from sparsetrain.ops.quantized import quantized_linear
from sparsetrain.ops.weight_formats import choose_path

_GPU_SIZES = [(5120, 13824), (13824, 5120)]
_CPU_SIZES = [(512, 512)]
_COLUMNS = {
    "layer": ("outputs × inputs", "{}"),
    "bytes": ("of dense bytes", "{:.1%}"),
    "tokens": ("tokens", "{}"),
    "stock_ms": ("stock ms", "{:.4f}"),
    "sparse": ("packed", "{:.2f}×"),
    "expand": ("expanded", "{:.2f}×"),
    "chosen": ("auto path", "{}"),
    "torch_int4": ("PyTorch's int4, bf16", "{:.2f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "error": ("ours", "{:.1e}"),
}

log = logging.getLogger(__name__)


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


def _measure_quantized(
    packed: list[QuantizedMatrix], dense: list[Tensor], tokens: int, seconds: float
) -> TableRow:
    """Check and time both paths on a random input of so many tokens."""
    weight = dense[0]
    x = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)
    variants: dict[str, list[OpCall]] = {
        "stock": [partial(F.linear, x, weight=copy) for copy in dense],
        "stock_transposed": [partial(transposed_linear, x, copy) for copy in dense],
    }
    for path in PACKED_PATHS:
        variants[path] = [partial(quantized_linear, x, weight=copy, path=path) for copy in packed]
    error = make_matmul_error(x, weight.T)
    errors = {name: error(calls[0]()) for name, calls in variants.items()}

    if x.is_cuda and packed[0].bits == 4:
        try:
            variants["torch_int4"] = _torch_int4_calls(packed, x)
        except RuntimeError as failure:
            log.warning("PyTorch's int4 matmul is left out: %s", first_line(failure))
    return measure_rotating_speedups(variants, x.device, seconds) | {
        "layer": format_shape(weight.shape),
        "bytes": packed[0].nbytes / weight.nbytes,
        "tokens": tokens,
        "chosen": choose_path(packed[0], tokens),
        "stock_error": errors["stock"],
        "error": max(errors[path] for path in PACKED_PATHS),
        "accurate": all(
            is_as_accurate_as_stock(errors[path], errors["stock"], x.dtype) for path in PACKED_PATHS
        ),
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
            packed = rotating_copies(weight)
            dense = rotating_copies(weight.to_dense())
            rows += [_measure_quantized(packed, dense, tokens, seconds) for tokens in token_counts]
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
