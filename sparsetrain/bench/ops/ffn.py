"""`bench ffn` and `probe --ffn`: one sparse FFN beside the dense one, in training and inference."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.atlas.ffn import cost_model, sparse_cost
from sparsetrain.atlas.records import AtlasRecord, OpProblem, library_versions
from sparsetrain.atlas.synthetic_ffn import FfnInputs, synthetic_inputs
from sparsetrain.bench.harness import BenchmarkReport, TableRow, geometric_means
from sparsetrain.bench.ops.common import round_significant, skip_if_out_of_memory
from sparsetrain.bench.ops.ffn_inputs import inputs_from_masks, inputs_from_run, scale_up
from sparsetrain.common.console import progress
from sparsetrain.common.devices import device_name
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import median_ms
from sparsetrain.ops import sparse_ffn
from sparsetrain.ops.ffn.baseline import baseline_ffn
from sparsetrain.ops.ffn.dense import dense_ffn
from sparsetrain.ops.ffn.function import uses_hopper_backend
from sparsetrain.ops.ffn.interface import is_squared

_Operands = list[Tensor | None]
"""x, gate, up and down. The gate is None in an ungated FFN."""

# The default tokens, hidden size and neurons.
_GPU_SHAPE = (16384, 2048, 5632)
_CPU_SHAPE = (1024, 256, 2048)
# The default non-zeros per token among 5632 neurons. They are scaled to other widths.
_DEFAULT_NONZEROS = (15, 30, 60, 120, 240)
_PROBED_DENSITIES = (0.005, 0.02, 0.05)
_MAX_ERROR_RATIO = 2  # over dense PyTorch's error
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


def _forward_backward(ffn: Callable[..., Any], operands: _Operands, dy: Tensor) -> list[Tensor]:
    """Return y and the operands' gradients. `ffn` returns either y or an `FfnOutput`."""
    leaves = [operand for operand in operands if operand is not None]
    output = ffn(*operands)
    if isinstance(output, Tensor):
        return [output, *torch.autograd.grad(output, leaves, dy)]
    l1_gradient = torch.full_like(output.l1, 0.1 * len(dy))
    output_gradients = [dy.to(output.y.dtype), l1_gradient]
    return [output.y, *torch.autograd.grad([output.y, output.l1], leaves, output_gradients)]


def _as_leaves(operands: Iterable[Tensor | None], dtype: torch.dtype) -> _Operands:
    """Return the operands in `dtype`, as autograd leaves that require gradients."""
    return [
        None if operand is None else operand.detach().to(dtype).requires_grad_()
        for operand in operands
    ]


def _error_ratio(operands: _Operands, dy: Tensor, activation: str) -> float:
    """Return our error over dense PyTorch's, against fp64, for the worst of y and the gradients."""
    dense_op = partial(dense_ffn, activation=activation)
    references = _forward_backward(dense_op, _as_leaves(operands, torch.float64), dy)
    sparse_results = _forward_backward(partial(sparse_ffn, activation=activation), operands, dy)
    dense_results = _forward_backward(dense_op, operands, dy)
    ratios = []
    for reference, sparse, dense in zip(references, sparse_results, dense_results, strict=True):
        # The floor keeps the ratio meaningful where PyTorch happens to be exact, or nearly so.
        floor = torch.finfo(torch.float32).eps * 4 * reference.norm()
        floor += torch.finfo(torch.float64).tiny
        ratios.append((sparse - reference).norm() / (dense - reference).norm().maximum(floor))
    return torch.stack(ratios).max().item()


def _measure_ffn(inputs: FfnInputs, baseline: Callable[..., Tensor]) -> TableRow:
    """Time and check the sparse FFN against `baseline`, in bf16 on a GPU and fp32 on a CPU."""
    device = inputs.x.device
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    repeats = 30 if on_gpu else 7
    operands = _as_leaves([inputs.x, inputs.gate, inputs.up, inputs.down], dtype)
    assert operands[0] is not None
    dy = torch.randn_like(operands[0])

    ffns: list[Callable[..., Any]] = [
        partial(baseline, activation=inputs.activation),
        partial(sparse_ffn, activation=inputs.activation),
    ]
    training_steps = [partial(_forward_backward, ffn, operands, dy) for ffn in ffns]
    times = {"training": median_ms(training_steps, device, repeats)}
    with torch.no_grad():
        forward_passes = [partial(ffn, *operands) for ffn in ffns]
        times["inference"] = median_ms(forward_passes, device, repeats)
        firing = forward_passes[1]().firing

    row = {"layer": inputs.name, "nonzeros": firing.sum().item() / len(dy)}
    for mode, (dense_ms, sparse_ms) in times.items():
        row[f"{mode}_dense_ms"] = dense_ms
        row[f"{mode}_sparse_ms"] = sparse_ms
        row[f"{mode}_speedup"] = dense_ms / sparse_ms
    row["error"] = _error_ratio(operands, dy, inputs.activation)
    return row


