"""`bench train`: whole training steps of the sparse model beside the dense ReLU model."""

import dataclasses
import gc
import importlib.util
import math
from collections import defaultdict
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
from sparsetrain.bench.models.gradient_check import (
    GradientNorms,
    GradientRecorder,
    check_gradients,
    round_to_fp8,
)
from sparsetrain.callbacks import SparsityControl
from sparsetrain.callbacks.control import step_statistics
from sparsetrain.common.devices import choose_dtype
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import SpanTimer
from sparsetrain.compat import torch_internals
from sparsetrain.training.fp8 import fp8_weight_names
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.run import fit
from sparsetrain.training.zero.setup import check_deepspeed_config

# In these untimed steps, the FFNs settle on their paths and compile.
_WARMUP_STEPS = 6
_GRADIENT_TOLERANCE = 0.05  # relative to the norm of the same gradient in the dense model
# The FP8 rows are compared with the dense model without FP8.
_FP8_ROWS = ("relu_fp8", "sparse_fp8")
_TORCHAO_ROW = "relu_torchao"
_FP8_LOSS_TOLERANCE = 0.01
_FP8_GRADIENT_TOLERANCE = 0.15
# All rows compile the same layer, and past Dynamo's default of 8 graphs it would run uncompiled.
_MAX_GRAPHS = 32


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


def _compare_fp8(report: BenchmarkReport) -> BenchmarkReport:
    """Add the speed-ups of the FP8 rows to `report`, and check their losses."""
    dense, _, dense_fp8, sparse_fp8, *peers = report.rows
    # If FP8 slows the dense model down, its user would leave it off.
    fastest_dense_ms = min(row["ms_per_step"] for row in (dense, dense_fp8, *peers))
    summary = report.summary | {
        "fp8_speedup": fastest_dense_ms / sparse_fp8["ms_per_step"],
        "fp8_speedup_over_relu": dense["ms_per_step"] / sparse_fp8["ms_per_step"],
    }
    failure = report.failure
    for row in report.rows[2:]:
        if not math.isclose(row["loss"], dense["loss"], rel_tol=_FP8_LOSS_TOLERANCE):
            failure = failure or f"the losses of {row['ffn']} and relu differ"
    return dataclasses.replace(report, summary=summary, failure=failure)


def _fp8_reference(model: BenchmarkModel, row: str) -> GradientNorms:
    """Return the gradient norms of the dense model without FP8, on the weights that `row` reads."""
    gc.collect()
    config = model.config
    config.train.fp8 = False
    config.train.steps = _WARMUP_STEPS
    module = model.build_module("relu", config.train.compile)
    hardware = choose_hardware(config.train)
    for name in fp8_weight_names(model.architecture, sparse=row.startswith("sparse")):
        weight = module.model.get_parameter(name).detach()
        if hardware.zero_stage:  # The row then rounds its 16-bit weights.
            weight.copy_(weight.to(choose_dtype(hardware.precision, hardware.device)))
        round_to_fp8(weight, power_of_two_scale=row != _TORCHAO_ROW)
    gradients = GradientRecorder(_WARMUP_STEPS)
    fit(module, config, hardware, [gradients])
    return gradients.norms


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
    gradients = GradientRecorder(_WARMUP_STEPS)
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
        fp8_references = {row: [_fp8_reference(model, row)] for row in fp8_rows}
    references = {"sparse": norms["relu"]}
    report = check_gradients(report, norms, references, "gradient_norm_error", _GRADIENT_TOLERANCE)
    if not fp8_rows:
        return report
    key = "fp8_gradient_norm_error"
    return check_gradients(
        _compare_fp8(report), norms, fp8_references, key, _FP8_GRADIENT_TOLERANCE
    )
