"""Shampoo's state and update rule.

For each block with gradient G, Adam's momentum M and Adam's step A:

    L ← β₂ L + G Gᵀ        R ← β₂ R + Gᵀ G        the Kronecker factors
    P = L^(−1/4) M R^(−1/4)                       with the latest damped roots
    W ← W − lr P ‖A‖ / ‖P‖                        grafting onto Adam's step size

Grafting sets the length of each update, so the factors and their roots may have any scale.
"""

import logging
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sparsetrain.common.matmul_precision import use_matmul_precision
from sparsetrain.common.versions import format_header
from sparsetrain.ops.gram import gram
from sparsetrain.optim.blocks import BlockRound
from sparsetrain.optim.matrix_optimizer import BlockBatch, MatrixOptimizer
from sparsetrain.optim.settings import OptimSettings, check_shampoo_options
from sparsetrain.optim.shampoo.old_pickles import is_old_pickle, load_old_pickle
from sparsetrain.optim.shampoo.roots import refresh_roots

_FORMAT = "shampoo"
_VERSION = 1

log = logging.getLogger(__name__)


def is_root_step(step: int, root_every: int) -> bool:
    """Return whether a step, counted from 1, recomputes the inverse roots.

    The factors change quickly at first, so the steps 1, 2, 4, ... below `root_every` do so too.
    """
    return step % root_every == 0 or (step < root_every and step.bit_count() == 1)


