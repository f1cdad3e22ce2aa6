"""The two reports of `sparsetrain simulate`.

One estimates what the Sparse SIMT Core would gain. The other checks the model without the Core
against the real kernel's measured times.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsetrain.bench.harness import BenchmarkReport, TableRow
from sparsetrain.bench.ops.common import random_pruned_weight
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.json_files import BrokenJsonError, read_json
from sparsetrain.formats.rlc_csc import RlcCsc, strip_count
from sparsetrain.simulator.sm import GpuSpec, SimtCoreSpec, simulate
from sparsetrain.simulator.workload import SpmspvWorkload, sample_workload

_CPU = torch.device("cpu")
_MAX_WEIGHTS = 2**30
_MAX_MODEL_ERROR = 0.25
_PAPER_SPEEDUP = 5.3
# The fraction of an H100's 3 TB/s that cuBLAS reaches: a bf16 GEMV of 5120 × 13824 takes 50.8 µs.
_CUBLAS_BANDWIDTH_FRACTION = 2 * 5120 * 13824 / 50.8 / 3e6

_LAYER_COLUMNS = {
    "layer": ("outputs × inputs", "{}"),
    "sparsity": ("zero weights", "{:.0%}"),
    "activation_sparsity": ("zero inputs", "{:.0%}"),
}
_ESTIMATE_COLUMNS = _LAYER_COLUMNS | {
    "design": ("design", "{}"),
    "register_share": ("registers", "{:.0%}"),
    "stalls": ("stalls", "{:g}"),
    "us": ("estimated µs", "{:.1f}"),
    "over_cublas": ("over cuBLAS", "{:.2f}×"),
    "over_kernel": ("over kernel", "{:.2f}×"),
    "conflicts": ("bank cycles", "{:.2f}"),
    "memory": ("busy: memory", "{:.0%}"),
    "schedulers": ("schedulers", "{:.0%}"),
    "shared": ("shared", "{:.0%}"),
    "decoder": ("decoder", "{:.0%}"),
}
_CHECK_COLUMNS = _LAYER_COLUMNS | {
    "measured_us": ("measured µs", "{:.1f}"),
    "us": ("model", "{:.1f}"),
    "error": ("error", "{:+.1%}"),
}


class SimulatedLayer(NamedTuple):
    """A pruned linear layer to simulate on one token.

    Attributes:
        outputs: The number of rows of the weight.
        inputs: The number of columns of the weight.
        sparsity: The fraction of zeros among the weights.
        activation_sparsity: The fraction of zeros among the inputs, whose places are random.
        weight: The [outputs, inputs] weight, or None for a random one.
    """

    outputs: int
    inputs: int
    sparsity: float
    activation_sparsity: float
    weight: Tensor | None = None

    def labels(self) -> TableRow:
        """Return the cells that identify this layer in a report's row."""
        return {
            "layer": f"{self.outputs} × {self.inputs}",
            "sparsity": self.sparsity,
            "activation_sparsity": self.activation_sparsity,
        }

    def check(self, gpu: GpuSpec) -> None:
        """Raise a `UserError` unless this layer can be simulated on `gpu`."""
        options = {"--sparsity": self.sparsity, "--activation-sparsity": self.activation_sparsity}
        for option, sparsity in options.items():
            if not 0 <= sparsity < 1:
                raise UserError(
                    f"{option} is the fraction of zeros, from 0 to below 1, not {sparsity:g}."
                )
        if (
            self.outputs * self.inputs > _MAX_WEIGHTS
            or strip_count(self.outputs) > gpu.multiprocessors
        ):
            raise UserError(
                f"{self.outputs} × {self.inputs} is too large: "
                "the simulator takes up to 2³⁰ weights, and 1024 outputs for each SM."
            )

    def build_workload(self, gpu: GpuSpec) -> SpmspvWorkload:
        """Draw the non-zero inputs, pack their columns, and schedule those on `gpu`."""
        nonzero_count = max(self.inputs - round(self.activation_sparsity * self.inputs), 1)
        nonzero_inputs = np.random.default_rng(0).permutation(self.inputs) < nonzero_count
        with explain_out_of_memory("Choose a smaller layer."):
            if self.weight is None:
                columns = random_pruned_weight(
                    nonzero_count, self.outputs, self.sparsity, "bf16", _CPU
                ).T
            else:
                columns = self.weight[:, torch.from_numpy(nonzero_inputs)]
            return sample_workload(RlcCsc.from_dense(columns), nonzero_inputs, gpu.multiprocessors)


def load_model_layer(
    model: str, layer: str, activation_sparsities: Sequence[float] | None
) -> list[SimulatedLayer]:
    """Read one weight of a stored model, and return it at each of `activation_sparsities`.

    Args:
        model: A Hugging Face folder or Hub name.
        layer: The end of the layer's name, which must match exactly one layer.
        activation_sparsities: The fractions of zero inputs. None means the weight's own sparsity.
    """
    from sparsetrain.models.load import open_stored_tensors

    tensors = open_stored_tensors(model)
    suffix = f".{layer.removesuffix('.weight')}.weight"
    matches = [name for name in tensors if f".{name}".endswith(suffix)]
    if len(matches) != 1:
        examples = [name.removesuffix(".weight") for name in (matches or list(tensors))[:3]]
        raise UserError(
            f"--layer {layer} matches {len(matches)} layers of {model}. "
            f"Name exactly one, such as {', '.join(examples)}."
        )
    weight = tensors[matches[0]]
    if weight.dim() != 2 or not weight.is_floating_point() or not weight.any():
        raise UserError(f"{matches[0]} is not a floating-point matrix with non-zeros.")
    outputs, inputs = weight.shape
    sparsity = 1 - int(weight.count_nonzero()) / weight.numel()
    return [
        SimulatedLayer(outputs, inputs, sparsity, activation_sparsity, weight)
        for activation_sparsity in activation_sparsities or [sparsity]
    ]


