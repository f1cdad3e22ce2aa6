"""Use the adapters that `peft` puts around an FFN's projections.

The sparse kernels take whole matrices, so a LoRA layer gives them W + s B A, and autograd carries
that matrix's gradient on to A and B. An adapter that is not such a sum has to be called, which only
the dense path can do. `peft` is imported only once one of its layers has been seen.
"""

import contextlib
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsetrain.common.dtensors import is_dtensor
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.compat import torch_internals


def is_adapter(layer: object) -> bool:
    """Return whether `layer` is one of the wrappers that `peft` puts in a layer's place."""
    # The compiler of torch 2.11 breaks its graph on the type of None, which a missing gate is.
    return layer is not None and hasattr(type(layer), "adapter_layer_names")


def base_layer(layer: Any) -> Any:
    """Return the model's own layer inside any adapters."""
    while is_adapter(layer):
        layer = (
            layer.base_layer if hasattr(type(layer), "get_base_layer") else layer.original_module
        )
    return layer


def _active_names(layer: Any) -> list[str]:
    """Return the names of the LoRA terms that a call of `layer` would add."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def unmergeable_reason(layer: Any) -> str | None:
    """Return why `lora_weights` does not describe a call of this adapter, or None if it does."""
    from peft.tuners import lora

    if type(layer).forward is not lora.Linear.forward or is_adapter(layer.base_layer):
        return f"{type(layer).__module__}.{type(layer).__name__} is not plain LoRA"
    if torch_internals.has_forward_hooks(layer):
        return "a LoRA layer has forward hooks, as under ZeRO-3 or in a batch that mixes adapters"
    if layer.disable_adapters and layer.merged:
        return "a disabled LoRA layer is still merged"
    for name in _active_names(layer):
        dropout = layer.lora_dropout[name]
        if name in layer.lora_variant:
            return f"{type(layer.lora_variant[name]).__name__} is not plain LoRA"
        if dropout.training and getattr(dropout, "p", 0):
            return "LoRA's dropout needs every hidden value. Set lora_dropout=0"
        if is_dtensor(layer.lora_A[name].weight) or is_dtensor(layer.lora_B[name].weight):
            return "LoRA's matrices are sharded by themselves. Shard whole decoder layers"
    return None


@torch.compiler.assume_constant_result
def warn_of_dense_path(reason: str) -> None:
    """Warn that an FFN falls back. In compiled code this runs once, while the compiler traces."""
    warnings.warn(f"Sparse FFNs stay on the dense path: {reason}.", FallbackWarning, stacklevel=1)


class LoraSum(NamedTuple):
    """The matrix `base` + Σ scale · left @ right, with a (left, right, scale) in `terms`."""

    base: Tensor
    terms: list[tuple[Tensor, Tensor, float]]

    def compute(self) -> Tensor:
        """Return the sum in the dtype of `base`, whatever autocast says."""
        total = self.base
        with torch.autocast(total.device.type, enabled=False):
            for left, right, scale in self.terms:
                total = torch.addmm(total, left.to(total.dtype), right.to(total.dtype), alpha=scale)
        return total


def lora_weights(layer: Any) -> tuple[LoraSum, Tensor | None]:
    """Return the weight and bias with which one GEMM computes a LoRA layer, or a plain one."""
    if not is_adapter(layer):
        return LoraSum(layer.weight, []), layer.bias
    terms = []
    weight = layer.base_layer.weight
    bias = layer.base_layer.bias
    for name in _active_names(layer):
        a = layer.lora_A[name]
        b = layer.lora_B[name]
        scale = layer.scaling[name]
        terms.append(
            (a.weight.T, b.weight.T, scale) if layer.fan_in_fan_out else (b.weight, a.weight, scale)
        )
        if b.bias is not None:
            extra = (scale * b.bias).to(weight.dtype)
            bias = extra if bias is None else bias + extra
    return LoraSum(weight, terms), bias


def recompute_in_backward(
    sums: list[tuple[LoraSum, Tensor]],
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which autograd saves each `LoraSum` in place of the matrix beside it.

    Those matrices would otherwise be a second copy of every FFN until the backward pass. The
    context does nothing while torch.compile traces, or under other saved-tensor hooks, such as
    those of activation checkpointing.
    """
    if torch.compiler.is_compiling() or torch_internals.has_saved_tensors_hooks():
        return contextlib.nullcontext()
    # The hooks live as long as the graph, so they must not refer to the matrices.
    by_address = {matrix.untyped_storage().data_ptr(): each for each, matrix in sums if each.terms}

    def pack(tensor: Tensor) -> Any:
        if lora_sum := by_address.get(tensor.untyped_storage().data_ptr()):
            return lora_sum, tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach()

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        lora_sum, *layout = saved
        with torch.no_grad():
            return lora_sum.compute().as_strided(*layout)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def is_trained(layer: nn.Module) -> bool:
    """Return whether training can change the matrix that a layer, or its adapter, multiplies by."""
    if is_adapter(layer):
        return any(parameter.requires_grad for parameter in layer.parameters())
    return bool(layer.weight.requires_grad)
