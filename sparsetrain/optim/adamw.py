"""AdamW, for what Shampoo does not precondition: torch's fused kernel, with fp32 state whatever the weights' type."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from sparsetrain.ops.dtypes import accumulator_dtype


def adamw_state(parameter: Tensor) -> dict[str, Tensor]:
    def zeros() -> Tensor:
        return parameter.new_zeros(parameter.shape, dtype=accumulator_dtype(parameter.dtype))

    return {
        "step": parameter.new_zeros((), dtype=torch.float32),
        "exp_avg": zeros(),
        "exp_avg_sq": zeros(),
    }


def _as_state(tensor: Tensor) -> Tensor:
    """The kernel wants one type and one layout."""
    return tensor.to(accumulator_dtype(tensor.dtype)).contiguous()


def adamw_step(
    states: Mapping[Tensor, Mapping[str, Tensor]], sound: Tensor, group: Mapping[str, Any]
) -> None:
    """Step the parameters that are the keys of `states`. Nothing changes unless `sound`, on the device, is true."""
    direct = {
        p: None for p in states if p.dtype == accumulator_dtype(p.dtype) and p.is_contiguous()
    }
    for parameters in filter(
        None, [list(direct), *([p] for p in states if p not in direct)]
    ):  # one copy at a time
        weights = [_as_state(parameter) for parameter in parameters]
        gradients = [
            _as_state(parameter.grad) for parameter in parameters if parameter.grad is not None
        ]
        means, squares, steps = (
            [states[p][name] for p in parameters] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            weights, gradients, means, squares, [], steps, fused=True, found_inf=(~sound).float(),
            beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"], weight_decay=group["weight_decay"],
            eps=group["eps"], amsgrad=False, maximize=False,
        )  # fmt: skip
        if parameters[0] not in direct:
            parameters[0].copy_(weights[0])
