"""A pruned layer's product beside cuBLAS and PyTorch's 2:4, with the weights coming from memory and not from L2."""

import logging
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas.records import Record, libraries
from sparsetrain.atlas.spmm import PATHS
from sparsetrain.bench.harness import Report
from sparsetrain.bench.ops.in_turn import (
    copies,
    is_accurate,
    random_weight,
    require_shares,
    speedups,
)
from sparsetrain.bench.ops.products import Problem, matmul_error
from sparsetrain.common.console import progress
from sparsetrain.common.devices import device_name, explaining_out_of_memory
from sparsetrain.common.errors import first_line
from sparsetrain.common.timing import now
from sparsetrain.compat import torch_internals
from sparsetrain.formats import ThreeLayer
from sparsetrain.ops.packed import chosen_path

# The four products of a block of OPT-30B, and those of OPT-66B.
OPT_LAYERS = [
    (a * hidden, b * hidden) for hidden in (7168, 9216) for a, b in ((3, 1), (1, 1), (4, 1), (1, 4))
]
_COLUMNS = {
    "layer": ("outputs × inputs", "{}"),
    "sparsity": ("zeros", "{:.0%}"),
    "bytes": ("of dense bytes", "{:.1%}"),
    "packing_seconds": ("packing s", "{:.2f}"),
    "tokens": ("tokens", "{}"),
    "stock_ms": ("stock ms", "{:.4f}"),
    "sparse": ("sparse", "{:.2f}×"),
    "expand": ("expanded", "{:.2f}×"),
    "chosen": ("auto takes", "{}"),
    "two_of_four": ("PyTorch's 2:4, fp16", "{:.2f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "error": ("ours", "{:.1e}"),
}

log = logging.getLogger(__name__)

Product = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    """Copies of one random weight, which take turns."""

    dense: list[Tensor]
    packed: list[ThreeLayer]
    sparsity: float
    packing_seconds: float


def random_layer(
    outputs: int, inputs: int, sparsity: float, dtype: str, device: torch.device
) -> Layer:
    weight = random_weight(outputs, inputs, sparsity, dtype, device)
    start, packed = now(device), ThreeLayer.from_dense(weight)
    seconds = now(device) - start
    return Layer(copies(weight), copies(packed), sparsity, seconds)


def _two_of_four(layer: Layer, x: Tensor) -> list[Product]:
    """Another matrix of that shape, with the algorithm that cuSPARSELt finds fastest.

    It is in fp16, whatever the others' type: on an H100 the library's fastest kernels are missing for bf16.
    """
    half = x.half()
    weight = layer.dense[0].half().unflatten(1, (-1, 4))
    weight = weight.scatter(2, weight.abs().topk(2, largest=False).indices, 0).flatten(1)
    packed, matmul = torch_internals.tuned_2_4_matmul(weight, half)

    def product(copy: Tensor, _: Tensor) -> Tensor:
        return matmul(copy)

    if not matmul_error(half, weight.T)(product(packed, x)) < 8 * torch.finfo(half.dtype).eps:
        raise RuntimeError("its result is wrong")
    return [partial(product, packed.clone()) for _ in layer.dense]


def _measure(layer: Layer, tokens: int, seconds: float, peer: bool) -> dict[str, Any]:
    weight, packed = layer.dense[0], layer.packed[0]
    x = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)
    contenders: dict[str, list[Product]] = {
        "stock": [partial(F.linear, weight=copy) for copy in layer.dense],
        "turned": [partial(lambda copy, x: (copy @ x.T).T, copy) for copy in layer.dense],
    }
    for path in PATHS:
        contenders[path] = [partial(ops.spmm, weight=copy, path=path) for copy in layer.packed]
    error = matmul_error(x, weight.T)
    errors = {name: error(products[0](x)) for name, products in contenders.items()}
    if peer:
        try:
            contenders["two_of_four"] = _two_of_four(layer, x)
        except (RuntimeError, AttributeError) as refusal:
            log.warning(
                "PyTorch's 2:4 is left out at %d × %d: %s", *weight.shape, first_line(refusal)
            )
    calls = {
        name: [partial(product, x) for product in products] for name, products in contenders.items()
    }
    return speedups(calls, x.device, seconds) | {
        "layer": "{} × {}".format(*weight.shape),
        "sparsity": layer.sparsity,
        "bytes": packed.nbytes / weight.nbytes,
        "packing_seconds": layer.packing_seconds,
        "tokens": tokens,
        "chosen": chosen_path(packed, tokens),
        "stock_error": errors["stock"],
        "error": max(errors[path] for path in PATHS),
        "accurate": all(is_accurate(errors[path], errors["stock"], x.dtype) for path in PATHS),
    }


def probe_spmm(problem: Problem, device: torch.device, seconds: float) -> list[Record]:
    """At 50% zeros. Which path wins hardly depends on that."""
    tokens, outputs, inputs = problem.shape
    row = _measure(
        random_layer(outputs, inputs, 0.5, problem.dtype, device), tokens, seconds, peer=False
    )
    shared: dict[str, Any] = {
        key: float(f"{row[key]:.4g}") for key in ("stock_ms", "error", "stock_error")
    }
    shared |= {
        "device": device_name(device),
        "density": 0.5,
        "accurate": row["accurate"],
        "libraries": libraries(),
    }
    own = [
        {"path": path, "speedup": round(row[path], 4), "noise": round(row[f"{path}_noise"], 4)}
        for path in PATHS
    ]
    return [Record(**problem._asdict(), **shared, **values) for values in own]


def bench_spmm(
    layers: Sequence[tuple[int, ...]],
    sparsities: Sequence[float],
    batches: Sequence[int],
    dtype: str,
    device: torch.device,
    seconds: float,
) -> Report:
    Problem("spmm", dtype, "nt", ()).check(device)
    require_shares("--sparsity", sparsities)
    gpu, rows = device.type == "cuda", list[dict[str, Any]]()
    cases = [
        (size, sparsity)
        for sparsity in sparsities
        for size in layers or (OPT_LAYERS if gpu else [(512, 512)])
    ]
    with (
        progress("Measuring", len(cases)) as bar,
        explaining_out_of_memory("Choose a smaller --size or --tokens."),
    ):
        for done, ((outputs, inputs), sparsity) in enumerate(cases):
            bar.update(done, f"{outputs} × {inputs}")
            layer = random_layer(outputs, inputs, sparsity, dtype, device)
            rows += [
                _measure(layer, tokens, seconds, peer=gpu and sparsity == sparsities[0])
                for tokens in batches
            ]
    found = {
        f"sparse_at_{share:g}": [r["sparse"] for r in rows if r["sparsity"] == share]
        for share in sparsities
    }
    found["two_of_four"] = [row["two_of_four"] for row in rows if "two_of_four" in row]
    means = {name: statistics.geometric_mean(values) for name, values in found.items() if values}
    inexact = [f"{row['layer']} with {row['tokens']} tokens" for row in rows if not row["accurate"]]
    columns = {key: column for key, column in _COLUMNS.items() if any(key in row for row in rows)}
    return Report(
        device,
        {"dtype": dtype},
        columns,
        rows,
        means,
        f"too large an error at {inexact}" if inexact else None,
    )
