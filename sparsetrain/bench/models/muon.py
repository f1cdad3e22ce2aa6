"""`bench muon`: Muon's step beside torch's Muon and AdamW, and its iteration beside cuBLAS."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sparsetrain.bench.harness import BenchmarkReport, TableRow
from sparsetrain.bench.models.common import BenchmarkModel, load_bench_model
from sparsetrain.common.console import progress
from sparsetrain.common.devices import choose_dtype
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import median_ms
from sparsetrain.optim.muon import Muon, orthogonalize
from sparsetrain.training.hardware import (
    Hardware,
    choose_hardware,
    fastest_attention,
    out_of_memory_advice,
)
from sparsetrain.training.module import LanguageModel, build_optimizer

# These have the proportions of attention's matrices, of the gate and of the down projection.
_GPU_SIZES = [
    size
    for side in (512, 1024, 1536, 2048, 4096)
    for size in [(side, side), (side * 11 // 4, side), (side, side * 11 // 4)]
]
_CPU_SIZES = [(128, 64)]
_CPU_BATCH = 2
_REPEATS = 5
# On Gaussian matrices, two bf16 iterations that round differently end about 2% apart.
_TOLERANCE = 0.05
_COLUMNS = {
    "measured": ("measured", "{}"),
    "baseline": ("against", "{}"),
    "baseline_ms": ("its ms", "{:.2f}"),
    "ms": ("our ms", "{:.2f}"),
    "speedup": ("speed-up", "{:.3f}×"),
    "difference": ("difference", "{:.4f}"),
}


def bench_muon(
    source: str, overrides: list[str], sizes: Sequence[tuple[int, ...]]
) -> BenchmarkReport:
    """Time the optimizers on a model's parameters, and Newton–Schulz on matrices of given sizes.

    A whole step's time is that of a dense micro-batch, times their number, plus the optimizer's.

    Args:
        source: A run, a config file or a preset.
        overrides: Config overrides, as `key=value`.
        sizes: Each matrix's (rows, columns). If there are none, default sizes are measured.
    """
    subject = load_bench_model(source, overrides)
    config = subject.config
    hardware = choose_hardware(config.train)
    if hardware.strategy != "single":
        raise UserError(f"bench muon measures one process, and not {hardware.strategy}.")
    sizes = sizes or (_GPU_SIZES if hardware.device.type == "cuda" else _CPU_SIZES)

    with progress("Measuring", len(sizes) + 1) as bar, out_of_memory_advice():
        rows = _step_rows(subject, hardware)
        step_ratio, normuon_step_ratio = (1 / row["speedup"] for row in rows[-2:])
        for done, size in enumerate(sizes, start=1):
            bar.update(done)
            rows.append(_iteration_row(size, hardware.device))

    wrong = [row["measured"] for row in rows if not row.get("difference", 0) < _TOLERANCE]
    setup = {
        "precision": hardware.precision,
        "compiled": hardware.compile,
        "tokens_per_step": config.train.batch_size * config.data.seq_len,
    }
    return BenchmarkReport(
        device=hardware.device,
        setup=setup,
        columns=_COLUMNS,
        rows=rows,
        summary={"step_ratio": step_ratio, "normuon_step_ratio": normuon_step_ratio},
        failure=f"the update differs from the baseline's in {wrong}" if wrong else None,
    )


def _row(measured: str, baseline: str, baseline_ms: float, ms: float) -> TableRow:
    return {
        "measured": measured,
        "baseline": baseline,
        "baseline_ms": baseline_ms,
        "ms": ms,
        "speedup": baseline_ms / ms,
    }


def _difference(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative difference between two lists of matrices."""
    pairs = zip(actual, expected, strict=True)
    differences = [(a.float() - e).norm() / e.float().norm() for a, e in pairs]
    return torch.stack(differences).max().nan_to_num(1.0).item()


