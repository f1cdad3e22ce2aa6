"""`bench spmm` and `probe --spmm`: a pruned layer's SpMM beside cuBLAS and PyTorch's 2:4 matmul."""

import logging
import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas.formats import PACKED_PATHS
from sparsetrain.atlas.records import AtlasRecord, OpProblem, format_shape, library_versions
from sparsetrain.bench.harness import BenchmarkReport, TableRow, geometric_means, used_columns
from sparsetrain.bench.ops.common import (
    OpCall,
    check_dtype,
    check_sparsities,
    is_as_accurate_as_stock,
    make_matmul_error,
    measure_rotating_speedups,
    random_pruned_weight,
    rotating_copies,
    round_significant,
    skip_if_out_of_memory,
    transposed_linear,
)
from sparsetrain.common.console import progress
from sparsetrain.common.devices import device_name, explain_out_of_memory
from sparsetrain.common.errors import first_line
from sparsetrain.common.timing import now
from sparsetrain.compat import torch_internals
from sparsetrain.formats import ThreeLayer
from sparsetrain.ops.weight_formats import choose_path

# The default (outputs, inputs). A GPU gets the QKV, attention output, up and down projections of
# OPT-30B and OPT-66B.
_GPU_SIZES = [
    size
    for hidden in (7168, 9216)
    for size in ((3 * hidden, hidden), (hidden, hidden), (4 * hidden, hidden), (hidden, 4 * hidden))
]
_CPU_SIZES = [(512, 512)]
# A probe measures one sparsity, since which path wins hardly depends on it.
_PROBED_SPARSITY = 0.5
_COLUMNS = {
    "layer": ("outputs × inputs", "{}"),
    "sparsity": ("sparsity", "{:.0%}"),
    "bytes": ("of dense bytes", "{:.1%}"),
    "packing_seconds": ("packing s", "{:.2f}"),
    "tokens": ("tokens", "{}"),
    "stock_ms": ("stock ms", "{:.4f}"),
    "sparse": ("sparse", "{:.2f}×"),
    "expand": ("expanded", "{:.2f}×"),
    "chosen": ("auto path", "{}"),
    "two_of_four": ("PyTorch's 2:4, fp16", "{:.2f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "error": ("ours", "{:.1e}"),
}

log = logging.getLogger(__name__)


class _SpmmWeights(NamedTuple):
    """The rotating copies of one random pruned weight, both dense and packed."""

    dense: list[Tensor]
    packed: list[ThreeLayer]
    sparsity: float
    packing_seconds: float


def _random_weights(
    outputs: int, inputs: int, sparsity: float, dtype: str, device: torch.device
) -> _SpmmWeights:
    weight = random_pruned_weight(outputs, inputs, sparsity, dtype, device)
    start = now(device)
    packed = ThreeLayer.from_dense(weight)
    packing_seconds = now(device) - start
    return _SpmmWeights(rotating_copies(weight), rotating_copies(packed), sparsity, packing_seconds)


def _two_of_four_calls(weights: _SpmmWeights, x: Tensor) -> list[OpCall]:
    """Return rotating calls of cuSPARSELt's fastest 2:4 matmul, on a weight of the same shape.

    They are in fp16 whatever the dtype of `x`, because on an H100 the library lacks its fastest
    kernels for bf16. A RuntimeError or AttributeError means that the library cannot be used.
    """
    x = x.half()
    # Zero the two smallest of every four weights.
    weight = weights.dense[0].half().unflatten(1, (-1, 4))
    weight = weight.scatter(2, weight.abs().topk(2, largest=False).indices, 0).flatten(1)
    packed, matmul = torch_internals.tuned_2_4_matmul(weight, x)
    error = make_matmul_error(x, weight.T)(matmul(packed))
    if not error < 8 * torch.finfo(x.dtype).eps:
        raise RuntimeError("its result is wrong")
    return [partial(matmul, packed.clone()) for _ in weights.dense]


def _measure_spmm(
    weights: _SpmmWeights, tokens: int, seconds: float, with_two_of_four: bool
) -> TableRow:
    """Check and time both paths of `ops.spmm` on a random input of so many tokens."""
    weight = weights.dense[0]
    packed = weights.packed[0]
    x = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)
    variants: dict[str, list[OpCall]] = {
        "stock": [partial(F.linear, x, weight=copy) for copy in weights.dense],
        "stock_transposed": [partial(transposed_linear, x, copy) for copy in weights.dense],
    }
    for path in PACKED_PATHS:
        variants[path] = [partial(ops.spmm, x, weight=copy, path=path) for copy in weights.packed]
    error = make_matmul_error(x, weight.T)
    errors = {name: error(calls[0]()) for name, calls in variants.items()}

    if with_two_of_four:
        try:
            variants["two_of_four"] = _two_of_four_calls(weights, x)
        except (RuntimeError, AttributeError) as failure:
            log.warning(
                "PyTorch's 2:4 is left out at %d × %d: %s", *weight.shape, first_line(failure)
            )
    return measure_rotating_speedups(variants, x.device, seconds) | {
        "layer": format_shape(weight.shape),
        "sparsity": weights.sparsity,
        "bytes": packed.nbytes / weight.nbytes,
        "packing_seconds": weights.packing_seconds,
        "tokens": tokens,
        "chosen": choose_path(packed, tokens),
        "stock_error": errors["stock"],
        "error": max(errors[path] for path in PACKED_PATHS),
        "accurate": all(
            is_as_accurate_as_stock(errors[path], errors["stock"], x.dtype) for path in PACKED_PATHS
        ),
    }