class Shampoo(MatrixOptimizer):
    """Blocked Shampoo with Adam grafting for matrices, and AdamW for all other parameters.

    Its state is fp32, or fp64 for fp64 parameters. `counts()` returns `steps`, `skipped_steps`,
    `root_retries` and `root_failures`.

    Args:
        params: Parameters, groups of them, or a model. Vectors get AdamW, and so does a group with
            `precondition=False`. A model's embeddings and head are put in such a group, and its
            vectors get no weight decay.
        lr, betas, eps, weight_decay: As in AdamW. The factors decay by the second beta.
        block_size: Each dimension is cut into as many parts as can each be at least this long.
        root_every: The number of steps between new inverse roots.
        damping: What is added to a factor's diagonal, as a fraction of its Frobenius norm.
        low_precision: Form the factors from gradients rounded to bf16, and apply the roots in TF32.
        process_group: Under DDP, the ranks that divide the blocks' work and state.
    """

    name = _FORMAT
    state_header = format_header(_FORMAT, _VERSION)
    # The factors mix all rows, so they cannot be cleared by row. They decay by themselves.
    row_state = ("exp_avg", "exp_avg_sq")
    extra_counters = ("root_retries", "root_failures")

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        block_size: int = OptimSettings.block_size,
        root_every: int = OptimSettings.root_every,
        damping: float = OptimSettings.damping,
        low_precision: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            process_group=process_group,
            block_size=block_size,
            root_every=root_every,
            damping=damping,
            low_precision=low_precision,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if is_old_pickle(state):
            load_old_pickle(self, state)
        else:
            super().__setstate__(state)

    @classmethod
    def fixed_options(cls, settings: OptimSettings) -> dict[str, Any]:
        return {"block_size": settings.block_size, "damping": settings.damping}

    @classmethod
    def changeable_options(cls, settings: OptimSettings, precision: str) -> dict[str, Any]:
        return {"root_every": settings.root_every, "low_precision": precision == "bf16"}

    def check_options(self, group: Mapping[str, Any]) -> None:
        super().check_options(group)
        check_shampoo_options(SimpleNamespace(**group), "Shampoo")

    @staticmethod
    def state_shapes(rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        return {
            "step": (),
            "exp_avg": (rows, columns),
            "exp_avg_sq": (rows, columns),
            "left": (rows, rows),
            "right": (columns, columns),
            "left_root": (rows, rows),
            "right_root": (columns, columns),
        }

    @staticmethod
    def scratch_numel(rows: int, columns: int) -> int:
        # The Newton iteration works on copies of the larger factor.
        return max(rows, columns) ** 2

    def before_step(self, is_valid: Tensor) -> None:
        """Find the values of `root_every` for which this step recomputes the roots."""
        self._due_intervals: set[int] = set()
        self._uncounted_retries = 0
        self._uncounted_failures = 0
        intervals = {group["root_every"] for group in self.param_groups}
        # The host's count runs ahead by any skipped steps that it has not read. It syncs only when
        # roots seem due. That is never too late, so a skipped step loses no roots.
        if any(is_root_step(self._counters.counts["steps"], every) for every in intervals):
            step = self._counters.read()["steps"]
            if is_valid:
                self._due_intervals = {every for every in intervals if is_root_step(step, every)}

    def compute_updates(self, batch: BlockBatch, group: Mapping[str, Any]) -> Tensor:
        _update_statistics(batch, group)
        # Free the gradients before the roots take their scratch memory.
        del batch.gradients
        if group["root_every"] in self._due_intervals:
            for side in ("left", "right"):
                retries, failures = refresh_roots(
                    batch.state[side], batch.state[f"{side}_root"], group["damping"]
                )
                self._uncounted_retries += retries
                self._uncounted_failures += failures
        return _grafted_updates(batch, group)

    def after_rounds(self, rounds: list[BlockRound], group: Mapping[str, Any]) -> None:
        """Add the retried and failed roots of all ranks to the counts."""
        if not rounds or group["root_every"] not in self._due_intervals:
            return
        retries = self._uncounted_retries
        failures = self._uncounted_failures
        self._uncounted_retries = self._uncounted_failures = 0
        if self._process_group is not None:
            totals = torch.tensor([retries, failures], device=rounds[0].device)
            dist.all_reduce(totals, group=self._process_group)
            retries, failures = totals.tolist()

        counts = self._counters.counts
        if retries and not counts["root_retries"]:
            log.warning(
                "Shampoo retried %d root(s) in fp64 at step %d. Later retries are counted but not "
                "printed. They are slow, and more damping avoids them.",
                retries,
                counts["steps"],
            )
        if failures:
            log.warning(
                "Shampoo keeps %d old root(s) at step %d, because the retry in fp64 failed too.",
                failures,
                counts["steps"],
            )
        counts["root_retries"] += retries
        counts["root_failures"] += failures


def _update_statistics(batch: BlockBatch, group: Mapping[str, Any]) -> None:
    """Add the gradients to Adam's moments and to the factors. This overwrites the gradients."""
    state = batch.state
    gradients = batch.gradients
    beta1, beta2 = group["betas"]
    # These are the new gradient's weights in the moving averages. They are 0 for a masked block.
    first_weight = (1 - beta1) * batch.mask
    second_weight = (1 - beta2) * batch.mask

    state["step"] += batch.mask.flatten()
    state["exp_avg"].lerp_(gradients, first_weight)

    use_bf16 = group["low_precision"] and gradients.dtype == torch.float32
    operands = gradients.bfloat16() if use_bf16 else gradients
    # `gram(x, out)` adds xᵀx to `out`.
    with use_matmul_precision("ieee"):
        gram(operands.mT, state["left"].mul_(1 - second_weight))
        gram(operands, state["right"].mul_(1 - second_weight))

    state["exp_avg_sq"].lerp_(gradients.square_(), second_weight)


def _grafted_updates(batch: BlockBatch, group: Mapping[str, Any]) -> Tensor:
    """Return each block's update: Shampoo's direction, scaled to the length of Adam's step."""
    state = batch.state
    momentum = state["exp_avg"]
    beta1, beta2 = group["betas"]

    # Adam's bias corrections [blocks, 1, 1] go into the rate, which saves passes over the moments.
    steps = state["step"].double().clamp(min=1)[:, None, None]
    correction1 = (1 - torch.pow(beta1, steps)).to(momentum.dtype)
    sqrt_correction2 = (1 - torch.pow(beta2, steps)).to(momentum.dtype).sqrt()
    rate = batch.mask * (sqrt_correction2 / correction1) * -group["lr"]

    adam = state["exp_avg_sq"].sqrt().add_(group["eps"] * sqrt_correction2)
    torch.div(momentum, adam, out=adam)
    with use_matmul_precision("tf32" if group["low_precision"] else "ieee"):
        direction = state["left_root"] @ momentum @ state["right_root"]

    # Roots start as zeros. Until a block has both, its direction is zero and it takes Adam's step.
    direction_norm = _block_norms(direction)
    has_roots = direction_norm > 0
    direction *= torch.where(has_roots, rate * _block_norms(adam) / direction_norm, 0)
    return direction.addcmul_(adam, torch.where(has_roots, 0, rate))


def _block_norms(blocks: Tensor) -> Tensor:
    """Return the Frobenius norms [blocks, 1, 1] of a stack [blocks, rows, columns]."""
    return torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True)