def _step_rows(subject: BenchmarkModel, hardware: Hardware) -> list[TableRow]:
    """Return rows for the update beside torch's Muon and beside AdamW, and for the whole step."""
    config = subject.config
    module = subject.build_module("relu", config.train.compile).to(hardware.device)
    gradients_ms = _time_gradients(module, subject, hardware)

    # The learning rate must not be zero, or there would be no update to check.
    settings = dataclasses.replace(config.optim, lr=1e-3)
    muon, normuon, adamw = (
        build_optimizer(module.model, dataclasses.replace(settings, name=name), hardware)
        for name in ("muon", "normuon", "adamw")
    )
    matrices, *others = (group["params"] for group in muon.param_groups)
    torch_muon = torch.optim.Muon(
        matrices, settings.lr, momentum=settings.momentum, adjust_lr_fn="match_rms_adamw"
    )
    torch_adamw = torch.optim.AdamW([p for group in others for p in group], fused=True)

    # The iteration magnifies the rounding of a real gradient, whose rank is low.
    for parameter in module.parameters():
        parameter.grad = torch.randn_like(parameter)
    difference = _difference(_first_update(muon, matrices), _first_update(torch_muon, matrices))

    def update(*optimizers: torch.optim.Optimizer) -> None:
        module.configure_gradient_clipping(optimizers[0])
        for optimizer in optimizers:
            optimizer.step()

    calls = [
        partial(update, muon),
        partial(update, normuon),
        partial(update, torch_muon, torch_adamw),
        partial(update, adamw),
    ]
    muon_ms, normuon_ms, torch_ms, adamw_ms = median_ms(calls, hardware.device, _REPEATS)
    return [
        _row("Update", "torch.optim.Muon", torch_ms, muon_ms) | {"difference": difference},
        _row("Update", "AdamW", adamw_ms, muon_ms),
        _row("Whole step", "AdamW", gradients_ms + adamw_ms, gradients_ms + muon_ms),
        _row("Whole step of NorMuon", "AdamW", gradients_ms + adamw_ms, gradients_ms + normuon_ms),
    ]


def _time_gradients(module: LanguageModel, subject: BenchmarkModel, hardware: Hardware) -> float:
    """Return the milliseconds of a step's forward and backward passes, from one micro-batch's."""
    device = hardware.device
    dtype = choose_dtype(hardware.precision, device)
    micro_batches = subject.config.train.micro_batches(1)
    tokens = subject.corpus.train.batch(range(micro_batches.size))
    batch = {name: tensor.to(device) for name, tensor in tokens.items()}

    def forward_and_backward() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = module(batch)
        loss.backward()

    with fastest_attention():
        return median_ms([forward_and_backward], device, _REPEATS)[0] * micro_batches.per_step


@torch.no_grad()
def _first_update(optimizer: torch.optim.Optimizer, matrices: list[Tensor]) -> list[Tensor]:
    """Take a step from weights of zero, and return copies of the result."""
    torch._foreach_zero_(matrices)
    optimizer.step()
    return [matrix.clone() for matrix in matrices]


def _iteration_row(size: tuple[int, ...], device: torch.device) -> TableRow:
    """Time Newton–Schulz with the triangle and without, on a batch as large as Muon makes it."""
    count = _CPU_BATCH
    if device.type == "cuda":
        count = max(Muon.max_batch_numel // math.prod(size), 1)
    x = torch.empty(count, *size, dtype=torch.bfloat16, device=device)
    x.normal_(std=math.prod(size) ** -0.5)
    stock = partial(orthogonalize, x, scale=1.0, use_triangle=False)
    triangle = partial(orthogonalize, x, scale=1.0, use_triangle=True)
    times = median_ms([stock, triangle], device, _REPEATS)
    row = _row(f"Newton–Schulz, {count} of {size[0]} × {size[1]}", "whole GEMMs", *times)
    return row | {"difference": _difference(triangle().unbind(), stock().unbind())}
