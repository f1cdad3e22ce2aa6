"""`bench train`: whole training steps of the sparse model beside the dense ReLU model."""

import gc
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.models.common import (
    BenchmarkModel,
    StepMetrics,
    StepWindow,
    compare_sparse_with_dense,
    load_bench_model,
)
from sparsetrain.callbacks import SparsityControl
from sparsetrain.callbacks.control import step_statistics
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.run import fit
from sparsetrain.training.zero.setup import check_deepspeed_config

# In these untimed steps, the FFNs settle on their paths and compile.
_WARMUP_STEPS = 6


class _StepWindowCallback(Callback):
    """Measures all steps after the warm-up, and leaves the result in `metrics`."""

    def __init__(self, tokens_per_step: int) -> None:
        self.metrics: StepMetrics = {}
        self._tokens_per_step = tokens_per_step
        self._losses: list[torch.Tensor] = []
        self._window: StepWindow | None = None
        # An earlier model may still be there: the compiler keeps one alive once ZeRO has hooked it.
        self._unrelated_bytes = torch.cuda.memory_allocated()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._window is None and trainer.global_step == _WARMUP_STEPS:
            self._window = StepWindow(pl_module.device, self._unrelated_bytes)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._window is None:
            return
        self._losses.append(outputs["loss"].detach())
        if trainer.global_step == trainer.max_steps:
            steps = trainer.max_steps - _WARMUP_STEPS
            self.metrics = self._window.stop(steps, self._tokens_per_step)
            # Lightning has already divided each loss by the number of micro-batches in a step.
            self.metrics["loss"] = torch.stack(self._losses).sum().item() / steps
            if statistics := step_statistics(trainer):
                self.metrics["nonzeros"] = statistics.nonzeros.mean().item()
                self.metrics["sparse_layers"] = statistics.paths.count("sparse")


def _measure_training(model: BenchmarkModel, tokens_per_step: int, ffn: str) -> StepMetrics:
    """Train a new module with `sparse` or `relu` FFNs, and return the timed steps' metrics."""
    gc.collect()  # The previous model must not count in this one's memory.
    config = model.config
    window = _StepWindowCallback(tokens_per_step)
    callbacks: list[Callback] = [window]
    if ffn == "sparse":
        callbacks.insert(0, SparsityControl(config.sparsity))
    module = model.build_module(ffn, config.train.compile)
    fit(module, config, choose_hardware(config.train), callbacks)
    return window.metrics


def bench_train(source: str, overrides: list[str], steps: int) -> BenchmarkReport:
    """Time training steps of the sparse and the dense model, on the same weights and batches.

    Args:
        source: A run or a config.
        overrides: Config settings, each written `key=value`.
        steps: The timed steps in each round.
    """
    model = load_bench_model(source, overrides)
    config = model.config
    hardware = choose_hardware(config.train)
    # A learning rate of zero costs the same as any other. Without updates and revival the two
    # models' weights stay equal, so their losses must agree.
    config.optim.lr = 0.0
    config.sparsity.revive = False
    config.train.steps = _WARMUP_STEPS + steps
    check_deepspeed_config(config, hardware, 1)

    tokens_per_step = config.train.batch_size * config.data.seq_len
    setup = {
        "precision": hardware.precision,
        "compiled": hardware.compile,
        "tokens_per_step": tokens_per_step,
        "strategy": hardware.strategy,
    }
    measure = partial(_measure_training, model, tokens_per_step)
    with hardware.process_group():
        return compare_sparse_with_dense(measure, hardware.device, setup)