def _build_workloads(
    layers: Sequence[SimulatedLayer], gpu: GpuSpec
) -> Iterator[tuple[SimulatedLayer, SpmspvWorkload]]:
    """Check all `layers`, and then yield each with its workload, under a progress bar."""
    for layer in layers:
        layer.check(gpu)
    with progress("Simulating", len(layers)) as bar:
        for done, layer in enumerate(layers):
            bar.update(done, layer.labels()["layer"])
            yield layer, layer.build_workload(gpu)


def _simulate_design(
    design: str, workload: SpmspvWorkload, gpu: GpuSpec, core: SimtCoreSpec | None
) -> TableRow:
    result = simulate(workload, gpu, core)
    row: TableRow = {"design": design}
    if core and not core.steps_deleted:
        row["register_share"] = core.register_share
        row["stalls"] = core.stalls
    return row | {"us": result.us, "conflicts": result.mean_bank_cycles, **result.utilization}


def _simulate_designs(
    workload: SpmspvWorkload, gpu: GpuSpec, cores: Sequence[SimtCoreSpec]
) -> list[TableRow]:
    """Return rows for the kernel as it is, for each of `cores`, and for three upper bounds."""
    rows = [
        _simulate_design("kernel", workload, gpu, None),
        *(_simulate_design("Sparse SIMT Core", workload, gpu, core) for core in cores),
        _simulate_design("steps deleted", workload, gpu, SimtCoreSpec(steps_deleted=True)),
        _simulate_design("Core, all bandwidth", workload, replace(gpu, streaming=1), cores[0]),
    ]
    # If nothing is read, the byte limit is a time of zero, which has no speed-up.
    if workload.total_bytes:
        rows.append({"design": "byte limit", "us": workload.total_bytes / gpu.tb_per_s / 1e6})
    return rows


def estimate_core_gain(
    layers: Sequence[SimulatedLayer], gpu: GpuSpec, cores: Sequence[SimtCoreSpec]
) -> BenchmarkReport:
    """Estimate each layer's time with each of `cores`, beside cuBLAS and the kernel as it is."""
    rows = []
    for layer, workload in _build_workloads(layers, gpu):
        designs = _simulate_designs(workload, gpu, cores)
        kernel_us = designs[0]["us"]
        dense_bytes = 2 * layer.outputs * layer.inputs
        cublas_us = dense_bytes / (gpu.tb_per_s * _CUBLAS_BANDWIDTH_FRACTION * 1e6)
        for row in designs:
            speedups = {"over_cublas": cublas_us / row["us"], "over_kernel": kernel_us / row["us"]}
            rows.append(layer.labels() | row | speedups)
    return BenchmarkReport(
        device=_CPU,
        setup={
            "figures": "estimated by a model",
            **asdict(gpu),
            "decoders": cores[0].decoders,
            "ports": cores[0].ports,
        },
        columns=_ESTIMATE_COLUMNS,
        rows=rows,
        summary={"paper_on_an_A5000_with_steps_deleted": _PAPER_SPEEDUP},
        failure=None,
    )


def _parse_measurement(row: TableRow) -> tuple[SimulatedLayer, float]:
    """Return the layer of a row of `bench spmspv --json`, and its RLC-CSC kernel's microseconds."""
    size = re.fullmatch(r"([1-9]\d*) × ([1-9]\d*)", row["layer"])
    us = 1e3 * row["stock_ms"] / row["rlc_csc"]
    if not size or not 0 < us < math.inf:
        raise ValueError("a row has no size or no time")
    layer = SimulatedLayer(
        outputs=int(size[1]),
        inputs=int(size[2]),
        sparsity=float(row["sparsity"]),
        activation_sparsity=float(row["activation_sparsity"]),
    )
    return layer, us


def check_against_measurements(path: Path, gpu: GpuSpec) -> BenchmarkReport:
    """Compare the model without the Core with the output of `bench spmspv --json` at `path`."""
    no_rows = f"{path} holds no rows from `sparsetrain bench spmspv --json`."
    try:
        benchmark = read_json(path, 2**24)
    except BrokenJsonError as error:
        raise UserError(f"{no_rows} {error}") from error
    try:
        layers, times = zip(*map(_parse_measurement, benchmark["rows"]), strict=True)
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise UserError(no_rows) from error

    rows = []
    for (layer, workload), measured_us in zip(_build_workloads(layers, gpu), times, strict=True):
        us = simulate(workload, gpu, None).us
        comparison = {"measured_us": measured_us, "us": us, "error": us / measured_us - 1}
        rows.append(layer.labels() | comparison)

    errors = [abs(row["error"]) for row in rows]
    wrong = None
    if misses := sum(error > _MAX_MODEL_ERROR for error in errors):
        wrong = f"the model is over {_MAX_MODEL_ERROR:.0%} off in {misses} of {len(rows)} rows"
    return BenchmarkReport(
        device=_CPU,
        setup={"measured_on": benchmark.get("device", "an unnamed GPU"), **asdict(gpu)},
        columns=_CHECK_COLUMNS,
        rows=rows,
        summary={"mean_error": sum(errors) / len(errors), "worst_error": max(errors)},
        failure=wrong,
    )
