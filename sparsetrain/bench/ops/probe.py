"""Measure where each path wins on this machine, and keep that in the user's atlas."""

import logging
from collections.abc import Sequence

import torch

from sparsetrain.atlas import zones
from sparsetrain.atlas.ffn import cost_model, sparse_cost
from sparsetrain.atlas.records import Record, libraries
from sparsetrain.bench.ops import ffn
from sparsetrain.bench.ops.layers import synthetic_layer
from sparsetrain.bench.ops.products import Problem, measure, paths_of
from sparsetrain.bench.ops.spmm import probe_spmm
from sparsetrain.common.console import progress
from sparsetrain.common.devices import device_name, is_out_of_memory
from sparsetrain.ops.ffn.function import uses_hopper_backend

_FFN_DENSITIES = (0.005, 0.02, 0.05)

log = logging.getLogger(__name__)


def _measure_ffn(problem: Problem, device: torch.device) -> list[Record]:
    """A gated block's training step. Errors are in units of dense PyTorch's."""
    tokens, hidden, neurons = problem.shape
    torch.compiler.reset()  # each size compiles anew, and past a few the compiler would give up
    baseline, records = (
        torch.compile(ffn.baseline_ffn, dynamic=False, disable=device.type != "cuda"),
        [],
    )
    model = cost_model(device, uses_hopper_backend(device, hidden, neurons))
    for density in _FFN_DENSITIES:
        layer = synthetic_layer(tokens, hidden, neurons, density * neurons, True, device)
        row, rates = ffn.measure(layer, baseline), (layer.x @ layer.gate.T > 0).float().mean(0)  # type: ignore[union-attr]
        width, depth, count, gated = (
            torch.tensor([size], device=device) for size in (neurons, hidden, tokens, True)
        )
        records.append(
            Record(
                op="ffn",
                device=device_name(device),
                dtype="bf16" if device.type == "cuda" else "fp32",
                layout="nt",
                shape=problem.shape,
                density=density,
                path=model.path,
                stock_ms=float(f"{row['training_dense_ms']:.4g}"),
                speedup=float(f"{row['training_speedup']:.4g}"),
                noise=0.0,
                error=round(row["error"], 3),
                stock_error=1.0,
                accurate=row["error"] <= 2,
                libraries=libraries(),
                expected_speedup=float(
                    f"{1 / sparse_cost(rates[None], width, depth, count, gated, model).item():.4g}"
                ),
            )
        )
    return records


def measure_if_it_fits(
    problem: Problem, paths: Sequence[str], device: torch.device, seconds: float
) -> list[Record]:
    try:
        if problem.op == "spmm":
            return probe_spmm(problem, device, seconds)
        return (
            _measure_ffn(problem, device)
            if problem.op == "ffn"
            else measure(problem, paths, device, seconds)
        )
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        log.warning("Skipped %s: it does not fit in memory.", problem)
        return []


def probe(problems: Sequence[Problem], device: torch.device, seconds: float) -> list[Record]:
    """Each size is stored as soon as it is measured, so an interrupted probe loses nothing."""
    for problem in problems:
        problem.check(device)
    zones.remember([])  # an atlas that cannot be written stops the probe before its work
    records = []
    with progress("Probing", len(problems)) as bar:
        for done, problem in enumerate(problems):
            bar.update(done, str(problem))
            found = measure_if_it_fits(problem, paths_of(problem), device, seconds)
            zones.remember(found)
            records += found
    return records
