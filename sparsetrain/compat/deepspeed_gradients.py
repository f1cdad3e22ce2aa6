"""Overrides of ZeRO's private methods, with which it makes fewer passes over the gradients.

What ZeRO adds to a step is mostly memory traffic. These are the bytes that it reads and writes for
each 16-bit gradient, in DeepSpeed's code and in ours:

                                                DeepSpeed   Here
    In each micro-batch, at stages 1 and 2
        Divide by the number of ranks               4         0    (in fp16, 4)
        Copy a bucket for the all-reduce            8         0
        Add to the fp32 sum, when accumulating     18        10
    In each step, unless the optimizer is offloaded
        Look for an overflow                        4         0
        Compute the norm                           18         2
        Flatten, cast to fp32, unscale and clip    18         6

The collectives, their streams and the decision to skip a step remain DeepSpeed's.
"""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def fuse_gradient_passes(engine: Any) -> str | None:
    """Give a `DeepSpeedEngine`'s optimizer the overrides that its settings allow.

    DeepSpeed's other optimizers, such as ZenFlow's, are left as they are. So is one that
    lacks a method that we override, and then the reason is returned.
    """
    zero = engine.optimizer
    name = type(zero).__name__
    mixins: list[type] = []
    if name == "BF16_Optimizer":
        mixins.append(_Bf16Accumulation)
    elif name == "DeepSpeedZeroOptimizer_Stage3" and not zero.offload_optimizer:
        mixins.append(_Stage3Step)
    elif name == "DeepSpeedZeroOptimizer":
        mixins.append(_BucketReduction)
        if zero.compute_grad_norm and not zero.cpu_offload:
            mixins.append(_Stage1And2Step)
    if not mixins:
        return None
    # If DeepSpeed called only some of the overrides, a step could go unclipped without a sign.
    overrides = {
        key for mixin in mixins for key, _ in inspect.getmembers(mixin, inspect.isfunction)
    }
    if missing := [key for key in sorted(overrides) if not hasattr(zero, key)]:
        return f"its {name} has no {missing[0]}"
    zero.__class__ = type(f"Fused{name}", (*mixins, type(zero)), {})

    if _Stage1And2Step in mixins:
        # In fp16, the sum over the ranks could overflow where the mean does not.
        dtypes = (zero.dtype, zero.communication_data_type)
        if zero.gradient_average and torch.float16 not in dtypes:
            zero.gradient_average = False
            zero.summed_ranks = dist.get_world_size(zero.dp_process_group)
    return None


def summed_ranks(engine: Any) -> int:
    """Return what ZeRO's reduced gradients must be divided by to give the mean over the ranks."""
    return getattr(engine.optimizer, "summed_ranks", 1)


class _FusedStep:
    """A step that reads the gradients twice: for their norm, and to hand them to the optimizer."""

    summed_ranks = 1

    def has_overflow(self, partition_gradients: bool = True) -> bool:
        """Return False. Next, `step` checks the norm, which is not finite after an overflow."""
        return False

    def unscale_and_clip_grads(self, *_: Any) -> None:
        """Do nothing, because the gradients were multiplied by `_factor` as they were flattened."""


def _measure_gradients(zero: Any) -> Tensor:
    """Set `zero._factor`, and return the gradients' norm over all ranks, with the loss scale."""
    # The dict is in the order of the first backward pass, which a resumed run may not repeat.
    groups = [zero.averaged_gradients[index] for index in sorted(zero.averaged_gradients)]
    gradients = [gradient for group in groups for gradient in group]
    norms = torch._foreach_norm(gradients, 2, dtype=torch.float32)
    squared_norm = torch.stack(norms).square().sum()
    dist.all_reduce(squared_norm, group=zero.dp_process_group)
    norm: Tensor = squared_norm.sqrt() / zero.summed_ranks

    # The loss scale is read here, because `step` may raise it before it unscales.
    clip = torch.ones_like(norm)
    if zero.clip_grad > 0:
        clip = ((norm / zero.loss_scale + 1e-6) / zero.clip_grad).clamp(min=1)
    # With a factor of no dimensions, a 16-bit gradient's product would be rounded to 16 bits.
    zero._factor = 1 / (clip * (zero.loss_scale * zero.summed_ranks)).reshape(1)
    return norm


def _flat_gradient(zero: Any, index: int, weights: Tensor) -> Tensor:
    """Return the unscaled and clipped gradient of `weights`, the flat partition `index`."""
    gradients = zero.averaged_gradients[index]
    flat = torch.empty_like(weights)
    pieces = flat.split([gradient.numel() for gradient in gradients])
    for gradient, piece in zip(gradients, pieces, strict=True):
        torch.mul(gradient.flatten(), zero._factor, out=piece)
    return flat


class _Stage1And2Step(_FusedStep):
    def scaled_global_norm(self) -> Tensor:
        return _measure_gradients(self)

    def _get_preflattened_grad_partition(self: Any, group_idx: int) -> Tensor:
        # Accumulated gradients already lie in one flat fp32 buffer.
        flat = super()._get_preflattened_grad_partition(group_idx)  # type: ignore[misc]
        if flat is not None:
            return flat.mul_(self._factor)
        return _flat_gradient(self, group_idx, self.single_partition_of_fp32_groups[group_idx])


class _Stage3Step(_FusedStep):
    def _get_norm_groups(self) -> list[Tensor]:
        return [_measure_gradients(self)]

    def _prepare_fp32_grad_for_sub_group(self: Any, sub_group_id: int) -> None:
        weights = self.fp32_partitioned_groups_flat[sub_group_id]
        weights.grad = _flat_gradient(self, sub_group_id, weights)
        self.averaged_gradients[sub_group_id] = None


class _BucketReduction:
    """At stages 1 and 2, reduces a bucket where it lies, and accumulates it without a cast."""

    def allreduce_bucket(self, bucket: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        # DeepSpeed concatenates several slices and copies the result back, but not a single one.
        bucket = _join_adjacent(bucket)
        return super().allreduce_bucket(bucket, *args, **kwargs)  # type: ignore[misc]

    @staticmethod
    def _add_to_grad_partition_buffer(output: Tensor | None, source: Tensor) -> None:
        if output is not None:
            output.add_(source)


def _join_adjacent(slices: list[Tensor]) -> list[Tensor]:
    """Replace the slices with one view of them all, if they follow each other in a buffer."""
    first = slices[0]
    buffer = first.untyped_storage().data_ptr()
    size = 0
    for each in slices:
        in_buffer = each.untyped_storage().data_ptr() == buffer and each.is_contiguous()
        if not in_buffer or each.storage_offset() != first.storage_offset() + size:
            return slices
        size += each.numel()
    return [first.as_strided((size,), (1,))]


class _Bf16Accumulation:
    """Accumulates without a cast in the class that runs stage 1 in bf16 with an fp32 sum."""

    def _update_hp_grad(
        self: Any, lp: Any, group_idx: int, param_idx: int, clear_lp_grads: bool
    ) -> None:
        if lp.grad is None:
            return
        lp._hp_grad = self.fp32_groups_gradients[group_idx][param_idx]
        lp._hp_grad.data.add_(lp.grad.data.view_as(lp._hp_grad))
        self.fp32_groups_has_gradients[group_idx][param_idx] = True
        if clear_lp_grads:
            lp.grad.zero_()
