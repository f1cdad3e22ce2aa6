"""`bench train`: whole training steps of the sparse model beside the dense ReLU model."""

import dataclasses
import gc
import importlib.util
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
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
from sparsetrain.callbacks.loss import deepspeed_engine
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import SpanTimer
from sparsetrain.compat import deepspeed_internals, torch_internals
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.run import fit
from sparsetrain.training.zero.setup import check_deepspeed_config

# In these untimed steps, the FFNs settle on their paths and compile.
_WARMUP_STEPS = 6
_GRADIENT_TOLERANCE = 0.05  # relative to the norm of the same gradient in the dense model
# A gradient below this share of the total norm may be all rounding, as that of a key's bias is.
_NEGLIGIBLE_GRADIENT = 1e-3
# The FP8 rows are compared with the dense model without FP8.
_FP8_ROWS = ("relu_fp8", "sparse_fp8")
_TORCHAO_ROW = "relu_torchao"
_FP8_LOSS_TOLERANCE = 0.01
_FP8_GRADIENT_TOLERANCE = 0.15
# All rows compile the same layer, and past Dynamo's default of 8 graphs it would run uncompiled.
_MAX_GRAPHS = 32

GradientNorms = dict[str, float]
"""The norm of each parameter's gradient, by the parameter's name."""


class _TorchaoModel(LanguageModel):
    """The stock layers of `transformers`, with torchao's FP8 Linear at its default settings."""

    def _speed_up_layers(self, layers: torch.nn.Module) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        settings = Float8LinearConfig(emulate=self._hardware.device.type == "cpu")
        convert_to_float8_training(layers, config=settings)


class _StepWindowCallback(Callback):
    """Measures all steps after the warm-up, and leaves the result in `metrics`."""

    def __init__(self, tokens_per_step: int, device: torch.device) -> None:
        self.metrics: StepMetrics = {}
        self._micro_batches = SpanTimer(device)  # forward and backward, without the optimizer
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
        if self._window is not None:
            self._micro_batches.start()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._window is not None:
            self._micro_batches.stop()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._window is None:
            return
        self._losses.append(outputs["loss"].detach())
        if trainer.global_step == trainer.max_steps:
            steps = trainer.max_steps - _WARMUP_STEPS
            self.metrics = self._window.stop(steps, self._tokens_per_step)
            self.metrics["ms_per_micro_batch"] = self._micro_batches.mean_ms()
            # Lightning has already divided each loss by the number of micro-batches in a step.
            self.metrics["loss"] = torch.stack(self._losses).sum().item() / steps
            if statistics := step_statistics(trainer):
                self.metrics["nonzeros"] = statistics.nonzeros.mean().item()
                self.metrics["sparse_layers"] = statistics.paths.count("sparse")


class _GradientNorms(Callback):
    """Leaves the norm of each parameter's gradient in `norms`, from the last warm-up step."""

    def __init__(self) -> None:
        self.norms: GradientNorms = {}

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        if trainer.global_step != _WARMUP_STEPS - 1:
            return
        engine = deepspeed_engine(trainer)
        # Under ZeRO, Lightning calls this hook after every micro-batch.
        if engine is not None and not engine.is_gradient_accumulation_boundary():
            return
        for name, parameter in pl_module.named_parameters():
            if engine is None:
                gradient = parameter.grad
            else:
                gradient = deepspeed_internals.unscaled_gradient(engine, parameter)
            self.norms[name] = 0.0 if gradient is None else gradient.norm().item()