@skip_if_out_of_memory
def probe_spmm(problem: OpProblem, device: torch.device, seconds: float) -> list[AtlasRecord]:
    """Measure both paths of `ops.spmm`."""
    tokens, outputs, inputs = problem.shape
    weights = _random_weights(outputs, inputs, _PROBED_SPARSITY, problem.dtype, device)
    row = _measure_spmm(weights, tokens, seconds, with_two_of_four=False)
    return [
        AtlasRecord(
            **problem._asdict(),
            device=device_name(device),
            density=1 - _PROBED_SPARSITY,
            path=path,
            stock_ms=round_significant(row["stock_ms"], 4),
            speedup=round(row[path], 4),
            noise=round(row[f"{path}_noise"], 4),
            error=round_significant(row["error"], 4),
            stock_error=round_significant(row["stock_error"], 4),
            accurate=row["accurate"],
            libraries=library_versions(),
        )
        for path in PACKED_PATHS
    ]


def bench_spmm(
    sizes: Sequence[tuple[int, ...]],
    sparsities: Sequence[float],
    token_counts: Sequence[int],
    dtype: str,
    device: torch.device,
    seconds: float,
) -> BenchmarkReport:
    """Time and check SpMM at every combination of a size, a sparsity and a number of tokens.

    Args:
        sizes: Each layer's (outputs, inputs). If there are none, default sizes are used.
        sparsities: The fractions of zeros among the weights.
        token_counts: The numbers of tokens in one call.
        dtype: The short name of the operands' dtype.
        device: The device to measure on.
        seconds: How long each path runs in each round.
    """
    check_dtype("spmm", dtype, device)
    check_sparsities("--sparsity", sparsities)
    on_gpu = device.type == "cuda"
    sizes = sizes or (_GPU_SIZES if on_gpu else _CPU_SIZES)
    cases = [(size, sparsity) for sparsity in sparsities for size in sizes]

    rows = []
    with (
        progress("Measuring", len(cases)) as bar,
        explain_out_of_memory("Choose a smaller --size or --tokens."),
    ):
        for done, ((outputs, inputs), sparsity) in enumerate(cases):
            bar.update(done, f"{outputs} × {inputs}")
            weights = _random_weights(outputs, inputs, sparsity, dtype, device)
            # The time of a 2:4 matmul does not depend on the sparsity, so it is measured once.
            with_two_of_four = on_gpu and sparsity == sparsities[0]
            for tokens in token_counts:
                rows.append(_measure_spmm(weights, tokens, seconds, with_two_of_four))

    summary = {}
    for sparsity in sparsities:
        speedups = [row["sparse"] for row in rows if row["sparsity"] == sparsity]
        summary[f"sparse_at_{sparsity:g}"] = statistics.geometric_mean(speedups)
    summary |= geometric_means(rows, ["two_of_four"])
    inaccurate = [
        f"{row['layer']} with {row['tokens']} tokens" for row in rows if not row["accurate"]
    ]
    return BenchmarkReport(
        device=device,
        setup={"dtype": dtype},
        columns=used_columns(_COLUMNS, rows),
        rows=rows,
        summary=summary,
        failure=f"too large an error at {inaccurate}" if inaccurate else None,
    )
