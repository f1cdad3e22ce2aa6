"""The estimate of what the Sparse SIMT Core would gain, and the model's check against the measured kernel."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsetrain.bench.harness import Report
from sparsetrain.bench.ops.in_turn import random_weight
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explaining_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.json_files import BrokenJsonError, read_json
from sparsetrain.formats.rlc_csc import RlcCsc, strip_count
from sparsetrain.simulator.multiprocessor import Core, Gpu, simulate
from sparsetrain.simulator.work import Work, sample

TOLERANCE = 0.25
_PAPER, _MOST_WEIGHTS, _CPU = 5.3, 2**30, torch.device("cpu")
_CUBLAS_STREAMING = 2 * 5120 * 13824 / 50.8 / 3e6  # from its microseconds on an H100
_POINT = {
    "layer": ("outputs × inputs", "{}"),
    "sparsity": ("zero weights", "{:.0%}"),
    "activation_sparsity": ("zero inputs", "{:.0%}"),
}
_ESTIMATE = _POINT | {
    "design": ("design", "{}"),
    "register_share": ("registers", "{:.0%}"),
    "stalls": ("stalls", "{:g}"),
    "us": ("estimated µs", "{:.1f}"),
    "over_cublas": ("over cuBLAS", "{:.2f}×"),
    "over_kernel": ("over kernel", "{:.2f}×"),
    "conflicts": ("bank cycles", "{:.2f}"),
    "memory": ("busy: memory", "{:.0%}"),
    **{kind: (kind, "{:.0%}") for kind in ("schedulers", "shared", "decoder")},
}
_CHECK = _POINT | {
    "measured_us": ("measured µs", "{:.1f}"),
    "us": ("model", "{:.1f}"),
    "error": ("error", "{:+.1%}"),
}


class Case(NamedTuple):
    outputs: int
    inputs: int
    sparsity: float
    activation_sparsity: float
    weight: Tensor | None = None
    """Random, if there is none."""

    def labels(self) -> dict[str, Any]:
        return dict(zip(_POINT, (f"{self.outputs} × {self.inputs}", *self[2:4]), strict=True))

    def check(self, gpu: Gpu) -> None:
        for option, share in (
            ("--sparsity", self.sparsity),
            ("--activation-sparsity", self.activation_sparsity),
        ):
            if not 0 <= share < 1:
                raise UserError(
                    f"{option} is the share of zeros, from 0 to below 1, not {share:g}."
                )
        if (
            self.outputs * self.inputs > _MOST_WEIGHTS
            or strip_count(self.outputs) > gpu.multiprocessors
        ):
            limits = "2³⁰ weights, and 1024 outputs for each multiprocessor"
            raise UserError(
                f"{self.outputs} × {self.inputs} is too large: the model takes {limits}."
            )

    def work(self, gpu: Gpu) -> Work:
        count = max(self.inputs - round(self.activation_sparsity * self.inputs), 1)
        passing = np.random.default_rng(0).permutation(self.inputs) < count
        with explaining_out_of_memory("Choose a smaller layer."):
            if self.weight is None:
                columns = random_weight(count, self.outputs, self.sparsity, "bf16", _CPU).T
            else:
                columns = self.weight[:, torch.from_numpy(passing)]
            return sample(RlcCsc.from_dense(columns), passing, gpu.multiprocessors)


def stored_layer(
    model: str, layer: str, activation_sparsities: Sequence[float] | None
) -> list[Case]:
    from sparsetrain.models.stored import open_stored

    stored = open_stored(model)
    names = [
        name for name in stored if f".{name}".endswith(f".{layer.removesuffix('.weight')}.weight")
    ]
    if len(names) != 1:
        examples = ", ".join(name.removesuffix(".weight") for name in (names or list(stored))[:3])
        raise UserError(
            f"--layer {layer} fits {len(names)} layers of {model}. Name one, such as {examples}."
        )
    if (
        (weight := stored[names[0]]).dim() != 2
        or not weight.is_floating_point()
        or not weight.any()
    ):
        raise UserError(f"{names[0]} is no floating-point matrix with non-zeros.")
    zeros = 1 - int(weight.count_nonzero()) / weight.numel()
    return [
        Case(len(weight), weight.shape[1], zeros, silent, weight)
        for silent in activation_sparsities or [zeros]
    ]


def _works(cases: Sequence[Case], gpu: Gpu) -> Iterator[tuple[Case, Work]]:
    for case in cases:
        case.check(gpu)
    with progress("Simulating", len(cases)) as bar:
        for done, case in enumerate(cases):
            bar.update(done, case.labels()["layer"])
            yield case, case.work(gpu)


def _designs(work: Work, gpu: Gpu, cores: Sequence[Core]) -> Iterator[dict[str, Any]]:
    def row(design: str, gpu: Gpu, core: Core | None) -> dict[str, Any]:
        us, busy, conflicts = simulate(work, gpu, core)
        settings = (
            {"register_share": core.register_share, "stalls": core.stalls}
            if core and not core.deleted
            else {}
        )
        return {"design": design, **settings, "us": us, "conflicts": conflicts, **busy}

    yield row("kernel", gpu, None)
    yield from (row("Sparse SIMT Core", gpu, core) for core in cores)
    yield row("steps deleted", gpu, Core(deleted=True))
    yield row("Core, all bandwidth", replace(gpu, streaming=1), cores[0])
    yield {"design": "byte limit", "us": work.all_bytes / gpu.tb_per_s / 1e6}


def estimate(cases: Sequence[Case], gpu: Gpu, cores: Sequence[Core]) -> Report:
    rows = []
    for case, work in _works(cases, gpu):
        designs = list(_designs(work, gpu, cores))
        cublas_us = 2 * case.outputs * case.inputs / (gpu.tb_per_s * _CUBLAS_STREAMING * 1e6)
        for row in designs if work.all_bytes else designs[:-1]:
            gains = {
                "over_cublas": cublas_us / row["us"],
                "over_kernel": designs[0]["us"] / row["us"],
            }
            rows.append(case.labels() | row | gains)
    setup = {
        "figures": "estimated by a model",
        **asdict(gpu),
        "decoders": cores[0].decoders,
        "ports": cores[0].ports,
    }
    return Report(
        _CPU, setup, _ESTIMATE, rows, {"paper_on_an_A5000_with_steps_deleted": _PAPER}, None
    )


def _measurement(row: dict[str, Any]) -> tuple[Case, float]:
    sizes, us = (
        re.fullmatch(r"([1-9]\d*) × ([1-9]\d*)", row["layer"]),
        1e3 * row["stock_ms"] / row["rlc_csc"],
    )
    if not sizes or not 0 < us < math.inf:
        raise ValueError("a row has no size or no time")
    return Case(
        int(sizes[1]), int(sizes[2]), float(row["sparsity"]), float(row["activation_sparsity"])
    ), us


def check(path: Path, gpu: Gpu) -> Report:
    """The model without the extension, beside the times in the output of `bench spmspv --json`."""
    no_rows = f"{path} holds no rows from `sparsetrain bench spmspv --json`."
    try:
        found = read_json(path, 2**24)
    except BrokenJsonError as error:
        raise UserError(f"{no_rows} {error}") from error
    try:
        cases, times = zip(*map(_measurement, found["rows"]), strict=True)
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise UserError(no_rows) from error
    rows = []
    for (case, work), measured in zip(_works(cases, gpu), times, strict=True):
        us = simulate(work, gpu, None).us
        rows.append(case.labels() | {"measured_us": measured, "us": us, "error": us / measured - 1})
    errors = [abs(row["error"]) for row in rows]
    missed = sum(error > TOLERANCE for error in errors)
    wrong = (
        f"the model is over {TOLERANCE:.0%} off in {missed} of {len(rows)} rows" if missed else None
    )
    summary = {"mean_error": sum(errors) / len(errors), "worst_error": max(errors)}
    return Report(
        _CPU,
        {"measured_on": found.get("device", "an unnamed GPU"), **asdict(gpu)},
        _CHECK,
        rows,
        summary,
        wrong,
    )
