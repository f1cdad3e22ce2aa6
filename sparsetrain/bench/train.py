"""Whole training steps, sparse beside dense ReLU."""

import gc
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from sparsetrain.bench.report import Report
from sparsetrain.bench.runs import Subject, load_subject
from sparsetrain.callbacks import SparsityControl
from sparsetrain.callbacks.control import step_statistics
from sparsetrain.common.progress import progress
from sparsetrain.common.timing import now, peak_memory
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.run import fit
from sparsetrain.training.zero import check_zero

_WARMUP = 6  # steps in which blocks settle on their path and compile
_LOSS_TOLERANCE = 2e-3
_COLUMNS = {
    "ffn": ("FFN", "{}"),
    "ms_per_step": ("ms a step", "{:.1f}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
    "loss": ("loss", "{:.4f}"),
}


class _Stopwatch(Callback):
    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self.sparsity: dict[str, float] = {}
        self._losses: list[torch.Tensor] = []
        self._start: float | None = None
        self._left_over = torch.cuda.memory_allocated()  # the compiler holds on to a model that ZeRO has hooked

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._start is None and trainer.global_step == _WARMUP:
            if pl_module.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            self._start = now(pl_module.device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._start is None:
            return
        self._losses.append(outputs["loss"].detach())
        if trainer.global_step == trainer.max_steps:
            steps = trainer.max_steps - _WARMUP
            self.figures = {
                "ms_per_step": (now(pl_module.device) - self._start) * 1e3 / steps,
                "peak_memory_gib": (peak_memory(pl_module.device) - self._left_over) / 2**30,
                "loss": torch.stack(self._losses).sum().item() / steps,
            }
            if statistics := step_statistics(trainer):
                sparse = statistics.paths.count("sparse")
                self.sparsity = {"nonzeros": statistics.nonzeros.mean().item(), "sparse_layers": sparse}


def _time_steps(subject: Subject, ffn: str) -> _Stopwatch:
    gc.collect()  # the last model must not count in this one's memory
    config, stopwatch = subject.config, _Stopwatch()
    callbacks: list[Callback] = [SparsityControl(config.sparsity), stopwatch] if ffn == "sparse" else [stopwatch]
    fit(subject.module(ffn, config.train.compile), config, choose_hardware(config.train), callbacks)
    return stopwatch


def bench_train(source: str, overrides: list[str], steps: int) -> Report:
    """The learning rate is zero, which costs the same and keeps both models' weights, and so losses, equal."""
    subject = load_subject(source, overrides)
    config, hardware = subject.config, choose_hardware(subject.config.train)
    config.optim.lr, config.train.steps, config.sparsity.revive = 0.0, _WARMUP + steps, False
    check_zero(config, hardware, 1)
    order = ["relu", "sparse", "sparse", "relu"]  # so that drifting clocks favour neither
    rounds: dict[str, list[_Stopwatch]] = {"relu": [], "sparse": []}
    with hardware.meet(), progress("Measuring", len(order)) as bar:
        for done, ffn in enumerate(order):
            bar.update(done, ffn)
            rounds[ffn].append(_time_steps(subject, ffn))
    tokens, rows = config.train.batch_size * config.data.seq_len, []
    for ffn, (first, second) in rounds.items():
        row: dict[str, Any] = {key: (value + second.figures[key]) / 2 for key, value in first.figures.items()}
        rows.append({"ffn": ffn, "tokens_per_s": tokens / row["ms_per_step"] * 1e3} | row)
    dense, sparse = rows
    summary = {"speedup": dense["ms_per_step"] / sparse["ms_per_step"]} | rounds["sparse"][0].sparsity
    columns = dict(_COLUMNS)
    if hardware.device.type == "cuda":
        summary["memory_ratio"] = sparse["peak_memory_gib"] / dense["peak_memory_gib"]
    else:  # a process has only one peak
        del columns["peak_memory_gib"], dense["peak_memory_gib"], sparse["peak_memory_gib"]
    setup = {"precision": hardware.precision, "compiled": hardware.compile, "tokens_per_step": tokens}
    setup["strategy"] = hardware.strategy
    agree = abs(sparse["loss"] - dense["loss"]) <= _LOSS_TOLERANCE * abs(dense["loss"])
    return Report(hardware.device, setup, columns, rows, summary, None if agree else "the two models' losses differ")