def _gradient_errors(actual: GradientNorms, dense: GradientNorms) -> dict[str, float]:
    """Return the relative difference of each parameter's two norms. NaN counts as infinite."""
    floor = max(_NEGLIGIBLE_GRADIENT * math.hypot(*dense.values()), sys.float_info.min)
    errors = {name: abs(actual[name] - norm) / max(norm, floor) for name, norm in dense.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


def _check_gradients(
    report: BenchmarkReport,
    norms: dict[str, list[GradientNorms]],
    rows: Sequence[str],
    key: str,
    tolerance: float,
) -> BenchmarkReport:
    """Add the largest difference of `rows` from the dense gradient norms to `report`, as `key`."""
    error, name, row = max(
        (error, name, row)
        for row in rows
        for actual, dense in zip(norms[row], norms["relu"], strict=True)
        for name, error in _gradient_errors(actual, dense).items()
    )
    failure = report.failure
    if failure is None and error > tolerance:
        failure = f"the gradient norms of {row} and relu differ by {error:.1%} in {name}"
    summary = report.summary | {key: min(error, sys.float_info.max)}
    return dataclasses.replace(report, summary=summary, failure=failure)


def _compare_fp8(report: BenchmarkReport, norms: dict[str, list[GradientNorms]]) -> BenchmarkReport:
    """Add the speed-ups of the FP8 rows to `report`, and check their losses and gradients."""
    dense, _, dense_fp8, sparse_fp8, *peers = report.rows
    # If FP8 slows the dense model down, its user would leave it off.
    fastest_dense_ms = min(row["ms_per_step"] for row in (dense, dense_fp8, *peers))
    summary = report.summary | {
        "fp8_speedup": fastest_dense_ms / sparse_fp8["ms_per_step"],
        "fp8_speedup_over_relu": dense["ms_per_step"] / sparse_fp8["ms_per_step"],
    }
    failure = report.failure
    fp8_rows = report.rows[2:]
    for row in fp8_rows:
        if not math.isclose(row["loss"], dense["loss"], rel_tol=_FP8_LOSS_TOLERANCE):
            failure = failure or f"the losses of {row['ffn']} and relu differ"
    report = dataclasses.replace(report, summary=summary, failure=failure)
    key = "fp8_gradient_norm_error"
    names = [row["ffn"] for row in fp8_rows]
    return _check_gradients(report, norms, names, key, _FP8_GRADIENT_TOLERANCE)


def _measure_training(
    model: BenchmarkModel, tokens_per_step: int, norms: dict[str, list[GradientNorms]], row: str
) -> StepMetrics:
    """Train a new module for `sparse`, `relu` or an FP8 row, and return the timed steps' metrics.

    Its gradient norms are appended to `norms[row]`.
    """
    gc.collect()  # The previous model must not count in this one's memory.
    config = model.config
    config.train.fp8 = row in _FP8_ROWS
    ffn = row.partition("_")[0]
    hardware = choose_hardware(config.train)
    window = _StepWindowCallback(tokens_per_step, hardware.device)
    gradients = _GradientNorms()
    callbacks: list[Callback] = [window, gradients]
    if ffn == "sparse":
        callbacks.insert(0, SparsityControl(config.sparsity))
    module_class = _TorchaoModel if row == _TORCHAO_ROW else LanguageModel
    module = model.build_module(ffn, config.train.compile, module_class)
    fit(module, config, hardware, callbacks)
    norms[row].append(gradients.norms)
    return window.metrics


def bench_train(
    source: str, overrides: list[str], steps: int, torchao: bool = False
) -> BenchmarkReport:
    """Time training steps of the sparse and the dense model, on the same weights and batches.

    With `train.fp8`, each of them is timed both without FP8 and with it.

    Args:
        source: A run or a config.
        overrides: Config settings, each written `key=value`.
        steps: The timed steps in each round.
        torchao: Whether to time the dense model with torchao's FP8 too. It implies `train.fp8`.
    """
    if torchao:
        if importlib.util.find_spec("torchao") is None:
            raise UserError("--torchao needs that package: pip install torchao.")
        overrides = [*overrides, "train.fp8=true"]
    model = load_bench_model(source, overrides)
    config = model.config
    hardware = choose_hardware(config.train)
    # A learning rate of zero costs the same as any other. Without updates and revival the two
    # models' weights stay equal, so their losses must agree.
    config.optim.lr = 0.0
    config.sparsity.revive = False
    # The dense model has no L1 term, so ours starts only once the gradients have been compared.
    config.sparsity.start_step = _WARMUP_STEPS
    config.train.steps = _WARMUP_STEPS + steps
    check_deepspeed_config(config, hardware, 1)

    tokens_per_step = config.train.batch_size * config.data.seq_len
    setup = {
        "precision": hardware.precision,
        "compiled": hardware.compile,
        "tokens_per_step": tokens_per_step,
        "strategy": hardware.strategy,
    }
    fp8_rows = list(_FP8_ROWS) if config.train.fp8 else []
    if torchao:
        fp8_rows.append(_TORCHAO_ROW)
    norms: dict[str, list[GradientNorms]] = defaultdict(list)
    measure = partial(_measure_training, model, tokens_per_step, norms)
    with hardware.process_group(), torch_internals.dynamo_options(recompile_limit=_MAX_GRAPHS):
        report = compare_sparse_with_dense(measure, hardware.device, setup, fp8_rows)
    report = _check_gradients(report, norms, ["sparse"], "gradient_norm_error", _GRADIENT_TOLERANCE)
    return _compare_fp8(report, norms) if fp8_rows else report