@skip_if_out_of_memory
def probe_ffn(problem: OpProblem, device: torch.device) -> list[AtlasRecord]:
    """Measure a gated FFN's training step at several densities, beside the cost model's prediction.

    The records' errors are in units of dense PyTorch's error.
    """
    tokens, hidden, neurons = problem.shape
    # Each size compiles anew, and the compiler would give up after a few recompilations.
    torch.compiler.reset()
    baseline = torch.compile(baseline_ffn, dynamic=False, disable=device.type != "cuda")
    model = cost_model(device, uses_hopper_backend(device, hidden, neurons))
    records = []
    for density in _PROBED_DENSITIES:
        nonzeros = density * neurons
        inputs = synthetic_inputs(tokens, hidden, neurons, nonzeros, gated=True, device=device)
        row = _measure_ffn(inputs, baseline)
        expected_cost = sparse_cost(
            rates=inputs.firing_mask().float().mean(0)[None],
            neurons=torch.tensor([neurons], device=device),
            hidden=torch.tensor([hidden], device=device),
            tokens=torch.tensor([tokens], device=device),
            gated=torch.tensor([True], device=device),
            model=model,
        )
        records.append(
            AtlasRecord(
                op="ffn",
                device=device_name(device),
                dtype="bf16" if device.type == "cuda" else "fp32",
                layout="nt",
                shape=problem.shape,
                density=density,
                path=model.path,
                stock_ms=round_significant(row["training_dense_ms"], 4),
                speedup=round_significant(row["training_speedup"], 4),
                noise=0.0,
                error=round(row["error"], 3),
                stock_error=1.0,
                accurate=row["error"] <= _MAX_ERROR_RATIO,
                libraries=library_versions(),
                expected_speedup=round_significant(1 / expected_cost.item(), 4),
            )
        )
    return records


def bench_ffn(
    *,
    run: Path | None,
    masks: Path | None,
    nonzeros: list[float] | None,
    tokens: int | None,
    hidden: int | None,
    neurons: int | None,
    gated: bool,
    device: torch.device,
    activation: str | None = None,
    scale: int = 1,
) -> BenchmarkReport:
    """Time and check the FFNs of a run, FFNs that are fitted to masks, or synthetic FFNs.

    The arguments are the options of `sparsetrain bench ffn`, with None for one that was left out.
    """
    if run and (masks or nonzeros):
        raise UserError("A run has its own firing pattern. Leave out --masks and --nonzeros.")
    if (run and (hidden or not gated)) or ((run or masks) and neurons):
        raise UserError(
            "A run fixes the FFN's shape (--hidden, --neurons, --no-gated), and masks fix its "
            "--neurons. Leave those options out."
        )
    if scale > 1 and not run:
        raise UserError("--scale enlarges the FFNs of a run. Name a run, or leave it out.")
    if activation is not None:
        is_squared(activation)  # This raises for an unknown name.
        if run:
            raise UserError("A run has its own activation. Leave out --activation.")
    on_gpu = device.type == "cuda"
    default_tokens, default_hidden, default_neurons = _GPU_SHAPE if on_gpu else _CPU_SHAPE
    hidden = hidden or default_hidden
    neurons = neurons or default_neurons

    # Inputs that have to be made are made only when their layer's turn comes.
    torch.manual_seed(0)
    layers: Iterable[FfnInputs]
    if run:
        layers = inputs_from_run(run, tokens or default_tokens, device)
        if scale > 1:
            layers = (scale_up(inputs, scale) for inputs in layers)
    elif masks:
        layers = inputs_from_masks(masks, nonzeros or [], tokens, hidden, gated, device)
    else:
        layers = (
            synthetic_inputs(tokens or default_tokens, hidden, neurons, count, gated, device)
            for count in nonzeros or [neurons * count / 5632 for count in _DEFAULT_NONZEROS]
        )

    baseline = torch.compile(baseline_ffn, dynamic=False) if on_gpu else baseline_ffn
    rows = []
    setup: dict[str, Any] = {}
    with progress("Measuring") as bar:
        for inputs in layers:
            bar.update(0, inputs.name)
            setup["activation"] = activation or inputs.activation
            rows.append(_measure_ffn(inputs._replace(activation=setup["activation"]), baseline))
            setup["tokens"], setup["hidden"] = inputs.x.shape
            setup["neurons"] = len(inputs.up)
    setup["dtype"] = "bfloat16" if on_gpu else "float32"
    setup["baseline"] = "compiled" if on_gpu else "eager"

    # The comparison is negated so that an error of NaN fails too.
    inaccurate = [row["layer"] for row in rows if not row["error"] <= _MAX_ERROR_RATIO]
    return BenchmarkReport(
        device=device,
        setup=setup,
        columns=_COLUMNS,
        rows=rows,
        summary=geometric_means(rows, ["training_speedup", "inference_speedup"]),
        failure=f"more than twice PyTorch's error in {inaccurate}" if inaccurate else None,
    )
