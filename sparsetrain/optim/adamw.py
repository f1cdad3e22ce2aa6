"""The AdamW step that a matrix optimizer takes for embeddings and vectors.

It runs torch's fused kernel. The moments are fp32, or fp64 for fp64 weights, even if the weights
are bf16 or fp16. A DTensor's moments are DTensors too, so that a checkpoint can reshard them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from sparsetrain.common.dtensors import local_tensor
from sparsetrain.ops.dtypes import accumulator_dtype


def new_adamw_state(parameter: Tensor) -> dict[str, Tensor]:
    """Return a zeroed step count and zeroed moments for `parameter`."""
    dtype = accumulator_dtype(parameter.dtype)
    zeros = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    return {
        "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
        "exp_avg": zeros,
        "exp_avg_sq": zeros.clone(),
    }


def adamw_step(
    states: Mapping[Tensor, Mapping[str, Tensor]], is_valid: Tensor, group: Mapping[str, Any]
) -> None:
    """Update parameters and their AdamW state in place.

    Args:
        states: The state of each parameter to update. Each of them must have a gradient.
        is_valid: A bool scalar on the device. If it is false, the kernel changes nothing.
        group: The parameter group that holds the hyperparameters.
    """

    def run_kernel(parameters: list[Tensor], weights: list[Tensor]) -> None:
        adamw(
            params=weights,
            grads=[_to_kernel_format(p.grad) for p in parameters if p.grad is not None],
            exp_avgs=[local_tensor(states[p]["exp_avg"]) for p in parameters],
            exp_avg_sqs=[local_tensor(states[p]["exp_avg_sq"]) for p in parameters],
            max_exp_avg_sqs=[],
            state_steps=[states[p]["step"] for p in parameters],
            fused=True,
            found_inf=(~is_valid).float(),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )

    if in_place := [parameter for parameter in states if _has_kernel_format(parameter)]:
        run_kernel(in_place, [local_tensor(parameter) for parameter in in_place])

    # The other parameters are updated through a copy, one at a time to save memory.
    for parameter in states:
        if not _has_kernel_format(parameter):
            weights = _to_kernel_format(parameter)
            run_kernel([parameter], [weights])
            local_tensor(parameter).copy_(weights)


def _has_kernel_format(tensor: Tensor) -> bool:
    """Return whether `tensor` has the moments' dtype and layout, as the fused kernel requires."""
    return tensor.dtype == accumulator_dtype(tensor.dtype) and tensor.is_contiguous()


def _to_kernel_format(tensor: Tensor) -> Tensor:
    return local_tensor(tensor).to(accumulator_dtype(tensor.dtype)).contiguous()
