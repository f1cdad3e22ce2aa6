"""Shampoo's state and arithmetic, for a batch of equal-shaped blocks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsetrain.ops.gram import gram
from sparsetrain.optim.roots import multiplying_in, refresh_roots


def state_shapes(rows: int, columns: int) -> dict[str, tuple[int, ...]]:
    """What is kept for one block."""
    whole, left, right = (rows, columns), (rows, rows), (columns, columns)
    moments: dict[str, tuple[int, ...]] = {"step": (), "exp_avg": whole, "exp_avg_sq": whole}
    return moments | {"left": left, "right": right, "left_root": left, "right_root": right}


def _norms(blocks: Tensor) -> Tensor:
    return torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True)


class Preconditioner:
    """Grafting sets each update's length, so the factors and their roots may have any scale.

    In each method, `counts` [blocks] says on the device which blocks take the step. `group` holds the settings.
    """

    def __init__(
        self, blocks: int, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._state = {
            name: torch.zeros(blocks, *size, dtype=dtype, device=device)
            for name, size in state_shapes(*shape).items()
        }

    def block_state(self, index: int) -> dict[str, Tensor]:
        """Views."""
        return {name: stack[index] for name, stack in self._state.items()}

    def observe(self, gradients: Tensor, counts: Tensor, group: Mapping[str, Any]) -> None:
        """Bring the moments and factors up to date. Overwrites `gradients`."""
        state, taken = self._state, counts.to(gradients.dtype)
        state["step"] += taken
        first, second = ((1 - beta) * taken[:, None, None] for beta in group["betas"])
        gradients.masked_fill_(~counts[:, None, None], 0)
        state["exp_avg"].lerp_(gradients, first)
        operands = (
            gradients.bfloat16()
            if group["low_precision"] and gradients.dtype == torch.float32
            else gradients
        )
        with multiplying_in("ieee"):
            gram(operands.mT, state["left"].mul_(1 - second))
            gram(operands, state["right"].mul_(1 - second))
        state["exp_avg_sq"].lerp_(gradients.square_(), second)

    def refresh(self, group: Mapping[str, Any]) -> list[tuple[int, int]]:
        """Returns each side's retries and failures. The host waits for the device."""
        state = self._state
        return [
            refresh_roots(state[side], state[f"{side}_root"], group["damping"])
            for side in ("left", "right")
        ]

    def updates(self, counts: Tensor, group: Mapping[str, Any]) -> Tensor:
        """What to add to the blocks' weights: Shampoo's direction, at the length of Adam's step."""
        state, momentum = self._state, self._state["exp_avg"]
        steps = state["step"].double().clamp(min=1)[:, None, None]
        first, second = ((1 - torch.pow(beta, steps)).to(momentum.dtype) for beta in group["betas"])
        second = second.sqrt()
        adam = state["exp_avg_sq"].sqrt().add_(group["eps"] * second)
        torch.div(momentum, adam, out=adam)
        with multiplying_in("tf32" if group["low_precision"] else "ieee"):
            direction = state["left_root"] @ momentum @ state["right_root"]
        length, rate = _norms(direction), counts[:, None, None] * (second / first) * -group["lr"]
        rooted = length > 0  # roots start as zeros, and until a block has both it takes Adam's step
        direction *= torch.where(rooted, rate * _norms(adam) / length, 0)
        return direction.addcmul_(adam, torch.where(rooted, 0, rate))
