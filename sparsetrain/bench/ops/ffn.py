"""One feed-forward block, sparse beside dense."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.bench.harness import Report
from sparsetrain.bench.ops.layers import Layer, mask_layers, run_layers, synthetic_layer
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import median_ms
from sparsetrain.ops import sparse_ffn
from sparsetrain.ops.ffn.dense import dense_ffn

_Tensors = list[Tensor | None]
_COLUMNS = {
    "layer": ("layer", "{}"),
    "nonzeros": ("non-zeros", "{:.0f}"),
    "training_dense_ms": ("training:\ndense ms", "{:.2f}"),
    "training_sparse_ms": ("sparse ms", "{:.2f}"),
    "training_speedup": ("speed-up", "{:.2f}×"),
    "inference_dense_ms": ("inference:\ndense ms", "{:.2f}"),
    "inference_sparse_ms": ("sparse ms", "{:.2f}"),
    "inference_speedup": ("speed-up", "{:.2f}×"),
    "error": ("error ÷\nPyTorch's", "{:.2f}"),
}


def baseline_ffn(x: Tensor, gate: Tensor | None, up: Tensor, down: Tensor) -> Tensor:
    """The block with no L1 term and no statistics: less work than the sparse one is given."""
    return F.linear(
        F.linear(x, up).relu() if gate is None else F.linear(x, gate).relu() * F.linear(x, up), down
    )


def _differentiate(ffn: Callable[..., Any], tensors: _Tensors, dy: Tensor) -> list[Tensor]:
    leaves, output = [tensor for tensor in tensors if tensor is not None], ffn(*tensors)
    if isinstance(output, Tensor):
        return [output, *torch.autograd.grad(output, leaves, dy)]
    pull = torch.full_like(output.l1, 0.1 * len(dy))
    return [
        output.y,
        *torch.autograd.grad([output.y, output.l1], leaves, [dy.to(output.y.dtype), pull]),
    ]


def _leaves(tensors: Iterable[Tensor | None], dtype: torch.dtype) -> _Tensors:
    return [
        None if tensor is None else tensor.detach().to(dtype).requires_grad_() for tensor in tensors
    ]


def _relative_error(tensors: _Tensors, dy: Tensor) -> float:
    """Our error over dense PyTorch's, each against fp64, for the worst of y and the gradients."""
    exact = _differentiate(dense_ffn, _leaves(tensors, torch.float64), dy)
    found = [_differentiate(ffn, tensors, dy) for ffn in (sparse_ffn, dense_ffn)]
    ratios = []
    for truth, ours, theirs in zip(exact, *found, strict=True):
        floor = torch.finfo(torch.float32).eps * 4 * truth.norm() + torch.finfo(torch.float64).tiny
        ratios.append((ours - truth).norm() / (theirs - truth).norm().maximum(floor))
    return torch.stack(ratios).max().item()


def measure(layer: Layer, baseline: Callable[..., Tensor]) -> dict[str, Any]:
    device = layer.x.device
    tensors = _leaves(layer[1:], torch.bfloat16 if device.type == "cuda" else torch.float32)
    assert tensors[0] is not None
    dy, repeats = torch.randn_like(tensors[0]), 30 if device.type == "cuda" else 7
    contenders: list[Callable[..., Any]] = [baseline, sparse_ffn]
    times = {
        "training": median_ms(
            [partial(_differentiate, ffn, tensors, dy) for ffn in contenders], device, repeats
        )
    }
    with torch.no_grad():
        times["inference"] = median_ms(
            [partial(ffn, *tensors) for ffn in contenders], device, repeats
        )
        row = {
            "layer": layer.name,
            "nonzeros": contenders[1](*tensors).firing.sum().item() / len(dy),
        }
    for use, (dense, sparse) in times.items():
        row |= {
            f"{use}_dense_ms": dense,
            f"{use}_sparse_ms": sparse,
            f"{use}_speedup": dense / sparse,
        }
    return row | {"error": _relative_error(tensors, dy)}


def bench_ffn(
    run: Path | None,
    masks: Path | None,
    nonzeros: list[float] | None,
    tokens: int | None,
    hidden: int | None,
    neurons: int | None,
    gated: bool,
    device: torch.device,
) -> Report:
    if run and (masks or nonzeros):
        raise UserError("A run brings its own firing. Leave out --masks and --nonzeros.")
    if (run and (hidden or not gated)) or ((run or masks) and neurons):
        raise UserError(
            "A run fixes the block's shape, and masks fix its neurons. Leave those options out."
        )
    gpu = device.type == "cuda"
    sizes = (16384, 2048, 5632) if gpu else (1024, 256, 2048)
    size, hidden, neurons = (
        given or usual for given, usual in zip((tokens, hidden, neurons), sizes, strict=True)
    )
    torch.manual_seed(0)
    layers: Iterable[Layer]
    if run:
        layers = run_layers(run, size, device)
    elif masks:
        layers = mask_layers(masks, nonzeros or [], tokens, hidden, gated, device)
    else:
        counts = nonzeros or [neurons * count / 5632 for count in (15, 30, 60, 120, 240)]
        layers = (synthetic_layer(size, hidden, neurons, count, gated, device) for count in counts)
    baseline = torch.compile(baseline_ffn, dynamic=False) if gpu else baseline_ffn
    rows = []
    setup: dict[str, Any] = {}
    with progress("Measuring") as bar:
        for layer in layers:
            bar.update(0, layer.name)
            rows.append(measure(layer, baseline))
            setup = {"tokens": len(layer.x), "hidden": layer.x.shape[1], "neurons": len(layer.up)}
    setup |= (
        {"dtype": "bfloat16", "baseline": "compiled"}
        if gpu
        else {"dtype": "float32", "baseline": "eager"}
    )
    means = {
        key: statistics.geometric_mean(row[key] for row in rows)
        for key in _COLUMNS
        if key.endswith("speedup")
    }
    wrong = [row["layer"] for row in rows if not row["error"] <= 2]
    return Report(
        device,
        setup,
        _COLUMNS,
        rows,
        means,
        f"more than twice PyTorch's error in {wrong}" if wrong else None,
    )
