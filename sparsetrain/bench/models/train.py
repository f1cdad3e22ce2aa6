"""Whole training steps, sparse beside dense ReLU."""

import gc
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from sparsetrain.bench.harness import Report
from sparsetrain.bench.models.runs import Subject, load_subject
from sparsetrain.bench.models.steps import Figures, Stretch, compare
from sparsetrain.callbacks import SparsityControl
from sparsetrain.callbacks.control import step_statistics
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.run import fit
from sparsetrain.training.zero.setup import check_zero

_WARMUP = 6  # steps in which blocks settle on their path and compile


class _Stopwatch(Callback):
    def __init__(self, tokens: int) -> None:
        self.figures: Figures = {}
        self._tokens, self._losses = tokens, list[torch.Tensor]()
        self._stretch: Stretch | None = None
        self._left_over = (
            torch.cuda.memory_allocated()
        )  # the compiler holds on to a model that ZeRO has hooked

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._stretch is None and trainer.global_step == _WARMUP:
            self._stretch = Stretch(pl_module.device, self._left_over)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._stretch is None:
            return
        self._losses.append(outputs["loss"].detach())
        if trainer.global_step == trainer.max_steps:
            steps = trainer.max_steps - _WARMUP
            self.figures = self._stretch.end(steps, self._tokens)
            self.figures["loss"] = torch.stack(self._losses).sum().item() / steps
            if statistics := step_statistics(trainer):
                sparse = statistics.paths.count("sparse")
                self.figures |= {
                    "nonzeros": statistics.nonzeros.mean().item(),
                    "sparse_layers": sparse,
                }


def _time_steps(subject: Subject, tokens: int, ffn: str) -> Figures:
    gc.collect()  # the last model must not count in this one's memory
    config, stopwatch = subject.config, _Stopwatch(tokens)
    callbacks: list[Callback] = (
        [SparsityControl(config.sparsity), stopwatch] if ffn == "sparse" else [stopwatch]
    )
    fit(subject.module(ffn, config.train.compile), config, choose_hardware(config.train), callbacks)
    return stopwatch.figures


def bench_train(source: str, overrides: list[str], steps: int) -> Report:
    """The learning rate is zero, which costs the same and keeps both models' weights, and so losses, equal."""
    subject = load_subject(source, overrides)
    config, hardware = subject.config, choose_hardware(subject.config.train)
    config.optim.lr, config.train.steps, config.sparsity.revive = 0.0, _WARMUP + steps, False
    check_zero(config, hardware, 1)
    tokens = config.train.batch_size * config.data.seq_len
    setup = {
        "precision": hardware.precision,
        "compiled": hardware.compile,
        "tokens_per_step": tokens,
    }
    with hardware.process_group():
        return compare(
            partial(_time_steps, subject, tokens),
            hardware.device,
            setup | {"strategy": hardware.strategy},
        )
