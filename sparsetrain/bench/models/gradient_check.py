"""How `bench train` checks gradients: by each parameter's norm, against a dense model's."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Mapping

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.callbacks.loss import deepspeed_engine
from sparsetrain.compat import deepspeed_internals

# A gradient below this share of the total norm may be all rounding, as that of a key's bias is.
_NEGLIGIBLE_GRADIENT = 1e-3

GradientNorms = dict[str, float]
"""The norm of each parameter's gradient, by the parameter's name."""


class GradientRecorder(Callback):
    """Leaves the gradient norms of one step, counted from 1, in `norms`."""

    def __init__(self, step: int) -> None:
        self.norms: GradientNorms = {}
        self._step = step

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        if trainer.global_step + 1 != self._step:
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


def round_to_fp8(weight: torch.Tensor, power_of_two_scale: bool) -> None:
    """Round a weight in place to the E4M3 values that an FP8 GEMM with one scale reads.

    A trained model lies near a minimum, where rounding its weights can change a gradient's norm by
    a third. So an FP8 model is compared with a dense one whose weights are rounded in this way.
    """
    fp8 = torch.float8_e4m3fn
    scale = (weight.abs().max() / torch.finfo(fp8).max).clamp(min=torch.finfo(weight.dtype).tiny)
    if power_of_two_scale:
        scale = scale.log2().ceil().exp2()
    weight.copy_((weight / scale).to(fp8).to(weight.dtype) * scale)


def _relative_errors(actual: GradientNorms, dense: GradientNorms) -> dict[str, float]:
    """Return the relative difference of each parameter's two norms. NaN counts as infinite."""
    floor = max(_NEGLIGIBLE_GRADIENT * math.hypot(*dense.values()), sys.float_info.min)
    errors = {name: abs(actual[name] - norm) / max(norm, floor) for name, norm in dense.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


def check_gradients(
    report: BenchmarkReport,
    norms: Mapping[str, Iterable[GradientNorms]],
    references: Mapping[str, Iterable[GradientNorms]],
    key: str,
    tolerance: float,
) -> BenchmarkReport:
    """Add the largest difference from a reference to `report`, and fail it above `tolerance`.

    Args:
        report: The benchmark's results so far.
        norms: The norms of each row, in each of its rounds.
        references: For each row that is to be checked, the dense model's norms in each round.
        key: The difference's name in the summary.
        tolerance: The most that a norm may differ, as a fraction of the reference.
    """
    error, name, row = max(
        (error, name, row)
        for row, dense_rounds in references.items()
        for reference in dense_rounds
        for actual in norms[row]
        for name, error in _relative_errors(actual, reference).items()
    )
    failure = report.failure
    if failure is None and error > tolerance:
        failure = f"the gradient norms of {row} and relu differ by {error:.1%} in {name}"
    summary = report.summary | {key: min(error, sys.float_info.max)}
    return dataclasses.replace(report, summary=summary, failure=failure)
