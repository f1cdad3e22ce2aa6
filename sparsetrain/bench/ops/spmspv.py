"""One token's product under a threshold, in each form that a layer can take, beside cuBLAS."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas import formats
from sparsetrain.bench.harness import Report
from sparsetrain.bench.ops.in_turn import (
    Call,
    copies,
    is_accurate,
    random_weight,
    require_shares,
    speedups,
)
from sparsetrain.bench.ops.products import Problem, matmul_error
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explaining_out_of_memory
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.ops.thresholds import thresholded

LAYERS = [(5120, 13824), (13824, 5120)]
"""Of a 13B Llama's feed-forward block."""
_FORMS = {
    formats.RLC_CSC: "rlc_csc",
    formats.BY_COLUMN: "skipping",
    formats.THREE_LAYER: "three_layer",
}
_COLUMNS = {
    "layer": ("outputs × inputs", "{}"),
    "sparsity": ("zero weights", "{:.0%}"),
    "activation_sparsity": ("zero inputs", "{:.0%}"),
    "bytes": ("of dense bytes", "{:.1%}"),
    "stock_ms": ("stock ms", "{:.4f}"),
    "rlc_csc": ("RLC-CSC", "{:.2f}×"),
    "skipping": ("skipping alone", "{:.2f}×"),
    "three_layer": ("three-layer", "{:.2f}×"),
    "chosen": ("the atlas takes", "{}"),
    "expected": ("and expects", "{:.2f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "error": ("ours", "{:.1e}"),
}


def _tokens(weight: Tensor, silent: float) -> tuple[Callable[[], Tensor], float]:
    """Shuffles of one token, so that each copy meets other columns, and the threshold that silences that share."""
    x = torch.randn(weight.shape[1], device=weight.device).to(weight.dtype)
    sizes = F.pad(x.abs().sort().values, (1, 0))
    return lambda: x[torch.randperm(len(x), device=x.device)][None], sizes[
        round(silent * len(x))
    ].item()


def _measure(weight: Tensor, sparsity: float, silent: float, seconds: float) -> dict[str, Any]:
    """cuBLAS and spmm get their input with its zeros in place, which in a model takes a kernel more."""
    (token, threshold), packed = _tokens(weight, silent), RlcCsc.from_dense(weight)
    by_column = weight.T.contiguous().T
    skip = partial(ops.spmspv, threshold=threshold, path="sparse")
    products: dict[str, tuple[Callable[..., Tensor], Sequence[Any]]] = {
        "stock": (F.linear, copies(weight)),
        "turned": (F.linear, copies(by_column)),
        "rlc_csc": (skip, copies(packed, 1 - silent)),
        "skipping": (skip, copies(by_column, 1 - silent)),
        "three_layer": (partial(ops.spmm, path="sparse"), copies(ThreeLayer.from_dense(weight))),
    }

    def bound(product: Callable[..., Tensor], x: Tensor, copy: Any) -> Call:
        return partial(product, x if product is skip else thresholded(x, threshold), copy)

    x = token()
    error = matmul_error(thresholded(x, threshold), weight.T)
    errors = {
        name: error(bound(product, x, many[0])()) for name, (product, many) in products.items()
    }
    calls = {
        name: [bound(product, token(), copy) for copy in many]
        for name, (product, many) in products.items()
    }
    use = formats.Use(weight.numel(), 1 - sparsity, 1 - silent, 1)
    chosen = formats.fastest_form([formats.DENSE, *_FORMS], use)
    row: dict[str, Any] = speedups(calls, weight.device, seconds) | {
        "layer": "{} × {}".format(*weight.shape),
        "sparsity": sparsity,
        "activation_sparsity": silent,
        "bytes": packed.nbytes / weight.nbytes,
        "chosen": chosen,
        "expected": formats.estimated_us(formats.DENSE, use._replace(input_density=1))
        / formats.estimated_us(chosen, use),
        "stock_error": max(errors["stock"], errors["turned"]),
        "error": max(errors[name] for name in _FORMS.values()),
    }
    return row | {"accurate": is_accurate(row["error"], row["stock_error"], weight.dtype)}


def bench_spmspv(
    layers: Sequence[tuple[int, ...]],
    points: Sequence[tuple[float, float]],
    dtype: str,
    device: torch.device,
    seconds: float,
) -> Report:
    """A point is a share of zeros among the weights, and one among the inputs."""
    Problem("spmspv", dtype, "nt", ()).check(device)
    for option, shares in zip(
        ("--sparsity", "--activation-sparsity"), zip(*points, strict=True), strict=True
    ):
        require_shares(option, shares)
    sizes, rows = layers or (LAYERS if device.type == "cuda" else [(512, 512)]), []
    cases = [(size, point) for point in points for size in sizes]
    with (
        progress("Measuring", len(cases)) as bar,
        explaining_out_of_memory("Choose a smaller --size."),
    ):
        for done, ((outputs, inputs), (sparsity, silent)) in enumerate(cases):
            bar.update(done, f"{outputs} × {inputs}")
            rows.append(
                _measure(
                    random_weight(outputs, inputs, sparsity, dtype, device),
                    sparsity,
                    silent,
                    seconds,
                )
            )
    means = {
        f"{name}_at_{sparsity:g}_and_{silent:g}": statistics.geometric_mean(
            row[name]
            for row in rows
            if (row["sparsity"], row["activation_sparsity"]) == (sparsity, silent)
        )
        for sparsity, silent in points
        for name in ("rlc_csc", "skipping")
    }
    inexact = [row["layer"] for row in rows if not row["accurate"]]
    return Report(
        device,
        {"dtype": dtype},
        _COLUMNS,
        rows,
        means,
        f"too large an error at {inexact}" if inexact else None,
    )
