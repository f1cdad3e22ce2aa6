"""`sparsetrain bench shampoo`: time whole training steps with Shampoo and with AdamW.

The benchmark also checks one of Shampoo's updates against a reference in fp64.
"""

import gc
import statistics
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.models.common import BenchmarkModel, load_bench_model
from sparsetrain.callbacks import SparsityControl
from sparsetrain.common.console import progress
from sparsetrain.common.timing import SpanTimer, now, peak_memory
from sparsetrain.nn.shards import full_shape, local_shard, unwrap_optimizer
from sparsetrain.optim.blocks import MatrixBlock, split_matrix
from sparsetrain.optim.groups import model_param_groups
from sparsetrain.optim.matrix_optimizer import BLOCKS_KEY
from sparsetrain.optim.shampoo.optimizer import is_root_step
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.run import fit
from sparsetrain.training.zero.setup import check_deepspeed_config

# In these steps the state is allocated and kernels compile. Of the two steps that follow, one
# always recomputes the roots.
_WARMUP_STEPS = 2
# This rate moves the weights enough to check the update, and too little to change a step's cost.
_LR = 1e-5
# With bf16 the roots are applied in TF32, and they amplify what it rounds away.
_TOLERANCES = {"fp32": 0.02, "fp16": 0.02, "bf16": 0.15}
_COLUMNS = {
    "step": ("step", "{}"),
    "timed_steps": ("steps timed", "{}"),
    "ms_per_step": ("ms per step", "{:.1f}"),
    "optimizer_ms": ("of which optimizer", "{:.1f}"),
    "ratio": ("× AdamW", "{:.3f}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
}


def bench_shampoo(source: str, overrides: list[str], steps: int) -> BenchmarkReport:
    """Time `steps` training steps with each optimizer.

    Shampoo's steps with and without roots are timed separately, and then averaged in the proportion
    that `optim.root_every` gives.

    Args:
        source: A run, a config file or a preset.
        overrides: Config overrides, as `key=value`.
        steps: The number of steps to time after the warm-up.
    """
    subject = load_bench_model(source, [*overrides, "optim.name=shampoo"])
    config = subject.config
    hardware = choose_hardware(config.train)
    root_every = config.optim.root_every
    # Train at a constant rate, and keep revival from changing the weights that are checked.
    config.optim.lr = _LR
    config.optim.warmup_steps = 0
    config.optim.final_lr_fraction = 1.0
    config.train.steps = _WARMUP_STEPS + steps
    config.sparsity.revive = False
    check_deepspeed_config(config, hardware, 1)

    timed_steps = range(_WARMUP_STEPS + 1, config.train.steps + 1)
    root_steps = [step for step in timed_steps if is_root_step(step, root_every)]
    check = _UpdateCheck(root_steps[0], config.optim.block_size)
    with hardware.process_group(), progress("Measuring", 2) as progress_bar:
        adamw = _time_steps(subject, "adamw")
        progress_bar.update(1)
        shampoo = _time_steps(subject, "shampoo", check)

    rows = _table_rows(adamw.times, shampoo.times, root_steps, root_every)
    columns = dict(_COLUMNS)
    if hardware.device.type == "cuda":
        rows[0]["peak_memory_gib"] = adamw.peak_gib
        rows[-1]["peak_memory_gib"] = shampoo.peak_gib
    else:
        # A process's peak memory cannot be reset between the two optimizers.
        del columns["peak_memory_gib"]

    setup = {
        "precision": hardware.precision,
        "compiled": hardware.compile,
        "strategy": hardware.strategy,
        "tokens_per_step": config.train.batch_size * config.data.seq_len,
        "block_size": config.optim.block_size,
        "root_every": root_every,
    }
    summary = {
        "ratio": rows[-1]["ratio"],
        "update_error": check.error,
        "root_retries": check.counts["root_retries"],
    }
    failure = None
    if check.counts["steps"] < config.train.steps or check.counts["root_failures"]:
        failure = "Shampoo skipped steps or kept old roots, so not all its work was timed"
    elif not check.error < _TOLERANCES[hardware.precision]:
        failure = "Shampoo's update differs from the fp64 reference"
    return BenchmarkReport(hardware.device, setup, columns, rows, summary, failure)


class _StepTime(NamedTuple):
    total_ms: float
    optimizer_ms: float


def _table_rows(
    adamw: dict[int, _StepTime],
    shampoo: dict[int, _StepTime],
    root_steps: list[int],
    root_every: int,
) -> list[dict[str, Any]]:
    """Return rows for AdamW, for Shampoo without and with roots, and for Shampoo's average."""
    rows = [_median_row("AdamW", list(adamw.values()))]
    if ordinary_times := [time for step, time in shampoo.items() if step not in root_steps]:
        rows.append(_median_row("Shampoo, without roots", ordinary_times))
    rows.append(_median_row("Shampoo, with roots", [shampoo[step] for step in root_steps]))

    # If every timed step took roots, these two are the same row.
    without_roots = rows[1]
    with_roots = rows[-1]
    average: dict[str, Any] = {"step": f"Shampoo, weighted for roots every {root_every} steps"}
    for key in ("ms_per_step", "optimizer_ms"):
        average[key] = (without_roots[key] * (root_every - 1) + with_roots[key]) / root_every
    rows.append(average)

    for row in rows:
        row["ratio"] = row["ms_per_step"] / rows[0]["ms_per_step"]
    return rows


def _median_row(label: str, times: list[_StepTime]) -> dict[str, Any]:
    return {
        "step": label,
        "timed_steps": len(times),
        "ms_per_step": statistics.median(time.total_ms for time in times),
        "optimizer_ms": statistics.median(time.optimizer_ms for time in times),
    }


class _OptimizerStepTimer(Callback):
    """Times each step from its first micro-batch to the end of its update, and the update alone."""

    def __init__(self) -> None:
        self.times: dict[int, _StepTime] = {}
        self.peak_gib = 0.0
        self._allocated_before = torch.cuda.memory_allocated()
        self._finished_steps = -1

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        is_first_micro_batch = trainer.global_step != self._finished_steps
        if is_first_micro_batch:
            self._finished_steps = trainer.global_step
            self._step_start = now(pl_module.device)
            if self._finished_steps == _WARMUP_STEPS and pl_module.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        # Under ZeRO, Lightning calls this after every micro-batch, and only the last call counts.
        self._update = SpanTimer(pl_module.device)
        self._update.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        is_last_micro_batch = trainer.global_step > self._finished_steps
        if not is_last_micro_batch or self._finished_steps < _WARMUP_STEPS:
            return
        device = pl_module.device
        self._update.stop()
        total_ms = (now(device) - self._step_start) * 1e3
        self.times[trainer.global_step] = _StepTime(total_ms, self._update.mean_ms())
        self.peak_gib = (peak_memory(device) - self._allocated_before) / 2**30


def _time_steps(
    subject: BenchmarkModel, optimizer_name: str, *callbacks: Callback
) -> _OptimizerStepTimer:
    """Train a fresh copy of the model with the named optimizer, and return its timer."""
    # Free the previous model, which must not count in this one's memory.
    gc.collect()
    timer = _OptimizerStepTimer()
    config = subject.config
    config.optim.name = optimizer_name
    control = [SparsityControl(config.sparsity)] if config.model.ffn == "sparse" else []
    module = subject.build_module(config.model.ffn, config.train.compile)
    fit(module, config, choose_hardware(config.train), [*control, timer, *callbacks])
    return timer


class _UpdateCheck(Callback):
    """Compares two blocks' updates in `step`, which must take roots, with the fp64 reference.

    The blocks are the first one of the first matrix and the last one of the last matrix.
    """

    def __init__(self, step: int, block_size: int) -> None:
        self.error = torch.inf
        self.counts: dict[str, int] = {}
        self._step = step
        self._block_size = block_size
        self._weights_before: list[tuple[MatrixBlock, Tensor]] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step == self._step - 1 and not self._weights_before:
            matrices = model_param_groups(pl_module)[0]["params"]
            first = split_matrix(matrices[0], self._block_size)[0]
            last = split_matrix(matrices[-1], self._block_size)[-1]
            self._weights_before = [(block, _master_weights(block)) for block in (first, last)]

        if trainer.global_step == self._step and self._weights_before:
            optimizer = unwrap_optimizer(trainer.optimizers[0])
            self.error = max(
                _update_error(optimizer, block, weights) for block, weights in self._weights_before
            )
            self._weights_before = []

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.counts = unwrap_optimizer(trainer.optimizers[0]).counts()


def _master_weights(block: MatrixBlock) -> Tensor:
    """Return an fp64 copy of a block's master weights. The benchmark's one rank holds them all."""
    weights = local_shard(block.parameter).weights.detach().view(full_shape(block.parameter))
    return block.select(weights).double()


def _update_error(optimizer: Any, block: MatrixBlock, weights_before: Tensor) -> float:
    """Return the relative error of a block's last update or, if larger, of a factor's diagonal."""
    matrix_state = optimizer.state.get(block.parameter)
    if not matrix_state:
        return torch.inf
    state = {name: tensor.double() for name, tensor in matrix_state[BLOCKS_KEY][block.name].items()}
    group = optimizer.param_groups[0]
    decayed = weights_before * (1 - group["lr"] * group["weight_decay"])
    update = _master_weights(block) - decayed

    # The reference takes the factors as given, so they need a check of their own. Their diagonals
    # hold the row and column sums of the squared gradients, as Adam's second moment does.
    _, beta2 = group["betas"]
    return max(
        _relative_error(state["left"].diagonal() * (1 - beta2), state["exp_avg_sq"].sum(1)),
        _relative_error(state["right"].diagonal() * (1 - beta2), state["exp_avg_sq"].sum(0)),
        _relative_error(update, _reference_update(state, group)),
    )


def _reference_update(state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
    """Return Shampoo's update from a block's fp64 state, with roots from eigendecompositions."""

    def inverse_root(factor: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(factor)
        damped = values.clamp(min=0) + group["damping"] * factor.norm()
        return (vectors * damped**-0.25) @ vectors.T

    beta1, beta2 = group["betas"]
    momentum = state["exp_avg"] / (1 - beta1 ** state["step"])
    second_moment = state["exp_avg_sq"] / (1 - beta2 ** state["step"])
    adam_step = momentum / (second_moment.sqrt() + group["eps"])
    direction = inverse_root(state["left"]) @ momentum @ inverse_root(state["right"])
    return direction * (-group["lr"] * adam_step.norm() / direction.norm())


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-300)
    return float(error.nan_to_num(torch.inf))
