"""Whole training steps, Shampoo beside AdamW."""

import gc
import statistics
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from sparsetrain.bench.harness import Report
from sparsetrain.bench.models.runs import Subject, load_subject
from sparsetrain.callbacks import SparsityControl
from sparsetrain.common.console import progress
from sparsetrain.common.timing import now, peak_memory
from sparsetrain.nn.shards import inner_optimizer, shard_of, whole_shape
from sparsetrain.optim.blocks import Block, blocks_of
from sparsetrain.optim.groups import model_groups
from sparsetrain.optim.tally import takes_roots
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.run import fit
from sparsetrain.training.zero.setup import check_zero

_WARMUP = 2  # steps in which the state is made and kernels compile; the next two always include one with roots
_LR = 1e-5  # moves the weights enough to check, and too little to change what a step costs
_TOLERANCES = {"fp32": 0.02, "fp16": 0.02, "bf16": 0.15}  # roots amplify what TF32 rounds away
_COLUMNS = {
    "step": ("step", "{}"),
    "timed_steps": ("timed", "{}"),
    "ms_per_step": ("ms a step", "{:.1f}"),
    "optimizer_ms": ("of which optimizer", "{:.1f}"),
    "ratio": ("× AdamW", "{:.3f}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
}


def _mark(device: torch.device) -> Any:
    """A point in time, taken without waiting for a GPU."""
    return (
        torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        if device.type == "cuda"
        else now(device)
    )


class _Stopwatch(Callback):
    """Times each step from its first micro-batch to the end of its update."""

    def __init__(self) -> None:
        self.steps: dict[int, tuple[float, float]] = {}
        self.peak = 0.0
        self._left_over = torch.cuda.memory_allocated()
        self._step = -1

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step != self._step:
            self._step, self._start = trainer.global_step, now(pl_module.device)
            if self._step == _WARMUP and pl_module.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        self._before = _mark(pl_module.device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step > self._step >= _WARMUP:
            after, whole = _mark(pl_module.device), now(pl_module.device) - self._start
            own = (
                (after - self._before) * 1e3
                if isinstance(after, float)
                else self._before.elapsed_time(after)
            )
            self.steps[trainer.global_step] = whole * 1e3, own
            self.peak = (peak_memory(pl_module.device) - self._left_over) / 2**30


def _relative(found: Tensor, expected: Tensor) -> float:
    return float(
        ((found - expected).norm() / expected.norm().clamp(min=1e-300)).nan_to_num(torch.inf)
    )


def _error(change: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> float:
    """Of a block's change of weights, against eigendecompositions in fp64; or of its factors' diagonals, if larger."""
    state, (first, second) = (
        {name: tensor.double() for name, tensor in state.items()},
        group["betas"],
    )
    roots, errors = [], []
    for side, factor in enumerate((state["left"], state["right"])):
        values, vectors = torch.linalg.eigh(factor)
        roots.append(
            (vectors * (values.clamp(min=0) + group["damping"] * factor.norm()) ** -0.25)
            @ vectors.T
        )
        errors.append(
            _relative(factor.diagonal() * (1 - second), state["exp_avg_sq"].sum(1 - side))
        )
    mean = state["exp_avg"] / (1 - first ** state["step"])
    adam = mean / ((state["exp_avg_sq"] / (1 - second ** state["step"])).sqrt() + group["eps"])
    direction = roots[0] @ mean @ roots[1]
    return max(
        *errors, _relative(change, direction * (-group["lr"] * adam.norm() / direction.norm()))
    )


class _Check(Callback):
    """Follows a block of the first and of the last matrix through one step that takes roots."""

    def __init__(self, step: int, block_size: int) -> None:
        self.error, self.counts = torch.inf, dict[str, int]()
        self._step, self._block_size = step, block_size
        self._before: list[tuple[Block, Tensor]] = []

    @staticmethod
    def _weights(block: Block) -> Tensor:
        whole = shard_of(block.parameter).weights.detach().view(whole_shape(block.parameter))
        return block.of(whole).double()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        optimizer = inner_optimizer(trainer.optimizers[0])
        if trainer.global_step == self._step - 1 and not self._before:
            matrices = model_groups(pl_module)[0]["params"]
            blocks = (blocks_of(matrices[at], self._block_size)[at] for at in (0, -1))
            self._before = [(block, self._weights(block)) for block in blocks]
        if trainer.global_step == self._step and self._before:
            group, errors = optimizer.param_groups[0], []
            for block, before in self._before:
                change = self._weights(block) - before * (1 - group["lr"] * group["weight_decay"])
                state = optimizer.state.get(block.parameter)
                errors.append(
                    _error(change, state["blocks"][block.name], group) if state else torch.inf
                )
            self.error, self._before = max(errors), []

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.counts = inner_optimizer(trainer.optimizers[0]).counts()


def _time_steps(subject: Subject, optimizer: str, *others: Callback) -> _Stopwatch:
    gc.collect()  # the last model must not count in this one's memory
    config, stopwatch = subject.config, _Stopwatch()
    config.optim.name = optimizer
    control = [SparsityControl(config.sparsity)] if config.model.ffn == "sparse" else []
    module = subject.module(config.model.ffn, config.train.compile)
    fit(module, config, choose_hardware(config.train), [*control, stopwatch, *others])
    return stopwatch


def _row(name: str, times: list[tuple[float, float]], **more: float) -> dict[str, Any]:
    whole, own = map(statistics.median, zip(*times, strict=True))
    return {
        "step": name,
        "timed_steps": len(times),
        "ms_per_step": whole,
        "optimizer_ms": own,
    } | more


def bench_shampoo(source: str, overrides: list[str], steps: int) -> Report:
    """Steps with and without roots are timed apart, and averaged in the proportion that `optim.root_every` gives."""
    subject = load_subject(source, [*overrides, "optim.name=shampoo"])
    config, hardware, every = (
        subject.config,
        choose_hardware(subject.config.train),
        subject.config.optim.root_every,
    )
    config.optim.lr, config.optim.warmup_steps, config.optim.final_lr_fraction = _LR, 0, 1.0
    config.train.steps, config.sparsity.revive = _WARMUP + steps, False
    check_zero(config, hardware, 1)
    rooted = [
        step for step in range(_WARMUP + 1, config.train.steps + 1) if takes_roots(step, every)
    ]
    check = _Check(rooted[0], config.optim.block_size)
    with hardware.process_group(), progress("Measuring", 2) as bar:
        adamw = _time_steps(subject, "adamw")
        bar.update(1)
        shampoo = _time_steps(subject, "shampoo", check)
    rows = [_row("AdamW", list(adamw.steps.values()))]
    if ordinary := [times for step, times in shampoo.steps.items() if step not in rooted]:
        rows.append(_row("Shampoo, without roots", ordinary))
    rows.append(_row("Shampoo, with roots", [shampoo.steps[step] for step in rooted]))
    mean = {
        key: (rows[1][key] * (every - 1) + rows[-1][key]) / every
        for key in ("ms_per_step", "optimizer_ms")
    }
    rows.append({"step": f"Shampoo, weighted for roots every {every} steps"} | mean)
    for row in rows:
        row["ratio"] = row["ms_per_step"] / rows[0]["ms_per_step"]
    columns = dict(_COLUMNS)
    if hardware.device.type == "cuda":
        rows[0]["peak_memory_gib"], rows[-1]["peak_memory_gib"] = adamw.peak, shampoo.peak
    else:  # a process has only one peak
        del columns["peak_memory_gib"]
    setup = {
        "precision": hardware.precision,
        "compiled": hardware.compile,
        "strategy": hardware.strategy,
    }
    setup |= {"tokens_per_step": config.train.batch_size * config.data.seq_len}
    setup |= {"block_size": config.optim.block_size, "root_every": every}
    summary = {
        "ratio": rows[-1]["ratio"],
        "update_error": check.error,
        "root_retries": check.counts["root_retries"],
    }
    wrong = (
        None
        if check.error < _TOLERANCES[hardware.precision]
        else "Shampoo's update is not that of fp64"
    )
    if check.counts["steps"] < config.train.steps or check.counts["root_failures"]:
        wrong = "Shampoo skipped steps or kept old roots, so not all its work was timed"
    return Report(hardware.device, setup, columns, rows, summary, wrong)
