"""The interface of a weight format, and the argument checks that the formats' matmuls share.

ops/weight_formats.py has the table of all formats, and says how to add one.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.formats import PACKED_PATHS, LayerWorkload
from sparsetrain.common import devices
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.formats.packed import PackedWeight


@functools.cache
def kernel_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the CUDA kernels for packed weights cannot run, or None if they can."""
    if reason := devices.kernel_unsupported_reason(device, dtype):
        return reason
    from sparsetrain.kernels.cuda import compiler_unsupported_reason

    return compiler_unsupported_reason()


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """Everything that the layers and the packing code need to know about one weight format.

    Below, `weight` is what `pack` returns. The two matmuls must work on any device and for any
    number of tokens, so they fall back by themselves (see `choose_path`). They run inside
    `torch.compile` and CUDA graphs, so they call their kernels through an `@custom_operator`.
    """

    name: str
    """The name of the format in benchmarks."""

    kernel_description: str
    """What `generate` reports for a layer that runs the format's own kernel."""

    pack: Callable[[Tensor], Any]
    """Converts a dense matrix [outputs, inputs] to this format."""

    linear: Callable[[Tensor, Any, Tensor | None], Tensor]
    """`linear(x, weight, bias)` computes what `F.linear` does."""

    thresholded_linear: (
        Callable[[Tensor, Any, Tensor, Tensor | None, Tensor | None], Tensor] | None
    ) = None
    """`thresholded_linear(x, weight, threshold, bias, counts)` skips the inputs under a threshold.

    Its arguments are those of `spmspv_with_counts`. If a format has none, a separate kernel masks
    the inputs before `linear`.
    """

    thresholds_one_token_only: bool = False
    """Whether several tokens are better masked by that separate kernel, since they skip nothing."""

    max_sparse_tokens: Callable[[Any], int]
    """The most tokens for which the kernel on `weight` beats expanding it for cuBLAS."""

    gemm_kernel: Callable[[Tensor, Any, Tensor | None], Tensor] | None = None
    """The bare launch of `linear`'s sparse path, for an x [tokens, inputs] of several tokens."""

    expand_kernel: Callable[[Any], Tensor] | None = None
    """A GPU kernel for `weight.to_dense()`, if there is one."""

    estimate_us: Callable[[LayerWorkload], float]
    """The cost model. A layer gets the format with the lowest estimate."""

    chosen_for: Literal["pruned", "thresholded"] | None
    """The dense layers that may be converted to this format.

    None means that the format is never chosen, because its weights come packed from a checkpoint.
    """

    output_multiple: int = 1
    """The format is chosen only if a layer's number of outputs is a multiple of this."""

    repack_on_cast: bool = True
    """Whether a change of dtype expands the weight, casts it and packs it again.

    Otherwise only its floating-point tensors are cast, which suits integer codes with scales.
    """

    needs_nvrtc: bool = True
    """Whether its kernels are CUDA sources. Triton's kernels need no more than Triton."""

    def has_kernels(self, weight: PackedWeight | Tensor) -> bool:
        """Return whether the format's kernels can run on the weight's device and dtype."""
        find_reason: Callable[[torch.device, torch.dtype], str | None] = (
            kernel_unsupported_reason if self.needs_nvrtc else devices.kernel_unsupported_reason
        )
        return not find_reason(weight.device, weight.dtype)

    def choose_path(self, weight: PackedWeight | Tensor, tokens: int, path: str = "auto") -> str:
        """Return `sparse` or `expand`, or `torch` where no kernel can run."""
        if not self.has_kernels(weight):
            return "torch"
        if path != "auto":
            return path
        return "sparse" if tokens <= self.max_sparse_tokens(weight) else "expand"

    def eager_linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """Compute `linear` for several tokens, without its custom operator where that is possible.

        The host bounds a short prefill, and the operator would take it longer than the launches.
        No tracing, autograd, transform or autocast may be active.
        """
        _check_operands(x, weight, bias)
        *batch, inputs = x.shape
        tokens = math.prod(batch)
        path = self.choose_path(weight, tokens)
        if 0 not in weight.shape:
            with torch.cuda.device(x.get_device()):
                if path == "expand" and self.expand_kernel:
                    return F.linear(x, self.expand_kernel(weight), bias)
                if path == "sparse" and self.gemm_kernel:
                    y = self.gemm_kernel(x.reshape(tokens, inputs), weight, bias)
                    return y.view(*batch, -1)
        return self.linear(x, weight, bias)

    def expand(self, weight: PackedWeight) -> Tensor:
        """Return `weight.to_dense()`, by a kernel if one can run. It may not be contiguous."""
        if self.expand_kernel is None or not weight.shape.numel() or not self.has_kernels(weight):
            return weight.to_dense()
        with devices.device_guard(weight.device):
            return self.expand_kernel(weight)


def prepare_operands(
    op_name: str, x: Tensor, weight: PackedWeight | Tensor, bias: Tensor | None, path: str
) -> tuple[Tensor, Tensor | None]:
    """Check the arguments of a matmul, and return x as [tokens, inputs] and the bias.

    Under autocast, both are cast to the weight's dtype.
    """
    if x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)
        bias = None if bias is None else bias.to(weight.dtype)
    if path != "auto" and path not in PACKED_PATHS:
        raise UserError(f"{op_name} has no path {path!r}. {suggest(path, ('auto', *PACKED_PATHS))}")
    _check_operands(x, weight, bias)
    return x.flatten(0, -2) if x.dim() > 1 else x[None], bias


def _check_operands(x: Tensor, weight: PackedWeight | Tensor, bias: Tensor | None) -> None:
    outputs, inputs = weight.shape
    if not x.dim() or x.shape[-1] != inputs:
        raise UserError(f"The weight takes {inputs} inputs, but x has shape {tuple(x.shape)}.")
    if bias is not None and bias.shape != (outputs,):
        raise UserError(
            f"The weight gives {outputs} outputs, but the bias has shape {tuple(bias.shape)}."
        )
    for name, tensor in (("x", x), ("the bias", bias)):
        if tensor is not None and (tensor.dtype, tensor.device) != (weight.dtype, weight.device):
            raise UserError(
                f"The weight is {weight.dtype} on {weight.device}, "
                f"but {name} is {tensor.dtype} on {tensor.device}."
            )
